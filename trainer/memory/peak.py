"""One rank's peak memory in one kind of step, in bytes.

Peak = persistent memory + the largest transient.

Persistent memory is the weights, their gradients and the optimizer's state. A transient is the activations and the
loss's memory at one moment of the step. The estimate decides a run's micro-batches, and through them its bits.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch

from trainer.memory.footprint import FP32, HALF, BlockActivations, BlockShape, ModelShape, stream_width
from trainer.memory.workload import Extremes, MicroBatchShape
from trainer.methods.base import WeightFootprint
from trainer.model import head
from trainer.model.activations import offload
from trainer.model.activations.policy import ActivationPolicy
from trainer.model.layers import flash, sdpa
from trainer.settings.commands.finetune import TrainSettings

HEAP_OVERHEAD = 1.25  # Gaps between the activations on a CPU's heap.
ADAM_BYTES = 8.0  # Per parameter.
OPTIMIZER_BYTES = {"sgd": 0.0, "adamw_8bit": 2.03, "adamw_bnb_8bit": 2.03}
INDEX_BYTES = 24  # Per token.
ATTENTION_WORKSPACE = "attention workspace"  # The use for what the kernel allocates for itself.

Uses = dict[str, float]  # Bytes by use, as --dry_run lists them.


# The search for a policy asks about each micro-batch many times.
_flash_workspace = lru_cache(flash.backward_workspace)


@lru_cache
def _flash_calls(segments: tuple[flash.Segment, ...], window: int | None) -> int:
    return len(flash.calls(segments, window))


class Transient(NamedTuple):
    """What one moment adds to the persistent memory. Gradients and state that don't exist yet count as negative."""

    activations: float
    loss: float = 0
    attention_workspace: float = 0


@dataclass(frozen=True)
class StepMemory(ABC):
    """What a step takes on any device."""

    settings: TrainSettings
    model: ModelShape
    weights: WeightFootprint
    dtype: torch.dtype  # Of the computation.
    shards: int  # The ranks that FSDP splits the weights over, or 1.

    @abstractmethod
    def peaks(self, batches: Extremes, policy: ActivationPolicy) -> Iterator[Uses]:
        """Yield the memory at each moment that may be the largest."""

    def offloaded(self, batch: MicroBatchShape, policy: ActivationPolicy) -> int:
        return 0

    @property
    @abstractmethod
    def _kept_per_token(self) -> float:
        """By one block, for the backward pass."""

    @property
    def optimizer_bytes(self) -> float:
        """Per parameter."""
        return OPTIMIZER_BYTES.get(self.settings.optim, ADAM_BYTES)

    @property
    def _block(self) -> BlockShape:
        return self.model.block

    @property
    def _width(self) -> int:
        """Bytes per element of the compute dtype."""
        return self.dtype.itemsize

    @property
    def _is_autocast(self) -> bool:
        """Whether fp32 matrices get a 16-bit copy where they are used. FSDP gathers them in 16 bits instead."""
        return self._width == HALF and self.shards == 1

    @property
    def _active_in_blocks(self) -> int:
        """The parameters that train in this step, without the embeddings and the head."""
        matrices = self.weights.head_trains + self.weights.embeddings_train
        if self.model.is_tied:
            matrices = min(matrices, 1)
        return max(0, self.weights.active - matrices * self.model.embedding_size)

    @cached_property
    def _persistent(self) -> Uses:
        weights = self.weights
        held = (weights.frozen_bytes + FP32 * weights.active) / self.shards + self._width * weights.buffered
        if self.shards > 1:  # FSDP keeps the embeddings and the head gathered.
            matrices = 1 if self.model.is_tied else 2
            held += matrices * self.model.embedding_size * self._width
        return {
            "weights": held,
            "gradients": FP32 * weights.active / self.shards,
            "optimizer": self.optimizer_bytes * weights.active / self.shards,
        }

    def _block_activations(self, batch: MicroBatchShape) -> float:
        """What one block keeps, without attention's copies and the casts of its weights."""
        recurrent = self.model.recurrent.kept_bytes(batch.segments)
        return batch.tokens * self._kept_per_token + recurrent + self._block.experts.adapter_padding * self._width

    def _repeated_keys(self, batch: MicroBatchShape) -> int:
        """Each sequence that shares a prefix has its own copy of that prefix's keys and values."""
        return 2 * (batch.keys - batch.tokens) * self._block.keys * self._width


@dataclass(frozen=True)
class CpuStepMemory(StepMemory):
    """The heap doesn't shrink within a step, so the activations and the loss add up."""

    def peaks(self, batches: Extremes, policy: ActivationPolicy) -> Iterator[Uses]:
        accumulates = batches.accumulates
        for batch in batches.trained:
            activations = self._activations(batch, policy, accumulates)
            yield self._persistent | {"activations": activations, "loss": self._loss(batch, accumulates)}

    @cached_property
    def _kept_per_token(self) -> float:
        # The heap keeps the size of its deepest pass, so all blocks count, with the trained share spread over them.
        trained_share = self.weights.trained_share * self.weights.depth
        return BlockActivations(self._block, self.settings, trained_share, self.dtype, on_gpu=False).bytes_per_token()

    def _activations(self, batch: MicroBatchShape, policy: ActivationPolicy, accumulates: bool) -> float:
        weights = self.weights
        recomputed = policy.recompute_layers
        blocks = self.model.layers - recomputed + 1  # One more for the gradients of the current block.
        if recomputed:
            blocks += 1  # The one that is being recomputed.
        one_block = self._block_activations(batch) + self._repeated_keys(batch)
        checkpoints = batch.tokens * recomputed * self._block.hidden * FP32
        activations = (blocks * one_block + checkpoints) * HEAP_OVERHEAD
        if not accumulates and self.shards == 1:  # The blocks' gradients then reuse the memory of their activations.
            activations -= min(activations, FP32 * (self._active_in_blocks - weights.buffered))
        if self._is_autocast:
            activations += HALF * (weights.active - weights.buffered)
        return activations

    def _loss(self, batch: MicroBatchShape, accumulates: bool) -> int:
        model = self.model
        if not self.weights.head_trains:
            return FP32 * batch.tokens * (head.CACHED_VOCABULARY_CHUNK + 4 * self._block.hidden)
        logits = min(batch.tokens, head.rows_at_once(model.vocabulary, "cpu")) * model.vocabulary
        elements = max(logits, model.embedding_size)  # The embeddings' gradient comes when the logits are gone.
        if accumulates:
            elements += model.embedding_size
        return FP32 * elements


@dataclass(frozen=True)
class GpuStepMemory(StepMemory):
    """Freed memory is reused, so only the largest moment counts."""

    per_segment: bool  # Whether attention calls SDPA once per segment.
    multiprocessors: int
    offloads_optimizer: bool  # During evaluation.

    def peaks(self, batches: Extremes, policy: ActivationPolicy) -> Iterator[Uses]:
        accumulates = batches.accumulates
        for batch in batches.trained:
            yield from map(self._uses, self._training_transients(batch, policy, accumulates))
        for batch in batches.scored:
            yield from map(self._uses, self._scoring_transients(batch, policy))

    def offloaded(self, batch: MicroBatchShape, policy: ActivationPolicy) -> int:
        if not policy.offload:
            return 0
        return round(self._recomputed_layers(policy)) * offload.host_bytes(self._stream(batch))

    def _uses(self, transient: Transient) -> Uses:
        activations, loss, in_attention = transient
        uses = {"activations": max(0, activations), "loss": loss + min(0, activations)}
        return self._persistent | uses | {ATTENTION_WORKSPACE: in_attention}

    # The moments at which a step can peak

    def _training_transients(
        self, batch: MicroBatchShape, policy: ActivationPolicy, accumulates: bool
    ) -> Iterator[Transient]:
        weights = self.weights
        is_tied = self.model.is_tied
        one_block = self._kept_by_block(batch, policy)
        forward = self._kept_by_forward(batch, one_block, policy)
        workspaces = list(self._backward_workspaces(batch, policy))
        stream = self._stream(batch)
        # Without accumulation, the gradients appear only as the backward pass reaches their weights.
        absent_gradients = 0 if accumulates else FP32 * (weights.active - weights.buffered) / self.shards
        absent_state = self.optimizer_bytes * weights.without_state / self.shards

        # In the loss.
        yield Transient(forward + stream - absent_gradients - absent_state, self._loss(batch))

        # In the top block's backward pass. A tied head's gradient waits for that of the embeddings.
        lowest_block = one_block * min(1, self._backward_layers)
        recomputed_block = max(0, lowest_block - one_block * (self.model.layers - policy.recompute_layers))
        activations = forward + recomputed_block - absent_gradients - absent_state
        if self.settings.fsdp == "shard_grad_op":  # The blocks that the workspace gathers are still there.
            activations -= 2 * self._block.parameters * self._width
        head_gradient = self._head_gradient if is_tied or not accumulates else 0
        for workspace, in_attention in workspaces:
            yield Transient(activations + workspace, head_gradient, in_attention)

        # In the lowest block's backward pass.
        still_absent = min(absent_gradients, self._last_gradients)
        activations = lowest_block + self._masks(batch) - still_absent - absent_state
        head_gradient = self._head_gradient if is_tied and accumulates else 0
        for workspace, in_attention in workspaces:
            yield Transient(activations + workspace, head_gradient, in_attention)

        # In the embeddings' backward pass.
        yield Transient(stream - absent_state, self._embedding_gradients(accumulates))

        # In the optimizer's update, where unfused AdamW makes a temporary for each parameter.
        is_unfused = self.settings.optim == "adamw_torch"
        yield Transient(FP32 * weights.active / self.shards if is_unfused else 0)

    def _scoring_transients(self, batch: MicroBatchShape, policy: ActivationPolicy) -> Iterator[Transient]:
        weights = self.weights
        block = self._block
        absent: float = FP32 * (weights.active - weights.buffered)  # The gradients.
        if self.offloads_optimizer:
            absent += self.optimizer_bytes * weights.active
        stream = self._stream(batch) - absent / self.shards

        # In a block's attention: the queries, keys and values, before and after their norms and RoPE.
        states = 3 * batch.tokens * (block.queries + block.keys) * self._width + self._repeated_keys(batch)
        yield Transient(stream + 2 * self._stream(batch) + states + self._masks(batch))

        # In its MLP.
        tokens = self._mlp_tokens(batch, policy)
        mlp = 3 * tokens * block.inner * self._width + 2 * self._stream(batch)
        if tokens < batch.tokens:  # The MLP's input, the tiles' outputs and their concatenation.
            mlp += 3 * self._stream(batch)
        experts = (2 * tokens * block.experts.workspace_per_token + block.experts.workspace) * self._width
        yield Transient(stream + (mlp + experts + self._masks(batch) + self._scores(batch)))

        # In the head: fp32 logits, and their log-softmax.
        bytes_per_logit = 2 * FP32
        if self.model.caps_logits:
            bytes_per_logit += self._width
        rows = head.chunk_rows(batch.labels, self.model.vocabulary, "cuda")
        yield Transient(stream, bytes_per_logit * rows * self.model.vocabulary)

    # What the forward pass keeps

    @cached_property
    def _kept_per_token(self) -> float:
        trained_share = self.weights.trained_share
        return BlockActivations(self._block, self.settings, trained_share, self.dtype, on_gpu=True).bytes_per_token()

    @cached_property
    def _mlp_kept_per_token(self) -> float:
        """The part of that which the MLP keeps, with its input if it needs that."""
        rest = self.model.block_without_mlp
        without_mlp = BlockActivations(rest, self.settings, self.weights.trained_share, self.dtype, on_gpu=True)
        return self._kept_per_token - without_mlp.bytes_per_token()

    @cached_property
    def _stream_width(self) -> int:
        return stream_width(self.settings, self.weights.trained_share, self.dtype)

    @property
    def _backward_layers(self) -> float:
        """The blocks that the backward pass goes through."""
        return self.model.layers * self.weights.depth

    @property
    def _weight_casts(self) -> int:
        """Autocast's copies of all blocks' matrices. Each lasts as long as its block's activations."""
        if not self._is_autocast:
            return 0
        return HALF * (self._active_in_blocks + self.weights.frozen_in_fp32 - self.weights.buffered)

    def _stream(self, batch: MicroBatchShape) -> int:
        """One copy of the residual stream."""
        return batch.tokens * self._block.hidden * self._stream_width

    @property
    def _mlp_parameters(self) -> int:
        return self._block.parameters - self.model.block_without_mlp.parameters

    def _recomputed_layers(self, policy: ActivationPolicy) -> float:
        """Of those that the backward pass goes through."""
        return max(0, self._backward_layers - (self.model.layers - policy.recompute_layers))

    def _mlp_tokens(self, batch: MicroBatchShape, policy: ActivationPolicy) -> int:
        """The tokens that the MLP works on at once."""
        if policy.tile_tokens and self.model.can_tile:
            return min(batch.tokens, policy.tile_tokens)
        return batch.tokens

    def _kept_by_mlp(self, tokens: int) -> float:
        mlp_share = self._mlp_parameters / max(1, self._block.parameters)
        return tokens * self._mlp_kept_per_token + mlp_share * self._weight_casts / self.model.layers

    def _kept_by_block(self, batch: MicroBatchShape, policy: ActivationPolicy) -> float:
        """By a block that isn't recomputed."""
        kept = self._block_activations(batch) + self._weight_casts / self.model.layers + self._kept_by_attention(batch)
        adapter = self.settings.adapter
        if adapter.use_dora and adapter.lora_dropout and not self.settings.fuses_adapters:
            # peft then keeps a copy of each weight.
            kept += self._width * sum(linear.inputs * linear.outputs for linear in self._block.adapted)
        if self._mlp_tokens(batch, policy) < batch.tokens:  # A tiled MLP keeps only its input.
            kept += self._stream(batch) - self._kept_by_mlp(batch.tokens)
        return kept

    def _kept_by_forward(self, batch: MicroBatchShape, one_block: float, policy: ActivationPolicy) -> float:
        block = self._block
        recomputed_layers = self._recomputed_layers(policy)
        kept = (self._backward_layers - recomputed_layers) * one_block
        if not policy.offload:
            kept += recomputed_layers * self._stream(batch)  # These keep only their input.
        kept += (1 - self.weights.depth) * self._weight_casts + self._masks(batch)
        rope_tables = 2 * block.queries // block.heads * self._stream_width
        kept += batch.tokens * (rope_tables + INDEX_BYTES)
        if self.settings.fsdp == "shard_grad_op":  # The blocks stay gathered until the backward pass.
            kept += self.model.layers * block.parameters * self._width
        return kept

    def _kept_by_attention(self, batch: MicroBatchShape) -> int:
        block = self._block
        copies = 0
        if self.per_segment and not block.caps_scores:
            copies += 2 * batch.keys * (block.queries - block.keys)  # Grouped keys and values, once per query head.
        if self._has_several_calls(batch):
            copies += batch.tokens * block.queries  # Their outputs, concatenated.
        return self._repeated_keys(batch) + copies * self._width + self._scores(batch)

    def _has_several_calls(self, batch: MicroBatchShape) -> bool:
        """Whether a layer calls an attention kernel more than once."""
        block = self._block
        if not self.per_segment:
            return _flash_calls(batch.segments, block.window) > 1
        if batch.mask or block.caps_scores:
            return False
        return len(batch.segments) > 1 or batch.longest > (block.window or batch.longest)

    def _scores(self, batch: MicroBatchShape) -> int:
        """In a padded batch, a layer keeps its mask, or where SDPA can't be used, every head's scores."""
        if self._block.keeps_scores:
            return batch.mask * self._block.heads * (FP32 + self._width)
        return batch.mask * self._width

    def _masks(self, batch: MicroBatchShape) -> int:
        """Those that all layers share: a padded batch's, or SDPA's one for the queries past the window."""
        if batch.mask:
            return batch.mask * self._block.heads * self._width if self._block.has_alibi else batch.mask
        window = self._block.window
        if not (self.per_segment and window) or batch.longest <= window:
            return 0
        return sdpa.WINDOW_TILE * (sdpa.WINDOW_TILE + window) * self._width

    # What the backward pass needs

    def _backward_workspaces(self, batch: MicroBatchShape, policy: ActivationPolicy) -> Iterator[tuple[float, int]]:
        """The temporaries of a block's backward pass, in its MLP and in its attention, and the kernel's own."""
        stream = self._stream(batch)
        workspace: float = 2 * stream
        if self.shards > 1:  # FSDP gathers this block and the next, and holds this one's unsharded gradient.
            workspace += self._block.parameters * (2 * self._width + FP32 * self.weights.trained_share)

        tokens = self._mlp_tokens(batch, policy)
        in_mlp: float = max(self._mlp_workspaces(tokens))
        kept_for_mlp = self._kept_by_mlp(tokens)
        if tokens < batch.tokens:
            in_mlp += kept_for_mlp  # One tile, recomputed.
            gradient_width = self._width if self.shards > 1 else FP32
            in_mlp += gradient_width * self._mlp_parameters * self.weights.trained_share  # The tiles' sum so far.
            kept_for_mlp = stream
        yield workspace + in_mlp, 0

        # By attention's turn, the MLP's activations, its norm's input and one gradient of the stream are freed.
        freed = kept_for_mlp + 2 * stream
        yield workspace - freed + self._attention_temporaries(batch), self._flash_workspace(batch)

    def _attention_temporaries(self, batch: MicroBatchShape) -> int:
        block = self._block
        keys = batch.keys * (block.queries if self.per_segment else block.keys)
        if not self.per_segment and self._has_several_calls(batch):
            keys *= 3  # One call's gradient, that padded to all keys, and the sum so far.
        gradients = 2 * (batch.tokens * block.queries + keys) * self._width
        if block.keeps_scores and batch.mask:
            return gradients + 2 * self._scores(batch)
        if block.caps_scores and self.per_segment:
            largest_tile = max(min(queries, sdpa.CAPPED_TILE) * keys for queries, keys in batch.segments)
            return gradients + largest_tile * block.heads * 3 * (self._width + FP32)
        return gradients

    def _mlp_workspaces(self, tokens: int) -> Iterator[int]:
        block = self._block
        width = self._width
        inner = tokens * block.inner * width
        dequantized = block.largest_matrix * width if self.settings.quantize else 0
        yield 3 * inner + dequantized

        # A weight's gradient comes in the compute dtype, and then in fp32.
        weight_bytes = width + FP32 if self.weights.trained_share else width
        if self.weights.trained_share:
            yield inner + block.largest_matrix * weight_bytes
        yield tokens * block.experts.workspace_per_token * width + block.experts.workspace * weight_bytes

        if self.settings.adapter.use_dora and self.settings.fuses_adapters:
            yield 4 * inner + dequantized
            yield 2 * FP32 * block.largest_matrix  # For its rows' norms.
        elif self.settings.adapter.use_dora:
            # peft multiplies the adapter by an identity matrix, and takes the norm of its sum with the weight in fp32.
            for inputs, outputs in block.adapted:
                yield 3 * inner + 6 * tokens * outputs + max(6 * inputs**2, 16 * inputs * outputs)

    def _flash_workspace(self, batch: MicroBatchShape) -> int:
        if self.per_segment:
            return 0
        block = self._block
        head_size = block.queries // block.heads
        key_heads = block.keys // head_size
        return _flash_workspace(batch.segments, None, block.heads, key_heads, head_size, self.multiprocessors)

    @property
    def _last_gradients(self) -> float:
        """Those that are still to come in the lowest block: about half of its own, and the embeddings'."""
        parameters = (self._active_in_blocks - self.weights.buffered) / self._backward_layers / 2
        if self.weights.embeddings_train and not self.model.is_tied:
            parameters += self.model.embedding_size
        return FP32 * parameters / self.shards

    @property
    def _head_gradient(self) -> int:
        return FP32 * self.model.embedding_size if self.weights.head_trains else 0

    def _embedding_gradients(self, accumulates: bool) -> int:
        """The temporary copies of the embeddings' gradient."""
        if not self.weights.embeddings_train:
            return 0
        copies = 2 if self.model.is_tied else 0
        if accumulates:
            copies += 1
        return copies * FP32 * self.model.embedding_size

    # The loss

    def _loss(self, batch: MicroBatchShape) -> int:
        kernels = self.settings.kernels
        is_fused = kernels is None or "loss" in kernels
        bytes_per_logit = self._width
        if not is_fused and self._width == HALF:
            bytes_per_logit += FP32
        if not is_fused and self.model.caps_logits:
            bytes_per_logit += 3 * FP32
        rows = head.chunk_rows(batch.labels, self.model.vocabulary, "cuda", is_fused)
        logits = rows * self.model.vocabulary * bytes_per_logit
        hidden_states = batch.labels * self._block.hidden * (self._stream_width + FP32)  # And their gradient.
        return logits + hidden_states + self._head_cast + self._head_gradient

    @property
    def _head_cast(self) -> int:
        """The head's copy in the compute dtype, if it is held in another."""
        weights = self.weights
        is_fp32 = weights.head_trains or weights.frozen_in_fp32 > 0
        is_cast = weights.head_is_half or (is_fp32 and self._is_autocast)
        return self.model.embedding_size * self._width if is_cast else 0
