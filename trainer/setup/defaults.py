"""The rules that choose what the user leaves out. docs/choices.md gives the measurements behind them."""

import math
from typing import Any

from transformers import PretrainedConfig

from trainer.data.answer_format import Classes
from trainer.data.batching.sampler import Sampler
from trainer.objectives.base import Objective
from trainer.settings.commands.finetune import TrainSettings
from trainer.settings.legacy import Legacy
from trainer.training.optimizer import Schedule

MEASURED_WIDTH = 576
MEASURED_LEARNING_RATE = 1e-3
WIDTH_EXPONENT = 0.75
MEASURED_ALPHA = 32
FULL_WEIGHTS_FACTOR = 0.1
WARMUP_RATIO = 0.1
BATCHES = ((2_000, 8), (20_000, 16), (math.inf, 32))  # Up to this many examples, this batch.
EPOCHS = ((1_000, 3), (10_000, 2), (math.inf, 1))
FEWEST_STEPS = 50
MOST_EPOCHS = 10
HELD_OUT_SHARE = 0.1
MOST_HELD_OUT = 500
FEWEST_TO_SPLIT = 10
ELASTIC_ROUNDS = 4  # With fewer micro-batches per rank, ranks idle in the last round.
EVALUATIONS = 8
SAMPLES = 3


def learning_rate(
    config: PretrainedConfig, settings: TrainSettings, objective: type[Objective[Any]], active_share: float = 1.0
) -> float:
    """A wider model takes a lower learning rate, and so does an adapter that is scaled up.

    Weights that train in only `active_share` of the steps take a higher one.
    """
    width = getattr(config.get_text_config(), "hidden_size", MEASURED_WIDTH)
    lr = MEASURED_LEARNING_RATE * min(1.0, MEASURED_WIDTH / width) ** WIDTH_EXPONENT
    adapter = settings.adapter
    if adapter.use_lora:
        alpha = adapter.lora_alpha * (math.sqrt(adapter.lora_r) if adapter.use_rslora else 1)
        lr *= math.sqrt(MEASURED_ALPHA / alpha)
    else:
        lr *= min(1.0, FULL_WEIGHTS_FACTOR / active_share)
    lr *= objective.learning_rate_factor(settings)
    return float(f"{lr:.1g}")


def warmup_ratio(settings: TrainSettings, steps: int) -> float:
    """A warm-up starts at a learning rate of zero, so a single step can't have one."""
    has_none = settings.warmup_steps is not None or settings.lr_scheduler_type == "constant" or steps == 1
    return 0.0 if has_none else WARMUP_RATIO


def schedule(settings: TrainSettings, sampler: Sampler) -> Schedule:
    assert settings.learning_rate is not None
    warmup_steps = settings.warmup_steps or math.ceil(round((settings.warmup_ratio or 0) * sampler.steps, 9))
    cycles = max(2, round(sampler.steps / sampler.steps_per_epoch))  # For `cosine_with_restarts`: one for each epoch.
    if settings.keeps(Legacy.ONE_COSINE_CYCLE):
        cycles = 1
    return Schedule(settings.lr_scheduler_type, settings.learning_rate, warmup_steps, sampler.steps, cycles)


def held_out(examples: int, classes: Classes) -> int:
    """At least a row for each class that can spare one."""
    if examples < FEWEST_TO_SPLIT:
        return 0
    to_cover = (sum(rows > 1 for rows in known.values()) for known in classes.values())
    return max([min(MOST_HELD_OUT, round(HELD_OUT_SHARE * examples)), *to_cover])


def batch(examples: int) -> int:
    return next(size for most, size in BATCHES if examples <= most)


def epochs(examples: int, steps_per_epoch: int) -> int:
    """The best weights are delivered, so a run that is too long costs only time."""
    usual = next(count for most, count in EPOCHS if examples <= most)
    return min(MOST_EPOCHS, max(usual, math.ceil(FEWEST_STEPS / steps_per_epoch)))


def steps_between_evaluations(steps: int) -> int:
    return math.ceil(steps / EVALUATIONS)
