"""The gated delta rule over a packed sequence: flash-linear-attention's kernel, or transformers' eager code."""

import importlib.util
import inspect
import math
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.model.layers.packed_layout import PackedLayout


def has_kernels() -> bool:
    return importlib.util.find_spec("fla") is not None


def apply(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, layout: PackedLayout, fused: bool
) -> Tensor:
    """Takes and returns [1, tokens, heads, ...], piece after piece as in `layout.recurrent`."""
    levels = layout.recurrent.levels
    sizes = [sum(level.lengths) for level in levels]
    tensors = (query, key, value, log_decay, beta)
    by_level = zip(*(tensor.split(sizes, 1) for tensor in tensors), strict=True) if len(levels) > 1 else [tensors]
    outputs = []
    states = None  # [pieces, heads, key size, value size]
    for depth, (level, inputs) in enumerate(zip(levels, by_level, strict=True)):
        if states is not None:
            states = states.index_select(0, layout.indices(("parents", depth), level.parents.copy, states.device))
        run = _run_kernel if fused else _run_eager
        output, states = run(inputs, level.lengths, states, depth + 1 < len(levels), layout)
        outputs.append(output)
    return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]


def _run_kernel(
    inputs: Sequence[Tensor], lengths: list[int], states: Tensor | None, keeps_states: bool, layout: PackedLayout
) -> tuple[Tensor, Tensor | None]:
    def edges(device: torch.device) -> Tensor:
        return layout.indices(("pieces", *lengths), lambda: np.cumsum([0, *lengths]), device)

    return _kernel()(
        *inputs,
        initial_state=states,
        output_final_state=keeps_states,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=edges(inputs[0].device),
        cu_seqlens_cpu=edges(torch.device("cpu")),  # With them, the kernel needn't wait.
    )


def _run_eager(
    inputs: Sequence[Tensor], lengths: list[int], states: Tensor | None, keeps_states: bool, _layout: PackedLayout
) -> tuple[Tensor, Tensor | None]:
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    eager = inspect.unwrap(torch_chunk_gated_delta_rule)  # The wrapper would call the kernel, if it is installed.
    pieces = zip(*(tensor.split(lengths, 1) for tensor in inputs), strict=True)
    initial = [None] * len(lengths) if states is None else states.split(1)
    results = [
        eager(*piece, initial_state=state, output_final_state=keeps_states, use_qk_l2norm_in_kernel=True)
        for piece, state in zip(pieces, initial, strict=True)
    ]
    outputs, last_states = zip(*results, strict=True)
    return torch.cat(outputs, 1), torch.cat(last_states) if keeps_states else None


@cache
def _kernel() -> Callable[..., tuple[Tensor, Tensor | None]]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    disable_autotuning()
    return chunk_gated_delta_rule


def disable_autotuning() -> None:
    """Have each of the library's kernels take its first launch configuration that fits the GPU.

    Triton would time them and take the fastest. That differs from attempt to attempt, and so would the order of sums.
    """
    if not torch.are_deterministic_algorithms_enabled() or "fla" not in sys.modules:
        return
    from triton.runtime import Autotuner, KernelInterface

    def untimed(launch: Callable[[], None], quantiles: Sequence[float]) -> list[float]:
        launch()  # It raises if the configuration doesn't fit, and Triton then skips it.
        return [0.0] * len(quantiles)

    modules = [module for name, module in sys.modules.items() if name.startswith("fla.")]
    for module in modules:
        for kernel in list(vars(module).values()):
            while isinstance(kernel, KernelInterface):  # Decorators nest.
                if isinstance(kernel, Autotuner):
                    kernel.do_bench = untimed
                    kernel.prune_configs = partial(_first_that_fits, kernel)
                    kernel.cache_results = False
                kernel = getattr(kernel, "fn", None)


def _first_that_fits(autotuner: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Triton compiles each configuration that this returns. Those after the first that fits are never compiled."""
    configs = type(autotuner).prune_configs(autotuner, kwargs)
    for config in configs:
        if math.isfinite(autotuner._bench(*autotuner.nargs.values(), config=config, **kwargs)[0]):
            return [config]
    return configs[:1]  # Its launch will say what doesn't fit.
