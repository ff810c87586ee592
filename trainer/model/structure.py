"""What a model is made of, found from its modules and its config rather than from names."""

from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

LINEAR = (nn.Linear, Conv1D)


def count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def blocks(model: Any) -> dict[str, nn.Module]:
    """The repeated layers of the decoder, by name, from the input up."""
    decoder = model.get_decoder() if hasattr(model, "get_decoder") else model
    lists = [module for module in decoder.modules() if isinstance(module, nn.ModuleList)]
    stack = max(lists, key=count, default=None)
    prefix = next((name for name, module in model.named_modules() if module is stack), "")
    return {f"{prefix}.{index}": block for index, block in enumerate(stack or ())}


def linears(module: nn.Module) -> dict[str, Any]:
    return {name: layer for name, layer in module.named_modules() if isinstance(layer, LINEAR)}


def features(linear: Any) -> tuple[int, int]:
    """Inputs and outputs. GPT-2's Conv1D stores its weight transposed."""
    return (linear.nx, linear.nf) if isinstance(linear, Conv1D) else (linear.in_features, linear.out_features)


def name_of(model: nn.Module, wanted: nn.Module) -> str:
    return next(name for name, module in model.named_modules() if module is wanted)


def is_tied(model: Any) -> bool:
    head = model.get_output_embeddings()
    return head is not None and head.weight is model.get_input_embeddings().weight


def position_limit(config: Any) -> int | None:
    text = config.get_text_config()
    limit = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    return limit if limit and limit > 0 else None


def is_rotary(config: Any) -> bool:
    text = config.get_text_config()
    return any(getattr(text, name, None) for name in ("rope_parameters", "rope_theta", "rotary_dim"))


def rope_switch(config: Any) -> int | None:
    """LongRoPE changes every position's angles once any position in the batch passes this."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None
