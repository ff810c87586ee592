"""Compute the loss from hidden states, in chunks and only at labels, without materializing the full logits.

`head` is the model's output layer: a linear layer, or peft's wrapper of one. `hidden` is [labels, hidden size].
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import PretrainedConfig

from trainer.model.layers import token_rows
from trainer.model.layers.matmul import add_matmul, compute_dtype
from trainer.model.layers.token_rows import TrainedRows
from trainer.runtime.numbers import ceil_div

# Each chunk reads the whole head, so it needs some hundreds of rows to run at speed.
LOGITS_AT_ONCE = {"cpu": 1 << 25, "cuda": 1 << 26}
FUSED_CHUNKS_AT_ONCE = 4  # The fused kernel needs no fp32 copy of the logits, so more rows take the same memory.
FP16_GRADIENT_SCALE = 2.0**14  # Keeps small probabilities above fp16's smallest number.
CACHED_VOCABULARY_CHUNK = 1024  # With a micro-batch's positions, these logits fit a CPU's cache.
LOGIT_SCALE_NAMES = ("logit_scale", "output_multiplier", "lm_head_multiplier", "logits_scaling")
AUTOGRAD_COPIES = 4  # Of a chunk's logits, in a loss that isn't written by hand.

# Takes the logits of some labels, and which those are. It returns a value, or a row of them, for each.
OfLogits = Callable[[Tensor, slice], Tensor]


@dataclass(frozen=True)
class LogitRule:
    """What a model does to its head's output: logits = softcap * tanh(output * scale / softcap)."""

    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def candidates(cls, config: PretrainedConfig) -> list["LogitRule"]:
        """The rules that a config may mean. Some models multiply by their factor, and some divide."""
        text_config = config.get_text_config()
        factors = [getattr(text_config, name) for name in LOGIT_SCALE_NAMES if getattr(text_config, name, None)]
        inverses = [1 / factor for factor in factors]
        softcap = getattr(text_config, "final_logit_softcapping", None) or getattr(text_config, "logits_soft_cap", None)
        return [cls(scale, softcap) for scale in (*factors, *inverses, 1.0)]

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits.float() if self.scale == 1 else logits.float() * self.scale
        if not self.softcap:
            return logits
        squashed = (logits / self.softcap).tanh_()
        if squashed.requires_grad:  # The backward pass of tanh needs its output.
            return squashed * self.softcap
        return squashed.mul_(self.softcap)

    def at_temperature(self, temperature: float) -> "LogitRule":
        softcap = self.softcap / temperature if self.softcap else None
        return LogitRule(self.scale / temperature, softcap)

    def softcap_derivative(self, logits: Tensor) -> Tensor | None:
        if not self.softcap:
            return None
        return 1 - (logits / self.softcap).square_()


# Chunks


def rows_at_once(vocabulary: int, device_type: str) -> int:
    return max(128, LOGITS_AT_ONCE[device_type] // vocabulary)


def chunk_rows(labels: int, vocabulary: int, device_type: str, fused: bool = False) -> int:
    """Return the chunk size that splits `labels` rows into the fewest equal chunks."""
    max_rows = rows_at_once(vocabulary, device_type)
    if fused:
        max_rows *= FUSED_CHUNKS_AT_ONCE
    chunks = ceil_div(labels, max_rows)
    return ceil_div(labels, chunks)


def _chunks(weight: Tensor, hidden: Tensor, targets: Tensor, fused: bool = False) -> list[tuple[Tensor, Tensor]]:
    """Split the hidden states and the targets alike, on the device of the head's `weight`."""
    rows = chunk_rows(len(targets), len(weight), weight.device.type, fused)
    return list(zip(hidden.to(weight.device).split(rows), targets.to(weight.device).split(rows), strict=True))


# Logits


def _weight(head: nn.Linear) -> Tensor:
    return token_rows.base_layer(head).weight


def bare_linear(head: nn.Linear) -> nn.Linear | None:
    """Return the head's linear layer, or None if the head computes more than that and any trained token rows."""
    if isinstance(head, ModulesToSaveWrapper) and not head.disable_adapters:
        head = head.modules_to_save[head.active_adapters[0]]
    layer = token_rows.base_layer(head)
    if type(layer) is nn.Linear or getattr(layer, "is_plain_linear", False):
        return layer
    return None


def _linear(hidden: Tensor, weight: Tensor, bias: Tensor | None, trained: TrainedRows | None) -> Tensor:
    """A linear layer in which the trained rows replace those of `weight`."""
    output = functional.linear(hidden, weight, bias)
    if trained is None:
        return output
    for in_vocabulary, in_rows in token_rows.id_ranges(trained.ids):
        rows_bias = None if bias is None else bias[in_vocabulary]
        output[:, in_vocabulary] = functional.linear(hidden, trained.weight[in_rows], rows_bias)
    return output


def _head_output(head: nn.Linear, hidden: Tensor) -> Tensor:
    layer = token_rows.base_layer(head)
    if not torch.is_autocast_enabled(hidden.device.type):
        hidden = hidden.to(getattr(layer, "compute_dtype", None) or layer.weight.dtype)
    if trained := token_rows.trained_rows(head):
        return _linear(hidden, layer.weight, layer.bias, trained.to(hidden.dtype))
    return head(hidden)


def logits(head: nn.Linear, rule: LogitRule, hidden: Tensor) -> Tensor:
    """[rows, vocabulary], in fp32."""
    return rule(_head_output(head, hidden.to(_weight(head).device)))


# Losses


def summed_loss(
    head: nn.Linear,
    rule: LogitRule,
    hidden: Tensor,
    targets: Tensor,
    fused: bool = False,
    label_losses: list[Tensor] | None = None,
) -> Tensor:
    """The cross-entropy, summed over the labels. With `fused`, a GPU runs the Triton kernel.

    `label_losses` gets a tensor with each label's loss.
    """
    label_losses = [] if label_losses is None else label_losses
    layer = bare_linear(head)
    if layer is None:
        label_losses.append(torch.cat(_checkpointed_losses(head, rule, hidden, targets)))
        return label_losses[-1].sum()
    weight = layer.weight
    hidden = hidden.to(weight.device)
    if not (hidden.is_cuda or _is_trained(head, layer)):
        return _LossByVocabulary.apply(hidden, weight, layer.bias, targets.to(weight.device), rule, label_losses)
    ids, rows = token_rows.trained_rows(head) or ([], None)
    return _LossByRows.apply(hidden, weight, layer.bias, rows, ids, targets, rule, fused, label_losses)


def token_losses(head: nn.Linear, rule: LogitRule, hidden: Tensor, targets: Tensor, fused: bool = False) -> Tensor:
    """Return each token's loss. A trained head recomputes its logits in backward, once token weights are known."""
    layer = bare_linear(head)
    if layer is None or _is_trained(head, layer):
        return torch.cat(_checkpointed_losses(head, rule, hidden, targets))
    weight = layer.weight
    return _LossByRows.apply(hidden.to(weight.device), weight, layer.bias, None, [], targets, rule, fused, None)


def map_logits(head: nn.Linear, rule: LogitRule, hidden: Tensor, function: OfLogits) -> Tensor:
    """Apply any function to the labels' logits, a chunk at a time. With a gradient, it must give one value a label."""
    weight = _weight(head)
    hidden = hidden.to(weight.device)
    size = chunk_rows(len(hidden), AUTOGRAD_COPIES * len(weight), weight.device.type)
    spans = [slice(start, start + size) for start in range(0, len(hidden), size)]

    def of_chunk(hidden_chunk: Tensor, span: slice) -> Tensor:
        return function(rule(_head_output(head, hidden_chunk)), span)

    chunks = list(zip(hidden.split(size), spans, strict=True))
    if not torch.is_grad_enabled():
        return torch.cat([of_chunk(*chunk) for chunk in chunks])
    layer = bare_linear(head)
    # In fp16, small probabilities need the loss scale, which only the backward pass has.
    if layer is None or _is_trained(head, layer) or compute_dtype(hidden) == torch.float16:
        return torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks])
    return torch.cat([_AnyLoss.apply(*chunk, of_chunk) for chunk in chunks])


@torch.no_grad()
def token_scores(head: nn.Linear, rule: LogitRule, hidden: Tensor, targets: Tensor) -> Tensor:
    """`scores_from_logits`, in chunks."""
    scores = [
        scores_from_logits(rule(_head_output(head, hidden_chunk)), target_chunk)
        for hidden_chunk, target_chunk in _chunks(_weight(head), hidden, targets)
    ]
    return torch.cat(scores)


def scores_from_logits(logits: Tensor, targets: Tensor) -> Tensor:
    """[labels, 2]: each target's loss, and whether it was the likeliest token."""
    losses = functional.cross_entropy(logits, targets, reduction="none")
    return torch.stack([losses, logits.argmax(-1) == targets], 1)


def _is_trained(head: nn.Linear, layer: nn.Linear) -> bool:
    return bool(token_rows.trained_rows(head)) or any(parameter.requires_grad for parameter in layer.parameters())


def _checkpointed_losses(head: nn.Linear, rule: LogitRule, hidden: Tensor, targets: Tensor) -> list[Tensor]:
    """Each chunk's losses under autograd, which works for any head. The logits are recomputed in backward."""

    def chunk_loss(hidden_chunk: Tensor, target_chunk: Tensor) -> Tensor:
        return functional.cross_entropy(rule(_head_output(head, hidden_chunk)), target_chunk, reduction="none")

    return [checkpoint(chunk_loss, *chunk, use_reentrant=False) for chunk in _chunks(_weight(head), hidden, targets)]


def _cross_entropy(output: Tensor, targets: Tensor, rule: LogitRule, gradient_scale: float, fused: bool) -> Tensor:
    """Each row's loss. The head's `output` becomes the gradient at `output * rule.scale`, times `gradient_scale`."""
    if fused:
        from trainer.model.kernels import loss

        return loss.cross_entropy(output, targets, rule.scale, rule.softcap, gradient_scale)
    logits = rule(output)
    cap_derivative = rule.softcap_derivative(logits)
    target_column = targets[:, None]
    logits -= logits.amax(1, keepdim=True)
    target_logit = logits.gather(1, target_column)
    sum_exp = logits.exp_().sum(1, keepdim=True)
    # softmax - one_hot(target)
    gradient = logits.mul_(gradient_scale / sum_exp)
    gradient.scatter_(1, target_column, gradient.gather(1, target_column) - gradient_scale)
    if cap_derivative is not None:
        gradient.mul_(cap_derivative)
    output.copy_(gradient)
    return (sum_exp.log() - target_logit).squeeze(1)


class _LossWithGradient(torch.autograd.Function):
    """Computes the gradients in forward, while the logits exist, so that backward need not recompute them.

    `ctx.gradients` holds those of the first inputs. The other inputs have none.
    """

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        ctx.gradients = None
        if grad_output.ndim:  # Each token's loss has its own weight.
            grad_output = grad_output[:, None]
        for gradient in gradients:
            if gradient is not None:
                gradient.mul_(grad_output)
        other_inputs = len(ctx.needs_input_grad) - len(gradients)
        return *gradients, *[None] * other_inputs


class _AnyLoss(_LossWithGradient):
    """Each row's loss under a frozen head, in two matmuls."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, span: slice, losses_of: Callable[[Tensor, slice], Tensor]) -> Tensor:
        with torch.enable_grad():
            hidden = hidden.detach().requires_grad_()
            losses = losses_of(hidden, span)
            ctx.gradients = list(torch.autograd.grad(losses.sum(), hidden))
        return losses.detach()


def _gradient_sum(tensor: Tensor | None, needs_grad: bool) -> Tensor | None:
    if tensor is None or not needs_grad:
        return None
    return torch.zeros_like(tensor, dtype=torch.float32)


class _LossByRows(_LossWithGradient):
    """Cross-entropy in chunks of positions: two matmuls for a frozen head, and three for a trained one."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rows: Tensor | None,
        ids: list[int],
        targets: Tensor,
        rule: LogitRule,
        fused: bool,
        summed_from: list[Tensor] | None,
    ) -> Tensor:
        """`rows` are trained in place of the rows `ids` of `weight`.

        If `summed_from` is a list, it gets the labels' losses, and their sum is returned. Otherwise they are returned,
        and only `hidden` may train.
        """
        dtype = compute_dtype(hidden)
        fused = fused and hidden.is_cuda
        gradient_scale = FP16_GRADIENT_SCALE if dtype == torch.float16 and hidden.is_cuda else 1.0
        factor = rule.scale / gradient_scale
        ctx.gradients = list(map(_gradient_sum, (hidden, weight, bias, rows), ctx.needs_input_grad))
        grad_hidden, grad_weight, grad_bias, grad_rows = ctx.gradients
        weight = weight.to(dtype)
        bias = None if bias is None else bias.to(dtype)
        trained = None if rows is None else TrainedRows(ids, rows.to(dtype))

        losses = []
        start = 0
        for hidden_chunk, target_chunk in _chunks(weight, hidden, targets, fused):
            hidden_chunk = hidden_chunk.to(dtype)
            end = start + len(hidden_chunk)
            grad_output = _linear(hidden_chunk, weight, bias, trained)  # The next line overwrites it with its gradient.
            losses.append(_cross_entropy(grad_output, target_chunk, rule, gradient_scale, fused))
            grad_chunk = None if grad_hidden is None else grad_hidden[start:end]
            if grad_bias is not None:
                grad_bias.add_(grad_output.sum(0, dtype=torch.float32), alpha=factor)
            if trained is not None:
                _backward_trained_rows(grad_output, hidden_chunk, trained, grad_rows, grad_chunk, factor)
            if grad_chunk is not None:
                add_matmul(grad_chunk, grad_output, weight, factor)
            if grad_weight is not None:
                add_matmul(grad_weight, grad_output.T, hidden_chunk, factor)
            del grad_output  # Free now, or two chunks' logits would be in memory at once.
            start = end
        if summed_from is None:
            return torch.cat(losses)
        summed_from.append(torch.cat(losses))
        return summed_from[-1].sum()


def _backward_trained_rows(
    grad_output: Tensor,
    hidden: Tensor,
    trained: TrainedRows,
    grad_rows: Tensor | None,
    grad_hidden: Tensor | None,
    factor: float,
) -> None:
    """Add the trained rows' part of the gradients, and zero their columns so that the replaced rows get none."""
    for in_vocabulary, in_rows in token_rows.id_ranges(trained.ids):
        columns = grad_output[:, in_vocabulary].clone()
        grad_output[:, in_vocabulary] = 0
        if grad_rows is not None:
            add_matmul(grad_rows[in_rows], columns.T, hidden, factor)
        if grad_hidden is not None:
            add_matmul(grad_hidden, columns, trained.weight[in_rows], factor)


class _LossByVocabulary(_LossWithGradient):
    """Cross-entropy in chunks of the vocabulary, with an online softmax. For a frozen head on a CPU."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        rule: LogitRule,
        summed_from: list[Tensor],
    ) -> Tensor:
        dtype = compute_dtype(hidden)
        states = hidden.to(dtype)
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        max_logit = grad_hidden.new_full((len(targets), 1), -torch.inf)
        sum_exp = torch.zeros_like(max_logit)  # Without the target.
        target_logit = torch.zeros_like(max_logit)

        for start in range(0, len(weight), CACHED_VOCABULARY_CHUNK):
            end = start + CACHED_VOCABULARY_CHUNK
            weight_chunk = weight[start:end].to(dtype)
            bias_chunk = None if bias is None else bias[start:end].to(dtype)
            logits = rule(functional.linear(states, weight_chunk, bias_chunk))
            cap_derivative = rule.softcap_derivative(logits)
            target_rows = ((start <= targets) & (targets < end)).nonzero().squeeze(1)
            target_columns = targets[target_rows] - start
            target_logit[target_rows, 0] = logits[target_rows, target_columns]

            previous_max = max_logit
            max_logit = torch.maximum(max_logit, logits.amax(1, keepdim=True))
            rescale = (previous_max - max_logit).exp_()
            exp_logits = logits.sub_(max_logit).exp_()
            # The target's share is added last, where it can't cancel against a rounded sum.
            exp_logits[target_rows, target_columns] = 0
            sum_exp.mul_(rescale).add_(exp_logits.sum(1, keepdim=True))
            if cap_derivative is not None:
                exp_logits.mul_(cap_derivative)
            grad_hidden.mul_(rescale).add_(exp_logits.to(dtype) @ weight_chunk)

        total_exp = sum_exp + (target_logit - max_logit).exp()
        cap_derivative = rule.softcap_derivative(target_logit)
        target_share = sum_exp if cap_derivative is None else sum_exp * cap_derivative
        grad_hidden -= target_share * weight[targets].to(dtype)
        ctx.gradients = [grad_hidden.mul_(rule.scale / total_exp).to(hidden.dtype)]
        summed_from.append((total_exp.log() + (max_logit - target_logit)).squeeze(1))
        return summed_from[-1].sum()
