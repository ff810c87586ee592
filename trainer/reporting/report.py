"""Render a run's report.html."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from trainer.data.tokenization import counts
from trainer.reporting import charts, confusion, curves, evaluations, intervals, pages, score_names, verdict
from trainer.reporting.evaluations import StoredEvaluation
from trainer.run import reproduce
from trainer.run.metrics import Line
from trainer.run.record import Record
from trainer.run.scores import HeldOutScores
from trainer.runtime import console

MOST_GENERATIONS = 10
SOURCE_TITLES = {"train": "Sources", "eval": "Evaluation sources"}


def render(
    record: Record,
    lines: list[Line],
    stored_evaluations: Sequence[StoredEvaluation] = (),
    findings: Mapping[str, object] = {},
) -> str:
    scores = HeldOutScores(record, lines)
    counts_by_split = record["data"]["counts"]
    sources = {SOURCE_TITLES[split]: counts.source_table(values) for split, values in counts_by_split.items()}
    names = evaluations.names(stored_evaluations)
    return pages.render(
        "report.html.jinja",
        record=record,
        name=Path(record["settings"]["output_dir"]).name,
        verdict=verdict.of(record, scores),
        findings=findings,
        picture_of=confusion.picture,
        shown_scores=score_names.shown,
        figures=_headline_figures(record, scores, lines),
        charts=_charts(record, scores, lines),
        evaluations={names[evaluations.data_key(evaluation)]: evaluation for evaluation in stored_evaluations},
        with_interval=intervals.as_text,
        without_shared_start=_without_shared_start,
        sources={title: rows for title, rows in sources.items() if rows},
        counts={split: counts.describe(values) for split, values in counts_by_split.items()},
        generations=[line for line in lines if "generation" in line],
        most_generations=MOST_GENERATIONS,
        sampled=[line for line in lines if isinstance(line.get("answers"), dict)],
        requirements=_requirements(record),
        command=_command(record),
    )


def run_seconds(record: Record) -> float:
    """Of all attempts together."""
    return sum(attempt.get("seconds", 0) for attempt in record["starts"])


def run_time(record: Record) -> str:
    return console.duration(run_seconds(record))


def _headline_figures(record: Record, scores: HeldOutScores, lines: list[Line]) -> dict[str, str]:
    figures = {"Steps": f"{record['step']:,} of {record['steps']:,}"}
    if record.get("stopped_early"):
        figures["Steps"] += ", stopped early"
    if record.get("best_step") not in (None, record["step"]):
        figures["Saved weights"] = f"step {record['best_step']:,}"
    training = curves.logged(lines, scores.metric.name)
    values = [value for _, value in training.series]
    if values:
        figures[training.title] = _first_to_last(values)
    if held_out := scores.values():
        figures[f"{curves.HELD_OUT} {scores.metric.title}"] = _first_to_last(held_out)
    if steps := curves.timed_steps(lines):
        speed = sum(line["tokens"] for line in steps) / sum(line["seconds"] for line in steps)
        figures["Tokens per second"] = f"{speed:,.0f}"
    figures["Run time"] = run_time(record)
    return figures


def _first_to_last(values: list[float]) -> str:
    if len(values) == 1:
        return f"{values[0]:.3f}"
    return f"{values[0]:.3f} → {values[-1]:.3f}"


def _charts(record: Record, scores: HeldOutScores, lines: list[Line]) -> list[charts.Chart]:
    stops = [attempt["last_step"] for attempt in record["starts"] if attempt.get("outcome") not in (None, "finished")]
    return [
        charts.chart(curve.title, curve.metric, [curve.series], record["steps"], stops)
        for curve in curves.of_training(scores, lines) + curves.of_model(lines)
        if curve.series
    ]


def _without_shared_start(rows: Sequence[Mapping[str, str]]) -> list[str]:
    """The rows' prompts, without the first lines that all of them have, such as a system prompt."""
    prompts = [str(row.get("prompt", "")).splitlines() for row in rows]
    for number, lines in enumerate(zip(*prompts, strict=False)):
        if len(set(lines)) > 1:
            ellipsis = "… " if number else ""
            return [ellipsis + "\n".join(prompt[number:]) for prompt in prompts]
    return ["\n".join(prompt) for prompt in prompts]


def _requirements(record: Record) -> dict[str, str]:
    """What bit-for-bit reproduction depends on, besides the command."""
    first_attempt = record["starts"][0]
    threads = first_attempt["hardware"].get("threads")
    sources = record["data"]["sources"] + record["data"]["eval_sources"]
    rows = {
        "Software": ", ".join(f"{name} {version}" for name, version in first_attempt["packages"].items()),
        "Image": first_attempt["image"],
        "Threads": f"OMP_NUM_THREADS={threads}" if threads else None,
        "Model checksum": record["model"]["checksum"],
        "Parent's weights": record["parent"]["weights_sha256"] if "parent" in record else None,
        "Code checksums": "\n".join(f"{checksum}  --{name}" for name, checksum in record.get("code", {}).items()),
        "Data checksums": "\n".join(f"{source['checksum']}  {source['name']}" for source in sources),
    }
    return {title: text for title, text in rows.items() if text}


def _command(record: Record) -> str:
    command, *flags = reproduce.command(record)
    return " \\\n  ".join([f"tunecrate {command}", *map(shlex.quote, flags)])
