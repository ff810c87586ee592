"""Decide how each example becomes text: through the chat template, a prompt template, or as it is."""

from dataclasses import replace
from datetime import date
from typing import Any

from trainer.data import masks, prompts
from trainer.data import tokenizer as tokenizers
from trainer.data.masks import Rendered
from trainer.data.messages import Chat
from trainer.data.shapes import Pair
from trainer.settings.groups import DataSettings


class NeedsChatTemplateError(Exception):
    """The data has a conversation, and the tokenizer has no template."""


class Formatter:
    def __init__(self, tokenizer: Any, settings: DataSettings) -> None:
        self.tokenizer = tokenizer
        self.system = settings.system_prompt
        self.template = tokenizers.chat_template(tokenizer, settings.template_date or date.today())
        self.leading_ids = tokenizers.leading_ids(tokenizer)
        self.prompt_template: dict[str, str] | None = None
        if settings.prompt_template:
            self.prompt_template = prompts.load(settings.prompt_template)
        elif settings.dataset_type == "s2s" and not settings.chat_template:
            self.prompt_template = prompts.BARE
        elif self.template is None:
            self.prompt_template = prompts.DEFAULT

    def is_plain(self, example: Chat | Pair) -> bool:
        """Plain text still needs BOS and EOS; a chat template writes its own."""
        return isinstance(example, Pair) and self.prompt_template is not None

    def render(self, example: Chat | Pair) -> Rendered:
        if isinstance(example, Pair) and self.prompt_template is not None:
            prompt = self._plain_prompt(example)
            text = prompt + example.output
            return Rendered(text, [(len(prompt), len(text))] if example.output.strip() else [], [])
        if self.template is None:
            raise NeedsChatTemplateError
        return masks.render(self.template, self._chat(example))

    def prompt_ids(self, question: str, as_text: bool = False) -> list[int]:
        """The tokens that ask `question` as training did."""
        pair, leading = Pair(question, "", ""), self.leading_ids
        if as_text:
            text = question
        elif self.prompt_template is not None:
            text = self._plain_prompt(pair)
        else:
            assert self.template
            asked = masks.fold_system(self.template, self._chat(pair).messages[:-1], [])
            text, leading = self.template.render(asked, prompt=True), []
            if not self.template.prompts:
                text += self.template.header
        return leading + self.tokenizer(text, add_special_tokens=False)["input_ids"]

    def _plain_prompt(self, pair: Pair) -> str:
        assert self.prompt_template
        return prompts.render(self.prompt_template, pair if pair.system else replace(pair, system=self.system or ""))

    def _chat(self, example: Chat | Pair) -> Chat:
        chat = example.as_chat() if isinstance(example, Pair) else example
        if self.system and chat.messages[0]["role"] != "system":
            return Chat([{"role": "system", "content": self.system}, *chat.messages], chat.tools)
        return chat
