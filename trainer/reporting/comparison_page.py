"""Show compared runs: the tables that `compare` prints, and compare.html."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from trainer.reporting import charts, comparison, curves, intervals, pages
from trainer.reporting.comparison import ComparedRun, Summary
from trainer.reporting.curves import Curve
from trainer.reporting.intervals import Interval
from trainer.reporting.paired import Paired
from trainer.run.scores import Metric
from trainer.runtime import console
from trainer.storage import run_files
from trainer.storage.ownership import OutputFolder

# The tables leave these out. Each run's report has them.
MINOR_SCORES = {
    *("perplexity", "token_accuracy", "json_valid", "stop_rate", "rouge_l"),
    *("chosen_log_prob", "rejected_log_prob"),
}
NOT_EVALUATED: Summary = {"scores": {}, "intervals": {}}

Cell = tuple[float | None, Interval | None]
Table = dict[str, list[Cell]]  # For each score, a cell for each run.


class PageFolder(OutputFolder):
    kind = "comparison"
    reserved = run_files.COMPARISON
    markers = (run_files.COMPARISON,)


def render(runs: Sequence[ComparedRun], paired: Mapping[str, Paired]) -> str:
    if not runs:
        return pages.render("compare.html.jinja", runs=[], paired=console.fit_for_json(paired))
    summaries = console.fit_for_json([run.summary for run in runs])
    return pages.render(
        "compare.html.jinja",
        runs=[summary | {"label": label} for summary, label in zip(summaries, comparison.labels(runs), strict=True)],
        paired=console.fit_for_json(paired),
        is_ranked=comparison.are_ranked_fairly(runs),
        tables=tables(summaries),
        warnings=comparison.warnings(runs),
        charts=_charts(runs),
        with_interval=intervals.as_text,
        setting_text=setting_text,
        status_text=status_text,
    )


def tables(summaries: Sequence[Summary]) -> dict[str, Table]:
    """A table for each data set that `eval` has scored. What the runs measured themselves is under ""."""
    during_training = {name: cells for name, cells in _table(summaries).items() if name.startswith("eval_")}
    by_data = {"": _main_metrics(summaries) | during_training}
    for data_name in dict.fromkeys(name for summary in summaries for name in summary["evaluations"]):
        by_data[data_name] = _table([summary["evaluations"].get(data_name, NOT_EVALUATED) for summary in summaries])
    return by_data


def _main_metrics(summaries: Sequence[Summary]) -> Table:
    """A column for each main metric, the loss first. A run has a value only under its own."""
    table: Table = {}
    for row, summary in enumerate(summaries):
        key = comparison.main_metric_key(summary)
        title = Metric(key.removeprefix("eval_")).title
        column = table.setdefault(f"held-out {title}", [(None, None)] * len(summaries))
        column[row] = (summary[key], summary[f"{key}_interval"])
    return {title: table[title] for title in sorted(table, key=lambda title: title != "held-out loss")}


def _table(scored: Sequence[Summary]) -> Table:
    """Overall scores come before those of a source or a field."""
    names = dict.fromkeys(name for run in scored for name in run["scores"] if name not in MINOR_SCORES)
    return {
        name: [(run["scores"].get(name), run["intervals"].get(name)) for run in scored]
        for name in sorted(names, key=lambda name: ("/" in name, name not in ("accuracy", "macro_f1")))
    }


def status_text(summary: Summary) -> str:
    if summary["status"] == "running":
        return "running or killed"  # A killed run can't say so.
    return "stopped early" if summary["stopped_early"] else summary["status"]


def setting_text(value: object) -> str:
    """A path is shortened to its last two parts."""
    if value is None or value == []:
        return "unset"
    if isinstance(value, list):
        return ", ".join(map(setting_text, value))
    if isinstance(value, str) and value.startswith("/"):
        return str(Path(*Path(value).parts[-2:]))
    return f"{value:g}" if isinstance(value, float) else str(value)


def _charts(runs: Sequence[ComparedRun]) -> list[charts.Chart]:
    """Each has a line for every run, which is empty if the run lacks that curve. The held-out ones come first."""
    curves_by_run = [_curves(run) for run in runs]
    series_by_run = [{curve.title: curve.series for curve in of_run} for of_run in curves_by_run]
    metric_by_title = {curve.title: curve.metric for of_run in curves_by_run for curve in of_run}
    steps = max(run.record["steps"] for run in runs)
    return [
        charts.chart(title, metric_by_title[title], [series.get(title, []) for series in series_by_run], steps)
        for title in sorted(metric_by_title, key=lambda title: not title.startswith(curves.HELD_OUT))
    ]


def _curves(run: ComparedRun) -> list[Curve]:
    drawn = [curve for curve in curves.of_training(run.scores, run.lines) if curve.series]
    if run.has_failed:  # Its learning rate may be far too high, and would flatten the others.
        return [curve for curve in drawn if curve.metric != "learning_rate"]
    return drawn
