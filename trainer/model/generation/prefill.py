"""Run prompts as one packed sequence that fills a cache, and score their references in the same pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from trainer.data.batching import prefix_tree
from trainer.data.batching.prefix_tree import PackedSequence
from trainer.data.store.examples import Tokens
from trainer.model import head
from trainer.model.generation.requests import Prompt
from trainer.model.layers.packed_layout import ThroughCache
from trainer.model.runner import ModelRunner
from trainer.model.transfer import send

TOKENS_AT_ONCE = {"cpu": 1024, "cuda": 8192}


def inputs_of(prompt: Prompt) -> np.ndarray:
    return prefix_tree.inputs_of(prompt.reference) if prompt.reference else np.array(prompt.ids)


def ending_in_label(ids: Sequence[int] | np.ndarray) -> Tokens:
    """With a dummy label at the end, every token is an input, and only the last one's logits are needed."""
    return Tokens(np.append(ids, 0), np.arange(len(ids) + 1) == len(ids))


def hidden_states(runner: ModelRunner, sequence: PackedSequence, through_cache: ThroughCache) -> Tensor:
    """What the head gets at the sequence's `sources`."""
    layout = runner.forward_path.layout(sequence)
    layout.through_cache = through_cache
    runner.sampled_tokens += len(sequence.ids)
    return runner.head_inputs(runner.sequence_inputs(sequence, layout), send(sequence.sources, runner.device))


@dataclass(frozen=True)
class Prefill:
    prompts: Sequence[Prompt]
    sequence: PackedSequence  # Its sources are each prompt's last token, and then those of the references' labels.
    paths: list[np.ndarray]  # Where each prompt's tokens are in it.
    label_counts: list[int]

    @classmethod
    def of(cls, prompts: Sequence[Prompt], share: bool, cached: int = 0) -> "Prefill":
        """All prompts start with `cached` tokens, whose keys the cache puts before the sequence's own."""
        inputs = [inputs_of(prompt)[cached:] for prompt in prompts]
        order = sorted(range(len(inputs)), key=lambda index: inputs[index].tolist())  # Only neighbours share.
        # If every token has a label, `sources` says where each is.
        examples = [Tokens(np.append(inputs[index], 0), np.arange(len(inputs[index]) + 1) > 0) for index in order]
        sequence = prefix_tree.pack(examples, share)
        in_order = np.split(sequence.sources, np.cumsum([len(inputs[index]) for index in order]))
        whole_paths = [in_order[index] for index in np.argsort(order)]
        paths = [path[: len(prompt.ids) - cached] for prompt, path in zip(prompts, whole_paths, strict=True)]
        labels = [np.flatnonzero(prompt.reference.trained if prompt.reference else []) for prompt in prompts]
        label_sources = [path[places - 1 - cached] for path, places in zip(whole_paths, labels, strict=True)]
        starts = np.repeat(sequence.key_edges[:-1], cached)
        sequence = replace(
            sequence,
            positions=sequence.positions + cached,
            keys=np.insert(sequence.keys + cached, starts, np.resize(np.arange(cached), len(starts))),
            key_edges=[edge + segment * cached for segment, edge in enumerate(sequence.key_edges)],
            sources=np.concatenate([[path[-1] for path in paths], *label_sources]),
        )
        return cls(prompts, sequence, paths, list(map(len, labels)))

    def run(self, runner: ModelRunner, through_cache: ThroughCache) -> tuple[Tensor, list[Tensor | None]]:
        """Each prompt's last hidden state, and its reference's scores as [labels, 2]."""
        hidden = hidden_states(runner, self.sequence, through_cache)
        last_states, at_labels = hidden.split([len(self.prompts), sum(self.label_counts)])
        if not len(at_labels):
            return last_states, [None] * len(self.prompts)
        assert runner.forward_path.rule
        targets = [prompt.reference.ids[prompt.reference.trained] for prompt in self.prompts if prompt.reference]
        sent = send(np.concatenate(targets), runner.device, torch.int64)
        scores = head.token_scores(runner.model.get_output_embeddings(), runner.forward_path.rule, at_labels, sent)
        return last_states, [part if len(part) else None for part in scores.split(self.label_counts)]


def summed(scores: Tensor | None) -> tuple[float, float] | None:
    """A reference's loss and correctly predicted tokens."""
    if scores is None:
        return None
    loss, correct = scores.to("cpu", torch.float64).sum(0).tolist()
    return loss, correct
