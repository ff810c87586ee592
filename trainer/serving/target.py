"""What a server must do to prompt a model as training did."""

import json
from dataclasses import dataclass
from functools import cached_property

from trainer.data import prompts
from trainer.data import tokenizer as tokenizers
from trainer.data.messages import Message
from trainer.data.rows import BadRowError
from trainer.serving import layout
from trainer.serving.prompt_format import PromptFormat, assistant, system, user

# Where a template may do more than write the texts into fixed gaps.
HARD_CHATS = {
    "the template trims the spaces around a message, and Ollama's can't": [user(" Hello \n")],
    "the template rewrites or drops the reasoning in earlier answers, and Ollama's can't": [
        user("One"),
        assistant("<think>\nHm.\n</think>\n\nTwo"),
        user("Three"),
    ],
    "the template reads switches such as /no_think in a message, and Ollama's can't": [
        system("Be brief. /no_think"),
        user("Hello /no_think"),
    ],
}


@dataclass(frozen=True)
class Target:
    format: PromptFormat

    @cached_property
    def adds_bos(self) -> bool:
        leading = self.format.formatter.leading_ids
        return bool(leading) and self.format.ids(layout.probe(1))[:1] == leading

    @property
    def _bos_text(self) -> str:
        return self.format.formatter.tokenizer.bos_token if self.adds_bos else ""

    @cached_property
    def layout(self) -> layout.Layout:
        return layout.of(self.format, self._bos_text)

    @property
    def stop_ids(self) -> list[int]:
        """The first is the one that training put after an answer."""
        formatter = self.format.formatter
        return tokenizers.stop_ids(formatter.tokenizer, formatter.template if self.format.is_chat else None)

    @property
    def stop_texts(self) -> list[str]:
        formatter = self.format.formatter
        own = formatter.template.stops if formatter.template and self.format.is_chat else []
        return list(dict.fromkeys([*own, *formatter.tokenizer.convert_ids_to_tokens(self.stop_ids)]))

    @property
    def spelled_stops(self) -> list[str]:
        """Stops of several tokens, which a server has to look for in the text."""
        return [text for text in self.stop_texts if len(self.format.formatter.ids_of(text, False)) > 1]

    def metadata(self) -> dict[str, int | bool]:
        """GGUF entries that the converter would guess, from files that needn't match the training."""
        found: dict[str, int | bool] = {"add_bos_token": self.adds_bos, "add_eos_token": False}
        found["add_space_prefix"] = self._adds_space()
        if self.stop_ids:
            found |= {"eot_token_id": self.stop_ids[0], "eos_token_id": self.stop_ids[-1]}
        return {f"tokenizer.ggml.{name}": value for name, value in found.items()}

    def _adds_space(self) -> bool:
        """SentencePiece may put a space before a text. llama.cpp does so after every special token, or never."""
        tokenizer, text = self.format.formatter.tokenizer, self.format.text(layout.probe(1))
        opening = next((token for token in tokenizer.get_added_vocab() if text.startswith(token)), "")
        return any(piece.startswith("▁") for piece in tokenizer.tokenize(f"{opening}word"))

    def fits_ollama(self, messages: list[Message]) -> bool:
        try:
            return self.layout.render(messages) == self.format.text(messages).removeprefix(self._bos_text)
        except BadRowError:
            return True  # There is no prompt to differ from.

    def limits_explain(self, messages: list[Message]) -> bool:
        """Whether a limit that is named may be why Ollama's prompt for this chat differs."""
        texts = [message["content"] for message in messages]
        is_hard = any(text != text.strip() or "think" in text for text in texts)
        return is_hard or not self.fits_ollama(layout.probe(len(texts) - 1 | 1, messages[0]["role"] == "system"))

    def limits(self) -> list[str]:
        """Where a served model's prompt will differ from training's."""
        formatter = self.format.formatter
        found = [limit for limit, chat in HARD_CHATS.items() if not self.fits_ollama(chat)]
        if not all(self.fits_ollama(layout.probe(turns, both)) for turns in (1, 3, 5, 7) for both in (False, True)):
            found.append("the template writes a turn differently by its place in the chat, and Ollama's can't")
        if self.format.is_chat and formatter.template and formatter.template.shows_tools:
            found.append("the Modelfile has no tool calls; llama-server has them, from the template in the GGUF")
        if not self.format.is_chat:
            found.append("the model takes one message, so both servers leave out the earlier turns")
        template = formatter.prompt_template
        if template and template != prompts.BARE and template.get("prompt_input", template.get("input")):
            found.append("a message has no `input` field; for rows with one, send the whole prompt as raw text")
        if self.spelled_stops:
            found.append(f"llama-server needs `stop` in each request: {json.dumps(self.spelled_stops)}")
        return found
