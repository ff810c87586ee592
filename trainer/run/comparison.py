"""Several runs side by side: what differs between them, and how they scored."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainer import console, places
from trainer.errors import UsageError
from trainer.model.source import local_folder
from trainer.ownership import Output
from trainer.run import charts, evaluations, metrics, pages, report, resume
from trainer.run.folder import Record, RunFolder
from trainer.run.sweep_folder import SweepFolder
from trainer.settings.commands import OF_FEEDBACK, TrainSettings
from trainer.settings.fields import Role, extra_of

PAGE = "compare.html"
NORMAL_95 = 1.96
# Where a run was written, and what follows from other settings or from the day.
NOT_COMPARED = {"output_dir", "sweep", "template_date", "run_name", *TrainSettings.having(Role.PER_START)}
CURVES = {"Held-out loss": "eval_loss", "Loss": "loss", "Learning rate": "learning_rate", "Gradient norm": "grad_norm"}


class PageFolder(Output):
    kind, reserved, markers = "comparison", PAGE, (PAGE,)


@dataclass
class Compared:
    path: Path
    record: Record
    lines: list[metrics.Line]
    evaluation: dict[str, Any] | None
    summary: dict[str, Any] = field(default_factory=dict)

    @property
    def has_failed(self) -> bool:
        return self.record["status"] == "failed"

    @property
    def held_out_rows(self) -> str | None:
        return self.record["data"]["held_out_checksum"] if self.summary["eval_loss"] is not None else None


def read(names: Sequence[str]) -> list[Compared]:
    """The runs, the lowest loss first."""
    folders = {folder.path.resolve(): folder for name in names for folder in _folders(name)}.values()
    if not folders:
        raise UsageError(f"No point of {names[0]} has begun yet. Run the sweep's command.")
    runs = [
        Compared(one.path, record := one.require(), metrics.read(one.metrics), evaluations.read(one, record))
        for one in folders
    ]
    settings = [_settings(run.record) for run in runs]
    differing = [name for name in settings[0] if any(own[name] != settings[0][name] for own in settings)]
    for run, own in zip(runs, settings, strict=True):
        run.summary = _summary(run) | {"settings": {name: own[name] for name in differing}}
    if ranks_by_evaluation(runs):
        return sorted(runs, key=lambda run: run.summary["scores"]["loss"])
    return sorted(
        runs, key=lambda run: (run.summary["eval_loss"] is None, run.has_failed, run.summary["eval_loss"] or 0)
    )


def ranks_by_evaluation(runs: Sequence[Compared]) -> bool:
    """Whether the held-out losses don't compare, and the latest evaluations do."""
    evaluated, held_out = (
        {run.evaluation and run.evaluation["rows"] for run in runs},
        {run.held_out_rows for run in runs},
    )
    return None not in evaluated and len(evaluated) == 1 and (len(held_out) > 1 or None in held_out)


def _folders(name: str) -> list[RunFolder]:
    name = places.fetched(name)
    path = Path(name) if Path(name).is_dir() else local_folder(name)
    if not path:
        raise UsageError(f"There is no folder {name}. Give run folders, or the folder of a sweep.")
    if sweep := SweepFolder(path).read():
        return [folder for point in sweep["points"] if (folder := RunFolder(path / point)).exists()]
    return [RunFolder(path)]


def _settings(record: Record) -> dict[str, Any]:
    own, fields = resume.dump(resume.settings_of(record)), TrainSettings.model_fields
    shown_first = sorted(own, key=lambda name: not extra_of(fields[name], "roles") & Role.COMMON)
    kept = (name for name in shown_first if name not in NOT_COMPARED and not extra_of(fields[name], "free"))
    return {"command": record["command"]} | {name: own[name] for name in kept}


def _summary(run: Compared) -> dict[str, Any]:
    record, evaluation = run.record, run.evaluation or {}
    scored = {line["step"]: line for line in run.lines if line.get("eval_loss") is not None}
    last = max(scored, default=0)
    line = scored.get(record.get("best_step") or last, {}) if last else {}  # Step 0 is the base's.
    loss, error = line.get("eval_loss"), line.get("eval_loss_error")
    by_source = {name: value for name, value in line.items() if name.startswith(("eval_loss/", "eval_reward_accuracy"))}
    return {
        "run": str(run.path),
        "status": record["status"],
        "stopped_early": record.get("stopped_early", False),
        "step": record["step"],
        "eval_loss": loss,
        "eval_loss_interval": None if error is None else [max(0.0, loss - NORMAL_95 * error), loss + NORMAL_95 * error],
        "base_eval_loss": report.held_out_by_step(record, run.lines).get(0),
        "scores": by_source | evaluation.get("scores", {}),
        "intervals": evaluation.get("intervals", {}),
        "weights_sha256": record.get("weights_sha256"),
    }


def warnings(runs: Sequence[Compared]) -> list[str]:
    def groups(rows: list[str | None]) -> str:
        names: dict[str, list[str]] = {}
        for label, checksum in zip(labels(runs), rows, strict=True):
            names.setdefault(checksum, []).append(label) if checksum else None
        return " against ".join(f"({', '.join(own)})" for own in names.values()) if len(names) > 1 else ""

    found = []
    if ranks_by_evaluation(runs):
        found.append("These runs share no held-out rows, so they are ranked by the loss of their latest evaluation.")
    elif differing := groups([run.held_out_rows for run in runs]):
        found.append(
            f"These runs were not scored on the same rows (or not in the same tokens), so their held-out losses can't "
            f"be compared: {differing}. Score each on one file with tunecrate eval, and compare again."
        )
    if differing := groups([run.evaluation["rows"] if run.evaluation else None for run in runs]):
        found.append(f"The latest evaluations were not on the same rows (or not in the same tokens): {differing}.")
    if differing := groups([_kind_of_loss(run.record) if run.held_out_rows else None for run in runs]):
        found.append(f"These runs have different losses or references, so compare their other scores: {differing}.")
    if unscored := [label for label, run in zip(labels(runs), runs, strict=True) if not run.held_out_rows]:
        found.append(f"There is no held-out loss for {', '.join(unscored)}.")
    failed = (
        (label, run.record["starts"][-1]) for label, run in zip(labels(runs), runs, strict=True) if run.has_failed
    )
    return found + [f"{label} failed: {start.get('message')}" for label, start in failed]


def _kind_of_loss(record: Record) -> str:
    if not record["data"].get("feedback"):
        return "cross-entropy"
    own = [
        record["settings"].get(name, group.model_fields[name].default)
        for group in OF_FEEDBACK
        for name in group.model_fields
    ]
    return str([record["command"], record["model"]["name"], record.get("parent"), *own])


def labels(runs: Sequence[Compared]) -> list[str]:
    paths = [run.path.absolute() for run in runs]
    shared = Path(os.path.commonpath([path.parent for path in paths]))
    return [str(path.relative_to(shared)) for path in paths]


def score_names(summaries: Sequence[dict[str, Any]]) -> list[str]:
    """Overall scores come before those of a source or a field."""
    names = dict.fromkeys(name for own in summaries for name in own["scores"] if name not in evaluations.MINOR)
    return sorted(names, key=lambda name: "/" in name)


def with_interval(value: float | None, interval: Sequence[float] | None) -> str:
    if value is None:
        return "-"
    return f"{value:.4f}" + (f" [{interval[0]:.3f}, {interval[1]:.3f}]" if interval and None not in interval else "")


def status(summary: dict[str, Any]) -> str:
    if summary["status"] == "running":
        return "running or killed"  # A killed run can't say so.
    return "stopped early" if summary["stopped_early"] else summary["status"]


def shown(value: Any) -> str:
    """A setting's value. A path is shortened to its last two parts."""
    if value is None or value == []:
        return "unset"
    if isinstance(value, list):
        return ", ".join(map(shown, value))
    if isinstance(value, str) and value.startswith("/"):
        return str(Path(*Path(value).parts[-2:]))
    return f"{value:g}" if isinstance(value, float) else str(value)


def render(runs: Sequence[Compared]) -> str:
    summaries, steps = console.fit_for_json([run.summary for run in runs]), max(run.record["steps"] for run in runs)
    of_sources = dict.fromkeys(
        name for run in runs for line in run.lines for name in line if name.startswith("eval_loss/")
    )
    curves = CURVES | {f"Held-out loss: {name.partition('/')[2]}": name for name in of_sources}
    plotted = {title: [charts.series(run.lines, name) for run in runs] for title, name in curves.items()}
    plotted["Learning rate"] = [[] if run.has_failed else charts.series(run.lines, "learning_rate") for run in runs]
    return pages.render(
        "compare.html.jinja",
        runs=[own | {"label": label} for own, label in zip(summaries, labels(runs), strict=True)],
        scores=score_names(summaries),
        warnings=warnings(runs),
        charts=[charts.chart(title, series, steps) for title, series in plotted.items() if any(series)],
        with_interval=with_interval,
        shown=shown,
        status=status,
    )
