"""Stream the rows of some sources through the encoder into a store, and account for each."""

from collections import deque
from collections.abc import Iterator
from contextlib import closing

from trainer.data import parallel
from trainer.data.counts import Counts
from trainer.data.encoder import Encoded, EncodedPassage, Encoder, Outcome, typed_text
from trainer.data.rows import BadRowError, Passage
from trainer.data.shapes import Example, Shaper
from trainer.data.sources import Source
from trainer.data.store import StoreWriter
from trainer.errors import UsageError

BATCH_CHARACTERS = 1 << 17
ROW_OVERHEAD = 256  # Characters that a template adds, roughly.


class Intake:
    def __init__(self, encoder: Encoder, writer: StoreWriter) -> None:
        self.encoder, self.settings, self.writer = encoder, encoder.settings, writer
        self.shaper = Shaper(self.settings.columns, self.settings.dataset_type)
        self.counts = Counts()
        self.length_that_would_do: int | None = None
        self._places: deque[str] = deque()  # Of the rows that are read and not yet stored.
        self._document: list[int] = []

    def take(self, sources: list[Source]) -> None:
        with closing(parallel.in_order(self.encoder.encode, self._batches(sources))) as results:
            for outcomes in results:
                for outcome in outcomes:
                    self._store(outcome, self._places.popleft())

    def _examples(self, source: Source) -> Iterator[Example | BadRowError]:
        rows = source.rows(self.shaper.is_header, as_text=self.settings.dataset_type == "text")
        read_before = self.counts.totals["read"]
        for row, example in self.shaper.examples(rows, source.name):
            self._places.append(f"{source.name}, {row.unit} {row.number}")
            self.counts.totals["read"] += not isinstance(example, Passage) or example.is_last
            yield example
        if self.counts.totals["read"] == read_before:
            raise UsageError(f"{source.name} has no rows. Fill it, or leave it out.")

    def _batches(self, sources: list[Source]) -> Iterator[list[Example | BadRowError]]:
        batch: list[Example | BadRowError] = []
        characters = 0
        try:
            for example in (example for source in sources for example in self._examples(source)):
                batch.append(example)
                characters += ROW_OVERHEAD + (0 if isinstance(example, BadRowError) else len(typed_text(example)))
                if characters >= BATCH_CHARACTERS:
                    yield batch
                    batch, characters = [], 0
        except UsageError:
            yield batch  # A fault in one of these rows comes first in the file.
            raise
        yield batch

    def _store(self, outcome: Outcome, place: str) -> None:
        if isinstance(outcome, BadRowError):
            if not self.settings.skip_bad_rows:
                raise UsageError(f"{place}: {outcome}. (--skip_bad_rows counts such rows and goes on.)")
            return self.counts.add("bad", f"{place}: {str(outcome).split('. ')[0]}")
        for event in outcome.events:
            self.counts.add(event, place)
        return self._store_example(outcome) if isinstance(outcome, Encoded) else self._store_passage(outcome, place)

    def _store_example(self, example: Encoded) -> None:
        if example.ids:
            self.writer.add(example.ids, example.trained, example.answer, example.options)
        elif length := example.whole_length:
            self.length_that_would_do = min(self.length_that_would_do or length, length)

    def _store_passage(self, passage: EncodedPassage, place: str) -> None:
        """Cut a document into blocks, each with the tokenizer's BOS; the last one ends in EOS."""
        leading, eos, document = self.encoder.formatter.leading_ids, self.encoder.eos, self._document
        if not document and passage.is_blank:
            return self.counts.add("no_answer", place)
        ids = list(passage.ids)
        document += ids[len(leading) :] if not document and ids[:1] == leading else ids
        if passage.is_last and document[-1:] != eos:
            document += eos
        room, at = self.encoder.max_length - len(leading), 0
        while len(document) - at > (0 if passage.is_last else room + 1):
            # A block of one token has nothing to predict, so the block before it hands one over.
            size = room - 1 if len(document) - at == room + 1 and not leading and room > 2 else room
            block = leading + document[at : at + size]
            if len(block) > 1:
                self.writer.add(block, b"\0" + b"\1" * (len(block) - 1))
            elif not at:
                self.counts.add("no_answer", place)
            at += size
        del document[:at]
        return None
