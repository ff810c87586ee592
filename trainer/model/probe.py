"""Choose how to run a model by trying it: a fast path is taken only if it gives the model's own answers."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer import console
from trainer.data.store import Tokens
from trainer.errors import UsageError, first_line
from trainer.model import attention, structure
from trainer.model.head import LogitRule
from trainer.model.scorer import PADDED, Route, Scorer
from trainer.settings.groups import ComputeSettings

PLAIN_LAYERS = {"full_attention", "sliding_attention"}


def choose_route(
    model: Any, settings: ComputeSettings, device: torch.device, dtype: torch.dtype, insist: bool
) -> Route:
    """Leaves the model set up for the route. With `insist`, a back end that was asked for and fails is an error."""
    model.eval()
    padded = Route(PADDED, attention.selected(model), None)
    examples = _examples(model.get_input_embeddings().weight.shape[0])
    reference = Scorer(model, padded, device, dtype)
    padded = replace(padded, rule=_logit_rule(reference, examples[0]))
    asked = settings.attn_implementation
    if asked == PADDED:
        return padded
    obstacle = _obstacle(model) if padded.rule else "it makes its logits in its own way, so they are computed in full"
    if not obstacle:
        with torch.no_grad(), reference.autocast():
            expected = torch.cat([reference.hidden(reference.batch([example])) for example in examples])
        available = attention.candidates(device, dtype)
        for backend in ([asked] if insist else dict.fromkeys([asked, *available])) if asked else available:
            route = replace(padded, backend=backend, share=settings.share_prefixes)
            attention.select(model, attention.NAME)
            obstacle = _flaw(Scorer(model, route, device, dtype), examples, expected, bool(settings.quantize))
            if not obstacle:
                return route
            attention.select(model, padded.stock_attention)
            if backend != "sdpa" and not insist:
                console.notice(f"{backend} attention is not used: {obstacle}.")
    if asked and insist:
        raise UsageError(f"--attn_implementation {asked} can't take effect: {obstacle}. Leave it out.")
    console.notice(f"This model takes the padded path, without shared prefixes: {obstacle}.")
    return padded


def _examples(vocabulary: int) -> list[Tokens]:
    """A stranger, then two that share a prefix."""
    ids = np.random.RandomState(0).randint(vocabulary // 8, vocabulary // 2, 24)
    return [
        Tokens(part, np.arange(len(part)) > 0) for part in (ids[:7], ids[7:18], np.concatenate([ids[7:13], ids[18:]]))
    ]


@torch.no_grad()
def _logit_rule(scorer: Scorer, example: Tokens) -> LogitRule | None:
    head, seen = scorer.model.get_output_embeddings(), []
    if head is None:
        return None

    def amplify(_module: nn.Module, _arguments: Any, output: Tensor) -> Tensor:
        # Large logits show a soft cap that small ones would pass unchanged.
        seen.append((output.float() * (20 / output.float().abs().max().clamp(min=1e-9))).to(output.dtype))
        return seen[-1].clone()

    with head.register_forward_hook(amplify), scorer.autocast():
        logits = scorer.model(**scorer.batch([example]).inputs).logits.float()
    if len(seen) != 1 or seen[0].shape != logits.shape:
        return None
    tolerance = 1e-4 if seen[0].dtype == torch.float32 else 2e-2
    rules = LogitRule.candidates(scorer.model.config)
    return next((rule for rule in rules if torch.allclose(rule(seen[0]), logits, tolerance, tolerance)), None)


def _obstacle(model: Any) -> str | None:
    if other := set(getattr(model.config.get_text_config(), "layer_types", None) or ()) - PLAIN_LAYERS:
        return f"it has {min(other)} layers"
    return None if model._can_set_attn_implementation() else "its attention can't be replaced"


def _flaw(scorer: Scorer, examples: list[Tokens], expected: Tensor, quantized: bool) -> str | None:
    batch, embedded = scorer.batch(examples), []

    def watch(_module: nn.Module, _arguments: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    stranger = len(examples[0].ids) - 1
    try:
        with scorer.model.get_input_embeddings().register_forward_hook(watch), torch.enable_grad():
            with scorer.autocast():
                hidden = scorer.hidden(batch)
            (influence,) = torch.autograd.grad(hidden[stranger:, 0].float().mean(), embedded[0])
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Whatever goes wrong here, the padded path still works.
        return first_line(error).rstrip(".")
    if batch.inputs["flat_layout"].calls < len(structure.blocks(scorer.model)):
        return "not all of its layers use attention"
    if influence.flatten(0, -2)[:stranger].abs().nan_to_num().any():  # Exactly zero in any precision, if isolated.
        return "examples in one row would influence each other"
    error_size = ((hidden.detach() - expected).float().norm(dim=1) / expected.float().norm(dim=1)).mean()
    exact = scorer.dtype == torch.float32 and not quantized and not torch.backends.cuda.matmul.allow_tf32
    if error_size > (1e-3 if exact else 0.25 if quantized else 0.1):
        return "a flat row doesn't give the model's own results"
    return None
