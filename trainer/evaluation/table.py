"""An evaluation's scores as text."""

from trainer.evaluation.measurement import Scores
from trainer.reporting import intervals, score_names
from trainer.runtime import console

SHOWN_CONFUSIONS = 3
MAX_CONFUSION_LENGTH = 40
SHOWN_CLASSES = 20
MOST_IN_MATRIX = 15
SHOWN_MISTAKES = 10
SHOWN_LOST = 5


def render(scores: Scores) -> str:
    names = score_names.shown(scores)
    rows: list[tuple[str, ...]]
    if "base" in scores:
        rows = [("", "base", "tuned", "difference"), *(_compared_row(scores, name) for name in names)]
    else:
        rows = [(name, _tuned_cell(scores, name)) for name in names]
    lines = [console.table(rows)] if names else []
    if "intervals" in scores:
        lines.append("Brackets are 95% intervals.")
    if "classes" in scores:
        lines += _class_lines(scores)
    elif confusions := _confusion_rows(scores):
        lines += ["Commonest confusions (reference -> answer):", console.table(confusions)]
    if "forgetting" in scores:
        lines += _forgetting_lines(scores["forgetting"])
    if "predictions" in scores:
        lines.append(f"Predictions: {scores['predictions']}")
    return "\n".join(lines)


def _cell(value: float | None, interval: list[float] | None = None) -> str:
    return f"{value:,}" if isinstance(value, int) else intervals.as_text(value, interval)


def _tuned_cell(scores: Scores, name: str) -> str:
    return _cell(scores[name], scores.get("intervals", {}).get(name))


def _compared_row(scores: Scores, name: str) -> tuple[str, ...]:
    tuned = _tuned_cell(scores, name)
    compared = scores["comparison"].get(name)
    if not compared:
        return name, _cell(scores["base"].get(name)), tuned, ""
    difference = intervals.as_text(compared["difference"], compared["difference_interval"], sign="+")
    return name, _cell(compared["base"], compared["base_interval"]), tuned, difference


def _confusion_rows(scores: Scores) -> list[tuple[str, str, str]]:
    rows = []
    for name, confusions in scores.get("confusions", {}).items():
        for confusion in confusions[:SHOWN_CONFUSIONS]:
            expected = console.excerpt(confusion["expected"], MAX_CONFUSION_LENGTH)
            predicted = console.excerpt(confusion["predicted"], MAX_CONFUSION_LENGTH)
            rows.append((f"  {name}", f"{expected} -> {predicted}", f"{confusion['count']}x"))
        not_shown = len(confusions[SHOWN_CONFUSIONS:]) + scores.get("confusions_left_out", {}).get(name, 0)
        if not_shown:
            rows.append((f"  {name}", f"and {not_shown:,} more", ""))
    return rows


def _short(label: str) -> str:
    return console.excerpt(label, MAX_CONFUSION_LENGTH) or "(blank)"


def _class_lines(scores: Scores) -> list[str]:
    lines = []
    fields = sum(name.startswith("accuracy/") for name in scores) or 1
    rows_scored = sum(of_class["support"] for of_class in scores["classes"].values()) / fields
    for percent in (95, 99):
        if threshold := scores[f"threshold_at_{percent}"]:
            share = scores[f"automated_at_{percent}"]
            count = round(share * rows_scored)
            caveat = " That is too few rows to rely on." if count * (100 - percent) < 100 else ""
            lines.append(
                f"Of the {count:,} rows ({share:.0%}) with a confidence of {threshold:.6f} or more, at least "
                f"{percent}% are right.{caveat}"
            )
    worst_first = sorted(scores["classes"].items(), key=lambda item: item[1]["f1"])
    rows = [
        (_short(label), f"{of_class['precision']:.3f}", f"{of_class['recall']:.3f}", f"{of_class['support']:,}")
        for label, of_class in worst_first[:SHOWN_CLASSES]
    ]
    lines += ["", console.table([("class", "precision", "recall", "rows"), *rows])]
    if left_out := len(worst_first[SHOWN_CLASSES:]):
        lines.append(f"The report and --json have the {left_out} better classes too.")
    counts = {(entry["expected"], entry["predicted"]): entry["count"] for entry in scores["confusion_matrix"]}
    labels = sorted({label for pair in counts for label in pair})
    if len(labels) > MOST_IN_MATRIX:
        mistakes = [
            (f"  {_short(one)} -> {_short(other)}", f"{count}x")
            for (one, other), count in counts.items()
            if one != other
        ]
        return [*lines, "", "Commonest confusions (right -> chosen):", console.table(mistakes[:SHOWN_MISTAKES])]
    matrix = [["right \\ chosen", *map(str, range(1, len(labels) + 1))]]
    for number, expected in enumerate(labels, 1):
        matrix.append(
            [f"{number:>2} {_short(expected)}", *(str(counts.get((expected, label), ".")) for label in labels)]
        )
    return [*lines, "", console.table(matrix)]


def _forgetting_lines(forgetting: Scores) -> list[str]:
    difference = intervals.as_text(forgetting["difference"], forgetting["interval"], sign="+")
    lines = [
        f"\nOf {forgetting['questions']} general questions, the base answers {forgetting['before']:.0%} and this model "
        f"{forgetting['after']:.0%}: {difference}. "
        f"It has lost {len(forgetting['lost'])}, and gained {forgetting['gained']}."
    ]
    rows = [[console.excerpt(lost[key], 50) for key in ("question", "before", "after")] for lost in forgetting["lost"]]
    return [*lines, console.table([("lost", "before", "after"), *rows[:SHOWN_LOST]])] if rows else lines
