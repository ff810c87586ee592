"""Read feedback: pairs of a better and a worse answer, or single answers that are marked good or bad."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from trainer.data import examples, verdicts
from trainer.data.composing import Composer
from trainer.data.examples import ASKING, Example, Pair, holds_messages
from trainer.data.messages import Chat, as_text_or_json, read_messages
from trainer.data.rows import BadRowError, DroppedRowError, Row, column_key
from trainer.data.screening import PREFERENCES, Screen
from trainer.data.shapes import MEANINGS, Shaper
from trainer.errors import UsageError

OWN_COLUMNS = {"pairs": ("chosen", "rejected"), "labelled": ("label",)}
SPEAKERS = re.compile(r"(?:^|\n)(Human|Assistant): ?")
FORMS = {
    "pairs": "`dpo` needs `chosen` and `rejected` in each row, or yours by --columns chosen=GOOD,rejected=BAD "
    "(`kto` takes single answers with a label)",
    "labelled": "`kto` needs a `label` in each row that says if the answer is good, or yours by --columns label=COLUMN "
    "(`dpo` takes pairs)",
}
Sides = tuple[Example, ...]  # The chosen and the rejected answer, or the one that has a label.


class FeedbackShaper(Shaper):
    """Each answer becomes a supervised row, so every supervised shape works."""

    def __init__(
        self, kind: str, columns: tuple[str, ...], dataset_type: str | None, screen: Screen, composer: Composer
    ) -> None:
        self.kind, self.mapped, others = kind, {}, []
        for entry in columns:
            ours, _, theirs = map(column_key, entry.partition("="))
            ours, theirs = (
                (theirs, ours) if theirs in OWN_COLUMNS[kind] and ours not in OWN_COLUMNS[kind] else (ours, theirs)
            )
            if ours in OWN_COLUMNS[kind] and theirs:
                self.mapped[ours] = theirs
            else:
                others.append(entry)
        self.without_prompt = 0  # Pairs whose common start is taken for it.
        super().__init__(tuple(others), dataset_type, None, screen, composer)

    def _own_columns(self, names: Iterable[str]) -> list[str]:
        """The row's chosen and rejected columns, or its label's. Empty if it lacks any."""
        spelled = {column_key(name): name for name in names if not self._is_ignored(name)}
        if self.kind == "labelled":
            if not self.mapped and any({*pair} <= spelled.keys() for pair in PREFERENCES.items()):
                return []  # Here `rejected` is an answer, not a label.
            options: list[tuple[str, ...]] = [(key,) for key in verdicts.BY_PRECEDENCE]
        else:
            options = [(chosen, rejected) for rejected, chosen in PREFERENCES.items()]
        wanted = (
            [self.mapped.get(ours, usual) for ours, usual in zip(OWN_COLUMNS[self.kind], own, strict=True)]
            for own in options
        )
        return next(([spelled[key] for key in keys] for keys in wanted if all(key in spelled for key in keys)), [])

    def is_header(self, names: list[str]) -> bool:
        return bool(self._own_columns(names)) or super().is_header(names)

    def feedback(self, rows: Iterable[Row], source: str) -> Iterator[tuple[Row, Sides | BadRowError, bool]]:
        """Each row with its examples, and whether its answer is good."""
        recognised = False
        for row in rows:
            own = self._own_columns(row.value) if isinstance(row.value, dict) else []
            if not (own or recognised or row.problem):
                known = (
                    f" Its columns: {', '.join(name[:40] for name in list(row.value)[:20])}."
                    if isinstance(row.value, dict)
                    else ""
                )
                spelled = set(map(column_key, row.value)) if known else set()
                absent = [
                    f"--columns names '{name}', and there is no such column"
                    for name in self.mapped.values()
                    if name not in spelled
                ]
                raise UsageError(f"{source}, {row.unit} {row.number}: {next(iter(absent), FORMS[self.kind])}.{known}")
            try:
                if not own:
                    raise BadRowError(row.problem or FORMS[self.kind])
                self.screen.check_dropped(row.value, self._watch(tuple(row.value)))
                is_good = self.kind == "pairs" or _read_label(own[0], row.value[own[0]])
                cells = {name: cell for name, cell in row.value.items() if name not in own}
                sides = self._pair_of_rows(cells, *map(row.value.get, own)) if self.kind == "pairs" else [cells]
                made = tuple(self._example(row._replace(value=side), source, recognised) for side in sides)
                yield row, _comparable(*made) if self.kind == "pairs" else made, is_good
            except BadRowError as error:
                yield row, error, False
            recognised = recognised or bool(own)

    def _screen(
        self, row: dict[str, Any], watched: dict[str, str], shape: str, columns: dict[str, str], place: str
    ) -> None:
        """The row's feedback is read, so another rating beside it is no reason to refuse it."""
        unrated = {key: name for key, name in watched.items() if key not in verdicts.VERDICT_COLUMNS}
        super()._screen(row, unrated, shape, columns, place)

    def _pair_of_rows(self, cells: dict[str, Any], chosen: Any, rejected: Any) -> list[dict[str, Any]]:
        meanings = {name: self.renamed.get(name.strip().lower()) or MEANINGS.get(column_key(name)) for name in cells}
        answers = [examples.decoded(answer, name) for answer, name in ((chosen, "chosen"), (rejected, "rejected"))]
        self.unread.update(name for name in cells if meanings[name] == "output" and cells[name])
        cells = {name: cell for name, cell in cells.items() if meanings[name] != "output"}
        asking = [name for name in cells if meanings[name] in (*ASKING, "input", "messages") and cells[name]]
        if not asking and not self.composer.parts(cells)[0] and all(isinstance(answer, str) for answer in answers):
            return [cells | side for side in self._without_prompt(cells, meanings, *answers)]
        if len(asking) == 1 and (turns := _transcript(cells[asking[0]])) and turns[-1]["content"] == "":
            cells[asking[0]] = turns[:-1]  # It ends in "Assistant:".
        if all(map(_is_whole_conversation, answers)):
            kept = {name: cell for name, cell in cells.items() if meanings[name] not in (*ASKING, "input", "messages")}
            self.read_columns.update(name.strip().lower() for name in cells.keys() - kept.keys())
            said = [message["content"] for message in read_messages(answers[0], "chosen")]
            self.unread.update(name for name in asking if not holds_messages(cells[name]) and cells[name] not in said)
            given = next(
                (cells[name] for name in asking if meanings[name] != "messages" and holds_messages(cells[name])), None
            )
            return [
                kept | ({"prompt": given, "completion": answer} if given else {"messages": answer})
                for answer in answers
            ]
        for name in (name for name in asking if meanings[name] == "messages"):
            messages = read_messages(cells[name], name, self.unread)
            cells[name] = messages[:-1] if len(messages) > 1 and messages[-1]["role"] == "assistant" else messages
        return [cells | {"completion": "" if answer is None else answer} for answer in answers]

    def _without_prompt(
        self, cells: dict[str, Any], meanings: dict[str, str | None], chosen: str, rejected: str
    ) -> list[dict[str, Any]]:
        """Two texts that hold their prompt: transcripts with Human: and Assistant:, or else a common start."""
        if all(transcripts := [_transcript(chosen), _transcript(rejected)]):
            return [{"messages": turns} for turns in transcripts]
        if blank := next((name for name in cells if meanings[name] in ASKING), None):
            raise BadRowError(f"`{blank}` is empty. Fill it in")
        sides = _split_texts(chosen, rejected)
        texts = (name for name, cell in cells.items() if isinstance(cell, str) and " " in cell and not meanings[name])
        if longer := [
            name for name in texts if len(cells[name]) > len(sides[0]["prompt"]) and not self._is_ignored(name)
        ]:
            raise BadRowError(
                f"it has no `prompt`. If that is `{longer[0]}`, add prompt={longer[0]} to --columns; "
                "if it is the common start of the two texts, give that column to --ignore_columns"
            )
        self.without_prompt += 1
        return sides

    def _example(self, row: Row, source: str, recognised: bool) -> Example:
        shape, parts, problem = self._read(row, source, recognised)
        if problem:
            raise problem
        if shape not in ("pair", "chat", "choice"):
            raise BadRowError("it has no prompt and answer. Give a `prompt` and a `completion`, or `messages`")
        example = examples.make(shape, parts, None, self.unread)
        if not isinstance(example, Chat):
            return example
        *prompt, answer = example.messages
        if answer["role"] != "assistant":
            raise DroppedRowError("no_answer")
        return replace(example, messages=[*(message | {"weight": 0} for message in prompt), answer])


def _read_label(column: str, cell: Any) -> bool:
    written = "" if isinstance(cell, bytes) else as_text_or_json(cell, column)
    if (is_good := verdicts.read(column_key(column), written.strip().lower())) is None:
        raise BadRowError(f"`{column}` is '{written[:40]}'. Write true or false, 1 or 0, or yes or no")
    return is_good


def _is_whole_conversation(answer: Any) -> bool:
    return (
        isinstance(answer, list)
        and holds_messages(answer)
        and read_messages(answer, "chosen")[0]["role"] != "assistant"
    )


def _transcript(text: Any) -> list[dict[str, str]]:
    parts = SPEAKERS.split(text) if isinstance(text, str) else []
    if len(parts) <= 3 or parts[0].strip():
        return []
    return [
        {"role": role.lower(), "content": said.strip()} for role, said in zip(parts[1::2], parts[2::2], strict=True)
    ]


def _split_texts(chosen: str, rejected: str) -> list[dict[str, Any]]:
    if chosen == rejected:
        raise DroppedRowError("same_answers")
    common = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 - these are texts, not paths
    end = max(map(common.rfind, " \n"))
    if not common[: max(0, end)].strip():
        raise BadRowError(
            "it has no `prompt`, and its texts have no common start. Add one, or map yours with --columns prompt=COLUMN"
        )
    return [{"prompt": common[:end], "completion": text[end + 1 :]} for text in (chosen, rejected)]


def _comparable(chosen: Any, rejected: Any) -> Sides:
    if type(chosen) is not type(rejected):
        chosen, rejected = (side.as_chat() if isinstance(side, Pair) else side for side in (chosen, rejected))
    if isinstance(chosen, Chat):
        prompts = ([{**message, "weight": 0} for message in side.messages[:-1]] for side in (chosen, rejected))
        if next(prompts) != next(prompts):
            raise DroppedRowError("different_prompts")
    return chosen, rejected
