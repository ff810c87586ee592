"""Layers that compute what the stock ones do, with fewer passes over memory and less kept for the backward pass.

A norm's output and an MLP's gated product are cheap to make again from tensors that are kept anyway. They carry a
`remake` attribute that says how, and an adapter keeps that in place of the tensor.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn import functional
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

ADAPTER = "default"
# For each activation: the function, and its input's gradient from its output's.
ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    "SiLUActivation": (functional.silu, torch.ops.aten.silu_backward),
    "GELUTanh": (
        partial(functional.gelu, approximate="tanh"),
        partial(torch.ops.aten.gelu_backward, approximate="tanh"),
    ),
}


def compute_dtype(inputs: Tensor) -> torch.dtype:
    kind = inputs.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else inputs.dtype


def _remakeable(output: Tensor, make: Callable[..., Tensor], *ingredients: Tensor) -> Tensor:
    output.remake = make, tuple(ingredient.detach() for ingredient in ingredients)  # type: ignore[attr-defined]
    return output


class _LoraProduct(torch.autograd.Function):
    """x W' + s (d A') B', accumulated in place. `d` is x after dropout, or None for x itself."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, d: Tensor | None, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, s: float
    ) -> Tensor:
        rows, seen = x.flatten(0, -2), x if d is None else d
        narrow = (seen.flatten(0, -2) @ a.T).mul_(s)
        output = x.new_empty(*x.shape[:-1], len(weight))
        flat = output.view(len(rows), -1)
        torch.mm(rows, weight.T, out=flat) if bias is None else torch.addmm(bias, rows, weight.T, out=flat)
        flat.addmm_(narrow, b.T)
        ctx.make, ingredients = getattr(seen, "remake", (Tensor.detach, (seen,)))
        ctx.save_for_backward(weight, a, b, narrow, *ingredients)
        ctx.scale, ctx.dropped = s, d is not None
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        weight, a, b, narrow, *ingredients = ctx.saved_tensors
        seen, upstream = ctx.make(*ingredients), upstream.reshape(-1, len(weight))
        to_narrow = (upstream @ b).mul_(ctx.scale)
        to_a, to_b = (seen.flatten(0, -2).T @ to_narrow).T, upstream.T @ narrow
        to_x = to_d = None
        if ctx.needs_input_grad[0]:
            to_x = upstream @ weight
            to_d = (to_narrow @ a).view(seen.shape) if ctx.dropped else None
            to_x = (to_x if ctx.dropped else to_x.addmm_(to_narrow, a)).view(seen.shape)
        return to_x, to_d, None, None, to_a, to_b, None


class LeanLora(lora.Linear):
    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        base, dtype = self.base_layer, compute_dtype(x)
        if self.disable_adapters or self.merged or self.lora_variant or base.weight.dtype != dtype:
            return super().forward(x, *args, **kwargs)
        x = x.to(dtype)
        dropped = self.lora_dropout[ADAPTER](x)
        a, b = (matrix[ADAPTER].weight.to(dtype) for matrix in (self.lora_A, self.lora_B))
        return _LoraProduct.apply(
            x, None if dropped is x else dropped, base.weight, base.bias, a, b, self.scaling[ADAPTER]
        )


def _normed(x: Tensor, factor: Tensor, weight: Tensor) -> Tensor:
    unit = (x * factor).to(x.dtype)  # The factor is fp32, and so is this product.
    return unit.mul_(weight) if weight.dtype == x.dtype else unit * weight


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, factor, weight)
        return _normed(x, factor, weight)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        """Includes the path through `factor`, which is a function of `x`."""
        x, factor, weight = ctx.saved_tensors
        unit, to_unit = x * factor, (upstream * weight).float()
        to_weight = (upstream * unit).flatten(0, -2).sum(0).to(weight.dtype) if ctx.needs_input_grad[2] else None
        along = torch.linalg.vecdot(to_unit, unit).unsqueeze(-1)
        return to_unit.addcmul_(unit, along, value=-1 / x.shape[-1]).mul_(factor).to(x.dtype), None, to_weight


class LeanNorm(nn.Module):
    def __init__(self, original: Any) -> None:
        super().__init__()
        self.weight, self.epsilon = original.weight, original.variance_epsilon

    def forward(self, x: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(x.detach(), dim=-1, keepdim=True, dtype=torch.float32)
        factor = length.square_().div_(x.shape[-1]).add_(self.epsilon).rsqrt_()
        return _remakeable(_Norm.apply(x, factor, self.weight), _normed, x, factor, self.weight)


def _gated(activation: str, gate: Tensor, up: Tensor) -> Tensor:
    return ACTIVATIONS[activation][0](gate).mul_(up)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activation: str, gate: Tensor, up: Tensor) -> Tensor:
        ctx.activation = activation
        ctx.save_for_backward(gate, up)
        return _gated(activation, gate, up)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        return None, ACTIVATIONS[ctx.activation][1](upstream * up, gate), _gated(ctx.activation, gate, upstream)


class LeanMLP(nn.Module):
    def __init__(self, original: Any) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = original.gate_proj, original.up_proj, original.down_proj
        self.activation = type(original.act_fn).__name__

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_proj(x), self.up_proj(x)
        return self.down_proj(
            _remakeable(_Gate.apply(self.activation, gate, up), partial(_gated, self.activation), gate, up)
        )


def _computes_as(module: nn.Module, model: type) -> bool:
    """transformers copies these layers from model to model. Equal code is proof that a copy is unchanged."""
    ours, theirs = getattr(type(module).forward, "__code__", None), model.forward.__code__  # type: ignore[attr-defined]
    same = ours and all(getattr(ours, part) == getattr(theirs, part) for part in ("co_code", "co_names", "co_consts"))
    return bool(same) and "forward" not in vars(module)  # accelerate moves tensors between GPUs from there.


def replacement(module: nn.Module) -> nn.Module | None:
    if _computes_as(module, LlamaRMSNorm):
        return LeanNorm(module)
    if _computes_as(module, LlamaMLP) and type(module.act_fn).__name__ in ACTIVATIONS:
        return LeanMLP(module)
    return None


def slim(model: nn.Module) -> None:
    for name, module in list(model.named_modules()):
        if lean := replacement(module):
            owner, _, attribute = name.rpartition(".")
            model.get_submodule(owner).register_module(attribute, lean)
