"""Read several runs, rank them, and say which of their scores don't compare."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainer.errors import UsageError
from trainer.model.loading.source import local_folder
from trainer.reporting import evaluations, intervals
from trainer.reporting.evaluations import DataKey
from trainer.reporting.intervals import Interval
from trainer.run import metrics
from trainer.run.folder import RunFolder
from trainer.run.record import Record, dump_settings, settings_of
from trainer.run.scores import HeldOutScores
from trainer.run.sweep_folder import SweepFolder
from trainer.settings.commands.finetune import TrainSettings
from trainer.settings.commands.train import AnyTrainSettings
from trainer.settings.fields import Role, info_of
from trainer.storage import paths

# Where a run was written, and what follows from other settings or from the day.
NOT_COMPARED = {"output_dir", "sweep", "template_date", "run_name", *TrainSettings.having(Role.PER_ATTEMPT)}
OTHER_TOKENS = "(or not with the same system prompt and template)"

Summary = dict[str, Any]  # A run as `--json` prints it. Some keys are named after its main metric.


class ComparedRun:
    def __init__(self, folder: RunFolder) -> None:
        self.path = folder.path
        self.record = folder.require()
        self.lines = metrics.read(folder.metrics)
        self.evaluations = evaluations.read(folder, self.record)
        self.scores = HeldOutScores(self.record, self.lines)
        self.has_failed = self.record["status"] == "failed"
        self.summary = _summary(self.path, self.record, self.scores)


def read(names: Sequence[str]) -> list[ComparedRun]:
    """The runs in these folders or sweeps, the best first."""
    folders = {folder.path.resolve(): folder for name in names for folder in _folders(name)}
    if not folders:
        raise UsageError(f"No point of {names[0]} has begun yet. Run the sweep's command.")
    runs = [ComparedRun(folder) for folder in folders.values()]
    ranking_rows = _ranking_rows(runs)
    data_names = _data_names(runs)
    for run, settings in zip(runs, _differing_settings(runs), strict=True):
        _add_evaluations(run, data_names, ranking_rows)
        run.summary["settings"] = settings
    if ranking_rows:
        return sorted(runs, key=lambda run: run.summary["scores"]["loss"])
    return sorted(runs, key=lambda run: (run.scores.loss is None, run.has_failed, run.scores.loss or 0))


def labels(runs: Sequence[ComparedRun]) -> list[str]:
    """Each run's path, without the folders that all of them share."""
    folders = [run.path.absolute() for run in runs]
    shared = Path(os.path.commonpath([folder.parent for folder in folders]))
    return [str(folder.relative_to(shared)) for folder in folders]


def runs_named(name: str) -> list[str]:
    """A sweep stands for its points. Anything else may be any model."""
    path = local_folder(paths.fetched(name))
    is_sweep = path and SweepFolder(Path(path)).read()
    return [str(folder.path) for folder in _folders(name)] if is_sweep else [name]


def _folders(name: str) -> list[RunFolder]:
    name = paths.fetched(name)
    path = Path(name) if Path(name).is_dir() else local_folder(name)
    if not path:
        raise UsageError(f"There is no folder {name}. Give run folders, or the folder of a sweep.")
    sweep = SweepFolder(path).read()
    if not sweep:
        return [RunFolder(path)]
    points = [RunFolder(path / point) for point in sweep["points"]]
    return [point for point in points if point.exists()]


def _ranking_rows(runs: Sequence[ComparedRun]) -> str | None:
    """If the runs' held-out rows differ: the checksum of the first rows on which `eval` has scored all of them."""
    held_out = {run.scores.rows_checksum for run in runs}
    if len(held_out) == 1 and None not in held_out:
        return None
    scored_rows = [
        [evaluation["rows"] for evaluation in run.evaluations if evaluation["scores"].get("loss") is not None]
        for run in runs
    ]
    return next((rows for rows in scored_rows[0] if all(rows in of_run for of_run in scored_rows)), None)


def _data_names(runs: Sequence[ComparedRun]) -> dict[DataKey, str]:
    return evaluations.names([evaluation for run in runs for evaluation in run.evaluations])


# A run's summary


def _summary(path: Path, record: Record, scores: HeldOutScores) -> Summary:
    metric = scores.metric
    interval = _interval(scores)
    by_source = {f"{metric.key}/{source}": values[-1] for source, values in scores.values_by_source().items()}
    shares = scores.shares()
    summary: Summary = {
        "run": str(path),
        "status": record["status"],
        "stopped_early": record.get("stopped_early", False),
        "step": record["step"],
        "eval_loss": scores.loss,
        "eval_loss_interval": sorted(map(metric.to_loss, interval)) if interval else None,
        "base_eval_loss": scores.start_loss,
        "scores": by_source | shares,
        "intervals": {key: intervals.wilson(share, scores.scored_examples) for key, share in shares.items()},
        "weights_sha256": record.get("weights_sha256"),
    }
    if not metric.is_loss:
        summary[metric.key] = scores.value
        summary[f"{metric.key}_interval"] = interval
    return summary


def main_metric_key(summary: Summary) -> str:
    """Besides `eval_loss`, only the main metric has its interval at the top level."""
    return next((key for key in summary if key != "eval_loss" and f"{key}_interval" in summary), "eval_loss")


def _interval(scores: HeldOutScores) -> Interval | None:
    """Of the result's main metric."""
    value = scores.value
    error = scores.standard_error
    if value is None or error is None:
        return None
    examples = scores.scored_examples
    if scores.metric.is_loss:
        lowest = -math.inf if scores.has_users_objective else 0.0  # No built-in loss is negative.
        return intervals.of_mean(value, error, examples, scores.metric.is_share, lowest)
    is_share = scores.metric.is_share or intervals.are_zeros_and_ones(value, error, examples)
    return intervals.of_mean(value, error, examples, is_share)


def _add_evaluations(run: ComparedRun, data_names: dict[DataKey, str], ranking_rows: str | None) -> None:
    """`scores` also gets those of the evaluation that ranks the runs, or else of the run's first."""
    by_name = {data_names[evaluations.data_key(evaluation)]: evaluation for evaluation in run.evaluations}
    run.summary["evaluations"] = {
        name: {"examples": evaluation["examples"], "scores": evaluation["scores"], "intervals": evaluation["intervals"]}
        for name, evaluation in by_name.items()
    }
    run.summary["data"] = None
    if by_name:
        ranking = [name for name, evaluation in by_name.items() if evaluation["rows"] == ranking_rows]
        name = (ranking or list(by_name))[0]
        run.summary["data"] = name
        run.summary["scores"] |= by_name[name]["scores"]
        run.summary["intervals"] |= by_name[name]["intervals"]


def _differing_settings(runs: Sequence[ComparedRun]) -> list[dict[str, object]]:
    """For each run, its values of the settings on which the runs disagree."""
    by_run = [_comparable_settings(run.record) for run in runs]
    differing = [name for name, value in by_run[0].items() if any(settings[name] != value for settings in by_run)]
    return [{name: settings[name] for name in differing} for settings in by_run]


def _comparable_settings(record: Record) -> dict[str, object]:
    """Those that can change the weights, the common ones first. One that the run's command lacks has its default."""
    infos = {name: info_of(field) for name, field in AnyTrainSettings.model_fields.items()}
    values = dump_settings(AnyTrainSettings()) | dump_settings(settings_of(record))
    names = [name for name in values if name not in NOT_COMPARED and not infos[name].free]
    names.sort(key=lambda name: Role.COMMON not in infos[name].roles)
    return {"command": record["command"]} | {name: values[name] for name in names}


# What doesn't compare


def are_ranked_fairly(runs: Sequence[ComparedRun]) -> bool:
    """Whether the runs are ordered by one and the same score, on the same rows."""
    measures = {(run.scores.rows_checksum, run.scores.definition()) for run in runs if run.scores.rows_checksum}
    return len(measures) == 1 or bool(_ranking_rows(runs))


def warnings(runs: Sequence[ComparedRun]) -> list[str]:
    messages = _about_rows(runs)
    definitions = [run.scores.definition() if run.scores.rows_checksum else None for run in runs]
    if groups := _disagreement(runs, definitions):
        messages.append(
            "These runs have different losses, objectives, rewards or references, "
            f"so compare their other scores: {groups}."
        )
    by_label = dict(zip(labels(runs), runs, strict=True))
    if unscored := [label for label, run in by_label.items() if not run.scores.rows_checksum]:
        messages.append(f"There is no held-out loss for {', '.join(unscored)}.")
    for label, run in by_label.items():
        if run.has_failed:
            messages.append(f"{label} failed: {run.record['starts'][-1].get('message')}")
    return messages


def _about_rows(runs: Sequence[ComparedRun]) -> list[str]:
    messages = []
    if _ranking_rows(runs):
        data_name = runs[0].summary["data"]
        messages.append(f"These runs share no held-out rows, so they are ranked by their loss on {data_name}.")
    elif groups := _disagreement(runs, [run.scores.rows_checksum for run in runs]):
        messages.append(
            f"These runs were not scored on the same rows {OTHER_TOKENS}, so their held-out losses can't be "
            f"compared: {groups}. Score each on one file with tunecrate eval, and compare again."
        )
    rows_by_run = [
        {evaluations.data_key(evaluation): evaluation["rows"] for evaluation in run.evaluations} for run in runs
    ]
    for key, data_name in _data_names(runs).items():
        if groups := _disagreement(runs, [rows.get(key) for rows in rows_by_run]):
            messages.append(f"The evaluations on {data_name} were not on the same rows {OTHER_TOKENS}: {groups}.")
    return messages


def _disagreement(runs: Sequence[ComparedRun], values: list[str | None]) -> str:
    """Group the runs by their value, as "(a, b) against (c)". It is empty if all that have a value agree."""
    groups: dict[str, list[str]] = {}
    for label, value in zip(labels(runs), values, strict=True):
        if value:
            groups.setdefault(value, []).append(label)
    if len(groups) < 2:
        return ""
    return " against ".join(f"({', '.join(group)})" for group in groups.values())
