import math
import re
import shlex
from html import unescape

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.support.helpers import ROOT, Run
from trainer.reporting import charts, report
from trainer.run.folder import RunFolder
from trainer.run.scores import HeldOutScores

STORED = Run(ROOT / "tests/fixtures/format-1/lora")


@pytest.mark.parametrize(
    ("command", "flags", "named", "absent"),
    [
        ("lora", {}, ["--lora_r=16", "--lora_alpha=32", "--optim=adamw_torch_fused"], "churn"),
        ("sft", {"optim": "sgd"}, ["--max_grad_norm=1", "--lr_scheduler_type=linear"], "lora"),
        ("dyntrain", {}, ["--churn_percent=100", "--reshuffle_steps=1"], "lora"),
    ],
)
def test_the_command_names_the_defaults_and_gives_the_same_bits(
    train, tunecrate, tmp_path, command, flags, named, absent
):
    run = train(command, learning_rate=None, max_steps=None, global_batch_size=16, **flags)
    page = unescape((run.path / "report.html").read_text())
    words = shlex.split(page.split("<pre>")[-1].split("</pre>")[0].replace("\\\n", ""))
    everywhere = [
        f"--learning_rate={run.record['settings']['learning_rate']}",
        "--num_train_epochs=3",
        "--seed=42",
        "--nproc=1",
    ]
    assert {*named, *everywhere} <= {word.removesuffix(".0") for word in words}
    assert not [word for word in words if word.startswith(f"--{absent}")]
    assert f"torch {run.record['packages']['torch']}" in page
    assert run.record["data"]["sources"][0]["checksum"] in page
    again = tunecrate(*words[1:], output_dir=tmp_path / "again", json=True)
    assert again.json["weights_sha256"] == run.sha
    assert "no effect" not in again.err


@pytest.mark.slow
@given(st.lists(st.floats(width=32), min_size=1, max_size=4))
@example([-1.0])
@example([-2.0, -1.0])
@example([-1e-9, 0.0])
@example([1.0, math.nextafter(1, 2)])
def test_any_values_are_charted_inside_the_frame(values):
    lines = [
        {"step": step, "loss": value, "grad_norm": value, "tokens": 1, "seconds": step - 1}
        for step, value in enumerate(values, 1)
    ]
    heights = [float(y) for y in re.findall(r'cy="(.*?)"', report.render(RunFolder(STORED.path).require(), lines))]
    assert len(heights) == 2 * sum(map(math.isfinite, values)) + len(values) - 1
    assert all(charts.TOP <= y <= charts.HEIGHT - charts.BOTTOM for y in heights)


def test_the_held_out_loss_goes_from_the_base_to_the_delivered_weights():
    def losses(record, lines):
        return HeldOutScores(record | {"main_metric": {}}, lines).losses()

    lines = [{"step": step, "eval_loss": loss} for step, loss in ((0, 5.0), (2, 3.0), (4, 4.0))]
    assert losses({}, lines) == [5, 4]
    assert losses({"best_step": 2}, lines) == [5, 3]
    assert losses({}, lines[1:]) == [4]
    assert losses({"base_losses": {"held_out": 6.0}}, lines[1:]) == [6, 4]
    assert losses({}, []) == []


def test_the_run_time_is_that_of_all_starts():
    start = RunFolder(STORED.path).require()["starts"][0]
    record = RunFolder(STORED.path).require() | {"starts": [start | {"seconds": 3600}, start | {"seconds": 65}]}
    assert "<dd>1:01:05</dd>" in report.render(record, STORED.lines)
