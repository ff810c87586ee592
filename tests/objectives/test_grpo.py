"""`grpo`: its loss against TRL's, its data, its rewards, and its stops."""

import signal

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

import tunecrate as api
from benchmarks import forked, tiny
from benchmarks.servers import free_port
from tests.support.helpers import Run, load, words
from trainer.model.generation.generator import Generator

REWARDS = """
import os, random, re, signal, time

def vowels(completions, **_):
    texts = [one if isinstance(one, str) else one[0]["content"] for one in completions]
    return [sum(map(text.count, "aeiou")) / 10 for text in texts]

def some(completion_ids, number, **_):
    return [None if ids[0] % 3 == 0 else float(ids[0] % 2) for ids in completion_ids]

def except_even_rows(completions, number):
    return [0.5 if row % 2 == 0 else score for row, score in zip(number, vowels(completions))]

def noisy(completions):
    return [random.random() for _ in completions]

def constant(completions):
    return [1] * len(completions)

async def logs(completions, log_metric, log_extra, trainer_state, **_):
    log_metric("done", trainer_state.global_step)
    log_extra("size", ["<b>"] * len(completions))
    return vowels(completions)

def faulty(completions, number, trainer_state):
    fault = os.environ.get("FAULT") if 9 in number else None
    if fault == "raise":
        raise KeyError("lost")
    if fault == "hang":
        re.match("(a+)+$", "a" * 99 + "!")
    if fault and fault.startswith("SIG"):
        os.kill(os.getppid(), getattr(signal, fault))
        time.sleep(100)
    scores = vowels(completions)
    return {"nan": [float("nan") if row == 9 else 0 for row in number]}.get(fault, scores)
"""


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grpo")
    (folder / "rewards.py").write_text(REWARDS)
    return folder / "rewards.py", tiny.write_rows(folder / "prompts.jsonl", tiny.prompts(13))


@pytest.fixture
def grpo(train, inputs):
    def start(reward="vowels", **flags):
        named = ",".join(f"{inputs[0]}:{name}" if f"def {name}(" in REWARDS else name for name in reward.split(","))
        usual = {"data": inputs[1], "reward": named, "num_generations": 4, "max_completion_length": 8}
        return train("grpo", **usual | flags)

    return start


@pytest.fixture
def sampled(monkeypatch):
    """Each call of the sampler, as its prompts and its answers."""
    sample, calls = Generator.sample, []

    def watched(self, prompts, *rest):
        calls.append(([prompt.ids for prompt in prompts], sample(self, prompts, *rest)))
        return calls[-1][1]

    monkeypatch.setattr(Generator, "sample", watched)
    return calls


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"use_lora": True, "beta": 0.3, "temperature": 0.7}, {"beta": 0.3, "temperature": 0.7}),
        ({"beta": 0.3, "micro_batch_tokens": 40}, {"beta": 0.3}),
    ],
)
def test_given_the_same_samples_losses_and_gradients_equal_trl(grpo, sampled, tmp_path, ours, theirs):
    from trl import GRPOConfig, GRPOTrainer

    model, same = (
        tiny.save_model(tmp_path / "model", eos_token_id=list(range(100, 140))),
        {"max_steps": 3, "learning_rate": 1e-3},
    )
    run = grpo("except_even_rows,some", model=model, reward_weights="1,0.5", shuffle=False, **same | ours)
    steps, functions = iter(sampled), {}
    exec(REWARDS, functions)

    class OnOurSamples(GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            prompts, samples = next(steps)
            assert prompt_ids[::4] == prompts
            return [sample.ids for sample in samples], None, None

    usual = {"logging_steps": 1, "bf16": False, "use_cpu": True, "report_to": [], "save_strategy": "no"}
    usual |= {"per_device_train_batch_size": 16, "num_generations": 4, "shuffle_dataset": False}
    config, network = GRPOConfig(tmp_path / "trl", reward_weights=[1, 0.5], **usual | same | theirs), load(model)
    if "use_lora" in ours:
        torch.manual_seed(42)
        network = get_peft_model(network, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    tokenizer = AutoTokenizer.from_pretrained(model)
    texts = iter([run_text(tokenizer, one) for one in samples] for _, samples in sampled)
    rewards = [lambda number, **_: functions["except_even_rows"](next(texts), number), functions["some"]]
    trainer = OnOurSamples(network, rewards, config, Dataset.from_list(tiny.prompts(13)), processing_class=tokenizer)
    trainer.train()
    history = trainer.state.log_history[:-1]
    assert len({len(sample.ids) for sample in sampled[0][1]}) > 2
    for name in ("loss", "grad_norm", "reward", "entropy", *["kl"] * ("beta" in ours)):
        assert run.series(name) == pytest.approx([line[name] for line in history], rel=1e-3, abs=1e-6), name
    for name, value in {} if "use_lora" in ours else trainer.model.state_dict().items():
        assert (run.weights[name] - value).abs().mean() < 1e-6, name


def run_text(tokenizer, sample):
    return tokenizer.decode(sample.ids[: len(sample.ids) - sample.stopped], skip_special_tokens=True)


def test_equal_groups_are_not_computed_and_a_prompt_only_once(grpo, sampled):
    (line,) = grpo("except_even_rows", max_steps=1, global_batch_size=2, shuffle=False, max_completion_length=20).lines
    ((prompts, samples),) = sampled
    assert line["equal_groups"] == 0.5
    assert line["trained_tokens"] == sum(len(sample.ids) for sample in samples[4:])
    assert line["computed_tokens"] <= len(prompts[1]) + line["trained_tokens"] - 4


@pytest.mark.slow
def test_the_reward_rises(grpo):
    rewards = grpo(max_steps=25, val_set_size=3, eval_on_start=True, eval_steps=0).series("eval_reward")
    assert rewards[1] > rewards[0] + 0.3


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", [{"beta": 0.1}, {"use_lora": True, "quantize": "nf4", "lora_dropout": 0.1, "beta": 0.1}]
)
def test_a_stopped_run_ends_on_the_same_bits(grpo, flags):
    flags = flags | {"val_set_size": 3, "eval_steps": 2}
    stopped = grpo("vowels,noisy", exits=75, stop_at_step=2, **flags)
    stopped.again().assert_same_as(grpo("vowels,noisy", **flags))


@pytest.mark.slow
def test_a_run_replays(grpo, tunecrate):
    run = grpo("vowels,regex:^[a-m]", reward_weights="1,2", beta=0.1, use_lora=True)
    assert "first_different_step" in tunecrate("verify", run.path, replay=True, json=True).json


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", "raised KeyError: 'lost'"),
        ("hang", "didn't return within 0.3 s"),
        ("nan", "returned nan"),
    ],
)
def test_a_faulty_function_is_named_with_its_row_and_nothing_is_lost(grpo, monkeypatch, fault, message):
    unbroken = grpo("faulty", shuffle=False)
    monkeypatch.setenv("FAULT", fault)
    failed = grpo("faulty", shuffle=False, reward_timeout=0.3, exits=2)
    assert f"prompts.jsonl, line 10, faulty {message}" in failed.err
    assert failed.checkpoints == [2]
    monkeypatch.delenv("FAULT")
    failed.again().assert_same_as(unbroken)


def signal_in_call(owner, method, count, number):
    import importlib
    import os

    kind = getattr(importlib.import_module(owner.rpartition(".")[0]), owner.rpartition(".")[2])
    original, calls = getattr(kind, method), []

    def signalling(*arguments):
        calls.append(1)
        if len(calls) == count:
            os.kill(os.getpid(), number)
        return original(*arguments)

    setattr(kind, method, signalling)


@pytest.mark.ci_cases(1)
@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_signals_in_sampling_in_a_reward_and_in_the_update(model, inputs, tmp_path, ranks):
    from functools import partial

    flags = {"model": model, "data": inputs[1], "reward": f"{inputs[0]}:faulty", "use_lora": True, "shuffle": False}
    flags |= {"max_steps": 4, "global_batch_size": 3, "max_completion_length": 8, "save_steps": 2, "lr": 1e-2}

    def codes(name, prepare=None, **environment):
        argv, port = words("grpo", output_dir=tmp_path / name, **flags), free_port()
        each = forked.rank_environments(ranks, port)
        started = [forked.start(argv, tmp_path / "log", own | environment, prepare) for own in each]
        return list(map(forked.wait, started))

    assert codes("unbroken") == [0] * ranks
    for number in (signal.SIGKILL, signal.SIGTERM):
        sampling = partial(signal_in_call, "trainer.model.generation.packed_decoder.PackedDecoder", "step", 18, number)
        update = partial(signal_in_call, "trainer.training.optimizer.Optimizer", "update", 1, number)
        for outcome in (
            codes(number.name, sampling),
            codes(number.name, update),
            codes(number.name, FAULT=number.name),
        ):
            assert -9 in outcome if number == signal.SIGKILL else outcome == [75] * ranks, (
                tmp_path / "log"
            ).read_text()
        assert codes(number.name) == [0] * ranks
        Run(tmp_path / number.name).assert_same_as(Run(tmp_path / "unbroken"))


@pytest.mark.slow
def test_two_ranks_take_the_steps_of_one(grpo, model, inputs, tmp_path):
    alone = grpo(beta=0.1, val_set_size=3, global_batch_size=3, learning_rate=1e-4)
    flags = {name: alone.record["requested"][name] for name in ("model", "beta", "max_steps", "learning_rate")}
    flags["warmup_ratio"] = 0
    flags |= {"data": inputs[1], "reward": f"{inputs[0]}:vowels", "num_generations": 4, "max_completion_length": 8}
    argv = words("grpo", output_dir=tmp_path / "two", val_set_size=3, global_batch_size=3, **flags)
    forked.run_ranks(argv, tmp_path / "log", free_port())
    for name in ("reward", "grad_norm", "eval_reward"):
        assert Run(tmp_path / "two").series(name) == pytest.approx(alone.series(name), rel=1e-3)


def test_a_changed_reward_file_is_refused(grpo, tmp_path):
    (path := tmp_path / "mine.py").write_text(REWARDS)
    stopped = grpo(f"{path}:vowels", exits=75, stop_at_step=1)
    assert "reward was" in stopped.again(reward=f"{path}:vowels,json_valid", exits=2).err
    path.write_text(REWARDS + "# changed")
    assert "has changed" in stopped.again(exits=2).err


@pytest.mark.slow
def test_a_function_that_failed_may_be_fixed_once(grpo, tmp_path, monkeypatch):
    (path := tmp_path / "mine.py").write_text(REWARDS)
    unbroken = grpo(f"{path}:faulty", shuffle=False)
    monkeypatch.setenv("FAULT", "raise")
    failed = grpo(f"{path}:faulty", shuffle=False, exits=2)
    path.write_text(fixed := REWARDS.replace('raise KeyError("lost")', "pass"))
    assert "code has changed since it failed" in failed.again(stop_at_step=3, exits=75).err
    path.write_text(fixed + "# changed")
    assert "has changed" in failed.again(exits=2).err
    path.write_text(fixed)
    failed.again().assert_same_as(unbroken)


@pytest.mark.slow
def test_a_column_named_reference_is_the_reference(grpo, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": word, "reference": 7} for word in tiny.WORDS[:8]])
    run = grpo("vowels,final_number", data=rows)
    assert run.series("answers")[0]["reference"] == "7"


def test_no_signal_is_explained(grpo):
    run = grpo("constant", exits=3)
    assert "Up to step 3, all answers to a prompt got the same reward" in run.err and "No model is saved" in run.err
    assert run.series("computed_tokens") == [0] * 4


def test_metrics_and_the_report_show_what_it_learns(grpo):
    run = grpo("logs,length_limit:4", val_set_size=2)
    assert run.series("logged/done") == [0, 1, 2, 3]
    line = run.lines[0]
    assert line["reward"] == pytest.approx(line["reward/logs"] + line["reward/length_limit"])
    assert line["answers"]["samples"][0]["reward"] > line["answers"]["samples"][1]["reward"]
    page = (run.path / "report.html").read_text()
    assert all(text in page for text in ("Sampled answers", "Entropy per token", "Held-out reward", "size: &lt;b&gt;"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"reward": "final_numbr"}, "Did you mean final_number?"),
        ({"reward": "exact_match"}, "needs a reference answer"),
        ({"reward": "regex:("}, "can't be read"),
        ({"reward_weights": "1,2"}, "2 value(s) for 1 reward(s)"),
        ({"fsdp": "full_shard"}, "--fsdp can't take effect"),
        ({"packing": True}, "--packing can't take effect"),
        ({"loss_type": "ipo"}, "it belongs to `dpo`"),
        ({"max_length": 5}, "has a prompt within max_length 5"),
    ],
)
def test_what_cannot_work_is_refused(grpo, flags, message):
    assert message in grpo(exits=2, **flags).err


def test_other_commands_refuse_its_flags(train):
    assert "it belongs to `grpo`" in train("lora", temperature=0.5, exits=2).err


def test_every_shape_gives_the_prompt_that_a_server_would(preview, model, tmp_path):
    user, answer = {"role": "user", "content": "red boat"}, {"role": "assistant", "content": "7"}
    rows = [{"prompt": "red boat"}, {"question": "red boat", "answer": 7, "label": False}, {"prompt": [user]}]
    rows += [{"messages": [user]}, {"messages": [user, answer]}, {"question": "red boat", "answer": [1, 2]}]
    expected = AutoTokenizer.from_pretrained(model).apply_chat_template([user], add_generation_prompt=True)
    shown = preview(tiny.write_rows(tmp_path / "rows.jsonl", [*rows, {"prompt": " "}]), reward="json_valid")
    assert [row["input_ids"] for row in shown] == [expected["input_ids"]] * len(rows)
    (tmp_path / "rows.csv").write_text("prompt\nred boat\n")
    assert preview(tmp_path / "rows.csv", reward="json_valid") == shown[:1]


@pytest.mark.slow
def test_eval_scores_with_the_same_functions(grpo, tunecrate, inputs, tmp_path):
    run = grpo("vowels,length_limit:5", val_set_size=4, use_lora=True)
    flags = {"generate": True, "json": True, "output_dir": tmp_path / "eval"}
    scores = tunecrate("eval", run.path, metric=f"{inputs[0]}:vowels", **flags).json
    assert scores["vowels"] == pytest.approx(run.series("eval_reward/vowels")[-1])
    assert tunecrate("eval", run.path, data=inputs[1], **flags).json["length_limit"] >= 0
    assert "Add --generate" in tunecrate("eval", run.path, exits=2).err


def test_the_plan_counts_the_cache(tunecrate, model, inputs):
    flags = {"model": model, "data": inputs[1], "reward": "json_valid", "dry_run": True, "json": True}
    short, long = (tunecrate("grpo", max_completion_length=length, **flags).json for length in (32, 96))
    answers, per_token = 8 * 8, 2 * 2 * 16 * 4
    assert long["memory"]["key-value cache"] - short["memory"]["key-value cache"] == answers * 64 * per_token


@pytest.mark.slow
def test_a_callable_from_python_resumes_until_it_changes(model, tmp_path):
    def counting(letter):
        return lambda completions, **_: [one[0]["content"].count(letter) for one in completions]

    flags = {"model": model, "data": tiny.prompts(4), "output_dir": tmp_path, "max_completion_length": 8}
    with pytest.raises(api.Stopped):
        api.grpo(reward=[counting("e"), "json_valid"], stop_at_step=1, **flags)
    with pytest.raises(api.UsageError, match="reward was"):
        api.grpo(reward=[counting("a"), "json_valid"], **flags)
    assert api.grpo(reward=[counting("e"), "json_valid"], **flags).metrics[-1]["reward/function"] > 0


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [{"beta": 0.1}, {"use_lora": True, "quantize": "nf4"}])
@pytest.mark.slow
def test_it_resumes_on_a_gpu(grpo, flags):
    unbroken = grpo(max_steps=2, **flags)
    assert "gpus" in unbroken.record["hardware"]
    grpo(max_steps=2, exits=75, stop_at_step=1, **flags).again().assert_same_as(unbroken)
