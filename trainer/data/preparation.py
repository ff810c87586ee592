"""From settings to a `Dataset`: find the sources, tokenize them or load their cached tokens, and count the result."""

import copy
import itertools
import json
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from trainer.data.batching import mix
from trainer.data.dataset import DataError, Dataset, SourceSpan
from trainer.data.dataset_record import SourceCounts, SplitCounts
from trainer.data.formats.preferences import PREFERENCE_COLUMNS
from trainer.data.images.processor import ImageProcessor
from trainer.data.readers import source_checks, sources, splits
from trainer.data.readers.sources import Source
from trainer.data.readers.splits import Use
from trainer.data.store import cache, kinds, originals
from trainer.data.store.examples import Examples
from trainer.data.store.kinds import PREFERENCE_KINDS, DataKind, LabelledCompletions, Prompts
from trainer.data.store.originals import Originals
from trainer.data.templates import prompt_templates, tokenizer_setup
from trainer.data.templates.formatter import Formatter
from trainer.data.tokenization import cache_entry, cache_key
from trainer.data.tokenization.cache_entry import CacheMeta, EntrySpec
from trainer.errors import UsageError
from trainer.runtime import console
from trainer.settings.groups.data import DataSettings
from trainer.settings.legacy import Legacy
from trainer.storage import paths

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def prepare(
    tokenizer: "PreTrainedTokenizerBase",
    settings: DataSettings,
    cache_dir: str | None,
    eval_data: tuple[str, ...] = (),
    eval_split: str | None = None,
    use: Use = Use.TRAINING,
    keeps_originals: bool = False,
    kind: DataKind = "supervised",
    position_limit: int | None = None,
    images: ImageProcessor | None = None,
) -> Dataset:
    """Tokenize the data, or load it from the cache. Sets ChatML on `tokenizer` if chats need a template."""
    data_sources = sources.find(settings.data, settings, settings.dataset_split, use, cache_dir)
    eval_sources = sources.find(eval_data, settings, eval_split, Use.HOLDING_OUT, cache_dir)
    train_sources = [source for source in data_sources if not source.is_for_validation]
    validation_files = [source for source in data_sources if source.is_for_validation]
    _check_source_flags(settings, train_sources, eval_sources, eval_split)

    weights = getattr(settings, "data_weights", ())
    train_names = _train_source_names(train_sources, len(weights))
    shares = mix.read_weights(weights, list(dict.fromkeys(train_names))) if weights else []

    reads_training_rows = all(source.wanted == splits.FOR_TRAINING for source in train_sources)
    spec = EntrySpec(
        kind=kind,
        settings=_with_prompt_template_text(settings),
        train_sources=train_sources,
        eval_sources=eval_sources or validation_files,
        uses_validation_rows=reads_training_rows and not eval_sources,
        keeps_originals=keeps_originals or kind == "prompts",
        position_limit=position_limit,
        images=images,
    )
    entry, meta = _open_entry(spec, tokenizer, cache_dir, data_sources + eval_sources)
    if images and not len(entry.images) and settings.dataset_type != "text":
        source_checks.refuse_unread_images(data_sources + eval_sources)
    examples = kinds.view(kind, entry.examples, entry.folder)
    train_count = meta.counts["train"]["examples"]
    has_originals = (entry.folder / originals.FILE).exists()
    dataset = Dataset(
        kind=kind,
        train=examples.select(slice(train_count)),
        held_out=examples.select(slice(train_count, None)),
        formatter=Formatter(tokenizer, spec.settings, images),
        formats=meta.formats,
        cache_entry=entry,
        originals=Originals(entry.folder, entry.examples) if has_originals else None,
        train_sources=data_sources,
        eval_sources=eval_sources,
        counts=meta.counts,
        column_names=tuple(meta.column_names),
        shares=shares,
        position_limit=position_limit,
        answers=meta.answers,
        labels=meta.labels,
        spellings=meta.spellings,
        prompt_columns=meta.prompt_columns,
    )
    if not eval_sources:
        _use_or_drop_validation_rows(dataset, settings)
    _count_split(dataset, "train", train_names, meta)
    if len(dataset.held_out):
        _count_split(dataset, "eval", mix.source_names(meta.source_names["eval"]), meta)
    dataset.count_overlap()
    if shares:
        _require_examples_of_every_source(dataset)
    return dataset


def prepare_any(
    tokenizer: "PreTrainedTokenizerBase", settings: DataSettings, cache_dir: str | None, **options: Any
) -> Dataset:
    """As `prepare`, but rows that turn out to be preference data are read as that."""
    prepare_as = partial(prepare, tokenizer, settings, cache_dir, **options)
    mapped_columns = {entry.partition("=")[0].strip().lower() for entry in settings.columns}
    for kind in PREFERENCE_KINDS:
        if mapped_columns.intersection(PREFERENCE_COLUMNS[kind]):
            return prepare_as(kind=kind)
    try:
        return prepare_as(kind="supervised")
    except DataError as error:
        if not error.actual_kind:
            raise
        return prepare_as(kind=error.actual_kind)


def _check_source_flags(
    settings: DataSettings, train_sources: list[Source], eval_sources: list[Source], eval_split: str | None
) -> None:
    _check_split_name("dataset_split", settings.dataset_split, train_sources)
    _check_split_name("eval_split", eval_split, eval_sources)
    are_plain_files = all(source.dataset is None for source in train_sources + eval_sources)
    for flag in ("dataset_config", "dataset_revision"):
        if are_plain_files and getattr(settings, flag):
            raise UsageError(f"--{flag} can't take effect: the data is plain files, not a hub or saved data set.")
    if settings.sheet and not settings.keeps(Legacy.FIRST_READER):
        source_checks.refuse_shared_sheet(train_sources, eval_sources, settings.sheet, eval_split)


def _check_split_name(flag: str, split: str | None, split_sources: list[Source]) -> None:
    if not split or split == splits.EVERY_ROW or splits.of_name(split, anywhere=True):
        return
    if any(source.dataset is not None or source.sheet for source in split_sources):
        return
    choices = "train, validation, test or all"
    if flag == "eval_split" and any(source.kind == "xlsx" for source in split_sources):
        choices += ", or the name of a sheet"
    raise UsageError(f"--{flag} can't be '{split}' for plain files. Give {choices}.")


def _train_source_names(train_sources: list[Source], weight_count: int) -> list[str]:
    """The files of a folder or a glob share one name, if there is a weight for each entry of `--data`."""
    entries = list(dict.fromkeys(source.entry or source.name for source in train_sources))
    if weight_count != len(entries) or weight_count == len(train_sources):
        return mix.source_names([source.name for source in train_sources])
    names = dict(zip(entries, mix.source_names(entries), strict=True))
    return [names[source.entry or source.name] for source in train_sources]


def _with_prompt_template_text(settings: DataSettings) -> DataSettings:
    """Read the file once, so that the cache key and the tokens agree."""
    if not settings.prompt_template:
        return settings
    text = json.dumps(prompt_templates.load(settings.prompt_template))
    return settings.model_copy(update={"prompt_template": text})


def _open_entry(
    spec: EntrySpec, tokenizer: "PreTrainedTokenizerBase", cache_dir: str | None, all_sources: list[Source]
) -> tuple[cache.CacheEntry, CacheMeta]:
    """Build the entry if it is missing. Either way, the tokenizer and the notices come out the same."""

    def build(folder: Path) -> dict[str, Any]:
        try:
            return asdict(cache_entry.build(folder, spec, tokenizer))
        finally:  # The cache key has the earlier checksums. A changed file may also explain a parse error.
            for source in all_sources:
                source.require_unchanged()

    entry = cache.open_entry(paths.cache(cache_dir), cache_key.of(spec, tokenizer), build)
    meta = CacheMeta(**copy.deepcopy(entry.meta))  # The counts will change, and the entry's checksum covers them.
    if meta.adopted_chatml:
        tokenizer_setup.adopt_chatml(tokenizer)
        console.notice("The tokenizer has no chat template, so conversations use ChatML.")
    for note in meta.notes:
        console.notice(note)
    return entry, meta


def _use_or_drop_validation_rows(dataset: Dataset, settings: DataSettings) -> None:
    """`--val_set_size` replaces the rows that the data marks for validation. They still don't train."""
    if getattr(settings, "val_set_size", None):
        dataset.held_out = dataset.held_out.select(slice(0))
        dataset.counts.pop("eval", None)
    elif len(dataset.held_out):
        console.notice(
            f"The {len(dataset.held_out):,} example(s) that are marked for validation are the held-out set. "
            "--dataset_split all disregards the marks."
        )


def _count_split(dataset: Dataset, split: str, names: list[str], meta: CacheMeta) -> None:
    """Add the counts that come from the stored tokens, and find the span of each source."""
    examples = dataset.train if split == "train" else dataset.held_out
    _count_tokens(dataset.counts[split], examples)
    by_name = _merge_by_name(names, meta.source_counts[split])
    offsets = examples.index["offset"]
    edges = np.append(offsets, offsets[-1] + examples.index["length"][-1])
    trained_tokens = examples.trained_tokens
    spans = []
    start = 0
    for name, source in by_name:
        end = start + source["examples"]
        source["trained_tokens"] = int(trained_tokens[start:end].sum())
        spans.append(SourceSpan(name, int(edges[start]), int(edges[end])))
        start = end
    dataset.source_spans[split] = spans
    if dataset.by_source(examples):
        dataset.counts[split]["sources"] = dict(by_name)


def _count_tokens(counts: SplitCounts, examples: Examples) -> None:
    counts["duplicated"] = len(examples) - len(np.unique(examples.digests))
    if isinstance(examples, Prompts):
        counts["tokens"] = int(examples.index["completion_start"].sum())
        counts["trained_tokens"] = None
        counts["no_reference"] = len(examples) - len(examples.with_references)
        return
    counts["tokens"] = int(examples.lengths.sum())
    counts["trained_tokens"] = int(examples.trained_tokens.sum())
    if isinstance(examples, LabelledCompletions):
        counts["good"] = int(examples.is_good.sum())
        counts["not_good"] = int((~examples.is_good).sum())


def _merge_by_name(names: list[str], counts: list[SourceCounts]) -> list[tuple[str, SourceCounts]]:
    """Add up the counts of neighbouring files that have the same name."""
    merged = []
    for name, group in itertools.groupby(zip(names, counts, strict=True), key=lambda pair: pair[0]):
        total = SourceCounts(read=0, dropped=0, examples=0)
        for _, of_file in group:
            total["read"] += of_file["read"]
            total["dropped"] += of_file["dropped"]
            total["examples"] += of_file["examples"]
        merged.append((name, total))
    return merged


def _require_examples_of_every_source(dataset: Dataset) -> None:
    for span in dataset.source_spans["train"]:
        if span.start == span.end:
            raise DataError(f"No row of {span.name} can be used, so it can't have its share of --data_weights.")
