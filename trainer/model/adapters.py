"""Attach a new adapter to a model, or a stored one."""

import re
import warnings
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, get_peft_model, set_peft_model_state_dict
from torch import Tensor, nn

from trainer.errors import UsageError, first_line, nearest
from trainer.model import lean_lora, load, structure, tensor_files
from trainer.model.source import ModelSource
from trainer.settings.groups import AdapterSettings

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."
ADAPTER_KEY = re.compile(r"lora_|trainable_tokens_delta|modules_to_save")
# These initializations don't change the base's weights, so loading the adapter fully overrides them.
HARMLESS_INITS = (True, False, "gaussian", "eva", "orthogonal")


def attach(model: Any, settings: AdapterSettings, token_rows: list[int], use_lean: bool) -> Any:
    """Changes `model` in place, and returns peft's wrapper of it. `token_rows` are embedding rows to train."""
    adaptable = (*structure.LINEAR, nn.Embedding)
    targets = _matching(model, settings.lora_target_modules, adaptable, "lora_target_modules")
    whole = _matching(model, settings.lora_modules_to_save, (nn.Module,), "lora_modules_to_save")
    tied = structure.is_tied(model)
    embeddings_and_head = [
        structure.name_of(model, module) for module in (model.get_input_embeddings(), model.get_output_embeddings())
    ]
    if token_rows and set(embeddings_and_head) & targets:
        raise UsageError(
            "Added tokens train rows of the embeddings and the head, so those can't be LoRA targets too. "
            "Move them to --lora_modules_to_save."
        )
    covered = embeddings_and_head if tied and set(embeddings_and_head) & whole else whole
    rows = {name: token_rows for name in embeddings_and_head[: 1 if tied else 2] if token_rows and name not in covered}
    names = set(settings.lora_target_modules)
    if "all-linear" in names:
        targets -= {name for name in targets for kept in whole if f"{name}.".startswith(f"{kept}.")}
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_r,
        lora_alpha=int(settings.lora_alpha) if settings.lora_alpha % 1 == 0 else settings.lora_alpha,
        lora_dropout=settings.lora_dropout,
        target_modules=_short_names(model, targets) if "all-linear" in names else sorted(names),
        modules_to_save=list(settings.lora_modules_to_save) or None,
        trainable_token_indices=(token_rows if tied else rows) if rows else None,
        ensure_weight_tying=tied and bool(set(embeddings_and_head) & whole),
        fan_in_fan_out=any(isinstance(model.get_submodule(name), structure.LINEAR[1]) for name in targets),
        use_dora=settings.use_dora,
        use_rslora=settings.use_rslora,
    )
    if use_lean:
        config._register_custom_module({nn.Linear: lean_lora.LeanLora})
    is_skeleton = next(model.parameters()).is_meta
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            wrapped = get_peft_model(model, config, low_cpu_mem_usage=is_skeleton)
        except (ValueError, TypeError) as error:
            raise UsageError(f"peft can't adapt this model as asked: {first_line(error)}") from None
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return wrapped


def _matching(model: Any, names: tuple[str, ...], kinds: tuple[type, ...], flag: str) -> set[str]:
    modules = {name: module for name, module in model.named_modules() if isinstance(module, kinds) and name}
    found: set[str] = set()
    for wanted in names:
        if wanted == "all-linear":
            inside = tuple(f"{block}." for block in structure.blocks(model))
            matches = {
                name
                for name, module in modules.items()
                if isinstance(module, structure.LINEAR) and name.startswith(inside)
            }
        else:
            matches = {name for name in modules if f".{name}".endswith(f".{wanted}")}
        if not matches:
            known = sorted({name.rpartition(".")[2] for name in modules if not name[-1].isdigit()})
            raise UsageError(
                f"--{flag}: the model has no '{wanted}'.{nearest(wanted, known)} Its modules: {', '.join(known)}."
            )
        found |= matches
    return found


def _short_names(model: nn.Module, targets: set[str]) -> list[str]:
    """Shorten module names to their last part (q_proj), unless those would match more than `targets`."""
    short = {name.rpartition(".")[2] for name in targets}
    matched = {name for name, _ in model.named_modules() if name.rpartition(".")[2] in short}
    return sorted(short if matched == targets else targets)


def read_config(source: ModelSource) -> Any:
    path = source.file(CONFIG)
    if not path:
        raise UsageError(f"{source.name} has no {CONFIG}, so it is not an adapter.")
    try:
        config = PeftConfig.from_pretrained(str(path.parent))
    except (ValueError, TypeError, KeyError) as error:
        raise UsageError(f"{path} is not a peft config: {first_line(error)}") from None
    if config.is_prompt_learning or getattr(config, "layer_replication", None):
        raise UsageError(f"{source.name} changes the model's inputs or layers, not only its weights. Use peft for it.")
    return config


def read_weights(source: ModelSource) -> dict[str, Tensor]:
    with source.loading("adapter"):
        if path := source.file(WEIGHTS):
            return tensor_files.read(path)
        if path := source.file("adapter_model.bin"):
            return torch.load(path, "cpu", weights_only=True)
    raise UsageError(f"{source.name} has no {WEIGHTS}. Copy the whole adapter folder.")


def _plain_name(key: str) -> str:
    return key.removeprefix(PREFIX).replace(".base_layer", "").replace(".token_adapter", "")


def fit_vocabulary(model: Any, weights: dict[str, Tensor], tokenizer_size: int) -> None:
    """Resize the base's embeddings as they were resized for training."""
    embeddings_and_head = {
        f"{structure.name_of(model, layer)}.weight"
        for layer in (model.get_input_embeddings(), model.get_output_embeddings())
    }
    stored = [len(tensor) for key, tensor in weights.items() if _plain_name(key) in embeddings_and_head]
    if stored and stored[0] < model.get_input_embeddings().weight.shape[0]:
        model.resize_token_embeddings(stored[0])
    elif stored or any("trainable_tokens_delta" in key for key in weights):
        load.grow_vocabulary(model, stored[0] if stored else tokenizer_size)


def attach_stored(model: Any, source: ModelSource, weights: dict[str, Tensor]) -> Any:
    """Load a stored adapter onto `model`, and refuse any missing or unexpected tensor."""
    config = read_config(source)
    if getattr(config, "init_lora_weights", None) in HARMLESS_INITS:
        config.init_lora_weights = True
    replaced = {_plain_name(key) for key in weights}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name in replaced:
            # Copy it, so that loading doesn't write into the memory-mapped base.
            parameter.data = parameter.data.clone()
    mismatch = f"The adapter {source.name} doesn't fit the base {model.name_or_path}"
    advice = "Name the model that it was trained on."
    config.base_model_name_or_path = model.name_or_path
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            wrapped = get_peft_model(model, config)
            outcome = set_peft_model_state_dict(wrapped, dict(weights))
        except (ValueError, RuntimeError, KeyError, IndexError) as error:
            raise UsageError(f"{mismatch}: {' '.join(str(error).split())[:300]} {advice}") from None
    parameters = dict(wrapped.named_parameters(remove_duplicate=False))
    absent = [key for key in outcome.missing_keys if ADAPTER_KEY.search(key) and "base_layer" not in key]
    loaded = {id(parameter) for name, parameter in parameters.items() if name not in set(absent)}
    missing = [key for key in absent if id(parameters.get(key)) not in loaded]
    if extra := outcome.unexpected_keys:
        raise UsageError(f"{mismatch}: {len(extra)} tensors are unexpected, such as {extra[0]}. {advice}")
    if missing:
        raise UsageError(f"{mismatch}: it lacks {len(missing)} tensors, such as {missing[0]}. {advice}")
    if broken := [key for key, tensor in weights.items() if not tensor.isfinite().all()]:
        raise UsageError(
            f"The adapter {source.name} has values that are not finite, in {broken[0]}. Use an earlier one."
        )
    return wrapped.eval().requires_grad_(False)
