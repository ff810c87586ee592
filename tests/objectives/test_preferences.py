"""`dpo`, `kto`, `grpo`: their losses against TRL's, their reference, and their scores."""

import json
import math
import signal

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoTokenizer

from benchmarks import forked, tiny
from benchmarks.servers import free_port
from tests.support.helpers import Run, load, summed_loss, words
from trainer.run.reference_file import ReferenceFile

SAME_STEPS = {"max_steps": 6, "learning_rate": 1e-3}


@pytest.fixture(scope="session")
def feedback(tmp_path_factory):
    folder = tmp_path_factory.mktemp("feedback")
    return {
        "dpo": tiny.write_rows(folder / "pairs.jsonl", tiny.pairs(13)),
        "kto": tiny.write_rows(folder / "labelled.jsonl", tiny.labelled(13)),
    }


def as_text(rows):
    """Without a chat template, TRL's trainers read the same tokens as ours."""
    return [
        {name: " " + cell[-1]["content"] if isinstance(cell, list) else cell for name, cell in row.items()}
        for row in rows
    ]


def their_run(kind, model, rows, folder, options, adapter=None):
    import trl
    from trl.experimental import cpo, orpo

    module = {"CPO": cpo, "ORPO": orpo}.get(kind, trl)
    usual = {"logging_steps": 1, "bf16": False, "use_cpu": True, "report_to": [], "save_strategy": "no"}
    usual |= {"per_device_train_batch_size": 4, "train_sampling_strategy": "sequential"}
    config = getattr(module, f"{kind}Config")(folder, **usual | SAME_STEPS | options)
    tokenizer, network = AutoTokenizer.from_pretrained(model), load(model)
    if adapter:
        torch.manual_seed(42)
        network = get_peft_model(network, adapter)
    trainer = getattr(module, f"{kind}Trainer")(
        network, args=config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer
    )
    trainer.train()
    return trainer.model, trainer.state.log_history[:-1]


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("kind", "ours", "theirs"),
    [
        ("DPO", {}, {}),
        ("DPO", {"use_lora": True, "beta": 0.5}, {"beta": 0.5}),
        ("DPO", {"loss_type": "ipo"}, {"loss_type": ["ipo"]}),
        ("DPO", {"sft_weight": 0.5}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]}),
        ("CPO", {"loss_type": "simpo", "beta": 2}, {"loss_type": "simpo", "cpo_alpha": 0, "beta": 2}),
        ("ORPO", {"loss_type": "orpo"}, {}),
        ("KTO", {"undesirable_weight": 1.5, "beta": 0.3}, {"undesirable_weight": 1.5, "beta": 0.3}),
    ],
)
def test_losses_and_gradients_equal_trl(train, model_of, tmp_path, kind, ours, theirs):
    command, model = "kto" if kind == "KTO" else "dpo", model_of(template=None)
    mostly_good = [row | {"label": index % 4 > 0} for index, row in enumerate(tiny.labelled(8))]  # The baseline rises.
    rows = as_text(mostly_good if kind == "KTO" else tiny.pairs(8))
    in_order = list(Dataset.from_list(rows).shuffle(seed=42)) if kind == "KTO" else rows  # KTOTrainer shuffles once.
    data = tiny.write_rows(tmp_path / "rows.jsonl", in_order)
    bare = {"dataset_type": "s2s", "shuffle": False, "micro_batch_tokens": 32}
    run = train(command, model=model, data=data, **bare | SAME_STEPS | ours)
    adapter = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear") if "use_lora" in ours else None
    network, history = their_run(kind, model, rows, tmp_path / "trl", theirs, adapter)
    for name in ("loss", "grad_norm"):
        assert run.series(name) == pytest.approx([line[name] for line in history], rel=2e-4)
    if kind == "KTO":
        assert max(run.series("baseline")) > 0.01
    if not adapter:
        for name, value in network.state_dict().items():
            assert (run.weights[name] - value).abs().mean() < 1e-6, name


@pytest.mark.parametrize("command", ["dpo", "kto"])
def test_the_loss_does_not_depend_on_micro_batches(train, feedback, command):
    flags = {"data": feedback[command], "max_steps": 6, "learning_rate": 1e-3}
    whole, split = train(command, **flags), train(command, per_device_train_batch_size=1, **flags)
    for name in ("loss", "grad_norm", "reward_margin", *["baseline"] * (command == "kto")):
        assert split.series(name) == pytest.approx(whole.series(name), rel=1e-3, abs=1e-4)


def test_a_pair_computes_its_prompt_once(train, preview, feedback):
    (line,) = train("dpo", data=feedback["dpo"], max_steps=1, global_batch_size=1, shuffle=False).lines
    pair = preview(feedback["dpo"])[0]
    prompt = pair["chosen"]["labels"].count(-100)
    assert line["computed_tokens"] <= sum(len(side["input_ids"]) for side in pair.values()) - prompt


@pytest.mark.ci_cases(2)
@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("dpo", {}),
        ("dpo", {"use_lora": True, "quantize": "nf4"}),
        ("dpo", {"use_lora": True, "loss_type": "orpo"}),
        ("kto", {"use_lora": True, "quantize": "int8"}),
    ],
)
@pytest.mark.slow
def test_a_stopped_run_ends_on_the_same_bits_and_replays(train, tunecrate, feedback, command, flags):
    flags = flags | {"data": feedback[command], "val_set_size": 3, "eval_steps": 2}
    unbroken, stopped = train(command, **flags), train(command, exits=75, stop_at_step=2, **flags)
    resumed = stopped.again()
    resumed.assert_same_as(unbroken)
    assert "reference pass" not in resumed.err
    tunecrate("verify", unbroken.path, replay=True)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("damage", [lambda data: data[:-5], lambda data: data[:9] + b"x" + data[10:], lambda _: b""])
def test_a_damaged_reference_is_computed_again_from_the_starting_weights(train, feedback, damage):
    unbroken = train("dpo", data=feedback["dpo"])
    stopped = train("dpo", data=feedback["dpo"], exits=75, stop_at_step=2)
    (path,) = (stopped.path / "reference").iterdir()
    path.write_bytes(damage(path.read_bytes()))
    stopped.again().assert_same_as(unbroken)


def test_a_stop_in_the_reference_pass_loses_one_batch(train, feedback, monkeypatch):
    append, appended = ReferenceFile.append, []

    def stop_after_two(file, values):
        append(file, values)
        appended.append(len(values))
        if len(appended) == 2:
            signal.raise_signal(signal.SIGTERM)

    unbroken = train("dpo", data=feedback["dpo"])
    monkeypatch.setattr(ReferenceFile, "append", stop_after_two)
    train("dpo", data=feedback["dpo"], exits=75).again().assert_same_as(unbroken)
    assert appended == [4, 4, 4, 1]


@pytest.mark.parametrize("command", ["dpo", "kto"])
def test_the_reference_includes_the_adapter_of_a_run(train, preview, model, feedback, command):
    parent = train("lora")
    run = train(command, model=parent.path, data=feedback[command], shuffle=False, global_batch_size=2)
    assert run.losses[0] == pytest.approx(math.log(2) if command == "dpo" else 0.5, abs=1e-5)
    network = PeftModel.from_pretrained(load(model), parent.path / "model")
    good = [row.get("chosen", row) for row in preview(feedback[command])[:2] if row.get("label", True)]
    expected = -sum(summed_loss(network, row).item() for row in good) / len(good)
    assert run.series("chosen_log_prob")[0] == pytest.approx(expected, abs=1e-3)


@pytest.mark.ci_cases(3)
@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "flags"),
    [("dpo", {"use_lora": True}), ("dpo", {"fsdp": True}), ("kto", {}), ("kto", {"fsdp": True})],
)
def test_two_ranks_match_one_and_resume_exactly(train, model, feedback, tmp_path, command, flags):
    flags = flags | {"model": model, "data": feedback[command], "eval_data": feedback[command], "max_steps": 6}
    flags |= {"global_batch_size": 4, "learning_rate": 1e-3, "warmup_ratio": 0, "micro_batch_tokens": 64}

    def two_ranks(name, exits=0, **more):
        forked.run_ranks(
            words(command, output_dir=tmp_path / name, **flags | more), tmp_path / "log", free_port(), exits
        )
        return Run(tmp_path / name)

    alone, unbroken = train(command, **flags), two_ranks("unbroken")
    for name in ("loss", "eval_loss", "grad_norm"):
        assert unbroken.series(name) == pytest.approx(alone.series(name), rel=1e-3, abs=1e-4)
    two_ranks("stopped", exits=75, stop_at_step=3)
    two_ranks("stopped").assert_same_as(unbroken)


@pytest.mark.slow
@pytest.mark.ci_cases(2)
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("command", "flags"), [("dpo", {}), ("dpo", {"use_lora": True, "quantize": "nf4"}), ("kto", {"use_lora": True})]
)
def test_on_a_gpu(train, feedback, command, flags):
    flags = flags | {"data": feedback[command], "learning_rate": 1e-3, "val_set_size": 3}
    on_cpu, run = train(command, use_cpu=True, **flags), train(command, **flags)
    assert run.losses[0] == pytest.approx(on_cpu.losses[0], abs=1e-4)
    assert run.losses == pytest.approx(on_cpu.losses, abs=0.05)
    train(command, exits=75, stop_at_step=2, **flags).again().assert_same_as(run)


def test_eval_ranks_pairs_beside_the_base(train, tunecrate, preview, model, feedback):
    run = train("dpo", data=feedback["dpo"], val_set_size=3, learning_rate=1e-3)
    found = tunecrate("eval", run.path, data=feedback["dpo"], json=True).json
    for scores, folder in ((found, run.path / "model"), (found["base"], model)):
        network = load(folder)
        margins = torch.stack(
            [
                summed_loss(network, pair["rejected"]) - summed_loss(network, pair["chosen"])
                for pair in preview(feedback["dpo"])
            ]
        )
        assert scores["preference_accuracy"] == pytest.approx((margins > 0).float().mean().item())
        assert scores["preference_margin"] == pytest.approx(margins.mean().item(), abs=1e-3)
    page = (run.path / "report.html").read_text().lower()
    assert all(title in page for title in ("reward accuracy", "margin", "log-probability"))


@pytest.mark.parametrize("command", ["dpo", "kto"])
def test_train_picks_the_command_from_the_data(tunecrate, model, feedback, tmp_path, command):
    outcome = tunecrate(
        "train", model=model, data=feedback[command], output_dir=tmp_path, max_steps=2, require_gain=False
    )
    assert f"tunecrate {command} " in outcome.err
    assert json.loads((tmp_path / "run.json").read_text())["command"] == command


def test_an_imbalance_is_given_in_numbers(train, tmp_path):
    rows = [row | {"label": index < 2} for index, row in enumerate(tiny.labelled(10))]
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    assert "The 2 good and 8 bad answers" in (err := train("kto", data=data, max_steps=1).err)
    assert "--desirable_weight of 4 to 5.33" in err
    assert "out of balance" not in train("kto", data=data, max_steps=1, desirable_weight=4).err


@pytest.mark.parametrize(
    ("command", "data", "flags", "message"),
    [
        ("sft", None, {"beta": 0.2}, "`dpo`, `kto`, `grpo`"),
        ("dpo", "dpo", {"desirable_weight": 2}, "`kto`"),
        ("dpo", "dpo", {"quantize": "nf4"}, "--use_lora"),
        ("dpo", "kto", {}, "`chosen` and `rejected`"),
        ("kto", None, {}, "`label`"),
        ("sft", "dpo", {}, "dpo"),
        ("sft", "kto", {}, "kto"),
    ],
)
def test_what_does_not_fit_is_refused(train, chats, feedback, command, data, flags, message):
    assert message in train(command, exits=2, data=feedback.get(data, chats), **flags).err


@pytest.mark.parametrize("command", ["dpo", "kto"])
def test_eval_repeats_the_rewards_of_a_run_that_went_on_from_an_adapter(train, tunecrate, feedback, command):
    parent = train("lora", val_set_size=8)
    run = train(command, model=parent.path, data=feedback[command], val_set_size=5, learning_rate=1e-3)
    found = tunecrate("eval", run.path, json=True).json
    for name in ("reward_margin", "reward_accuracy"):
        assert found[name] == pytest.approx(run.series(f"eval_{name}")[-1], abs=1e-4)


def test_a_step_without_a_bad_answer_logs_no_figure_for_them(train, feedback):
    last = train("kto", data=feedback["kto"], shuffle=False).lines[-1]  # The thirteenth row, which is good.
    assert last["chosen_log_prob"] < 0 and "rejected_log_prob" not in last
