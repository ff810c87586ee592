"""Run the recurrent and convolutional layers of hybrid models on a packed sequence, with a fresh state per example."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from trainer.model import structure
from trainer.model.layers import delta_rule
from trainer.model.layers.fused import FusedLayer
from trainer.model.layers.packed_layout import PackedLayout

GATED_DELTA_NETS = ("Qwen3NextGatedDeltaNet", "Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet")
ONLY_CONVOLUTIONS = ("Lfm2ShortConv", "Lfm2MoeShortConv")


def layers_of(model: PreTrainedModel) -> list[Any]:
    """The layers that mix tokens without attention. Their attributes differ by family."""
    return [layer for block in structure.blocks(model).values() for layer in _in_block(block)]


def _in_block(block: nn.Module) -> list[nn.Module]:
    """Every kind of recurrent layer has a short convolution along the sequence."""
    return [module for module in block.modules() if any(isinstance(child, nn.Conv1d) for child in module.children())]


def is_gated_delta_net(layer: nn.Module) -> bool:
    return type(layer).__name__ in GATED_DELTA_NETS and getattr(layer, "activation", None) == "silu"


def rereads_prefixes(model: PreTrainedModel, shares_states: bool) -> bool:
    """Whether a layer needs each example's own copy of a shared prefix. Only the fused layer can share its state."""
    return any(not (shares_states and is_gated_delta_net(layer)) for layer in layers_of(model))


def prepare_for_packing(model: PreTrainedModel, fused: bool) -> None:
    """Prepare the model's recurrent layers for packed sequences. Other inputs still take the original code."""
    for block in structure.blocks(model).values():
        layers = [layer for layer in _in_block(block) if not isinstance(layer, PackedRecurrentLayer)]
        if not layers:
            continue
        for layer in layers:
            if fused and is_gated_delta_net(layer):
                structure.override(layer, FusedGatedDeltaNet)
            else:
                structure.override(layer, PackedRecurrentLayer)
        vars(block)["packed_recurrent_layers"] = layers
        block.register_forward_pre_hook(lambda block, _, kwargs: hand_over_layout(block, kwargs), with_kwargs=True)


def hand_over_layout(block: nn.Module, kwargs: Mapping[str, object]) -> None:
    """Give a block's recurrent layers the layout of its call. Not every block passes its keyword arguments on."""
    for layer in getattr(block, "packed_recurrent_layers", ()):
        layer.layout = kwargs.get("packed_layout")


class PackedRecurrentLayer(nn.Module):
    """Runs the original layer once for each example. It takes no initial state, so each rereads its prefix."""

    original_class: type[nn.Module]
    conv_kernel_size: int
    layout: PackedLayout | None = None  # Of the next call only.

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        kwargs.pop("packed_layout", None)
        layout = self.layout
        self.layout = None
        if layout is None:
            return self.original_class.forward(self, hidden_states, *args, **kwargs)
        layout.layers_seen += 1
        return self.forward_packed(hidden_states, layout, *args, **kwargs)

    def forward_packed(self, hidden_states: Tensor, layout: PackedLayout, *args: Any, **kwargs: Any) -> Tensor:
        examples = layout.with_prefixes(hidden_states, dim=1).split(layout.key_lengths, 1)
        segments = []
        for example, length in zip(examples, layout.query_lengths, strict=True):
            if type(self).__name__ in ONLY_CONVOLUTIONS and not layout.legacy_arithmetic:
                example = example[:, -(length + self.conv_kernel_size - 1) :]
            output = self.original_class.forward(self, example, *args, **kwargs)
            segments.append(output[:, -length:])  # Without the prefix.
        return torch.cat(segments, 1)


class FusedGatedDeltaNet(PackedRecurrentLayer, FusedLayer):
    """Qwen's linear attention. A shared prefix is computed once, and its state starts each of its branches."""

    kernel = "delta"
    # From the original layer:
    num_k_heads: int
    num_v_heads: int
    head_k_dim: int
    head_v_dim: int
    key_dim: int
    value_dim: int
    A_log: Tensor
    dt_bias: Tensor
    conv1d: nn.Conv1d
    norm: nn.Module
    out_proj: nn.Module
    # Qwen3.5's projections:
    in_proj_qkv: nn.Module
    in_proj_z: nn.Module
    in_proj_b: nn.Module
    in_proj_a: nn.Module
    # Qwen3-Next's:
    in_proj_qkvz: nn.Module
    in_proj_ba: nn.Module
    fix_query_key_value_ordering: Callable[[Tensor, Tensor], tuple[Tensor, ...]]

    def forward_packed(self, hidden_states: Tensor, layout: PackedLayout, *_args: object, **_kwargs: object) -> Tensor:
        qkv, gate, beta, log_decay = self._project(hidden_states)
        query, key, value = self._convolve(qkv, layout).split([self.key_dim, self.key_dim, self.value_dim], -1)
        log_decay = -self.A_log.float().exp() * functional.softplus(log_decay.float() + self.dt_bias)
        output = delta_rule.apply(
            query.unflatten(-1, (-1, self.head_k_dim)),
            key.unflatten(-1, (-1, self.head_k_dim)),
            value.unflatten(-1, (-1, self.head_v_dim)),
            _in_pieces(log_decay, layout),
            _in_pieces(beta.sigmoid(), layout),
            layout,
            self.uses_kernel,
        )
        if layout.gathers_keys:
            output = output.index_select(1, layout.indices("outputs", layout.recurrent.output_positions, output.device))
        normed = self.norm(output.reshape(-1, self.head_v_dim), gate.reshape(-1, self.head_v_dim))
        return self.out_proj(normed.view(*hidden_states.shape[:2], -1))

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The joined queries, keys and values; the output gate; and beta and the decay, before their activations."""
        if hasattr(self, "in_proj_qkv"):
            return self.in_proj_qkv(x), self.in_proj_z(x), self.in_proj_b(x), self.in_proj_a(x)
        query, key, value, gate, beta, decay = self.fix_query_key_value_ordering(
            self.in_proj_qkvz(x), self.in_proj_ba(x)
        )
        qkv = torch.cat([query.flatten(2), key.flatten(2), value.flatten(2)], -1)
        return qkv, gate, beta, decay

    def _convolve(self, qkv: Tensor, layout: PackedLayout) -> Tensor:
        """Put before each piece the tokens that its first outputs see, or zeros at an example's start."""
        pieces = layout.recurrent
        gap = self.conv1d.kernel_size[0] - 1

        def input_positions() -> np.ndarray:
            return pieces.with_context(gap, filler=len(layout.sequence.ids))  # A token of zeros is appended below.

        def output_positions() -> np.ndarray:
            lengths = [length for level in pieces.levels for length in level.lengths]
            return np.arange(len(pieces.tokens)) + gap * np.repeat(np.arange(len(lengths)), lengths)

        input_index = layout.indices("convolution inputs", input_positions, qkv.device)
        output_index = layout.indices("convolution outputs", output_positions, qkv.device)
        spaced = functional.pad(qkv, (0, 0, 0, 1)).index_select(1, input_index).mT  # [1, channels, tokens and gaps]
        output = functional.conv1d(spaced, self.conv1d.weight, self.conv1d.bias, groups=spaced.shape[1])
        return functional.silu(output.mT.index_select(1, output_index))


def _in_pieces(states: Tensor, layout: PackedLayout) -> Tensor:
    """`states` is [1, tokens, ...]."""
    if not layout.gathers_keys:
        return states
    return states.index_select(1, layout.indices("pieces", lambda: layout.recurrent.tokens, states.device))
