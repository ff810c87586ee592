"""Every pair of features is refused by name before any work, or it resumes and all commands agree on it."""

import functools
import json
import random

import pytest

import tunecrate as api
from benchmarks import forked, gcs, tiny, tiny_agent
from benchmarks.servers import BUCKET, free_port
from tests.support import pairwise, pictures
from tests.support.helpers import words
from trainer import cli

pytestmark = pytest.mark.slow
SWITCHES = ("images", "reasoning", "mix", "continuing", "sweep", "bucket", "workers", "python")
AXES = {
    "objective": ["sft", "dpo", "kto", "grpo", "agent", "distill", "on_policy"],
    "method": ["lora", "full", "dora", "dyntrain"],
    "quantize": [None, "nf4", "int8"],
    "family": ["Qwen3.5", "Gemma 4", "Qwen3-VL", "mixture"],
    **dict.fromkeys(SWITCHES, (False, True)),
}
REFUSED = [
    *(({"method": "full", "quantize": kind}, "Quantized weights") for kind in ("nf4", "int8")),
    *(({"method": "dyntrain", "objective": name}, "--reshuffle_steps") for name in AXES["objective"][1:]),
    ({"family": "mixture", "images": True}, "takes only text"),
    ({"family": "mixture", "method": "dora"}, "--lora_experts"),
    ({"family": "Qwen3-VL", "reasoning": True}, "reasoning"),
]
CASES = pairwise.sampled_cover(AXES, {frozenset(pair.items()) for pair, _ in REFUSED})
PLAIN = {name: values[0] for name, values in AXES.items()}
THINKING = '{"enable_thinking": true}'
COMMANDS = {"agent": "grpo", "on_policy": "distill"}
METHODS = {
    "full": {},
    "lora": {"use_lora": True, "lora_r": 4},
    "dora": {"use_lora": True, "lora_r": 4, "use_dora": True},
    "dyntrain": {"reshuffle_steps": 1},
}
# A score of `eval` on the held-out rows, and the run's name for it.
SAME_SCORE = {
    "sft": ("loss", "eval_loss"),
    **dict.fromkeys(("dpo", "kto"), ("reward_margin", "eval_reward_margin")),
    **dict.fromkeys(("grpo", "agent"), ("varied", "eval_reward/varied")),
    **dict.fromkeys(("distill", "on_policy"), ("loss", "eval_cross_entropy")),
}
CODE = (
    tiny_agent.TOOLS + "\ndef varied(completion_ids, **_):\n    return [sum(ids) % 11 / 10 for ids in completion_ids]\n"
)


def name_of(case):
    return "-".join(name if value is True else value.replace(" ", "") for name, value in case.items() if value)


def write_rows(path, case, seed, count=8):
    rng = random.Random(seed)
    rows = []
    for number in range(count):
        prompt = [{"role": "user", "content": f"{tiny.sentence(rng, 3)} {seed} {number}"}]
        thought = {"reasoning_content": "the river"} if case["reasoning"] else {}
        good, bad = (
            [{"role": "assistant", "content": f"{word} {tiny.sentence(rng, 2)}", **thought}] for word in ("old", "red")
        )
        if case["objective"] == "dpo":
            row = {"prompt": prompt, "chosen": good, "rejected": bad}
        elif case["objective"] == "kto":
            row = {"prompt": prompt, "completion": bad if number % 2 else good, "label": not number % 2}
        else:
            row = {"messages": prompt + good}
        if case["images"] and number % 4:
            row["image"] = pictures.save(path.parent / f"{seed}-{number}.png", pictures.noise(number + 9 * seed)).name
        rows.append(row)
    return tiny.write_rows(path, rows)


@pytest.fixture(scope="module")
def base_for(sighted, tmp_path_factory):
    """It has learned to end its answers, as a teacher must."""

    @functools.cache
    def make(family, seed, reasoning):
        folder = tmp_path_factory.mktemp("base")
        model = sighted(family) if family != "mixture" else folder / "random"
        if family == "mixture":
            tiny.save_model(
                model, "qwen3_moe", (sighted("Qwen3.5") / "chat_template.jinja").read_text(), vocab_size=384
            )
            pictures.tokenizer(sighted("Qwen3.5")).save_pretrained(model)
        data = write_rows(
            folder / "rows.jsonl", PLAIN | {"images": family != "mixture", "reasoning": reasoning}, seed, 16
        )
        flags = {"model": model, "data": data, "max_steps": 30, "learning_rate": 1e-2, "classes": False}
        flags["chat_template_kwargs"] = THINKING if reasoning else None
        assert cli.main(words("sft", output_dir=folder / "run", model_dir=folder / "model", **flags)) == 0
        (folder / "model/tunecrate.json").unlink()
        return folder / "model"

    return make


@pytest.fixture
def flags_for(base_for, tmp_path):
    def make(case):
        objective = case["objective"]
        (code := tmp_path / "mine.py").write_text(CODE)
        flags = {"model": base_for(case["family"], 7, False), "data": write_rows(tmp_path / "first.jsonl", case, 1)}
        flags |= {"eval_data": write_rows(tmp_path / "held.jsonl", case, 2, 4), "quantize": case["quantize"]}
        flags |= {"max_steps": 2, "global_batch_size": 4, "learning_rate": 1e-3, "warmup_ratio": 0, "eval_steps": 0}
        flags |= METHODS[case["method"]]
        if case["reasoning"]:
            flags["chat_template_kwargs"] = THINKING
        if case["mix"]:
            second = write_rows(tmp_path / "second.jsonl", case | {"images": False}, 3)
            flags |= {"data": f"{flags['data']},{second}", "data_weights": "2,1"}
        if objective in ("grpo", "agent"):
            flags |= {"reward": f"{code}:varied", "num_generations": 3, "max_completion_length": 6}
        if objective == "agent":
            flags["environment"] = f"{code}:Counter"
        if objective in ("distill", "on_policy"):
            flags |= {"teacher": base_for(case["family"], 8, case["reasoning"]), "max_completion_length": 24}
        if objective == "on_policy":
            flags["on_policy"] = True
        command = "dyntrain" if (objective, case["method"]) == ("sft", "dyntrain") else objective
        return COMMANDS.get(command, command), flags

    return make


@pytest.mark.parametrize(("pair", "message"), REFUSED, ids=[name_of(pair) for pair, _ in REFUSED])
def test_it_is_refused_by_name_before_any_work(tunecrate, flags_for, tmp_path, pair, message):
    command, flags = flags_for(PLAIN | pair)
    assert message in tunecrate(command, output_dir=tmp_path / "run", exits=2, **flags).err
    assert not (tmp_path / "run/metrics.jsonl").exists()


@pytest.fixture
def bucket(monkeypatch):
    with gcs.running(write_interval=0) as running:
        environment = gcs.environment(running.port) | {"TUNECRATE_LEASE_SECONDS": "2"}
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        yield environment


@pytest.mark.ci_cases(3)
@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_it_resumes_and_every_command_agrees(tunecrate, flags_for, bucket, tmp_path, case):
    command, flags = flags_for(case)
    if case["continuing"]:
        tunecrate(command, output_dir=tmp_path / "parent", **flags | {"max_steps": 1})
        flags["model"] = tmp_path / "parent"

    def train(through_python=False, exits=0, **more):
        if through_python:
            getattr(api, command)(nproc=1 + case["workers"], **flags | more)
        elif case["workers"] and "sweep" not in more:
            ranks = forked.rank_environments(2, free_port())
            started = [forked.start(words(command, **flags | more), tmp_path / "log", each | bucket) for each in ranks]
            assert list(map(forked.wait, started)) == [exits] * 2, (tmp_path / "log").read_text()
        else:
            tunecrate(command, exits=exits, nproc=1 + case["workers"], **flags | more)

    unbroken = tmp_path / "unbroken"
    train(output_dir=unbroken)
    folder = f"gs://{BUCKET}/run" if case["bucket"] else str(tmp_path / "run")
    run = f"{folder}/seed-42" if case["sweep"] else folder
    grid = {"sweep": '{"seed": [42]}'} if case["sweep"] else {}
    train(output_dir=folder, stop_at_step=1, exits=75, **grid)
    train(case["python"], output_dir=folder, cache_dir=tmp_path / "empty", **grid)

    record = json.loads((unbroken / "run.json").read_text())
    lines = map(json.loads, (unbroken / "metrics.jsonl").read_text().splitlines())
    reported = {name: value for line in lines for name, value in line.items()} | record.get("saved_scores", {})
    assert tunecrate("verify", run, json=True).json["ok"]
    assert (
        tunecrate("compare", run, unbroken, json=True, output_dir=tmp_path / "page").json[0]["eval_loss"]
        == reported["eval_loss"]
    )
    if not case["bucket"]:
        assert json.loads((tmp_path / run / "run.json").read_text())["weights_sha256"] == record["weights_sha256"]

    ours, theirs = SAME_SCORE[case["objective"]]
    offered = {"environment": flags.get("environment")}
    scoring = {"generate": True, "metric": flags["reward"], **offered} if "reward" in flags else {}
    scores = tunecrate("eval", run, json=True, output_dir=tmp_path / "eval", **scoring).json
    assert scores[ours] == pytest.approx(reported[theirs], rel=2e-3, abs=2e-4)

    rows = {"data": write_rows(tmp_path / "new.jsonl", case | {"objective": "sft"}, 4, 3)}
    asking = {**rows, "max_new_tokens": 12, "classes": False}
    compared = tunecrate("compare", run, unbroken, json=True, output_dir=tmp_path / "page", **asking | offered).json
    assert [each["against_first"]["difference"] for each in compared] == [0, 0]
    if case["objective"] == "agent":
        assert "trained to call" in tunecrate("predict", run, output=tmp_path / "out.jsonl", exits=2, **asking).err
    else:
        tunecrate("predict", run, output=tmp_path / "out.jsonl", **asking)
        tunecrate("eval", run, generate=True, output_dir=tmp_path / "answers", **asking)
        predicted, evaluated = (
            list(map(json.loads, (tmp_path / name).read_text().splitlines()))
            for name in ("out.jsonl", "answers/predictions.jsonl")
        )
        for one, other in zip(predicted, evaluated, strict=True):
            assert one["error"] or other["prediction"].endswith(one["prediction"])
    if flags.get("use_lora"):
        tunecrate("merge", adapter=run, output_dir=tmp_path / "merged", check=False)
        merged, adapter = (
            tunecrate("eval", model, json=True, **rows).json["loss"] for model in (tmp_path / "merged", run)
        )
        assert merged == pytest.approx(adapter, rel=0.02)
