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

SHORTENS = "the template shortens or rewrites a long message, and Ollama's can't"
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
    SHORTENS: [user("A line, of Text.\n\n" * 2000 + "End")],
}


@dataclass(frozen=True)
class Target:
    format: PromptFormat

    @cached_property
    def adds_bos(self) -> bool:
        leading = self.format.formatter.leading_ids
        return bool(leading) and self.format.ids(layout.probe(1))[:1] == leading

    def served_text(self, messages: list[Message]) -> str:
        """The text that a server's tokenizer, which adds the BOS itself, turns into training's tokens."""
        bos = self.format.formatter.tokenizer.bos_token if self.adds_bos else ""
        return self.leading_space + self.format.text(messages).removeprefix(bos)

    @cached_property
    def layout(self) -> layout.Layout:
        return layout.of(self.served_text, self.format.is_chat)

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
        found["add_space_prefix"] = self._starts_with_space and not self.leading_space
        if self.stop_ids:
            found |= {"eot_token_id": self.stop_ids[0], "eos_token_id": self.stop_ids[-1]}
        return {f"tokenizer.ggml.{name}": value for name, value in found.items()}

    def _adds_space_after(self, opening: str) -> bool:
        return any(piece.startswith("▁") for piece in self.format.formatter.tokenizer.tokenize(f"{opening}word"))

    @cached_property
    def _starts_with_space(self) -> bool:
        """SentencePiece may put a space before a text."""
        text, added = self.format.text(layout.probe(1)), self.format.formatter.tokenizer.get_added_vocab()
        return self._adds_space_after(next((token for token in added if text.startswith(token)), ""))

    @cached_property
    def leading_space(self) -> str:
        """llama.cpp adds that space after every special token too, or never. If training didn't, templates write it."""
        inside = [*self.added_tokens, *(self.stop_texts if self.format.is_chat else ())]
        return " " if inside and self._starts_with_space and not self._adds_space_after(inside[0]) else ""

    @property
    def added_tokens(self) -> list[str]:
        """Those that a message may hold, oldest first."""
        tokenizer = self.format.formatter.tokenizer
        added, controls = tokenizer.get_added_vocab(), {*self.stop_texts, *tokenizer.special_tokens_map.values()}
        return sorted(added.keys() - controls, key=added.get)

    def fits_ollama(self, messages: list[Message]) -> bool:
        try:
            return self.layout.render(messages) == self.served_text(messages)
        except BadRowError:
            return True  # There is no prompt to differ from.

    def limits_explain(self, messages: list[Message]) -> bool:
        """Whether a limit that is named may be why Ollama's prompt for this chat differs."""
        if not self.fits_ollama(layout.probe(1)):
            return False  # No limit applies to one short message, so the layout itself is wrong.
        texts = [message["content"] for message in messages]
        is_hard = any(text != text.strip() or "think" in text for text in texts)
        is_hard = is_hard or not self.fits_ollama(HARD_CHATS[SHORTENS])
        has_system = messages[0]["role"] == "system"
        turns = len(texts) - has_system
        return is_hard or (turns > 1 and not self.fits_ollama(layout.probe(turns, has_system)))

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
