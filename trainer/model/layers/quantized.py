"""Replace a model's linear layers with bitsandbytes' nf4 or int8 layers."""

import logging
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from trainer.model import structure
from trainer.model.layers import nf4_on_cpu
from trainer.model.loading import deferred, formats, towers

if TYPE_CHECKING:
    from bitsandbytes.nn import Linear4bit, Linear8bitLt

INT8_OUTLIER_THRESHOLD = 6.0  # LLM.int8()'s.


def silence_int8_warnings() -> None:
    """bitsandbytes warns of a cast on each call of an int8 layer."""
    logging.getLogger("bitsandbytes.autograd._functions").setLevel(logging.ERROR)


def linears(model: PreTrainedModel) -> list[str]:
    """The layers to quantize: not the head, a tower's, or those that are protected, tied or kept in fp32."""
    head_name = structure.name_of(model, model.get_output_embeddings() or model)
    skipped_prefixes = tuple(
        f"{name}." for name in (head_name, *structure.protected_modules(model), *towers.for_images(model))
    )
    tied_weights = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
    fp32_suffixes = (*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ()))
    return [
        name
        for name, layer in model.named_modules()
        if type(layer) in structure.LINEAR
        and not f"{name}.".startswith(skipped_prefixes)
        and f"{name}.weight" not in tied_weights
        and not name.endswith(fp32_suffixes)
    ]


def format_of(stored: Tensor) -> str | None:
    """The bitsandbytes format that a tensor has in its file, if any."""
    decode = getattr(getattr(stored, "read_values", None), "func", None)
    if decode is formats.from_4bit:
        return "nf4"
    if decode is formats.from_int8:
        return "int8"
    return None


def _stored_parts(stored: Any) -> tuple[Any, ...]:
    """The codes and the scales of a tensor that is quantized in its file."""
    return stored.read_values.args


def layer_for(
    original: nn.Linear | Conv1D, stored: Tensor, quantize: str, dtype: torch.dtype, device: torch.device | str
) -> "Linear4bit | Linear8bitLt":
    """Make the layer that replaces `original`. A weight that is `stored` in this format keeps its codes."""
    make_layer = _nf4_layer if quantize == "nf4" else _int8_layer
    layer = make_layer(original, stored, dtype, device)
    layer.bias = original.bias
    layer.source_cls = type(original)
    return layer


def _weight(original: nn.Linear | Conv1D, stored: Tensor, dtype: torch.dtype) -> Tensor:
    """[outputs, inputs]. Conv1D stores it transposed, unless bitsandbytes wrote the file."""
    weight = deferred.values(stored).to(dtype)
    if isinstance(original, nn.Linear) or format_of(stored):
        return weight
    return weight.T


def _nf4_layer(
    original: nn.Linear | Conv1D, stored: Tensor, dtype: torch.dtype, device: torch.device | str
) -> "Linear4bit":
    from bitsandbytes.nn import Linear4bit, Params4bit

    nf4_on_cpu.mend()
    inputs, outputs = structure.features(original)
    layer = Linear4bit(
        inputs, outputs, bias=False, compute_dtype=dtype, compress_statistics=True, quant_type="nf4", device="meta"
    )
    layer.support_avx512bf16_for_cpu = False  # Otherwise evaluating repacks the weights and changes training.
    if format_of(stored) == "nf4":
        codes, state = _stored_parts(stored)
        layer.weight = Params4bit.from_prequantized(
            codes, dict(state), requires_grad=False, device=device, module=layer
        )
    else:
        weight = _weight(original, stored, dtype)
        layer.weight = Params4bit(weight, requires_grad=False, quant_type="nf4", module=layer).to(device)
    return layer


def _int8_layer(
    original: nn.Linear | Conv1D, stored: Tensor, dtype: torch.dtype, device: torch.device | str
) -> "Linear8bitLt":
    from bitsandbytes.nn import Int8Params, Linear8bitLt

    silence_int8_warnings()
    inputs, outputs = structure.features(original)
    layer = Linear8bitLt(
        inputs, outputs, bias=False, has_fp16_weights=False, threshold=INT8_OUTLIER_THRESHOLD, device="meta"
    )
    if format_of(stored) == "int8":
        codes, scales = (part.to(device, copy=True) for part in _stored_parts(stored))
        layer.weight = Int8Params(codes, requires_grad=False, has_fp16_weights=False, CB=codes, SCB=scales.float())
    else:
        weight = _weight(original, stored, dtype)
        layer.weight = Int8Params(weight, requires_grad=False, has_fp16_weights=False).to(device)
    _add_int8_workarounds(layer)
    return layer


def _add_int8_workarounds(layer: "Linear8bitLt") -> None:
    input_shape = torch.Size()

    def before(_layer: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        """bitsandbytes takes at most three dimensions, and DeepSeek and Gemma 3n pass four."""
        nonlocal input_shape
        x = inputs[0]
        input_shape = x.shape
        return x.flatten(0, -2) if x.ndim > 3 else x

    def after(_layer: nn.Module, _inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        # Free the input that bitsandbytes keeps outside activation checkpointing. A frozen layer never reads it.
        for name, nothing in (("A", None), ("tensors", (None, None, None))):  # On a CPU, and on a GPU.
            if hasattr(output.grad_fn, name):
                setattr(output.grad_fn, name, nothing)
        # On a CPU, peft's DoRA copies the weight, and bitsandbytes then takes the layer's scales from that copy.
        layer.weight.SCB = layer.state.SCB
        return output.unflatten(0, input_shape[:-1]) if len(input_shape) > 3 else output

    layer.register_forward_pre_hook(before)
    layer.register_forward_hook(after)
