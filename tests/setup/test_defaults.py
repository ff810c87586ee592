"""What a training command does when a flag is left out."""

import itertools
import math

import pytest
import torch

from benchmarks import tiny
from tests.support.helpers import tensors_in
from trainer.distributed.machine import Machine

UNSET = {"learning_rate": None, "warmup_ratio": None}


@pytest.mark.parametrize(
    ("command", "flags", "rate"),
    [
        ("lora", {}, 1e-3),
        ("int8", {}, 1e-3),
        ("lora", {"lora_alpha": 128}, 5e-4),
        ("sft", {}, 1e-4),
        ("dyntrain", {"max_instant_params": 1}, 1e-4),
        ("dpo", {}, 1e-5),
        ("dpo", {"use_lora": True}, 1e-4),
        ("dpo", {"loss_type": "orpo"}, 1e-4),
        ("kto", {}, 1e-5),
        ("grpo", {"use_lora": True, "reward": "regex:e", "max_completion_length": 4}, 1e-4),
    ],
)
def test_the_rate_follows_what_trains(train, tmp_path, command, flags, rate):
    rows = {"dpo": tiny.pairs, "kto": tiny.labelled}.get(command, tiny.chats)(8)
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    settings = train(command, data=data, dry_run=True, json=True, **UNSET | flags).outcome.json["settings"]
    assert (settings["learning_rate"], settings["warmup_ratio"]) == (rate, 0.1)


def test_simpo_gets_a_beta_for_mean_log_probabilities(train, tmp_path):
    pairs = tiny.write_rows(tmp_path / "pairs.jsonl", tiny.pairs(8))
    run = train("dpo", data=pairs, loss_type="simpo", stop_at_step=1, exits=75)
    assert run.record["settings"]["beta"] == 2
    assert "beta was 2.0" in run.again(beta=0.1, exits=2).err


def test_weights_that_take_turns_get_a_higher_rate(train, model_of):
    plan = train("dyntrain", model=model_of(num_hidden_layers=12), dry_run=True, json=True, **UNSET).outcome.json
    assert plan["settings"]["learning_rate"] == 1e-3


def test_lora_ends_as_train_does(train):
    flags = UNSET | {"val_set_size": 0, "elastic": True}
    stopped = train("lora", stop_at_step=2, exits=75, **flags)
    assert stopped.again().sha == train("train", **flags).sha


def test_dpo_on_an_adapter_gets_the_adapters_rate(train, tmp_path):
    pairs = tiny.write_rows(tmp_path / "pairs.jsonl", tiny.pairs(8))
    run = train("dpo", model=train("lora").path, data=pairs, **UNSET)
    assert max(run.series("learning_rate")) == 1e-4


@pytest.mark.parametrize("flags", [{"max_steps": 1}, {"warmup_steps": 0}, {"lr_scheduler_type": "constant"}])
def test_no_warm_up_where_it_makes_no_sense(train, flags):
    assert train("lora", **UNSET | flags).series("learning_rate")[0] == 1e-3


def test_a_recipe_keeps_its_values(train, tmp_path):
    (tmp_path / "recipe.yaml").write_text("learning_rate: 5e-5\nwarmup_ratio: 0\n")
    assert train("lora", recipe=tmp_path / "recipe.yaml", **UNSET).series("learning_rate")[0] == 5e-5


def test_cosine_with_restarts_has_a_cycle_for_each_epoch(train):
    rates = train("lora", lr_scheduler_type="cosine_with_restarts", max_steps=12).series("learning_rate")
    assert rates == pytest.approx([1e-2 * (1 + math.cos(math.pi * step / 4)) / 2 for step in range(4)] * 3)


@pytest.fixture
def long_rows(tmp_path):
    words = " ".join(itertools.islice(itertools.cycle(tiny.WORDS), 2100))
    rows = [{"prompt": "red", "completion": "boat"}, {"prompt": words, "completion": "home"}]
    return tiny.write_rows(tmp_path / "long.jsonl", rows)


@pytest.mark.slow
def test_a_long_example_stays_whole(train, tunecrate, preview, model_of, long_rows):
    model = model_of(max_position_embeddings=4096)
    rows = preview(long_rows, model=model)
    assert len(rows[1]["input_ids"]) > 2100
    trained = sum(label != -100 for row in rows for label in row["labels"])
    run = train("lora", model=model, data=long_rows, max_steps=1)
    assert run.record["data"]["counts"]["train"]["trained_tokens"] == trained
    assert tunecrate("eval", run.path, data=long_rows, json=True).json["tokens"] == trained


@pytest.mark.parametrize(("command", "flags"), [("lora", {}), ("grpo", {"reward": "exact_match"}), ("eval", {})])
def test_an_example_beyond_the_model_is_refused(tunecrate, model, long_rows, tmp_path, command, flags):
    error = tunecrate(command, model=model, data=long_rows, output_dir=tmp_path / "out", exits=2, **flags).err
    assert "line 2" in error and "--max_length 2048" in error and "--skip_bad_rows" in error


def test_an_example_that_does_not_fit_in_memory_is_refused(train, model_of, long_rows, monkeypatch):
    monkeypatch.setattr(Machine, "memory", lambda _: 10**8)
    run = train("lora", model=model_of(max_position_embeddings=4096), data=long_rows, max_steps=1, exits=2)
    assert "The longest example has 2,1" in run.err and "--max_length" in run.err
    run.again(max_length=64)


@pytest.mark.slow
def test_dyntrain_trains_the_rows_of_added_tokens(train, tmp_path):
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": f"<x> {w}", "completion": "<x>"} for w in tiny.WORDS])
    runs = [train("dyntrain", data=data, add_tokens="<x>", learning_rate=rate) for rate in (1e-2, 2e-2)]
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        assert not torch.equal(*(tensors_in(run.path / "model")[name][-1] for run in runs))
    frozen = train("dyntrain", data=data, add_tokens="<x>", train_non_linear_layers=False, exits=2)
    assert "never learned these tokens" in frozen.err


def test_train_exits_4_if_the_result_is_no_better(train, tunecrate, tmp_path):
    seen, unseen = ([{"prompt": word, "completion": answer} for word in tiny.WORDS] for answer in ("red", "7 7 7 7"))
    data = {
        "data": tiny.write_rows(tmp_path / "seen.jsonl", seen),
        "eval_data": tiny.write_rows(tmp_path / "unseen.jsonl", unseen),
    }
    served = tmp_path / "served"
    run = train("train", use_lora=False, max_steps=20, eval_steps=20, model_dir=served, json=True, exits=4, **data)
    assert run.outcome.json["eval_loss"] > run.outcome.json["base_eval_loss"]
    assert "no better" in run.err and run.record["status"] == "finished"
    tunecrate("verify", run.path)
    assert "already finished" in run.again(exits=4).err
    assert not served.exists()
    run.again(require_gain=False)
    assert (served / "config.json").exists()
