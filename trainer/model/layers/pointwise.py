"""RMSNorm, the gated activation and RoPE, each saving only its inputs. With `fused`, a GPU runs them in Triton."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from trainer.model.layers.matmul import cast
from trainer.model.lora.fused_layers import mark_recomputable


class Activation(NamedTuple):
    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]  # Takes the output's gradient and the input.


# By the name of transformers' class.
ACTIVATIONS = {
    "SiLUActivation": Activation(functional.silu, torch.ops.aten.silu_backward),
    "GELUTanh": Activation(
        partial(functional.gelu, approximate="tanh"),
        partial(torch.ops.aten.gelu_backward, approximate="tanh"),
    ),
}


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, zero_centered: bool, fused: bool) -> Tensor:
    """With `zero_centered`, the scale is 1 + weight, as in Gemma."""
    norm_class = _TritonNorm if fused and x.is_cuda else _EagerNorm
    return _apply(norm_class(epsilon, zero_centered), x, weight)


def gated(gate: Tensor, up: Tensor, activation: str, fused: bool) -> Tensor:
    """activation(gate) * up"""
    gate_class = _TritonGate if fused and gate.is_cuda else _EagerGate
    return _apply(gate_class(activation), gate, up)


def rotated(x: Tensor, cos: Tensor, sin: Tensor, fused: bool) -> Tensor:
    """`x` is [tokens, heads, size]; `cos` and `sin` are [1, tokens, rotated size], with two equal halves."""
    if not torch.is_grad_enabled():
        return _rotate(x, cos, sin, inverse=False, fused=fused)
    return _Rope.apply(x, cos, sin, fused)


def normed_and_rotated(x: Tensor, scales: Tensor, epsilon: float, cos: Tensor, sin: Tensor, fused: bool) -> Tensor:
    """RMSNorm with each head's own `scales`, and then `rotated`. It has no gradient."""
    if fused and x.is_cuda and cos.shape[-1] == x.shape[-1]:
        from trainer.model.kernels import rope

        return rope.rotate(x, cos, sin, False, scales, epsilon)
    normed = _EagerNorm(epsilon, zero_centered=False).forward(x, scales)
    return _rotate(cast(normed, x.dtype), cos, sin, inverse=False, fused=False)


@dataclass(frozen=True)
class _EagerNorm:
    epsilon: float
    zero_centered: bool

    def _inv_rms(self, x: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        return length.square_().div_(x.shape[-1]).add_(self.epsilon).rsqrt_()

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        normed = x * self._inv_rms(x)  # The inverse RMS is fp32, and so is this.
        if self.zero_centered:
            return cast(normed.mul_(1 + weight.float()), x.dtype)
        if weight.dtype == x.dtype:
            return cast(normed, x.dtype).mul_(weight)
        return cast(normed, x.dtype) * weight

    def backward(
        self, needs_grad: tuple[bool, ...], grad_output: Tensor, x: Tensor, weight: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        inv_rms = self._inv_rms(x)
        normed = x * inv_rms
        scale = 1 + weight.float() if self.zero_centered else weight
        grad_normed = (grad_output * scale).float()
        grad_weight = None
        if needs_grad[1]:
            grad_weight = (grad_output * normed).flatten(0, -2).sum(0)
        projection = (grad_normed * normed).sum(-1, keepdim=True)
        grad_x = grad_normed.addcmul_(normed, projection, value=-1 / x.shape[-1]).mul_(inv_rms)
        return cast(grad_x, x.dtype), grad_weight


class _TritonNorm(_EagerNorm):
    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        from trainer.model.kernels import norm

        return norm.forward(x, weight, self.epsilon, self.zero_centered)

    def backward(
        self, needs_grad: tuple[bool, ...], grad_output: Tensor, x: Tensor, weight: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        from trainer.model.kernels import norm

        return norm.backward(grad_output, x, weight, self.epsilon, self.zero_centered, weight_trains=needs_grad[1])


@dataclass(frozen=True)
class _EagerGate:
    activation: str

    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return ACTIVATIONS[self.activation].forward(gate).mul_(up)

    def backward(
        self, _needs_grad: tuple[bool, ...], grad_output: Tensor, gate: Tensor, up: Tensor
    ) -> tuple[Tensor, Tensor]:
        activation = ACTIVATIONS[self.activation]
        grad_gate = activation.backward(grad_output * up, gate)
        grad_up = activation.forward(gate).mul_(grad_output)
        return grad_gate, grad_up


class _TritonGate(_EagerGate):
    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        from trainer.model.kernels import gate as kernel

        return kernel.forward(gate, up, gelu=self.activation == "GELUTanh")

    def backward(
        self, _needs_grad: tuple[bool, ...], grad_output: Tensor, gate: Tensor, up: Tensor
    ) -> tuple[Tensor, Tensor]:
        from trainer.model.kernels import gate as kernel

        return kernel.backward(grad_output, gate, up, gelu=self.activation == "GELUTanh")


class _SaveInputsOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: _EagerNorm | _EagerGate, *inputs: Tensor) -> Tensor:
        ctx.operation = operation
        ctx.save_for_backward(*inputs)
        return operation.forward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.operation.backward(ctx.needs_input_grad[1:], grad_output, *ctx.saved_tensors)


def _apply(operation: _EagerNorm | _EagerGate, *inputs: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return operation.forward(*inputs)
    output = _SaveInputsOnly.apply(operation, *inputs)
    mark_recomputable(output, operation.forward, *inputs)
    return output


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, inverse: bool, fused: bool) -> Tensor:
    if fused and x.is_cuda:
        from trainer.model.kernels import rope

        return rope.rotate(x, cos, sin, inverse)
    rotated_size = cos.shape[-1]
    direction = -1 if inverse else 1
    sin = sin.transpose(0, 1)[..., : rotated_size // 2]
    rotating = x if rotated_size == x.shape[-1] else x[..., :rotated_size]
    first, second = rotating.chunk(2, -1)
    output = rotating * cos.transpose(0, 1)
    output_first, output_second = output.chunk(2, -1)
    output_first.addcmul_(second, sin, value=-direction)
    output_second.addcmul_(first, sin, value=direction)
    if rotating is x:
        return cast(output, x.dtype)
    return torch.cat([output.to(x.dtype), x[..., rotated_size:]], -1)


class _Rope(torch.autograd.Function):
    """A rotation's gradient is the inverse rotation, so `x` needn't be saved."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, fused: bool) -> Tensor:
        ctx.fused = fused
        ctx.save_for_backward(cos, sin)
        return _rotate(x, cos, sin, inverse=False, fused=fused)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _rotate(grad_output, cos, sin, inverse=True, fused=ctx.fused), None, None, None
