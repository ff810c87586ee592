"""Call a reward function as TRL does, and check what it returns. This runs in the function's own process."""

import contextlib
import copy
import functools
import inspect
import math
import pickle
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

from trainer.errors import RewardError, UsageError, first_line
from trainer.rewards import built_in, texts
from trainer.user_code import modules
from trainer.user_code.modules import UserCode

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

LARGEST_SCORE = 1e30
# What published rewards call the reference. A function that needs one gets it, if no column has that name.
REFERENCE_NAMES = ("solution", "answer", "ground_truth")

TrainerState = dict[str, float]  # The attributes of the function's `trainer_state`. Empty before training starts.


class EnvironmentState(NamedTuple):
    """An episode's environment, as the episode left it."""

    code: UserCode
    reward: float | None
    attributes: dict[str, bytes]  # Pickled.


class RewardInput(NamedTuple):
    """One completion and its row: all that a reward function may ask for."""

    prompt: Any  # Text, or a list of messages.
    text: str
    reference: str
    columns: dict[str, Any]
    place: str  # Where the row is in the data, such as "line 7".
    ids: Sequence[int] = ()
    finished: bool = True  # It ended by itself, and not inside its reasoning.
    # Of an episode with tools, whose last turn is `text`:
    messages: Sequence[dict[str, Any]] = ()  # All after the prompt.
    tool_calls: Sequence[tuple[str, bool]] = ()  # Each one's tool, and whether it failed.
    environment: EnvironmentState | None = None


@dataclass
class ScoringContext:
    """What a reward function is told about the run, and what it logs."""

    steps_done: int = 0
    steps: int = 0
    epoch: float = 0.0
    seconds: float = math.inf  # The time limit of one call.
    is_stopping: Callable[[], bool] = lambda: False
    metrics: dict[str, list[float]] = field(default_factory=dict)  # From `log_metric`.
    extras: dict[str, list[str]] = field(default_factory=dict)  # From `log_extra`.


class FunctionSpec(NamedTuple):
    """Which function to call, and how messages name it."""

    flag: str  # "reward" or "metric".
    name: str
    code: UserCode | str  # A string names a built-in reward.
    keeps_first_rewards: bool = False  # Legacy.FIRST_REWARDS


class Reply(NamedTuple):
    scores: list[float | None]
    metrics: dict[str, list[float]]  # From `log_metric`.
    extras: dict[str, list[str]]  # From `log_extra`.


def failure(spec: FunctionSpec, inputs: Sequence[RewardInput], what: str) -> RewardError:
    return RewardError(f"--{spec.flag}: at {places(inputs)}, {spec.name} {what}.")


def places(inputs: Sequence[RewardInput]) -> str:
    first = inputs[0].place
    return first if all(row.place == first for row in inputs) else f"{first} and on"


def load(spec: FunctionSpec) -> None:
    _function(spec)


def check(spec: FunctionSpec, rows: Sequence[RewardInput]) -> None:
    """Raise if the function needs a column or a reference that all these rows lack."""
    arguments = _arguments(spec, rows, {}, Reply([], {}, {}))
    required = built_in.REQUIRED_REFERENCE.get(spec.code) if isinstance(spec.code, str) else None
    if required and all(score is None for score in _function(spec)(**arguments)):
        raise UsageError(
            f"--{spec.flag} {spec.name} needs {required}, and {rows[0].place} has none, nor do the other rows. "
            "Name its column with --columns completion=COLUMN, or choose another function."
        )


def score(spec: FunctionSpec, inputs: Sequence[RewardInput], state: TrainerState) -> Reply:
    reply = Reply([], {}, {})
    function = _function(spec)
    arguments = _arguments(spec, inputs, state, reply)
    try:
        with contextlib.chdir(Path.cwd()):  # Its own `os.chdir` must not move the other functions.
            returned = function(**arguments)
            if inspect.isawaitable(returned):
                returned = _event_loop().run_until_complete(returned)
        if hasattr(returned, "tolist"):
            returned = returned.tolist()
    except BaseException as error:  # The user's code can raise anything, such as CancelledError or SystemExit.
        raise failure(spec, inputs, f"raised {_describe_error(error, function)}") from None
    return reply._replace(scores=_checked_scores(spec, inputs, returned))


def _checked_scores(spec: FunctionSpec, inputs: Sequence[RewardInput], returned: object) -> list[float | None]:
    if callable(returned):
        raise failure(spec, inputs, "returned a function. Call it in a file of yours, and name the result")
    if not isinstance(returned, list | tuple) or len(returned) != len(inputs):
        shown = f"{len(returned)} values" if isinstance(returned, list | tuple) else f"a {type(returned).__name__}"
        raise failure(spec, inputs, f"returned {shown} for {len(inputs)} answers. Return a list with one for each")
    scores = []
    for row, value in zip(inputs, returned, strict=True):
        number = None if value is None else _as_float(value)
        if number is not None and not abs(number) < LARGEST_SCORE:
            shown = f"{number:g}" if isinstance(value, int) else repr(value)[:60]
            raise failure(spec, [row], f"returned {shown}. Return a finite number, or None to abstain")
        scores.append(number)
    return scores


@functools.cache
def _function(spec: FunctionSpec) -> Callable[..., Any]:
    if isinstance(spec.code, str):
        return built_in.load(spec.flag, spec.code, spec.keeps_first_rewards)
    function = modules.member(spec.flag, spec.code, in_own_process=True)
    if not callable(function) or isinstance(function, type):
        raise UsageError(f"--{spec.flag}: {spec.code.name} in {spec.code.path} must be a function.")
    return function


@functools.cache
def _event_loop() -> "AbstractEventLoop":
    """One for all calls, as in TRL: a client that the function keeps is bound to its loop."""
    import asyncio

    return asyncio.new_event_loop()


def _arguments(spec: FunctionSpec, inputs: Sequence[RewardInput], state: TrainerState, reply: Reply) -> dict[str, Any]:
    """The keywords that the function takes."""
    if isinstance(spec.code, str):  # A built-in reward scores the last turn.
        inputs = [row._replace(messages=()) for row in inputs]
    keywords = _all_keywords(inputs, state, reply)
    if isinstance(spec.code, str):  # A column of that name must not reach a built-in reward.
        keywords["finished"] = [row.finished for row in inputs]
    elif any(row.environment for row in inputs):
        keywords["environments"] = [row.environment and _rebuilt(row.environment) for row in inputs]
    # Before training, rows without any reference are refused. Later on, a batch may happen to have none.
    offers_reference = bool(state) or any(keywords["reference"])
    named = []
    takes_any_keyword = False
    for name, parameter in inspect.signature(_function(spec)).parameters.items():
        takes_any_keyword |= parameter.kind is parameter.VAR_KEYWORD
        if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            continue
        named.append(name)
        if name in keywords or parameter.default is not parameter.empty:
            continue
        if name not in REFERENCE_NAMES or not offers_reference:
            raise UsageError(f"--{spec.flag}: {spec.name} takes `{name}`, and it can have: {', '.join(keywords)}.")
        keywords[name] = list(keywords["reference"])
    if takes_any_keyword:
        return keywords
    return {name: keywords[name] for name in named if name in keywords}


def _rebuilt(state: EnvironmentState) -> object:
    """A copy without whatever can't be pickled."""
    factory = modules.member("environment", state.code, in_own_process=True)
    environment: Any = object.__new__(factory) if isinstance(factory, type) else SimpleNamespace()
    for name, pickled in state.attributes.items():
        with contextlib.suppress(Exception):
            vars(environment)[name] = pickle.loads(pickled)
    return environment


def _all_keywords(inputs: Sequence[RewardInput], state: TrainerState, reply: Reply) -> dict[str, Any]:
    """As in TRL, the completion of a chat is a list of one message. Each completion gets its own copy of its row."""
    column_names = dict.fromkeys(name for row in inputs for name in row.columns)
    prompts: list[object] = []
    completions: list[object] = []
    for row in inputs:
        if isinstance(row.prompt, str):
            prompts.append(texts.PromptText(row.prompt))
        else:
            prompts.append(copy.deepcopy(row.prompt))
        if row.messages:
            completions.append(copy.deepcopy(row.messages))
        elif isinstance(row.prompt, list):
            completions.append([{"role": "assistant", "content": row.text}])
        else:
            completions.append(texts.CompletionText(row.text))
    return {
        "reference": [row.reference for row in inputs],
        "finished": [row.finished for row in inputs],
        **{name: [copy.deepcopy(row.columns.get(name)) for row in inputs] for name in column_names},
        "prompts": prompts,
        "completions": completions,
        "completion_ids": [list(row.ids) for row in inputs],
        "trainer_state": SimpleNamespace(**state),
        "log_metric": lambda name, value: reply.metrics.setdefault(str(name), []).append(float(value)),
        "log_extra": lambda column, values: reply.extras.update({str(column): list(map(str, values))}),
    }


def _as_float(value: Any) -> float:
    """NaN if it is not a number."""
    if isinstance(value, str | bytes):
        return math.nan
    try:
        return float(value)
    except OverflowError:
        return math.inf
    except Exception:  # The value's own `__float__` can raise anything.
        return math.nan


def _describe_error(error: BaseException, function: Callable[..., Any]) -> str:
    """The error, with the deepest line in the function's own file, or else in any of the user's."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    frames = traceback.extract_tb(error.__traceback__)[1:]
    users_frames = [frame for frame in frames if code and frame.filename == code.co_filename]
    if not users_frames:
        users_frames = [frame for frame in frames if not modules.is_installed(Path(frame.filename))]
    description = f"{type(error).__name__}: {first_line(error).rstrip('.')}"
    if users_frames:
        description += f" ({users_frames[-1].filename}, line {users_frames[-1].lineno})"
    return description
