"""A run's tokenized training and held-out examples, with their sources and the counts of rows."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from trainer.data import answer_format, held_out
from trainer.data.answer_format import AnswerFormat, Classes, Spelling
from trainer.data.dataset_record import READER_VERSION, DataRecord, PromptColumns, SourceRecord, SplitCounts
from trainer.data.formats.messages import Chat
from trainer.data.held_out import NO_PROMPTS
from trainer.data.images.image import Image, ids_among
from trainer.data.readers.sources import Source
from trainer.data.store import cache
from trainer.data.store.answers import TOKENS, AnsweredOriginals, Answers
from trainer.data.store.examples import Examples
from trainer.data.store.kinds import DataKind, Prompts
from trainer.data.store.originals import Originals
from trainer.data.templates.formatter import Formatter
from trainer.data.tokenization import counts
from trainer.errors import UsageError

MAX_LISTED_SOURCES = 20  # More are taken for the shards of one source, unless they have weights.


class DataError(UsageError):
    """The data files exist, but their rows are invalid."""

    actual_kind: DataKind | None = None  # Set if the rows were read as supervised, and are preference data.


class SourceSpan(NamedTuple):
    """Where a source's tokens are in the store."""

    name: str
    start: int
    end: int


@dataclass
class Dataset:
    kind: DataKind  # It decides the class of `train` and `held_out`: see `kinds.view`.
    train: Examples
    held_out: Examples
    formatter: Formatter
    formats: list[str]  # The dataset formats of the training rows.
    cache_entry: cache.CacheEntry
    originals: Originals | None
    train_sources: list[Source] = field(default_factory=list)
    eval_sources: list[Source] = field(default_factory=list)
    # These two are by split: "train", and "eval" if that has sources of its own.
    counts: dict[str, SplitCounts] = field(default_factory=dict)
    source_spans: dict[str, list[SourceSpan]] = field(default_factory=dict)
    column_names: tuple[str, ...] = ()
    shares: list[Fraction] = field(default_factory=list)  # Of the training sources, in a mix.
    position_limit: int | None = None  # The model's.
    answers: AnswerFormat | None = None
    labels: AnswerFormat | None = None  # The same, even if the rows are too few to show a list.
    spellings: list[Spelling] = field(default_factory=list)
    prompt_columns: PromptColumns | None = None
    seen_prompts: np.ndarray = field(
        default_factory=NO_PROMPTS.copy
    )  # Hashes of the prompts that the model trained on.
    teacher: Answers | None = None
    asked: "Dataset | None" = None  # With a teacher: the prompts, as they were before it answered.

    def __post_init__(self) -> None:
        if self.has_images and self.formatter.images:
            self.formatter.images.library.tables[self.cache_entry.folder] = self.cache_entry.images

    @property
    def has_images(self) -> bool:
        return len(self.cache_entry.images) > 0

    def image(self, image_id: int) -> Image:
        assert self.formatter.images
        return self.formatter.images.library[image_id]

    def thumbnails(self, ids: Sequence[int] | np.ndarray) -> list[str]:
        """Of the first images among these tokens, as data: URLs."""
        return self.formatter.images.thumbnails(ids) if self.formatter.images else []

    @property
    def longest(self) -> int:
        return max(self.train.longest, self.held_out.longest)

    @property
    def classes(self) -> Classes:
        return self.answers["classes"] if self.answers else {}

    @property
    def is_plain_text(self) -> bool:
        return not self.formats or self.formats == ["text"]

    def by_source(self, examples: Examples) -> dict[str, np.ndarray]:
        """The positions in `examples` that each source has. Empty if there is one source, or too many to list."""
        offsets = examples.index["offset"]
        if not len(offsets):
            return {}
        for spans in self.source_spans.values():
            is_their_split = spans[0].start <= offsets[0] < spans[-1].end
            is_listed = len(spans) > 1 and (self.shares or len(spans) <= MAX_LISTED_SOURCES)
            if is_their_split and is_listed:
                return {name: np.arange(*np.searchsorted(offsets, (start, end))) for name, start, end in spans}
        return {}

    def hold_out(self, size: float, seed: int, by_position: bool = False) -> None:
        """Move a count or a share of the rows out of training, but none that the model has trained on."""
        row_of = self.train.rows  # A conversation's examples stay together.
        row_starts = self.train.row_starts
        count = held_out.count_of(size, len(row_starts))
        if self.shares:
            sources = [np.unique(row_of[positions]) for positions in self.by_source(self.train).values()]
        elif self.classes and self.originals:
            sources = self._rows_by_class(self.originals)
        else:
            sources = [np.arange(len(row_starts))]
        if by_position:
            is_held_out = held_out.by_position(len(row_starts), count, seed, sources)
        else:
            prompts = self.train.prompt_hashes[row_starts]
            is_held_out = held_out.by_prompt(prompts, count, seed, sources, self.seen_prompts)
            if self.classes and len(self.seen_prompts) and not self.shares:  # Some classes may have no new row.
                taken = np.union1d(self.seen_prompts, prompts[is_held_out])
                missing = count - int(is_held_out.sum())
                is_held_out |= held_out.by_prompt(prompts, missing, seed, [np.arange(len(prompts))], taken)
        self.held_out = self.train.select(is_held_out[row_of])
        self.train = self.train.select(~is_held_out[row_of])
        self.counts["train"]["held_out"] = len(self.held_out)
        for name, positions in self.by_source(self.held_out).items():
            self.counts["train"]["sources"][name]["held_out"] = len(positions)
        self.count_overlap()

    def _rows_by_class(self, originals: Originals) -> list[np.ndarray]:
        """Of several class lists, the longest counts."""
        name = max(self.classes, key=lambda name: len(self.classes[name]))
        rows: dict[str, list[int]] = {label: [] for label in sorted(self.classes[name])}
        for row, position in enumerate(self.train.row_starts):
            label = answer_format.labels_in(originals.of(self.train, position).reference, self.classes)[name]
            rows.setdefault(label, []).append(row)
        return [np.array(of_class) for of_class in rows.values() if of_class]

    def shown(self, examples: Examples, position: int) -> tuple[str, str]:
        """An example's prompt as the user wrote it, and its place in their file, as far as those are kept."""
        original = self.originals.of(examples, position) if self.originals else None
        if original and original.question:
            return original.question, original.short_place
        prompt = examples[position].ids[: examples.index["completion_start"][position]].tolist()
        return self.formatter.decode(prompt, skip_special_tokens=True).strip(), f"example {position + 1}"

    def chat(self, prompts: Prompts, position: int) -> Chat:
        """The conversation that asks for a prompt's answer, for any model."""
        assert self.originals
        fields = self.originals.of(prompts, position).chat
        assert fields
        return Chat(**fields, images=list(map(self.image, ids_among(prompts.prompt(position)))))

    def answered_by(self, teacher: Answers, splits: Sequence[str]) -> "Dataset":
        """`splits` names "train" or "held_out". Their prompts without an answer are left out."""
        assert self.originals
        answered = {split: teacher.to(getattr(self, split)) for split in splits}
        dataset = replace(self, teacher=teacher, asked=self, originals=AnsweredOriginals(self.originals))
        dataset.train = answered.get("train", self.train)
        dataset.held_out = answered["held_out"]
        dataset.counts = totals = copy.deepcopy(self.counts)
        counts.add(totals["train"], teacher.summary["left_out"], teacher.summary["places"])
        if "eval" in totals:
            totals["eval"]["examples"] = len(dataset.held_out)
        totals["train"]["held_out"] = 0 if "eval" in totals else len(dataset.held_out)
        totals["train"]["examples"] = len(dataset.train) + totals["train"]["held_out"]
        for of_split in totals.values():
            of_split["no_reference"] = 0
        if "train" in splits:
            totals["train"]["tokens"] = int(dataset.train.lengths.sum())
            totals["train"]["trained_tokens"] = int(dataset.train.trained_tokens.sum())
            dataset.answers = teacher.summary["answers"]
            dataset.labels = teacher.summary["labels"]
        return dataset

    def count_overlap(self) -> None:
        is_shared = np.isin(self.held_out.digests, self.train.digests)
        self.counts["train"]["shared_with_eval"] = int(is_shared.sum())

    def count_draws(self, uses: np.ndarray) -> None:
        """Add to each source's counts what a run takes from it. `uses` says how often each example trains."""
        trained_tokens = uses * self.train.trained_tokens
        for name, positions in self.by_source(self.train).items():
            source = self.counts["train"]["sources"][name]
            source["drawn"] = int(uses[positions].sum())
            source["passes"] = float(uses[positions].mean()) if len(positions) else 0.0
            source["token_share"] = float(trained_tokens[positions].sum() / trained_tokens.sum())

    def require_unchanged(self) -> None:
        """Raise if the cached tokens changed. Call this before saving anything computed from them."""
        self.cache_entry.require_unchanged()

    def summary(self) -> str:
        titles = {"train": "Data", "eval": "Evaluation data"}
        tables = [counts.summary(titles[split], totals) for split, totals in self.counts.items()]
        return "\n".join([*tables, answer_format.summary(self.classes)]).rstrip()

    def record(self) -> DataRecord:
        read = self.asked or self
        record: DataRecord = {
            "reader": READER_VERSION,
            "sources": _source_records(self.train_sources),
            "eval_sources": _source_records(self.eval_sources),
            "tokens_checksum": read.train.checksum(),
            "held_out_checksum": read.held_out.checksum(),
            "shapes": self.formats,
            "counts": self.counts,
            "feedback": None if self.kind == "supervised" else self.kind,
        }
        if self.has_images:
            record["images_checksum"] = self.cache_entry.images.checksum()
        if self.teacher:
            record["answers_checksum"] = self.teacher.checksums[TOKENS]
        return record


def _source_records(sources: list[Source]) -> list[SourceRecord]:
    return [{"name": source.name, "checksum": source.checksum} for source in sources]
