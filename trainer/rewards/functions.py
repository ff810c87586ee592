"""Reward functions as a command sees them. Each runs in a separate process."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from trainer.errors import RewardError, UsageError
from trainer.respondents.base import Respondent, never
from trainer.respondents.reply_log import ReplyLog
from trainer.rewards import built_in, calls, parsing
from trainer.rewards.calls import FunctionSpec, RewardInput, ScoringContext
from trainer.rewards.judge import Judge
from trainer.settings.groups.endpoints import JUDGE_PREFIX
from trainer.user_code import loading, process, seeds


class Scorer(Protocol):
    """An entry of --reward or --metric."""

    @property
    def name(self) -> str: ...

    def check(self, rows: Sequence[RewardInput]) -> None:
        """Raise if it can't score these rows."""

    def __call__(self, inputs: Sequence[RewardInput], context: ScoringContext) -> list[float | None]: ...

    def passes(self, score: float | None) -> bool:
        """Whether an answer with this score is fit to learn from."""


@dataclass(frozen=True)
class ScoringFunction:
    spec: FunctionSpec
    process: process.Process

    @property
    def name(self) -> str:
        return self.spec.name

    def start(self, is_stopping: Callable[[], bool] = never) -> None:
        """Load the function in its process, unless that is done."""
        self._call_untimed(calls.load, self.spec, is_stopping=is_stopping)

    def seed(self, seed: int, is_stopping: Callable[[], bool]) -> None:
        self.start(is_stopping)
        self._call_untimed(seeds.seed_all, seed, is_stopping=is_stopping)

    def check(self, rows: Sequence[RewardInput]) -> None:
        """Raise if the function needs a column or a reference that all these rows lack."""
        self._call_untimed(calls.check, self.spec, rows)

    def __call__(self, inputs: Sequence[RewardInput], context: ScoringContext | None = None) -> list[float | None]:
        """A score for each completion, or None where the function abstains."""
        context = context or ScoringContext()
        try:
            reply = self._score(inputs, context)
        except RewardError as error:
            if f"at {calls.places(inputs)}," in str(error):  # It blames the whole batch.
                self._raise_at_failing_row(inputs, context)
            raise
        for name, values in reply.metrics.items():
            context.metrics.setdefault(name, []).extend(values)
        context.extras |= reply.extras
        return reply.scores

    def passes(self, score: float | None) -> bool:
        """A built-in reward has 1 as its full marks. A user's may have any scale."""
        if score is None:
            return True
        return score >= 1 if isinstance(self.spec.code, str) else score > 0

    def _raise_at_failing_row(self, inputs: Sequence[RewardInput], context: ScoringContext) -> None:
        """Score each row's completions on their own, so that the error names one row."""
        by_row: dict[str, list[RewardInput]] = {}
        for row in inputs:
            by_row.setdefault(row.place, []).append(row)
        if len(by_row) > 1:
            for group in by_row.values():
                self._score(group, context)

    def _score(self, inputs: Sequence[RewardInput], context: ScoringContext) -> calls.Reply:
        self.start(context.is_stopping)
        state = {"global_step": context.steps_done, "max_steps": context.steps, "epoch": context.epoch}
        try:
            return self.process.call(
                calls.score, self.spec, inputs, state, seconds=context.seconds, is_stopping=context.is_stopping
            )
        except process.TimedOutError as error:
            raise calls.failure(self.spec, inputs, f"{error}. Fix it, or raise --reward_timeout") from None
        except process.NoResultError as error:
            raise calls.failure(self.spec, inputs, f"{error}. Fix it") from None

    def _call_untimed(
        self, function: Callable[..., None], *arguments: object, is_stopping: Callable[[], bool] = never
    ) -> None:
        """Set-up has no time limit: an import may download a model."""
        try:
            self.process.call(function, *arguments, is_stopping=is_stopping)
        except process.NoResultError as error:
            raise RewardError(f"--{self.spec.flag}: the code of {self.name} {error}. Fix it.") from None


@dataclass(frozen=True)
class EnvironmentReward:
    """What each episode's own `get_reward` has returned."""

    name: str

    def check(self, rows: Sequence[RewardInput]) -> None:
        pass

    def __call__(self, inputs: Sequence[RewardInput], context: ScoringContext) -> list[float | None]:
        return [row.environment.reward if row.environment else None for row in inputs]

    def passes(self, score: float | None) -> bool:
        return score is None or score > 0


def names(entries: Sequence[str]) -> list[str]:
    """The name of each entry of --reward or --metric. Repeated names are numbered: f, f_2."""
    counts: Counter[str] = Counter()
    unique = []
    for entry in entries:
        name = entry.rpartition(":")[2] if loading.names_user_code(entry) else entry.partition(":")[0]
        counts[name] += 1
        unique.append(name if counts[name] == 1 else f"{name}_{counts[name]}")
    return unique


def load(
    flag: str,
    entries: Sequence[str],
    judge: Callable[[], Respondent] | None = None,
    grades: ReplyLog | None = None,
    keeps_first_rewards: bool = False,
) -> list[Scorer]:
    """The functions of one folder share a process, and so their modules. Two folders may each have a `utils.py`."""
    scorers: list[Scorer] = []
    for name, entry in zip(names(entries), entries, strict=True):
        if entry.startswith(JUDGE_PREFIX):
            assert judge
            scorers.append(Judge(name, _read_rubric(entry), judge, grades))
        elif loading.names_user_code(entry):
            code = loading.locate(flag, entry)
            function = ScoringFunction(FunctionSpec(flag, name, code), process.shared(str(code.folders)))
            function.start()
            scorers.append(function)
        else:
            built_in.load(flag, entry)  # Refuse a wrong name now, without starting a process.
            spec = FunctionSpec(flag, name, entry, keeps_first_rewards)
            scorers.append(ScoringFunction(spec, process.shared("built-in")))
    return scorers


def _read_rubric(entry: str) -> str:
    path = loading.locate_rubric(entry)
    try:
        rubric = path.read_text("utf-8-sig").strip()
    except UnicodeDecodeError:
        raise UsageError(f"The rubric {path} is not UTF-8 text. Save it as that.") from None
    if not rubric:
        raise UsageError(f"The rubric {path} is empty. Write in it what makes an answer good.")
    return rubric


def seed(scorers: Sequence[Scorer], state: int, context: ScoringContext) -> None:
    """Seed each process once. A user's function may draw random numbers."""
    by_process = {scorer.process: scorer for scorer in scorers if isinstance(scorer, ScoringFunction)}
    for function in by_process.values():
        function.seed(state, context.is_stopping)


def open_reasoning_marker(prompt_text: str, row: RewardInput | None) -> str:
    """The opening marker of reasoning that the completion continues, or "". `prompt_text` is the prompt's end."""
    if opener := parsing.marker_at_end(prompt_text):
        return opener
    if row and isinstance(row.prompt, list) and row.prompt and row.prompt[-1]["role"] == "assistant":  # Prefilled.
        return parsing.unclosed_marker(str(row.prompt[-1]["content"]))
    return ""


def with_completion(row: RewardInput, prompt_text: str, text: str, ids: Sequence[int], stopped: bool) -> RewardInput:
    """The row with a sampled completion."""
    is_reasoning = parsing.ends_in_reasoning(open_reasoning_marker(prompt_text, row) + text, row.reference)
    return row._replace(text=text, ids=ids, finished=stopped and not is_reasoning)
