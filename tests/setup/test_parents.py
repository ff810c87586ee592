"""Train on from a run or an adapter, and stop early."""

import shlex
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM

from benchmarks import tiny
from tests.export.test_merge import TIED, foreign_adapter
from tests.support.helpers import Run, mean_loss, snapshot

ALL_ROWS = {"global_batch_size": 13, "max_steps": 2, "learning_rate": 1e-3}
PARENTS = {
    "adapter": ("lora", {"lora_r": 4, "lora_dropout": 0.3, "system_prompt": "old maps"}),
    "added tokens": ("lora", {"chat_template": "chatml", "quantize": "nf4", "use_dora": True}),
    "whole modules": ("lora", {"chat_template": "chatml", "lora_modules_to_save": "embed_tokens,lm_head"}),
    "full": ("sft", {"chat_template": "chatml", "system_prompt": "old maps"}),
}


def loss_of(tunecrate, model, chats):
    return tunecrate("eval", model, data=chats, json=True).json["loss"]


@pytest.mark.slow
@pytest.mark.parametrize("case", PARENTS)
def test_the_first_loss_equals_the_parents_eval(train, tunecrate, chats, case):
    command, flags = PARENTS[case]
    parent = train(command, **flags)
    before = snapshot(parent.path)
    child = train(command, model=parent.path, **ALL_ROWS)
    assert snapshot(parent.path) == before
    assert child.losses[0] == pytest.approx(loss_of(tunecrate, parent.path, chats), abs=1e-5)
    assert child.weights.keys() == parent.weights.keys()
    assert all(not torch.equal(value, parent.weights[name]) for name, value in child.weights.items())
    assert child.record["parent"] == {"name": str(parent.path), "weights_sha256": parent.sha}
    assert parent.sha in (child.path / "model/README.md").read_text()
    train(command, model=parent.path, **ALL_ROWS, stop_at_step=1, exits=75).again().assert_same_as(child)
    assert tunecrate("verify", child.path, json=True).json["checks"]["parent"] == []


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ({}, {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"up_proj": 50}}),
        (TIED, {"grow": 3}),
        ({}, {"target_modules": r".*\.1\..*[qv]_proj", "lora_bias": True, "modules_to_save": ["norm"]}),
    ],
)
def test_pefts_adapters_train_on(train, tunecrate, preview, model_of, chats, tmp_path, changes, options):
    adapted = foreign_adapter(model_of(**changes), tmp_path / "adapter", **options)
    child = train("sft", model=tmp_path / "adapter", **ALL_ROWS)
    assert child.losses[0] == pytest.approx(mean_loss(adapted, preview(chats)).item(), abs=1e-5)
    longer = train("lora", model=child.path, **ALL_ROWS)
    assert longer.losses[0] == pytest.approx(loss_of(tunecrate, child.path, chats), abs=1e-5)
    assert longer.losses[0] < child.losses[1] < child.losses[0]


@pytest.mark.slow
def test_experts_of_a_multimodal_model_train_on(train, tunecrate, base_of, chats):
    parent = train("lora", model=base_of("Qwen3.5-MoE"), max_steps=2)
    child = train("lora", model=parent.path, lora_target_modules="all-linear", **ALL_ROWS)
    assert child.losses[0] == pytest.approx(loss_of(tunecrate, parent.path, chats), abs=1e-5)
    assert child.weights.keys() == parent.weights.keys()


@pytest.mark.parametrize("changes", [{}, TIED])
def test_further_tokens_join_the_parents(train, tunecrate, preview, model_of, chats, changes):
    parent = train("lora", model=model_of(**changes), chat_template="chatml")
    child = train("lora", model=parent.path, add_tokens="boat sails", max_steps=1, learning_rate=1e-5)
    for name in (name for name in child.weights if "delta" in name):
        assert len(child.weights[name]) == 3
        torch.testing.assert_close(child.weights[name][:2], parent.weights[name], atol=2e-5, rtol=0)
    expected = mean_loss(
        AutoPeftModelForCausalLM.from_pretrained(child.path / "model"), preview(chats, model=child.path)
    )
    assert loss_of(tunecrate, child.path, chats) == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.slow
def test_what_cant_go_on_is_refused(train, model, tmp_path):
    base = shutil.copytree(model, tmp_path / "base")
    parent = train("lora", model=base)
    assert "has 16" in train("lora", model=parent.path, lora_r=4, exits=2).err
    assert "tunecrate merge" in train("dyntrain", model=parent.path, exits=2).err
    assert "can't go there too" in train("lora", model=parent.path, output_dir=parent.path, overwrite=True, exits=2).err
    stopped = train("lora", model=parent.path, stop_at_step=1, exits=75)
    assert "has no result yet" in train("lora", model=stopped.path, exits=2).err
    base.rename(tmp_path / "moved")
    assert "give --base" in stopped.again(exits=2).err
    stopped.again(adapter_base=tmp_path / "moved", stop_at_step=2, exits=75)
    parent.again(model=tmp_path / "moved", overwrite=True, seed=1)
    assert "was initialized from the weights" in stopped.again(exits=2).err


@pytest.mark.slow
def test_asking_a_finished_run_for_more_prints_the_command(train, tunecrate):
    run = train("lora", max_steps=None, num_train_epochs=1, lora_r=4, chat_template="chatml")
    tunecrate(*shlex.split(run.again(num_train_epochs=2.5, exits=2).err.splitlines()[-1])[1:])
    record = Run(run.path.with_name(f"{run.path.name}-continued")).record
    assert (record["parent"]["weights_sha256"], record["steps"]) == (run.sha, 6)
    assert "differs from this command" in run.again(num_train_epochs=0.5, exits=2).err


@pytest.mark.slow
@pytest.mark.parametrize("best", [None, False])
def test_early_stopping_is_exact_across_resumes(train, tunecrate, tmp_path, best):
    held_out = tiny.write_rows(tmp_path / "other.jsonl", tiny.chats(6, seed=1))
    flags = {"eval_data": held_out, "eval_steps": 2, "max_steps": 60, "early_stopping_patience": 2, "logging_steps": 7}
    whole = train(load_best_model_at_end=best, **flags)
    losses, step = whole.series("eval_loss"), whole.record["step"]
    assert step < 60 and whole.record["stopped_early"] and losses.index(min(losses)) == len(losses) - 3
    assert tunecrate("eval", whole.path, json=True).json["loss"] == pytest.approx(
        losses[-1 if best is False else -3], abs=1e-5
    )
    broken = train(load_best_model_at_end=best, stop_at_step=step - 3, exits=75, **flags)
    assert "eval_steps was 2" in broken.again(eval_steps=3, exits=2).err
    broken.again(stop_at_step=step - 2, exits=75)
    broken.again(stop_at_step=step, exits=75).again().assert_same_as(whole)
    assert "already finished" in broken.again().err
    tunecrate("verify", broken.path)
