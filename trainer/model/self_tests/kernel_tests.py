"""Test one GPU kernel against its eager reference: values, gradients, and the same bits a second time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from trainer.data.batching import prefix_tree
from trainer.data.store.examples import Tokens
from trainer.errors import first_line
from trainer.model import head
from trainer.model.generation.kv_cache import CacheShape, KeyValueCache
from trainer.model.layers import attention, delta_rule, pointwise
from trainer.model.layers.grouped_matmul import Backend, Groups
from trainer.model.layers.packed_layout import AttentionCall, Options

# The largest error of any row, as a share of a typical row. Several roundings lie between the two results.
TOLERANCE = {torch.bfloat16: 0.06, torch.float16: 0.01, torch.float32: 0.005}
TOKENS = 19  # Odd, so that the last tile is partly empty.
WINDOW = 70
GROUP_ENDS = (131, 131, 150)  # More than one tile of rows, an empty group, and part of a tile.


def fully_trained(ids: np.ndarray) -> Tokens:
    """An example in which every token but the first is a label."""
    return Tokens(ids, np.arange(len(ids)) > 0)


@dataclass(frozen=True)
class KernelTester:
    """Each test is named after its kernel, and returns what is wrong with it on this device, or None."""

    device: torch.device
    dtype: torch.dtype

    def norm(
        self, width: int, zero_centered: bool, residual_dtype: torch.dtype, weight_dtype: torch.dtype, trains: bool
    ) -> str | None:
        x, weight = self.random((TOKENS, width), (width,))
        x = x.to(residual_dtype).requires_grad_()
        weight = weight.to(weight_dtype).requires_grad_(trains)
        return self._compare_fused(partial(pointwise.rms_norm, epsilon=1e-6, zero_centered=zero_centered), [x, weight])

    def gate(self, width: int, activation: str) -> str | None:
        inputs = [tensor.requires_grad_() for tensor in self.random((TOKENS, width), (TOKENS, width))]
        return self._compare_fused(partial(pointwise.gated, activation=activation), inputs)

    def rope(self, heads: int, size: int, rotated_size: int, residual_dtype: torch.dtype) -> str | None:
        x, angles = self.random((TOKENS, heads, size), (1, TOKENS, rotated_size // 2))
        angles = angles.repeat(1, 1, 2).to(residual_dtype)
        (scales,) = self.random((heads, size))
        normed = partial(pointwise.normed_and_rotated, x.clone(), scales.float(), 1e-6)
        problem = self._compare_fused(normed, [angles.cos(), angles.sin()])
        return problem or self._compare_fused(pointwise.rotated, [x.requires_grad_(), angles.cos(), angles.sin()])

    def loss(self, vocabulary: int, rule: head.LogitRule, trains: bool) -> str | None:
        hidden, weight = self.random((3, 16), (vocabulary, 16))
        weight_dtype = torch.float32 if trains else self.dtype
        layer = nn.Linear(16, vocabulary, bias=False, device="meta")
        layer.weight = nn.Parameter(weight.to(weight_dtype) / 2, requires_grad=trains)
        targets = torch.tensor([0, vocabulary // 2, vocabulary - 1], device=self.device)

        def summed_loss(hidden: Tensor, _weight: Tensor, fused: bool) -> Tensor:
            return head.summed_loss(layer, rule, hidden, targets, fused).view(1)

        return self._compare_fused(summed_loss, [hidden.requires_grad_(), layer.weight])

    def delta(self, key_heads: int, heads: int, key_size: int, value_size: int) -> str | None:
        if not delta_rule.has_kernels():
            return "fla-core is not installed"
        examples = [np.arange(151), np.r_[np.arange(90), np.arange(200, 200 + TOKENS)], np.arange(300, 301 + TOKENS)]
        layout = attention.PackedLayout(prefix_tree.pack(list(map(fully_trained, examples)), share=True), "sdpa")
        tokens = len(layout.recurrent.tokens)
        query_and_key, value, gates = self.random(
            (2, tokens, key_heads, key_size), (1, tokens, heads, value_size), (2, tokens, heads)
        )
        query, key = query_and_key.chunk(2)
        log_decay = -gates[:1].float().sigmoid() / 8
        beta = gates[1:].sigmoid()
        inputs = [tensor.clone().requires_grad_() for tensor in (query, key, value, log_decay, beta)]
        return self._compare_fused(partial(delta_rule.apply, layout=layout), inputs)

    def experts(
        self, inputs: int, outputs: int, transpose: bool, trains: bool, backend: Backend = Backend.TRITON
    ) -> str | None:
        ends = torch.tensor(GROUP_ENDS, dtype=torch.int32, device=self.device)
        shape = (outputs, inputs) if transpose else (inputs, outputs)
        rows, stack = self.random((GROUP_ENDS[-1], inputs), (len(ends), *shape))

        def matmul(backend: Backend, rows: Tensor, stack: Tensor) -> Tensor:
            return Groups(ends, backend).matmul(rows, stack.mT if transpose else stack)

        tensors = [rows.requires_grad_(), stack.requires_grad_(trains)]
        return self.mismatch(partial(matmul, backend), partial(matmul, Backend.LOOP), tensors)

    def attention(self, backend: str, call: attention.AttentionCall) -> str | None:
        """Compare with fp32 on the CPU. Two examples share a prefix, and each spans several of a kernel's blocks."""
        examples = [np.arange(150), np.r_[np.arange(90), np.arange(200, 260)], np.arange(300, 317)]
        sequence = prefix_tree.pack(list(map(fully_trained, examples)), share=True)
        tokens = len(sequence.ids)
        inputs = self.random(
            (1, tokens, call.heads, call.key_size),
            (1, tokens, call.key_heads, call.key_size),
            (1, tokens, call.key_heads, call.value_size),
        )

        def attend(backend: str, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            output, _ = attention.attend(
                nn.Identity(),
                query.transpose(1, 2),
                key.transpose(1, 2),
                value.transpose(1, 2),
                attention_mask=None,
                softcap=call.softcap,
                packed_layout=attention.PackedLayout(sequence, backend),
                s_aux=torch.linspace(-2, 2, call.heads, device=query.device) if call.sinks else None,
                sliding_window=WINDOW if call.windowed else None,
            )
            return output

        def reference(*states: Tensor) -> Tensor:
            with torch.autocast("cpu", enabled=False), sdpa_kernel(SDPBackend.MATH):
                return attend("sdpa", *(tensor.to("cpu", torch.float32) for tensor in states)).to(self.device)

        return self.mismatch(partial(attend, backend), reference, [tensor.requires_grad_() for tensor in inputs])

    def decode(self, call: AttentionCall) -> str | None:
        """Two tokens of two completions of each of two prompts, after a prefix. The second token reads the first."""
        lengths = (WINDOW - 20, 5, WINDOW + 3, 4, 4)  # The prefix, the prompts, and each token's rows.
        sizes = [(call.heads, call.key_size), (call.key_heads, call.key_size), (call.key_heads, call.value_size)]
        inputs = self.random(*[(sum(lengths), *size) for size in sizes])
        options = Options(None, WINDOW if call.windowed else None, call.softcap, 0.0, None)
        sinks = torch.linspace(-2, 2, call.heads, device=self.device) if call.sinks else None
        shape = CacheShape(4, 2, 2, lengths[0], longest_prompt=lengths[2], longest_completion=2)

        def attend(*states: Tensor, fused: bool) -> Tensor:
            cache = KeyValueCache(shape, self.device, fused)
            prefix, *prompts, first, second = zip(*(tensor.split(lengths) for tensor in states), strict=True)
            cache.storing_prefix()(*prefix[1:])
            for _, key, value in prompts:
                cache.storing_prompts([np.arange(len(key))], [0])(key, value)
            outputs = []
            for query, key, value in (first, second):
                cache.begin_token()
                outputs.append(cache.attend(query, key, value, options, sinks))
                cache.end_token()
            return torch.cat(outputs)

        return self._compare_fused(attend, inputs)

    def random(self, *shapes: tuple[int, ...]) -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)  # A self-test must not move the run's random state.
        return [torch.randn(shape, generator=generator).to(self.device, self.dtype) for shape in shapes]

    def mismatch(
        self,
        candidate: Callable[..., Tensor],
        reference: Callable[..., Tensor],
        inputs: Sequence[Tensor],
        tolerance: float | None = None,
    ) -> str | None:
        """Compare `candidate` with `reference`, in outputs and gradients. Return what is wrong, or None."""
        try:
            results = self._output_and_gradients(candidate, inputs)
            repeated = self._output_and_gradients(candidate, inputs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Compilers and drivers raise errors of many kinds.
            return f"{type(error).__name__}: {first_line(error).rstrip('.')}"
        if not all(result.isfinite().all() for result in results):
            return "it gives values that are not finite"
        expected = self._output_and_gradients(reference, inputs)
        relative_error = max(map(_relative_error, results, expected))
        if not relative_error <= (tolerance or TOLERANCE[self.dtype]):
            return f"its results are {relative_error:.1%} off the reference"
        if torch.are_deterministic_algorithms_enabled() and not all(map(torch.equal, results, repeated)):
            return "it doesn't repeat bit for bit"
        return None

    def _compare_fused(self, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> str | None:
        return self.mismatch(partial(function, fused=True), partial(function, fused=False), inputs)

    @torch.enable_grad()
    def _output_and_gradients(self, function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False):
            output = function(*inputs)
        (noise,) = self.random((2, *output.shape))
        grad_output = noise[1].to(output.dtype)  # With the fixed seed, the first half would equal an input.
        trained = [tensor for tensor in inputs if tensor.requires_grad]
        gradients = torch.autograd.grad(output, trained, grad_output) if trained else ()
        return [result.detach().to("cpu", torch.float32) for result in (output, *gradients)]


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the largest row error, relative to the row's norm or to the mean norm if that is larger."""
    norms = expected.norm(dim=-1)
    errors = (actual - expected).norm(dim=-1) / norms.maximum(norms.mean()).clamp(min=1e-30)
    return float(errors.max().nan_to_num(torch.inf))
