"""How a conversation becomes the prompt that the model was trained to answer."""

from dataclasses import dataclass
from typing import Any

from trainer.data.formats.examples import PromptCompletion
from trainer.data.formats.messages import Chat, Message
from trainer.data.images.image import MARK
from trainer.data.templates.formatter import Formatter
from trainer.data.templates.masks import Rendered
from trainer.data.tokenization import image_tokens


def user(text: str) -> Message:
    return {"role": "user", "content": text}


def assistant(text: str) -> Message:
    return {"role": "assistant", "content": text}


def system(text: str) -> Message:
    return {"role": "system", "content": text}


@dataclass(frozen=True)
class PromptFormat:
    formatter: Formatter
    continues_text: bool = False

    @property
    def is_chat(self) -> bool:
        """Otherwise the format has room for one question, and earlier turns are left out."""
        return not self.continues_text and self.formatter.prompt_template is None

    def text(self, messages: list[Message], template_kwargs: dict[str, Any] | None = None) -> str:
        question = messages[-1]["content"]
        if self.continues_text:
            return question
        if self.is_chat:
            chat = Chat([*messages, assistant("")], template_kwargs=template_kwargs)
            return self.formatter.render_prompt(chat).text
        system_prompt = messages[0]["content"] if messages[0]["role"] == "system" else ""
        return self.formatter.render_prompt(PromptCompletion(question, "", "", system=system_prompt)).text

    def ids(self, messages: list[Message]) -> list[int]:
        """The processor's library must have any images that the messages mark."""
        text = self.text(messages)
        processor = self.formatter.images
        if not (processor and MARK.search(text)):
            return self.formatter.ids_of(text, not self.is_chat)
        expanded = image_tokens.expand(Rendered(text, [], []), processor.library.loose, processor)
        ids = self.formatter.ids_of(expanded.text, is_plain=False)
        return image_tokens.with_ids(ids, expanded.images, processor.token_id)[0].tolist()
