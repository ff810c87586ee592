"""Layers that compute what the stock ones do, with fewer passes over memory and less kept for the backward pass."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP, LlamaRMSNorm

from trainer.model import attention
from trainer.model.lean_lora import project, remakeable

# For each activation: the function, and its input's gradient from its output's.
ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    "SiLUActivation": (functional.silu, torch.ops.aten.silu_backward),
    "GELUTanh": (
        partial(functional.gelu, approximate="tanh"),
        partial(torch.ops.aten.gelu_backward, approximate="tanh"),
    ),
}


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
        return remakeable(_Norm.apply(x, factor, self.weight), _normed, x, factor, self.weight)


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
        gate, up = project(x, self.gate_proj, self.up_proj)
        return self.down_proj(
            remakeable(_Gate.apply(self.activation, gate, up), partial(_gated, self.activation), gate, up)
        )


def _rotated(x: Tensor, cos: Tensor, first_sin: Tensor, second_sin: Tensor) -> Tensor:
    (first, second), turned = x.chunk(2, -1), x * cos
    turned_first, turned_second = turned.chunk(2, -1)
    turned_first.addcmul_(second, first_sin, value=-1)
    turned_second.addcmul_(first, second_sin)
    return turned.to(x.dtype)


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(x, cos, *sin.chunk(2, -1))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors  # The transpose turns the other way.
        return _rotated(upstream, cos, *reversed((-sin).chunk(2, -1))), None, None


class LeanAttention(LlamaAttention):
    """Takes over the original's state, and leaves all but flat rows to the original's code."""

    def __init__(self, original: Any) -> None:
        self.__dict__.update(vars(original))

    def forward(self, hidden_states: Tensor, position_embeddings: Any = None, **given: Any) -> Any:
        if "flat_layout" not in given:
            return super().forward(hidden_states, position_embeddings, **given)
        projected = project(hidden_states, self.q_proj, self.k_proj, self.v_proj)
        query, key, value = (states.unflatten(-1, (-1, self.head_dim)) for states in projected)
        cos, sin = (angles.unsqueeze(2) for angles in position_embeddings)
        turned = _Rope.apply(query, cos, sin), _Rope.apply(key, cos, sin), value
        query, key, value = (states.transpose(1, 2) for states in turned)
        dropout = self.attention_dropout if self.training else 0.0
        output, _ = attention.attend(self, query, key, value, dropout=dropout, scaling=self.scaling, **given)
        return self.o_proj(output.flatten(2)), None


def _computes_as(module: nn.Module, model: type) -> bool:
    """transformers copies these layers from model to model. Equal code is proof that a copy is unchanged."""
    ours, theirs = getattr(type(module).forward, "__code__", None), model.forward.__code__  # type: ignore[attr-defined]
    same = ours and all(getattr(ours, part) == getattr(theirs, part) for part in ("co_code", "co_names", "co_consts"))
    return bool(same)


def replacement(module: nn.Module) -> nn.Module | None:
    if "forward" in vars(module):  # accelerate moves tensors between GPUs from there.
        return None
    if _computes_as(module, LlamaRMSNorm):
        return LeanNorm(module)
    if _computes_as(module, LlamaMLP) and type(module.act_fn).__name__ in ACTIVATIONS:
        return LeanMLP(module)
    if type(module) is LlamaAttention:
        return LeanAttention(module)
    return None


def slim(model: nn.Module, spared_classes: Collection[str] = ()) -> None:
    for name, module in list(model.named_modules()):
        if type(module).__name__ not in spared_classes and (lean := replacement(module)):
            owner, _, attribute = name.rpartition(".")
            model.get_submodule(owner).register_module(attribute, lean)
