"""Tell the rows and files that are marked for training, validation or testing. Such a split is called a mark."""

import os
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from enum import Enum
from pathlib import Path

from trainer.data.formats.verdicts import in_english
from trainer.data.readers.rows import column_key

TRAINING = "training"
VALIDATION = "validation"
TEST = "test"
NOT_TRAINING = "not training"  # For testing, unless another column says more.
PURPOSES = {TRAINING: "training", VALIDATION: "validation", TEST: "testing"}
EVERY_ROW = "all"
MARKS = {
    **dict.fromkeys(("train", "training", "trainval"), TRAINING),
    **dict.fromkeys(("validation", "validate", "valid", "val", "dev", "eval", "evaluation"), VALIDATION),
    **dict.fromkeys(("test", "testing", "holdout", "heldout", "publictest", "privatetest"), TEST),
}
# Columns that hold the name of a split.
NAME_COLUMNS = frozenset(
    prefix + name
    for prefix in ("", "data_", "dataset_", "original_", "train_test_")
    for name in ("split", "split_name", "set", "subset", "partition", "fold", "usage", "dataset")
) | {"ml_use"}
# Columns that hold true or false, and the mark that true gives.
FLAG_COLUMNS = {
    **{f"{prefix}_{word}": mark for word, mark in MARKS.items() for prefix in ("is", "for") if word != "valid"},
    **dict.fromkeys(("holdout", "held_out", "is_held_out"), TEST),
    **dict.fromkeys(("train", "in_train", "use_for_training"), TRAINING),
}
FILLER_WORDS = re.compile(r"\d+|v|of|set|data|dataset|split|rows|examples|samples|part|shard|final|file")
EXTENSIONS = re.compile(r"(?i)(\.(jsonl?|csv|tsv|parquet|txt))?\.\w+$")

Wanted = frozenset[str | None]  # The marks to read. None stands for rows that have none.
FOR_TRAINING: Wanted = frozenset((None, TRAINING))
FOR_SCORING: Wanted = frozenset((None, VALIDATION, TEST))
FOR_VALIDATION: Wanted = frozenset((VALIDATION,))
FOR_TESTING: Wanted = frozenset((None, TEST))
ANY: Wanted = FOR_TRAINING | FOR_SCORING


class Use(Enum):
    """What rows are read for. Of a hub data set, the first of these splits that exists is read."""

    TRAINING = ("train",)
    HOLDING_OUT = ("validation", "eval", "test")
    SCORING = ("test", "validation", "eval", "train")
    ANSWERING = ("test", "validation", "train")  # Of files, every row: no mark counts.


def second_choice(tried: Collection[Wanted], dropped: Mapping[str, int]) -> Wanted | None:
    """Where no row was left to score: the validation rows, and after those the training rows."""
    if not all(wanted >= FOR_TESTING for wanted in tried):
        return None
    if dropped.get("for_validation"):
        return FOR_SCORING
    return ANY if dropped.get("for_training") else None


def _words(name: str) -> list[str]:
    key = re.sub(r"h[eo]ld_out", "heldout", column_key(name))
    words = (re.sub(r"(?<=.)(set|data)$", "", word) for word in re.findall(r"[^\W\d_]+|\d+", key))
    return [word for word in words if not FILLER_WORDS.fullmatch(word)]


def of_name(name: str, anywhere: bool = False) -> str | None:
    """The mark that a name starts or ends with, as in `test-00001` and `math_dev`, or has `anywhere`."""
    words = _words(name)
    if any(MARKS.get(word) == TRAINING for word in words):
        return TRAINING
    if not anywhere:
        words = words[-1:] + words[:1]
    return next((MARKS[word] for word in words if word in MARKS), None)


def of_whole_name(name: str) -> str | None:
    return MARKS.get("".join(_words(name)))


def of_cell(key: str, value: object) -> str | None:
    """The mark that a row gets from one of `NAME_COLUMNS` or `FLAG_COLUMNS`."""
    if key in FLAG_COLUMNS:
        written = in_english(str(value).strip().lower())
        if written in ("true", "1", "1.0", "yes", "x"):
            return FLAG_COLUMNS[key]
        if written in ("false", "0", "0.0", "no") and FLAG_COLUMNS[key] == TRAINING:
            return NOT_TRAINING
        return None
    if not isinstance(value, str) or len(value) > 40:
        return None
    if "split" in key:
        return of_name(value, anywhere=True)
    return of_whole_name(value)


def of_row(marks: Collection[str | None]) -> str | None:
    """If a row's columns disagree, the mark that keeps it furthest from training counts."""
    mark = next((mark for mark in (TEST, VALIDATION, NOT_TRAINING, TRAINING) if mark in marks), None)
    return TEST if mark == NOT_TRAINING else mark


def of_files(paths: Sequence[Path]) -> dict[Path, str | None]:
    """Each file's mark, by a folder that it doesn't share with all the others, or else by its name."""
    if not paths:
        return {}
    common = os.path.commonpath([path.absolute().parent for path in paths])
    has_training_file = any(of_name(_stem(path)) == TRAINING for path in paths)
    marks = {}
    for path in paths:
        folders = reversed(path.absolute().parent.relative_to(common).parts)
        folder_marks = (of_whole_name(folder.removeprefix("split=")) for folder in folders)
        marks[path] = next(filter(None, folder_marks), None) or of_name(_stem(path), anywhere=has_training_file)
    return marks


def ambiguous_files(marks: dict[Path, str | None]) -> list[Path]:
    """The files whose mark may be part of their subject, as in `blood_test`: no such file has another mark."""
    if TRAINING in marks.values():
        return []
    subjects = {path: tuple(word for word in _words(_stem(path)) if word not in MARKS) for path in marks}
    subjects_with_marks = {(subjects[path], mark) for path, mark in marks.items()}
    marks_per_subject = Counter(subject for subject, _ in subjects_with_marks)
    marked_by_name = (path for path, mark in marks.items() if mark and mark == of_name(_stem(path)))
    return [path for path in marked_by_name if subjects[path] and marks_per_subject[subjects[path]] == 1]


def _stem(path: Path) -> str:
    return EXTENSIONS.sub("", path.name)
