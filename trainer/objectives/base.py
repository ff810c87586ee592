"""The seam for what a run learns: its kind of data, its loss, and how it is evaluated.

    loss of a step = sum(loss(unit) for unit in units) / denominator

That sum doesn't depend on how the units are dealt to ranks and micro-batches.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from trainer.data.batching.sampler import Sampler
from trainer.data.dataset import Dataset
from trainer.data.store.examples import Examples, Tokens
from trainer.data.store.kinds import DataKind
from trainer.distributed.ranks import Ranks
from trainer.errors import UsageError
from trainer.model.generation.generator import Generator
from trainer.model.generation.requests import SampledCompletion, SamplingParams
from trainer.model.runner import ModelRunner
from trainer.objectives import averaging
from trainer.objectives.context import RunContext
from trainer.run.folder import RunFolder
from trainer.run.metrics import Line
from trainer.run.scores import Metric
from trainer.settings.commands.finetune import TrainSettings
from trainer.settings.fields import SettingsGroup

S = TypeVar("S", bound=TrainSettings)
P = TypeVar("P")
T = TypeVar("T")


class Unit(NamedTuple):
    """Sequences that must share a micro-batch, and whatever else their loss needs."""

    sequences: tuple[Tokens, ...]
    extra: Any = None

    @property
    def trained_tokens(self) -> int:
        return sum(int(sequence.trained.sum()) for sequence in self.sequences)


class Batch(NamedTuple):
    """What one step trains on."""

    units: list[Unit]
    denominator: float
    logged: Mapping[str, Any] = {}  # Added to the step's line of metrics.


class RolloutShape(NamedTuple):
    """What the memory plan must know of an objective that samples."""

    longest_prompt: int
    completions: int  # For each prompt.
    completion_tokens: int
    prompts_at_once: int | None  # Unset: the plan chooses.


class OtherMemory(NamedTuple):
    """The bytes of other models on the device, by use."""

    beside: Mapping[str, int] = {}
    before: Mapping[str, int] = {}  # These are gone when the run's own weights load.


SettingsGroups = tuple[type[SettingsGroup], ...]
Loss = tuple[Tensor, Mapping[str, Tensor | float]]  # With its metrics.
# Makes a vector of a unit's log-probabilities.
Reduce = Callable[[Sequence[Tensor], Unit], Tensor]
# Makes a row for each unit of a micro-batch.
Score = Callable[[ModelRunner, Sequence[Unit]], Tensor]
# Takes the positions of some prompts, their completions as tokens and as text, and a check for a stop signal.
# It returns a result for each of those prompts.
Reward = Callable[[range, list[SampledCompletion], list[str], Callable[[], bool]], list[T]]
RewardPlayed = Callable[[range, P, Callable[[], bool]], list[T]]


class Policy(Protocol):
    """The model as it is now, without gradients. Every rank must make the same calls, and gets the same results."""

    @property
    def ranks(self) -> Ranks: ...

    @property
    def is_result(self) -> bool:
        """Whether the weights are rounded as they will be saved."""

    def cross_entropy(self, examples: Examples) -> np.ndarray:
        """[examples, 3]: the summed loss, the correctly predicted tokens and the trained tokens."""

    def measure(self, units: Sequence[Unit], reduce: Reduce, width: int) -> np.ndarray:
        """[units, width]: what `reduce` makes of each unit."""

    def score(self, units: Sequence[Unit], score: Score, width: int, other: ModelRunner | None = None) -> np.ndarray:
        """[units, width]: what `score` computes with the model, or with an `other` one."""

    def as_started(self) -> AbstractContextManager[None]:
        """Within it, the model has its starting weights. It needs `keeps_starting_weights`."""

    def roll_out(
        self, prompts: list[list[int]], seeds: Sequence[Sequence[int]], sampling: SamplingParams, reward: Reward[T]
    ) -> list[T]:
        """Sample completions, and reward them on the rank that sampled them."""

    def play(
        self, count: int, copies: int, sample: Callable[[range, Generator], P], reward: RewardPlayed[P, T]
    ) -> list[T]:
        """Like `roll_out`, for an objective that samples each batch of its `count` prompts itself."""

    def write_adapter(self, folder: Path) -> None:
        """As it is now, in peft's format. Only on rank 0."""

    def starting_log_probs(self, units: Sequence[Unit], temperature: float) -> list[np.ndarray]:
        """Of each unit's trained tokens. It needs `keeps_starting_weights`."""


class Objective(Generic[S]):
    """A subclass keeps no state between steps, so that a run can resume anywhere."""

    data_kind: ClassVar[DataKind] = "supervised"
    settings_groups: ClassVar[SettingsGroups] = ()  # Those that it reads, besides the shared ones.
    metrics: tuple[str, ...] = ()  # What `loss` also returns. Each is summed and divided like the loss.
    shown_shares: ClassVar[tuple[str, ...]] = ()  # Those metrics that the progress and the summary show, in percent.
    # Held-out shares that the summary shows before and after, and what each is a share of.
    compared_shares: ClassVar[Mapping[str, str]] = {}
    logged_names: ClassVar[tuple[str, ...]] = ()  # The keys of `Batch.logged`, which `metrics` must not repeat.
    lowers_cross_entropy = False  # If so, a result whose cross-entropy has doubled is refused.
    uses_dropout: ClassVar[bool] = True  # The model's own. An adapter's is up to the user.
    main_metric = Metric()
    temperature = 1.0  # The logits are divided by it.
    # Memory besides training's:
    keeps_starting_weights = False
    rollouts: RolloutShape | None = None
    context: RunContext  # Set-up adds it.

    def __init__(self, dataset: Dataset, sampler: Sampler, settings: S) -> None:
        self.dataset = dataset
        self.examples = dataset.train
        self.sampler = sampler
        self.settings = settings

    # Before training

    @classmethod
    def with_answers(cls, dataset: Dataset, settings: S, context: RunContext) -> Dataset:
        """The data to train on, if another model has to complete it first. The run's own weights aren't loaded yet."""
        return dataset

    def other_memory(self) -> OtherMemory:
        return OtherMemory()

    @classmethod
    def learning_rate_factor(cls, settings: S) -> float:
        """Its default learning rate, over that of supervised training."""
        return 1.0

    def check_setup(self) -> None:
        """Refuse data or settings that it can't learn from. No weight is loaded yet."""

    def score_reference(self, policy: Policy, folder: RunFolder) -> dict[str, str]:
        """Compute or load what it needs from the starting weights. Return the checksums of any files that hold it."""
        return {}

    # A step

    def batch(self, step: int, policy: Policy) -> Batch:
        units = self.checked_units(step)
        denominator = self.denominator(units)
        if not denominator > 0:
            raise UsageError(f"{self._name}.denominator is {denominator} at step {step}. It must be above 0.")
        return Batch(self.before_step(units, policy), denominator)

    def units(self, step: int) -> list[Unit]:
        """Return the step's units. They must depend only on the seed and `step`, which counts from 1."""
        return [Unit((self.examples[index],)) for index in self.sampler.examples(step)]

    def denominator(self, units: Sequence[Unit]) -> float:
        return sum(unit.trained_tokens for unit in units)

    def before_step(self, units: list[Unit], policy: Policy) -> list[Unit]:
        """Give the units whatever their loss needs to know of the whole step."""
        return units

    def loss(self, log_probs: Sequence[Tensor], unit: Unit) -> Loss:
        """Return one unit's loss and metrics. `log_probs` has a tensor per sequence, with a value per trained token."""
        raise NotImplementedError

    def micro_batch_loss(self, runner: ModelRunner, units: Sequence[Unit]) -> tuple[Tensor, Sequence[Tensor | float]]:
        """The sum of the units' losses, and of each of their metrics."""
        sequences = [sequence for unit in units for sequence in unit.sequences]
        log_probs = iter(runner.log_probs(sequences, self.temperature))
        results = [self.loss(list(islice(log_probs, len(unit.sequences))), unit) for unit in units]
        for result in results:
            self._check_loss(result)
        if not results[0][0].requires_grad:
            raise UsageError(f"{self._name}.loss must return one number that is computed from `log_probs`.")
        losses, metrics = zip(*results, strict=True)
        return torch.stack(losses).sum(), [sum(values[name] for values in metrics) for name in self.metrics]

    # Evaluating and reporting

    def evaluate(self, policy: Policy, step: int) -> dict[str, float]:
        """Score the held-out examples. `eval_loss` must be the main metric: see `Metric`."""
        held_out = self.dataset.held_out
        return averaging.over_tokens(policy.cross_entropy(held_out), self.dataset.by_source(held_out))

    def reported(self, metrics: dict[str, float]) -> dict[str, float]:
        """Those of a step's or an evaluation's metrics that are worth logging."""
        return metrics

    def progress_text(self, line: Line, tokens_per_second: float) -> str:
        return f"loss {line['loss']:.4f}  {tokens_per_second:,.0f} tokens/s"

    def explain_no_signal(self, line: Line) -> str | None:
        """If this step had nothing to learn from, say why. A run with only such steps saves no model."""
        return None

    # Checks of a user's subclass

    @property
    def _name(self) -> str:
        return type(self).__name__

    def checked_units(self, step: int) -> list[Unit]:
        units = list(self.units(step))
        if not (units and all(map(_is_trainable, units))):
            raise UsageError(
                f"{self._name}.units({step}) must return a list of Unit. Each holds a tuple of sequences, "
                "such as self.examples[index], that train some token, and not their first."
            )
        return units

    def _check_loss(self, result: object) -> None:
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise UsageError(f"{self._name}.loss must return the loss and a dict of metrics, such as {{}}.")
        loss, metrics = result
        if metrics.keys() != set(self.metrics):
            raise UsageError(
                f"{self._name}.loss returned the metrics {sorted(metrics)}, and its `metrics` lists "
                f"{sorted(self.metrics)}. Make them the same."
            )
        if not isinstance(loss, Tensor) or loss.ndim:
            raise UsageError(f"{self._name}.loss must return one number that is computed from `log_probs`.")


def _is_trainable(unit: object) -> bool:
    return isinstance(unit, Unit) and all(
        isinstance(sequence, Tokens) and sequence.trained.any() and not sequence.trained[0]
        for sequence in unit.sequences
    )
