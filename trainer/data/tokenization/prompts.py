"""Tokenize prompts: alone, or in any supervised format, whose last completion becomes the reference."""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property

from trainer.data.formats import examples
from trainer.data.formats.asking import EMPTY_COMPLETION
from trainer.data.formats.cell_text import as_text_or_json
from trainer.data.formats.detection import CHAT_EXTRAS, DATASET_FORMATS
from trainer.data.formats.examples import PROMPT_MEANINGS, Example, PromptCompletion
from trainer.data.formats.messages import Chat
from trainer.data.formats.parser import RowParser
from trainer.data.formats.screening import PromptScreen
from trainer.data.readers.rows import BadRowError, Cells, DroppedRowError, Row
from trainer.data.store import originals
from trainer.data.templates.masks import Rendered
from trainer.data.tokenization import long_text
from trainer.data.tokenization.encoder import Encoded, Encoder
from trainer.data.tokenization.offsets import Encoding
from trainer.data.tokenization.supervised import Tokenization
from trainer.errors import UsageError


class PromptParser(RowParser):
    """Every example ends in one completion, which may be empty."""

    formats = (
        *DATASET_FORMATS[:-2],
        *(("pair", (asking,), (*CHAT_EXTRAS, "input", "history", "tools")) for asking in PROMPT_MEANINGS),
        ("pair", ("input",), (*CHAT_EXTRAS, "history", "tools")),
        *DATASET_FORMATS[-2:],
    )

    def examples(self, rows: Iterable[Row], source: str) -> Iterator[tuple[Row, Example | BadRowError]]:
        for row, example in super().examples(rows, source):
            if not isinstance(example, Chat | PromptCompletion | BadRowError):
                raise UsageError(
                    f"{source} has plain text or tokens, and this command needs prompts. Put them in a column named "
                    "`prompt` or `messages`, or name yours with --columns prompt=COLUMN."
                )
            if isinstance(example, Chat) and example.messages[-1]["role"] != "assistant":
                example = replace(example, messages=[*example.messages, EMPTY_COMPLETION])
            if _has_empty_prompt(example):
                example = DroppedRowError("no_prompt")
            yield row, example

    def _make(self, dataset_format: str, parts: Cells) -> Example:
        if dataset_format == "pair":
            reference = examples.decode_cell(parts.get("output"), "answer")
            if not examples.holds_messages(reference):
                parts = parts | {"output": as_text_or_json(reference, "answer")}
        return super()._make(dataset_format, parts)


class PromptTokenization(Tokenization):
    parser_class = PromptParser
    screen_class = PromptScreen
    keeps_chats = True


def _has_empty_prompt(example: Chat | PromptCompletion | BadRowError) -> bool:
    if isinstance(example, Chat):
        return not any(message["content"].strip() for message in example.messages[:-1])
    return isinstance(example, PromptCompletion) and not example.question.strip()


class PromptEncoder(Encoder):
    """A prompt is tokenized alone, as a server would, and is never cut. Its reference and a stop token follow."""

    def _apply_template(self, example: Chat | PromptCompletion) -> Rendered:
        if self.formatter.is_templated(example):
            prompt, _ = self.formatter.split_templated(example)
            return Rendered(prompt, [], ["templated"])
        return self.formatter.render_prompt(example)

    def _with_mask(
        self, example: Chat | PromptCompletion, rendered: Rendered, encoding: Encoding, is_last: bool = True
    ) -> Encoded | BadRowError:
        prompt = list(encoding.ids)
        if self.formatter.uses_prompt_template(example):
            prompt = self.formatter.with_bos(prompt)
        start = len(prompt)
        if start >= self.max_length:
            if not self.settings.max_length:
                return self._too_long_for_the_model()
            return Encoded(["long_prompt"], full_length=start + 1)
        reference = self._reference_ids(example)
        ids = [*prompt, *reference, self._stop_id][: self.max_length]
        trained = bytes(start) + b"\1" * (len(ids) - start)
        end = len(ids) if reference else start
        return Encoded(rendered.events, len(ids), array("i", ids), trained, (start, end))

    def _reference_ids(self, example: Chat | PromptCompletion) -> list[int]:
        text = originals.reference_of(example).encode(errors="replace").decode()
        if not text.strip():
            return []
        return list(long_text.encode(self._backend, text, self.max_length).ids)

    @cached_property
    def _stop_id(self) -> int:
        formatter = self.formatter
        if formatter.keeps_first_reader and formatter.template and not formatter.template.end_tokens:
            return formatter.tokenizer.eos_token_id or 0  # That release knew no stop token of such a template.
        return next(iter(formatter.stop_ids()), 0)
