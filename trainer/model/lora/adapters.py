"""Attach a new adapter to a model, or a stored one."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from peft import (
    LoraConfig,
    PeftConfig,
    PeftModel,
    get_peft_model,
    get_peft_model_state_dict,
    set_peft_model_state_dict,
)
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from trainer.errors import UsageError, first_line
from trainer.model import structure
from trainer.model.layers import experts
from trainer.model.loading import deferred, load, placement, tensor_files, towers
from trainer.model.loading.source import ModelSource
from trainer.model.lora import fused_layers, targets
from trainer.model.lora.targets import Targets
from trainer.settings.groups.adapter import AdapterSettings

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
PICKLED = "adapter_model.bin"
PREFIX = "base_model.model."
TOKEN_ROWS_KEY = "trainable_tokens_delta"
ADAPTER_KEY = re.compile(rf"lora_|{TOKEN_ROWS_KEY}|modules_to_save")
# The fields of a peft config that hold names of modules or parameters.
NAMING_FIELDS = (
    "target_modules",
    "target_parameters",
    "modules_to_save",
    "trainable_token_indices",
    "rank_pattern",
    "alpha_pattern",
)
# These initializations don't change the base's weights, so loading the adapter fully overrides them.
HARMLESS_INITS = (True, False, "gaussian", "eva", "orthogonal")

StateDict = dict[str, Tensor]


def _embeddings_and_head(model: PreTrainedModel) -> list[str]:
    return [
        structure.name_of(model, model.get_input_embeddings()),
        structure.name_of(model, model.get_output_embeddings()),
    ]


def _is_meta(model: PreTrainedModel) -> bool:
    return next(model.parameters()).is_meta


# A new adapter


def attach(model: PreTrainedModel, settings: AdapterSettings, token_rows: list[int], fused: bool) -> PeftModel:
    """Change `model` in place, and return peft's wrapper of it. `token_rows` are embedding rows to train."""
    chosen = targets.find(model, settings)
    if token_rows and has_no_room_for_rows(model, chosen.modules):
        raise UsageError(
            "Added tokens train rows of the embeddings and the head, so those can't be LoRA targets too. "
            "Move them to --lora_modules_to_save."
        )
    saves_embeddings_or_head = bool(chosen.modules_to_save.intersection(_embeddings_and_head(model)))
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_r,
        lora_alpha=int(settings.lora_alpha) if settings.lora_alpha % 1 == 0 else settings.lora_alpha,
        lora_dropout=0.0 if chosen.stacks else settings.lora_dropout,  # peft refuses it on experts, also to load.
        exclude_modules=towers.pattern(model, spared=towers.for_images(model)),
        modules_to_save=_modules_to_save(model, chosen, settings) or None,
        trainable_token_indices=_trainable_token_indices(model, chosen, token_rows) or None,
        ensure_weight_tying=structure.is_tied(model) and saves_embeddings_or_head,
        fan_in_fan_out=any(isinstance(model.get_submodule(name), Conv1D) for name in chosen.modules),
        use_dora=settings.use_dora,
        use_rslora=settings.use_rslora,
        **targets.for_peft(model, chosen, settings),
    )
    return _wrap_for_training(model, config, settings.lora_dropout, fused)


def has_no_room_for_rows(model: PreTrainedModel, adapted: set[str]) -> bool:
    """A matrix has either an adapter or rows that train. Whether that leaves no matrix for the rows."""
    is_adapted = [name in adapted for name in _embeddings_and_head(model)]
    return any(is_adapted) if structure.is_tied(model) else all(is_adapted)


def _modules_to_save(model: PreTrainedModel, chosen: Targets, settings: AdapterSettings) -> list[str]:
    if not towers.names(model):
        return list(settings.lora_modules_to_save)
    # A short name would match in the towers too.
    embeddings_and_head = _embeddings_and_head(model)
    return sorted(name.rpartition(".")[2] if name in embeddings_and_head else name for name in chosen.modules_to_save)


def _trainable_token_indices(
    model: PreTrainedModel, chosen: Targets, token_rows: list[int]
) -> list[int] | dict[str, list[int]]:
    """The rows for each matrix that doesn't train in another way. peft applies a list to both of a tied pair."""
    if not token_rows:
        return []
    embeddings, head = _embeddings_and_head(model)
    already_trained = chosen.modules_to_save | chosen.modules
    if not structure.is_tied(model):
        return {name: token_rows for name in (embeddings, head) if name not in already_trained}
    if embeddings in already_trained or head in chosen.modules_to_save:
        return []
    return token_rows


def _wrap_for_training(model: PreTrainedModel, config: LoraConfig, dropout: float, fused: bool) -> PeftModel:
    if fused:
        config._register_custom_module({nn.Linear: fused_layers.FusedLora})
    try:
        with warnings.catch_warnings(action="ignore"):
            wrapped = get_peft_model(model, config, low_cpu_mem_usage=_is_meta(model))
    except (ValueError, TypeError) as error:
        raise UsageError(f"peft can't adapt this model as asked: {first_line(error)}") from None
    experts.install_adapters(model)
    placement.reconnect_head(model)
    if dropout != config.lora_dropout:  # With experts, the config can't hold it.
        for layer in list(model.modules()):
            if isinstance(layer, LoraLayer):
                layer.lora_dropout[fused_layers.ADAPTER] = nn.Dropout(dropout)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return wrapped


# Reading a stored adapter


def read_config(source: ModelSource) -> PeftConfig:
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


def read_weights(source: ModelSource) -> StateDict:
    with source.loading("adapter"):
        if path := source.file(WEIGHTS):
            return tensor_files.read(path)
        if path := source.file(PICKLED):
            return torch.load(path, "cpu", weights_only=True)
    raise UsageError(f"{source.name} has no {WEIGHTS}. Copy the whole adapter folder.")


def token_rows(source: ModelSource) -> list[int]:
    """The embedding rows that a stored adapter holds."""
    rows = getattr(read_config(source), "trainable_token_indices", None) or []
    if isinstance(rows, dict):  # The embeddings and the head have the same.
        rows = next(iter(rows.values()))
    return list(rows)


def learned_rows(source: ModelSource, meta_model: PreTrainedModel) -> set[int]:
    """The embedding rows that a stored adapter replaces, one by one or with the whole matrix."""
    rows = set(token_rows(source))
    vocabulary = _stored_vocabulary(meta_model, read_weights(source))
    return rows.union(range(vocabulary or 0))


def changes_vision(source: ModelSource, base: ModelSource) -> bool:
    meta_model = load.meta_model(base, kept="vision")
    weights = rename_weights(meta_model, read_weights(source))
    return bool(towers.for_images(meta_model) and towers.tower_keys(meta_model, weights))


def can_be_switched_off(source: ModelSource) -> bool:
    """Whether attaching it leaves the base's own weights as they are."""
    is_additive = all(".lora_" in key or TOKEN_ROWS_KEY in key for key in read_weights(source))
    return is_additive and getattr(read_config(source), "init_lora_weights", None) in HARMLESS_INITS


# Fitting a stored adapter to a model


def rename_weights(model: PreTrainedModel, weights: StateDict) -> StateDict:
    """Name an adapter's tensors as `model` does, and leave out those of towers that it was loaded without."""
    dropped = set(towers.removed_keys(model, weights))
    rename = towers.renamer(model)
    result = {}
    for key, tensor in weights.items():
        if key not in dropped:
            prefix = PREFIX if key.startswith(PREFIX) else ""
            result[prefix + rename(key.removeprefix(PREFIX))] = tensor
    return result


def _base_name(key: str) -> str:
    """What a tensor is called in the model before peft wraps it."""
    return key.removeprefix(PREFIX).replace(".base_layer", "").replace(".token_adapter", "")


def _stored_vocabulary(model: PreTrainedModel, weights: StateDict) -> int | None:
    """The rows of the embeddings or the head, if the adapter holds either of them whole."""
    matrices = {f"{name}.weight" for name in _embeddings_and_head(model)}
    for key, tensor in rename_weights(model, weights).items():
        if _base_name(key) in matrices:
            return len(tensor)
    return None


def fit_vocabulary(model: PreTrainedModel, weights: StateDict, tokenizer_size: int) -> None:
    """Resize the base's embeddings as they were resized for training."""
    vocabulary = _stored_vocabulary(model, weights)
    if vocabulary and vocabulary < model.get_input_embeddings().weight.shape[0]:
        model.resize_token_embeddings(vocabulary)
    elif vocabulary or any(TOKEN_ROWS_KEY in key for key in weights):
        load.grow_vocabulary(model, vocabulary or tokenizer_size)


def _fit(model: PreTrainedModel, source: ModelSource, weights: StateDict) -> tuple[PeftConfig, StateDict]:
    """Return a stored adapter's config and weights, ready for `model`."""
    config = read_config(source)
    weights = rename_weights(model, weights)
    if towers.names(model):  # The adapter may have been made on the text-only class.
        _rename_targets(config, model)
        if not towers.tower_keys(model, weights):
            _exclude_towers(config, model)
    if getattr(config, "init_lora_weights", None) in HARMLESS_INITS:
        config.init_lora_weights = True
    config.base_model_name_or_path = model.name_or_path
    replaced = set(map(_base_name, weights))
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name in replaced:
            # Copy it, so that loading doesn't write into the memory-mapped base.
            parameter.data = deferred.values(parameter).clone()
    return config, weights


def _rename_targets(config: PeftConfig, model: PreTrainedModel) -> None:
    rename = towers.renamer(model)

    def rename_if_full(name: str) -> str:
        return rename(name) if str(name).startswith("model.") else name  # A list of token ids gets here too.

    for field in NAMING_FIELDS:
        names = getattr(config, field, None)
        if isinstance(names, dict):
            setattr(config, field, {rename_if_full(name): value for name, value in names.items()})
        elif isinstance(names, list | set):
            setattr(config, field, type(names)(map(rename_if_full, names)))


def _exclude_towers(config: PeftConfig, model: PreTrainedModel) -> None:
    """Keep short names, such as `q_proj`, from matching in the towers."""
    excluded = config.exclude_modules or ()  # A regular expression, or suffixes.
    patterns = [excluded] if isinstance(excluded, str) else [rf"(.*\.)?{re.escape(name)}" for name in excluded]
    config.exclude_modules = "|".join([str(towers.pattern(model)), *patterns])
    if getattr(config, "modules_to_save", None):
        suffixes = tuple(f".{name}" for name in config.modules_to_save)
        saved = [name for name, _ in model.named_modules() if f".{name}".endswith(suffixes)]
        if in_towers := towers.tower_keys(model, saved):
            config.modules_to_save = [name for name in saved if name not in in_towers]


# Attaching a stored adapter


def attach_stored(model: PreTrainedModel, source: ModelSource, weights: StateDict, fused: bool = False) -> PeftModel:
    """Load a stored adapter onto `model` for inference, and refuse any missing or unexpected tensor."""
    config, weights = _fit(model, source, weights)
    if fused and type(config) is LoraConfig:
        config._register_custom_module({nn.Linear: fused_layers.FusedLora})
    with _errors_as_mismatch(source, model):
        wrapped = get_peft_model(model, config)
    _load_strictly(wrapped, source, weights)
    experts.install_adapters(model)
    return wrapped.eval().requires_grad_(False)


def attach_to_train(
    model: PreTrainedModel, source: ModelSource, settings: AdapterSettings, new_rows: list[int], fused: bool
) -> tuple[PeftModel, StateDict]:
    """Attach a stored adapter, to train it further, with the embedding rows `new_rows` as well.

    Also returns those of its tensors that don't train, such as resized embeddings.
    """
    weights = read_weights(source)
    vocabulary = _stored_vocabulary(model, weights)
    if vocabulary and max(new_rows, default=0) >= vocabulary:
        raise UsageError(
            f"{source.name} holds whole embeddings, which can't grow. Merge it first, with `tunecrate merge`."
        )
    is_meta = _is_meta(model)
    fit_vocabulary(model, weights, len(model.get_input_embeddings().weight))
    config, weights = _fit(model, source, weights)
    config.inference_mode = False
    config.lora_dropout = 0.0 if config.target_parameters else settings.lora_dropout
    embeddings_and_head = _embeddings_and_head(model)
    if new_rows and targets.modules_to_save(model, settings).isdisjoint(embeddings_and_head):
        rows = token_rows(source) + new_rows
        config.trainable_token_indices = rows if structure.is_tied(model) else dict.fromkeys(embeddings_and_head, rows)
    if is_meta:
        # DoRA and some initializations read the weights, and a meta model has none.
        config.use_dora = False
        config.init_lora_weights = True
        return _wrap_for_training(model, config, settings.lora_dropout, fused), {}

    wrapped = _wrap_for_training(model, config, settings.lora_dropout, fused)
    trained = get_peft_model_state_dict(wrapped, save_embedding_layers=False)
    if new_rows:
        _append_new_rows(weights, trained)
    _load_strictly(wrapped, source, weights)
    frozen_names = {
        _base_name(name)
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if not parameter.requires_grad
    }
    frozen = {key: tensor for key, tensor in weights.items() if key not in trained and _base_name(key) in frozen_names}
    return wrapped, frozen


def _append_new_rows(weights: StateDict, initial: StateDict) -> None:
    """Extend the stored token rows with the `initial` values of those that this run adds."""
    for key, rows in initial.items():
        if TOKEN_ROWS_KEY in key:
            stored_rows = weights.get(key, rows[:0])
            weights[key] = torch.cat([stored_rows.to(rows), rows[len(stored_rows) :]])


def _load_strictly(wrapped: PeftModel, source: ModelSource, weights: StateDict) -> None:
    model = wrapped.get_base_model()
    with _errors_as_mismatch(source, model):
        result = set_peft_model_state_dict(wrapped, dict(weights))
    if unexpected := result.unexpected_keys:
        raise _mismatch(source, model, f"{len(unexpected)} tensors are unexpected, such as {unexpected[0]}.")
    if missing := _missing_keys(wrapped, result.missing_keys):
        raise _mismatch(source, model, f"it lacks {len(missing)} tensors, such as {missing[0]}.")
    for key, tensor in weights.items():
        if not tensor.isfinite().all():
            raise UsageError(f"The adapter {source.name} has values that are not finite, in {key}. Use an earlier one.")


def _missing_keys(wrapped: PeftModel, not_loaded: list[str]) -> list[str]:
    """The adapter's keys among `not_loaded`, except those tied to a parameter that was loaded under another name."""
    keys = [key for key in not_loaded if ADAPTER_KEY.search(key) and "base_layer" not in key]
    parameters = dict(wrapped.named_parameters(remove_duplicate=False))
    loaded = {id(parameters[name]) for name in parameters.keys() - keys}
    return [key for key in keys if id(parameters.get(key)) not in loaded]


def _mismatch(source: ModelSource, model: PreTrainedModel, problem: str) -> UsageError:
    return UsageError(
        f"The adapter {source.name} doesn't fit the base {model.name_or_path}: {problem} "
        "Name the model that it was trained on."
    )


@contextmanager
def _errors_as_mismatch(source: ModelSource, model: PreTrainedModel) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (ValueError, RuntimeError, KeyError, IndexError) as error:
        raise _mismatch(source, model, " ".join(str(error).split())[:300]) from None


@contextmanager
def switched_off(model: PreTrainedModel) -> Iterator[None]:
    """Run the base model."""
    layers = [layer for layer in model.modules() if isinstance(layer, BaseTunerLayer | AuxiliaryTrainingWrapper)]
    for layer in layers:
        layer.enable_adapters(False)
    try:
        yield
    finally:
        for layer in layers:
            layer.enable_adapters(True)
