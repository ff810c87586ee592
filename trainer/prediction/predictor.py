"""Answer a file chunk by chunk, and then write its rows with their answers.

A chunk's answers depend on that chunk alone. So neither a stop nor the number of workers changes the file.
"""

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from trainer.data import answer_format
from trainer.data.answer_format import WHOLE, AnswerFormat
from trainer.data.formats.examples import PromptCompletion
from trainer.data.formats.messages import Chat
from trainer.data.prompt_rows import PromptReader, PromptRow
from trainer.data.readers.rows import BadRowError, Cells
from trainer.data.table_writer import Table
from trainer.errors import CommandError, UsageError
from trainer.inference import answering
from trainer.prediction.journal import Entry, Journal
from trainer.prediction.output_file import OutputFile
from trainer.runtime import console

SECONDS_BETWEEN_REPORTS = 5
Examples = dict[int, Chat | PromptCompletion]  # By the row's number in its chunk.


class Responder(Protocol):
    def respond(self, first_row: int, examples: Examples) -> dict[int, Entry]:
        """An entry has `text` and `problem`. It may have `confidences`, or `retry` if the server failed."""


@dataclass(frozen=True)
class PredictSpec:
    reader: PromptReader
    output: OutputFile
    journal: Journal
    answers: AnswerFormat | None
    inputs: dict[str, str]  # Fingerprints, by the names that a refusal uses.
    chunk_rows: int
    responder: Callable[[], AbstractContextManager[Responder]]  # It loads the model.
    require_unchanged: Callable[[], None]

    def chunks(self) -> Iterator[list[PromptRow]]:
        rows = self.reader.rows()
        while chunk := list(itertools.islice(rows, self.chunk_rows)):
            yield chunk

    @property
    def added_columns(self) -> dict[str, type]:
        answers = self.answers or AnswerFormat(classes={}, fields={})
        classes = answers["classes"]
        columns: dict[str, type] = {"prediction": str}
        if classes:
            columns["confidence"] = float
        for name in answers["fields"]:
            columns[f"prediction/{name}"] = str
            if name in classes:
                columns[f"confidence/{name}"] = float
        return columns | {"error": str}


def survey(spec: PredictSpec) -> Table:
    """Read all rows once, so that what is wrong with the file shows before any work."""
    table = spec.output.table(spec.reader.sources, spec.added_columns)
    first_problem = None
    is_answerable = False
    for row in spec.reader.rows():
        table.see(row.cells, row.place)
        if isinstance(row.example, BadRowError):
            first_problem = first_problem or f"{row.place}: {row.example}"
        else:
            is_answerable = True
    if not is_answerable:
        raise UsageError(f"No row can be answered. {first_problem}")
    for note in dict.fromkeys(spec.reader.options.notes):
        console.notice(note)
    return table


def _examples(chunk: list[PromptRow]) -> Examples:
    return {number: row.example for number, row in enumerate(chunk) if not isinstance(row.example, BadRowError)}


def answer_rows(spec: PredictSpec, rows: int | None, worker: int = 0, workers: int = 1) -> None:
    """Answer this worker's chunks, as far as the journal lacks them."""
    progress = _Progress(rows, workers)

    def unfinished() -> Iterator[tuple[int, Examples]]:
        for index, chunk in itertools.islice(enumerate(spec.chunks()), worker, None, workers):
            examples = _examples(chunk)
            settled = {number for number, entry in spec.journal.read(index).items() if not entry.get("retry")}
            if examples.keys() <= settled:
                progress.skip(len(chunk))
            else:
                yield index, examples

    chunks = unfinished()
    first = next(chunks, None)
    if first is None:
        return
    with spec.responder() as responder:
        progress.begin()
        for index, examples in itertools.chain([first], chunks):
            entries = responder.respond(index * spec.chunk_rows, examples)
            spec.require_unchanged()
            spec.journal.append(index, entries)
            progress.add(len(entries))


class _Progress:
    """With several workers, the first speaks for all."""

    def __init__(self, rows: int | None, workers: int) -> None:
        self._rows = rows
        self._workers = workers
        self._earlier = 0
        self._answered = 0
        self._started = self._reported = time.monotonic()

    def skip(self, rows: int) -> None:
        self._earlier += rows * self._workers

    def begin(self) -> None:
        if self._earlier:
            console.say(f"Resuming after {self._earlier:,} rows.")
        self._started = time.monotonic()

    def add(self, rows: int) -> None:
        self._answered += rows * self._workers
        now = time.monotonic()
        if now - self._reported < SECONDS_BETWEEN_REPORTS or not self._rows:
            return
        self._reported = now
        done = min(self._rows, self._earlier + self._answered)
        speed = self._answered / (now - self._started)
        left = console.duration((self._rows - done) / speed)
        console.say(f"{done:,} of {self._rows:,} rows  {speed:,.1f} rows/s  {left} left")


def write(spec: PredictSpec, table: Table) -> dict[str, Any]:
    """Return the counts."""
    counts: dict[str, Any] = {"rows": table.rows, "errors": 0, "first_error": None, "failed_requests": 0}
    if usage := spec.journal.usage():
        counts["usage"] = usage

    def rows() -> Iterator[tuple[Cells, Cells]]:
        for index, chunk in enumerate(spec.chunks()):
            entries = spec.journal.read(index)
            if not _examples(chunk).keys() <= entries.keys():
                raise CommandError(f"Answers are missing from {spec.journal.folder}. Run the same command again.")
            for number, row in enumerate(chunk):
                entry = entries.get(number) or {"text": "", "problem": str(row.example)}
                if spec.answers and (cut := answering.full_fields(entry["text"], spec.answers)):
                    entry["problem"] = f"`{cut[0]}` ran far past its length in training, and was cut"
                if entry["problem"]:
                    counts["errors"] += 1
                    counts["failed_requests"] += entry.get("retry", False)
                    counts["first_error"] = counts["first_error"] or f"{row.place}: {entry['problem']}"
                yield row.cells, _added_cells(entry, spec.added_columns)
        spec.require_unchanged()
        for source in spec.reader.sources:
            source.require_unchanged()

    with spec.output.writing({"inputs": spec.inputs, "counts": counts}) as target:
        table.write(target, rows())
    return counts


def _added_cells(entry: Entry, columns: dict[str, type]) -> Cells:
    cells: Cells = {name: "" if kind is str else None for name, kind in columns.items()}
    cells |= {"prediction": entry["text"], "error": entry["problem"]}
    for name, value in (answer_format.as_object(entry["text"]) or {}).items():
        if f"prediction/{name}" in cells:
            cells[f"prediction/{name}"] = "" if value is None else answer_format.label_of(value)
    for name, confidence in entry.get("confidences", {}).items():
        cells["confidence" if name == WHOLE else f"confidence/{name}"] = round(confidence, 6)
    return cells
