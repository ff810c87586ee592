"""What weights and activations take, counted from a model's shapes alone."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from trainer.methods import frozen, groups
from trainer.methods.schedule import Rotations
from trainer.model import adapters, lean, structure
from trainer.model.lean_lora import LeanLora
from trainer.settings.commands import TrainSettings

QUANTIZED_BYTES = {"int8": 1.0, "nf4": 0.516}
FOLLOWED_ROTATIONS = 50  # A longer run is taken to fill its budget, with the lowest layer.
LARGEST_FLASH_HEAD = 256


@dataclass(frozen=True)
class Weights:
    trainable: int  # Parameters that train at some time.
    active: int  # The most that train at once.
    frozen_bytes: float
    head_trains: bool
    head_is_narrow: bool = False
    embeddings_train: bool = False
    buffered: int = 0  # Adapter parameters whose casts and gradients have buffers for the whole run.


@dataclass(frozen=True)
class Turn:
    """What trains in one interval of a rotating run."""

    active: int
    fresh: int = 0  # Active for a single step, and so without optimizer state until its update.
    depth: float = 1.0  # The share of the blocks that the backward pass crosses.


def turns(model: Any, settings: TrainSettings, steps: int) -> set[Turn]:
    sizes, budget = [group.size for group in groups.find(model)], groups.budget_of(settings)
    length = settings.reshuffle_steps or 1
    if steps > FOLLOWED_ROTATIONS * length:
        return {Turn(min(budget, sum(sizes)))}
    rotations, found = Rotations(sizes, budget, settings.churn_percent, settings.seed), set()
    for interval, start in enumerate(range(0, steps, length)):
        since = rotations.active(interval)
        fresh = [group for group in since if since[group] == interval and min(length, steps - start) == 1]
        depth = 1.0 if settings.train_non_linear_layers else sum(sizes[min(since) :]) / sum(sizes)
        found.add(Turn(sum(sizes[group] for group in since), sum(sizes[group] for group in fresh), depth))
    return found


def weights(
    model: Any,
    settings: TrainSettings,
    rotates: bool,
    token_rows: list[int],
    dtype: torch.dtype,
    stored: torch.dtype,
    turn: Turn | None = None,
) -> Weights:
    """Attaches the adapter, if there is one, to the skeleton `model`."""
    total = structure.count(model)
    if rotates:
        return _rotating(model, settings, dtype, stored, turn)
    if not settings.use_lora:
        return Weights(total, total, 0, head_trains=True, embeddings_train=True)
    linear = sum(
        layer.weight.numel() for block in structure.blocks(model).values() for layer in _linears(block).values()
    )
    base = (total - linear) * dtype.itemsize + linear * QUANTIZED_BYTES.get(settings.quantize or "", dtype.itemsize)
    tied = structure.is_tied(model)
    plain = settings.model_copy(update={"use_dora": False})  # DoRA measures the weights, and a skeleton has none.
    adapters.attach(model, plain, token_rows, use_lean=_has_lean_adapters(settings))
    trainable = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    head, embeddings = _trains_whole(model.get_output_embeddings()), _trains_whole(model.get_input_embeddings())
    if tied and head and embeddings:  # On a skeleton, peft's two copies don't stay tied.
        trainable -= model.get_output_embeddings().weight.numel()
    if settings.use_dora:
        trainable += sum(module.out_features for module in model.modules() if hasattr(module, "lora_A"))
    lean_layers = [layer for layer in model.modules() if isinstance(layer, LeanLora) and not settings.fsdp]
    buffered = sum(matrix.numel() for layer in lean_layers for matrix in layer.matrices)
    return Weights(trainable, trainable, base, head, embeddings_train=embeddings, buffered=buffered)


def _trains_whole(layer: nn.Module) -> bool:
    return any(value.requires_grad and "modules_to_save" in name for name, value in layer.named_parameters())


def _rotating(
    model: Any, settings: TrainSettings, dtype: torch.dtype, stored: torch.dtype, turn: Turn | None
) -> Weights:
    rotating, total = sum(group.size for group in groups.find(model)), structure.count(model)
    active, rest = turn.active if turn else min(groups.budget_of(settings), rotating), total - rotating
    packed = (rotating - active) * frozen.BYTES[settings.quantize]
    if settings.train_non_linear_layers:
        return Weights(total, active + rest, packed, head_trains=True, embeddings_train=True)
    narrow = frozen.ends_can_stay_narrow(model, stored, dtype)
    return Weights(rotating, active, packed + rest * (stored if narrow else dtype).itemsize, False, narrow)


def _linears(block: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in block.named_modules() if isinstance(module, structure.LINEAR)}


def _has_lean_adapters(settings: TrainSettings) -> bool:
    return settings.fused_layers and not settings.use_dora


@dataclass(frozen=True)
class Block:
    """The widths of a model's largest block."""

    hidden: int
    inner: int
    heads: int
    queries: int
    keys: int  # The values are as wide.
    linears: list[tuple[int, int]]  # Each one's inputs and outputs.
    adapted: list[tuple[int, int]]
    largest_matrix: int
    parameters: int
    norms: int
    normalizes_heads: bool
    lean_layers: set[type]
    soft_capped: bool
    window: int | None

    @classmethod
    def of(cls, model: Any, settings: TrainSettings) -> "Block":
        text, hidden = model.config.get_text_config(), model.get_input_embeddings().weight.shape[1]
        block = max(structure.blocks(model).values(), key=structure.count, default=nn.Identity())
        linears = {name: structure.features(layer) for name, layer in _linears(block).items()}
        heads = getattr(text, "num_attention_heads", None) or 1
        size = getattr(text, "head_dim", None) or hidden // heads
        ends = tuple(f".{end}" for end in settings.lora_target_modules if settings.use_lora)
        rejoining = [inputs for inputs, outputs in linears.values() if outputs == hidden]
        return cls(
            hidden=hidden,
            inner=rejoining[-1] if rejoining else hidden,
            heads=heads,
            queries=heads * size,
            keys=(getattr(text, "num_key_value_heads", None) or heads) * size,
            linears=list(linears.values()),
            adapted=[shape for name, shape in linears.items() if ".all-linear" in ends or f".{name}".endswith(ends)],
            largest_matrix=max((inputs * outputs for inputs, outputs in linears.values()), default=0),
            parameters=structure.count(block),
            norms=sum("Norm" in type(child).__name__ for child in block.children()),
            normalizes_heads=any(name.endswith(".q_norm") for name, _ in block.named_modules()),
            lean_layers={type(lean.replacement(part)) for part in block.modules()} if settings.fused_layers else set(),
            soft_capped=bool(getattr(text, "attn_logit_softcapping", None)),
            window=getattr(text, "sliding_window", None),
        )

    def attends_per_segment(self, backend: str) -> bool:
        """Whether a GPU takes SDPA, once per example, where the run's first choice is `backend`."""
        too_wide = self.queries > LARGEST_FLASH_HEAD * self.heads
        return backend not in ("flash_attention_2", "varlen") or too_wide or (self.soft_capped and backend == "varlen")


def stream_width(settings: TrainSettings, trained_share: float, dtype: torch.dtype) -> int:
    """Bytes per element of the residual stream. fp32 embeddings make it fp32, unless FSDP casts them."""
    saved = any("embed" in name or "wte" in name for name in settings.lora_modules_to_save)
    embeddings_train = saved if settings.use_lora else trained_share == 1 or settings.train_non_linear_layers
    return 4 if embeddings_train and not settings.fsdp else dtype.itemsize


def block_activations(
    model: Any, settings: TrainSettings, trained_share: float, dtype: torch.dtype, on_gpu: bool
) -> float:
    """Bytes per token that one block keeps for the backward pass. `trained_share` is of the block's own weights."""
    text, block, width = model.config.get_text_config(), Block.of(model, settings), dtype.itemsize
    hidden, inner = block.hidden, block.inner
    experts = getattr(text, "num_experts_per_tok", None) or 0
    routed = experts * 4 * (getattr(text, "moe_intermediate_size", None) or inner)

    # Every projection's output is kept, by attention or the MLP's activation, except the two that rejoin the stream.
    elements: float = sum(outputs for _, outputs in block.linears) - 2 * hidden + block.queries + routed
    if lean.LeanMLP not in block.lean_layers:
        elements += inner * (4 if getattr(text, "activation_function", "") == "gelu_new" else 1)
    kept = _norm_inputs(block, settings, trained_share, dtype) + 4 * block.heads * on_gpu

    # A projection's input is kept only if something there trains.
    shared_inputs = 2 * hidden + inner + block.queries * (not on_gpu)
    if not settings.use_lora:
        if lean.LeanMLP not in block.lean_layers and stream_width(settings, trained_share, dtype) != width:
            shared_inputs += 3 * hidden  # Autocast narrows the input once for each layer that reads it.
        return kept + width * (elements + trained_share * shared_inputs)
    own_inputs = sum(inputs for inputs, _ in block.adapted)
    if settings.lora_dropout:
        kept += own_inputs * (width + (1 if on_gpu else 4))  # The dropped input, and its mask.
    elif _has_lean_adapters(settings) and {lean.LeanMLP, lean.LeanNorm} <= block.lean_layers:
        is_narrowed = stream_width(settings, trained_share, dtype) != width  # Such a copy can't be made again.
        elements += block.queries * (not on_gpu) + 2 * hidden * is_narrowed
    elif _has_lean_adapters(settings) or (settings.quantize and not settings.fused_layers) or width == 4:
        elements += min(own_inputs, shared_inputs)
    else:  # peft widens the input for each adapter, and autocast narrows it again.
        elements += own_inputs
    elements += sum(settings.lora_r + 2 * outputs * settings.use_dora for _, outputs in block.adapted)
    stays_wide = settings.use_dora and settings.quantize and not settings.fused_layers  # peft leaves those in fp32.
    return kept + (4 if stays_wide else width) * elements


def _norm_inputs(block: Block, settings: TrainSettings, trained_share: float, dtype: torch.dtype) -> int:
    """Two of a block's norms read the residual stream, and any others a projection's output."""
    on_stream = min(2, block.norms) * block.hidden
    others = max(0, block.norms - 2) * block.hidden + block.normalizes_heads * (block.queries + block.keys)
    if lean.LeanNorm in block.lean_layers:
        return on_stream * stream_width(settings, trained_share, dtype) + others * dtype.itemsize
    trains = not settings.use_lora and (trained_share == 1 or settings.train_non_linear_layers)
    return (on_stream + others) * (4 + 4 * trains)
