"""One training step: a pure function of the weights, the optimizer's state and the step number."""

import math
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from trainer.data.batching.prefix_tree import inputs_of
from trainer.distributed import shards
from trainer.distributed.ranks import Ranks
from trainer.errors import TrainingError
from trainer.inference import scoring
from trainer.inference.scoring import Scoring
from trainer.methods.base import Method
from trainer.model.generation.generator import Generator
from trainer.model.runner import ModelRunner
from trainer.objectives.base import Batch, Unit
from trainer.run.metrics import Line
from trainer.runtime import console
from trainer.training import gradient_sums
from trainer.training.load_balancing import LoadBalancer, metric_dtype
from trainer.training.optimizer import LossScale, Optimizer
from trainer.training.policy import ModelPolicy
from trainer.training.spec import RunSpec

CheckStop = Callable[[], None]  # A collective, which raises on all ranks if any must stop.


class Learner:
    """A model that is ready to train, with its optimizer."""

    def __init__(
        self,
        spec: RunSpec,
        method: Method,
        runner: ModelRunner,
        optimizer: Optimizer,
        ranks: Ranks,
        kernels: tuple[str, ...] | None,
    ) -> None:
        self.spec = spec
        self.settings = spec.settings
        self.objective = spec.objective
        self.method = method
        self.runner = runner
        self.optimizer = optimizer
        self.ranks = ranks
        self.kernels = kernels  # Those that passed their self-test.
        self.generator = Generator.of(runner, spec.dataset.formatter)
        self.is_stopping: Callable[[], bool] = lambda: False  # Whether this rank got a signal.
        max_examples = None if self.settings.packing else self.settings.per_device_train_batch_size
        self.batcher = spec.micro_batcher(runner.forward_path, max_examples)
        self._eval_batcher = spec.micro_batcher(runner.forward_path, self.settings.per_device_eval_batch_size)
        self.example_losses: list[tuple[int, float]] = []  # Of the last step, by digest, if it has plain examples.
        self._noted_idle_ranks = False
        self._starting_weights = {}
        if self.objective.keeps_starting_weights:
            self._starting_weights = {name: value.detach().clone() for name, value in method.parameters.items()}

    def policy(self, check_stop: CheckStop, for_evaluation: bool = False) -> ModelPolicy:
        batcher = self._eval_batcher if for_evaluation else self.batcher
        rollouts = self.objective.rollouts
        return ModelPolicy(
            scoring=Scoring(self.runner, batcher, self.ranks, check_stop),
            generator=self.generator,
            method=self.method,
            completions_at_once=(rollouts.prompts_at_once or 1) * rollouts.completions if rollouts else 1,
            starting_weights=self._starting_weights,
            is_stopping=self.is_stopping,
        )

    def train_step(self, step: int, loss_scale: LossScale | None, check_stop: CheckStop) -> Line:
        """Return the step's metrics. `check_stop` runs before each micro-batch; if it raises, nothing changes."""
        started = time.perf_counter()
        scale = loss_scale.value if loss_scale else 1.0
        self.optimizer.forget(self.method.begin_step(step))
        self.runner.computed_tokens = self.runner.sampled_tokens = 0
        batch = self.objective.batch(step, self.policy(check_stop))
        try:
            balance = LoadBalancer(self.runner, self.settings, self.ranks)
            self.runner.seen_losses = []
            sums = self._read_losses(self._backward(step, batch, scale, balance, check_stop))
            expert_metrics = balance.metrics()
            token_counts = self.runner.computed_tokens, self.runner.sampled_tokens
            *sums, computed_tokens, sampled_tokens = self.ranks.sum_numbers(*sums, *token_counts)
            loss, *means = (total / batch.denominator for total in sums)
            grad_norm = self.optimizer.gradient_norm(scale)
            overflowed = not math.isfinite(grad_norm)
            if not math.isfinite(loss) or (overflowed and scale <= 1):
                raise TrainingError(
                    f"Training diverged at step {step}: the loss is {loss:.4g} and the gradient norm {grad_norm:.4g}. "
                    "Nothing from that step is saved. Lower --learning_rate, or add --warmup_steps. "
                    "In fp16 the model may overflow: give --fp16 false."
                )
            tensor_norms = {}
            if not overflowed:
                tensor_norms = self._tensor_norms(scale)
                self.optimizer.update(step, grad_norm, scale)
        finally:
            self.runner.seen_losses = None
            self.optimizer.clear_gradients()
        if self.settings.flush_allocator:
            self.spec.machine.flush()

        line: Line = {
            "step": step,
            "loss": loss,
            "learning_rate": self.spec.schedule.learning_rate(step),
            "grad_norm": None if overflowed else grad_norm,
            **_token_metrics(batch.units, int(computed_tokens), int(sampled_tokens)),
            "epoch": step / self.spec.sampler.steps_per_epoch,
        }
        if loss_scale:
            line["loss_scale"] = scale
            loss_scale.update(overflowed)
        line |= self.objective.reported(dict(zip(self.objective.metrics, means, strict=True)))
        line |= {**batch.logged, **self.method.metrics(step), **expert_metrics, **tensor_norms}
        return line | {"seconds": time.perf_counter() - started}

    def _backward(self, step: int, batch: Batch, scale: float, balance: LoadBalancer, check_stop: CheckStop) -> Tensor:
        """Fill the gradients, summed over all ranks. Return this rank's sums of the loss and of each metric."""
        settings = self.settings
        parameters = list(self.optimizer.active.values())
        gradients = gradient_sums.class_for(settings, self.method, self.ranks)(self.method, parameters, self.ranks)
        weight = scale / batch.denominator * (self.ranks.size if settings.fsdp else 1)  # FSDP averages over ranks.
        # They stay on the device, to spare a wait per micro-batch.
        sums = torch.zeros(1 + len(self.objective.metrics), dtype=metric_dtype(settings), device=self.runner.device)
        by_rank = self.batcher.split_units([unit.sequences for unit in batch.units], self.ranks.size)
        count = sum(map(len, by_rank))
        if settings.elastic and batch.units and not by_rank[-1]:
            self._note_idle_ranks(step, count)
        micro_batches = [
            [batch.units[index] for index in chosen] for chosen in scoring.micro_batches_of_rank(by_rank, self.ranks)
        ]
        self.runner.expect(self._upcoming(step, micro_batches))
        with self.runner.fastest_matmuls(), gradients.step():
            if count > 1:
                balance.count_step_load(self._seeded(step, micro_batches, check_stop))
            for number, units in enumerate(self._seeded(step, micro_batches, check_stop), 1):
                with gradients.micro_batch(is_last=number == len(micro_batches)):
                    if units:
                        with balance.counting():
                            loss, metrics = self.objective.micro_batch_loss(self.runner, units)
                        _add(sums, (loss, *metrics))
                        (balance.add_loss(loss, batch.denominator) * weight).backward()
                        del loss, metrics  # Free the graph now: custom functions keep tensors on their ctx.
                    elif settings.fsdp:
                        (self.runner.summed_loss(scoring.FILLER) * 0).backward()
                        self.runner.computed_tokens -= 1
        if not batch.units:
            for parameter in parameters:
                parameter.grad = torch.zeros_like(parameter)  # As in TRL, the optimizer's momentum still acts.
        return sums

    def _upcoming(self, step: int, micro_batches: list[list[Unit]]) -> Iterator[np.ndarray]:
        """This rank's sequences. A single rank knows those of the next step too."""
        yield from (unit.sequences[0].ids for units in micro_batches for unit in units)
        if self.ranks.size == 1 and step < self.spec.sampler.steps:
            yield from (self.spec.dataset.train[index].ids for index in self.spec.sampler.examples(step + 1))

    def _read_losses(self, sums: Tensor) -> list[float]:
        """Fetch the sums and the examples' losses in one wait."""
        seen = self.runner.seen_losses or []
        values = torch.cat([sums, *(losses.to(sums.dtype) for _, losses in seen)]).cpu().numpy()
        if self.objective.lowers_cross_entropy:
            examples = [example for of_batch, _ in seen for example in of_batch]
            edges = len(sums) + np.cumsum([0, *(int(example.trained.sum()) for example in examples)])
            losses = [
                (example.digest, float(values[start:end].sum()))
                for example, start, end in zip(examples, edges, edges[1:], strict=False)
                if example is not scoring.FILLER[0]
            ]
            self.example_losses = [entry for of_rank in self.ranks.gather(losses) for entry in of_rank]
        return values[: len(sums)].tolist()

    def _seeded(self, step: int, micro_batches: list[list[Unit]], check_stop: CheckStop) -> Iterator[list[Unit]]:
        """Seed dropout by each micro-batch's place. In an elastic run, that place doesn't depend on the ranks."""
        for number, units in enumerate(micro_batches):
            check_stop()
            place = (self.ranks.rank, number)
            if self.settings.elastic:
                place = (0, number * self.ranks.size + self.ranks.rank)
            torch.manual_seed(int(np.random.SeedSequence([self.settings.seed, step, *place]).generate_state(1)[0]))
            yield units

    def _note_idle_ranks(self, step: int, micro_batches: int) -> None:
        if not self._noted_idle_ranks:
            self._noted_idle_ranks = True
            console.notice(
                f"Step {step} has {micro_batches} micro-batch(es), so some of the {self.ranks.size} workers wait. "
                "An elastic run uses more with a larger --global_batch_size or a lower --micro_batch_tokens."
            )

    def _tensor_norms(self, scale: float) -> dict[str, float]:
        watch = self.settings.wandb_watch
        if not watch:
            return {}
        norms = {}
        for name, parameter in self.optimizer.active.items():
            if watch != "gradients":
                norms[f"parameters/{name}"] = float(shards.whole(parameter.detach().norm()))
            if watch != "parameters" and parameter.grad is not None:
                norms[f"gradients/{name}"] = float(shards.whole(parameter.grad.norm())) / scale
        return norms


def _token_metrics(units: list[Unit], computed_tokens: int, sampled_tokens: int) -> Line:
    sequences = [sequence for unit in units for sequence in unit.sequences]
    input_tokens = sum(len(inputs_of(sequence)) for sequence in sequences)
    line = {
        "tokens": sum(len(sequence.ids) for sequence in sequences),
        "trained_tokens": sum(unit.trained_tokens for unit in units),
        "computed_tokens": computed_tokens,
        "tokens_saved": max(0.0, 1 - computed_tokens / max(1, input_tokens)),
    }
    if sampled_tokens:
        line["sampling_tokens"] = sampled_tokens
    return line


@torch.no_grad()
def _add(sums: Tensor, values: Sequence[Tensor | float]) -> None:
    for total, value in zip(sums, values, strict=True):
        total += value
