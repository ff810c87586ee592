"""Sanitize a row's texts for the template: what looks like the template's own text must not act like it."""

from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from trainer.data.formats.examples import PromptCompletion
from trainer.data.formats.messages import Chat, Message
from trainer.data.templates import reasoning, templated
from trainer.data.templates.chat_template import ChatTemplate
from trainer.data.templates.escaping import Escaper

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

T = TypeVar("T")


class Sanitizer:
    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        template: ChatTemplate | None,
        drops_reasoning: bool,
        image_tokens: set[str],
    ) -> None:
        self.escaper = Escaper(tokenizer, image_tokens | (template.turn_tokens if template else set()))
        template_stops = [*template.end_tokens, *template.answer_stops] if template else []
        self.stops = [stop for stop in (*template_stops, tokenizer.eos_token) if stop]
        self._template = template
        self._drops_reasoning = drops_reasoning
        self._bos = tokenizer.bos_token or ""

    def prompt_completion(self, example: PromptCompletion, adds_bos: bool) -> PromptCompletion:
        output = self._clean_completion({"role": "assistant", "content": example.output})["content"]
        instruction = example.instruction.removeprefix(self._bos) if adds_bos else example.instruction
        instruction, context, output, system = self._escape([instruction, example.input, output, example.system])
        return replace(example, instruction=instruction, input=context, output=output, system=system)

    def chat(self, chat: Chat) -> Chat:
        messages = []
        has_control_token = False
        for message in chat.messages:
            if message["role"] == "assistant":
                message = self._clean_completion(message)
            messages.append(message)
            all_text = message["content"] if len(message) == 2 else str(message)
            if self.escaper.pattern.search(all_text):
                has_control_token = True
        if has_control_token:
            messages = self.escaper.escape(messages)
        return Chat(messages, chat.tools and self._escape(chat.tools), chat.template_kwargs)

    def _escape(self, values: list[T]) -> list[T]:
        """One search is faster than escaping each, and few rows need that."""
        if self.escaper.pattern.search(" ".join(map(str, values))):
            return self.escaper.escape(values)
        return values

    def _clean_completion(self, message: Message) -> Message:
        """A completion may be a model's raw output, or have had a stop token appended."""
        content = templated.without_stop(message["content"], self.stops)
        if self._template and content.lstrip().startswith(self._template.raw_starts):
            content = self._template.normalize_completion(content)
        if content is not message["content"]:
            message = message | {"content": content}
        return reasoning.remove(message) if self._drops_reasoning else message
