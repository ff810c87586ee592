"""`compare --data`: how each model differs from the first, row by row."""

from collections.abc import Sequence

from trainer.errors import UsageError
from trainer.evaluation.measurement import Measurement, RowOutcome
from trainer.reporting import intervals
from trainer.reporting.intervals import Ratio
from trainer.reporting.paired import Paired
from trainer.runtime import console

FEWEST_EXACT = 0.1  # With fewer exact matches than this, the answers are prose, and are scored by their words.
SHOWN_CHANGES = 50


def against_first(names: Sequence[str], measurements: Sequence[Measurement], metrics: Sequence[str]) -> list[Paired]:
    """Rows are matched by their place in the file, since each model has its own tokens and limits."""
    score = _score_name(measurements, metrics)
    by_model = [
        {row["place"]: row for row in measurement.rows if score in row["scores"]} for measurement in measurements
    ]
    places = [place for place in by_model[0] if all(place in rows for rows in by_model)]
    if not places:
        raise UsageError(f"There is no row on which all of these models have a score for {score}. Give other --data.")
    if left_out := max(map(len, by_model)) - len(places):
        console.notice(f"{left_out:,} row(s) lack a score from some model, so they count for none.")
    first, *others = ([rows[place] for place in places] for rows in by_model)
    return [_paired(name, names[0], first, rows, score) for name, rows in zip(names, [first, *others], strict=True)]


def _score_name(measurements: Sequence[Measurement], metrics: Sequence[str]) -> str:
    if metrics:
        return metrics[0]
    for name in ("preference_accuracy", "accuracy", "choice_accuracy"):
        if all(name in measurement.ratios for measurement in measurements):
            return name
    exact = [measurement.values.get("exact_match", 0) for measurement in measurements]
    return "exact_match" if max(exact) >= FEWEST_EXACT else "rouge_l"


def _paired(name: str, first_name: str, first: list[RowOutcome], rows: list[RowOutcome], score: str) -> Paired:
    before, after = (Ratio.mean([row["scores"][score] for row in side]) for side in (first, rows))
    gains = (after.numerators - before.numerators).tolist()
    difference = after.value - before.value
    interval = [0.0, 0.0] if rows is first else intervals.of_difference(before, after)
    changes = [
        {key: new[key] for key in ("place", "prompt", "reference")}
        | {"before": old["prediction"], "after": new["prediction"], "gain": gain}
        for old, new, gain in zip(first, rows, gains, strict=True)
        if gain
    ]
    broken = sorted((change for change in changes if change["gain"] < 0), key=lambda change: change["gain"])
    fixed = sorted((change for change in changes if change["gain"] > 0), key=lambda change: -change["gain"])
    if interval and (interval[0] > 0 or interval[1] < 0):
        relation = "better than" if difference > 0 else "worse than"
    else:
        relation = "not clearly different from"
    verdict = (
        f"{name} is {relation} {first_name}: {score} {after.value:.3f} against {before.value:.3f} "
        f"on {len(rows):,} rows, a difference of {intervals.as_text(difference, interval, sign='+')}, "
        f"with {len(fixed):,} fixed and {len(broken):,} broken."
    )
    return Paired(
        score=score,
        value=after.value,
        value_interval=after.interval(),
        rows=len(rows),
        difference=difference,
        interval=interval,
        fixed=len(fixed),
        broken=len(broken),
        verdict="" if rows is first else verdict,
        changes=broken[:SHOWN_CHANGES] + fixed[:SHOWN_CHANGES],
    )
