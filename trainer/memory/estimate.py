"""What a whole run takes, in bytes: one rank's device memory under a given policy, host memory and disk."""

from dataclasses import replace
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from trainer.memory.footprint import FP32, ModelShape
from trainer.memory.peak import ATTENTION_WORKSPACE, CpuStepMemory, GpuStepMemory, StepMemory, Uses
from trainer.memory.workload import Extremes, Workload
from trainer.methods.base import Method, MethodSetup, WeightFootprint
from trainer.model.activations.policy import ActivationPolicy
from trainer.model.layers import recurrent
from trainer.model.runner import PADDED
from trainer.objectives.base import Objective
from trainer.settings.commands.finetune import TrainSettings

CUDA_LIBRARIES = 3e9  # The host memory of a process with a GPU, before it loads a model.


class Device(NamedTuple):
    """The device that is planned for. With --device_memory it needn't be in this machine."""

    kind: str  # "cpu" or "cuda".
    capacity: int
    libraries: float  # What is in use before a model is loaded.
    attention: str  # The back end that the run will try first.
    multiprocessors: int = 0  # A GPU's.
    host_capacity: int | None = None  # A rank's share of the memory beside a GPU, if that is known.

    @property
    def is_gpu(self) -> bool:
        return self.kind == "cuda"


class RunMemory:
    def __init__(
        self,
        method: type[Method],
        setup: MethodSetup,
        objective: Objective[TrainSettings],
        meta_model: PreTrainedModel,
        stored_dtype: torch.dtype,
        device: Device,
        ranks: int,
    ) -> None:
        self.method = method
        self.setup = setup
        self.settings = setup.settings
        self.sampler = objective.sampler
        self.stored_dtype = stored_dtype
        self.device = device
        self.ranks = ranks
        self.shards = ranks if self.settings.fsdp else 1
        # Measure the model first, because `method.weights` may change it.
        self.model = ModelShape.of(meta_model, self.settings, setup.dtype, device.is_gpu)
        self._steps = [self._step(weights) for weights in method.weights(meta_model, setup, stored_dtype)]
        largest_step = max(self._steps, key=lambda step: step.weights.active)
        self.weights = largest_step.weights
        self._optimizer_bytes = largest_step.optimizer_bytes
        rereads_prefixes = recurrent.rereads_prefixes(meta_model, setup.settings.shares_recurrent_states)
        self.workload = Workload(objective, ranks, device.attention == PADDED, rereads_prefixes)
        self._other_models = objective.other_memory()
        self.reserved: Uses = dict(self._other_models.beside)  # On top of every step's peak.
        if objective.keeps_starting_weights:
            self.reserved["reference"] = FP32 * self.weights.trainable
        if self.settings.elastic:
            self.reserved["gradient sum"] = FP32 * self.weights.active

    def _step(self, weights: WeightFootprint) -> StepMemory:
        if self.setup.steps == 1:
            weights = replace(weights, without_state=weights.active)
        if not self.device.is_gpu:
            return CpuStepMemory(self.settings, self.model, weights, self.setup.dtype, self.shards)
        return GpuStepMemory(
            self.settings,
            self.model,
            weights,
            self.setup.dtype,
            self.shards,
            per_segment=self.model.block.attends_per_segment(self.device.attention),
            multiprocessors=self.device.multiprocessors,
            offloads_optimizer=self.method.offloads_optimizer,
        )

    def in_training(self, batches: Extremes, policy: ActivationPolicy) -> dict[str, int]:
        """The device's memory by use, at the largest peak of any kind of step."""
        peaks = [peak for step in self._steps for peak in step.peaks(batches, policy)]
        largest = max(peaks, key=_without_workspace)
        uses = {"libraries": self.device.libraries} | largest | self.reserved
        if self.device.is_gpu:  # It counts for as much as it raises the peak.
            uses[ATTENTION_WORKSPACE] = max(sum(peak.values()) for peak in peaks) - _without_workspace(largest)
        return {use: int(size) for use, size in uses.items()}

    def on_device(self, batches: Extremes, policy: ActivationPolicy) -> dict[str, int]:
        """The same, and whatever more loading takes. No policy can lower that."""
        uses = self.in_training(batches, policy)
        if self._loads_beside_files():
            while_loading = uses["libraries"] + uses["weights"] + self.model.parameters * self.stored_dtype.itemsize
            uses["loading"] = max(0, while_loading - sum(uses.values()))
        for use, size in self._other_models.before.items():
            uses[use] = max(0, uses["libraries"] + size - sum(uses.values()))
        return uses

    def _loads_beside_files(self) -> bool:
        """Whether the mapped files and a converted copy of them are in the device's memory together."""
        if self.device.is_gpu or self.method.maps_weights or self.shards > 1:
            return False
        return bool(self.settings.quantize) or self.stored_dtype.itemsize != self.setup.dtype.itemsize

    def on_host(self, batches: Extremes, policy: ActivationPolicy) -> int:
        if not self.device.is_gpu:
            return sum(self.on_device(batches, policy).values())
        total = CUDA_LIBRARIES + FP32 * self.model.embedding_size + self.offloaded(batches, policy)
        if self.method.offloads_optimizer:
            total += self._optimizer_bytes * self.weights.active
        return int(total)

    def offloaded(self, batches: Extremes, policy: ActivationPolicy) -> int:
        """The pinned host memory that holds the blocks' inputs."""
        return max((step.offloaded(batch, policy) for step in self._steps for batch in batches.trained), default=0)

    def checkpoint(self) -> int:
        """What one checkpoint writes: the active weights and their optimizer state."""
        return int((FP32 + self._optimizer_bytes) * self.weights.active)

    def on_disk(self) -> int:
        return self._most_checkpoints() * (self.checkpoint() + self.weights.bytes_on_disk) + self._result()

    def _most_checkpoints(self) -> int:
        settings = self.settings
        interval = settings.steps_between_saves(self.sampler.steps_per_epoch)
        saves = self.sampler.steps // interval if interval else 1
        count = (settings.save_total_limit or saves) + 1  # One more while the next is written.
        return count + 1 if settings.load_best_model_at_end else count

    def _result(self) -> int:
        settings = self.settings
        dtype = getattr(torch, settings.save_dtype) if settings.save_dtype else self.stored_dtype
        full_model = self.model.parameters * dtype.itemsize
        if not self.method.is_adapter:
            return full_model
        adapter = FP32 * self.weights.trainable
        return adapter + full_model if settings.adapter.save_merged_model else adapter


def _without_workspace(uses: Uses) -> float:
    return sum(uses.values()) - uses.get(ATTENTION_WORKSPACE, 0)
