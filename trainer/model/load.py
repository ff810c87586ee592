"""Load a causal language model: onto its device, as views of its files, or as shapes alone."""

import logging
from typing import Any

import torch
from accelerate import init_empty_weights
from accelerate.hooks import remove_hook_from_module
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, BitsAndBytesConfig

from trainer import console
from trainer.errors import TrainingError, UsageError, first_line
from trainer.hub_kernels import no_hub_kernels
from trainer.model import structure, tensor_files
from trainer.model.source import ModelSource


def stored_dtype(source: ModelSource) -> torch.dtype:
    """Return the main dtype of the weight files, which configs often misstate."""
    with source.loading("weights"):
        totals = tensor_files.bytes_by_dtype(source.weight_files())
    floats = [dtype for dtype in totals if dtype.is_floating_point]
    return max(floats, key=totals.__getitem__) if floats else source.config().dtype or torch.float32


def plain_config(source: ModelSource) -> Any:
    """Load the config, and refuse a model that can't be trained or merged into, before any weight is read."""
    config = source.config()
    if getattr(config, "quantization_config", None):
        raise UsageError(f"{source.name} is stored quantized. Give its 16-bit original, with --quantize if need be.")
    is_remote = source.trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not is_remote:
        raise UsageError(f"{source.name} is not a causal language model: its type is {config.model_type}.")
    # A config can name a kernel on the hub, which transformers would then download and run.
    config._attn_implementation = config._experts_implementation = None
    return config


def skeleton(source: ModelSource, dtype: torch.dtype = torch.float32) -> Any:
    """Build the model with its parameters on the meta device. Buffers are real."""
    config = plain_config(source)
    try:
        with init_empty_weights(include_buffers=False), no_hub_kernels():
            model = AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=source.trust_remote_code)
    except ValueError as error:
        raise UsageError(f"{source.name} can't be built from its config: {first_line(error)}") from None
    model.tie_weights()
    return model


def silence_int8_warnings() -> None:
    """bitsandbytes warns of a cast on each call of an int8 layer."""
    logging.getLogger("bitsandbytes.autograd._functions").setLevel(logging.ERROR)


def load(source: ModelSource, dtype: torch.dtype, device: torch.device | str, quantize: str | None = None) -> Any:
    """`device` may be "auto", which spreads the layers over the GPUs."""
    source.weight_files()
    options: dict[str, Any] = {} if str(device) == "cpu" and not quantize else {"device_map": _device_map(device)}
    if quantize == "int8":
        silence_int8_warnings()
        options["quantization_config"] = BitsAndBytesConfig(load_in_8bit=True)
    elif quantize == "nf4":
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype, bnb_4bit_use_double_quant=True
        )
    config = plain_config(source)
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # SDPA would leave the cap out.
    with source.loading("weights"), no_hub_kernels():
        model, found = AutoModelForCausalLM.from_pretrained(
            source.name,
            config=config,
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
            **source.options,
        )
    if wrong := sorted(found["missing_keys"]) + sorted(entry[0] for entry in found["mismatched_keys"]):
        raise UsageError(
            f"{len(wrong)} weights of {source.name} are missing or have another shape than its config says, such as "
            f"{wrong[0]}. They would start from random values. Copy or download the model again."
        )
    if unused := sorted(found["unexpected_keys"]):
        console.notice(f"{len(unused)} stored tensors are not used by the model and are left out, such as {unused[0]}.")
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # Otherwise evaluating repacks nf4 weights and changes training.
        if type(module).__name__ == "Linear8bitLt":
            module.register_forward_hook(_forget_input)
            module.register_forward_hook(_keep_scales_on_weight)
    if device == "auto":
        _finish_device_map(model)
    return model


def _finish_device_map(model: Any) -> None:
    placed = getattr(model, "hf_device_map", {})
    if spilled := [name for name, place in placed.items() if place in ("cpu", "disk")]:
        raise TrainingError(
            f"Out of memory: the GPUs have no room for {spilled[0] or 'the model'}. Add cards, or use --quantize nf4."
        )
    for block in structure.blocks(model).values():
        # The block's hook moves its inputs. Remove its layers' hooks, which would prevent lean replacements.
        if hasattr(block, "_hf_hook") and len({value.device for value in block.parameters()}) == 1:
            for layer in list(block.modules())[1:]:
                vars(remove_hook_from_module(layer)).pop("forward", None)


def _forget_input(_layer: Any, _inputs: Any, output: Any) -> None:
    """Free the input that bitsandbytes keeps outside activation checkpointing. A frozen layer never reads it."""
    for name, nothing in (("A", None), ("tensors", (None, None, None))):  # On a CPU, and on a GPU.
        if hasattr(output.grad_fn, name):
            setattr(output.grad_fn, name, nothing)


def _keep_scales_on_weight(layer: Any, _inputs: Any, _output: Any) -> None:
    """On a CPU, peft's DoRA copies the weight, and bitsandbytes then takes the layer's scales from that copy."""
    layer.weight.SCB = layer.state.SCB


def _device_map(device: torch.device | str) -> Any:
    return "auto" if device == "auto" else {"": device}


def mapped(source: ModelSource, compute: torch.dtype) -> Any:
    """Load with memory-mapped weights, in their stored type. Constants such as Gemma's scale use `compute`."""
    model = load(source, stored_dtype(source), "cpu")
    stored = model.state_dict().keys()
    for name, buffer in skeleton(source, compute).named_buffers():
        if name not in stored:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, buffer)
    return model


def grow_vocabulary(model: Any, size: int) -> None:
    """Grow the embeddings. New rows start at the old rows' mean, to keep predictions, plus noise to differ."""
    known = model.get_input_embeddings().weight.shape[0]
    if size <= known:
        return
    model.resize_token_embeddings(size, mean_resizing=False)
    generator = torch.Generator().manual_seed(0)
    modules = (model.get_input_embeddings(), model.get_output_embeddings())
    for weight in {id(module.weight): module.weight.data for module in modules}.values():
        if not weight.is_meta:
            sample = weight[: known : max(1, known // 4096)].float().cpu()
            noise = torch.randn(size - known, weight.shape[1], generator=generator)
            weight[known:] = (sample.mean(0) + 0.1 * sample.std(0) * noise).to(weight)
