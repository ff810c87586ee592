"""The ways a command can end early, each with the exit code that tells a scheduler what to do."""

import re
from collections.abc import Iterable
from typing import Any, Self

MOST_TYPOS = 2


class CommandError(Exception):
    """A failure with a message for the user and no traceback. Worth a few retries."""

    exit_code = 1
    result: Any = None  # A partial result, such as the scores that missed a threshold.

    def carrying(self, result: Any) -> Self:
        self.result = result
        return self


class UsageError(CommandError):
    """Bad settings or data."""

    exit_code = 2


class RewardError(UsageError):
    """A function that scores answers failed. The weights are as they were before the step."""


class TrainingError(CommandError):
    """The run diverged or ran out of memory."""

    exit_code = 3


class CheckError(CommandError):
    """`eval` missed a threshold, `verify` found a difference, or a check of `doctor` failed."""

    exit_code = 4


class Stopped(CommandError):
    """A signal or a time limit ended the command, and nothing is lost."""

    exit_code = 75
    signal: str | None = None  # In the Python interface: the signal that the calling process got, if any.


class LostPeerError(CommandError):
    """Another rank exited or can't be reached."""


def nearest(word: str, choices: Iterable[str], prefix: str = "") -> str:
    """Return " Did you mean X?" if `word` looks like a typo of a choice, or else ""."""
    near = [(count, choice) for choice in choices if (count := _typos(word.lower(), choice.lower())) is not None]
    return f" Did you mean {prefix}{min(near)[1]}?" if near else ""


def _typos(typed: str, name: str) -> int | None:
    """Count the typos that turn `name` into `typed`. Return None for a similar but distinct name (top_k, top_p)."""
    if abs(len(typed) - len(name)) > MOST_TYPOS + 1:
        return None
    digits = [sorted(filter(str.isdigit, text)) for text in (typed, name)]
    if all(digits) and digits[0] != digits[1]:
        return None
    typed_words, words = (re.split(r"[-_. ]", text) for text in (typed, name))
    if sorted(typed_words) == sorted(words):
        return 0
    if len(typed_words) != len(words):
        count = _edits("".join(typed_words), "".join(words))
        return count if count <= 1 else None
    total = 0
    for one, other in zip(typed_words, words, strict=True):
        count, length = _edits(one, other), max(len(one), len(other))
        is_other_word = length <= 3 and len(one) == len(other) and sorted(one) != sorted(other)
        if is_other_word or count > (MOST_TYPOS if length > 6 else 1):
            return None
        total += count
    return total if total <= MOST_TYPOS else None


def _edits(one: str, other: str) -> int:
    """Edit distance, counting insertions, deletions, substitutions and swaps of adjacent letters."""
    rows = [list(range(len(other) + 1))]
    for i, letter in enumerate(one):
        row = [i + 1]
        for j, wanted in enumerate(other):
            best = min(row[j] + 1, rows[i][j + 1] + 1, rows[i][j] + (letter != wanted))
            is_swap = i and j and letter == other[j - 1] and one[i - 1] == wanted
            row.append(min(best, rows[i - 1][j - 1] + 1) if is_swap else best)
        rows.append(row)
    return rows[-1][-1]


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
