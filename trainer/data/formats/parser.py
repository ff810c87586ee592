"""Turn rows into examples, and account for every column.

For each row: undo another service's layout, detect the dataset format, screen the unused columns for reasons not to
train on the row, make the example, and refuse it if an unused column may be part of the task.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from trainer.data.formats import examples, row_images, service_exports
from trainer.data.formats.column_names import ColumnKind
from trainer.data.formats.composing import Composer
from trainer.data.formats.detection import (
    DATASET_FORMATS,
    MAX_REMEMBERED,
    MEANINGS,
    Columns,
    FormatDetector,
)
from trainer.data.formats.examples import PROMPT_MEANINGS, Example
from trainer.data.formats.messages import IN_A_MESSAGE, Chat, ends_in_completion, read_messages
from trainer.data.formats.row_images import RowImages
from trainer.data.formats.screening import PromptScreen, Screen, chosen_beside, is_bookkeeping
from trainer.data.formats.turns import NO_IMAGES, TurnCollector
from trainer.data.formats.unused_columns import COMPLETION_KINDS, PROMPT_KINDS, UnusedColumnCheck
from trainer.data.images.image import TEXT_ONLY
from trainer.data.images.locating import Locator
from trainer.data.readers import nested
from trainer.data.readers.rows import (
    BadRowError,
    Cell,
    Cells,
    DroppedRowError,
    ExcludedRowError,
    Passage,
    Row,
    UnreadableCell,
    column_key,
)
from trainer.errors import UsageError


@dataclass(slots=True)
class ParsedRow:
    """A row's dataset format and parts, as far as they are known, and any reason to leave it out."""

    format: str = ""
    parts: Cells = field(default_factory=dict)  # By meaning.
    columns: Columns = field(default_factory=dict)
    unused: Cells = field(default_factory=dict)  # By name or dotted path.
    problem: BadRowError | None = None
    images: list[Cell] | None = None  # The sources in its image columns, if it has such columns.


class RowParser:
    """Parses the sources of one split. `format_is_known` below means that an earlier row of the source had one."""

    formats = DATASET_FORMATS

    def __init__(
        self,
        columns: tuple[str, ...],
        dataset_type: str | None,
        answer_format: str | None,
        screen: Screen,
        composer: Composer,
        image_columns: tuple[str, ...] = (),
    ) -> None:
        self.dataset_type = dataset_type
        self.answer_format = answer_format
        self.screen = screen
        self.composer = composer
        self.detector = FormatDetector(self.formats, columns, dataset_type, screen)

        # For the record and the notes to the user
        self.formats_found: set[str] = set()  # Dataset formats.
        self.seen_columns: dict[str, None] = {}  # Column names, in order.
        self.unused_columns: set[str] = set()  # Column names.
        self.partly_blank = 0  # Completions with a blank cell among their completion_columns.
        self.prompt_columns: dict[str, str] = {}  # Their meanings, by name. Those in prompt_columns have none.
        self.required_columns: set[str] | None = None  # Those of them that every row has.

        self._reads_references = isinstance(screen, PromptScreen)
        self._named = self._named_columns()
        self.images = RowImages(image_columns, {*map(column_key, (*self._named, *screen.ignore_columns))})
        self._paths = [
            name for name in (*self._named, *image_columns, *screen.named_columns) if "." in name or "[" in name
        ]
        completion_columns = (self.detector.mapped.get("output", ""), *composer.columns.get("completion", ()))
        self._completion_paths = [name for name in completion_columns if name in self._paths]
        self._unused_check = UnusedColumnCheck(
            self._settled_kinds(), self.detector.mapped, screen.ignore_columns, self.detector.wants_prose
        )
        self._left_out: Cells = {}  # What the example being made leaves out of its parts.
        self._bare_chat_sources: set[str] = set()

    def _named_columns(self) -> list[str]:
        """The columns that the user has given a meaning."""
        composed = (name for names in self.composer.columns.values() for name in names)
        return [*self.detector.mapped.values(), *composed]

    def _settled_kinds(self) -> frozenset[ColumnKind]:
        """The kinds of unused column that need no question, because the user has said what that side is made of."""
        mapped = self.detector.mapped.keys()
        settled: set[ColumnKind] = set()
        if "prompt" in self.composer.columns:
            settled |= PROMPT_KINDS
        if "completion" in self.composer.columns or self._reads_references:
            settled |= COMPLETION_KINDS
        if "output" in mapped:
            settled.add(ColumnKind.COMPLETION)
        if ColumnKind.COMPLETION in settled and not mapped.isdisjoint((*PROMPT_MEANINGS, "input")):
            settled |= {ColumnKind.METADATA, ColumnKind.CLASS}
        if self._reads_references:
            settled.add(ColumnKind.UNKNOWN)
        return frozenset(settled)

    def begin_source(self, name: str, locator: Locator | None) -> None:
        """`locator` is None if the model takes no images."""
        self.images.source_name = name
        self.images.locator = None if self.screen.first_reader or self.detector.wants_prose else locator

    def is_header(self, names: list[str]) -> bool:
        paths = (path for path in self._paths if nested.root_of(path) in map(column_key, names))
        header = (*names, *paths)
        if self.detector.match(header, header) or (self.images.locator and self.images.columns(header)):
            return True
        _, composed = self.composer.compose(dict.fromkeys(header))
        return bool(composed)

    def examples(self, rows: Iterable[Row], source: str) -> Iterator[tuple[Row, Example | BadRowError]]:
        """Rows of one message each gather into conversations; any other row is one example."""
        turns = TurnCollector()
        format_is_known = False
        formats_of_text: set[str] = set()
        for row in rows:
            parsed = self._parse(row, source, format_is_known)
            format_is_known = format_is_known or bool(parsed.format)
            if parsed.format == "turn":
                self._check_turn(parsed, row, source)
                yield from turns.add(row, parsed.parts, parsed.problem)
                continue
            if parsed.format:
                yield from turns.interrupt()
            elif not isinstance(parsed.problem, ExcludedRowError | DroppedRowError):
                turns.add_unreadable(row)
            try:
                example = parsed.problem or self._example(parsed, row, source)
            except BadRowError as error:
                example = error
            if not parsed.problem and (parsed.format == "text" or parsed.columns.get("input") == "text"):
                formats_of_text.add(parsed.format)
                if len(formats_of_text) > 1:
                    raise UsageError(
                        f"{row.place(source)}: some rows have an answer to their `text`, and some have none. "
                        "Remove those without, or give --dataset_type text to train on all as prose."
                    )
            yield row, example
        self._end_source()
        yield from turns.finish()

    def _end_source(self) -> None:
        self.screen.end_source()
        self._unused_check.end_source()

    def require_composed_columns(self) -> None:
        if self.composer.is_used():
            self.composer.require_columns(self.seen_columns)

    def require_mapped_columns(self) -> None:
        self.detector.require_mapped(tuple(self.seen_columns))

    # From a row to its parts

    def _parse(self, row: Row, source: str, format_is_known: bool) -> ParsedRow:
        if isinstance(row.value, Passage):
            if self.dataset_type not in (None, "text", "hub"):
                raise UsageError(f"{source} is plain text, but dataset_type is {self.dataset_type}. Leave it out.")
            return ParsedRow("passage", {"passage": row.value})
        try:
            cells = self._cells(row)
        except BadRowError as error:
            return ParsedRow(problem=error)
        # The fast path: the commonest row has only `messages`, so one such row decides for all of its source.
        is_bare_chat = len(cells) == 1 and bool(cells.get("messages")) and not self.screen.dropped_values
        if is_bare_chat and source in self._bare_chat_sources:
            return ParsedRow("chat", cells, {"messages": "messages"}, {})
        parsed = self._parse_cells(cells, row, source, format_is_known)
        if is_bare_chat and parsed.parts == cells and not parsed.problem:
            self._bare_chat_sources.add(source)
        return parsed

    def _cells(self, row: Row) -> Cells:
        """The row's columns, with those that the user names by a path, and with another service's layout undone."""
        cells = {"messages": row.value} if isinstance(row.value, list) else row.value
        if isinstance(cells, DroppedRowError):
            raise cells
        if row.problem or not isinstance(cells, dict):
            raise BadRowError(row.problem or 'a row must be an object, such as {"prompt": "...", "completion": "..."}')
        if self._paths:
            cells = nested.with_paths(cells, self._paths)
        if not self.seen_columns.keys() >= cells.keys():
            self._note_seen(cells)
        if self.screen.first_reader:
            return cells
        try:
            converted = service_exports.with_known_columns(cells)
        except BadRowError as error:
            self.screen.check_dropped(cells)
            if isinstance(error, DroppedRowError) or set(self._named).isdisjoint(self._paths):
                raise
            return cells  # The user's paths say how to read it.
        if converted is cells:
            return cells
        self._note_seen(converted)
        removed = set(map(column_key, cells)) - set(map(column_key, converted))
        return converted if removed.isdisjoint(map(column_key, self._named)) else cells

    def _note_seen(self, names: Iterable[str]) -> None:
        if len(self.seen_columns) < MAX_REMEMBERED:
            self.seen_columns |= dict.fromkeys(names)

    def _parse_cells(self, cells: Cells, row: Row, source: str, format_is_known: bool) -> ParsedRow:
        composed, composed_from = self._compose(cells)
        image_columns = self._image_columns(cells, row.place(source))
        try:
            images = self.images.sources(cells, image_columns) if image_columns else None
        except BadRowError as error:
            return ParsedRow(problem=error)
        dataset_format, columns = self.detector.detect(composed)
        if images is not None and dataset_format in ("", "text"):
            composed, answers = row_images.with_implied_sides(composed, len(images), self.detector.meanings(composed))
            composed_from = composed_from + answers
            dataset_format, columns = self.detector.detect(composed)
        parts = {meaning: composed[name] for meaning, name in columns.items()}
        parsed = ParsedRow(dataset_format, parts, columns, {}, images=images)
        used = [name for name in columns.values() if name in cells] + composed_from + image_columns
        if composed_from or len(used) < len(cells):
            parsed.unused = self._unused_cells(cells, used)
        try:
            self.screen.check_dropped(cells)
            self.screen.check_split(parsed.unused, source)
            if parsed.unused:
                self._screen_unused(cells, parsed, used, row.place(source))
        except BadRowError as error:
            parsed.problem = error
            return parsed
        if dataset_format:
            self.formats_found.add(dataset_format)
            self._note_prompt_columns(cells, columns, image_columns, bool(images))
            return parsed
        if not (self.images.locator or self.screen.first_reader) and self.images.columns(cells):
            raise UsageError(f"{row.place(source)}: the row has an image, and {TEXT_ONLY}.")
        if not format_is_known:
            self.composer.require_columns(cells)
            self.composer.require_both_sides(cells)
        problem = self.detector.explain_unknown(composed)
        has_known_column = any(name.lower() in MEANINGS or self._is_mapped(name) for name in composed)
        if format_is_known or has_known_column:
            return ParsedRow(problem=BadRowError(problem))
        raise UsageError(f"{row.place(source)}: {problem}")

    def _image_columns(self, cells: Cells, place: str) -> list[str]:
        if not self.images.locator:
            return []
        self.images.refuse_as_prompt(cells, self.composer.prompt_spellings(), place)
        columns = self.images.columns(cells)
        if not columns:
            self.images.refuse_unread(cells, place)
        return columns

    def _note_prompt_columns(self, cells: Cells, columns: Columns, image_columns: list[str], has_image: bool) -> None:
        meanings = dict.fromkeys(self.composer.prompt_spellings(), "") | dict.fromkeys(image_columns, "image")
        for meaning, name in columns.items():
            is_composed = meaning == "prompt" and name not in cells
            if meaning not in ("output", "reasoning_content") and not is_composed:
                meanings[name] = meaning
        self.prompt_columns |= meanings
        present = meanings.keys() if has_image else meanings.keys() - image_columns
        self.required_columns = present & (present if self.required_columns is None else self.required_columns)

    def _is_mapped(self, name: str) -> bool:
        return name.lower() in self.detector.mapped_meanings

    def _compose(self, cells: Cells) -> tuple[Cells, list[str]]:
        """Return the row with the sides that the user's columns make, in place of any rivals; and those columns."""
        if not self.composer.columns:
            return cells, []
        sides, used = self.composer.compose(cells)
        if not sides:
            return cells, []
        completion = sides.get("completion")
        if isinstance(completion, dict) and any(cell in (None, "") for cell in completion.values()):
            self.partly_blank += 1
        rivals = {"messages"}
        if "completion" in sides:
            rivals.add("output")
        if "prompt" in sides:
            rivals |= {*PROMPT_MEANINGS, "input", "options", "text"}
        kept = {
            name: cell
            for name, cell in cells.items()
            if name not in used and (MEANINGS.get(column_key(name)) not in rivals or self._is_mapped(name))
        }
        return kept | sides, used

    # Unused columns

    def _unused_cells(self, cells: Cells, used: list[str]) -> Cells:
        """The filled columns that aren't used or ignored, each followed by the values inside it."""
        unused: Cells = {}
        for name, cell in cells.items():
            if name in used or cell is None or cell == "" or self.screen.ignores(name):
                continue
            if isinstance(cell, dict | list) or (isinstance(cell, str) and nested.OBJECT_START.match(cell)):
                if cell:
                    unused |= self._unused_inside(name, cells, used)
            elif not (is_bookkeeping(name) and name in self.unused_columns):  # An id needs to be noted only once.
                unused[name] = cell
        return unused

    def _unused_inside(self, name: str, cells: Cells, used: list[str]) -> Cells:
        """A column with the values inside it or, if the user's paths reach into it, only the values that they leave."""
        leaves = dict(nested.leaves(name, cells[name]))
        if self._paths and leaves:
            taken = [path for path in cells if path in self._paths and (path in used or self.screen.ignores(path))]
            taken_prefixes = tuple(".".join(map(column_key, nested.STEP.findall(path))) + "." for path in taken)
            other_completions = self._other_completions(cells)
            if len(self.unused_columns) < MAX_REMEMBERED:
                self.unused_columns.update(prefix.removesuffix(".") for prefix in other_completions)
            left = {
                path: value
                for path, value in leaves.items()
                if not f"{column_key(path)}.".startswith(taken_prefixes) and not path.startswith(other_completions)
            }
            if len(left) < len(leaves):
                return left
        return {name: cells[name]} | leaves

    def _other_completions(self, cells: Cells) -> tuple[str, ...]:
        """Where a path picks the completion from a list, the prefixes of the paths into the other items."""
        prefixes = tuple(
            {f"{other}." for path in self._completion_paths for other in nested.sibling_paths(cells, path)}
        )
        named = (".".join(nested.STEP.findall(name)) + "." for name in self._named)
        is_conversation = any(name.startswith(prefixes) for name in named)  # The prompt is another of the items.
        return () if is_conversation else prefixes

    def _screen_unused(self, cells: Cells, parsed: ParsedRow, used: list[str], place: str) -> None:
        mapped = [name for name in cells if self._is_mapped(name.strip())]
        self.screen.check_preferences(cells, parsed.unused, [*used, *mapped], place)
        # Not for plain text, where a label is a class and not a rating.
        if parsed.format not in ("", "text") or "<image>" in str(parsed.parts.get("text")):
            self.screen.check_media(parsed.unused)
            self._screen_completion(cells, parsed.unused, place)
        for rejected in [name for name in parsed.unused if chosen_beside(name, cells)]:
            self.unused_columns.add(rejected)
            parsed.unused = {name: cell for name, cell in parsed.unused.items() if name.split(".")[0] != rejected}

    def _screen_message_keys(self, place: str) -> None:
        """Treat the unused keys of a row's messages as its columns: a rating of 0 there is as doubtful."""
        keys = {name.removesuffix(IN_A_MESSAGE): value for name, value in self._left_out.items()}
        keys = nested.with_paths(keys, self._paths)
        unused = self._unused_cells(keys, [])
        self._note_seen(keys)
        self.screen.check_dropped(unused)
        self._screen_completion({}, unused, place)

    def _screen_completion(self, cells: Cells, unused: Cells, place: str) -> None:
        self.screen.check_completion(cells, unused, place)

    def _account_for_unused(self, parsed: ParsedRow, example: Example, place: str) -> None:
        """Note the row's unused columns, and refuse those that may be part of the task."""
        unused = {}
        for name, value in parsed.unused.items():
            bare_name = name.removesuffix(IN_A_MESSAGE)
            if bare_name not in self.seen_columns:
                self._note_seen([bare_name])
            if not (self.screen.ignores(bare_name) or column_key(bare_name) in self.screen.dropped_values):
                unused[name] = value
        if len(self.unused_columns) < MAX_REMEMBERED:  # A whole column stands for the paths into it.
            self.unused_columns.update(
                name for name in unused if "." not in name or name.partition(".")[0] not in unused
            )
        if not self.screen.first_reader:
            self._unused_check.check(unused, example, parsed.columns, place)

    # From parts to an example

    def _example(self, parsed: ParsedRow, row: Row, source: str) -> Example:
        self._left_out = {}
        parts = parsed.parts
        is_checked = not (self.screen.first_reader or self._reads_references)
        if is_checked and parsed.format == "chat" and "output" in parts and ends_in_completion(parts["messages"]):
            # The user named another completion, which takes the last one's place.
            parts = parts | {"messages": read_messages(parts["messages"], "messages", self._left_out)[:-1]}
        example = self.images.attach(self._make(parsed.format, parts), parsed.images)
        if is_checked:
            examples.require_prompt(example)
        if self._left_out:
            if not self.screen.first_reader:
                self._screen_message_keys(row.place(source))
            parsed.unused |= {parsed.columns.get(name, name): value for name, value in self._left_out.items()}
        if parsed.unused:
            self._account_for_unused(parsed, example, row.place(source))
        return example

    def _make(self, dataset_format: str, parts: Cells) -> Example:
        return examples.make(dataset_format, parts, self.answer_format, self._left_out)

    def _check_turn(self, parsed: ParsedRow, row: Row, source: str) -> None:
        conversation_id = parsed.parts.get("conversation_id")
        if parsed.images:
            parsed.problem = parsed.problem or BadRowError(NO_IMAGES)
        if isinstance(conversation_id, UnreadableCell):  # Such rows would all join one conversation.
            parsed.problem = parsed.problem or BadRowError(conversation_id.problem)
        if parsed.unused and not parsed.problem:
            chat = Chat([{"role": "assistant", "content": str(parsed.parts["content"])}])
            self._account_for_unused(parsed, chat, row.place(source))
