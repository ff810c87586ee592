"""The memory that routed experts and recurrent layers add to a block."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from trainer.model import structure
from trainer.model.layers import compressed, delta_rule, experts, recurrent
from trainer.model.layers.recurrent_layout import SHORTEST_SHARED
from trainer.runtime.numbers import round_up
from trainer.settings.commands.finetune import TrainSettings

TRACED_TOKENS = 256
DELTA_CHUNK = 64


@dataclass(frozen=True)
class ExpertFootprint:
    """A block's routed experts. Sizes are in elements of the compute dtype, and 0 for a dense block."""

    kept_per_token: int = 0
    inputs_per_token: int = 0  # Kept as well, if the experts train or have adapters.
    workspace_per_token: int = 0
    workspace: int = 0  # A dequantized piece of a stack, or a stack's gradient.
    adapter_padding: int = 0  # Each adapter's rank is padded for the grouped matmul.
    token_share: float = 1.0  # The share of a micro-batch that one expert gets.

    @classmethod
    def of(cls, model: PreTrainedModel, block: nn.Module, settings: TrainSettings) -> "ExpertFootprint":
        module = next(filter(structure.stack_names, block.modules()), None)
        if module is None:
            return cls()
        gate_up, down = (getattr(module, name) for name in structure.stack_names(module))  # One matrix per expert.
        expert_count = len(gate_up)
        top_k = structure.experts_per_token(model.config)
        hidden = model.get_input_embeddings().weight.shape[1]
        projected = gate_up[0].numel() // hidden
        inner = down[0].numel() // hidden
        rank = settings.adapter.lora_expert_r or 0
        padded_rank = round_up(rank, experts.ALIGNMENT)
        activation = 4 * inner if hasattr(module, "limit") else inner  # A clamped gate keeps each of its steps.
        kept_by_expert = projected + activation + hidden + 2 * padded_rank + 16
        dequantized_piece = compressed.experts_at_once(gate_up) * gate_up[0].numel() if settings.quantize else 0
        return cls(
            kept_per_token=top_k * kept_by_expert + 2 * expert_count,
            inputs_per_token=top_k * (hidden + inner),
            workspace_per_token=top_k * 2 * max(hidden, projected),
            workspace=dequantized_piece if settings.adapter.use_lora else gate_up.numel(),
            adapter_padding=(padded_rank - rank) * expert_count * (2 * hidden + projected + inner),
            token_share=top_k / expert_count,
        )


@dataclass(frozen=True)
class RecurrentFootprint:
    """What the recurrent layers keep for the backward pass, averaged over all blocks."""

    bytes_per_token: float = 0
    chunk: int = 1  # The reference code pads each sequence to a multiple of this.
    shares_states: bool = False

    @classmethod
    def of(
        cls, model: PreTrainedModel, settings: TrainSettings, dtype: torch.dtype, on_gpu: bool
    ) -> "RecurrentFootprint":
        mixers = recurrent.layers_of(model)
        if not mixers:
            return cls()
        mixer = mixers[0]
        share = min(1.0, len(mixers) / len(structure.blocks(model)))
        hidden = model.get_input_embeddings().weight.shape[1]
        if not recurrent.is_gated_delta_net(mixer):
            return cls(share * _traced_bytes_per_token(mixer, hidden, dtype), getattr(mixer, "chunk_size", 1))
        shares_states = settings.shares_recurrent_states
        if on_gpu and _uses_delta_kernel(settings):
            elements = 3 * mixer.conv_dim + 8 * mixer.value_dim + DELTA_CHUNK * mixer.num_v_heads
            return cls(share * elements * dtype.itemsize, 1, shares_states)
        return cls(share * _traced_bytes_per_token(mixer, hidden, dtype), DELTA_CHUNK, shares_states)

    def kept_bytes(self, segments: Sequence[tuple[int, int]]) -> float:
        """Each segment is its queries and its keys."""
        lengths = [min(keys, queries + SHORTEST_SHARED) if self.shares_states else keys for queries, keys in segments]
        return self.bytes_per_token * sum(round_up(length, self.chunk) for length in lengths)


def _uses_delta_kernel(settings: TrainSettings) -> bool:
    # With --device_memory the plan is for another machine, and the CUDA image has the kernel.
    is_installed = delta_rule.has_kernels() or bool(settings.device_memory)
    is_wanted = not settings.kernels or "delta" in settings.kernels
    return is_installed and is_wanted and settings.fused_layers


def _traced_bytes_per_token(mixer: nn.Module, hidden: int, dtype: torch.dtype) -> float:
    """Count what autograd saves in a forward pass on the meta device. The projections' outputs are left out."""
    meta_mixer = copy.deepcopy(mixer).to("meta", dtype).requires_grad_(False).eval()
    weight_storages = {weight.untyped_storage()._cdata for weight in meta_mixer.parameters()}
    saved_bytes: dict[int, int] = {}  # By storage, so that views count once.

    def count(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage._cdata not in weight_storages:
            saved_bytes[storage._cdata] = storage.nbytes()
        return tensor

    inputs = torch.empty(1, TRACED_TOKENS, hidden, device="meta", dtype=dtype, requires_grad=True)
    try:
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            meta_mixer(inputs)
    except (TypeError, RuntimeError):  # It needs other arguments, or real values.
        return 0
    projected = sum(structure.features(layer)[1] for layer in structure.linears(mixer).values())
    return max(0, sum(saved_bytes.values()) / TRACED_TOKENS - projected * dtype.itemsize)
