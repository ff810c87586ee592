"""Build a multimodal checkpoint on its own class, so that names match it, but without unneeded towers."""

import re
from collections.abc import Callable, Collection, Iterable
from functools import cache
from typing import Literal

from torch import nn
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText, PretrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

from trainer.data.images import families
from trainer.model import structure

Kept = Literal["none", "vision", "all"]
AutoClass = type[AutoModelForCausalLM] | type[AutoModelForImageTextToText]


# Building the model


def is_multimodal(config: PretrainedConfig) -> bool:
    return config.get_text_config() is not config


def multimodal_class(config: PretrainedConfig) -> str | None:
    """The name of the checkpoint's class, if that is a multimodal decoder."""
    name = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type)
    if not name or not is_multimodal(config) or getattr(config, "is_encoder_decoder", False):
        return None
    is_saved_as_other_class = config.architectures and name not in config.architectures
    return None if is_saved_as_other_class and _has_causal_class(config) else name


def auto_class(config: PretrainedConfig) -> AutoClass | None:
    """The Auto class that builds the checkpoint's class, or None if that doesn't generate text.

    For some multimodal checkpoints, AutoModelForCausalLM would build the text model alone, under other names.
    """
    if multimodal_class(config):
        return AutoModelForImageTextToText
    return AutoModelForCausalLM if _has_causal_class(config) else None


def _has_causal_class(config: PretrainedConfig) -> bool:
    return type(config) in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING


def do_without_timm(config: PretrainedConfig) -> None:
    """Change the config so that towers which need the timm package are built empty. Text never passes through them."""
    for name in config.sub_configs:
        sub_config = getattr(config, name)
        if sub_config and modeling_auto.MODEL_MAPPING_NAMES.get(sub_config.model_type) == "TimmWrapperModel":
            sub_config.__class__ = _empty_tower_config(sub_config.__class__)


class _EmptyTower(PreTrainedModel):
    def __init__(self, config: PretrainedConfig) -> None:
        super().__init__(config)
        self.post_init()


@cache
def _empty_tower_config(original: type) -> type:
    """A subclass of a config class, for which AutoModel builds an empty model."""
    config_class = type(original.__name__, (original,), {"model_type": "tunecrate_empty_tower"})
    model_class = type("EmptyTower", (_EmptyTower,), {"config_class": config_class})
    AutoModel.register(config_class, model_class, exist_ok=True)
    return config_class


# The towers of a built model


def _find(model: PreTrainedModel) -> dict[str, nn.Module | None]:
    """The modules beside the path to the decoder, except the head's. One that was removed is None."""
    if not is_multimodal(model.config):
        return {}
    decoder = structure.name_of(model, model.get_decoder())
    head = structure.name_of(model, model.get_output_embeddings())
    path = decoder.split(".") if decoder else []
    towers = {}
    for depth in range(len(path)):
        parent = ".".join(path[:depth])
        for attribute, module in model.get_submodule(parent)._modules.items():
            name = f"{parent}.{attribute}".lstrip(".")
            holds_text = any(f"{part}.".startswith(f"{name}.") for part in (decoder, head))
            if not holds_text:
                towers[name] = module
    return towers


def names(model: PreTrainedModel) -> list[str]:
    return list(_find(model))


def for_images(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The vision tower and its projector, if the model has been loaded with them."""
    return {name: tower for name, tower in _find(model).items() if tower is not None and _sees(name, model)}


def _sees(name: str, model: PreTrainedModel) -> bool:
    return "audio" not in name and model.config.model_type in families.BY_MODEL_TYPE


def pattern(model: PreTrainedModel, spared: Collection[str] = ()) -> str | None:
    """A regex that fully matches any module or tensor of the towers, under today's names or older ones."""
    attributes = sorted({re.escape(name.rpartition(".")[2]) for name in _find(model) if name not in spared})
    return rf"(.*\.)?({'|'.join(attributes)})(\..*)?" if attributes else None


def tower_keys(model: PreTrainedModel, keys: Iterable[str]) -> list[str]:
    """Those of `keys` that belong to a tower."""
    regex = pattern(model)
    return list(filter(re.compile(regex).fullmatch, keys)) if regex else []


def freeze(model: PreTrainedModel) -> None:
    for tower in filter(None, _find(model).values()):
        tower.requires_grad_(False)


def remove(model: PreTrainedModel, keeps_vision: bool = False) -> None:
    """Remove the towers and their projectors. Tables of image or audio tokens stay: Gemma 3n looks up every token."""
    kept = for_images(model) if keeps_vision else {}
    for name, tower in _find(model).items():
        has_embeddings = tower and any(isinstance(module, nn.Embedding) for module in tower.modules())
        if name not in kept and (isinstance(tower, PreTrainedModel) or not has_embeddings):
            parent, _, attribute = name.rpartition(".")
            model.get_submodule(parent)._modules[attribute] = None


def removed_keys(model: PreTrainedModel, keys: Iterable[str]) -> list[str]:
    """Those of `keys` that belong to a tower that the model was loaded without."""
    present = [name for name, tower in _find(model).items() if tower is not None]
    regex = pattern(model, spared=present)
    return list(filter(re.compile(regex).fullmatch, keys)) if regex else []


def vision_modules(model: PreTrainedModel) -> set[str]:
    """The names of all modules in `for_images`."""
    return {inner for name, tower in for_images(model).items() for inner, _ in tower.named_modules(prefix=name)}


def renamer(model: PreTrainedModel) -> Callable[[str], str]:
    """Translate names of the text-only class (model.layers.0...), which release 1.0 and peft's Auto class use."""
    if not is_multimodal(model.config):
        return str
    head = structure.name_of(model, model.get_output_embeddings())
    first_block = next(iter(structure.blocks(model)))
    decoder = first_block.rsplit(".", 2)[0]  # Without ".layers.0".
    decoder_children = set(model.get_submodule(decoder)._modules)

    def rename(name: str) -> str:
        first, _, rest = name.partition(".")
        if first == "lm_head":
            return head + name.removeprefix(first)
        if first == "model" and rest.partition(".")[0] in decoder_children:
            return f"{decoder}.{rest}"
        return name

    return rename
