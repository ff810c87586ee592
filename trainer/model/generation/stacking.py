"""Prepare the weights once for a whole rollout, so that a token takes few and fast matmuls.

Projections that share an input become one matrix. On a CPU the adapter is folded into it, in oneDNN's own layout. On a
GPU it is not, because 16 bits would round a small update away: its A is stacked below the weights, and one more matmul
adds its B. Quantized and sharded layers stay as they are.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.model import structure
from trainer.model.layers import fused, onednn
from trainer.model.layers.fused import FusedAttention, FusedMLP, FusedRMSNorm, Projection, Stacked
from trainer.model.layers.matmul import cast
from trainer.model.lora.fused_layers import ADAPTER, FusedLora
from trainer.model.runner import ModelRunner
from trainer.runtime.numbers import round_up

MOST_COPIED_ON_CPU = 1 << 29  # Parameters. A larger model does without the copy.
USUAL_ROWS = 64
ALIGNMENT = 8  # Tensor cores and flash attention need rows of a multiple of this.


def copied_bytes(parameters: int, on_gpu: bool) -> int:
    """On a GPU, only weights that train are copied. They take less than their gradients, which are freed by then."""
    return 0 if on_gpu or parameters > MOST_COPIED_ON_CPU else 4 * parameters


@contextmanager
def stacked_weights(runner: ModelRunner) -> Iterator[None]:
    """Inside, the weights must not change."""
    model = runner.model
    device = runner.device
    dtype = runner.dtype
    can_pack = dtype == torch.float32 and torch.backends.mkldnn.is_available()
    fits = device.type == "cuda" or (can_pack and copied_bytes(structure.parameter_count(model), on_gpu=False))
    if runner.is_stacked or not fits:
        yield
        return
    with ExitStack() as undo, torch.no_grad():
        prepare = _folded if device.type == "cpu" else partial(_stacked, dtype=dtype, undo=undo)
        for layer in fused.layers(model):
            if isinstance(layer, FusedAttention | FusedMLP) and _can_stack(layer, dtype, folds=device.type == "cpu"):
                inputs, output = layer.projections
                layer.stacked = Stacked(prepare(inputs), prepare([output]), _head_scales(layer))
                undo.callback(setattr, layer, "stacked", None)
        head = model.get_output_embeddings()
        if _is_plain(head) and (device.type == "cpu" or head.weight.dtype != dtype):
            runner.stacked_head = prepare([head])
        runner.is_stacked = True
        undo.callback(vars(runner).update, stacked_head=None, is_stacked=False)
        yield


def _is_plain(layer: nn.Module) -> bool:
    """FSDP's weights are of another class, and accelerate replaces `forward`."""
    return type(layer) is nn.Linear and type(layer.weight) is nn.Parameter and "forward" not in vars(layer)


def _can_stack(layer: FusedAttention | FusedMLP, dtype: torch.dtype, folds: bool) -> bool:
    def is_known(projection: nn.Module) -> bool:
        if not isinstance(projection, FusedLora):
            return _is_plain(projection)
        return projection.can_fuse(dtype) and _is_plain(projection.base_layer) and (folds or not projection.is_dora)

    inputs, output = layer.projections
    has_known_norms = all(isinstance(norm, FusedRMSNorm) for norm in _head_norms(layer))
    return has_known_norms and all(map(is_known, [*inputs, output]))


def _head_norms(layer: FusedAttention | FusedMLP) -> list[FusedRMSNorm]:
    return [layer.q_norm, layer.k_norm] if isinstance(layer, FusedAttention) and layer.has_norms else []


def _head_scales(layer: FusedAttention | FusedMLP) -> Tensor | None:
    if not (isinstance(layer, FusedAttention) and layer.has_norms):
        return None
    scales = [norm.weight.float() + norm.zero_centered for norm in _head_norms(layer)]
    return torch.cat([scale.expand(heads, -1) for scale, heads in zip(scales, layer.head_counts, strict=False)])


def _base(projection: Any) -> nn.Linear:
    return projection.base_layer if isinstance(projection, FusedLora) else projection


def _biases(projections: Sequence[nn.Module]) -> Tensor | None:
    bases = list(map(_base, projections))
    if all(base.bias is None for base in bases):
        return None
    return torch.cat([base.weight.new_zeros(base.out_features) if base.bias is None else base.bias for base in bases])


def _folded(projections: Sequence[nn.Module]) -> Projection:
    weights = [layer.merged_weight() if isinstance(layer, FusedLora) else _base(layer).weight for layer in projections]
    weight = torch.cat(weights) if len(weights) > 1 else weights[0].detach()
    return partial(onednn.linear, weight=onednn.prepack(weight, USUAL_ROWS), bias=_biases(projections))


def _stacked(projections: Sequence[nn.Module], dtype: torch.dtype, undo: ExitStack) -> Projection:
    weights = [_base(layer).weight for layer in projections]
    outputs = sum(map(len, weights))
    adapters = [_adapter(layer) for layer in projections]
    a = torch.cat([a for a, _ in adapters])
    b = torch.block_diag(*(b for _, b in adapters))  # [outputs, the ranks together]
    padding = round_up(len(a), ALIGNMENT) - len(a)
    stack = torch.cat([cast(matrix, dtype) for matrix in (*weights, functional.pad(a, (0, 0, 0, padding)))])
    b = functional.pad(b, (0, padding)).to(dtype)
    bias = _biases(projections)
    if bias is not None:
        bias = functional.pad(bias, (0, len(stack) - outputs)).to(dtype)
    for weight, rows in zip(weights, stack[:outputs].split(list(map(len, weights))), strict=True):
        if not weight.requires_grad and weight.dtype == dtype:  # It lives in the stack meanwhile.
            weight.data = rows
            undo.callback(_own_storage, weight)

    def project(x: Tensor) -> Tensor:
        output, low_rank = functional.linear(x.flatten(0, -2), stack, bias).split([outputs, b.shape[1]], 1)
        if b.numel():
            output.addmm_(low_rank, b.T)
        return output.view(*x.shape[:-1], outputs)

    return project


def _adapter(projection: nn.Module) -> tuple[Tensor, Tensor]:
    """A, and B times the scale, in fp32. Without an adapter, their rank is 0."""
    if not isinstance(projection, FusedLora):
        weight = _base(projection).weight
        return weight[:0].float(), weight[:, :0].float()
    a, b = projection.matrices
    return a.float(), b.float() * projection.scaling[ADAPTER]


def _own_storage(weight: Tensor) -> None:
    weight.data = weight.data.clone()
