"""A run with everything resolved. `setup/resolve.py` makes it, before any weight is loaded."""

from dataclasses import dataclass, replace
from typing import Any

from transformers import PretrainedConfig, PreTrainedTokenizerBase

from trainer.data.answer_format import AnswerFormat
from trainer.data.batching.micro_batches import MicroBatcher
from trainer.data.batching.sampler import Sampler
from trainer.data.dataset import Dataset
from trainer.distributed.machine import Machine
from trainer.inference import scoring
from trainer.memory.plan import MemoryPlan
from trainer.methods.base import Method, MethodSetup
from trainer.model.loading.source import ModelSource
from trainer.model.runner import ForwardPath
from trainer.objectives.base import Objective
from trainer.run.parent import Parent
from trainer.settings.commands.finetune import TrainSettings
from trainer.settings.legacy import Legacy
from trainer.training.callbacks.base import Callback
from trainer.training.optimizer import Schedule


@dataclass(frozen=True)
class RunSpec:
    command: str
    settings: TrainSettings  # With every choice filled in.
    machine: Machine
    source: ModelSource  # Of the full weights.
    config: PretrainedConfig
    parent: Parent | None
    dataset: Dataset
    answers: AnswerFormat | None  # The data's, with the classes that a parent knows.
    sampler: Sampler
    schedule: Schedule
    plan: MemoryPlan
    # A user's classes are loaded once, because their files may be edited while the run goes on.
    objective: Objective[Any]
    method: type[Method]
    method_setup: MethodSetup
    callbacks: tuple[type[Callback], ...]
    # A kernel or an attention back end that fails its self-test is an error if a flag asked for it.
    requires_kernels: bool
    requires_attention: bool

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self.dataset.formatter.tokenizer

    @property
    def evaluates(self) -> bool:
        return len(self.dataset.held_out) > 0 and self.settings.do_eval is not False

    def micro_batcher(self, path: ForwardPath, max_examples: int | None) -> MicroBatcher:
        longest = self.settings.max_length or self.dataset.longest
        if rollouts := self.objective.rollouts:
            longest += rollouts.completion_tokens
            max_examples = max_examples and max_examples * rollouts.completions
        batcher = scoring.micro_batcher(path, self.config, longest, self.plan.micro_batch_tokens, max_examples)
        if self.settings.keeps(Legacy.UNLIMITED_PADDING):
            batcher = replace(batcher, max_padding=1.0)
        return replace(batcher, elastic=self.settings.elastic)
