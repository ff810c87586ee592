"""LoRA layers that compute what peft's do, in fewer products and without keeping an input that can be remade."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

ADAPTER = "default"


def compute_dtype(inputs: Tensor) -> torch.dtype:
    kind = inputs.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else inputs.dtype


def remakeable(output: Tensor, make: Callable[..., Tensor], *ingredients: Tensor) -> Tensor:
    """An adapter that reads `output` then keeps the ingredients, which are kept anyway, in its place."""
    output.remake = make, tuple(ingredient.detach() for ingredient in ingredients)  # type: ignore[attr-defined]
    return output


class _LoraProducts(torch.autograd.Function):
    """x W' + s (d A') B' for layers that share x, which then is read once for all their A.

    `d` is x after dropout, or None for x itself. `a` stacks each s A, and `layers` lists each W, bias and B.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, d: Tensor | None, a: Tensor, *layers: Any) -> tuple[Tensor, ...]:
        rows, seen, weights, bs = x.flatten(0, -2), x if d is None else d, layers[::3], layers[2::3]
        narrow, outputs = seen.flatten(0, -2) @ a.T, []
        for weight, bias, b, own in zip(weights, layers[1::3], bs, narrow.chunk(len(bs), 1), strict=True):
            outputs.append(x.new_empty(*x.shape[:-1], len(weight)))
            flat = outputs[-1].view(len(rows), -1)
            torch.mm(rows, weight.T, out=flat) if bias is None else torch.addmm(bias, rows, weight.T, out=flat)
            flat.addmm_(own, b.T)
        ctx.make, ingredients = getattr(seen, "remake", (Tensor.detach, (seen,)))
        ctx.save_for_backward(a, narrow, *weights, *bs, *ingredients)
        ctx.dropped = d is not None
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Tensor | None, ...]:
        (a, narrow, *rest), count = ctx.saved_tensors, len(upstreams)
        to_x = to_d = None
        to_narrows, to_layers = [], []
        for upstream, own, weight, b in zip(upstreams, narrow.chunk(count, 1), rest, rest[count:], strict=False):
            flat = upstream.reshape(-1, len(weight))
            to_narrows.append(flat @ b)
            to_layers += [None, None, flat.T @ own]
            if ctx.needs_input_grad[0]:
                to_x = flat @ weight if to_x is None else to_x.addmm_(flat, weight)
        seen, to_narrow = ctx.make(*rest[2 * count :]), torch.cat(to_narrows, 1)
        if to_x is not None:
            to_d = (to_narrow @ a).view(seen.shape) if ctx.dropped else None
            to_x = (to_x if ctx.dropped else to_x.addmm_(to_narrow, a)).view(seen.shape)
        return to_x, to_d, (seen.flatten(0, -2).T @ to_narrow).T, *to_layers


class LeanLora(lora.Linear):
    def is_plain(self, dtype: torch.dtype) -> bool:
        return not (self.disable_adapters or self.merged or self.lora_variant) and self.base_layer.weight.dtype == dtype

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not self.is_plain(dtype := compute_dtype(x)):
            return super().forward(x, *args, **kwargs)
        x = x.to(dtype)
        dropped = self.lora_dropout[ADAPTER](x)
        return _lora_products(x, None if dropped is x else dropped, [self])[0]


def _lora_products(x: Tensor, dropped: Tensor | None, layers: Sequence[Any]) -> Sequence[Tensor]:
    a = torch.cat([layer.lora_A[ADAPTER].weight * layer.scaling[ADAPTER] for layer in layers]).to(x.dtype)
    parts = [(each.base_layer.weight, each.base_layer.bias, each.lora_B[ADAPTER].weight.to(x.dtype)) for each in layers]
    return _LoraProducts.apply(x, dropped, a, *chain.from_iterable(parts))


def project(x: Tensor, *layers: nn.Module) -> Sequence[Tensor]:
    """Each layer's output for the same input."""
    dtype = compute_dtype(x)
    if all(
        isinstance(layer, LeanLora) and layer.is_plain(dtype) and isinstance(layer.lora_dropout[ADAPTER], nn.Identity)
        for layer in layers
    ):
        return _lora_products(x.to(dtype), None, layers)
    return [layer(x) for layer in layers]
