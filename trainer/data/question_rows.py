"""Read prompts and their references without a tokenizer, for a model that isn't here."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from trainer.data.formats import asking
from trainer.data.formats.composing import Composer
from trainer.data.formats.examples import PromptCompletion
from trainer.data.formats.messages import Chat
from trainer.data.formats.screening import PromptScreen
from trainer.data.images.locating import Locator
from trainer.data.readers import sources, splits
from trainer.data.readers.rows import BadRowError, DroppedRowError, ExcludedRowError, ReadOptions
from trainer.data.readers.sources import Source
from trainer.data.readers.splits import Use
from trainer.data.store import originals
from trainer.data.store.originals import Original
from trainer.data.tokenization import counts
from trainer.data.tokenization.prompts import PromptParser
from trainer.errors import UsageError
from trainer.runtime import console
from trainer.settings.groups.data import DataSettings


class QuestionRow(NamedTuple):
    chat: Chat
    original: Original
    options: int  # Of a multiple-choice question.


def read(settings: DataSettings, cache_dir: str | None) -> list[QuestionRow]:
    """The rows that a local model would be scored on."""
    located = sources.find(settings.data, settings, settings.dataset_split, Use.SCORING, cache_dir)
    rows, dropped = _read(located, settings)
    while not rows and (wanted := splits.second_choice([source.wanted for source in located], dropped)):
        located = [replace(source, wanted=wanted) for source in located]
        rows, dropped = _read(located, settings)
    for event, count in dropped.items():
        console.notice(f"{count:,} row(s) are dropped: {counts.LABELS[event].strip()}.")
    return rows


def _read(located: list[Source], settings: DataSettings) -> tuple[list[QuestionRow], Counter[str]]:
    """Also count the dropped rows, by their event."""
    composer = Composer(settings.prompt_columns, settings.completion_columns)
    screen = PromptScreen.of(settings)
    screen.wanted = {source.name: source.wanted for source in located}
    parser = PromptParser(
        settings.columns, settings.dataset_type, settings.answer_format, screen, composer, settings.image_columns
    )
    questions = []
    dropped: Counter[str] = Counter()
    for source in located:
        parser.begin_source(source.name, Locator(source.image_folders, settings.image_folder))
        rows = source.rows(parser.is_header, False, ReadOptions.of(settings))
        for row, example in parser.examples(rows, source.name):
            place = row.place(source.name)
            if isinstance(example, Chat | PromptCompletion):
                columns = row.value if isinstance(row.value, dict) else {}
                original = Original(originals.prompt_of(example), columns, place, originals.reference_of(example))
                chat = asking.with_settings(asking.question_of(example), settings)
                questions.append(QuestionRow(chat, original, getattr(example, "options", 0)))
            else:
                assert isinstance(example, BadRowError)
                dropped[_event(example, place, settings.skip_bad_rows)] += 1
    parser.require_mapped_columns()
    parser.require_composed_columns()
    return questions, dropped


def _event(error: BadRowError, place: str, skips_bad_rows: bool) -> str:
    if isinstance(error, ExcludedRowError):
        return "excluded"
    if isinstance(error, DroppedRowError):
        return str(error)
    if not skips_bad_rows:
        raise UsageError(f"{place}: {error}\n(--skip_bad_rows counts such rows and goes on.)")
    return "bad"
