"""Plain layers in place of the fused kernels: the same results and memory, much faster than the interpreter."""

import functools
import itertools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from tests import simulated_gpu
from tests.simulated_gpu.operators import on_host


def _plays(module: ModuleType, name: str) -> Callable[[Callable[..., Any]], None]:
    def replace(plain: Callable[..., Any]) -> None:
        interpreted = getattr(module, name)
        plain.__name__ = name  # What its launches are counted as.

        @functools.wraps(interpreted)
        def either(*args: Any, **kwargs: Any) -> Any:
            is_plain = simulated_gpu.setting(simulated_gpu.KERNELS) == "plain"
            return on_host(plain, *args, **kwargs) if is_plain else interpreted(*args, **kwargs)

        setattr(module, name, either)

    return replace


def _pointwise() -> ModuleType:
    from trainer.model.layers import pointwise

    return pointwise


def install() -> None:
    from trainer.model.kernels import decode, gate, grouped, loss, norm, rope

    @_plays(norm, "forward")
    def _(x, weight, epsilon, zero_centered):
        return _pointwise()._EagerNorm(epsilon, zero_centered).forward(x, weight)

    @_plays(norm, "backward")
    def _(upstream, x, weight, epsilon, zero_centered, weight_trains):
        return _pointwise()._EagerNorm(epsilon, zero_centered).backward((True, weight_trains), upstream, x, weight)

    @_plays(gate, "forward")
    def _(*inputs, gelu):
        return _pointwise()._EagerGate("GELUTanh" if gelu else "SiLUActivation").forward(*inputs)

    @_plays(gate, "backward")
    def _(*inputs, gelu):
        return _pointwise()._EagerGate("GELUTanh" if gelu else "SiLUActivation").backward((True, True), *inputs)

    @_plays(rope, "rotate")
    def _(x, cos, sin, inverse, scales=None, epsilon=0.0):
        if scales is not None:
            return _pointwise().normed_and_rotated(x, scales, epsilon, cos, sin, fused=False)
        return _pointwise()._rotate(x, cos, sin, inverse, fused=False)

    @_plays(decode, "attend")
    def _(states, cached, state, sinks, scale, window, softcap):
        outputs = []
        for slot, (query, key, value) in enumerate(zip(*states, strict=True)):
            prompt_slot, prompt_length, length = state[:3, slot].tolist()
            cached[4][slot, :, length] = key
            cached[5][slot, :, length] = value
            keys, values = (
                torch.cat([prefix[0], *prompts[prompt_slot:][:1, :, :prompt_length], slots[slot, :, : length + 1]], 1)
                .float()[:, -(window or 0) :]
                .repeat_interleave(len(query) // len(key), 0)
                for prefix, prompts, slots in (cached[::2], cached[1::2])
            )
            scores = (keys * query[:, None].float()).sum(-1) * scale
            scores = softcap * (scores / softcap).tanh() if softcap else scores
            weights = (scores if sinks is None else torch.cat([scores, sinks[:, None]], 1)).softmax(-1)
            outputs.append((weights[:, : values.shape[1], None] * values).sum(1).to(query.dtype))
        return torch.stack(outputs)

    @_plays(grouped, "matmul")
    def _(rows, matrices, edges, out):
        for matrix, (start, end) in zip(matrices, itertools.pairwise(edges.tolist()), strict=True):
            out[start:end] = rows[start:end].double() @ matrix.double()

    @_plays(grouped, "weight_gradient")
    def _(rows, upstream, edges):
        groups = [slice(*pair) for pair in itertools.pairwise(edges.tolist())]
        return torch.stack([rows[group].double().T @ upstream[group].double() for group in groups]).to(rows.dtype)

    @_plays(loss, "cross_entropy")
    def _(logits, targets, scale, softcap, gradient_scale):
        from trainer.model import head

        return head._cross_entropy(logits, targets, head.LogitRule(scale, softcap), gradient_scale, fused=False)
