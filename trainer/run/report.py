"""report.html: one file, no scripts, nothing fetched."""

import math
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from trainer import console
from trainer.data import counts
from trainer.run.folder import Record
from trainer.run.metrics import Line
from trainer.settings import arguments

WIDTH, HEIGHT, LEFT, TOP, RIGHT, BOTTOM = 400, 190, 54, 10, 14, 24
MOST_POINTS = 500
# These say how one start was run, not what was trained.
NOT_REPRODUCED = (
    "output_dir",
    "model_dir",
    "max_runtime",
    "stop_at_step",
    "node_rank",
    "gradient_checkpointing",
    "gradient_accumulation_steps",
)


@dataclass
class Chart:
    title: str
    points: list[tuple[float, float]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    stops: list[float]


def reproducing_settings(record: Record) -> dict[str, Any]:
    settings = {name: value for name, value in record["settings"].items() if name not in NOT_REPRODUCED}
    if settings["max_steps"]:
        del settings["num_train_epochs"]
    return settings


def run_time(record: Record) -> str:
    """Of all the run's starts together."""
    return console.duration(sum(start.get("seconds", 0) for start in record["starts"]))


def _ticks(low: float, high: float, least_gap: float = 0) -> list[float]:
    rough = max((high - low) / 4, least_gap)
    power = 10 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [gap * index for index in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def _chart(title: str, series: list[tuple[int, float]], steps: int, stops: list[int]) -> Chart:
    buckets = np.array_split(np.array(series, dtype=float), min(len(series), MOST_POINTS))
    shown = [bucket.mean(0) for bucket in buckets]
    top = max(value for _, value in shown) or 1.0
    low = min(value for _, value in shown) if "oss" in title else 0.0
    levels = _ticks(low if low < top else 0.0, top)

    def x(step: float) -> float:
        return round(LEFT + (WIDTH - LEFT - RIGHT) * step / steps, 1)

    def y(value: float) -> float:
        return round(HEIGHT - BOTTOM - (HEIGHT - TOP - BOTTOM) * (value - levels[0]) / (levels[-1] - levels[0]), 1)

    return Chart(
        title,
        [(x(step), y(value)) for step, value in shown],
        [(x(step), f"{step:,.0f}") for step in _ticks(0, steps, 1) if step <= steps],
        [(y(level), f"{level:,.0f}" if level >= 1000 else f"{level:.4g}") for level in levels],
        [x(step) for step in stops],
    )


def render(record: Record, lines: list[Line]) -> str:
    def series(name: str) -> list[tuple[int, float]]:
        return [(line["step"], line[name]) for line in lines if line.get(name) is not None]

    trained = [line for line in lines if "loss" in line]
    plotted = {
        "Loss": series("loss"),
        "Held-out loss": series("eval_loss"),
        "Learning rate": series("learning_rate"),
        "Gradient norm": series("grad_norm"),
        "Tokens per second": [(line["step"], line["tokens"] / line["seconds"]) for line in trained],
        "Share of the model trained": series("trained_share"),
    }
    stops = [start["last_step"] for start in record["starts"] if start.get("outcome") not in (None, "finished")]
    figures = {"Steps": f"{record['step']:,} of {record['steps']:,}"}
    for title in ("Loss", "Held-out loss"):
        if values := plotted[title]:
            figures[title] = " → ".join(f"{value:.3f}" for _, value in values[:: max(1, len(values) - 1)])
    if trained:
        figures["Tokens per second"] = (
            f"{sum(line['tokens'] for line in trained) / sum(line['seconds'] for line in trained):,.0f}"
        )
    figures["Run time"] = run_time(record)
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    words = arguments.join(record["command"], reproducing_settings(record))
    return environment.from_string(Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")).render(
        record=record,
        name=Path(record["settings"]["output_dir"]).name,
        figures=figures,
        charts=[_chart(title, values, record["steps"], stops) for title, values in plotted.items() if values],
        frame={
            "width": WIDTH,
            "height": HEIGHT,
            "left": LEFT,
            "top": TOP,
            "right": WIDTH - RIGHT,
            "bottom": HEIGHT - BOTTOM,
        },
        counts={side: counts.describe(values) for side, values in record["data"]["counts"].items()},
        generations=[line for line in lines if "generation" in line][-10:],
        command=f"tunecrate {words[0]} \\\n  " + " \\\n  ".join(map(shlex.quote, words[1:])),
    )
