"""Call a function that scores answers, in the form of TRL's reward functions, and check what it returns."""

import asyncio
import copy
import inspect
import math
import numbers
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from trainer import extensions
from trainer.errors import RewardError, Stopped, UsageError, first_line
from trainer.rewards import built_in, watchdog

TIMEOUT_SECONDS = 300


@dataclass(frozen=True)
class Answered:
    """One answer, with all that a function may ask about it."""

    prompt: Any  # Text, or a list of messages.
    text: str
    reference: str
    columns: dict[str, Any]
    place: str
    ids: Sequence[int] = ()


@dataclass
class Context:
    """What a function is told about the run, and what it logs there."""

    steps_done: int = 0
    steps: int = 0
    epoch: float = 0.0
    seconds: float = TIMEOUT_SECONDS  # For one call.
    is_stopping: Callable[[], bool] = lambda: False
    metrics: dict[str, list[float]] = field(default_factory=dict)
    extras: dict[str, list[Any]] = field(default_factory=dict)


def keywords(answers: Sequence[Answered], context: Context) -> dict[str, Any]:
    """As in TRL, an answer to messages is a list of one message. They are copies, as a function may change them."""
    names = dict.fromkeys(name for answer in answers for name in answer.columns)
    return {
        "reference": [answer.reference for answer in answers],
        **{name: [copy.deepcopy(answer.columns.get(name)) for answer in answers] for name in names},
        "prompts": [copy.deepcopy(answer.prompt) for answer in answers],
        "completions": [
            [{"role": "assistant", "content": answer.text}] if isinstance(answer.prompt, list) else answer.text
            for answer in answers
        ],
        "completion_ids": [list(answer.ids) for answer in answers],
        "trainer_state": SimpleNamespace(global_step=context.steps_done, max_steps=context.steps, epoch=context.epoch),
        "log_metric": lambda name, value: context.metrics.setdefault(str(name), []).append(float(value)),
        "log_extra": lambda column, values: context.extras.update({str(column): list(values)}),
    }


def names(texts: Sequence[str]) -> list[str]:
    """Functions that would have the same name are numbered."""
    own = [text.rpartition(":")[2] if extensions.names_a_file(text) else text.partition(":")[0] for text in texts]
    return [f"{name}_{own[:at].count(name) + 1}" if name in own[:at] else name for at, name in enumerate(own)]


def load(flag: str, texts: Sequence[str]) -> list["ScoringFunction"]:
    return [
        ScoringFunction(
            flag,
            name,
            (extensions.load_function if extensions.names_a_file(text) else built_in.load)(flag, text),
            built_in.COMPARING[text][1] if text in built_in.COMPARING else None,
        )
        for name, text in zip(names(texts), texts, strict=True)
    ]


@dataclass(frozen=True)
class ScoringFunction:
    flag: str
    name: str
    function: Callable[..., Any]
    needs: str | None = None  # Of a built-in one: the reference without which it abstains.

    def _accepted(self, given: dict[str, Any]) -> dict[str, Any]:
        parameters = inspect.signature(self.function).parameters.values()
        named = [one for one in parameters if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)]
        if absent := [one.name for one in named if one.default is one.empty and one.name not in given]:
            raise UsageError(f"--{self.flag}: {self.name} takes `{absent[0]}`, and it can have: {', '.join(given)}.")
        if any(one.kind is one.VAR_KEYWORD for one in parameters):
            return given
        return {one.name: given[one.name] for one in named if one.name in given}

    def check(self, rows: Sequence[Answered]) -> None:
        """Raise if the function needs a column or a reference that all these rows lack."""
        arguments = self._accepted(keywords(rows, Context()))
        if self.needs and all(score is None for score in self.function(**arguments)):
            raise UsageError(
                f"--{self.flag} {self.name} needs {self.needs}, and {rows[0].place} has none, nor do the other rows. "
                "Name its column with --columns completion=COLUMN, or choose another function."
            )

    def __call__(self, answers: Sequence[Answered], context: Context | None = None) -> list[float | None]:
        """A score for each answer, or None where the function abstains."""
        context = context or Context()
        try:
            scores = self._run(answers, context)
        except RewardError:
            # To name the row, call it again with each row's answers.
            rows = dict.fromkeys(answer.place for answer in answers)
            for place in rows if len(rows) > 1 else ():
                self._run([answer for answer in answers if answer.place == place], context)
            raise
        scores = [score.item() if getattr(score, "ndim", None) == 0 else score for score in scores]
        for answer, score in zip(answers, scores, strict=True):
            if score is not None and not (isinstance(score, numbers.Real) and abs(float(score)) < 1e30):
                raise self._failure(
                    [answer], f"returned {repr(score)[:60]}. Return a finite number, or None to abstain"
                )
        return [None if score is None else float(score) for score in scores]

    def _run(self, answers: Sequence[Answered], context: Context) -> Sequence[Any]:
        arguments = self._accepted(keywords(answers, context))
        advice = " Fix it, or raise --reward_timeout" if self.flag == "reward" else " Fix it"
        too_slow = self._failure(answers, f"didn't return within {context.seconds:g} s.{advice}")
        try:
            with watchdog.watching(context.seconds, context.is_stopping, str(too_slow)):
                scores = self.function(**arguments)
                scores = asyncio.run(scores) if inspect.iscoroutine(scores) else scores
            scores = scores.tolist() if hasattr(scores, "tolist") else scores
        except watchdog.Interrupted:
            raise (Stopped() if context.is_stopping() else too_slow) from None
        except (Exception, SystemExit) as error:  # The user's code can raise anything.
            raise self._failure(answers, f"raised {_described(error, self.function)}") from None
        if not isinstance(scores, list | tuple) or len(scores) != len(answers):
            found = f"{len(scores)} values" if isinstance(scores, list | tuple) else f"a {type(scores).__name__}"
            raise self._failure(
                answers, f"returned {found} for {len(answers)} answers. Return a list with one for each"
            )
        return scores

    def _failure(self, answers: Sequence[Answered], what: str) -> RewardError:
        more = " and on" * (len({answer.place for answer in answers}) > 1)
        return RewardError(f"--{self.flag}: at {answers[0].place}{more}, {self.name} {what}.")


def weighted(scores: Sequence[float | None], weights: Sequence[float]) -> float:
    """One answer's reward from its score by each function. NaN if all abstain."""
    given = [score * weight for score, weight in zip(scores, weights, strict=True) if score is not None]
    return sum(given) if given else math.nan


def _described(error: BaseException, function: Callable[..., Any]) -> str:
    file = getattr(getattr(function, "__code__", None), "co_filename", None)
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return f"{type(error).__name__}: {first_line(error).rstrip('.')}" + (
        f" ({file}, line {lines[-1]})" if lines else ""
    )
