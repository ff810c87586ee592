"""A teacher or a judge on this machine."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from trainer.data.formats import asking
from trainer.data.formats.messages import Chat
from trainer.data.images.image import TEXT_ONLY
from trainer.data.templates.formatter import Formatter
from trainer.data.tokenization.encoder import Encoded
from trainer.data.tokenization.prompts import PromptEncoder
from trainer.distributed.machine import Machine
from trainer.errors import Stopped, UsageError
from trainer.inference.loaded_model import LoadedModel
from trainer.model import structure
from trainer.model.generation.generator import Generator
from trainer.model.generation.requests import Prompt, SampledCompletion, SamplingParams
from trainer.model.loading import load
from trainer.model.runner import ModelRunner
from trainer.respondents.base import IsStopping, Reply, ReplyOptions, never
from trainer.rewards import parsing
from trainer.settings.groups.model import ComputeSettings

SLOTS_BESIDE_TRAINING = 16
MOST_SCHEMA_TOKENS = 512  # A reply that is held to a schema has no reasoning.
BYTES_PER_WEIGHT = {"int8": 1.1, "nf4": 0.65}  # With the embeddings, which stay in 16 bits.
WORKING_MEMORY = 1.15  # Times the weights.


@dataclass
class LocalRespondent:
    """Implements `objectives.context.LocalModel`."""

    model: LoadedModel
    machine: Machine
    compute: ComputeSettings
    formatter: Formatter
    encoder: PromptEncoder
    weights: str  # Their checksum or commit.

    def __post_init__(self) -> None:
        self._watches = self.model.watch_files()

    @property
    def identity(self) -> str:
        return f"{self.weights} {self.compute.quantize} {self.machine.dtype} {self.machine.device.type}"

    @cached_property
    def memory(self) -> int:
        parameters = structure.parameter_count(load.meta_model(self.model.sources[-1]))
        width = BYTES_PER_WEIGHT.get(str(self.compute.quantize), self.machine.dtype.itemsize)
        return int(WORKING_MEMORY * parameters * width)

    @cached_property
    def _generator(self) -> Generator:
        return Generator.of(self.model.load_runner(self.machine, self.compute), self.formatter)

    @property
    def runner(self) -> ModelRunner:
        self._require_unchanged()
        return self._generator.runner

    def close(self) -> None:
        if vars(self).pop("_generator", None):
            gc.collect()
            self.machine.flush()

    def prompts(self, chats: Sequence[Chat]) -> list[list[int] | Reply]:
        if self.formatter.images:
            self.formatter.images.library.loose = {image.id: image for chat in chats for image in chat.images}
        elif any(chat.images for chat in chats):
            raise UsageError(f"The rows have images for {self.model.stored.source.name}, and {TEXT_ONLY}.")
        as_pair = self.formatter.prompt_template is not None
        examples = [asking.as_example(chat, as_pair) for chat in chats]
        if not self.formatter.template and any(isinstance(example, Chat) for example in examples):
            raise UsageError(f"{self.model.stored.source.name} has no chat template. Choose an instruction model.")
        prompts: list[list[int] | Reply] = []
        for outcome in self.encoder.encode(list(examples)):
            if isinstance(outcome, Encoded) and outcome.ids:
                prompts.append(outcome.prompt)
            else:
                prompts.append(Reply("failed", problem=str(outcome).split(". ")[0]))
        return prompts

    def sample(self, prompts: Sequence[list[int]], sampling: SamplingParams) -> list[SampledCompletion]:
        completions = self._generator.sample_by_length(list(map(Prompt, prompts)), sampling)
        self._require_unchanged()
        return completions

    def reply(self, prompt: list[int], completion: SampledCompletion) -> Reply:
        text, stopped = self._generator.decode(completion.ids)
        opened = parsing.marker_after(prompt, self.formatter.decode)
        return Reply.of({"content": opened + text}, cut_at=None if stopped else max(1, len(completion.ids)))

    def ask(self, chats: Sequence[Chat], options: ReplyOptions, is_stopping: IsStopping = never) -> list[Reply]:
        """Greedy, and held to the schema."""
        from trainer.model.generation.json_grammar import JsonGrammar

        def raise_if_stopping() -> None:
            if is_stopping():
                raise Stopped

        assert options.schema
        generator = replace(self._generator, between_tokens=raise_if_stopping)
        grammar = JsonGrammar(options.schema, generator.tokenizer, generator.stop_ids[0])
        sampling = SamplingParams(min(options.max_tokens, MOST_SCHEMA_TOKENS), grammar=grammar)
        prompts = self.prompts(chats)
        asked = [Prompt(prompt) for prompt in prompts if isinstance(prompt, list)]
        completions = iter(generator.sample_by_length(asked, sampling, SLOTS_BESIDE_TRAINING))
        self._require_unchanged()
        return [prompt if isinstance(prompt, Reply) else self.reply([], next(completions)) for prompt in prompts]

    def _require_unchanged(self) -> None:
        for watch in self._watches:
            watch.require_unchanged()
