"""From settings to training and held-out examples, with an account of every row."""

from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from trainer import console, files, places
from trainer.data import cache, counts, prompts, sources
from trainer.data import tokenizer as tokenizers
from trainer.data.encoder import Encoder
from trainer.data.formatter import Formatter, NeedsChatTemplateError
from trainer.data.intake import Intake
from trainer.data.sources import Source
from trainer.data.store import Examples, StoreWriter
from trainer.errors import UsageError
from trainer.settings.groups import DataSettings

NOT_IN_KEY = {
    "data",
    "dataset_config",
    "dataset_split",
    "dataset_revision",
    "chat_template",
    "noresize",
    "template_date",
}


@dataclass
class Dataset:
    train: Examples
    held_out: Examples
    formatter: Formatter
    train_sources: list[Source]
    eval_sources: list[Source]
    counts: dict[str, dict[str, Any]]  # For "train", and for "eval" where that has sources of its own.
    shapes: list[str]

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

    def record(self) -> dict[str, Any]:
        def listing(found: list[Source]) -> list[dict[str, str]]:
            return [{"name": source.name, "checksum": source.checksum} for source in found]

        return {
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
    """Gives `tokenizer` ChatML if the data turns out to need a template."""
    train = sources.find(settings.data, settings, settings.dataset_split, usual_splits, cache_dir)
    held_out = sources.find(eval_data, settings, eval_split, sources.EVAL_SPLITS, cache_dir)
    _refuse_idle_hub_flags(settings, train, held_out, eval_split)
    sides = {"train": train, "eval": held_out} if held_out else {"train": train}

    def build(folder: Path) -> dict[str, Any]:
        try:
            return _encode(folder, sides, tokenizer, settings)
        except NeedsChatTemplateError:
            tokenizers.adopt_chatml(tokenizer)
            return _encode(folder, sides, tokenizer, settings) | {"adopted_chatml": True}

    examples, meta = cache.fetch(places.cache(cache_dir), _key(sides, tokenizer, settings), build)
    if meta.get("adopted_chatml"):
        tokenizers.adopt_chatml(tokenizer)
        console.notice("The tokenizer has no chat template, so conversations use ChatML.")
    if meta["unread"]:
        console.notice(f"These columns are not used: {console.excerpt(', '.join(meta['unread']), 200)}")
    boundary = meta["counts"]["train"]["examples"]
    parts = {"train": examples.select(slice(boundary)), "eval": examples.select(slice(boundary, None))}
    for side, values in meta["counts"].items():
        index = parts[side].index
        values["duplicated"] = len(index) - len(np.unique(index["digest"]))
        values["tokens"], values["trained_tokens"] = int(index["length"].sum()), int(index["trained"].sum())
    formatter = Formatter(tokenizer, settings)
    dataset = Dataset(parts["train"], parts["eval"], formatter, train, held_out, meta["counts"], meta["shapes"])
    dataset.count_overlap()
    return dataset


def _refuse_idle_hub_flags(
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
            "code": [cache.code_version(), version("transformers"), version("tokenizers")],
            # Names count too, because the stored counts cite them.
            "data": {side: [(source.name, source.checksum) for source in found] for side, found in sides.items()},
            "tokenizer": [tokenizer.backend_tokenizer.to_str(), tokenizer.special_tokens_map, templates],
            "settings": chosen
            | {"prompt_template": settings.prompt_template and prompts.load(settings.prompt_template)},
            "templates": [bool(settings.chat_template), str(settings.template_date) if is_dated else None],
        }
    )


def _encode(folder: Path, sides: dict[str, list[Source]], tokenizer: Any, settings: DataSettings) -> dict[str, Any]:
    encoder = Encoder(Formatter(tokenizer, settings), settings)
    meta: dict[str, Any] = {"counts": {}}
    with StoreWriter(folder) as writer:
        for side, found in sides.items():
            intake, before = Intake(encoder, writer), writer.count
            intake.take(found)
            meta["counts"][side] = intake.counts.as_dict() | {"examples": writer.count - before}
            if writer.count == before:
                raise _nothing_left(intake, found)
            if side == "train":
                meta |= {"shapes": sorted(intake.shaper.found), "unread": sorted(intake.shaper.unread)[:50]}
                if absent := set(intake.shaper.renamed) - intake.shaper.read_columns:
                    raise UsageError(f"--columns names '{min(absent)}', which no row has. Check its spelling.")
    return meta


def _nothing_left(intake: Intake, found: list[Source]) -> UsageError:
    names = console.excerpt(", ".join(source.name for source in found), 200)
    if length := intake.length_that_would_do:
        return UsageError(
            f"No row of {names} has an answer within max_length {intake.encoder.max_length}. "
            f"The shortest needs --max_length {length}."
        )
    first = next(iter(intake.counts.places.get("bad", ())), None)
    cause = f"The first unreadable one: {first}." if first else "Each needs an answer or a text that isn't empty."
    return UsageError(f"No row of {names} can be used. {cause}")
