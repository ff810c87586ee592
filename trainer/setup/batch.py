"""Resolve the batch size, and which examples each step takes."""

from typing import TypeVar

import numpy as np

from trainer.data import held_out
from trainer.data.batching.mix import MixedSampler
from trainer.data.batching.sampler import ConversationSampler, Sampler
from trainer.data.dataset import Dataset
from trainer.data.tokenization.encoder import block_length
from trainer.errors import UsageError
from trainer.runtime.numbers import ceil_div
from trainer.settings.commands.finetune import TrainSettings
from trainer.settings.request import Request

T = TypeVar("T", bound=TrainSettings)
DEFAULT_BATCH = 8


def implied_size(settings: TrainSettings, ranks: int) -> int:
    per_rank = (settings.per_device_train_batch_size or DEFAULT_BATCH) * (settings.gradient_accumulation_steps or 1)
    return per_rank * settings.counted_ranks(ranks)


def with_global_size(request: Request[T], ranks: int) -> Request[T]:
    """Examples are split by token count, so any global batch size works exactly."""
    settings = request.settings
    ranks = settings.counted_ranks(ranks)
    total = settings.global_batch_size
    accumulation = settings.gradient_accumulation_steps
    if total is None:
        return request.changed(global_batch_size=implied_size(settings, ranks))
    if accumulation is None or "global_batch_size" not in request.given:
        return request
    if settings.per_device_train_batch_size is None:
        return request.changed(per_device_train_batch_size=ceil_div(total, accumulation * ranks))
    if implied_size(settings, ranks) != total:
        raise UsageError(
            f"global_batch_size {total} is not per_device_train_batch_size {settings.per_device_train_batch_size} x "
            f"gradient_accumulation_steps {accumulation} x {ranks} device(s). Leave one of the three out."
        )
    return request


def sampler_for(request: Request[T], dataset: Dataset, ranks: int) -> Sampler:
    """Also counts what the run draws from each source."""
    settings = with_global_size(request, ranks).settings
    rows = dataset.train.rows
    lengths = np.maximum.reduceat(dataset.train.lengths, dataset.train.row_starts)
    row_length = block_length(settings, dataset.position_limit)
    if dataset.shares:
        sizes = [len(np.unique(rows[positions])) for positions in dataset.by_source(dataset.train).values()]
        sampler: Sampler = MixedSampler(lengths, settings, row_length, sizes, dataset.shares)
    else:
        subjects = dataset.train.prompt_hashes[dataset.train.row_starts] & held_out.QUESTION_MASK
        sampler = Sampler(lengths, settings, row_length, subjects if dataset.has_images else None)
    if len(lengths) < len(rows):
        sampler = ConversationSampler(sampler, rows)
    if "sources" in dataset.counts["train"]:
        dataset.count_draws(sampler.uses())
    return sampler
