"""Load a language model: as a meta model, onto its device, or memory-mapped.

`from_pretrained` can't leave out a tower, quantize fused experts, or go from one quantized format to another. So
transformers builds the model and says which stored tensor is which, and the tensors are put in place here.
"""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Literal

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, GenerationConfig, PretrainedConfig, PreTrainedModel

from trainer.errors import UsageError, first_line
from trainer.model import structure
from trainer.model.layers import compressed, experts, quantized
from trainer.model.loading import deferred, formats, matching, placement, towers
from trainer.model.loading.source import ModelSource
from trainer.model.loading.tensor_files import MappedFiles
from trainer.runtime.hub_kernels import no_hub_kernels

SAMPLED_ROWS = 4096  # Of the embeddings, for their mean and spread.
NEW_ROW_NOISE = 0.1  # As a share of that spread.


def stored_dtype(source: ModelSource) -> torch.dtype:
    """Return the main dtype of the weight files, which configs often misstate."""
    config = source.config()
    return formats.main_dtype(formats.read(source, config)) or config.dtype or torch.float32


# As a meta model


def checked_config(source: ModelSource) -> PretrainedConfig:
    """Load the config, and refuse a model that can't be trained or merged into, before any weight is read."""
    config = source.config()
    formats.require_readable(source, config)
    if not _auto_class(source, config):
        raise UsageError(f"{source.name} is not a causal language model: its type is {config.model_type}.")
    # A config can name a kernel on the hub, which transformers would then download and run.
    config._attn_implementation = None
    config._experts_implementation = None
    return config


def _auto_class(source: ModelSource, config: PretrainedConfig) -> towers.AutoClass | None:
    is_remote = source.trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    return AutoModelForCausalLM if is_remote else towers.auto_class(config)


def meta_model(source: ModelSource, dtype: torch.dtype = torch.float32, kept: towers.Kept = "none") -> PreTrainedModel:
    """Build the model with its parameters on the meta device. Buffers are real."""
    config = checked_config(source)
    towers.do_without_timm(config)
    auto_class = _auto_class(source, config)
    assert auto_class
    options: dict[str, object] = {"dtype": dtype, "trust_remote_code": source.trust_remote_code}
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # SDPA would leave the cap out.
    try:
        with init_empty_weights(include_buffers=False), no_hub_kernels():
            model = auto_class.from_config(config, **options)
    except (ValueError, ImportError) as error:
        raise UsageError(f"{source.name} can't be built from its config: {first_line(error)}") from None
    model.tie_weights()
    if kept != "all":
        towers.remove(model, keeps_vision=kept == "vision")
    return model


def _matched_meta_model(source: ModelSource, dtype: torch.dtype, kept: towers.Kept = "none") -> PreTrainedModel:
    """A meta model that knows its stored tensors."""
    model = meta_model(source, dtype, kept)
    model.stored_weights = matching.match(model, source)
    if path := source.file("generation_config.json"):
        with source.loading("generation config"):
            model.generation_config = GenerationConfig.from_pretrained(path.parent)
    return model


def _fill(model: PreTrainedModel, make: Callable[[str, Tensor], Tensor]) -> None:
    """Replace each meta tensor with `make(name, meta_tensor)`."""
    parts = model.stored_weights.parts
    meta_tensors = model.state_dict()
    mapped_files = MappedFiles()
    for name, meta_tensor in meta_tensors.items():
        if name in parts:
            _set_tensor(model, name, make(name, meta_tensor))
            mapped_files.release(parts[name])
    model.tie_weights(missing_keys=meta_tensors.keys() - parts.keys(), recompute_mapping=False)
    towers.freeze(model)
    model.eval()


def _set_tensor(model: nn.Module, name: str, tensor: Tensor) -> None:
    module_name, _, attribute = name.rpartition(".")
    module = model.get_submodule(module_name)
    if attribute in module._buffers:
        module._buffers[attribute] = tensor
    elif isinstance(tensor, nn.Parameter):
        setattr(module, attribute, tensor)
    else:
        setattr(module, attribute, deferred.as_parameter(tensor))


# Onto its device


def load(
    source: ModelSource,
    dtype: torch.dtype,
    device: torch.device | str,
    quantize: str | None = None,
    quantize_experts: bool = True,
    dequantize: bool = False,
    kept: towers.Kept = "none",
) -> PreTrainedModel:
    """`device` may be "auto", which spreads the layers over the GPUs.

    Weights that are stored in bitsandbytes nf4 or int8 stay so, unless `quantize` or `dequantize` says otherwise.
    """
    model = _matched_meta_model(source, dtype, kept)
    experts.install(model)
    quantization = {} if dequantize else _quantization_by_weight(model, quantize, quantize_experts)
    device_map: placement.DeviceMap = {"": device}
    if device == "auto":
        device_map = placement.choose(model, quantization)
    kept_in_fp32 = [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)]

    def load_tensor(name: str, meta_tensor: Tensor) -> Tensor:
        target = placement.device_of(name, device_map)
        if name in quantization:
            return _load_quantized(model, name, quantization[name], dtype, target)
        tensor_dtype = torch.float32 if matching.matches_any(name, kept_in_fp32) else meta_tensor.dtype
        return deferred.values(model.stored_weights.by_name[name]).to(target, tensor_dtype)

    _fill(model, load_tensor)
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        _set_tensor(model, name, buffer.to(placement.device_of(name, device_map)))
    if quantization:
        model.is_quantized = True
        flag_for_peft = "is_loaded_in_4bit" if "nf4" in quantization.values() else "is_loaded_in_8bit"
        setattr(model, flag_for_peft, True)
    if device == "auto":
        placement.connect(model, device_map)
    return model


def _quantization_by_weight(model: PreTrainedModel, quantize: str | None, quantize_experts: bool) -> dict[str, str]:
    """The weights to hold quantized, and the format of each."""
    linears = [f"{name}.weight" for name in quantized.linears(model)]
    stacks = list(structure.expert_stacks(model))
    if quantize:
        return dict.fromkeys(linears + stacks if quantize_experts else linears, quantize)
    stored_as = formats.name_of(model.config)
    if stored_as is None or stored_as not in formats.TRAINABLE_AS_STORED:
        return {}
    parts = model.stored_weights.parts
    return {name: stored_as for name in linears + stacks if quantized.format_of(parts[name][0])}


def _load_quantized(
    model: PreTrainedModel, name: str, quantize: str, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Pack a stack of experts, or replace a linear layer with bitsandbytes'. Return the new parameter."""
    module_name, _, attribute = name.rpartition(".")
    module = model.get_submodule(module_name)
    weight = model.stored_weights.by_name[name]
    if not isinstance(module, structure.LINEAR):
        return experts.quantize_stack(module, attribute, deferred.values(weight), quantize, dtype, device)
    parts = model.stored_weights.parts[name]
    if len(parts) == 1 and quantized.format_of(parts[0]):
        weight = parts[0]  # As it is in the file, so that the layer can keep its codes.
    layer = quantized.layer_for(module, weight, quantize, dtype, device)
    model.set_submodule(module_name, layer)
    return layer.weight


# The vision tower alone


def vision_weights(source: ModelSource) -> Iterator[tuple[str, Tensor]]:
    return _vision_weights(_with_vision(source, torch.float32))


def vision_only(source: ModelSource, dtype: torch.dtype, device: torch.device) -> PreTrainedModel:
    """The model with only its vision tower and projector loaded."""
    model = _with_vision(source, dtype)
    meta_tensors = model.state_dict()
    for name, tensor in _vision_weights(model):
        _set_tensor(model, name, tensor.to(device, meta_tensors[name].dtype, copy=True))
    for tower in towers.for_images(model).values():
        tower.to(device)
    return model.eval().requires_grad_(False)


def _with_vision(source: ModelSource, dtype: torch.dtype) -> PreTrainedModel:
    with torch.random.fork_rng(devices=[]):  # This may happen in mid-step, and building layers draws numbers.
        return _matched_meta_model(source, dtype, "vision")


def _vision_weights(model: PreTrainedModel) -> Iterator[tuple[str, Tensor]]:
    stored = model.stored_weights
    for name in sorted(towers.tower_keys(model, stored.by_name)):
        yield name, deferred.values(stored.by_name[name])
        MappedFiles().release(stored.parts[name])


# Memory-mapped


def mapped(
    source: ModelSource, compute: torch.dtype, defer: Literal["experts", "all"] | None = None
) -> PreTrainedModel:
    """Load with memory-mapped weights, in their stored dtype. Constants such as Gemma's scale use `compute`.

    Weights that have to be converted can't be mapped. They take host memory, unless they are deferred.
    """
    model = _matched_meta_model(source, compute)
    experts.install(model)
    deferrable: Collection[str] = ()
    if defer == "experts":
        deferrable = structure.expert_stacks(model)
    elif defer == "all":
        deferrable = _names_in_blocks(model)
    _map_weights(model, deferrable)
    return model


def mapped_with_towers(source: ModelSource) -> PreTrainedModel:
    """Map the model for merging: with its towers, and with transformers' own layers."""
    model = _matched_meta_model(source, torch.float32, "all")
    _map_weights(model, deferrable=_names_in_blocks(model))
    return model


def _names_in_blocks(model: PreTrainedModel) -> set[str]:
    return {name for prefix, block in structure.blocks(model).items() for name, _ in block.named_parameters(prefix)}


def _map_weights(model: PreTrainedModel, deferrable: Collection[str]) -> None:
    stored = model.stored_weights
    main_dtype = formats.main_dtype(stored.in_files) or torch.float32

    def map_tensor(name: str, _meta_tensor: Tensor) -> Tensor:
        tensor = stored.by_name[name]
        if deferred.is_deferred(tensor) and name in deferrable:
            return tensor
        keeps_dtype = not tensor.is_floating_point() or tensor.dtype == torch.float32
        return deferred.values(tensor).to(tensor.dtype if keeps_dtype else main_dtype)

    _fill(model, map_tensor)


def as_nf4(model: PreTrainedModel, quantize_experts: bool) -> None:
    """Give a mapped model the values that it has in nf4. In the blocks, each is computed when it is read."""
    names = set(_quantization_by_weight(model, "nf4", quantize_experts))
    block_prefixes = tuple(f"{prefix}." for prefix in structure.blocks(model))
    for name in sorted(names.difference(towers.tower_keys(model, names))):
        if quantized.format_of(model.stored_weights.parts[name][0]) == "nf4":
            continue
        weight = deferred.detached(model.get_parameter(name))
        is_conv1d = weight.ndim == 2 and not isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Linear)
        read = partial(_through_nf4, weight, is_conv1d)
        if name.startswith(block_prefixes):
            _set_tensor(model, name, deferred.defer(weight.shape, weight.dtype, read))
        else:
            _set_tensor(model, name, read())


def _through_nf4(weight: Tensor, is_transposed: bool) -> Tensor:
    values = deferred.values(weight)
    rounded = compressed.nf4_round_trip(values.T).T.contiguous() if is_transposed else compressed.nf4_round_trip(values)
    MappedFiles().release([values])
    return rounded


# With more tokens than the checkpoint has


def grow_vocabulary(model: PreTrainedModel, size: int) -> None:
    """Grow the embeddings. New rows start at the old rows' mean, to keep predictions, plus noise to differ."""
    if size <= model.get_input_embeddings().weight.shape[0]:
        return
    rows_before = {name: len(weight) for name, weight in _token_tables(model).items()}
    model.resize_token_embeddings(size, mean_resizing=False)
    # By id, so that a tied pair is initialized once.
    tables = {id(weight): (weight.data, rows_before[name]) for name, weight in _token_tables(model).items()}
    generator = torch.Generator().manual_seed(0)
    for weight, old_rows in tables.values():
        if weight.is_meta or len(weight) <= old_rows:
            continue
        stride = max(1, old_rows // SAMPLED_ROWS)
        sample = weight[:old_rows:stride].float().cpu()
        noise = torch.randn(len(weight) - old_rows, weight.shape[1], generator=generator)
        weight[old_rows:] = (sample.mean(0) + NEW_ROW_NOISE * sample.std(0) * noise).to(weight)


def _token_tables(model: PreTrainedModel) -> dict[str, Tensor]:
    """The weights of the head and of all embeddings. Gemma 3n and 4 have a second table, per token and layer."""
    head = model.get_output_embeddings()
    modules = model.named_modules()
    return {name: module.weight for name, module in modules if isinstance(module, nn.Embedding) or module is head}
