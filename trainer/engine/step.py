"""One training step: a pure function of the weights, the optimizer's state and the step number."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from trainer.data.prefix_tree import Splitter, inputs_of
from trainer.data.store import Tokens
from trainer.engine import evaluation, sharding
from trainer.engine.job import Job
from trainer.engine.optimizer import LossScale, Optimizer
from trainer.engine.ranks import Ranks
from trainer.errors import TrainingError
from trainer.methods.base import Method
from trainer.model.scorer import Scorer


@dataclass
class Stepper:
    job: Job
    method: Method
    scorer: Scorer
    optimizer: Optimizer
    splitter: Splitter
    ranks: Ranks

    def take(self, step: int, loss_scale: LossScale | None, between: Callable[[], None]) -> dict[str, Any]:
        """Returns the step's metrics. If `between` raises, the step is dropped and nothing has changed."""
        started = time.perf_counter()
        examples = [self.job.dataset.train[index] for index in self.job.sampler.examples(step)]
        trained = sum(int(example.trained.sum()) for example in examples)
        scale = loss_scale.value if loss_scale else 1.0
        self.optimizer.forget(self.method.begin_step(step))
        self.scorer.computed_tokens = 0
        try:
            with self.method.accumulating():
                summed = self._accumulate(step, examples, scale / trained, between)
            if not self.job.settings.fsdp:
                self.ranks.sum_gradients(list(self.optimizer.active.values()))
            summed, computed = self.ranks.sum_numbers(summed, self.scorer.computed_tokens)
            loss, norm = summed / trained, self.optimizer.gradient_norm(scale)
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
        return {
            "step": step,
            "loss": loss,
            "learning_rate": self.optimizer.rate(step),
            "grad_norm": None if overflowed else norm,
            "tokens": sum(len(example.ids) for example in examples),
            "trained_tokens": trained,
            "computed_tokens": int(computed),
            "tokens_saved": max(0.0, 1 - computed / sum(len(inputs_of(example)) for example in examples)),
            "epoch": step / self.job.sampler.steps_per_epoch,
            **({"loss_scale": scale} if loss_scale else {}),
            **self.method.metrics(step),
            **watched,
            "seconds": time.perf_counter() - started,
        }

    def _accumulate(self, step: int, examples: list[Tokens], weight: float, between: Callable[[], None]) -> float:
        sharded = bool(self.job.settings.fsdp)
        summed = torch.zeros((), device=self.scorer.device)  # Read once, so that the host never waits in between.
        for number, chosen in enumerate(evaluation.rounds(self.splitter, examples, self.ranks)):
            between()
            seed = np.random.SeedSequence([self.job.settings.seed, step, self.ranks.rank, number]).generate_state(1)
            torch.manual_seed(int(seed[0]))
            if chosen:
                loss = self.scorer([examples[index] for index in chosen])
                summed += loss.detach()
                (loss * (weight * self.ranks.size if sharded else weight)).backward()  # FSDP averages over ranks.
                del loss  # Free the graph now: custom functions keep tensors on their ctx.
            elif sharded:
                (self.scorer(evaluation.FILLER) * 0).backward()
                self.scorer.computed_tokens -= 1
        return float(summed)

    def _watched(self, scale: float) -> dict[str, float]:
        watch, norms = self.job.settings.wandb_watch, {}
        for name, value in self.optimizer.active.items() if watch else ():
            if watch != "gradients":
                norms[f"parameters/{name}"] = float(sharding.whole(value.detach().norm()))
            if watch != "parameters" and value.grad is not None:
                norms[f"gradients/{name}"] = float(sharding.whole(value.grad.norm())) / scale
        return norms
