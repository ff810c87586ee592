"""Layers that compute what the stock ones do, with fewer passes over memory and less kept for the backward pass."""

from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

ADAPTER = "default"


def compute_dtype(inputs: Tensor) -> torch.dtype:
    kind = inputs.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else inputs.dtype


class _LoraProduct(torch.autograd.Function):
    """x W' + s (d A') B', accumulated in place. `d` is x after dropout, or None for x itself."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, d: Tensor | None, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, s: float
    ) -> Tensor:
        rows = x.flatten(0, -2)
        narrow = (rows if d is None else d.flatten(0, -2)) @ a.T
        output = x.new_empty(*x.shape[:-1], len(weight))
        flat = output.view(len(rows), -1)
        torch.mm(rows, weight.T, out=flat) if bias is None else torch.addmm(bias, rows, weight.T, out=flat)
        flat.addmm_(narrow.mul_(s), b.T)
        ctx.save_for_backward(x if d is None else d, weight, a, b, narrow)
        ctx.scale, ctx.dropped = s, d is not None
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        seen, weight, a, b, narrow = ctx.saved_tensors
        upstream = upstream.reshape(-1, len(weight))
        to_narrow = (upstream @ b).mul_(ctx.scale)
        to_x = to_d = None
        if ctx.needs_input_grad[0]:
            to_x = upstream @ weight
            to_d = (to_narrow @ a).view(seen.shape) if ctx.dropped else None
            to_x = (to_x if ctx.dropped else to_x.addmm_(to_narrow, a)).view(seen.shape)
        return to_x, to_d, None, None, to_narrow.T @ seen.flatten(0, -2), (narrow.T @ upstream).T, None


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


def slim(model: nn.Module) -> None:
    """Swap in the lean norms and MLPs, where they give the stock module's output."""
