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
from trainer.run import resume
from trainer.run.folder import Record
from trainer.run.metrics import Line
from trainer.settings import arguments
from trainer.settings.commands import TrainSettings
from trainer.settings.fields import Role, extra_of

WIDTH, HEIGHT, LEFT, TOP, RIGHT, BOTTOM = 400, 190, 54, 10, 14, 24
MOST_POINTS = 500
FINEST_SPAN = 1e-300  # Any less, and the gap between ticks could round to zero.
NOT_REPRODUCED = TrainSettings.having(Role.PER_START)


@dataclass
class Chart:
    title: str
    points: list[tuple[float, float]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    stops: list[float]


def reproducing_settings(record: Record) -> dict[str, Any]:
    settings = {
        name: value for name, value in resume.completed(record["settings"]).items() if name not in NOT_REPRODUCED
    }
    if settings["max_steps"]:
        del settings["num_train_epochs"]
    # Record the back end really used: a recipe's choice can fall back, but a flag can't.
    if settings["attn_implementation"]:
        settings["attn_implementation"] = record["starts"][0].get("attention", settings["attn_implementation"])
    return settings


def reproducing_command(record: Record) -> list[str]:
    """Return the command that reproduces the run. Hyperparameters are spelled out even at their defaults."""
    settings = reproducing_settings(record)
    settings["nproc"] = max(1, record["starts"][0]["hardware"]["ranks"] // settings["nnodes"])
    recorded = resume.settings_of(record)
    always = [
        name
        for name, field in TrainSettings.model_fields.items()
        if name in settings
        and field.default
        and field.default is not True
        and not extra_of(field, "free")
        and ((needed := extra_of(field, "needs")) is None or getattr(recorded, needed))
    ]
    return arguments.join(record["command"], settings, always)


def _requirements(record: Record) -> dict[str, str]:
    """Return what bit-for-bit reproduction depends on, besides the command."""
    first, data = record["starts"][0], record["data"]
    rows: dict[str, str | None] = {}
    rows["Software"] = ", ".join(f"{name} {version}" for name, version in first["packages"].items())
    rows["Image"] = first["image"]
    rows["Threads"] = (threads := first["hardware"].get("threads")) and f"OMP_NUM_THREADS={threads}"
    rows["Model checksum"] = record["model"]["checksum"]
    rows["Code checksums"] = "\n".join(f"{checksum}  --{name}" for name, checksum in record.get("code", {}).items())
    rows["Data checksums"] = "\n".join(
        f"{source['checksum']}  {source['name']}" for source in data["sources"] + data["eval_sources"]
    )
    return {title: text for title, text in rows.items() if text}


def held_out_by_step(record: Record, lines: list[Line]) -> dict[int, float]:
    losses = {line["step"]: line["eval_loss"] for line in lines if line.get("eval_loss") is not None}
    if (base := record.get("base_losses", {}).get("held_out")) is not None:
        losses[0] = base
    return losses


def held_out_losses(record: Record, lines: list[Line]) -> list[float]:
    """The base's held-out loss and the result's, or the one of the two that was measured."""
    losses = held_out_by_step(record, lines)
    result = record.get("best_step") or max(losses, default=0)
    return [losses[step] for step in dict.fromkeys((0, result)) if step in losses]


def run_time(record: Record) -> str:
    """Return the total run time over all starts, formatted."""
    return console.duration(sum(start.get("seconds", 0) for start in record["starts"]))


def _ticks(low: float, high: float, least_gap: float = 0) -> list[float]:
    rough = max((high - low) / 4, least_gap)
    power = 10 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [gap * index for index in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def _chart(title: str, series: list[tuple[int, float]], steps: int, stops: list[int]) -> Chart:
    buckets = np.array_split(np.array(series, dtype=float), min(len(series), MOST_POINTS))
    shown = [bucket.mean(0) for bucket in buckets]
    low, top = min(value for _, value in shown), max(value for _, value in shown)
    if "oss" not in title or math.isclose(low, top):  # Only a loss that moves gets an axis without zero.
        low, top = min(low, 0.0), max(top, 0.0)
    levels = _ticks(low, top if top - low > FINEST_SPAN else low + 1)

    def x(step: float) -> float:
        return round(LEFT + (WIDTH - LEFT - RIGHT) * step / steps, 1)

    def y(value: float) -> float:
        return round(HEIGHT - BOTTOM - (HEIGHT - TOP - BOTTOM) * (value - levels[0]) / (levels[-1] - levels[0]), 1)

    return Chart(
        title,
        [(x(step), y(value)) for step, value in shown],
        [(x(step), f"{step:,.0f}") for step in _ticks(0, steps, 1) if step <= steps],
        [(y(level), f"{level:,.0f}" if 1000 <= abs(level) < 1e7 else f"{level:.4g}") for level in levels],
        [x(step) for step in stops],
    )


def render(record: Record, lines: list[Line]) -> str:
    def series(name: str) -> list[tuple[int, float]]:
        return [
            (line["step"], line[name]) for line in lines if line.get(name) is not None and math.isfinite(line[name])
        ]

    trained = [line for line in lines if "loss" in line and line["seconds"] > 0]
    plotted = {
        "Loss": series("loss"),
        "Held-out loss": series("eval_loss"),
        "Learning rate": series("learning_rate"),
        "Gradient norm": series("grad_norm"),
        "Tokens per second": [(line["step"], line["tokens"] / line["seconds"]) for line in trained],
        "Share of the model trained": series("trained_share"),
        "Busiest expert's load, over the mean": series("expert_load"),
        "Load-balancing loss": series("router_aux_loss"),
    }
    stops = [start["last_step"] for start in record["starts"] if start.get("outcome") not in (None, "finished")]
    figures = {"Steps": f"{record['step']:,} of {record['steps']:,}"}
    losses = [value for _, value in plotted["Loss"]]
    first_and_last = {"Loss": losses[:: max(1, len(losses) - 1)], "Held-out loss": held_out_losses(record, lines)}
    figures |= {
        title: " → ".join(f"{value:.3f}" for value in values) for title, values in first_and_last.items() if values
    }
    if trained:
        figures["Tokens per second"] = (
            f"{sum(line['tokens'] for line in trained) / sum(line['seconds'] for line in trained):,.0f}"
        )
    figures["Run time"] = run_time(record)
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    words = reproducing_command(record)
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
        requirements=_requirements(record),
        command=f"tunecrate {words[0]} \\\n  " + " \\\n  ".join(map(shlex.quote, words[1:])),
    )
