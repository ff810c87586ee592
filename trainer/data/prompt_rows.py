"""Read rows that are to be answered. None is dropped: each has its prompt, or the reason that it has none."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import xxhash

from trainer.data.dataset_record import PromptColumns
from trainer.data.formats import examples
from trainer.data.formats.cell_text import as_text
from trainer.data.formats.composing import Composer
from trainer.data.formats.detection import CHAT_EXTRAS, listing
from trainer.data.formats.examples import Example, PromptCompletion
from trainer.data.formats.messages import Chat
from trainer.data.formats.parser import ParsedRow
from trainer.data.formats.screening import PromptScreen
from trainer.data.images.locating import Locator
from trainer.data.readers import nested
from trainer.data.readers.rows import BadRowError, Cells, DroppedRowError, Passage, ReadOptions, Row, column_key
from trainer.data.readers.sources import Source
from trainer.data.tokenization.prompts import PromptParser
from trainer.errors import UsageError
from trainer.settings.groups.data import DataSettings

NO_PROMPT = "its prompt is empty"


class PromptRow(NamedTuple):
    cells: Cells
    place: str
    example: Chat | PromptCompletion | BadRowError


class _EveryRow(PromptScreen):
    """A row's split doesn't keep it from being answered."""

    def check_split(self, unused: Cells, source: str) -> None:
        pass


class _Parser(PromptParser):
    formats = (
        ("choice", ("question", "options"), (*CHAT_EXTRAS, "input")),
        *(entry for entry in PromptParser.formats if entry[0] in ("chat", "pair")),
        ("text", ("text",), ()),
    )

    def _make(self, dataset_format: str, parts: Cells) -> Example:
        if dataset_format == "text":
            return PromptCompletion(as_text(parts["text"], "text"), "", "")
        if dataset_format == "choice":
            return examples.make(dataset_format, parts | {"output": "0"}, "index", {})
        if dataset_format == "pair":
            parts = parts | {"output": ""}
        return super()._make(dataset_format, parts)

    def _account_for_unused(self, parsed: ParsedRow, example: Example, place: str) -> None:
        """Every column goes into the output."""


class PromptReader:
    def __init__(
        self, sources: list[Source], settings: DataSettings, trained_with: PromptColumns | None, takes_images: bool
    ) -> None:
        """Without `trained_with`, or in a source that has none of its columns, the settings and the names decide."""
        self.sources = sources
        self.settings = settings
        self.trained_with = trained_with
        self.takes_images = takes_images
        self.options = replace(ReadOptions.of(settings), is_verbatim=True, hidden_rows="read")
        required = [trained_with["meanings"].get(name) for name in trained_with["required"]] if trained_with else []
        self._needs_image = "image" in required

    def rows(self) -> Iterator[PromptRow]:
        for source in self.sources:
            yield from self._rows_of(source)

    def _rows_of(self, source: Source) -> Iterator[PromptRow]:
        settings = self.settings
        by_settings = self._parser(source, settings.columns, settings.prompt_columns, settings.image_columns)
        as_trained = by_settings
        spellings: dict[str, str] = {}  # Of the run's columns, by key.
        if self.trained_with:
            meanings = self.trained_with["meanings"]
            mappings = tuple(f"{meaning}={name}" for name, meaning in meanings.items() if meaning not in ("", "image"))
            composed = tuple(name for name, meaning in meanings.items() if not meaning)
            images = tuple(name for name, meaning in meanings.items() if meaning == "image")
            as_trained = self._parser(source, mappings, composed, images)
            spellings = {column_key(name): name for name in meanings}
        wanted = {*spellings, *map(nested.root_of, spellings.values())}

        def is_header(names: list[str]) -> bool:
            return not wanted.isdisjoint(map(column_key, names)) or by_settings.is_header(names)

        rows = source.rows(is_header, False, self.options)
        first = next(rows, None)
        if first is None:
            raise UsageError(f"{source.name} has no rows. Fill it, or leave it out.")
        if isinstance(first.value, Passage):
            raise UsageError(f"{source.name} is plain text. Save it as a table with a `prompt` column, a prompt a row.")
        for row in chain([first], rows):
            cells = row.value or {}
            if not isinstance(cells, dict):
                cells = {"messages": cells}
            known = {spellings.get(column_key(name), name): cell for name, cell in cells.items()}
            known = {name: cell for name, cell in known.items() if column_key(name) in wanted}
            if known and not row.problem:
                if self.takes_images:  # An image is never left out, whatever training had.
                    known |= {name: cells[name] for name in by_settings.images.columns(cells.keys() - known.keys())}
                example = self._lacking(known) or _example(as_trained, row._replace(value=known), source)
                if self._needs_image and not (isinstance(example, BadRowError) or example.images):
                    example = BadRowError("it has no image, and every row that the model was trained on had one")
            else:
                example = _example(by_settings, row, source, self._lacking({}) if self.trained_with else None)
            if source.images:
                path = Path(source.name, cells["image"]).absolute()
                cells = cells | {"image": path.relative_to(self._image_root).as_posix()}
            yield PromptRow(cells, row.place(source.name), example)

    @cached_property
    def _image_root(self) -> str:
        """Images are named from here, since `train` and `test` may each have one of the same name."""
        return os.path.commonpath([Path(source.name).absolute() for source in self.sources if source.images])

    def _parser(
        self, source: Source, columns: tuple[str, ...], prompt_columns: tuple[str, ...], image_columns: tuple[str, ...]
    ) -> _Parser:
        screen = _EveryRow((), self.settings.ignore_columns, first_reader=False)
        parser = _Parser(columns, None, None, screen, Composer(prompt_columns, ()), image_columns)
        locator = Locator(source.image_folders, self.settings.image_folder) if self.takes_images else None
        parser.begin_source(source.name, locator)
        return parser

    def images_checksum(self) -> str:
        digest = xxhash.xxh3_128()
        for row in self.rows() if self.takes_images else ():
            for image in getattr(row.example, "images", ()):
                digest.update(image.mark.encode())
        return digest.hexdigest()

    def _lacking(self, known: Cells) -> BadRowError | None:
        assert self.trained_with
        present = set(map(column_key, known))
        required = self.trained_with["required"]
        missing = [name for name in required if not {column_key(name), nested.root_of(name)} & present]
        if not missing:
            return None
        return BadRowError(
            f"it lacks `{missing[0]}`, and the model was trained with the columns {listing(required)}. "
            "Add it, or name others with --prompt_columns"
        )


def _example(
    parser: _Parser, row: Row, source: Source, if_unknown: BadRowError | None = None
) -> Chat | PromptCompletion | BadRowError:
    try:
        ((_, example),) = parser.examples([row], source.name)
    except UsageError as error:  # No format fits, which a later row may yet do.
        return if_unknown or BadRowError(str(error).removeprefix(f"{row.place(source.name)}: "))
    if isinstance(example, DroppedRowError):
        return BadRowError(NO_PROMPT if str(example) == "no_prompt" else "its logged request had failed")
    if isinstance(example, Chat) and all(message["role"] == "system" for message in example.messages[:-1]):
        return BadRowError(NO_PROMPT)
    assert isinstance(example, Chat | PromptCompletion | BadRowError)
    return example
