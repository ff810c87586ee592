"""Read prompts and their references without a tokenizer, for a model that isn't here."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from trainer.data.formats import asking
from trainer.data.formats.composing import Composer
from trainer.data.formats.examples import PromptCompletion
from trainer.data.formats.messages import Chat
from trainer.data.formats.screening import PromptScreen
from trainer.data.images.locating import Locator
from trainer.data.readers import sources
from trainer.data.readers.rows import BadRowError, DroppedRowError, ExcludedRowError, ReadOptions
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


def read(settings: DataSettings, cache_dir: str | None) -> Iterator[QuestionRow]:
    """The rows that a local model would be scored on."""
    composer = Composer(settings.prompt_columns, settings.completion_columns)
    screen = PromptScreen.of(settings)
    parser = PromptParser(
        settings.columns, settings.dataset_type, settings.answer_format, screen, composer, settings.image_columns
    )
    dropped: Counter[str] = Counter()
    for source in sources.find(settings.data, settings, settings.dataset_split, sources.TRAIN_SPLITS, cache_dir):
        if source.is_for_validation:
            continue
        parser.begin_source(source.name, Locator(source.image_folders, settings.image_folder))
        for row, example in parser.examples(
            source.rows(parser.is_header, False, ReadOptions.of(settings)), source.name
        ):
            place = row.place(source.name)
            if isinstance(example, Chat | PromptCompletion):
                columns = row.value if isinstance(row.value, dict) else {}
                original = Original(originals.prompt_of(example), columns, place, originals.reference_of(example))
                chat = asking.with_settings(asking.question_of(example), settings)
                yield QuestionRow(chat, original, getattr(example, "options", 0))
            else:
                assert isinstance(example, BadRowError)
                dropped[_event(example, place, settings.skip_bad_rows)] += 1
    parser.require_mapped_columns()
    parser.require_composed_columns()
    for event, count in dropped.items():
        console.notice(f"{count:,} row(s) are dropped: {counts.LABELS[event].strip()}.")


def _event(error: BadRowError, place: str, skips_bad_rows: bool) -> str:
    if isinstance(error, ExcludedRowError):
        return "excluded"
    if isinstance(error, DroppedRowError):
        return str(error)
    if not skips_bad_rows:
        raise UsageError(f"{place}: {error}\n(--skip_bad_rows counts such rows and goes on.)")
    return "bad"
