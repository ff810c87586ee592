"""A conversation with one model: its history, and its completion of the next turn."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from trainer.data.formats.messages import Message
from trainer.data.images import locating
from trainer.data.images.image import TEXT_ONLY, Image
from trainer.data.readers.rows import BadRowError
from trainer.errors import UsageError
from trainer.inference.prompt_format import PromptFormat, assistant, user
from trainer.model.generation.generator import Generator
from trainer.model.generation.padded_decoder import ConversationDecoder
from trainer.model.generation.requests import DecodedCompletion, Prompt, SampledCompletion, SamplingParams
from trainer.model.runner import ModelRunner
from trainer.runtime import console

OnText = Callable[[str], None]


class _InterruptedError(Exception):
    pass


class ChatSession:
    def __init__(
        self,
        runner: ModelRunner,
        prompt_format: PromptFormat,
        sampling: SamplingParams,
        seed: int,
        position_limit: int | None,
        while_generating: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self.history: list[Message] = []
        self._generator = Generator.of(runner, prompt_format.formatter, ConversationDecoder(runner))
        self._format = prompt_format
        self._sampling = sampling
        self._seed = seed
        self._positions = position_limit or sys.maxsize
        self._while_generating = while_generating
        self._turns = 0
        self._attached = ""  # The marks of the images for the next turn.

    def attach(self, path: Path) -> None:
        """Show the model this image with the next turn."""
        processor = self._format.formatter.images
        if not (processor and self._format.is_chat):
            raise UsageError(f"There is no place for an image: {TEXT_ONLY}.")
        try:
            image = locating.read_file(path)
            processor.expansion(image)
        except BadRowError as error:
            raise UsageError(f"The image can't be used: {error}.") from None
        image = Image.of(image.read())  # The file may change during the chat.
        processor.library.loose[image.id] = image
        self._attached += image.mark

    def clear(self) -> None:
        self.history.clear()
        self._attached = ""

    def reply(self, text: str, on_text: OnText, is_interrupted: Callable[[], bool]) -> DecodedCompletion:
        """`on_text` gets the text so far after each token. An interrupted completion stays in the history."""
        question = user(self._attached + text)
        self._attached = ""
        messages, prompt = self._fit([*self.history, question])
        completion, answered = self._complete(prompt, on_text, is_interrupted)
        if self._format.is_chat:
            self.history = [*messages, *answered]
        self._turns += 1
        return completion

    def _complete(
        self, prompt: list[int], on_text: OnText, is_interrupted: Callable[[], bool]
    ) -> tuple[DecodedCompletion, list[Message]]:
        """Also return what it adds to the history."""
        completion = self._generator.decode(self._sample(prompt, on_text, is_interrupted))
        return completion, [assistant(completion.text)]

    def _sample(self, prompt: list[int], on_text: OnText, is_interrupted: Callable[[], bool]) -> list[int]:
        room = self._positions - len(prompt)
        sampling = replace(self._sampling, max_new_tokens=min(self._sampling.max_new_tokens, room))
        ids: list[int] = []

        def on_token(completions: list[SampledCompletion]) -> None:
            nonlocal ids
            ids = completions[0].ids
            on_text(self._generator.decode(ids).text)
            if is_interrupted():
                raise _InterruptedError

        with self._while_generating(), suppress(_InterruptedError):
            self._generator.sample([Prompt(prompt, (self._seed, self._turns))], sampling, on_token=on_token)
        return ids

    def _fit(self, messages: list[Message]) -> tuple[list[Message], list[int]]:
        """Drop the oldest turns until there is room for a completion. Return the rest, and their prompt."""
        limit = self._positions
        reserved = min(self._sampling.max_new_tokens, limit // 4)
        questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
        for forgotten, first in enumerate(questions):
            kept = messages[first:]
            try:
                prompt = self._format.ids(kept)
            except BadRowError as error:
                raise UsageError(f"This turn can't be answered: {error}.") from None
            needed = reserved if len(kept) > 1 else 1
            if len(prompt) + needed <= limit:
                if first:
                    console.notice(f"The model has {limit:,} positions, so it forgets the {forgotten} oldest turn(s).")
                return kept, prompt
        raise UsageError(f"This turn makes a prompt of {len(prompt):,} tokens, and the model takes {limit - 1:,}.")
