"""A model of a run's memory, from shapes alone. It picks the micro-batch and the layers to recompute."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from trainer.data.dataset import Dataset
from trainer.data.sampler import Sampler
from trainer.engine.machine import Machine
from trainer.methods import frozen, groups
from trainer.model import adapters, head, structure
from trainer.settings.commands import TrainSettings
from trainer.settings.request import Request

# The first is where more tokens at once stop paying; below the second, recomputing is the lesser loss.
MICRO_BATCH_TOKENS = {"cpu": (512, 256), "cuda": (16384, 2048)}
USABLE_SHARE = 0.9
LIBRARIES = {"cpu": 0.5e9, "cuda": 3e9}  # Host memory of the process before it loads a model.
CUDA_CONTEXT = 1e9
QUANTIZED_BYTES = {"int8": 1.0, "nf4": 0.516}
OPTIMIZER_BYTES = {"sgd": 0.0, "adamw_8bit": 2.03, "adamw_bnb_8bit": 2.03}


@dataclass(frozen=True)
class Plan:
    parameters: int
    trainable_parameters: int
    active_parameters: int
    micro_batch_tokens: int
    recompute_layers: int
    device: str
    capacity: int
    memory: dict[str, int]  # The device's, by use.
    host_memory: int
    checkpoint: int
    disk: int

    @property
    def device_memory(self) -> int:
        return sum(self.memory.values())


@dataclass(frozen=True)
class _Weights:
    trainable: int
    active: int
    frozen_bytes: float
    largest_active: int
    head_trains: bool


class _Activations:
    """Bytes per token that one block keeps for the backward pass."""

    def __init__(self, model: Any, settings: TrainSettings, rotates: bool, width: int) -> None:
        blocks = list(structure.blocks(model).values())
        text = model.config.get_text_config()
        self.layers, self.hidden, self.vocabulary = (
            len(blocks),
            model.get_input_embeddings().weight.shape[1],
            text.vocab_size,
        )
        block = max(blocks, key=structure.count, default=nn.Identity())
        shapes = [structure.features(module) for module in block.modules() if isinstance(module, structure.LINEAR)]
        norms = sum(
            "Norm" in type(module).__name__ and module.weight.numel() >= self.hidden
            for module in block.modules()
            if getattr(module, "weight", None) is not None
        )
        # Each projection out of the residual stream is kept once; so is what goes into each projection back.
        outward = sum(outputs for inputs, outputs in shapes if inputs == self.hidden) - self.hidden * (
            sum(shape == (self.hidden,) * 2 for shape in shapes) > 0
        )
        inward = sum(inputs for inputs, outputs in shapes if outputs == self.hidden != inputs)
        experts = (
            (getattr(text, "num_experts_per_tok", None) or 0)
            * 4
            * (getattr(text, "moe_intermediate_size", None) or getattr(text, "intermediate_size", 0))
        )
        kept = (
            outward
            + experts
            + 2 * self.hidden
            + inward * (1 if rotates else 2)
            + (0 if rotates else norms * self.hidden)
        )
        if settings.use_lora and (settings.lora_dropout or settings.use_dora):
            kept += 2 * sum(inputs + outputs * settings.use_dora for inputs, outputs in shapes)
        self.block = kept * width + norms * self.hidden * 4
        self.width = width

    def bytes(self, tokens: int, recomputed: int) -> float:
        stored = (self.layers - recomputed + (recomputed > 0)) * self.block + recomputed * self.hidden * 4
        return tokens * (stored + self.block)  # And the gradients of the block at hand.


def make(
    request: Request[TrainSettings],
    machine: Machine,
    ranks: int,
    skeleton: Any,
    config: Any,
    dataset: Dataset,
    sampler: Sampler,
    token_rows: list[int],
) -> Plan:
    settings, rotates = request.settings, request.command == "dyntrain"
    kind = "cuda" if settings.device_memory or machine.has_gpu else "cpu"
    capacity = int(settings.device_memory * 2**30) if settings.device_memory else machine.memory()
    parameters, width = structure.count(skeleton), machine.dtype.itemsize
    stored = config.dtype or torch.float32
    activations = _Activations(skeleton, settings, rotates, width)
    weights = _weights(skeleton, settings, rotates, token_rows, machine.dtype, stored)
    shards = ranks if settings.fsdp else 1
    moments = OPTIMIZER_BYTES.get(settings.optim, 8.0)
    matrix = activations.vocabulary * activations.hidden
    fixed = {
        "libraries": CUDA_CONTEXT if kind == "cuda" else LIBRARIES["cpu"],
        "weights": (weights.frozen_bytes + 4 * weights.active) / shards + (matrix * 2 * width if shards > 1 else 0),
        "gradients": 4 * weights.active / shards,
        "optimizer": moments * weights.active / shards,
    }
    # Under autocast each trained matrix also has a 16-bit copy until the backward pass is done with it.
    copies = 2 * weights.active * (width == 2 and shards == 1)
    head_matrix = 4 * matrix * (weights.head_trains or (rotates and stored.itemsize < width))
    step_tokens = math.ceil(_largest_step(dataset, sampler) / ranks)
    longest = max(dataset.train.longest, dataset.held_out.longest)

    def memory(tokens: int, recomputed: int) -> dict[str, int]:
        computed = max(longest, min(tokens, step_tokens))
        logits = min(computed, head.rows_at_once(activations.vocabulary, kind)) * activations.vocabulary * 4
        varying = {
            "activations": activations.bytes(computed, recomputed) + copies,
            "loss": logits * (1 if kind == "cpu" else 2) + head_matrix,
        }
        return {name: int(value) for name, value in (fixed | varying).items()}

    tokens, recomputed = _choose(
        settings, kind, activations.layers, lambda *choice: sum(memory(*choice).values()) <= USABLE_SHARE * capacity
    )
    usage = memory(tokens, recomputed)
    if kind == "cpu" and not rotates:  # While it loads, the process holds the files as well as the weights.
        usage["loading"] = max(
            0,
            int(
                fixed["libraries"]
                + fixed["weights"]
                + parameters * stored.itemsize * (stored.itemsize != width or bool(settings.quantize))
            )
            - sum(usage.values()),
        )
    masters = 4 * weights.trainable * rotates
    checkpoint = int((4 + moments) * weights.active)
    kept = (
        (settings.save_total_limit or (sampler.steps // settings.save_steps if settings.save_steps else 1))
        + 1
        + settings.load_best_model_at_end
    )
    full_size = parameters * (getattr(torch, settings.save_dtype) if settings.save_dtype else stored).itemsize
    result = 4 * weights.trainable + full_size * settings.save_merged_model if settings.use_lora else full_size
    host = (
        sum(usage.values())
        if kind == "cpu"
        else int(LIBRARIES["cuda"] + 4 * max(matrix, weights.largest_active) + moments * weights.active * rotates)
    )
    disk = kept * (checkpoint + masters) + result
    return Plan(
        parameters, weights.trainable, weights.active, tokens, recomputed, kind, capacity, usage, host, checkpoint, disk
    )


def _largest_step(dataset: Dataset, sampler: Sampler) -> int:
    steps = range(1, min(sampler.steps, sampler.steps_per_epoch, 200) + 1)
    return max(int(np.sum(dataset.train.lengths[sampler.examples(step)])) for step in steps)


def _choose(settings: TrainSettings, kind: str, layers: int, fits: Any) -> tuple[int, int]:
    most, fewest = MICRO_BATCH_TOKENS[kind]
    sizes = (
        [settings.micro_batch_tokens]
        if settings.micro_batch_tokens
        else [most >> shift for shift in range((most // fewest).bit_length())]
    )
    if settings.recompute_layers is not None:
        counts = [settings.recompute_layers]
    elif settings.gradient_checkpointing is not None:
        counts = [layers * settings.gradient_checkpointing]
    else:
        counts = list(range(layers + 1))
    choices = [(tokens, count) for count in counts for tokens in sizes]
    if not settings.micro_batch_tokens:
        choices += [(fewest >> shift, counts[-1]) for shift in (1, 2, 3)]
    return next((choice for choice in choices if fits(*choice)), choices[-1])


def _weights(
    model: Any, settings: TrainSettings, rotates: bool, token_rows: list[int], dtype: torch.dtype, stored: torch.dtype
) -> _Weights:
    total = structure.count(model)
    largest = max(parameter.numel() for parameter in model.parameters())
    if rotates:
        sizes = [group.size for group in groups.find(model)]
        active, rest, trains = (
            min(groups.budget_of(settings), sum(sizes)),
            total - sum(sizes),
            settings.train_non_linear_layers,
        )
        rest_width = stored.itemsize if frozen.ends_can_stay_narrow(model, stored, dtype) else dtype.itemsize
        packed = (sum(sizes) - active) * frozen.BYTES[settings.quantize] + (0 if trains else rest * rest_width)
        return _Weights(sum(sizes) + rest * trains, active + rest * trains, packed, max(sizes), trains)
    if not settings.use_lora:
        return _Weights(total, total, 0, largest, True)
    linear = sum(
        module.weight.numel()
        for block in structure.blocks(model).values()
        for module in block.modules()
        if isinstance(module, structure.LINEAR)
    )
    base = (total - linear) * dtype.itemsize + linear * QUANTIZED_BYTES.get(settings.quantize or "", dtype.itemsize)
    plain = settings.model_copy(update={"use_dora": False})  # DoRA measures the weights, and a skeleton has none.
    adapters.attach(model, plain, token_rows, use_lean=False)
    trainable = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    if settings.use_dora:
        trainable += sum(module.out_features for module in model.modules() if hasattr(module, "lora_A"))
    return _Weights(trainable, trainable, base, 0, bool(settings.lora_modules_to_save))
