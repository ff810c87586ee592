"""The loss from hidden states, only at labels and in pieces, so that full logits never exist."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from trainer.model.lean_lora import compute_dtype

# Each chunk reads the whole head, so it needs some hundreds of rows to run at speed.
LOGITS_AT_ONCE = {"cpu": 1 << 25, "cuda": 1 << 27}
FUSED_VOCABULARY_CHUNK = 32768
CACHED_VOCABULARY_CHUNK = 1024  # With a micro-batch's positions, these logits fit a CPU's cache.


@dataclass(frozen=True)
class LogitRule:
    """What a model does to its head's output."""

    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def candidates(cls, config: Any) -> list["LogitRule"]:
        text = config.get_text_config()
        names = ("logit_scale", "output_multiplier", "lm_head_multiplier", "logits_scaling")
        factors = [factor for name in names if (factor := getattr(text, name, None))]
        softcap = getattr(text, "final_logit_softcapping", None) or getattr(text, "logits_soft_cap", None)
        return [cls(scale, softcap) for scale in (*factors, *(1 / factor for factor in factors), 1.0)]

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits.float() if self.scale == 1 else logits.float() * self.scale
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits

    def cap_slope(self, capped: Tensor) -> Tensor | None:
        return 1 - (capped / self.softcap).square_() if self.softcap else None


def rows_at_once(vocabulary: int, device_type: str) -> int:
    return max(128, LOGITS_AT_ONCE[device_type] // vocabulary)


def _chunks(hidden: Tensor, targets: Tensor, vocabulary: int) -> list[tuple[Tensor, Tensor]]:
    pieces = -(-len(targets) // rows_at_once(vocabulary, hidden.device.type))
    return list(zip(hidden.chunk(pieces), targets.chunk(pieces), strict=True))


def _project(head: Any, hidden: Tensor) -> Tensor:
    rows = getattr(head, "token_adapter", None)
    if rows is None:
        return head(hidden if torch.is_autocast_enabled(hidden.device.type) else hidden.to(_dtype(head)))
    # peft would copy the whole matrix, and compute its whole gradient, to train these few rows.
    logits = rows.base_layer(hidden)
    indices = torch.tensor(rows.token_indices["default"], device=hidden.device)
    bias = None if rows.base_layer.bias is None else rows.base_layer.bias[indices]
    return logits.index_copy(-1, indices, functional.linear(hidden, rows.trainable_tokens_delta["default"], bias))


def _dtype(head: Any) -> torch.dtype:
    return getattr(head, "compute_dtype", None) or head.weight.dtype


def summed_loss(head: Any, rule: LogitRule, hidden: Tensor, targets: Tensor) -> Tensor:
    hidden, targets = hidden.to(head.weight.device), targets.to(head.weight.device)
    if type(head) is nn.Linear or getattr(head, "is_plain_linear", False):
        if hidden.is_cuda:
            return fused_loss(head.weight, head.bias, rule, hidden, targets)
        trains = any(parameter.requires_grad for parameter in head.parameters())
        return (_TrainedHeadLoss if trains else _FrozenHeadLoss).apply(hidden, head.weight, head.bias, targets, rule)

    def piece_loss(piece: Tensor, wanted: Tensor) -> Tensor:
        return functional.cross_entropy(rule(_project(head, piece)), wanted, reduction="sum")

    pieces = _chunks(hidden, targets, head.weight.shape[0])
    return torch.stack([checkpoint(piece_loss, *piece, use_reentrant=False) for piece in pieces]).sum()


def fused_loss(weight: Tensor, bias: Tensor | None, rule: LogitRule, hidden: Tensor, targets: Tensor) -> Tensor:
    from trl.kernels import ChunkedLogProbFunction

    outputs = ChunkedLogProbFunction.apply(
        hidden, weight, bias, targets, 1.0, FUSED_VOCABULARY_CHUNK, rule.softcap, rule.scale, ("log_probs",), None, None
    )
    return -outputs[0].sum()


@torch.no_grad()
def token_scores(head: Any, rule: LogitRule, hidden: Tensor, targets: Tensor) -> Tensor:
    hidden, targets = hidden.to(head.weight.device), targets.to(head.weight.device)
    pieces = _chunks(hidden, targets, head.weight.shape[0])
    return torch.cat([scores_of(rule(_project(head, piece)), wanted) for piece, wanted in pieces])


def scores_of(logits: Tensor, targets: Tensor) -> Tensor:
    """For each target: its loss, and whether it was the likeliest token."""
    return torch.stack([functional.cross_entropy(logits, targets, reduction="none"), logits.argmax(-1) == targets], 1)


class _LossWithGradient(torch.autograd.Function):
    """Takes the gradients while the logits are at hand, which spares computing those a second time."""

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if gradient is None else gradient.mul_(upstream) for gradient in gradients), None, None


class _TrainedHeadLoss(_LossWithGradient):
    """Some positions at a time, because the head's own gradient needs each one's whole softmax."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, rule: LogitRule
    ) -> Tensor:
        dtype = compute_dtype(hidden)
        matrix = weight.to(dtype)
        to_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        to_bias = torch.zeros_like(bias) if bias is not None and ctx.needs_input_grad[2] else None
        total, to_hidden = hidden.new_zeros((), dtype=torch.float32), []
        for piece, wanted in _chunks(hidden.to(dtype), targets, len(weight)):
            logits = rule(functional.linear(piece, matrix, None if bias is None else bias.to(dtype)))
            slope = rule.cap_slope(logits)
            rows = torch.arange(len(wanted))
            logits -= logits.amax(1, keepdim=True)
            chosen = logits[rows, wanted]
            mass = logits.exp_().sum(1, keepdim=True)
            total += (mass.squeeze(1).log() - chosen).sum()
            gradient = logits.mul_(rule.scale / mass)
            gradient[rows, wanted] -= rule.scale
            gradient = (gradient if slope is None else gradient.mul_(slope)).to(dtype)
            to_hidden.append(gradient @ matrix)
            if to_weight is not None and to_weight.dtype == dtype:
                to_weight.addmm_(gradient.T, piece)
            elif to_weight is not None:
                to_weight += gradient.T @ piece
            if to_bias is not None:
                to_bias += gradient.sum(0)
            del logits, gradient, slope  # Or two chunks' logits would be alive at once.
        ctx.gradients = torch.cat(to_hidden).to(hidden.dtype), to_weight, to_bias
        return total


class _FrozenHeadLoss(_LossWithGradient):
    """Some of the vocabulary at a time. The sums are rescaled whenever a larger logit turns up."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, rule: LogitRule
    ) -> Tensor:
        dtype, wanted = compute_dtype(hidden), targets[:, None]
        states, pull = hidden.to(dtype), torch.zeros_like(hidden, dtype=torch.float32)
        top, mass, chosen = (pull.new_full(wanted.shape, value) for value in (-torch.inf, 0, 0))
        for start in range(0, len(weight), CACHED_VOCABULARY_CHUNK):
            piece = slice(start, start + CACHED_VOCABULARY_CHUNK)
            matrix = weight[piece].to(dtype)
            logits = rule(functional.linear(states, matrix, None if bias is None else bias[piece].to(dtype)))
            slope = rule.cap_slope(logits)
            rows = ((piece.start <= targets) & (targets < piece.stop)).nonzero().squeeze(1)
            own = rows, targets[rows] - start
            chosen[rows, 0] = logits[own]
            before, top = top, torch.maximum(top, logits.amax(1, keepdim=True))
            fade, odds = (before - top).exp_(), logits.sub_(top).exp_()
            odds[own] = 0  # The target's share is added last, where it can't cancel against a rounded sum.
            mass.mul_(fade).add_(odds.sum(1, keepdim=True))
            pull.mul_(fade).add_((odds if slope is None else odds.mul_(slope)).to(dtype) @ matrix)
        whole, slope = mass + (chosen - top).exp(), rule.cap_slope(chosen)
        pull -= (mass if slope is None else mass * slope) * weight[targets].to(dtype)
        ctx.gradients = pull.mul_(rule.scale / whole).to(hidden.dtype), None, None
        return (whole.log() + (top - chosen)).sum()
