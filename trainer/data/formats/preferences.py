"""Parse preference data: pairs of a chosen and a rejected completion, or single ones that are labelled good or bad.

Each completion is turned into a supervised row, so every supervised dataset format works.
"""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from trainer.data.formats import detection, examples, verdicts
from trainer.data.formats.cell_text import as_text_or_json
from trainer.data.formats.column_names import FALLBACK_PROMPT_COLUMNS, UNSPACED, ColumnKind
from trainer.data.formats.composing import Composer
from trainer.data.formats.detection import MEANINGS, lowered
from trainer.data.formats.examples import (
    PROMPT_INPUTS,
    PROMPT_MEANINGS,
    Example,
    PromptCompletion,
    holds_messages,
    to_chat,
)
from trainer.data.formats.messages import ASSISTANT_KEYS, Chat, Message, read_messages
from trainer.data.formats.parser import ParsedRow, RowParser
from trainer.data.formats.screening import CHOSEN_BY_REJECTED, Screen
from trainer.data.formats.unused_columns import COMPLETION_KINDS
from trainer.data.readers import nested
from trainer.data.readers.rows import BadRowError, Cell, Cells, DroppedRowError, Row, column_key, without
from trainer.data.templates import templated
from trainer.errors import UsageError

PREFERENCE_COLUMNS = {"pairs": ("chosen", "rejected"), "labelled": ("label",)}
SPEAKERS = re.compile(r"(?:^|\n)(Human|Assistant): ?")
CLAUSE_END = re.compile(rf"(?s).*(?:[。？！：；，、」』）]|[{UNSPACED}][?!:;,.])")
MISSING_COLUMNS = {
    "pairs": "`dpo` needs `chosen` and `rejected` in each row, or yours by --columns chosen=GOOD,rejected=BAD "
    "(`kto` takes single answers with a label)",
    "labelled": "`kto` needs a `label` in each row that says if the answer is good, or yours by --columns "
    "label=COLUMN. It also takes pairs with `chosen` and `rejected`",
}

Side = Chat | PromptCompletion
Meanings = dict[str, str | None]  # By column.
# A row; its chosen and rejected example, or the one that has a label; and whether the first is good.
Preference = tuple[Row, tuple[Example, ...] | BadRowError, bool]


class PreferenceParser(RowParser):
    """`kind` is "pairs" or "labelled"."""

    def __init__(
        self,
        kind: str,
        columns: tuple[str, ...],
        dataset_type: str | None,
        screen: Screen,
        composer: Composer,
        image_columns: tuple[str, ...] = (),
    ) -> None:
        self.kind = kind
        self.without_prompt = 0  # Pairs whose common start is taken for it.
        self._mapped, other_mappings = _preference_mappings(columns, kind)
        super().__init__(other_mappings, dataset_type, None, screen, composer, image_columns)

    def _named_columns(self) -> list[str]:
        return [*super()._named_columns(), *self._mapped.values()]

    def _settled_kinds(self) -> frozenset[ColumnKind]:
        if self.kind == "pairs":  # Its completions are the ones named as such, and reasoning beside them is a judge's.
            return super()._settled_kinds() | COMPLETION_KINDS
        return super()._settled_kinds()

    def _screen_unused(self, cells: Cells, parsed: ParsedRow, used: list[str], place: str) -> None:
        self.screen.check_media(parsed.unused)

    def _screen_completion(self, cells: Cells, unused: Cells, place: str) -> None:
        """The row's preference is read, so another rating beside it is no reason to refuse it."""

    def is_header(self, names: list[str]) -> bool:
        return bool(self._preference_columns(names)) or super().is_header(names)

    def preferences(self, rows: Iterable[Row], source: str) -> Iterator[Preference]:
        format_is_known = False
        pair_with_prompt = None
        pair_without_prompt = None
        for row in rows:
            without_prompt_before = self.without_prompt
            columns: list[str] = []
            try:
                cells, columns = self._find_preference(row)
                if not columns:
                    raise self._missing_columns_error(cells, row.place(source), format_is_known)
                self.screen.check_dropped(cells)
                values = [cells.pop(name) for name in columns]
                if len(columns) == 1:
                    example = self._side(cells, row, source, format_is_known)
                    yield row, (_trained_from(example, -1),), _read_label(columns[0], values[0])
                else:
                    sides = [self._side(side, row, source, format_is_known) for side in self._side_rows(cells, *values)]
                    yield from self._pair(row, *sides)
            except BadRowError as error:
                yield row, error, False
            format_is_known = format_is_known or bool(columns)
            if self.without_prompt > without_prompt_before:
                pair_without_prompt = pair_without_prompt or row
            elif len(columns) == 2 and any(MEANINGS.get(column_key(name)) in PROMPT_MEANINGS for name in cells):
                pair_with_prompt = pair_with_prompt or row
            if pair_with_prompt and pair_without_prompt and not self.screen.first_reader:
                raise UsageError(
                    f"{pair_without_prompt.place(source)}: it has no prompt, and {pair_with_prompt.unit} "
                    f"{pair_with_prompt.number} has one. Add it, or give such pairs a file of their own."
                )
        self._end_source()

    def _side(self, cells: Cells, row: Row, source: str, format_is_known: bool) -> Side:
        parsed = self._parse_cells(cells, row, source, format_is_known)
        if parsed.problem:
            raise parsed.problem
        if parsed.format not in ("pair", "chat", "choice"):
            raise BadRowError("it has no prompt and answer. Give a `prompt` and a `completion`, or `messages`")
        example = self._example(parsed, row, source)
        assert isinstance(example, Side)
        if isinstance(example, Chat) and example.messages[-1]["role"] != "assistant":
            raise DroppedRowError("no_answer")
        return example

    # Finding the preference in a row

    def _find_preference(self, row: Row) -> tuple[Cells, list[str]]:
        """Return the row's cells, and the names of its chosen and rejected column or of its label."""
        cells = dict(self._cells(row))
        columns = self._preference_columns(cells)
        if len(set(columns)) < len(columns):
            raise UsageError(
                f"--columns makes `{columns[0]}` both the chosen and the rejected answer. Name both, as in "
                "--columns chosen=GOOD,rejected=BAD."
            )
        if self.kind == "pairs" or self._mapped or len(columns) == 2:
            return cells, columns
        if columns and not nested.has_leaves(cells[columns[0]]):
            return cells, columns
        if path := self._nested_label(cells):
            cells = nested.with_paths(cells, [path])  # A flag may have added it already, in another spelling.
            return cells, [next(name for name in cells if column_key(name) == column_key(path))]
        return (cells, columns) if columns else self._lift_last_message_label(cells)

    def _preference_columns(self, names: Iterable[str]) -> list[str]:
        """The chosen and the rejected column, or the label's. Empty if there is neither."""
        by_key = {column_key(name): name for name in names if not self.screen.ignores(name)}
        mapped = {meaning: column_key(name) for meaning, name in self._mapped.items()}
        if "label" in mapped:
            return [by_key[mapped["label"]]] if mapped["label"] in by_key else []
        for rejected, chosen in CHOSEN_BY_REJECTED.items():
            keys = (mapped.get("chosen", chosen), mapped.get("rejected", rejected))
            if all(key in by_key for key in keys):
                return [by_key[key] for key in keys]
        if self.kind == "labelled":
            for key in verdicts.BY_PRECEDENCE:
                if key in by_key:
                    return [by_key[key]]
        return []

    def _nested_label(self, cells: Cells) -> str | None:
        """The path of a label inside a column or under a longer name, such as `metadata.label` or `judge_verdict`."""
        paths = []
        for name, cell in cells.items():
            if column_key(name) not in MEANINGS and not self.screen.ignores(name):
                paths.append(name)
                paths += [path for path, _ in nested.leaves(name, cell)]
        other_completions = self._other_completions(cells)
        labels = [
            path
            for path in paths
            if verdicts.key_of(path)
            and not self.screen.ignores(path)
            and not path.startswith(other_completions)
            and not any(other.startswith(f"{path}.") for other in paths)
        ]
        return min(labels, key=lambda path: verdicts.BY_PRECEDENCE.index(verdicts.key_of(path)), default=None)

    def _lift_last_message_label(self, cells: Cells) -> tuple[Cells, list[str]]:
        """Move the label out of the completion, where a bad one would only make it context."""
        messages = cells.get("messages")
        if not (isinstance(messages, list) and messages and isinstance(messages[-1], dict)):
            return cells, []
        last = messages[-1]
        path = self._nested_label(without(last, *ASSISTANT_KEYS))
        if not path:
            return cells, []
        label = nested.with_paths(last, [path])[path]
        completion = without(last, path.split(".")[0])
        return cells | {"messages": [*messages[:-1], completion], path: label}, [path]

    def _missing_columns_error(self, cells: Cells, place: str, format_is_known: bool) -> Exception:
        problem = MISSING_COLUMNS[self.kind]
        if format_is_known:
            return BadRowError(problem)
        if absent := [name for name in self._mapped.values() if column_key(name) not in map(column_key, cells)]:
            problem = f"--columns names '{absent[0]}', and there is no such column"
        return UsageError(f"{place}: {problem}. Its columns: {detection.listing(list(cells))}.")

    # Pairs

    def _side_rows(self, cells: Cells, chosen: Cell, rejected: Cell) -> list[Cells]:
        """A supervised row for each side. `cells` is the rest of the pair's row."""
        meanings = self._meanings(cells)
        completions = [examples.decode_cell(chosen, "chosen"), examples.decode_cell(rejected, "rejected")]
        rivals = [name for name in cells if meanings[name] in ("output", "reasoning_content")]
        self.unused_columns.update(name for name in rivals if cells[name])
        cells = without(cells, *rivals)
        prompt_columns = [name for name in cells if meanings[name] in PROMPT_INPUTS and cells[name]]
        has_images = self.images.locator and self.images.columns(cells)
        has_prompt = bool(prompt_columns or has_images or self.composer.compose(cells)[0])
        if not has_prompt and all(isinstance(completion, str) for completion in completions):
            return [cells | side for side in self._extract_prompt(cells, meanings, *completions)]
        if len(prompt_columns) == 1:
            turns = _parse_transcript(cells[prompt_columns[0]])
            if turns and turns[-1]["content"] == "":  # It ends in "Assistant:".
                cells[prompt_columns[0]] = turns[:-1]
        if all(map(_is_whole_conversation, completions)):
            return self._conversation_rows(cells, meanings, completions)
        for name in prompt_columns:
            if meanings[name] == "messages":
                messages = read_messages(cells[name], name)
                if len(messages) > 1 and messages[-1]["role"] == "assistant":
                    cells[name] = messages[:-1]
        return [cells | {"completion": "" if completion is None else completion} for completion in completions]

    def _meanings(self, cells: Cells) -> Meanings:
        mapped = self.detector.mapped_meanings
        meanings = {name: mapped.get(lowered(name)) or MEANINGS.get(column_key(name)) for name in cells}
        if not self.screen.first_reader and set(meanings.values()).isdisjoint(PROMPT_INPUTS):
            meanings |= {name: "prompt" for name in cells if column_key(name) in FALLBACK_PROMPT_COLUMNS}
        return meanings

    def _conversation_rows(self, cells: Cells, meanings: Meanings, conversations: list[Cell]) -> list[Cells]:
        """Each side is a whole conversation, so a prompt beside it only repeats its start."""
        replaced = [name for name in cells if meanings[name] in PROMPT_INPUTS]
        self.detector.used_columns.update(map(lowered, replaced))
        kept = without(cells, *replaced)
        prompts = {name: cells[name] for name in replaced if meanings[name] != "messages" and cells[name]}
        if prompt := next(filter(holds_messages, prompts.values()), None):
            return [kept | {"prompt": prompt, "completion": conversation} for conversation in conversations]
        # A prompt as text stays as an unused column, and must then be what the conversations say.
        kept |= {name: text for name, text in prompts.items() if not self._is_mapped(name)}
        return [kept | {"messages": conversation} for conversation in conversations]

    def _extract_prompt(self, cells: Cells, meanings: Meanings, chosen: str, rejected: str) -> list[Cells]:
        """Two texts that hold their prompt: transcripts with Human: and Assistant:, or else a common start."""
        transcripts = [_parse_transcript(chosen), _parse_transcript(rejected)]
        if all(transcripts):
            return [{"messages": turns} for turns in transcripts]
        if blank := next((name for name in cells if meanings[name] in PROMPT_MEANINGS), None):
            raise BadRowError(f"`{blank}` is empty. Fill it in")
        sides = _split_texts(chosen, rejected, self.screen.first_reader)
        for name, cell in cells.items():
            is_longer_text = isinstance(cell, str) and " " in cell and len(cell) > len(sides[0]["prompt"])
            if is_longer_text and not meanings[name] and not self.screen.ignores(name):
                raise BadRowError(
                    f"it has no `prompt`. If that is `{name}`, add prompt={name} to --columns; "
                    "if it is the common start of the two texts, give that column to --ignore_columns"
                )
        self.without_prompt += 1
        return sides

    def _pair(self, row: Row, chosen: Side, rejected: Side) -> Iterator[Preference]:
        """As labelled data, a pair gives a good and a bad example."""
        if isinstance(chosen, Chat) or isinstance(rejected, Chat):
            chosen = to_chat(chosen)
            rejected = to_chat(rejected)
            start = self._completion_start(chosen, rejected)
            chosen = _trained_from(chosen, start)
            rejected = _trained_from(rejected, start)
        if self.kind == "pairs":
            yield row, (chosen, rejected), True
            return
        if chosen == rejected:
            raise DroppedRowError("same_answers")
        yield row, (chosen,), True
        yield row._replace(size=0), (rejected,), False

    def _completion_start(self, chosen: Chat, rejected: Chat) -> int:
        """The first message that differs. From there on may come only a completion, or tool calls and their results."""
        start = 0
        for first, second in zip(chosen.messages[:-1], rejected.messages[:-1], strict=False):
            if first | {"weight": 0} != second | {"weight": 0}:
                break
            start += 1
        for side in (chosen, rejected):
            roles = [message["role"] for message in side.messages[start:]]
            if roles[0] != "assistant" or "user" in roles or (self.screen.first_reader and len(roles) > 1):
                raise DroppedRowError("different_prompts")
        return start


def _preference_mappings(entries: tuple[str, ...], kind: str) -> tuple[dict[str, str], tuple[str, ...]]:
    """Split --columns into the user's columns for "chosen", "rejected" and "label", and the other entries."""
    meanings = (*PREFERENCE_COLUMNS["pairs"], *PREFERENCE_COLUMNS[kind])
    mapped = {}
    others = []
    for entry in entries:
        left, _, right = map(str.strip, entry.partition("="))
        if column_key(left) in meanings and right:
            mapped[column_key(left)] = right
        elif column_key(right) in meanings and left:
            mapped[column_key(right)] = left
        else:
            others.append(entry)
    return mapped, tuple(others)


def _trained_from(example: Side, start: int) -> Side:
    if not isinstance(example, Chat):
        return example
    prompt = [message | {"weight": 0} for message in example.messages[:start]]
    return replace(example, messages=prompt + example.messages[start:])


def _read_label(column: str, cell: object) -> bool:
    written = "" if isinstance(cell, bytes) else as_text_or_json(cell, column)
    is_good = verdicts.is_good(verdicts.key_of(column) or "", written.strip().lower())
    if is_good is None:
        raise BadRowError(f"`{column}` is '{written[:40]}'. Write true or false, 1 or 0, or yes or no")
    return is_good


def _is_whole_conversation(completion: object) -> bool:
    if not (isinstance(completion, list) and holds_messages(completion)):
        return False
    return read_messages(completion, "chosen")[0]["role"] != "assistant"


def _parse_transcript(text: object) -> list[Message]:
    """Empty unless this is a text that starts with Human: or Assistant:, and has two turns or more."""
    if not isinstance(text, str):
        return []
    before, *pieces = SPEAKERS.split(text)
    if len(pieces) < 4 or before.strip():
        return []
    turns = zip(pieces[::2], pieces[1::2], strict=True)
    return [{"role": speaker.lower(), "content": content.strip()} for speaker, content in turns]


def _split_texts(chosen: str, rejected: str, first_reader: bool) -> list[Cells]:
    """Split two texts into their common prompt and their completions."""
    if chosen == rejected:
        raise DroppedRowError("same_answers")
    common = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 - these are texts, not paths
    last_space = max(map(common.rfind, " \n"))
    cut = None if first_reader else _gapless_cut(common, last_space)
    prompt_end = max(0, last_space) if cut is None else cut
    completion_start = last_space + 1 if cut is None else cut
    if not common[:prompt_end].strip():
        raise BadRowError(
            "it has no `prompt`, and its texts have no common start. Add one, or map yours with --columns prompt=COLUMN"
        )
    return [{"prompt": common[:prompt_end], "completion": text[completion_start:]} for text in (chosen, rejected)]


def _gapless_cut(common: str, last_space: int) -> int | None:
    """Where the prompt ends, if not at a space that is dropped: in a templated text, or a script without spaces."""
    if templated.is_templated(common):  # Its prompt is used as it is.
        return max(last_space + 1, *(match.end() for match in templated.TURN_END.finditer(common)))
    clause = CLAUSE_END.match(common)
    if clause and clause.end() > last_space + 1:
        return clause.end()
    if last_space < 0 and re.search(f"[{UNSPACED}]$", common):
        return len(common)
    return None
