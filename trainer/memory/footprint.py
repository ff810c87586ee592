"""A model's shapes, and the activations that one of its blocks keeps per token."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from trainer.memory.family_footprint import ExpertFootprint, RecurrentFootprint
from trainer.model import head, structure
from trainer.model.activations import tiling
from trainer.model.layers import flash, fused
from trainer.settings.commands.finetune import TrainSettings

FP32 = 4  # Bytes per element.
HALF = 2


class LinearShape(NamedTuple):
    inputs: int
    outputs: int


@dataclass(frozen=True)
class BlockShape:
    """A model's largest block. Widths are in elements per token."""

    hidden: int
    inner: int  # The MLP's.
    heads: int
    queries: int
    keys: int  # The values are as wide.
    linears: list[LinearShape]
    adapted: list[LinearShape]  # Those with an adapter.
    largest_matrix: int
    parameters: int
    norms: int
    has_qk_norm: bool
    has_fused_norms: bool
    has_fused_mlp: bool
    has_stepwise_gelu: bool  # `gelu_new` is several operations, which each keep their input.
    caps_scores: bool
    keeps_scores: bool  # In a padded batch. A model's custom attention code is assumed to.
    has_alibi: bool  # Falcon's, which makes a mask for each head.
    window: int | None
    experts: ExpertFootprint

    @classmethod
    def of(cls, model: PreTrainedModel, block: nn.Module, settings: TrainSettings) -> "BlockShape":
        config = model.config
        text_config = config.get_text_config()
        linears = {name: LinearShape(*structure.features(layer)) for name, layer in structure.linears(block).items()}
        hidden = model.get_input_embeddings().weight.shape[1]
        into_stream = [linear for linear in linears.values() if linear.outputs == hidden]
        heads = structure.config_value(config, "num_attention_heads") or 1
        key_heads = structure.config_value(config, "num_key_value_heads") or heads
        head_dim = structure.config_value(config, "head_dim") or hidden // heads
        caps_scores = bool(structure.config_value(config, "attn_logit_softcapping"))
        is_eager = text_config._attn_implementation == "eager"
        fused_classes = {type(fused.replacement(module)) for module in block.modules() if settings.fused_layers}
        return cls(
            hidden=hidden,
            inner=into_stream[-1].inputs if into_stream else hidden,
            heads=heads,
            queries=heads * head_dim,
            keys=key_heads * head_dim,
            linears=list(linears.values()),
            adapted=[linear for name, linear in linears.items() if _is_adapted(name, settings)],
            largest_matrix=max((linear.inputs * linear.outputs for linear in linears.values()), default=0),
            parameters=structure.parameter_count(block),
            norms=sum("Norm" in type(child).__name__ for child in block.children()),
            has_qk_norm=any(name.endswith(".q_norm") for name, _ in block.named_modules()),
            has_fused_norms=fused.FusedRMSNorm in fused_classes,
            has_fused_mlp=fused.FusedMLP in fused_classes,
            has_stepwise_gelu=getattr(text_config, "activation_function", "") == "gelu_new",
            caps_scores=caps_scores,
            keeps_scores=heads > 1 and (is_eager or caps_scores or not model._can_set_attn_implementation()),
            has_alibi=bool(structure.config_value(config, "alibi")),
            window=structure.config_value(config, "sliding_window"),
            experts=ExpertFootprint.of(model, block, settings),
        )

    def without(self, mlps: list[nn.Module], block: nn.Module, settings: TrainSettings) -> "BlockShape":
        """What is left of `block`, which has this shape, without these MLPs and routed experts."""
        inside = {module for mlp in mlps for module in mlp.modules()}.intersection(block.modules())
        if not inside:
            return self
        others = {name: layer for name, layer in structure.linears(block).items() if layer not in inside}
        linears = {name: LinearShape(*structure.features(layer)) for name, layer in others.items()}
        in_mlps = sum(weight.numel() for module in inside for weight in module.parameters(recurse=False))
        return replace(
            self,
            inner=0,
            linears=list(linears.values()),
            adapted=[linear for name, linear in linears.items() if _is_adapted(name, settings)],
            parameters=self.parameters - in_mlps,
            experts=ExpertFootprint(),
        )

    @property
    def dense_inner(self) -> int:
        """The width of the dense MLP, or 0 if the block has only routed experts."""
        into_stream = sum(linear.outputs == self.hidden for linear in self.linears)
        return self.inner if into_stream > 1 or not self.experts.kept_per_token else 0

    def attends_per_segment(self, backend: str) -> bool:
        """Whether a GPU that tries `backend` first ends up calling SDPA once per segment."""
        if backend not in ("flash_attention_2", "varlen"):
            return True
        return self.queries > flash.LARGEST_HEAD * self.heads or (self.caps_scores and backend == "varlen")


@dataclass(frozen=True)
class ModelShape:
    parameters: int
    layers: int
    vocabulary: int
    is_tied: bool
    caps_logits: bool
    can_recompute: bool
    block: BlockShape
    block_without_mlp: BlockShape  # Without what can be tiled.
    recurrent: RecurrentFootprint

    @classmethod
    def of(cls, model: PreTrainedModel, settings: TrainSettings, dtype: torch.dtype, on_gpu: bool) -> "ModelShape":
        blocks = structure.blocks(model).values()
        largest = max(blocks, key=structure.parameter_count, default=nn.Identity())
        block = BlockShape.of(model, largest, settings)
        return cls(
            parameters=structure.parameter_count(model),
            layers=len(blocks),
            vocabulary=len(model.get_input_embeddings().weight),
            is_tied=structure.is_tied(model),
            caps_logits=bool(head.LogitRule.candidates(model.config)[0].softcap),
            can_recompute=hasattr(largest, "gradient_checkpointing"),
            block=block,
            block_without_mlp=block.without(tiling.modules(model), largest, settings),
            recurrent=RecurrentFootprint.of(model, settings, dtype, on_gpu),
        )

    @property
    def can_tile(self) -> bool:
        return self.block_without_mlp != self.block

    @property
    def embedding_size(self) -> int:
        """Elements of the embeddings. The head has as many."""
        return self.vocabulary * self.block.hidden


def _is_adapted(name: str, settings: TrainSettings) -> bool:
    targets = settings.adapter.lora_target_modules
    is_named = any(f".{name}".endswith(f".{target}") for target in targets)
    return settings.adapter.use_lora and (is_named or "all-linear" in targets)


def stream_width(settings: TrainSettings, trained_share: float, dtype: torch.dtype) -> int:
    """Bytes per element of the residual stream. fp32 embeddings make it fp32, unless FSDP casts them."""
    is_saved_whole = any("embed" in name or "wte" in name for name in settings.adapter.lora_modules_to_save)
    are_fp32 = is_saved_whole or trained_share == 1 or settings.trains_embeddings_beside_blocks or settings.method
    return FP32 if are_fp32 and not settings.fsdp else dtype.itemsize


@dataclass(frozen=True)
class BlockActivations:
    """What one block keeps per token for the backward pass: its norms' inputs, and its projections' outputs and inputs.

    A projection's input is kept only where a weight or an adapter trains.
    """

    block: BlockShape
    settings: TrainSettings
    trained_share: float  # Of the block's base weights.
    dtype: torch.dtype
    on_gpu: bool

    def bytes_per_token(self) -> float:
        adapter = self.settings.adapter
        width = self.dtype.itemsize
        other_bytes = self._norm_input_bytes()
        if self.on_gpu:
            other_bytes += FP32 * self.block.heads  # Attention's log-sum-exp.
        elements = self._outputs()
        if not self.block.adapted:
            return other_bytes + width * (elements + self.trained_share * self._inputs_of_weights())

        if adapter.lora_dropout:  # Each adapter keeps its input after dropout, and the mask.
            mask_width = 1 if self.on_gpu else FP32
            other_bytes += self._input_of_each_adapter * (width + mask_width)
        else:
            elements += self._inputs_of_adapters()
        elements += self._inside_adapters()
        if adapter.use_dora and self.settings.quantize and not self.settings.fused_layers:
            width = FP32  # peft leaves those in fp32.
        return other_bytes + width * elements

    @property
    def _stream_width(self) -> int:
        return stream_width(self.settings, self.trained_share, self.dtype)

    @property
    def _stream_is_cast(self) -> bool:
        return self._stream_width != self.dtype.itemsize

    @property
    def _attention_output_copy(self) -> int:
        """On a GPU, the output projection reads the tensor that attention keeps anyway."""
        return 0 if self.on_gpu else self.block.queries

    @property
    def _distinct_inputs(self) -> int:
        """Sibling projections, such as q, k and v, read the same tensor."""
        norm_outputs = 2 if self.block.inner else 1
        return norm_outputs * self.block.hidden + self.block.dense_inner + self._attention_output_copy

    @property
    def _input_of_each_adapter(self) -> int:
        return sum(linear.inputs for linear in self.block.adapted)

    def _norm_input_bytes(self) -> int:
        """Two of a block's norms read the residual stream, and any others a projection's output."""
        block = self.block
        on_stream = min(2, block.norms) * block.hidden
        others = max(0, block.norms - 2) * block.hidden
        if block.has_qk_norm:
            others += block.queries + block.keys
        if block.has_fused_norms:
            return on_stream * self._stream_width + others * self.dtype.itemsize
        norms_train = self.trained_share == 1 or self.settings.trains_embeddings_beside_blocks
        copies = 2 if norms_train else 1
        return (on_stream + others) * FP32 * copies

    def _outputs(self) -> float:
        """Attention or the activation keeps every projection's output, except those that are added to the stream."""
        block = self.block
        projected = sum(linear.outputs for linear in block.linears) - 2 * block.hidden
        elements: float = projected + block.queries + block.experts.kept_per_token
        expert_share = 1 if self.settings.adapter.lora_expert_r else self.trained_share
        elements += block.experts.inputs_per_token * expert_share
        if not block.dense_inner:  # Then only one projection is added to the stream.
            elements += block.hidden
        if not block.has_fused_mlp:
            elements += block.dense_inner * (4 if block.has_stepwise_gelu else 1)
        return elements

    def _inputs_of_weights(self) -> int:
        if self._stream_is_cast and not self.block.has_fused_mlp:
            return self._distinct_inputs + 3 * self.block.hidden  # Autocast casts it once for each layer that reads it.
        return self._distinct_inputs

    def _inputs_of_adapters(self) -> int:
        block = self.block
        settings = self.settings
        are_fused = settings.fuses_adapters
        if are_fused and block.has_fused_norms and (block.has_fused_mlp or not block.dense_inner):
            # The backward pass recomputes the inputs, except copies that were cast from an fp32 stream.
            cast_copies = 2 * block.hidden if self._stream_is_cast else 0
            return self._attention_output_copy + cast_copies
        if are_fused or (settings.quantize and not settings.fused_layers) or self.dtype.itemsize == FP32:
            return min(self._input_of_each_adapter, self._distinct_inputs)
        return self._input_of_each_adapter  # peft upcasts the input for each adapter, and autocast casts it back.

    def _inside_adapters(self) -> int:
        adapter = self.settings.adapter
        elements = adapter.lora_r * len(self.block.adapted)
        if adapter.use_dora:
            copies = 1 if self.settings.fuses_adapters else 2
            elements += copies * sum(linear.outputs for linear in self.block.adapted)
        return elements
