"""From settings to training and held-out examples, with an account of every row."""

import copy
import json
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from trainer import console, files, places
from trainer.data import cache, counts, prompts, sources
from trainer.data import tokenizer as tokenizers
from trainer.data.dataset_record import DataRecord, SourceRecord
from trainer.data.encoder import Encoder
from trainer.data.formatter import Formatter, NeedsChatTemplateError
from trainer.data.intake import Intake
from trainer.data.sources import Source
from trainer.data.store import Examples, StoreWriter
from trainer.errors import UsageError
from trainer.settings.groups import DataSettings

# Increment when a release tokenizes the same file differently, so that a refused resume can say why.
READER_VERSION = 2
MOST_NOTES = 10
LIBRARIES = ("transformers", "tokenizers", "charset-normalizer", "openpyxl")
NOT_IN_KEY = {
    "data",
    "dataset_config",
    "dataset_split",
    "dataset_revision",
    "dataset_commits",
    "tokenizer_revision",
    "chat_template",
    "noresize",
    "template_date",
}


class DataError(UsageError):
    """The data files exist, but their rows are invalid."""


@dataclass
class Dataset:
    train: Examples
    held_out: Examples
    formatter: Formatter
    train_sources: list[Source]
    eval_sources: list[Source]
    counts: dict[str, dict[str, Any]]  # For "train", and for "eval" where that has sources of its own.
    shapes: list[str]
    cache_entry: cache.Entry | None = None
    column_names: tuple[str, ...] = ()

    def require_unchanged(self) -> None:
        """Raise if the cached tokens changed. Call this before saving anything computed from them."""
        if self.cache_entry:
            self.cache_entry.require_unchanged()

    @property
    def is_plain_text(self) -> bool:
        return not self.shapes or self.shapes == ["text"]

    def hold_out(self, size: float, seed: int) -> None:
        """Move a count or a share of the examples, chosen by the seed, out of training."""
        total = len(self.train)
        count = int(size) if size >= 1 else max(1, round(size * total))
        if count >= total:
            raise UsageError(f"--val_set_size {size:g} leaves none of the {total} examples to train on. Lower it.")
        chosen = np.zeros(total, dtype=bool)
        chosen[np.random.RandomState(seed).permutation(total)[:count]] = True
        self.train, self.held_out = self.train.select(~chosen), self.train.select(chosen)
        self.counts["train"]["held_out"] = count
        self.count_overlap()

    def count_overlap(self) -> None:
        shared = np.isin(self.held_out.index["digest"], self.train.index["digest"])
        self.counts["train"]["shared_with_eval"] = int(shared.sum())

    def summary(self) -> str:
        titles = {"train": "Data", "eval": "Evaluation data"}
        return "\n".join(counts.summary(titles[side], values) for side, values in self.counts.items())

    def record(self) -> DataRecord:
        def listing(found: list[Source]) -> list[SourceRecord]:
            return [{"name": source.name, "checksum": source.checksum} for source in found]

        return {
            "reader": READER_VERSION,
            "sources": listing(self.train_sources),
            "eval_sources": listing(self.eval_sources),
            "tokens_checksum": self.train.checksum(),
            "held_out_checksum": self.held_out.checksum(),
            "shapes": self.shapes,
            "counts": self.counts,
        }


def prepare(
    tokenizer: Any,
    settings: DataSettings,
    cache_dir: str | None,
    eval_data: tuple[str, ...] = (),
    eval_split: str | None = None,
    usual_splits: tuple[str, ...] = sources.TRAIN_SPLITS,
) -> Dataset:
    """Tokenize the data, or load it from the cache. Sets ChatML on `tokenizer` if chats need a template."""
    train = sources.find(settings.data, settings, settings.dataset_split, usual_splits, cache_dir)
    held_out = sources.find(eval_data, settings, eval_split, sources.EVAL_SPLITS, cache_dir)
    _refuse_unused_hub_flags(settings, train, held_out, eval_split)
    sides = {"train": train, "eval": held_out} if held_out else {"train": train}

    if settings.prompt_template:  # Read once, so that the key and the tokens agree.
        settings = settings.model_copy(update={"prompt_template": json.dumps(prompts.load(settings.prompt_template))})

    def build(folder: Path) -> dict[str, Any]:
        try:
            return _encode(folder, sides, tokenizer, settings)
        except NeedsChatTemplateError:
            tokenizers.adopt_chatml(tokenizer)
            return _encode(folder, sides, tokenizer, settings) | {"adopted_chatml": True}
        finally:  # The cache key used the earlier checksums. A changed file may also explain a parse error.
            for source in train + held_out:
                source.require_unchanged()

    entry = cache.open_entry(places.cache(cache_dir), _key(sides, tokenizer, settings), build)
    examples, meta = entry.examples, copy.deepcopy(entry.meta)
    if meta.get("adopted_chatml"):
        tokenizers.adopt_chatml(tokenizer)
        console.notice("The tokenizer has no chat template, so conversations use ChatML.")
    for note in meta["notes"]:
        console.notice(note)
    boundary = meta["counts"]["train"]["examples"]
    parts = {"train": examples.select(slice(boundary)), "eval": examples.select(slice(boundary, None))}
    for side, values in meta["counts"].items():
        index = parts[side].index
        values["duplicated"] = len(index) - len(np.unique(index["digest"]))
        values["tokens"], values["trained_tokens"] = int(index["length"].sum()), int(index["trained"].sum())
    formatter = Formatter(tokenizer, settings)
    dataset = Dataset(parts["train"], parts["eval"], formatter, train, held_out, meta["counts"], meta["shapes"])
    dataset.cache_entry, dataset.column_names = entry, tuple(meta["columns"])
    dataset.count_overlap()
    return dataset


def _refuse_unused_hub_flags(
    settings: DataSettings, train: list[Source], held_out: list[Source], eval_split: str | None
) -> None:
    checks = (
        ("dataset_split", settings.dataset_split, train),
        ("eval_split", eval_split, held_out),
        ("dataset_config", settings.dataset_config, train + held_out),
        ("dataset_revision", settings.dataset_revision, train + held_out),
    )
    for name, value, found in checks:
        if value and all(source.dataset is None for source in found):
            raise UsageError(f"--{name} can't take effect: the data is plain files, not a hub or saved data set.")


def _key(sides: dict[str, list[Source]], tokenizer: Any, settings: DataSettings) -> str:
    templates = tokenizers.template_sources(tokenizer)
    is_dated = any("strftime_now" in source for source in templates.values())
    chosen = settings.model_dump(mode="json", include=set(DataSettings.model_fields) - NOT_IN_KEY)
    return files.fingerprint(
        {
            "code": [READER_VERSION, cache.code_version(), *map(version, LIBRARIES)],
            # Names count too, because the stored counts cite them.
            "data": {side: [(source.name, source.checksum) for source in found] for side, found in sides.items()},
            "tokenizer": [tokenizer.backend_tokenizer.to_str(), tokenizer.special_tokens_map, templates],
            "settings": chosen,
            "templates": [bool(settings.chat_template), str(settings.template_date) if is_dated else None],
        }
    )


def _encode(folder: Path, sides: dict[str, list[Source]], tokenizer: Any, settings: DataSettings) -> dict[str, Any]:
    encoder = Encoder(Formatter(tokenizer, settings), settings)
    meta: dict[str, Any] = {"counts": {}, "notes": [], "columns": []}
    with StoreWriter(folder) as writer:
        for side, found in sides.items():
            intake, before = Intake(encoder, writer), writer.count
            try:
                intake.take(found)
            except UsageError as error:
                for note in intake.options.notes[-1:]:  # A wrong guess at the encoding may be the cause.
                    console.notice(note)
                raise DataError(str(error)) from None
            meta["counts"][side] = intake.counts.as_dict() | {"examples": writer.count - before}
            if writer.count == before:
                raise _nothing_left(intake, found)
            meta["notes"] += [note for note in _notes(intake) if note not in meta["notes"]]
            meta["columns"] += list(intake.shaper.seen)
            if side == "train":
                meta["shapes"] = sorted(intake.shaper.found)
                intake.shaper.require_mapped_columns()
    return meta


def _notes(intake: Intake) -> list[str]:
    notes = intake.options.notes[:MOST_NOTES]
    if more := len(intake.options.notes) - len(notes):
        notes.append(f"{more:,} more files have such notes.")
    if unread := sorted(intake.shaper.unread)[:50]:
        notes.append(f"These columns are not used: {console.excerpt(', '.join(unread), 400)}")
    if merged_rows := intake.counts.places.get("swallowed"):
        notes.append(
            f"{merged_rows[0]}: a quoted cell spans lines that look like whole rows, and they are read as one. "
            'If its quotes are part of the text, put the cell in "quotes" and double the quotes inside.'
        )
    return notes


def _nothing_left(intake: Intake, found: list[Source]) -> UsageError:
    names = console.excerpt(", ".join(source.name for source in found), 200)
    if length := intake.min_length_needed:
        return UsageError(
            f"No row of {names} has an answer within max_length {intake.encoder.max_length}. "
            f"The shortest needs --max_length {length}."
        )
    if intake.counts.totals["excluded"] == intake.counts.totals["read"]:
        return UsageError(f"--drop_rows drops every row of {names}. Check its values.")
    first = next(iter(intake.counts.places.get("bad", ())), None)
    cause = f"The first unreadable one: {first}." if first else "Each needs an answer or a text that isn't empty."
    return DataError(f"No row of {names} can be used. {cause}")
