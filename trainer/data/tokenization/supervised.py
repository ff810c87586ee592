"""Stream the rows of some sources through the encoder into a store, and account for every row."""

import itertools
from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import BinaryIO, NamedTuple

from trainer.data import answer_format, held_out
from trainer.data.answer_format import AnswerSurvey, Classes
from trainer.data.dataset_record import SourceCounts
from trainer.data.formats.composing import Composer
from trainer.data.formats.examples import Example, Pretokenized, PromptCompletion
from trainer.data.formats.messages import Chat
from trainer.data.formats.parser import RowParser
from trainer.data.formats.screening import Screen
from trainer.data.images.image import Image
from trainer.data.images.locating import Locator
from trainer.data.readers.rows import BadRowError, DroppedRowError, ExcludedRowError, Passage, ReadOptions, Row
from trainer.data.readers.sources import Source
from trainer.data.store import originals
from trainer.data.store.examples import StoreWriter
from trainer.data.tokenization import parallel
from trainer.data.tokenization.counts import DROPS, RowCounter
from trainer.data.tokenization.encoder import Encoded, EncodedPassage, Encoder, Outcome, row_text
from trainer.errors import UsageError

BATCH_CHARACTERS = 1 << 17
ROW_OVERHEAD = 256  # Characters that a template adds, roughly.
IMAGE_CHARACTERS = 1 << 14  # What an image counts as, so that a batch holds only a few.


class PendingRow(NamedTuple):
    """What this process keeps of a row while a worker encodes it."""

    place: str
    size: int  # In rows of the file. A conversation with a message per row has several.
    source_counts: SourceCounts
    original: bytes
    prompt_hash: int | None
    images: Sequence[Image]
    labels: tuple[bool, ...] = ()  # In preference data: whether each of its completions is the good one.


class Tokenization:
    """Tokenizes the sources of one split. Subclasses do so for preference data and for prompts."""

    parser_class = RowParser
    screen_class = Screen
    keeps_chats = False  # In the originals, so that another model can be asked.

    def __init__(self, encoder: Encoder, writer: StoreWriter, originals_file: BinaryIO | None) -> None:
        """`originals_file` gets a line for each stored example."""
        self.encoder = encoder
        self.settings = encoder.settings
        self.writer = writer
        self.parser = self._new_parser()
        self.read_options = ReadOptions.of(self.settings)
        self.counter = RowCounter()
        self.source_counts: list[SourceCounts] = []
        self.min_length_needed: int | None = None  # The shortest of the rows that `max_length` drops.
        self.survey = AnswerSurvey()
        self.merged_classes: Classes = {}  # Labels that differ from these only in case or spacing become these.
        self._originals_file = originals_file
        self._pending: deque[PendingRow] = deque()
        self._document = array("i")  # Tokens of plain text that are not yet in a block.

    def add_sources(self, sources: list[Source]) -> None:
        with closing(parallel.in_order(self.encoder.encode, self._batches(sources))) as batches:
            self._store_all(itertools.chain.from_iterable(batches))

    # Reading

    def _new_parser(self) -> RowParser:
        settings = self.settings
        return self.parser_class(
            settings.columns,
            settings.dataset_type,
            settings.answer_format,
            self.screen_class.of(settings),
            self._composer(),
            settings.image_columns,
        )

    def _composer(self) -> Composer:
        return Composer(self.settings.prompt_columns, self.settings.completion_columns)

    def _batches(self, sources: list[Source]) -> Iterator[list[Example | BadRowError]]:
        batch: list[Example | BadRowError] = []
        characters = 0
        try:
            for example in self._examples(sources):
                batch.append(example)
                characters += ROW_OVERHEAD + _length(example)
                if characters >= BATCH_CHARACTERS:
                    yield batch
                    batch = []
                    characters = 0
        except UsageError:
            yield batch  # Encode the earlier rows first, so that errors are reported in file order.
            raise
        yield batch

    def _examples(self, sources: list[Source]) -> Iterator[Example | BadRowError]:
        for source in sources:
            read_before = self.counter.totals["read"]
            source_counts = SourceCounts(read=0, dropped=0, examples=0)
            self.source_counts.append(source_counts)
            self.parser.begin_source(source.name, self._locator(source))
            yield from self._parse(source, source_counts)
            source_counts["read"] = self.counter.totals["read"] - read_before
            if not source_counts["read"]:
                raise UsageError(f"{source.name} has no rows. Fill it, or leave it out.")

    def _locator(self, source: Source) -> Locator | None:
        if not self.encoder.formatter.images:
            return None
        return Locator(source.image_folders, self.settings.image_folder, self.writer.images.watch)

    def _parse(self, source: Source, source_counts: SourceCounts) -> Iterator[Example | BadRowError]:
        for row, example in self.parser.examples(self._rows(source), source.name):
            if self.merged_classes and isinstance(example, Chat | PromptCompletion):
                example = answer_format.respelled(example, self.merged_classes)
            if not isinstance(example, BadRowError):
                self.survey.add(example, source.name, row.place(source.name))
            self._add_pending(row, example, source, source_counts)
            yield example

    def _rows(self, source: Source) -> Iterator[Row]:
        for row in source.rows(self.parser.is_header, self.settings.dataset_type == "text", self.read_options):
            if not isinstance(row.value, Passage) or row.value.is_last:  # A text file is one row.
                self.counter.totals["read"] += 1
            yield row

    def _add_pending(
        self,
        row: Row,
        example: Example | BadRowError,
        source: Source,
        source_counts: SourceCounts,
        labels: tuple[bool, ...] = (),
    ) -> None:
        place = f"{source.name}, {row.unit} {row.number}"
        original = originals.line_for(row.value, example, place, self.keeps_chats) if self._originals_file else b""
        prompt_hash = held_out.prompt_hash(example)
        images = example.images if isinstance(example, Chat | PromptCompletion) else ()
        self._pending.append(PendingRow(place, row.size, source_counts, original, prompt_hash, images, labels))

    # Storing

    def _store_all(self, outcomes: Iterator[Outcome]) -> None:
        totals = self.counter.totals
        for outcome in outcomes:
            row = self._pending.popleft()
            dropped_before = totals["dropped"]
            count_before = self.writer.count
            self._store(outcome, row)
            stored = self.writer.count - count_before
            row.source_counts["dropped"] += totals["dropped"] - dropped_before
            row.source_counts["examples"] += stored
            if self._originals_file:
                self._originals_file.write(row.original * stored)

    def _store(self, outcome: Outcome, row: PendingRow) -> None:
        if isinstance(outcome, BadRowError):
            self._drop(outcome, row)
            return
        for event in outcome.events:
            self.counter.add(event, row.place, row.size if event in DROPS else 1)
        if isinstance(outcome, Encoded):
            self._store_example(outcome, row)
        else:
            self._store_passage(outcome, row.place)

    def _drop(self, error: BadRowError, row: PendingRow) -> None:
        if isinstance(error, ExcludedRowError):
            self.counter.add("excluded", row.place, row.size)
        elif isinstance(error, DroppedRowError):
            self.counter.add(str(error), row.place, row.size)
        elif self.settings.skip_bad_rows:
            cause = str(error).split(". ")[0]
            self.counter.add("bad", f"{row.place}: {cause}", row.size)
        else:
            raise UsageError(f"{row.place}: {error}\n(--skip_bad_rows counts such rows and goes on.)")

    def _store_example(self, example: Encoded, row: PendingRow) -> None:
        if example.ids:
            self.writer.images.add(row.images)
            for number, sequence in enumerate((*example.earlier, example)):
                follows = number > 0
                self.writer.add(
                    sequence.ids, sequence.trained, sequence.completion, sequence.options, row.prompt_hash, follows
                )
            self.counter.totals["used"] += row.size
        elif length := example.full_length:
            self.min_length_needed = min(self.min_length_needed or length, length)

    def _store_passage(self, passage: EncodedPassage, place: str) -> None:
        """Add a stretch of a document, and store the blocks that are complete."""
        count_before = self.writer.count
        if self._document or not passage.is_blank:
            self._extend_document(passage)
            self._store_blocks(passage.is_last)
        if not passage.is_last:
            return
        if self.writer.count == count_before:
            self.counter.add("no_answer", place)
        else:
            self.counter.totals["used"] += 1

    def _extend_document(self, passage: EncodedPassage) -> None:
        bos = array("i", self.encoder.formatter.leading_ids)
        eos = array("i", self.encoder.eos_ids)
        ids = array("i", passage.ids)
        if not self._document and ids[:1] == bos:  # Each block gets its own.
            ids = ids[len(bos) :]
        self._document += ids
        if passage.is_last and self._document[-1:] != eos:
            self._document += eos

    def _store_blocks(self, is_complete: bool) -> None:
        """Cut the document into blocks that start with BOS. Until it is complete, its end waits for more text."""
        document = self._document
        bos = array("i", self.encoder.formatter.leading_ids)
        room = self.encoder.block_length - len(bos)
        held_back = 0 if is_complete else room + 1
        start = 0
        while len(document) - start > held_back:
            size = room
            if len(document) - start == room + 1 and not bos and room > 2:
                size -= 1  # A last block of one token would have nothing to predict, so it gets two.
            block = bos + document[start : start + size]
            if len(block) > 1:
                self.writer.add(block, b"\0" + b"\1" * (len(block) - 1))
            start += size
        del document[:start]


def _length(example: Example | BadRowError) -> int:
    if isinstance(example, BadRowError):
        return 0
    if isinstance(example, Chat | PromptCompletion):
        return len(row_text(example)) + IMAGE_CHARACTERS * len(example.images)
    return len(example.ids if isinstance(example, Pretokenized) else example.text)
