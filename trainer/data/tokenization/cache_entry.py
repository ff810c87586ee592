"""Build a token cache entry: tokenize the training sources, and then the held-out ones, into one store."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from trainer.data import answer_format
from trainer.data.answer_format import AnswerFormat, Classes, Spelling
from trainer.data.dataset import DataError
from trainer.data.dataset_record import PromptColumns, SourceCounts, SplitCounts
from trainer.data.formats.screening import PreferenceDataError
from trainer.data.images.processor import ImageProcessor
from trainer.data.readers import splits
from trainer.data.readers.source_checks import refuse_mixed_encodings
from trainer.data.readers.sources import Source
from trainer.data.store import kinds, originals
from trainer.data.store.examples import StoreWriter
from trainer.data.store.kinds import PREFERENCE_KINDS, DataKind
from trainer.data.templates import tokenizer_setup
from trainer.data.templates.formatter import Formatter, NeedsChatTemplateError
from trainer.data.tokenization import explanations
from trainer.data.tokenization.encoder import Encoder
from trainer.data.tokenization.preferences import PreferenceTokenization
from trainer.data.tokenization.prompts import PromptEncoder, PromptTokenization
from trainer.data.tokenization.supervised import Tokenization
from trainer.errors import UsageError
from trainer.runtime import console
from trainer.settings.groups.data import DataSettings
from trainer.settings.legacy import Legacy

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class EntrySpec:
    """What to tokenize, and how."""

    kind: DataKind
    settings: DataSettings
    train_sources: list[Source]
    eval_sources: list[Source]
    uses_validation_rows: bool  # Rows of the training sources that are marked for validation are held out.
    keeps_originals: bool
    position_limit: int | None
    images: ImageProcessor | None


@dataclass
class CacheMeta:
    """What an entry keeps beside its tokens. The dicts are by split: "train", and "eval" if that has sources."""

    counts: dict[str, SplitCounts] = field(default_factory=dict)
    source_names: dict[str, list[str]] = field(default_factory=dict)
    source_counts: dict[str, list[SourceCounts]] = field(default_factory=dict)
    formats: list[str] = field(default_factory=list)  # Of the training rows.
    column_names: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # For the user, each time that the entry is opened.
    adopted_chatml: bool = False
    answers: AnswerFormat | None = None  # Of the training rows, as are the next three.
    labels: AnswerFormat | None = None
    spellings: list[Spelling] = field(default_factory=list)
    prompt_columns: PromptColumns | None = None


def build(folder: Path, spec: EntrySpec, tokenizer: "PreTrainedTokenizerBase") -> CacheMeta:
    """If a conversation turns up and the tokenizer has no chat template, start again with ChatML."""
    try:
        return _build(folder, spec, tokenizer)
    except NeedsChatTemplateError:
        tokenizer_setup.adopt_chatml(tokenizer)
        return replace(_build(folder, spec, tokenizer), adopted_chatml=True)


def _build(folder: Path, spec: EntrySpec, tokenizer: "PreTrainedTokenizerBase") -> CacheMeta:
    settings = spec.settings
    formatter = Formatter(tokenizer, settings, spec.images, in_one_sequence=spec.kind in PREFERENCE_KINDS)
    encoder_class = PromptEncoder if spec.kind == "prompts" else Encoder
    encoder = encoder_class(formatter, settings, spec.position_limit)
    if settings.encoding and not settings.keeps(Legacy.FIRST_READER):
        refuse_mixed_encodings(spec.train_sources + spec.eval_sources, settings.encoding)
    with StoreWriter(folder) as writer:
        meta = _Builder(folder, spec, encoder, writer, merged_classes={}).build()
    if not (meta.answers and meta.spellings and settings.similar_labels == "merge"):
        return meta
    # Which spelling is the usual one shows only once all rows are read.
    merged_classes = answer_format.without_spellings(meta.answers["classes"], meta.spellings)
    with StoreWriter(folder) as writer:
        merged = _Builder(folder, spec, encoder, writer, merged_classes).build()
    changes = ", ".join(f"{each['label']!r} as {each['usual']!r}" for each in meta.spellings)
    merged.notes.append(f"Labels are read in their commonest spelling: {console.excerpt(changes, 300)}.")
    return merged


class _Builder:
    def __init__(
        self, folder: Path, spec: EntrySpec, encoder: Encoder, writer: StoreWriter, merged_classes: Classes
    ) -> None:
        self.merged_classes = merged_classes
        self.folder = folder
        self.spec = spec
        self.encoder = encoder
        self.writer = writer
        self.originals_file = self._open(originals.FILE) if spec.keeps_originals else None
        self.labels_file = self._open(kinds.LABELS) if spec.kind in PREFERENCE_KINDS else None
        self.meta = CacheMeta()

    def build(self) -> CacheMeta:
        spec = self.spec
        train = self._add_split("train", spec.train_sources)
        self.meta.formats = sorted(train.parser.formats_found)
        train.parser.require_mapped_columns()
        if eval_sources := self._eval_sources(train):
            if spec.uses_validation_rows and not self.originals_file:  # A run keeps a copy of its held-out rows.
                self.originals_file = self._open(originals.FILE)
                self.originals_file.write(b"\n" * self.writer.count)
            train.survey.check_against(self._add_split("eval", eval_sources).survey)
        self._describe_task(train)
        return self.meta

    def _eval_sources(self, train: Tokenization) -> list[Source]:
        spec = self.spec
        eval_sources = list(spec.eval_sources)
        if spec.uses_validation_rows:
            for source in spec.train_sources:
                if source.name in train.parser.screen.with_validation_rows:
                    eval_sources.append(replace(source, wanted=splits.FOR_VALIDATION))
        return eval_sources

    def _describe_task(self, train: Tokenization) -> None:
        settings = self.spec.settings
        parser = train.parser
        meanings = parser.prompt_columns
        # In a mix of formats, two columns may have one meaning. Then their names must decide, as they did here.
        single = [meaning for meaning in meanings.values() if meaning not in ("", "image")]
        is_one_task = len(self.meta.formats) == 1 and len(set(single)) == len(single) and parser.required_columns
        if is_one_task and self.meta.formats[0] in ("pair", "chat", "choice"):
            self.meta.prompt_columns = {"meanings": meanings, "required": sorted(parser.required_columns or ())}
        if self.spec.kind == "supervised" and settings.classes and not settings.keeps(Legacy.FIRST_READER):
            self.meta.answers = train.survey.result()
            self.meta.labels = train.survey.result(takes_any_labels=True)
            self.meta.spellings = train.survey.spellings() if self.meta.answers else []

    def _open(self, name: str) -> BinaryIO:
        return self.writer.enter_context((self.folder / name).open("wb"))

    def _add_split(self, split: str, sources: list[Source]) -> Tokenization:
        count_before = self.writer.count
        tokenization = self._tokenize(sources)
        while self.writer.count == count_before and (
            wanted := splits.second_choice([source.wanted for source in sources], tokenization.counter.totals)
        ):
            sources = [replace(source, wanted=wanted) for source in sources]
            tokenization = self._tokenize(sources)
        tokenization.parser.require_composed_columns()
        if self.writer.count == count_before:
            raise explanations.no_examples_error(tokenization, sources)
        meta = self.meta
        meta.counts[split] = tokenization.counter.split_counts(tokenization.source_counts)
        meta.source_names[split] = [source.name for source in sources]
        meta.source_counts[split] = tokenization.source_counts
        meta.notes += [note for note in explanations.notes(tokenization) if note not in meta.notes]
        meta.column_names += tokenization.parser.seen_columns
        return tokenization

    def _tokenize(self, sources: list[Source]) -> Tokenization:
        tokenization = self._new_tokenization()
        tokenization.merged_classes = self.merged_classes
        tokenization.parser.screen.wanted = {source.name: source.wanted for source in sources}
        try:
            tokenization.add_sources(sources)
        except UsageError as error:
            if tokenization.read_options.notes:  # A wrong choice of the header may be the cause.
                console.notice(tokenization.read_options.notes[-1])
            refusal = DataError(str(error))
            if isinstance(error, PreferenceDataError):
                refusal.actual_kind = "pairs" if error.kind == "pairs" else "labelled"
            raise refusal from None
        return tokenization

    def _new_tokenization(self) -> Tokenization:
        kind = self.spec.kind
        if self.labels_file:
            return PreferenceTokenization(self.encoder, self.writer, self.originals_file, kind, self.labels_file)
        if kind == "prompts":
            return PromptTokenization(self.encoder, self.writer, self.originals_file)
        return Tokenization(self.encoder, self.writer, self.originals_file)
