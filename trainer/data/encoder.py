"""Tokenize examples in batches, turn character spans into loss masks, and apply the length limits."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from trainer.data.counts import Counts
from trainer.data.formatter import Formatter
from trainer.data.masks import Rendered
from trainer.data.messages import Chat
from trainer.data.rows import LARGEST_ROW, TOO_LARGE, BadRowError, Passage
from trainer.data.shapes import Example, Pair, Shaper
from trainer.data.sources import Source
from trainer.data.store import StoreWriter
from trainer.errors import UsageError
from trainer.settings.groups import DataSettings

BATCH_CHARACTERS = 1 << 18
SURROGATE = re.compile("[\ud800-\udfff]")


class Pending(NamedTuple):
    example: Example
    rendered: Rendered
    place: str


class Encoder:
    def __init__(self, formatter: Formatter, settings: DataSettings, writer: StoreWriter) -> None:
        assert settings.max_length
        self.formatter, self.settings, self.writer = formatter, settings, writer
        self.max_length = settings.max_length
        self.shaper = Shaper(settings.columns, settings.dataset_type)
        self.counts = Counts()
        self.length_that_would_do: int | None = None
        tokenizer = formatter.tokenizer
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._eos = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        controls = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._control = re.compile("|".join(map(re.escape, controls)) or "(?!)")
        self._document: list[int] = []

    def encode(self, sources: list[Source]) -> None:
        # The tokenizer releases the GIL, so it works on one batch while the next is rendered.
        with ThreadPoolExecutor(1) as pool:
            ahead: tuple[list[Pending], Future[list[Any]]] | None = None
            for batch in self._batches(sources):
                texts = [item.rendered.text for item in batch]
                submitted = batch, pool.submit(self._backend.encode_batch, texts, add_special_tokens=False)
                if ahead:
                    self._store(ahead[0], ahead[1].result())
                ahead = submitted
            if ahead:
                self._store(ahead[0], ahead[1].result())

    def _batches(self, sources: list[Source]) -> Iterator[list[Pending]]:
        batch: list[Pending] = []
        characters = 0
        for source in sources:
            rows = source.rows(self.shaper.is_header, as_text=self.settings.dataset_type == "text")
            read_before = self.counts.totals["read"]
            for row, example in self.shaper.examples(rows, source.name):
                place = f"{source.name}, {row.unit} {row.number}"
                self.counts.totals["read"] += not isinstance(example, Passage) or example.is_last
                try:
                    batch.append(Pending(example, self._render(example, place), place))  # type: ignore[arg-type]
                except BadRowError as error:
                    if not self.settings.skip_bad_rows:
                        raise UsageError(f"{place}: {error}. (--skip_bad_rows counts such rows and goes on.)") from None
                    self.counts.add("bad", f"{place}: {str(error).split('. ')[0]}")
                    continue
                characters += len(batch[-1].rendered.text) + 64
                if characters >= BATCH_CHARACTERS:
                    yield batch
                    batch, characters = [], 0
            if self.counts.totals["read"] == read_before:
                raise UsageError(f"{source.name} has no rows. Fill it, or leave it out.")
        yield batch

    def _render(self, example: Example | BadRowError, place: str) -> Rendered:
        if isinstance(example, BadRowError):
            raise example
        typed = _typed_text(example)
        if len(typed) > LARGEST_ROW:
            raise BadRowError(TOO_LARGE)
        rendered = Rendered(typed, [], []) if isinstance(example, Passage) else self.formatter.render(example)
        if not rendered.text.isascii() and SURROGATE.search(rendered.text):
            raise BadRowError(
                "it holds half of a \\u surrogate pair, as when an emoji is cut in two. Remove that escape"
            )
        if isinstance(example, Pair) and not example.question.strip():
            rendered.events.append("empty_prompt")
        if self._control.search(typed):
            self.counts.add("control_tokens", place)
        return rendered

    def _store(self, batch: list[Pending], encodings: list[Any]) -> None:
        for item, encoding in zip(batch, encodings, strict=True):
            if isinstance(item.example, Passage):
                self._store_passage(item.example, encoding.ids, item.place)
            else:
                self._store_example(item, encoding)

    def _store_example(self, item: Pending, encoding: Any) -> None:
        ids, answers = encoding.ids, [_token_span(encoding, *span) for span in item.rendered.answers]
        if not answers:
            return self.counts.add("no_answer", item.place)
        assert not isinstance(item.example, Passage)
        if self.formatter.is_plain(item.example):
            leading = self.formatter.leading_ids if ids[:1] != self.formatter.leading_ids else []
            ids = leading + ids + (self._eos if ids[-1:] != self._eos else [])
            answers = [(len(leading) + answers[0][0], len(ids))]
        trained = bytearray(b"\1" * len(ids) if self.settings.train_on_inputs else len(ids))
        for start, end in answers:
            trained[start:end] = b"\1" * (end - start)
        trained[0] = 0  # Nothing comes before it to predict it from.
        whole = len(ids)
        ids, trained, (start, end) = self._limit_sides(ids, trained, answers[-1])
        answer_is_whole = end <= min(len(ids), self.max_length)
        if 1 not in trained[: self.max_length]:
            self.length_that_would_do = min(self.length_that_would_do or whole, whole)
            return self.counts.add("too_long" if 1 in trained else "no_answer", item.place)
        if whole > min(len(ids), self.max_length):
            self.counts.add("cut", item.place)
        for event in dict.fromkeys(item.rendered.events):
            self.counts.add(event, item.place)
        options = item.example.options if isinstance(item.example, Pair) else 0
        answer = (start, end) if answer_is_whole else (0, 0)
        return self.writer.add(ids[: self.max_length], trained[: self.max_length], answer, options)

    def _limit_sides(
        self, ids: list[int], trained: bytearray, answer: tuple[int, int]
    ) -> tuple[list[int], bytearray, tuple[int, int]]:
        source, target = self.settings.source_max_len, self.settings.target_max_len
        start, end = answer
        if target and end - start > target:
            ids, trained = ids[: start + target], trained[: start + target]
        if source and start > source:
            return ids[:source] + ids[start:], trained[:source] + trained[start:], (source, end - start + source)
        return ids, trained, answer

    def _store_passage(self, passage: Passage, ids: list[int], place: str) -> None:
        """Cut a document into blocks, each with the tokenizer's BOS; the last one ends in EOS."""
        leading, document = self.formatter.leading_ids, self._document
        if not document and not passage.text.strip():
            return self.counts.add("no_answer", place)
        document += ids[len(leading) :] if not document and ids[:1] == leading else ids
        if passage.is_last and document[-1:] != self._eos:
            document += self._eos
        room, at = self.max_length - len(leading), 0
        while len(document) - at > (0 if passage.is_last else room + 1):
            # A block of one token has nothing to predict, so the block before it hands one over.
            size = room - 1 if len(document) - at == room + 1 and not leading and room > 2 else room
            block = leading + document[at : at + size]
            if len(block) > 1:
                self.writer.add(block, bytearray(b"\0" + b"\1" * (len(block) - 1)))
            elif not at:
                self.counts.add("no_answer", place)
            at += size
        del document[:at]
        return None


def _typed_text(example: Example) -> str:
    if isinstance(example, Chat):
        return "\n".join(message["content"] + message.get("reasoning", "") for message in example.messages)
    if isinstance(example, Pair):
        return "\n".join((example.system, example.instruction, example.input, example.output))
    return example.text


def _token_span(encoding: Any, start: int, end: int) -> tuple[int, int]:
    """The tokens that overlap a span of characters."""
    tokens, span_of = range(len(encoding)), encoding.token_to_chars
    first = bisect_right(tokens, start, key=lambda token: span_of(token)[1])
    return first, bisect_left(tokens, end, first, key=lambda token: span_of(token)[0])
