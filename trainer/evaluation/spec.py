"""Everything that an evaluation needs, resolved by set-up."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from trainer.agents.toolbox import Toolbox
from trainer.data.dataset import Dataset
from trainer.data.store.examples import Examples
from trainer.distributed.machine import Machine
from trainer.inference.loaded_model import LoadedModel
from trainer.inference.prompt_format import PromptFormat
from trainer.model.loading.file_guard import ModelFileGuard
from trainer.settings.commands.evaluate import EvalSettings

if TYPE_CHECKING:
    from lm_eval.tasks import TaskManager


@dataclass(frozen=True)
class EvalData:
    examples: Examples
    dataset: Dataset  # They are a selection of its examples.

    @property
    def is_preference(self) -> bool:
        return self.dataset.kind in ("pairs", "labelled")


@dataclass(frozen=True)
class EvalSpec:
    settings: EvalSettings
    machine: Machine
    model: LoadedModel
    data: EvalData | None  # None: there are only harness tasks.
    tasks: "TaskManager | None"
    parent: LoadedModel | None  # On preference data, the rewards are against this adapter, or else against the base.
    beta: float  # It scales the reward margin.
    watches: list[ModelFileGuard]
    general_format: PromptFormat | None  # For the questions of `--forgetting`.
    toolbox: Toolbox | None


@dataclass(frozen=True)
class PromptSpec:
    """For `--prompt`, which only generates."""

    settings: EvalSettings
    machine: Machine
    model: LoadedModel
    prompt_format: PromptFormat
