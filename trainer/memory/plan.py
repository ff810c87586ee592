"""The memory plan: how a run fits in the device's memory, and what it will take."""

from dataclasses import dataclass, replace

import torch
from torch import nn
from transformers import PreTrainedModel

from trainer.distributed.machine import Machine
from trainer.memory import strategy, vision
from trainer.memory.estimate import Device, RunMemory
from trainer.memory.rollouts import SamplingMemory
from trainer.memory.strategy import MICRO_BATCH_TOKENS, USABLE_SHARE, Tier
from trainer.memory.workload import Extremes
from trainer.methods.base import Method, MethodSetup
from trainer.model import structure
from trainer.model.activations.policy import ActivationPolicy
from trainer.model.generation import padded_decoder
from trainer.model.layers import attention, recurrent
from trainer.model.loading.source import ModelSource
from trainer.model.runner import PADDED
from trainer.model.self_tests import probe
from trainer.objectives.base import Objective, RolloutShape
from trainer.runtime import processes, rank_env
from trainer.runtime.numbers import ceil_div
from trainer.settings.commands.finetune import TrainSettings

CPU_LIBRARIES = 0.5e9
CUDA_CONTEXT = 1e9
ASSUMED_MULTIPROCESSORS = 128  # With --device_memory: an RTX 4090's.


@dataclass(frozen=True)
class MemoryPlan:
    """run.json's `plan`. Memory and disk are in bytes."""

    parameters: int
    trainable_parameters: int
    active_parameters: int
    micro_batch_tokens: int
    recompute_layers: int  # In a full micro-batch of ordinary rows.
    largest_micro_batch: int  # In tokens. A row that is longer than `micro_batch_tokens` goes alone.
    tiers: list[Tier]  # By rising size.
    tile_above: int | None
    tokens_saved: float
    device: str
    capacity: int
    memory: dict[str, int]  # The device's, by use.
    host_memory: int
    offloaded: int  # The part of `host_memory` that holds activations.
    host_capacity: int | None  # Unknown with --device_memory.
    length_that_fits: int | None  # If the longest rows don't.
    checkpoint: int
    disk: int
    sampling_batch_size: int | None

    @property
    def device_memory(self) -> int:
        return sum(self.memory.values())

    @property
    def fits_device(self) -> bool:
        return self.device_memory <= self.capacity

    @property
    def fits_host(self) -> bool:
        """Only offloading is held to this: pinned memory can't be swapped out."""
        return not (self.offloaded and self.host_capacity) or self.host_memory <= self.host_capacity

    @property
    def fits(self) -> bool:
        return self.fits_device and self.fits_host

    def policy_for(self, tokens: int) -> ActivationPolicy:
        """The policy of a micro-batch with that many packed tokens."""
        return strategy.policy_for(self.tiers, tokens)

    def chosen_settings(self) -> dict[str, int | None]:
        chosen = {"micro_batch_tokens": self.micro_batch_tokens, "tile_above": self.tile_above}
        if all(tier.policy.recompute_layers == self.recompute_layers for tier in self.tiers):
            chosen["recompute_layers"] = self.recompute_layers
        if self.sampling_batch_size:
            chosen["sampling_batch_size"] = self.sampling_batch_size
        return chosen


def make(
    method: type[Method],
    setup: MethodSetup,
    objective: Objective[TrainSettings],
    meta_model: PreTrainedModel,
    source: ModelSource,
    machine: Machine,
    ranks: int,
) -> MemoryPlan:
    settings = setup.settings
    device = _device(settings, machine, meta_model)
    stored_dtype = source.config().dtype or torch.float32
    memory = RunMemory(method, setup, objective, meta_model, stored_dtype, device, settings.counted_ranks(ranks))
    if objective.dataset.has_images:
        memory.reserved |= vision.uses(memory, objective.dataset, source)
    sampling_batch_size = None
    if objective.rollouts:
        sampling_batch_size = _reserve_for_sampling(memory, objective.rollouts, meta_model)

    size = strategy.micro_batch_tokens(memory)
    batches = memory.workload.extremes(size)
    tile_above = strategy.tile_above(memory, batches)
    tiers = strategy.tiers(memory, batches, tile_above)
    heaviest = _heaviest_by_policy(memory, size, tiers)
    plan = MemoryPlan(
        parameters=memory.model.parameters,
        trainable_parameters=memory.weights.trainable,
        active_parameters=memory.weights.active,
        micro_batch_tokens=size,
        recompute_layers=strategy.policy_for(tiers, min(size, batches.tokens)).recompute_layers,
        largest_micro_batch=batches.tokens,
        tiers=tiers,
        tile_above=tile_above,
        tokens_saved=memory.workload.saved_share(size),
        device=device.kind,
        capacity=device.capacity,
        memory=max((memory.on_device(*case) for case in heaviest), key=lambda uses: sum(uses.values())),
        host_memory=max(memory.on_host(*case) for case in heaviest),
        offloaded=max(memory.offloaded(*case) for case in heaviest),
        host_capacity=device.host_capacity,
        length_that_fits=None,
        checkpoint=memory.checkpoint(),
        disk=memory.on_disk(),
        sampling_batch_size=sampling_batch_size,
    )
    if plan.fits:
        return plan
    return replace(plan, length_that_fits=_length_that_fits(memory, size, tiers, objective.rollouts))


def _device(settings: TrainSettings, machine: Machine, meta_model: PreTrainedModel) -> Device:
    backend = _attention_backend(settings, machine, meta_model)
    if settings.device_memory:
        return Device("cuda", int(settings.device_memory * 2**30), CUDA_CONTEXT, backend, ASSUMED_MULTIPROCESSORS)
    if machine.has_gpu:
        multiprocessors = torch.cuda.get_device_properties(machine.device).multi_processor_count
        host_capacity = processes.host_memory() // rank_env.local_world_size()
        return Device("cuda", machine.memory(), CUDA_CONTEXT, backend, multiprocessors, host_capacity)
    return Device("cpu", machine.memory(), CPU_LIBRARIES, backend)


def _attention_backend(settings: TrainSettings, machine: Machine, meta_model: PreTrainedModel) -> str:
    """The back end that a GPU would try first."""
    if probe.padding_reason(meta_model) or _drops_packed_layout(meta_model):
        return PADDED
    if settings.attn_implementation:
        return settings.attn_implementation
    if machine.has_gpu:
        return attention.candidates(machine.device, machine.dtype)[0]
    return "varlen" if machine.dtype == torch.bfloat16 else "sdpa"  # A GPU that has bf16 has flash attention too.


class _BlockReachedError(Exception):
    """Carries out the names of a block's keyword arguments."""


def _drops_packed_layout(meta_model: PreTrainedModel) -> bool:
    """Whether it keeps unknown arguments from its blocks, as Falcon does. Running up to the first needs no weight."""
    block = next(iter(structure.blocks(meta_model).values()), None)
    if block is None or recurrent.layers_of(meta_model):
        return False

    def stop(_block: nn.Module, _args: object, kwargs: dict[str, object]) -> None:
        raise _BlockReachedError(*kwargs)

    embeddings = torch.zeros(1, 2, meta_model.get_input_embeddings().weight.shape[1])
    with block.register_forward_pre_hook(stop, with_kwargs=True), torch.random.fork_rng(devices=[]):
        try:
            meta_model(inputs_embeds=embeddings, use_cache=False, packed_layout=object())
        except _BlockReachedError as reached:
            return "packed_layout" not in reached.args
        except Exception:  # It needs ids or weights, so only the self-test can tell.
            return False
    return False


def _reserve_for_sampling(memory: RunMemory, rollouts: RolloutShape, meta_model: PreTrainedModel) -> int:
    """Return how many prompts to sample for at once. They may take half of what frugal training leaves."""
    copies_prompts = memory.device.attention == PADDED or padded_decoder.needs_transformers_cache(meta_model)
    prompts_per_rank = ceil_div(memory.sampler.batch_size, memory.ranks)
    width = memory.setup.dtype.itemsize
    sampling = SamplingMemory(rollouts, memory.model, width, copies_prompts, memory.device.kind, prompts_per_rank)
    prompts = rollouts.prompts_at_once
    if not prompts:
        batches = memory.workload.extremes(MICRO_BATCH_TOKENS[memory.device.kind].smallest)
        frugal = memory.in_training(batches, ActivationPolicy(recompute_layers=memory.model.layers))
        spare_bytes = USABLE_SHARE * memory.device.capacity - sum(frugal.values())
        prompts = sampling.most_prompts(prompts_per_rank, spare_bytes / 2)
    # This comes on top of training's peak, because an allocator seldom reuses all of either for the other.
    memory.reserved |= sampling.uses(prompts)
    return prompts


def _heaviest_by_policy(memory: RunMemory, size: int, tiers: list[Tier]) -> list[tuple[Extremes, ActivationPolicy]]:
    """The sampled micro-batches that take the most under each policy."""
    lower_bounds = [0, *(tier.tokens for tier in tiers[:-1])]
    heaviest = [
        (memory.workload.extremes(size, above, tier.tokens), tier.policy)
        for above, tier in zip(lower_bounds, tiers, strict=True)
    ]
    return [(batches, policy) for batches, policy in heaviest if batches.tokens]


def _length_that_fits(memory: RunMemory, size: int, tiers: list[Tier], rollouts: RolloutShape | None) -> int | None:
    """The `max_length` with which the run would fit. None if rows that are longer than `size` aren't the cause."""
    batches = memory.workload.extremes(size)
    for share in (USABLE_SHARE, 1.0):
        tokens = max(strategy.most_tokens(memory, batches, tier.policy, share) for tier in tiers)
        completion_tokens = rollouts.completion_tokens if rollouts else 0
        length = tokens // memory.workload.sequences_per_unit - completion_tokens
        if size <= tokens < batches.tokens and length > 0:
            return length
    return None
