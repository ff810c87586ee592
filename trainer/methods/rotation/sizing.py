"""Size a rotating run: its default budget and interval, and the weights that it holds."""

import math
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from trainer.errors import UsageError
from trainer.methods.base import WeightFootprint
from trainer.methods.rotation.groups import find_groups
from trainer.methods.rotation.layers import embeddings_can_stay_half
from trainer.methods.rotation.schedule import RotationSchedule
from trainer.model import structure
from trainer.model.layers import compressed
from trainer.runtime import console
from trainer.settings.commands.dyntrain import DyntrainSettings
from trainer.settings.legacy import Legacy

DEFAULT_SHARE = 0.1
DEFAULT_INTERVAL = 10
MAX_SIMULATED_INTERVALS = 50  # For longer runs, the plan assumes a full budget and backward through every layer.
MAX_TRAINED_SHARE = 0.999  # The plan takes a share of 1 to mean that norms and embeddings train too.


def budget_of(settings: DyntrainSettings) -> int:
    """The most rotating parameters that may train at once."""
    assert settings.max_instant_params
    return round(settings.max_instant_params * 1e6)


def quantizes_experts(settings: DyntrainSettings) -> bool:
    return bool(settings.quantize) and not settings.keeps(Legacy.UNQUANTIZED_EXPERTS)


def choose(meta_model: PreTrainedModel, settings: DyntrainSettings, steps: int) -> dict[str, float]:
    """Return the rotation settings, with the unset ones filled in."""
    sizes = [group.size for group in find_groups(meta_model)]
    budget = _choose_budget(sizes, settings)
    intervals = RotationSchedule(sizes, budget, settings.churn_percent, settings.seed).cycle_length()
    interval_steps = settings.reshuffle_steps or max(1, min(DEFAULT_INTERVAL, steps // intervals))
    cycle_steps = (intervals - 1) * interval_steps + 1
    if cycle_steps > steps:
        console.notice(
            f"The run is too short for a full cycle, which takes {cycle_steps} steps: in {steps}, some weights never "
            "train. Lower --reshuffle_steps, raise --max_instant_params, or train for longer."
        )
    warmup = settings.rotation_warmup_steps
    if warmup is None:
        warmup = max(1, interval_steps // 10)
    return {"max_instant_params": budget / 1e6, "reshuffle_steps": interval_steps, "rotation_warmup_steps": warmup}


def _choose_budget(sizes: list[int], settings: DyntrainSettings) -> int:
    largest = max(sizes)
    if not settings.max_instant_params:
        return max(largest, math.ceil(DEFAULT_SHARE * sum(sizes)))
    if budget_of(settings) < largest:
        millions = f"{largest / 1e6:.6f}".rstrip("0").rstrip(".")
        raise UsageError(
            f"--max_instant_params {settings.max_instant_params:g} is below the model's largest group. "
            f"The least that works is {millions}."
        )
    return budget_of(settings)


def footprints(
    meta_model: PreTrainedModel, settings: DyntrainSettings, steps: int, compute: torch.dtype, stored: torch.dtype
) -> list[WeightFootprint]:
    """One for each distinct interval. "The rest" is what doesn't rotate: embeddings, head and norms."""
    sizes = [group.size for group in find_groups(meta_model)]
    rotating = sum(sizes)
    rest = structure.parameter_count(meta_model) - rotating
    rest_trains = settings.train_non_linear_layers
    rest_is_half = not rest_trains and embeddings_can_stay_half(meta_model, stored, compute)
    trained_rest = rest if rest_trains else 0
    frozen_rest_bytes = (rest - trained_rest) * (stored if rest_is_half else compute).itemsize
    frozen_width = _frozen_width(meta_model, settings, rotating, compute)
    return [
        WeightFootprint(
            trainable=rotating + trained_rest,
            active=interval.active + trained_rest,
            frozen_bytes=(rotating - interval.active) * frozen_width + frozen_rest_bytes,
            head_trains=rest_trains,
            head_is_half=rest_is_half,
            embeddings_train=rest_trains,
            trained_share=min(MAX_TRAINED_SHARE, interval.active / rotating / interval.depth),
            depth=interval.depth,
            without_state=interval.without_state,
            bytes_on_disk=torch.float32.itemsize * (rotating + trained_rest),
        )
        for interval in _interval_sizes(sizes, settings, steps)
    ]


def _frozen_width(meta_model: PreTrainedModel, settings: DyntrainSettings, rotating: int, dtype: torch.dtype) -> float:
    """The mean bytes of a rotating parameter while it is frozen."""
    expert_share = sum(stack.numel() for stack in structure.expert_stacks(meta_model).values()) / rotating
    expert_width = compressed.STACK_BYTES[str(settings.quantize)] if quantizes_experts(settings) else dtype.itemsize
    return (1 - expert_share) * compressed.BYTES[settings.quantize] + expert_share * expert_width


@dataclass(frozen=True)
class _IntervalSize:
    """The rotating parameters that train in one interval."""

    active: int
    without_state: int = 0  # Active for a single step, so without optimizer state until its update.
    depth: float = 1.0  # The share of the blocks that the backward pass goes through.


def _interval_sizes(sizes: list[int], settings: DyntrainSettings, steps: int) -> set[_IntervalSize]:
    budget = budget_of(settings)
    interval_steps = settings.reshuffle_steps or 1
    if steps > MAX_SIMULATED_INTERVALS * interval_steps:
        return {_IntervalSize(min(budget, sum(sizes)))}
    schedule = RotationSchedule(sizes, budget, settings.churn_percent, settings.seed)
    intervals = set()
    for interval, start in enumerate(range(0, steps, interval_steps)):
        active_since = schedule.active(interval)
        active = sum(sizes[group] for group in active_since)
        without_state = 0
        if min(interval_steps, steps - start) == 1:
            without_state = sum(sizes[group] for group, since in active_since.items() if since == interval)
        lowest = 0 if settings.train_non_linear_layers else min(active_since)
        intervals.add(_IntervalSize(active, without_state, depth=sum(sizes[lowest:]) / sum(sizes)))
    return intervals
