"""What weights and activations take, counted from a model's shapes alone."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from trainer.methods import frozen, groups
from trainer.model import adapters, lean, structure
from trainer.settings.commands import TrainSettings

QUANTIZED_BYTES = {"int8": 1.0, "nf4": 0.516}


@dataclass(frozen=True)
class Weights:
    trainable: int  # Parameters that train at some time.
    active: int  # The most that train at once.
    frozen_bytes: float
    head_trains: bool
    head_is_narrow: bool = False


def weights(
    model: Any, settings: TrainSettings, rotates: bool, token_rows: list[int], dtype: torch.dtype, stored: torch.dtype
) -> Weights:
    """Attaches the adapter, if there is one, to the skeleton `model`."""
    total = structure.count(model)
    if rotates:
        rotating = sum(group.size for group in groups.find(model))
        active, rest = min(groups.budget_of(settings), rotating), total - rotating
        packed = (rotating - active) * frozen.BYTES[settings.quantize]
        if settings.train_non_linear_layers:
            return Weights(total, active + rest, packed, head_trains=True)
        narrow = frozen.ends_can_stay_narrow(model, stored, dtype)
        return Weights(rotating, active, packed + rest * (stored if narrow else dtype).itemsize, False, narrow)
    if not settings.use_lora:
        return Weights(total, total, 0, head_trains=True)
    linear = sum(
        layer.weight.numel() for block in structure.blocks(model).values() for layer in _linears(block).values()
    )
    base = (total - linear) * dtype.itemsize + linear * QUANTIZED_BYTES.get(settings.quantize or "", dtype.itemsize)
    plain = settings.model_copy(update={"use_dora": False})  # DoRA measures the weights, and a skeleton has none.
    adapters.attach(model, plain, token_rows, use_lean=False)
    trainable = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    if settings.use_dora:
        trainable += sum(module.out_features for module in model.modules() if hasattr(module, "lora_A"))
    return Weights(
        trainable,
        trainable,
        base,
        head_trains=any(value.requires_grad for value in model.get_output_embeddings().parameters()),
    )


def _linears(block: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in block.named_modules() if isinstance(module, structure.LINEAR)}


def block_activations(
    model: Any, settings: TrainSettings, trained_share: float, dtype: torch.dtype, on_gpu: bool
) -> float:
    """Bytes per token that one block keeps for the backward pass. `trained_share` is of the block's own weights."""
    text, width = model.config.get_text_config(), dtype.itemsize
    hidden = model.get_input_embeddings().weight.shape[1]
    block = max(structure.blocks(model).values(), key=structure.count, default=nn.Identity())
    shapes = {name: structure.features(layer) for name, layer in _linears(block).items()}
    slimmed = {type(lean.replacement(module)) for module in block.modules()} if settings.fused_layers else set()
    norms = sum("Norm" in type(child).__name__ for child in block.children())
    inner = max((inputs for inputs, outputs in shapes.values() if outputs == hidden), default=hidden)
    routed = (
        (getattr(text, "num_experts_per_tok", None) or 0) * 4 * (getattr(text, "moe_intermediate_size", None) or inner)
    )

    # Every projection's output is kept, by attention or the MLP's activation, except the two that rejoin the stream.
    elements = sum(outputs for _, outputs in shapes.values()) - 2 * hidden + hidden + routed
    elements += (
        0 if lean.LeanMLP in slimmed else inner * (4 if getattr(text, "activation_function", "") == "gelu_new" else 1)
    )
    stream = width if settings.use_lora else 4
    kept = norms * hidden * (stream if lean.LeanNorm in slimmed else 4 + 4 * (trained_share == 1))

    # A projection's input is kept only if something there trains.
    shared_inputs = 2 * hidden + inner + hidden * (not on_gpu)
    if not settings.use_lora:
        return kept + width * (elements + trained_share * shared_inputs)
    wanted = settings.lora_target_modules
    adapted = [
        shape
        for name, shape in shapes.items()
        if "all-linear" in wanted or f".{name}".endswith(tuple(f".{end}" for end in wanted))
    ]
    own_inputs, is_lean = (
        sum(inputs for inputs, _ in adapted),
        settings.fused_layers and not (settings.quantize or settings.use_dora),
    )
    if settings.lora_dropout:
        kept += own_inputs * (width + (1 if on_gpu else 4))  # The dropped input, and its mask.
    elif is_lean and {lean.LeanMLP, lean.LeanNorm} <= slimmed:
        elements += hidden * (not on_gpu)
    else:
        elements += min(own_inputs, shared_inputs)
    elements += sum(settings.lora_r + 2 * outputs * settings.use_dora for _, outputs in adapted)
    return kept + width * elements
