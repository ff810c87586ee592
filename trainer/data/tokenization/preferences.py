"""Tokenize preference data. A pair is stored whole, as two examples, or not at all."""

import itertools
from collections.abc import Iterator
from typing import BinaryIO

from trainer.data.dataset_record import SourceCounts
from trainer.data.formats.examples import Example
from trainer.data.formats.preferences import PreferenceParser
from trainer.data.formats.screening import Screen
from trainer.data.readers.rows import BadRowError
from trainer.data.readers.sources import Source
from trainer.data.store.examples import StoreWriter
from trainer.data.store.kinds import DataKind
from trainer.data.tokenization.encoder import Encoded, Encoder, Outcome
from trainer.data.tokenization.supervised import PendingRow, Tokenization


class PreferenceTokenization(Tokenization):
    parser: PreferenceParser

    def __init__(
        self,
        encoder: Encoder,
        writer: StoreWriter,
        originals_file: BinaryIO | None,
        kind: DataKind,
        labels_file: BinaryIO,
    ) -> None:
        """`labels_file` gets a byte for each stored example: whether its completion is the good one."""
        self._kind = kind
        self._labels_file = labels_file
        super().__init__(encoder, writer, originals_file)

    def _new_parser(self) -> PreferenceParser:
        settings = self.settings
        screen = Screen.of(settings)
        return PreferenceParser(
            self._kind, settings.columns, settings.dataset_type, screen, self._composer(), settings.image_columns
        )

    def _parse(self, source: Source, source_counts: SourceCounts) -> Iterator[Example | BadRowError]:
        for row, parsed, is_good in self.parser.preferences(self._rows(source), source.name):
            examples = [parsed] if isinstance(parsed, BadRowError) else parsed
            labels = (True, False) if len(examples) == 2 else (is_good,)
            self._add_pending(row, examples[0], source, source_counts, labels)
            yield from examples

    def _store_all(self, outcomes: Iterator[Outcome]) -> None:
        for first in outcomes:
            row = self._pending.popleft()
            others = itertools.islice(outcomes, len(row.labels) - 1)
            if self._store_together([first, *others], row):
                row.source_counts["examples"] += 1
            else:
                row.source_counts["dropped"] += row.size

    def _store_together(self, outcomes: list[Outcome], row: PendingRow) -> bool:
        """Store all of a row's completions and return True, or count the row as dropped."""
        sequences = []
        for outcome in outcomes:
            if not (isinstance(outcome, Encoded) and outcome.ids):
                self._store(outcome, row)  # This only counts why.
                return False
            sequences.append(outcome)
        events = dict.fromkeys(event for sequence in sequences for event in sequence.events)
        if len(sequences) == 2 and sequences[0].ids == sequences[1].ids:
            self.counter.add("same_when_cut" if "cut" in events else "same_answers", row.place)
            return False
        for event in events:
            self.counter.add(event, row.place)
        self.writer.images.add(row.images)
        for sequence in sequences:
            self.writer.add(sequence.ids, sequence.trained, sequence.completion, prompt_hash=row.prompt_hash)
        self._labels_file.write(bytes(row.labels))
        if self._originals_file:
            self._originals_file.write(row.original * len(sequences))
        self.counter.totals["used"] += row.size
        return True
