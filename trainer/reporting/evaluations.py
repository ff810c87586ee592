"""A run's evaluations, one for each data set, kept in its folder for the report and for `compare`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from trainer.reporting import intervals
from trainer.reporting.intervals import Interval
from trainer.run.folder import RunFolder
from trainer.run.record import Record
from trainer.runtime import console
from trainer.storage import files

HELD_OUT = "the held-out rows"
WORST_ANSWERS = 20
LONGEST_TEXT = 1000

DataKey = tuple[str, ...]  # A data set's name, and then its paths.


class StoredEvaluation(TypedDict):
    """The keys that code reads. The report also shows `answered` and the confusions."""

    data: str  # The files' names.
    source: NotRequired[list[str]]  # Their paths. Release 1.0 kept none.
    rows: str  # The examples' checksum.
    examples: int
    scores: dict[str, float]
    intervals: dict[str, Interval | None]
    base: dict[str, float] | None
    answers: list[dict[str, str]]  # The worst first.


def read(folder: RunFolder, record: Record) -> list[StoredEvaluation]:
    """Those of the run's present weights: the held-out rows' first, and then the others, oldest first."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        stored = files.read_json(folder.evaluation)
        if stored["weights_sha256"] == record.get("weights_sha256"):
            evaluations = stored["evaluations"] if "evaluations" in stored else [_from_release_1(stored)]
            return sorted(evaluations, key=lambda evaluation: evaluation["data"] != HELD_OUT)
    return []


def _from_release_1(evaluation: StoredEvaluation) -> StoredEvaluation:
    """It kept one evaluation, and gave a share of 0 or 1 an interval without width."""
    for name, interval in evaluation["intervals"].items():
        is_share = "loss" not in name and "margin" not in name
        if is_share and interval and interval in ([0, 0], [1, 1]):
            evaluation["intervals"][name] = intervals.wilson(interval[0], evaluation["examples"])
    return evaluation


def data_key(evaluation: StoredEvaluation) -> DataKey:
    """What the user would call the same data, even after an edit or in another model's tokens."""
    return evaluation["data"], *evaluation.get("source", ())


def names(evaluations: Sequence[StoredEvaluation]) -> dict[DataKey, str]:
    """A name for each data set. Files of the same name are told apart by their folders."""
    keys = dict.fromkeys(map(data_key, evaluations))
    uses = Counter(key[0] for key in keys)
    names_by_key = {}
    for key in keys:
        name, *paths = key
        if uses[name] > 1 and paths:
            folders = dict.fromkeys(str(Path(path).parent) for path in paths)
            name += f" in {', '.join(folders)}"
        names_by_key[key] = name
    return names_by_key


def write(
    folder: RunFolder, record: Record, evaluation: Mapping[str, object], worst_first: Sequence[Mapping[str, object]]
) -> None:
    """Add an evaluation, in place of an earlier one on the same data."""
    answers = [_clipped(answer) for answer in console.fit_for_json(worst_first[:WORST_ANSWERS])]
    new: StoredEvaluation = console.fit_for_json({**evaluation, "answers": answers})
    evaluations = read(folder, record)
    for index, old in enumerate(evaluations):
        if data_key(old) == data_key(new) or ("source" not in old and old["rows"] == new["rows"]):
            evaluations[index] = _merged(old, new)
            break
    else:
        evaluations.append(new)
    _store(folder, record, evaluations, findings(folder, record))


def findings(folder: RunFolder, record: Record) -> dict[str, Any]:
    """What `audit` and `eval --forgetting` last found, under "suspects" and "forgetting"."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        stored = files.read_json(folder.evaluation)
        if stored["weights_sha256"] == record.get("weights_sha256"):
            return stored["findings"]
    return {}


def write_finding(folder: RunFolder, record: Record, name: str, finding: object) -> None:
    fitted = console.fit_for_json(finding)
    fitted = list(map(_clipped, fitted)) if isinstance(fitted, list) else fitted
    _store(folder, record, read(folder, record), findings(folder, record) | {name: fitted})


def _store(folder: RunFolder, record: Record, evaluations: list[StoredEvaluation], others: dict[str, Any]) -> None:
    stored = {"weights_sha256": record["weights_sha256"], "evaluations": evaluations, "findings": others}
    files.write_json(folder.evaluation, stored)


def _clipped(answer: dict[str, object]) -> dict[str, object]:
    """Keep the end of a long text: that is where a prompt differs from the others."""
    too_long = {key: text for key, text in answer.items() if isinstance(text, str) and len(text) > LONGEST_TEXT}
    return answer | {key: "…" + text[-LONGEST_TEXT:] for key, text in too_long.items()}


def _merged(old: StoredEvaluation, new: StoredEvaluation) -> StoredEvaluation:
    """On the very same rows, an evaluation without `--generate` keeps the earlier answers and their scores."""
    if old["rows"] != new["rows"] or "stop_rate" in new["scores"] or not old["answers"]:
        return new
    return old | {
        "scores": old["scores"] | new["scores"],
        "intervals": old["intervals"] | new["intervals"],
        "base": (old.get("base") or {}) | (new["base"] or {}),
    }
