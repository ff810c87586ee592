"""Run a model on a micro-batch, and return its loss, its log-probabilities or its hidden states."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from trainer.data.batching import prefix_tree
from trainer.data.batching.prefix_tree import PackedSequence
from trainer.data.store.examples import Tokens
from trainer.model import head, structure
from trainer.model.generation.kv_cache import KeyValueCache
from trainer.model.layers import onednn
from trainer.model.layers.packed_layout import AttentionCall, PackedLayout
from trainer.model.layers.routing import RouterMonitor
from trainer.model.transfer import send
from trainer.model.vision.inputs import ModelInputs, Vision

PADDED = "padded"


@dataclass(frozen=True)
class ForwardPath:
    """How a model is run. `probe.choose_forward_path` decides."""

    backend: str  # A key of `attention.BACKENDS`, or PADDED.
    reference_attention: str  # The `attn_implementation` that the model was loaded with.
    rule: head.LogitRule | None  # None: only the model itself can compute its logits.
    share: bool = False  # Compute a shared prefix once.
    fused_loss: bool = False
    fused_decoding: bool = False
    attention_calls: tuple[AttentionCall, ...] = ()
    rereads_prefixes: bool = False  # The model has recurrent layers that can't share a state.
    legacy_attention: bool = False  # The run keeps `Legacy.FIRST_ATTENTION`.
    legacy_arithmetic: bool = False  # The run keeps `Legacy.FIRST_ARITHMETIC`.

    def layout(self, sequence: PackedSequence) -> PackedLayout:
        return PackedLayout(
            sequence, self.backend, legacy=self.legacy_attention, legacy_arithmetic=self.legacy_arithmetic
        )


@dataclass
class CollatedBatch:
    """A micro-batch on the device. The hidden state at `sources[i]` predicts `targets[i]` of example `owners[i]`."""

    inputs: ModelInputs
    sources: Tensor  # Positions in the flattened output.
    targets: Tensor
    owners: np.ndarray
    uses: np.ndarray | None  # For each position, how many examples it is part of.


class _HeadReachedError(Exception):
    """Carries the hidden states out of the model's forward pass, before it computes any logits."""


class ModelRunner(nn.Module):
    def __init__(
        self, model: PreTrainedModel, forward_path: ForwardPath, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.model = model
        self.forward_path = forward_path
        self.device = device
        self.dtype = dtype
        self.routing: RouterMonitor | None = None
        self.vision: Vision | None = None  # None if the model takes only text.
        # Tokens that went through the model, when training or scoring, and when sampling.
        self.computed_tokens = 0
        self.sampled_tokens = 0
        # If this is a list, `summed_loss` adds its examples and each of their labels' losses.
        self.seen_losses: list[tuple[Sequence[Tokens], Tensor]] | None = None
        # See `generation/stacking.py`.
        self.is_stacked = False
        self.stacked_head: Callable[[Tensor], Tensor] | None = None

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False)

    def fastest_matmuls(self) -> AbstractContextManager[None]:
        """For forward and backward passes."""
        takes_onednn = self.device.type == "cpu" and onednn.is_faster() and not self.forward_path.legacy_arithmetic
        return onednn.matmuls() if takes_onednn else nullcontext()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        was_training = self.training
        self.eval()
        try:
            with self.fastest_matmuls():
                yield
        finally:
            self.train(was_training)

    # What callers ask for. Each calls the module itself, because FSDP gathers the weights only then.

    def summed_loss(self, examples: Sequence[Tokens]) -> Tensor:
        """The cross-entropy, summed over all trained tokens."""
        label_losses: list[Tensor] = []
        loss = self(examples, partial(self._summed_loss, label_losses=label_losses))
        if self.seen_losses is not None:
            self.seen_losses.append((examples, label_losses[0].detach().to(self.device)))
        return loss

    def log_probs(self, sequences: Sequence[Tokens], temperature: float = 1.0) -> Sequence[Tensor]:
        """For each sequence, the log-probability of each of its trained tokens, with a gradient."""
        losses = self(sequences, partial(self._label_losses, temperature=temperature))
        return (-losses).split([int(sequence.trained.sum()) for sequence in sequences])

    def map_logits(self, sequences: Sequence[Tokens], function: head.OfLogits) -> Tensor:
        """What `function` makes of each trained token's logits. Those exist only a chunk at a time."""
        return self(sequences, partial(self._map_logits, function=function))

    def example_scores(self, examples: Sequence[Tokens]) -> Tensor:
        """[examples, 2]: the summed loss and the correctly predicted tokens, in fp64 on the CPU."""
        return self(examples, partial(self._example_scores, examples=len(examples)))

    def hidden_states(self, examples: Sequence[Tokens]) -> Tensor:
        """[trained tokens, hidden]. This skips the head, and doesn't count towards `computed_tokens`."""
        return self(examples, self._hidden_states)

    def label_logits(self, examples: Sequence[Tokens]) -> Tensor:
        """[trained tokens, vocabulary], so for a few labels only."""
        if self.forward_path.rule is None:
            return self(examples, self._model_logits)
        return self(examples, lambda batch: self.logits(self._hidden_states(batch)))

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocabulary], in fp32."""
        rule = self.forward_path.rule
        assert rule
        if self.stacked_head:
            return rule(self.stacked_head(hidden))
        return head.logits(self.model.get_output_embeddings(), rule, hidden)

    def forward(self, examples: Sequence[Tokens], compute: Callable[[CollatedBatch], Tensor]) -> Tensor:
        batch = self.collate(examples)
        with self.autocast(), self._watch_routers(batch):
            return compute(batch)

    # Running the model

    def _watch_routers(self, batch: CollatedBatch) -> AbstractContextManager[None]:
        if not (self.routing and self.routing.stats and batch.uses is not None):
            return nullcontext()
        return self.routing.forward_pass(send(batch.uses, self.device, torch.float32))

    def _summed_loss(self, batch: CollatedBatch, label_losses: list[Tensor]) -> Tensor:
        self.computed_tokens += batch.inputs["input_ids"].numel()
        path = self.forward_path
        if path.rule is None:
            log_probs = self._model_logits(batch).log_softmax(-1)
            label_losses.append(functional.nll_loss(log_probs.detach(), batch.targets, reduction="none"))
            return functional.nll_loss(log_probs, batch.targets, reduction="sum")
        hidden = self._hidden_states(batch)
        layer = self.model.get_output_embeddings()
        return head.summed_loss(layer, path.rule, hidden, batch.targets, path.fused_loss, label_losses).to(self.device)

    def _label_losses(self, batch: CollatedBatch, temperature: float) -> Tensor:
        self.computed_tokens += batch.inputs["input_ids"].numel()
        path = self.forward_path
        if path.rule is None:
            return functional.cross_entropy(self._model_logits(batch).div(temperature), batch.targets, reduction="none")
        hidden = self._hidden_states(batch)
        rule = path.rule.at_temperature(temperature)
        layer = self.model.get_output_embeddings()
        return head.token_losses(layer, rule, hidden, batch.targets, path.fused_loss).to(self.device)

    def _map_logits(self, batch: CollatedBatch, function: head.OfLogits) -> Tensor:
        self.computed_tokens += batch.inputs["input_ids"].numel()
        rule = self.forward_path.rule
        if rule is None:
            return function(self._model_logits(batch), slice(None))
        hidden = self._hidden_states(batch)
        return head.map_logits(self.model.get_output_embeddings(), rule, hidden, function).to(self.device)

    def _example_scores(self, batch: CollatedBatch, examples: int) -> Tensor:
        self.computed_tokens += batch.inputs["input_ids"].numel()
        if self.forward_path.rule is None:
            scores = head.scores_from_logits(self._model_logits(batch), batch.targets)
        else:
            hidden = self._hidden_states(batch)
            scores = head.token_scores(
                self.model.get_output_embeddings(), self.forward_path.rule, hidden, batch.targets
            )
        totals = torch.zeros(examples, 2, dtype=torch.float64)
        return totals.index_add_(0, torch.from_numpy(batch.owners), scores.to("cpu", torch.float64))

    def _model_logits(self, batch: CollatedBatch) -> Tensor:
        """[trained tokens, vocabulary], from the model's full logits."""
        return self.model(**batch.inputs).logits.flatten(0, 1)[batch.sources].float()

    def _hidden_states(self, batch: CollatedBatch) -> Tensor:
        return self.head_inputs(batch.inputs, batch.sources)

    def head_inputs(self, inputs: ModelInputs, sources: Tensor | None) -> Tensor:
        """[sources, hidden]: what the head would receive at those positions of the flattened output, or at all."""

        def stop_at_head(_module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            raise _HeadReachedError(arguments[0])

        with self.model.get_output_embeddings().register_forward_pre_hook(stop_at_head):
            try:
                self.model(**inputs)
            except _HeadReachedError as reached:
                hidden = reached.args[0].flatten(0, 1)
                return hidden if sources is None else hidden.index_select(0, sources.to(hidden.device))
        raise AssertionError("The model never called its head.")

    # Collating

    def collate(self, examples: Sequence[Tokens]) -> CollatedBatch:
        # LongRoPE picks its angles by the example's length, so dropping the last tokens must not cross its limit.
        limit = structure.rope_switch(self.model.config) or 0
        keeps_all_tokens = any(len(prefix_tree.inputs_of(example)) <= limit < len(example.ids) for example in examples)
        sequence = prefix_tree.pack(examples, self.forward_path.share, keeps_all_tokens)
        if self.forward_path.backend == PADDED:
            return self._collate_padded(sequence)
        return CollatedBatch(
            inputs=self.sequence_inputs(sequence, self.forward_path.layout(sequence)),
            sources=send(sequence.sources, self.device),
            targets=send(sequence.targets, self.device),
            owners=sequence.owners,
            uses=sequence.uses,
        )

    def expect(self, sequences: Iterable[Sequence[int] | np.ndarray]) -> None:
        """Begin to prepare what these sequences need. They come next, in this order."""
        if self.vision:
            self.vision.expect(sequences)

    def sequence_inputs(self, sequence: PackedSequence, layout: PackedLayout) -> ModelInputs:
        ids, positions = send(np.stack([sequence.ids, sequence.positions]), self.device)
        inputs = self.packed_inputs(ids, positions, layout)
        if self.vision and self.vision.is_in(sequence.histories):
            layout.images_see_both_ways = self.vision.family.both_ways
            inputs |= self.vision.packed(sequence)
        return inputs

    def packed_inputs(self, ids: Tensor, positions: Tensor, layout: PackedLayout | KeyValueCache) -> ModelInputs:
        return {
            "input_ids": ids[None],
            "position_ids": positions[None],
            "packed_layout": layout,
            "use_cache": False,
        }

    def _collate_padded(self, sequence: PackedSequence) -> CollatedBatch:
        """Give each example a row, padded on the right."""
        lengths = np.diff(sequence.query_edges)
        is_token = np.arange(lengths.max()) < lengths[:, None]  # [examples, longest]
        ids = np.zeros(is_token.shape, dtype=np.int64)
        ids[is_token] = sequence.ids
        inputs = {
            "input_ids": send(ids, self.device),
            "attention_mask": send(is_token.astype(np.int64), self.device),
            "use_cache": False,
        }
        if self.vision and self.vision.is_in([ids]):
            inputs |= self.vision.padded(ids, np.indices(ids.shape)[1])
        return CollatedBatch(
            inputs=inputs,
            sources=send(np.flatnonzero(is_token)[sequence.sources], self.device),
            targets=send(sequence.targets, self.device),
            owners=sequence.owners,
            uses=is_token.flatten(),
        )
