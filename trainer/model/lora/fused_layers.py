"""LoRA layers that match peft's, with fewer matmuls and without saving inputs that can be recomputed.

output = x @ W.T + scale * (dropout(x) @ A.T) @ B.T
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn import functional

from trainer.model.layers.matmul import add_matmul, cast, compute_dtype

ADAPTER = "default"
QUANTIZED_CLASSES = ("Linear4bit", "Linear8bitLt")


def mark_recomputable(output: Tensor, function: Callable[..., Tensor], *inputs: Tensor) -> None:
    """Note that `output` equals `function(*inputs)`.

    An adapter that reads it then saves those inputs for backward, which are saved anyway, instead of `output`.
    """
    vars(output)["recompute"] = (function, tuple(tensor.detach() for tensor in inputs))


def _recomputation(tensor: Tensor) -> tuple[Callable[..., Tensor], tuple[Tensor, ...]]:
    """The function and the inputs that give `tensor` back. An unmarked tensor is its own input."""
    return getattr(tensor, "recompute", (Tensor.detach, (tensor,)))


class FusedLora(lora.Linear):
    step_buffers: "_DeviceBuffers | None" = None  # Set while a step runs.
    fuses_dora = True

    @property
    def matrices(self) -> tuple[Tensor, Tensor]:
        return self.lora_A[ADAPTER].weight, self.lora_B[ADAPTER].weight

    @property
    def is_dora(self) -> bool:
        return self.use_dora[ADAPTER]

    def can_fuse(self, dtype: torch.dtype) -> bool:
        """Whether this is an active LoRA or DoRA, over a base whose backward pass we know."""
        is_known = not self.lora_variant or (self.is_dora and self.fuses_dora)
        if self.disable_adapters or self.merged or not is_known or self.lora_bias[ADAPTER]:
            return False
        base = self.base_layer
        if type(base) is nn.Linear:
            return base.weight.dtype == dtype
        return type(base).__name__ in QUANTIZED_CLASSES

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        dtype = compute_dtype(x)
        siblings = _siblings((self,), dtype)
        if not siblings:
            return super().forward(x, *args, **kwargs)
        x = cast(x, dtype)
        dropped = self.lora_dropout[ADAPTER](x) if siblings.has_dropout else x
        (output,) = siblings.outputs(x, None if dropped is x else dropped)
        return output

    @torch.no_grad()
    def adapted_weight(self) -> Tensor:
        """W + scale * B @ A, in fp32."""
        a, b = self.matrices
        with torch.autocast(a.device.type, enabled=False):
            weight = _base_weight(self.base_layer, torch.float32).to(torch.float32, copy=True)
            return weight.addmm_(b.float(), a.float(), alpha=self.scaling[ADAPTER])

    def merged_weight(self) -> Tensor:
        """The one matrix that computes what this layer does, in fp32."""
        weight = self.adapted_weight()
        if self.is_dora:
            weight.mul_((self.lora_magnitude_vector[ADAPTER].weight.detach() / weight.norm(dim=1))[:, None])
        return weight


def project_together(x: Tensor, *layers: nn.Module) -> Sequence[Tensor]:
    """Each layer's output for the same input, as for the queries, keys and values."""
    x = cast(x, compute_dtype(x))  # Autocast would make, and keep, a copy for each layer.
    siblings = _siblings(layers, x.dtype)
    if siblings and not siblings.has_dropout:
        return siblings.outputs(x, None)
    return [layer(x) for layer in layers]


def _siblings(layers: tuple[Any, ...], dtype: torch.dtype) -> "_Siblings | None":
    """None unless they can be fused. A step looks them up once: on a GPU, small micro-batches wait for the host."""
    buffers = vars(layers[0]).get("step_buffers")
    if buffers and layers in buffers.siblings:
        return buffers.siblings[layers]
    if not all(isinstance(layer, FusedLora) and layer.can_fuse(dtype) for layer in layers):
        return None
    if len({(layer.r[ADAPTER], layer.is_dora) for layer in layers}) > 1:
        return None
    if not (buffers and buffers.are_adjacent(layers)):
        return _Siblings(layers, None)
    buffers.siblings[layers] = _Siblings(layers, buffers)
    return buffers.siblings[layers]


def _base_weight(base: Any, dtype: torch.dtype) -> Tensor:
    """W. If it is quantized, it comes in `dtype`."""
    if type(base) is nn.Linear:
        return base.weight
    if type(base).__name__ == "Linear4bit":
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(base.weight.data, base.weight.quant_state).to(dtype)
    state = base.weight if base.state.CB is None else base.state  # It takes them over at its first call.
    return torch.mul(state.CB, state.SCB[:, None] / 127, out=torch.empty_like(state.CB, dtype=dtype))


class _Siblings:
    """Layers that share an input. Their A are stacked, so that one matmul serves them all."""

    def __init__(self, layers: Sequence[FusedLora], buffers: "_DeviceBuffers | None") -> None:
        self.layers = layers
        self.buffers = buffers
        self.bases = [layer.base_layer for layer in layers]
        self.scales = [layer.scaling[ADAPTER] for layer in layers]
        self.has_dropout = not all(isinstance(layer.lora_dropout[ADAPTER], nn.Identity) for layer in layers)
        self.is_dora = layers[0].is_dora
        a_matrices, b_matrices = zip(*(layer.matrices for layer in layers), strict=True)
        # With buffers, autograd gets no adapter's gradient. One parameter makes it call the backward pass.
        self.parameters = a_matrices[:1] if buffers else (*a_matrices, *b_matrices)
        if buffers:
            self.values = buffers.views(buffers.values, layers)
            self.gradients = buffers.views(buffers.gradients, layers)

    def outputs(self, x: Tensor, dropped: Tensor | None) -> Sequence[Tensor]:
        """`dropped` is `x` after dropout, or None without dropout."""
        outputs = _LoraMatmuls.apply(x, dropped, self, *self.parameters)
        if not self.is_dora:
            return outputs
        # DoRA scales each row of W + scale * B @ A to its magnitude. In peft, dropout precedes that change too.
        changing = outputs if dropped is None else _LoraMatmuls.apply(dropped, None, self, *self.parameters)
        return list(map(_with_magnitude, self.layers, self._row_norms, outputs, changing))

    @cached_property
    def _row_norms(self) -> list[Tensor]:
        """As in the paper, they have no gradient."""
        return [layer.adapted_weight().norm(dim=1) for layer in self.layers]


def _with_magnitude(layer: FusedLora, row_norms: Tensor, output: Tensor, changing: Tensor) -> Tensor:
    change = layer.lora_magnitude_vector[ADAPTER].weight / row_norms - 1  # 16 bits would round a factor near 1.
    bias = layer.base_layer.bias
    if bias is not None:
        changing = changing - cast(bias, changing.dtype)
    with torch.autocast(output.device.type, enabled=False):
        return torch.addcmul(output, changing, cast(change, output.dtype))


class _LoraMatmuls(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, dropped: Tensor | None, siblings: _Siblings, *parameters: Tensor
    ) -> tuple[Tensor, ...]:
        count = len(siblings.layers)
        if siblings.buffers:
            a, b_matrices = siblings.values
            saved: tuple[Tensor, ...] = ()
        else:
            a = torch.cat(parameters[:count]).to(x.dtype)
            b_matrices = [b.to(x.dtype) for b in parameters[count:]]
            saved = (a, *b_matrices)

        rows = x.flatten(0, -2)
        # [tokens, layers * rank]
        low_rank = functional.linear(rows if dropped is None else dropped.flatten(0, -2), a)
        outputs = []
        for base, b, scale, part in zip(
            siblings.bases, b_matrices, siblings.scales, _parts(low_rank, count), strict=True
        ):
            output = base.forward(rows) if type(base) is nn.Linear else base(rows)
            output.addmm_(part, b.T, alpha=scale)
            # Autograd would forbid the model to change a view in place.
            outputs.append(torch.ops.aten._unsafe_view.default(output, (*x.shape[:-1], b.shape[0])))

        ctx.recompute, recompute_inputs = _recomputation(x if dropped is None else dropped)
        ctx.save_for_backward(low_rank, *saved, *recompute_inputs)
        ctx.siblings = siblings
        ctx.has_dropout = dropped is not None
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        siblings = ctx.siblings
        count = len(siblings.layers)
        low_rank, *saved = ctx.saved_tensors
        if siblings.buffers:
            a, b_matrices = siblings.values
            grad_a, grad_b_matrices = siblings.gradients
            siblings.buffers.used.update(siblings.layers)
        else:
            a, *b_matrices = saved[: count + 1]
            del saved[: count + 1]
            grad_a = torch.zeros_like(a, dtype=torch.float32)
            grad_b_matrices = [torch.zeros_like(b, dtype=torch.float32) for b in b_matrices]

        # Through each layer's B and W.
        grad_x = None
        grad_low_rank = torch.empty_like(low_rank)
        low_ranks = _parts(low_rank, count)
        grad_low_ranks = _parts(grad_low_rank, count)
        for index, scale in enumerate(siblings.scales):
            grad_output = grad_outputs[index].flatten(0, -2)
            grad_low_ranks[index].addmm_(grad_output, b_matrices[index], beta=0, alpha=scale)
            add_matmul(grad_b_matrices[index], grad_output.T, low_ranks[index], scale)
            if ctx.needs_input_grad[0]:
                weight = _base_weight(siblings.bases[index], grad_output.dtype)
                grad_x = grad_output.mm(weight) if grad_x is None else grad_x.addmm_(grad_output, weight)
                del weight  # Free now, or two dequantized matrices would be in memory at once.

        # Through the stacked A.
        lora_input = ctx.recompute(*saved)
        add_matmul(grad_a, grad_low_rank.T, lora_input.flatten(0, -2))
        grad_dropped = None
        if grad_x is not None:
            if ctx.has_dropout:
                grad_dropped = grad_low_rank.mm(a).view(lora_input.shape)
            else:
                grad_x.addmm_(grad_low_rank, a)
            grad_x = grad_x.view(lora_input.shape)

        if siblings.buffers:  # The adapters' gradients are already in their totals.
            return grad_x, grad_dropped, None, None
        return grad_x, grad_dropped, None, *grad_a.chunk(count), *grad_b_matrices


def _parts(low_rank: Tensor, count: int) -> Sequence[Tensor]:
    return low_rank.chunk(count, 1) if count > 1 else (low_rank,)


class _DeviceBuffers:
    """One device's adapters in two flat tensors: their values in the compute dtype, and their fp32 gradients.

    All the A come first, in the model's order, so that the A of sibling layers are already stacked.
    """

    def __init__(self, layers: list[FusedLora], dtype: torch.dtype) -> None:
        self.layers = layers
        self.used: set[FusedLora] = set()  # Those that a backward pass has reached in this step.
        self.siblings: dict[tuple[FusedLora, ...], _Siblings] = {}  # Of this step.
        a_matrices, b_matrices = zip(*(layer.matrices for layer in layers), strict=True)
        self.masters = [*a_matrices, *b_matrices]
        edges = list(accumulate((master.numel() for master in self.masters), initial=0))
        self._spans = [slice(start, end) for start, end in pairwise(edges)]
        self._a_spans = dict(zip(layers, self._spans[: len(layers)], strict=True))
        self._b_spans = dict(zip(layers, self._spans[len(layers) :], strict=True))
        self.values = self.masters[0].new_empty(edges[-1], dtype=dtype)
        self.gradients = self.masters[0].new_empty(edges[-1], dtype=torch.float32)
        self._value_views = self._master_views(self.values)
        self._gradient_views = self._master_views(self.gradients)

    def _master_views(self, flat: Tensor) -> list[Tensor]:
        return [flat[span].view(master.shape) for span, master in zip(self._spans, self.masters, strict=True)]

    def are_adjacent(self, layers: Sequence[FusedLora]) -> bool:
        return all(self._a_spans[first].stop == self._a_spans[second].start for first, second in pairwise(layers))

    def views(self, flat: Tensor, layers: Sequence[FusedLora]) -> tuple[Tensor, list[Tensor]]:
        """The stacked A of adjacent layers, and each one's B."""
        start = self._a_spans[layers[0]].start
        end = self._a_spans[layers[-1]].stop
        a = flat[start:end].view(-1, layers[0].in_features)
        b_matrices = [flat[self._b_spans[layer]].view(layer.out_features, -1) for layer in layers]
        return a, b_matrices

    @torch.no_grad()
    def begin_step(self) -> None:
        torch._foreach_copy_(self._value_views, self.masters)
        self.gradients.zero_()
        for layer in self.layers:
            layer.step_buffers = self

    def end_step(self) -> None:
        for index, layer in enumerate(self.layers):
            layer.step_buffers = None
            if layer in self.used:  # An expert that got no token has no gradient, as under autograd.
                for position in (index, len(self.layers) + index):  # Its A and its B.
                    self.masters[position].grad = self._gradient_views[position]
        self.used.clear()
        self.siblings.clear()


class StepBuffers:
    """Casts all adapters once a step, and lets every backward pass add its gradients straight into fp32 totals.

    Without it each layer casts its own matrices in every call, and autograd casts and adds their gradients.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        by_device: dict[torch.device, list[FusedLora]] = {}
        for layer in model.modules():
            if isinstance(layer, FusedLora) and layer.can_fuse(dtype):
                by_device.setdefault(layer.matrices[0].device, []).append(layer)
        self._buffers = [_DeviceBuffers(layers, dtype) for layers in by_device.values()]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Use the buffers for one step, in which adapters must not change. On exit, `grad` holds the total."""
        for buffers in self._buffers:
            buffers.begin_step()
        try:
            yield
        finally:
            for buffers in self._buffers:
                buffers.end_step()
