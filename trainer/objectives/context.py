"""What an objective may use besides its data and the model that trains: the run's folder, and other models."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from trainer.data.formats.messages import Chat
from trainer.data.templates.formatter import Formatter
from trainer.distributed.ranks import Ranks
from trainer.model.generation.requests import SampledCompletion, SamplingParams
from trainer.model.runner import ModelRunner
from trainer.respondents.base import Reply, Respondent
from trainer.respondents.reply_log import ReplyLog
from trainer.run.folder import RunFolder
from trainer.run.record import Record


class LocalModel(Respondent, Protocol):
    """Its weights load when they are first needed."""

    formatter: Formatter

    @property
    def identity(self) -> str:
        """Of its weights, and of how they are computed."""

    @property
    def memory(self) -> int:
        """The bytes that it takes on its device."""

    @property
    def runner(self) -> ModelRunner: ...

    def prompts(self, chats: Sequence[Chat]) -> list[list[int] | Reply]:
        """The ids that ask for each answer, or the reply that says why there are none."""

    def sample(self, prompts: Sequence[list[int]], sampling: SamplingParams) -> list[SampledCompletion]: ...

    def reply(self, prompt: list[int], completion: SampledCompletion) -> Reply: ...


class OtherModels(Protocol):
    log: ReplyLog  # Of all endpoints.

    def open(self, name: str, endpoint: str | None) -> Respondent: ...

    def local(self, name: str, quantize: str | None = None) -> LocalModel: ...

    def identities(self) -> dict[str, str]:
        """Of the weights of the local ones that are open."""

    def usage(self) -> list[str]:
        """A line on each endpoint that has answered."""


@dataclass(frozen=True)
class RunContext:
    folder: RunFolder
    replayed: RunFolder | None  # In a replay, what it recorded stands in for whatever can't be repeated.
    earlier: Record | None  # Of the run to resume.
    ranks: Ranks | None  # None while a run is only planned: nothing may be asked or written then.
    models: OtherModels
