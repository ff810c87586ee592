"""What a server must do to prompt a model as training did."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase

from trainer.data.formats.messages import Message
from trainer.data.images.processor import ImageProcessor
from trainer.data.templates import escaping, prompt_templates, tokenizer_setup
from trainer.data.templates.chat_template import ChatTemplate
from trainer.data.templates.formatter import Formatter
from trainer.export import prompt_layout
from trainer.export.prompt_layout import PromptLayout, Tags
from trainer.inference.prompt_format import PromptFormat


@dataclass(frozen=True)
class ServingFormat:
    prompt_format: PromptFormat
    spelled_stop_tokens: bool  # See `Legacy.SPELLED_STOP_TOKENS`.
    images: ImageProcessor | None = None  # If the model was trained on images.

    @property
    def formatter(self) -> Formatter:
        return self.prompt_format.formatter

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self.formatter.tokenizer

    @property
    def chat_template(self) -> ChatTemplate | None:
        """None if prompts don't go through it."""
        return self.formatter.template if self.prompt_format.is_chat else None

    @cached_property
    def adds_bos(self) -> bool:
        leading = self.formatter.leading_ids
        return bool(leading) and self.prompt_format.ids(prompt_layout.probe(1))[:1] == leading

    def served_text(self, messages: list[Message], template_kwargs: dict[str, Any] | None = None) -> str:
        """The text that a server's tokenizer, which adds the BOS itself, turns into training's tokens."""
        bos = self.tokenizer.bos_token if self.adds_bos else ""
        text = escaping.unescaped(self.prompt_format.text(messages, template_kwargs))
        return self.leading_space + text.removeprefix(bos)

    @cached_property
    def layout(self) -> PromptLayout:
        return prompt_layout.infer(self.served_text, self.prompt_format.is_chat, self.reasoning_tags)

    @cached_property
    def reasoning_tags(self) -> Tags | None:
        marks = self.chat_template.reasoning_format if self.chat_template else None
        return Tags(marks.opening.strip(), marks.closing.strip()) if marks else None

    @property
    def stop_ids(self) -> list[int]:
        """The first is the one that training put after a completion."""
        if self.prompt_format.is_chat:
            return self.formatter.stop_ids()
        return tokenizer_setup.stop_ids(self.tokenizer, None)

    @property
    def stop_texts(self) -> list[str]:
        spelled = self.chat_template.stops if self.chat_template and self.spelled_stop_tokens else []
        return list(dict.fromkeys([*spelled, *self.tokenizer.convert_ids_to_tokens(self.stop_ids)]))

    @property
    def spelled_stops(self) -> list[str]:
        """Stops of several tokens, which a server has to look for in the text."""
        return [text for text in self.stop_texts if len(self.formatter.ids_of(text, False)) > 1]

    def metadata(self) -> dict[str, int | bool]:
        """GGUF entries that the converter would guess, from files that needn't match the training."""
        entries: dict[str, int | bool] = {
            "add_bos_token": self.adds_bos,
            "add_eos_token": False,
            "add_space_prefix": self._starts_with_space and not self.leading_space,
        }
        stop_ids = self.stop_ids
        if stop_ids:
            entries["eot_token_id"] = stop_ids[0]
            entries["eos_token_id"] = stop_ids[1] if len(stop_ids) > 1 else stop_ids[0]
        if len(stop_ids) > 2:
            entries["eom_token_id"] = stop_ids[2]
        return {f"tokenizer.ggml.{name}": value for name, value in entries.items()}

    def _adds_space_after(self, opening: str) -> bool:
        return any(piece.startswith("▁") for piece in self.tokenizer.tokenize(f"{opening}word"))

    @cached_property
    def _starts_with_space(self) -> bool:
        """SentencePiece may put a space before a text."""
        text = self.prompt_format.text(prompt_layout.probe(1))
        opening = next((token for token in self.tokenizer.get_added_vocab() if text.startswith(token)), "")
        return self._adds_space_after(opening)

    @cached_property
    def leading_space(self) -> str:
        """llama.cpp adds that space after every special token too, or never. If training didn't, templates write it."""
        reasoning_tokens = self.added_tokens
        if self.prompt_format.is_chat:
            reasoning_tokens += self.stop_texts
        if reasoning_tokens and self._starts_with_space and not self._adds_space_after(reasoning_tokens[0]):
            return " "
        return ""

    @property
    def added_tokens(self) -> list[str]:
        """Those that a message may hold, oldest first."""
        added = self.tokenizer.get_added_vocab()
        controls = {*self.stop_texts, *self.tokenizer.special_tokens_map.values()}
        return sorted(added.keys() - controls, key=added.get)

    def limits(self) -> list[str]:
        """What a client of the export has to know."""
        limits = []
        if self.chat_template and self.chat_template.shows_tools:
            limits.append("Ollama refuses tool calls; llama-server has them, from the template in the GGUF")
        if not self.prompt_format.is_chat:
            limits.append("the model takes one message, so both servers leave out the earlier turns")
        template = self.formatter.prompt_template
        if template and template != prompt_templates.BARE and template.get("prompt_input", template.get("input")):
            limits.append("a message has no `input` field; for rows with one, send the whole prompt as raw text")
        if self.spelled_stops:
            limits.append(f"llama-server needs `stop` in each request: {json.dumps(self.spelled_stops)}")
        return limits
