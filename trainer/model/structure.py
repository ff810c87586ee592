"""Find a model's parts from its modules and its config, so that a new family needs no table of names."""

import inspect
import re
from contextlib import suppress
from functools import cache
from typing import Any

from torch import nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

LINEAR = (nn.Linear, Conv1D)
STACK_NAMES = ("gate_up_proj", "up_proj", "down_proj")
ROUTER_NAME = re.compile(r"gate|.*router.*|shared_experts?_gate")
TOP_K_NAMES = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k", "moe_top_k")
NARROW = 8  # A narrow layer has at most an eighth of the hidden size on one side.


# The config


def config_value(config: PretrainedConfig, name: str) -> Any:
    """A value of the text model's config, or None. If it differs from layer to layer, this is the largest."""
    text_config = config.get_text_config()
    if name not in (getattr(text_config, "per_layer_attributes", None) or ()):
        return getattr(text_config, name, None)
    by_layer = [getattr(layer, name, None) for layer in text_config.per_layer_config]
    return max(filter(None, by_layer), default=None)


def experts_per_token(config: PretrainedConfig) -> int:
    for name in TOP_K_NAMES:
        if top_k := config_value(config, name):
            return top_k if isinstance(top_k, int) else max(top_k)
    return 1


def position_limit(config: PretrainedConfig) -> int | None:
    text_config = config.get_text_config()
    limit = getattr(text_config, "max_position_embeddings", None) or getattr(text_config, "max_seq_len", None)
    return limit if limit and limit > 0 else None


def is_rotary(config: PretrainedConfig) -> bool:
    text_config = config.get_text_config()
    return any(getattr(text_config, name, None) for name in ("rope_parameters", "rope_theta", "rotary_dim"))


def rope_switch(config: PretrainedConfig) -> int | None:
    """LongRoPE changes every position's angles once any position in the batch passes this."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return None
    return rope.get("original_max_position_embeddings")


def longest_batched(config: PretrainedConfig) -> int | None:
    """Past this, a batch changes a row's result: by LongRoPE, or as Llama 4 counts padding into a query's scale."""
    text_config = config.get_text_config()
    if getattr(text_config, "attn_temperature_tuning", False):
        return text_config.floor_scale - 1
    return rope_switch(config)


# Blocks and linear layers


def parameter_count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def name_of(model: nn.Module, submodule: nn.Module) -> str:
    return next(name for name, module in model.named_modules() if module is submodule)


def is_tied(model: PreTrainedModel) -> bool:
    head = model.get_output_embeddings()
    return head is not None and head.weight is model.get_input_embeddings().weight


def blocks(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The repeated layers of the decoder, by name, from the input up."""
    decoder = model.get_decoder() if hasattr(model, "get_decoder") else model
    lists = [module for module in decoder.modules() if isinstance(module, nn.ModuleList)]
    if not lists:
        return {}
    # Size alone misleads once the layers' weights are no longer parameters, as in dyntrain.
    layer_lists = [modules for modules in lists if len(modules) and hasattr(modules[0], "gradient_checkpointing")]
    layers = max(layer_lists or lists, key=parameter_count)
    prefix = name_of(model, layers)
    return {f"{prefix}.{index}": block for index, block in enumerate(layers)}


def _modules_in_blocks(model: PreTrainedModel) -> dict[str, nn.Module]:
    return {
        name: module for prefix, block in blocks(model).items() for name, module in block.named_modules(prefix=prefix)
    }


def linears(module: nn.Module) -> dict[str, nn.Linear | Conv1D]:
    return {name: layer for name, layer in module.named_modules() if isinstance(layer, LINEAR)}


def features(linear: nn.Linear | Conv1D) -> tuple[int, int]:
    """Inputs and outputs. GPT-2's Conv1D stores its weight transposed."""
    if isinstance(linear, Conv1D):
        return linear.nx, linear.nf
    return linear.in_features, linear.out_features


# Experts. A stack is one parameter that holds a matrix for every expert of a layer.


def stack_names(module: nn.Module) -> list[str]:
    """The names of a module's two stacks, the first projection first. Empty unless it holds fused experts."""
    names = [name for name in STACK_NAMES if getattr(module._parameters.get(name), "ndim", 0) == 3]
    is_known = hasattr(module, "is_transposed") or type(module).__name__ == "Llama4TextExperts"
    return names if is_known and len(names) == 2 else []


def experts(model: PreTrainedModel) -> dict[str, Any]:
    """The modules that hold a layer's routed experts, fused. Their attributes differ by family."""
    return {name: module for name, module in _modules_in_blocks(model).items() if stack_names(module)}


def expert_stacks(model: PreTrainedModel) -> dict[str, nn.Parameter]:
    return {
        f"{prefix}.{name}": getattr(module, name)
        for prefix, module in experts(model).items()
        for name in stack_names(module)
    }


def routers(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The modules beside a layer's experts that weigh them."""
    by_name = {}
    for prefix, module in _modules_in_blocks(model).items():
        has_experts = "experts" in module._modules or any(map(stack_names, module.children()))
        if not has_experts:
            continue
        for name, child in module.named_children():
            if ROUTER_NAME.fullmatch(name):
                by_name[f"{prefix}.{name}"] = child
    return by_name


# Modules to leave as they are


def protected_modules(model: PreTrainedModel) -> list[str]:
    """The modules that are neither adapted nor quantized.

    They are the routers, subclasses of Linear that compute something else, and the narrow layers whose matrix the
    model reads without calling them.
    """
    names = list(routers(model))
    hidden_size = model.get_input_embeddings().weight.shape[1]
    for prefix, block in blocks(model).items():
        for name, layer in linears(block).items():
            is_narrow = NARROW * min(features(layer)) <= hidden_size
            if not _is_matmul(layer) or (is_narrow and _parent_reads_weight(block, name)):
                names.append(f"{prefix}.{name}")
    return names


def _is_matmul(layer: nn.Linear | Conv1D) -> bool:
    if type(layer) in LINEAR or not type(layer).__module__.startswith("transformers.models."):
        return True
    inputs, outputs = features(layer)
    with suppress(RuntimeError, AttributeError, TypeError, IndexError, ValueError):
        return layer(layer.weight.new_zeros(1, 2, inputs)).shape == (1, 2, outputs)
    return False


def _parent_reads_weight(block: nn.Module, layer_name: str) -> bool:
    parent_name, _, attribute = layer_name.rpartition(".")
    classes = type(block.get_submodule(parent_name)).__mro__[:-2]  # Without nn.Module and object.
    code = "".join(map(_source_code, classes))
    return bool(re.search(rf"self\.{attribute}\.weight(?!\.(dtype|device))", code))


@cache
def _source_code(module_class: type) -> str:
    with suppress(OSError, TypeError):
        return inspect.getsource(module_class)
    return ""


# Overriding a module's methods


def override(module: nn.Module, overrides: type) -> None:
    """Give one module the methods of `overrides`. It keeps its state, its other methods and its class's name."""
    original_class: type = type(module)
    module.__class__ = _subclass(overrides, original_class)


@cache
def _subclass(overrides: type, original_class: type) -> type:
    return type(original_class.__name__, (overrides, original_class), {"original_class": original_class})
