"""A user's function that scores answers, in the form of TRL's reward functions."""

import inspect
import math
import numbers
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from trainer import extensions
from trainer.errors import UsageError, first_line


@dataclass(frozen=True)
class Answered:
    """One answer, with all that a function may ask about it."""

    prompt: Any  # Text, or a list of messages.
    text: str
    reference: str
    columns: dict[str, Any]
    place: str
    ids: Sequence[int] = ()


def keywords(answers: Sequence[Answered]) -> dict[str, list[Any]]:
    """As in TRL, an answer to messages is a list of one message."""
    names = dict.fromkeys(name for answer in answers for name in answer.columns)
    return {
        "reference": [answer.reference for answer in answers],
        **{name: [answer.columns.get(name) for answer in answers] for name in names},
        "prompts": [answer.prompt for answer in answers],
        "completions": [
            [{"role": "assistant", "content": answer.text}] if isinstance(answer.prompt, list) else answer.text
            for answer in answers
        ],
        "completion_ids": [list(answer.ids) for answer in answers],
    }


@dataclass(frozen=True)
class ScoringFunction:
    flag: str
    name: str
    function: Callable[..., Any]

    @classmethod
    def load(cls, flag: str, text: str) -> "ScoringFunction":
        return cls(flag, text.rpartition(":")[2], extensions.load_function(flag, text))

    def _accepted(self, given: dict[str, Any]) -> dict[str, Any]:
        parameters = inspect.signature(self.function).parameters.values()
        named = [one for one in parameters if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)]
        if absent := [one.name for one in named if one.default is one.empty and one.name not in given]:
            raise UsageError(f"--{self.flag}: {self.name} takes `{absent[0]}`, and it can have: {', '.join(given)}.")
        if any(one.kind is one.VAR_KEYWORD for one in parameters):
            return given
        return {one.name: given[one.name] for one in named if one.name in given}

    def check(self, answers: Sequence[Answered]) -> None:
        """Raise if the function asks for a column that these rows lack."""
        self._accepted(keywords(answers))

    def __call__(self, answers: Sequence[Answered]) -> list[float | None]:
        """A score for each answer, or None where the function abstains."""
        arguments = self._accepted(keywords(answers))
        try:
            scores = self.function(**arguments)
            scores = scores.tolist() if hasattr(scores, "tolist") else scores
        except Exception as error:  # The user's code can raise anything.
            if len(answers) > 1:
                for answer in answers:  # To name the row.
                    self([answer])
            raise self._failure(answers, f"raised {_described(error, self.function)}") from None
        if not isinstance(scores, list | tuple) or len(scores) != len(answers):
            found = f"{len(scores)} values" if isinstance(scores, list | tuple) else f"a {type(scores).__name__}"
            raise self._failure(
                answers, f"returned {found} for {len(answers)} answers. Return a list with one for each"
            )
        scores = [score.item() if hasattr(score, "item") else score for score in scores]
        for answer, score in zip(answers, scores, strict=True):
            if score is not None and not (isinstance(score, numbers.Real) and math.isfinite(score)):
                raise self._failure([answer], f"returned {str(score)[:60]}. Return a finite number, or None to abstain")
        return [None if score is None else float(score) for score in scores]

    def _failure(self, answers: Sequence[Answered], what: str) -> UsageError:
        more = " and on" * (len({answer.place for answer in answers}) > 1)
        return UsageError(f"--{self.flag}: at {answers[0].place}{more}, {self.name} {what}.")


def _described(error: Exception, function: Callable[..., Any]) -> str:
    file = getattr(getattr(function, "__code__", None), "co_filename", None)
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return f"{type(error).__name__}: {first_line(error).rstrip('.')}" + (
        f" ({file}, line {lines[-1]})" if lines else ""
    )
