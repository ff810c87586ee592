"""Fused replacements for transformers' norm, MLP and attention layers.

They compute the same, with fewer passes over memory and fewer tensors saved for the backward pass.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm
from transformers.models.phi3.modeling_phi3 import Phi3MLP

from trainer.model.layers import attention, pointwise
from trainer.model.layers.packed_layout import Options, PackedLayout, Rows
from trainer.model.layers.token_rows import TokenRowsEmbedding
from trainer.model.loading import towers
from trainer.model.lora.fused_layers import project_together

# The attention classes that FusedAttention follows, and where each keeps its sliding window.
WINDOW_SOURCES = {
    "LlamaAttention": None,
    "GemmaAttention": None,
    "Gemma2Attention": "layer",
    "Gemma3Attention": "layer",
    "Qwen2Attention": "layer",
    "Qwen3Attention": "layer",
    "MistralAttention": "config",
    "Phi3Attention": "config",
}


Projection = Callable[[Tensor], Tensor]


class Stacked(NamedTuple):
    """A layer's weights, prepared for generation by `generation/stacking.py`."""

    inputs: Projection  # The outputs of all its input projections, side by side.
    output: Projection
    head_scales: Tensor | None = None  # The norms' scales for each query head, and then each key head.


class FusedLayer(nn.Module):
    kernel: str  # The GPU kernel that it can use.
    uses_kernel = False  # True once that kernel has passed its self-test.


class FusedRMSNorm(FusedLayer):
    kernel = "norm"

    def __init__(self, original: LlamaRMSNorm | GemmaRMSNorm) -> None:
        super().__init__()
        self.weight = original.weight
        self.zero_centered = _is_gemma_norm(original)
        self.epsilon = original.eps if self.zero_centered else original.variance_epsilon

    def forward(self, x: Tensor) -> Tensor:
        return pointwise.rms_norm(x, self.weight, self.epsilon, self.zero_centered, self.uses_kernel)


class FusedMLP(FusedLayer):
    kernel = "gate"
    stacked: Stacked | None = None

    def __init__(self, original: LlamaMLP | Phi3MLP) -> None:
        super().__init__()
        self.has_gate_up = hasattr(original, "gate_up_proj")
        if self.has_gate_up:
            self.gate_up_proj = original.gate_up_proj
        else:
            self.gate_proj = original.gate_proj
            self.up_proj = original.up_proj
        self.down_proj = original.down_proj
        self.activation = _activation_name(original)

    @property
    def projections(self) -> tuple[list[nn.Module], nn.Module]:
        """Those that read its input, and the one that writes its output."""
        return [self.gate_up_proj] if self.has_gate_up else [self.gate_proj, self.up_proj], self.down_proj

    def forward(self, x: Tensor) -> Tensor:
        if self.stacked:
            gate, up = self.stacked.inputs(x).chunk(2, -1)
        elif self.has_gate_up:
            gate, up = self.gate_up_proj(x).chunk(2, -1)
        else:
            gate, up = project_together(x, self.gate_proj, self.up_proj)
        down = self.stacked.output if self.stacked else self.down_proj
        return down(pointwise.gated(gate, up, self.activation, self.uses_kernel))


class FusedAttention(FusedLayer):
    """Shares the original layer's state. Only packed sequences take the fused path; other inputs take the original."""

    kernel = "rope"
    stacked: Stacked | None = None
    skips_up_to = 0  # In the last block, the most tokens of which it skips some. See last_block.py.
    read_rows: Rows | None = None  # Of its latest call, if it is the last.
    # From the original layer, where it has them:
    config: PretrainedConfig
    head_dim: int
    layer_idx: int
    scaling: float
    attention_dropout: float
    qkv_proj: nn.Module
    q_proj: nn.Module
    k_proj: nn.Module
    v_proj: nn.Module
    o_proj: nn.Module
    q_norm: FusedRMSNorm
    k_norm: FusedRMSNorm

    def __init__(self, original: nn.Module) -> None:
        self.__dict__.update(vars(original))
        self.original_class = type(original)
        self.window = None
        if source := WINDOW_SOURCES[type(original).__name__]:
            self.window = getattr(original if source == "layer" else original.config, "sliding_window", None)
        self.softcap = getattr(original, "attn_logit_softcapping", None)
        self.has_qkv = hasattr(original, "qkv_proj")
        self.has_norms = hasattr(original, "q_norm")
        self.head_counts = [self.config.num_attention_heads, *[self.config.num_key_value_heads] * 2]

    @property
    def projections(self) -> tuple[list[nn.Module], nn.Module]:
        """Those that read its input, and the one that writes its output."""
        return [self.qkv_proj] if self.has_qkv else [self.q_proj, self.k_proj, self.v_proj], self.o_proj

    def forward(
        self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        layout = kwargs.get("packed_layout")
        if self.skips_up_to:
            self.read_rows = None
            if isinstance(layout, PackedLayout) and hidden_states.shape[1] <= self.skips_up_to:
                self.read_rows = layout.read_rows(hidden_states.device)
        if layout is None:
            return self.original_class.forward(self, hidden_states, position_embeddings, **kwargs)
        queries = None
        if self.read_rows:
            layout, queries = layout.from_first_read(hidden_states.device)
        # [tokens, heads, head size]
        if self.stacked:
            query, key, value = self._stacked_states(self.stacked, hidden_states, *position_embeddings, queries)
        else:
            query, key, value = self._states(hidden_states, *position_embeddings, queries)
        options = Options(self.scaling, self.window, self.softcap, self.attention_dropout * self.training, chunk=None)
        attended = attention.attend_tokens(query, key, value, layout, options, None, self.layer_idx)
        project = self.stacked.output if self.stacked else self.o_proj
        output = project(attended.reshape(1, len(attended), -1))
        return scattered(output, queries) if queries else output, None

    def _states(self, x: Tensor, cos: Tensor, sin: Tensor, queries: Rows | None) -> Sequence[Tensor]:
        query, key, value = (states.view(states.shape[1], -1, self.head_dim) for states in self._project(x, queries))
        if self.has_norms:
            query = self.q_norm(query)
            key = self.k_norm(key)
        query = pointwise.rotated(query, _selected(cos, queries), _selected(sin, queries), self.uses_kernel)
        return query, pointwise.rotated(key, cos, sin, self.uses_kernel), value

    def _project(self, x: Tensor, queries: Rows | None) -> Sequence[Tensor]:
        if self.has_qkv:
            query, key, value = self.qkv_proj(x).split([heads * self.head_dim for heads in self.head_counts], -1)
            # A view of the values would keep the unrotated queries and keys alive.
            return _selected(query, queries), key, value.contiguous()
        if queries:
            return self.q_proj(_selected(x, queries)), *project_together(x, self.k_proj, self.v_proj)
        return project_together(x, self.q_proj, self.k_proj, self.v_proj)

    def _stacked_states(
        self, stacked: Stacked, x: Tensor, cos: Tensor, sin: Tensor, queries: Rows | None
    ) -> Sequence[Tensor]:
        """The queries and keys lie side by side, and are normalized and rotated in one go."""
        heads, key_heads, _ = self.head_counts
        states = stacked.inputs(x).view(x.shape[1], -1, self.head_dim)
        rotating, value = states.split([heads + key_heads, key_heads], 1)
        if stacked.head_scales is None:
            rotated = pointwise.rotated(rotating, cos, sin, self.uses_kernel)
        else:
            epsilon = self.q_norm.epsilon
            rotated = pointwise.normed_and_rotated(rotating, stacked.head_scales, epsilon, cos, sin, self.uses_kernel)
        query, key = rotated.split([heads, key_heads], 1)
        return query.index_select(0, queries.indices) if queries else query, key, value


def _selected(x: Tensor, rows: Rows | None) -> Tensor:
    """`x` is [1, tokens, features]."""
    return x.index_select(1, rows.indices) if rows else x


def scattered(x: Tensor, rows: Rows) -> Tensor:
    """Put selected rows back in their places, among zeros."""
    return x.new_zeros(1, rows.total, x.shape[-1]).index_copy_(1, rows.indices, x)


def _has_code_of(module: nn.Module, reference_class: type, method: str = "forward") -> bool:
    """Whether the module's method has the same bytecode as that of `reference_class`.

    transformers copies these layers from model to model, sometimes with changes.
    """
    code = getattr(getattr(type(module), method, None), "__code__", None)
    if code is None:
        return False
    reference = getattr(reference_class, method).__code__
    return all(getattr(code, part) == getattr(reference, part) for part in ("co_code", "co_names", "co_consts"))


def _is_gemma_norm(module: nn.Module) -> bool:
    return _has_code_of(module, GemmaRMSNorm) and _has_code_of(module, GemmaRMSNorm, "_norm")


def _activation_name(mlp: LlamaMLP | Phi3MLP) -> str:
    activation = mlp.activation_fn if hasattr(mlp, "gate_up_proj") else mlp.act_fn
    return type(activation).__name__


def replacement(module: nn.Module) -> nn.Module | None:
    """The module's fused version, if it has one."""
    if "forward" in vars(module):  # accelerate's hook replaces `forward` to move tensors between GPUs.
        return None
    is_norm = _has_code_of(module, LlamaRMSNorm) or _is_gemma_norm(module)
    if is_norm and module.weight.ndim == 1:
        return FusedRMSNorm(module)
    is_mlp = _has_code_of(module, LlamaMLP) or _has_code_of(module, Phi3MLP)
    if is_mlp and _activation_name(module) in pointwise.ACTIVATIONS:
        return FusedMLP(module)
    if type(module).__name__ in WINDOW_SOURCES and type(module).__module__.startswith("transformers.models."):
        return FusedAttention(module)
    if type(module) is TrainableTokensLayer and isinstance(module.base_layer, nn.Embedding):
        return TokenRowsEmbedding(module)
    return None


def replace_layers(model: nn.Module, spared_classes: Collection[str] = ()) -> None:
    """Replace layers in place with their fused versions, except those of `spared_classes`."""
    in_towers = towers.vision_modules(model) if isinstance(model, PreTrainedModel) else ()
    for name, module in list(model.named_modules()):
        if type(module).__name__ in spared_classes or name in in_towers:
            continue
        if fused_layer := replacement(module):
            model.set_submodule(name, fused_layer)


def layers(model: nn.Module) -> list[FusedLayer]:
    return [module for module in model.modules() if isinstance(module, FusedLayer)]
