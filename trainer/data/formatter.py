"""Decide how each example becomes text: through the chat template, a prompt template, or as it is."""

import itertools
import json
from dataclasses import replace
from datetime import date
from functools import lru_cache
from typing import Any

from trainer.data import masks, prompts
from trainer.data import tokenizer as tokenizers
from trainer.data.masks import Rendered
from trainer.data.messages import Chat
from trainer.data.rows import BadRowError
from trainer.data.shapes import Pair
from trainer.data.template import ChatTemplate
from trainer.errors import UsageError
from trainer.settings.groups import DataSettings, FamilySettings


class NeedsChatTemplateError(Exception):
    """The data has a conversation, and the tokenizer has no template."""


def keeps_space_in_prompt(settings: DataSettings) -> bool:
    """Release 1.0 didn't train a token that is only the space at a prompt template's end, and its runs must resume."""
    return isinstance(settings, FamilySettings) and settings.has_first_rules


class Formatter:
    def __init__(self, tokenizer: Any, settings: DataSettings) -> None:
        self.tokenizer = tokenizer
        self.system = settings.system_prompt
        self.template_kwargs: dict[str, Any] = json.loads(settings.chat_template_kwargs or "{}")
        self.today = settings.template_date or date.today()
        self.template = tokenizers.chat_template(tokenizer, self.today, self.template_kwargs)
        self._template_with = lru_cache(64)(self._learn_template)
        self._cuts_prompts = bool(settings.source_max_len)
        self._keeps_space_in_prompt = keeps_space_in_prompt(settings)
        self.leading_ids = tokenizers.leading_ids(tokenizer)
        self.prompt_template: dict[str, str] | None = None
        if settings.prompt_template:
            self.prompt_template = prompts.load(settings.prompt_template)
        elif settings.dataset_type == "s2s" and not settings.chat_template:
            self.prompt_template = prompts.BARE
        elif self.template is None:
            self.prompt_template = prompts.DEFAULT

    def is_plain(self, example: Chat | Pair) -> bool:
        """Whether this is rendered without a chat template, and so still needs BOS and EOS added."""
        return isinstance(example, Pair) and self.prompt_template is not None

    def render(self, example: Chat | Pair) -> Rendered:
        if isinstance(example, Pair) and self.prompt_template is not None:
            prompt = self._plain_prompt(example)
            text = prompt + example.output
            start = len(prompt if self._keeps_space_in_prompt else self._asking(example))
            answers = [(start, len(text))] if example.output.strip() else []
            events = ["kwargs_unused"] if example.template_kwargs else []
            return Rendered(text, answers, events, self._prompt_texts(example) if self._cuts_prompts else ())
        template, events = self._template_for(example)
        rendered = masks.render(template, self._chat(example), self._cuts_prompts)
        rendered.events.extend(events)
        return rendered

    def _template_for(self, example: Chat | Pair) -> tuple[ChatTemplate, list[str]]:
        """The template with the row's own variables, and any event to count."""
        if self.template is None:
            raise NeedsChatTemplateError
        own = example.template_kwargs or {}
        used = {name: value for name, value in own.items() if self.template.reads(name)}
        template = self._template_with(json.dumps(used, default=str)) if used else self.template
        return template, ["kwargs_unused"] * (len(used) < len(own))

    def _learn_template(self, kwargs: str) -> ChatTemplate:
        """Probe the template again with a row's own variables, which may change it (as `enable_thinking` does)."""
        try:
            template = tokenizers.chat_template(self.tokenizer, self.today, self.template_kwargs | json.loads(kwargs))
        except UsageError as error:
            raise BadRowError(f"with its chat_template_kwargs: {str(error).rstrip('.')}") from None
        assert template
        return template

    def prompt_ids(self, question: str, as_text: bool = False) -> list[int]:
        """Tokenize `question` in the prompt format used for training."""
        pair = Pair(question, "", "")
        return self.ids_of(question if as_text else self.render_prompt(pair).text, as_text or self.is_plain(pair))

    def ids_of(self, prompt: str, is_plain: bool) -> list[int]:
        ids = self.tokenizer(prompt, add_special_tokens=False)["input_ids"]
        return self.leading_ids + ids if is_plain and ids[:1] != self.leading_ids else ids

    def render_prompt(self, example: Chat | Pair) -> Rendered:
        """The text that asks for the example's last answer."""
        if isinstance(example, Pair) and self.prompt_template is not None:
            return Rendered(self._asking(example), [], ["kwargs_unused"] * bool(example.template_kwargs))
        (template, events), chat = self._template_for(example), self._chat(example)
        text = template.render(masks.fold_system(template, chat.messages[:-1], events), chat.tools, prompt=True)
        events += ["tools_dropped"] * bool(chat.tools and not template.shows_tools)
        return Rendered(text + template.unprompted, [], events)

    def _plain_prompt(self, pair: Pair) -> str:
        assert self.prompt_template
        return prompts.render(self.prompt_template, self._with_system(pair))

    def _asking(self, pair: Pair) -> str:
        """A space at the template's end belongs to the answer, as most tokenizers join it to the next word."""
        assert self.prompt_template
        ending, _ = prompts.pieces(self.prompt_template, pair)[-1]
        return self._plain_prompt(pair).removesuffix(" " * ending.endswith(" "))

    def _prompt_texts(self, pair: Pair) -> list[tuple[int, int]]:
        assert self.prompt_template
        parts = prompts.pieces(self.prompt_template, self._with_system(pair))
        ends = itertools.accumulate(len(text) for text, _ in parts)
        return [(end - len(text), end) for (text, is_own), end in zip(parts, ends, strict=True) if is_own][::-1]

    def _with_system(self, pair: Pair) -> Pair:
        return pair if pair.system else replace(pair, system=self.system or "")

    def _chat(self, example: Chat | Pair) -> Chat:
        chat = example.as_chat() if isinstance(example, Pair) else example
        if self.system and chat.messages[0]["role"] != "system":
            return Chat([{"role": "system", "content": self.system}, *chat.messages], chat.tools)
        return chat
