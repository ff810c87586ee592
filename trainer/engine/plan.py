"""The plan of a run's memory and disk. It picks the micro-batch and the layers to recompute."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from trainer.data import prefix_tree
from trainer.data.dataset import Dataset
from trainer.data.sampler import Sampler
from trainer.engine import footprint
from trainer.engine.machine import Machine
from trainer.model import head, structure
from trainer.settings.commands import TrainSettings
from trainer.settings.request import Request

# At the first size matrix products run at full speed. Below the second, recomputing is the lesser loss.
MICRO_BATCH_TOKENS = {"cpu": (1024, 256), "cuda": (16384, 2048)}
DOUBLINGS_FOR_SHARING = 2
WORTH_DOUBLING = 0.9  # If it leaves at most this share of the tokens to compute.
SAMPLED_STEPS, SAMPLED_EXAMPLES = 20, 2000
USABLE_SHARE = 0.9
LIBRARIES = {"cpu": 0.5e9, "cuda": 3e9}  # Host memory of the process before it loads a model.
CUDA_CONTEXT = 1e9
HEAP_OVERHEAD = 1.25  # Gaps between the activations on a CPU's heap.
OPTIMIZER_BYTES = {"sgd": 0.0, "adamw_8bit": 2.03, "adamw_bnb_8bit": 2.03}


@dataclass(frozen=True)
class Plan:
    parameters: int
    trainable_parameters: int
    active_parameters: int
    micro_batch_tokens: int
    recompute_layers: int
    tokens_saved: float
    device: str
    capacity: int
    memory: dict[str, int]  # The device's, by use.
    host_memory: int
    checkpoint: int
    disk: int

    @property
    def device_memory(self) -> int:
        return sum(self.memory.values())


class _Sample:
    """The run's first steps, cut into micro-batches of any size."""

    def __init__(self, settings: TrainSettings, dataset: Dataset, sampler: Sampler, ranks: int) -> None:
        self._settings, self._ranks, self._longest = settings, ranks, dataset.train.longest
        first = sampler.examples(1)
        count = min(sampler.steps, SAMPLED_STEPS, max(1, SAMPLED_EXAMPLES // len(first)))
        self._steps = [[dataset.train[index] for index in sampler.examples(step + 1)] for step in range(count)]
        self._is_whole_run = count == sampler.steps
        self.real_tokens = sum(len(example.ids) for step in self._steps for example in step)
        self._sizes: dict[int, list[int]] = {}

    def sizes(self, tokens: int) -> list[int]:
        if tokens not in self._sizes:
            share = self._settings.share_prefixes
            splitter = prefix_tree.Splitter(
                tokens, None if self._settings.packing else self._settings.per_device_train_batch_size, share
            )
            batches = (
                [step[index] for index in batch]
                for step in self._steps
                for rank in splitter.split(step, self._ranks)
                for batch in rank
            )
            self._sizes[tokens] = [len(prefix_tree.flatten(batch, share).ids) for batch in batches]
        return self._sizes[tokens]

    def may_accumulate(self, tokens: int) -> bool:
        """Whether a step may hold a second micro-batch. Any step that wasn't sampled may."""
        return not self._is_whole_run or len(self.sizes(tokens)) > len(self._steps) * self._ranks

    def largest(self, tokens: int) -> int:
        return max(*self.sizes(tokens), 0 if self._is_whole_run else self._longest)


def make(
    request: Request[TrainSettings],
    machine: Machine,
    ranks: int,
    skeleton: Any,
    stored: torch.dtype,
    dataset: Dataset,
    sampler: Sampler,
    token_rows: list[int],
) -> Plan:
    settings, rotates, width = request.settings, request.command == "dyntrain", machine.dtype.itemsize
    on_gpu = bool(settings.device_memory) or machine.has_gpu
    kind = "cuda" if on_gpu else "cpu"
    capacity = int(settings.device_memory * 2**30) if settings.device_memory else machine.memory()
    parameters, layers = structure.count(skeleton), len(structure.blocks(skeleton))
    share_in_blocks = sum(map(structure.count, structure.blocks(skeleton).values())) / parameters
    vocabulary, hidden = skeleton.get_input_embeddings().weight.shape
    trained_share = (
        min(0.999, (settings.max_instant_params or 0) * 1e6 / parameters) if rotates else float(not settings.use_lora)
    )
    block = footprint.block_activations(skeleton, settings, trained_share, machine.dtype, on_gpu)
    weights = footprint.weights(skeleton, settings, rotates, token_rows, machine.dtype, stored)
    shards, moments = ranks if settings.fsdp else 1, OPTIMIZER_BYTES.get(settings.optim, 8.0)
    sample = _Sample(settings, dataset, sampler, ranks)
    fixed = {
        "libraries": CUDA_CONTEXT if on_gpu else LIBRARIES["cpu"],
        "weights": (weights.frozen_bytes + 4 * weights.active) / shards
        + 2 * vocabulary * hidden * width * (shards > 1),
        "gradients": 4 * weights.active / shards,
        "optimizer": moments * weights.active / shards,
    }

    def memory(tokens: int, recomputed: int) -> dict[str, int]:
        computed = sample.largest(tokens)
        blocks = (
            layers - recomputed + (recomputed > 0) + 1
        ) * block  # One more for the gradients of the block at hand.
        activations = computed * (blocks + recomputed * hidden * 4) * (1 if on_gpu else HEAP_OVERHEAD)
        casts = 2 * weights.active * (width == 2 and shards == 1)  # Autocast's copies of the trained matrices.
        accumulates = sample.may_accumulate(tokens)
        if not accumulates and shards == 1:  # The blocks' gradients then take the place of their activations.
            activations -= min(activations, 4 * weights.active * share_in_blocks)
        loss = _loss_memory(weights, computed, vocabulary, hidden, kind, accumulates)
        return {
            name: int(value) for name, value in (fixed | {"activations": activations + casts, "loss": loss}).items()
        }

    def fits(tokens: int, recomputed: int) -> bool:
        return sum(memory(tokens, recomputed).values()) <= USABLE_SHARE * capacity

    tokens, recomputed = _choose(settings, kind, layers, sample, fits)
    usage = memory(tokens, recomputed)
    if not on_gpu and not rotates and shards == 1 and (stored.itemsize != width or settings.quantize):
        while_loading = (
            usage["libraries"] + usage["weights"] + parameters * stored.itemsize
        )  # The files are mapped too.
        usage["loading"] = max(0, while_loading - sum(usage.values()))
    host = (
        LIBRARIES["cuda"] + 4 * vocabulary * hidden + moments * weights.active * rotates
        if on_gpu
        else sum(usage.values())
    )
    checkpoint = int((4 + moments) * weights.active)
    disk = _disk(
        settings, sampler.steps, checkpoint + 4 * weights.trainable * rotates, parameters, weights.trainable, stored
    )
    saved = 1 - sum(sample.sizes(tokens)) / sample.real_tokens
    return Plan(
        parameters,
        weights.trainable,
        weights.active,
        tokens,
        recomputed,
        saved,
        kind,
        capacity,
        usage,
        int(host),
        checkpoint,
        disk,
    )


def _loss_memory(
    weights: footprint.Weights, computed: int, vocabulary: int, hidden: int, kind: str, accumulates: bool
) -> int:
    logits, matrix = 4 * min(computed, head.rows_at_once(vocabulary, kind)) * vocabulary, 4 * vocabulary * hidden
    if kind == "cuda":
        return 2 * logits + matrix * (weights.head_trains + weights.head_is_narrow)
    if not weights.head_trains:
        return 4 * computed * (head.CACHED_VOCABULARY_CHUNK + 4 * hidden)
    return max(logits, matrix) + matrix * accumulates  # The embeddings' gradient comes when the logits are gone.


def _choose(
    settings: TrainSettings, kind: str, layers: int, sample: _Sample, fits: Callable[[int, int], bool]
) -> tuple[int, int]:
    """The fewest recomputed layers that fit, and with those the largest micro-batch that pays."""
    if settings.recompute_layers is not None:
        counts = [settings.recompute_layers]
    elif settings.gradient_checkpointing is not None:
        counts = [layers * settings.gradient_checkpointing]
    else:
        counts = list(range(layers + 1))
    if settings.micro_batch_tokens:
        choices = [(settings.micro_batch_tokens, count) for count in counts]
    else:
        usual, fewest = MICRO_BATCH_TOKENS[kind]
        larger = [usual << doublings for doublings in range(DOUBLINGS_FOR_SHARING + 1)]
        most = next(
            size for size in larger if WORTH_DOUBLING * sum(sample.sizes(size)) <= sum(sample.sizes(larger[-1]))
        )
        sizes = [most >> halvings for halvings in range(int(math.log2(most / fewest)) + 1)]
        choices = [(size, count) for count in counts for size in sizes] + [
            (fewest >> halvings, counts[-1]) for halvings in (1, 2, 3)
        ]
    return next((choice for choice in choices if fits(*choice)), choices[-1])


def _disk(
    settings: TrainSettings, steps: int, checkpoint: int, parameters: int, trainable: int, stored: torch.dtype
) -> int:
    kept = settings.save_total_limit or (steps // settings.save_steps if settings.save_steps else 1)
    whole = parameters * (getattr(torch, settings.save_dtype) if settings.save_dtype else stored).itemsize
    result = 4 * trainable + whole * settings.save_merged_model if settings.use_lora else whole
    return (kept + 1 + settings.load_best_model_at_end) * checkpoint + result  # One more while the next is written.
