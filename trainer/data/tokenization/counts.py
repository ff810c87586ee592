"""Count everything that happens to rows on their way to tokens, and show the counts."""

from collections.abc import Mapping
from typing import Any, cast

from trainer.data.dataset_record import SourceCounts, SplitCounts
from trainer.runtime import console

MAX_PLACES = 3
LABELS = {
    "read": "rows read",
    "used": "rows used",
    "images": "rows with images",
    "examples": "examples",
    "held_out": "of them held out",
    "dropped": "rows dropped",
    "bad": "  unreadable",
    "excluded": "  by drop_rows",
    "for_training": "  marked for training",
    "for_validation": "  marked for validation",
    "for_test": "  marked for testing",
    "hidden": "  hidden in the sheet",
    "unfinished": "  whose logged response was cut off, refused or failed",
    "no_answer": "  with nothing to train on",
    "too_long": "  with no answer within max_length",
    "long_prompt": "  whose prompt leaves no room in max_length",
    "no_prompt": "  with an empty prompt",
    "same_answers": "  with two identical answers",
    "different_prompts": "  whose answers have different prompts",
    "same_when_cut": "  whose answers are the same within max_length",
    "good": "answers marked good",
    "not_good": "answers marked bad",
    "no_reference": "prompts without a reference answer",
    "teacher_cut": "prompts left out: the teacher's answer was cut, or is too long",
    "teacher_empty": "prompts left out: the teacher's answer is empty",
    "teacher_refused": "prompts left out: the teacher refused",
    "teacher_failed": "prompts left out: the teacher gave no answer that the student can write",
    "teacher_unrewarded": "prompts left out: the teacher's answer fails the reward",
    "cut": "rows cut by max_length",
    "duplicated": "examples that repeat another",
    "shared_with_eval": "held-out examples also in training",
    "control_tokens": "rows with a control token in their text",
    "templated": "rows that were templated already",
    "split": "conversations whose answers need several examples",
    "swallowed": "rows with a quoted cell that holds what look like more rows",
    "kwargs_unused": "rows with chat_template_kwargs that the template doesn't read",
    "reasoning_dropped": "rows whose reasoning the template drops",
    "text_dropped": "rows whose text beside a tool call the template drops",
    "tools_dropped": "rows whose tool definitions the template drops",
    "system_folded": "system messages folded into the first user turn",
    "empty_prompt": "rows with an empty prompt",
    "empty_turn": "rows with an empty answer, kept as context",
    "no_stop": "rows with an answer that the template ends without a stop token",
    "tokens": "tokens",
    "trained_tokens": "tokens with a loss",
}
ALWAYS_SHOWN = ("read", "examples", "dropped", "cut", "duplicated", "shared_with_eval", "tokens", "trained_tokens")
# The title and the format of each key of `SourceCounts`.
SOURCE_COLUMNS = {
    "read": ("rows read", "{:,}"),
    "dropped": ("dropped", "{:,}"),
    "examples": ("examples", "{:,}"),
    "held_out": ("held out", "{:,}"),
    "trained_tokens": ("tokens with a loss", "{:,}"),
    "drawn": ("drawn", "{:,}"),
    "passes": ("passes", "{:.2f}"),
    "token_share": ("share of trained tokens", "{:.1%}"),
}
PAIR_DROPS = ("same_answers", "different_prompts", "same_when_cut")
SPLIT_DROPS = ("for_training", "for_validation", "for_test")
DROPS = (
    "bad",
    "excluded",
    *SPLIT_DROPS,
    "hidden",
    "unfinished",
    "no_answer",
    "too_long",
    "long_prompt",
    "no_prompt",
    *PAIR_DROPS,
)


class RowCounter:
    """Counts events, which are the keys of `LABELS`."""

    def __init__(self) -> None:
        self.totals = dict.fromkeys(LABELS, 0)
        self.places: dict[str, list[str]] = {}

    def add(self, event: str, place: str, rows: int = 1) -> None:
        self.totals[event] += rows
        if event in DROPS:
            self.totals["dropped"] += rows
        places = self.places.setdefault(event, [])
        if len(places) < MAX_PLACES:
            places.append(place)

    def split_counts(self, sources: list[SourceCounts]) -> SplitCounts:
        examples = sum(source["examples"] for source in sources)
        return cast(SplitCounts, {**self.totals, "examples": examples, "places": self.places})


def add(counts: Any, totals: Mapping[str, int], places: Mapping[str, list[str]]) -> None:
    """Add the events of a later stage to a `SplitCounts`."""
    counts.update(totals)
    counts["places"].update(places)


def describe(counts: Mapping[str, Any]) -> list[tuple[str, str, str]]:
    """A table of a `SplitCounts`: each total that is worth showing, its label, and where it happened first."""
    table = []
    for event, label in LABELS.items():
        total = counts.get(event)
        if total is None or (total == 0 and event not in ALWAYS_SHOWN):
            continue
        if event == "used" and total == counts["examples"]:
            continue
        places = [] if event == "images" else counts["places"].get(event, [])
        if places and total > len(places):
            places = [*places, "…"]
        table.append((f"{total:,}", label, "; ".join(places)))
    return table


def source_table(counts: Mapping[str, Any]) -> list[tuple[str, ...]]:
    """A table of the sources in a `SplitCounts`, with a header. Empty if there is one source."""
    sources = counts.get("sources")
    if not sources:
        return []
    columns = {key: column for key, column in SOURCE_COLUMNS.items() if any(key in row for row in sources.values())}
    table = [("source", *(title for title, _ in columns.values()))]
    for name, row in sources.items():
        cells = [form.format(row.get(key, 0)) for key, (_, form) in columns.items()]
        table.append((name, *cells))
    return table


def summary(title: str, counts: SplitCounts) -> str:
    totals = [(total.rjust(13), label, places) for total, label, places in describe(counts)]
    lines = [f"{title}:", console.table(totals)]
    if sources := source_table(counts):
        lines.append(console.table([(f"  {name}", *cells) for name, *cells in sources]))
    return "\n".join(lines)
