"""One training step: a pure function of the weights, the optimizer's state and the step number."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from trainer import shards
from trainer.data.prefix_tree import Splitter, inputs_of
from trainer.engine import evaluation
from trainer.engine.balance import Balance
from trainer.engine.job import Job
from trainer.engine.optimizer import LossScale, Optimizer
from trainer.errors import TrainingError, UsageError
from trainer.methods.base import Method
from trainer.model.scorer import Scorer
from trainer.objectives.base import Measure, Objective, Unit
from trainer.ranks import Ranks


@dataclass
class Stepper:
    job: Job
    method: Method
    scorer: Scorer
    optimizer: Optimizer
    splitter: Splitter
    ranks: Ranks
    objective: Objective = field(init=False)

    def __post_init__(self) -> None:
        self.objective = self.job.objective()

    def measure(self, between: Callable[[], None]) -> Measure:
        return partial(evaluation.measure, self.scorer, self.splitter, self.ranks, between)

    def take(self, step: int, loss_scale: LossScale | None, between: Callable[[], None]) -> dict[str, Any]:
        """Take a step and return its metrics. `between` runs before each micro-batch; if it raises, nothing changes."""
        started, units = time.perf_counter(), self.objective.checked_units(step)
        denominator, scale = self.objective.denominator(units), loss_scale.value if loss_scale else 1.0
        if not denominator > 0:
            raise UsageError(
                f"{type(self.objective).__name__}.denominator is {denominator} at step {step}. It must be above 0."
            )
        self.optimizer.forget(self.method.begin_step(step))
        self.scorer.computed_tokens = 0
        units = self.objective.before_step(units, self.measure(between))
        try:
            with self.method.accumulating():
                sums, of_experts = self._accumulate(step, units, scale, denominator, between)
            if not self.job.settings.fsdp:
                self.ranks.sum_gradients(list(self.optimizer.active.values()))
            *sums, computed = self.ranks.sum_numbers(*sums, self.scorer.computed_tokens)
            loss, *measured = (summed / denominator for summed in sums)
            norm = self.optimizer.gradient_norm(scale)
            overflowed = not math.isfinite(norm)
            if not math.isfinite(loss) or (overflowed and (not loss_scale or scale <= 1)):
                raise TrainingError(
                    f"Training diverged at step {step}: the loss is {loss:.4g} and the gradient norm {norm:.4g}. "
                    "Nothing from that step is saved. Lower --learning_rate, add --warmup_steps, or use bf16 for fp16."
                )
            watched = {} if overflowed else self._watched(scale)
            if not overflowed:
                self.optimizer.update(step, norm, scale)
        finally:
            self.optimizer.clear_gradients()
        if loss_scale:
            loss_scale.update(overflowed)
        if self.job.settings.flush_allocator:
            self.job.machine.flush()
        sequences = [sequence for unit in units for sequence in unit.sequences]
        return {
            "step": step,
            "loss": loss,
            "learning_rate": self.optimizer.rate(step),
            "grad_norm": None if overflowed else norm,
            "tokens": sum(len(sequence.ids) for sequence in sequences),
            "trained_tokens": sum(unit.trained_tokens for unit in units),
            "computed_tokens": int(computed),
            "tokens_saved": max(0.0, 1 - computed / sum(len(inputs_of(sequence)) for sequence in sequences)),
            "epoch": step / self.job.sampler.steps_per_epoch,
            **({"loss_scale": scale} if loss_scale else {}),
            **self.objective.reported(dict(zip(self.objective.metrics, measured, strict=True))),
            **self.method.metrics(step),
            **of_experts,
            **watched,
            "seconds": time.perf_counter() - started,
        }

    def _accumulate(
        self, step: int, units: list[Unit], scale: float, denominator: float, between: Callable[[], None]
    ) -> tuple[list[float], dict[str, float]]:
        """This rank's sums of the loss and of each metric, and the step's metrics of any experts."""
        sharded, weight = bool(self.job.settings.fsdp), scale / denominator
        # Sum on the device and read once at the end, to avoid a host sync per micro-batch.
        sums = torch.zeros(1 + len(self.objective.metrics), device=self.scorer.device)
        split = self.splitter.split_units([unit.sequences for unit in units], self.ranks.size)

        def micro_batches() -> Iterator[list[Unit]]:
            for number, chosen in enumerate(evaluation.own_batches(split, self.ranks)):
                between()
                seed = np.random.SeedSequence([self.job.settings.seed, step, self.ranks.rank, number]).generate_state(1)
                torch.manual_seed(int(seed[0]))
                yield [units[index] for index in chosen]

        balance = Balance(self.scorer, self.job.settings, self.ranks)
        if sum(map(len, split)) > 1:
            balance.count_ahead(micro_batches())
        for chosen in micro_batches():
            if chosen:
                with balance.watching():
                    loss, metrics = self.objective.summed(self.scorer, chosen)
                _add(sums, (loss, *metrics))
                loss = balance.added_to(loss, denominator)
                (loss * (weight * self.ranks.size if sharded else weight)).backward()  # FSDP averages over ranks.
                del loss, metrics  # Free the graph now: custom functions keep tensors on their ctx.
            elif sharded:
                (self.scorer(evaluation.FILLER) * 0).backward()
                self.scorer.computed_tokens -= 1
        return sums.tolist(), balance.metrics()

    def _watched(self, scale: float) -> dict[str, float]:
        watch, norms = self.job.settings.wandb_watch, {}
        for name, value in self.optimizer.active.items() if watch else ():
            if watch != "gradients":
                norms[f"parameters/{name}"] = float(shards.whole(value.detach().norm()))
            if watch != "parameters" and value.grad is not None:
                norms[f"gradients/{name}"] = float(shards.whole(value.grad.norm())) / scale
        return norms


@torch.no_grad()
def _add(sums: torch.Tensor, values: Sequence[torch.Tensor | float]) -> None:
    for total, value in zip(sums, values, strict=True):
        total += value
