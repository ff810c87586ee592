"""What a model is made of, found from its modules and its config rather than from names."""

import inspect
import re
from contextlib import suppress
from functools import cache
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

LINEAR = (nn.Linear, Conv1D)
STACKS = ("gate_up_proj", "up_proj", "down_proj")
ROUTER = re.compile(r"gate|.*router.*|shared_experts?_gate")


def setting(config: Any, name: str) -> Any:
    """A setting of the text model, or None. If it differs from layer to layer, this is the largest."""
    text = config.get_text_config()
    if name not in (getattr(text, "per_layer_attributes", None) or ()):
        return getattr(text, name, None)
    return max(filter(None, (getattr(layer, name, None) for layer in text.per_layer_config)), default=None)


def count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def blocks(model: Any) -> dict[str, nn.Module]:
    """The repeated layers of the decoder, by name, from the input up."""
    decoder = model.get_decoder() if hasattr(model, "get_decoder") else model
    lists = [module for module in decoder.modules() if isinstance(module, nn.ModuleList)]
    # Size alone misleads once the layers' weights are no longer parameters, as in dyntrain.
    of_layers = [stack for stack in lists if len(stack) and hasattr(stack[0], "gradient_checkpointing")]
    stack = max(of_layers or lists, key=count, default=None)
    prefix = next((name for name, module in model.named_modules() if module is stack), "")
    return {f"{prefix}.{index}": block for index, block in enumerate(stack or ())}


def linears(module: nn.Module) -> dict[str, Any]:
    return {name: layer for name, layer in module.named_modules() if isinstance(layer, LINEAR)}


def features(linear: Any) -> tuple[int, int]:
    """Inputs and outputs. GPT-2's Conv1D stores its weight transposed."""
    return (linear.nx, linear.nf) if isinstance(linear, Conv1D) else (linear.in_features, linear.out_features)


def stacks(module: nn.Module) -> list[str]:
    """The names of fused experts' two weights, the first projection first. Each holds a matrix for every expert."""
    found = [name for name in STACKS if getattr(module._parameters.get(name), "ndim", 0) == 3]
    is_known = hasattr(module, "is_transposed") or type(module).__name__ == "Llama4TextExperts"
    return found if is_known and len(found) == 2 else []


def experts(model: Any) -> dict[str, Any]:
    """The modules that hold a layer's routed experts, fused."""
    parts = (part for prefix, block in blocks(model).items() for part in block.named_modules(prefix=prefix))
    return {name: module for name, module in parts if stacks(module)}


def expert_stacks(model: Any) -> dict[str, nn.Parameter]:
    return {f"{name}.{own}": getattr(part, own) for name, part in experts(model).items() for own in stacks(part)}


def experts_per_token(config: Any) -> int:
    names = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k", "moe_top_k")
    found = next(filter(None, (setting(config, name) for name in names)), 1)
    return found if isinstance(found, int) else max(found)


def routers(model: Any) -> dict[str, nn.Module]:
    """The modules beside a layer's experts that weigh them."""
    return {
        f"{owner}.{name}": child
        for prefix, block in blocks(model).items()
        for owner, module in block.named_modules(prefix=prefix)
        if "experts" in module._modules or any(map(stacks, module.children()))
        for name, child in module.named_children()
        if ROUTER.fullmatch(name)
    }


@cache
def _source_code(kind: type) -> str:
    with suppress(OSError, TypeError):
        return inspect.getsource(kind)
    return ""


def _is_plain_product(layer: Any) -> bool:
    if type(layer) in LINEAR or not type(layer).__module__.startswith("transformers.models."):
        return True
    inputs, outputs = features(layer)
    with suppress(RuntimeError, AttributeError, TypeError, IndexError, ValueError):
        return layer(layer.weight.new_zeros(1, 2, inputs)).shape == (1, 2, outputs)
    return False


def delicate(model: Any) -> list[str]:
    """The modules that are neither adapted nor quantized.

    They are the routers, the narrow layers whose matrix the model reads without calling them, and subclasses of
    Linear that compute something else.
    """
    found, hidden = list(routers(model)), model.get_input_embeddings().weight.shape[1]
    for prefix, block in blocks(model).items():
        for name, layer in linears(block).items():
            owner, _, attribute = name.rpartition(".")
            if not _is_plain_product(layer):
                found.append(f"{prefix}.{name}")
            elif 8 * min(features(layer)) <= hidden:
                code = "".join(map(_source_code, type(block.get_submodule(owner)).__mro__[:-2]))
                found += [f"{prefix}.{name}"] * bool(re.search(rf"self\.{attribute}\.weight(?!\.(dtype|device))", code))
    return found


@cache
def _with_overrides(overrides: type, stock: type) -> type:
    return type(stock.__name__, (overrides, stock), {"stock": stock})


def override(module: nn.Module, overrides: type) -> None:
    """Give one module the methods of `overrides`. It keeps its state, its other methods and its class's name."""
    stock: Any = type(module)
    module.__class__ = _with_overrides(overrides, stock)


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
