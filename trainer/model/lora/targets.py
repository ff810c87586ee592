"""Which weights get an adapter, and how to name them to peft."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypedDict

from peft import LoraConfig
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import _check_lora_target_modules_mamba
from torch import nn
from transformers import PreTrainedModel

from trainer.errors import UsageError, nearest
from trainer.model import structure
from trainer.model.loading import towers
from trainer.runtime import console
from trainer.settings.groups.adapter import AdapterSettings
from trainer.settings.legacy import Legacy

ALL_LINEAR = "all-linear"
ADAPTABLE = (*structure.LINEAR, nn.Embedding)
# What an expert's matrices are called where each expert is a module, and the stacks that hold them here.
STACKS_BY_MATRIX = {
    "gate_proj": ("gate_up_proj",),
    "up_proj": ("gate_up_proj", "up_proj"),
    "gate_up_proj": ("gate_up_proj",),
    "down_proj": ("down_proj",),
    "w1": ("gate_up_proj",),
    "w2": ("down_proj",),
    "w3": ("gate_up_proj",),
}
HALVES_OF_GATE_UP = {"gate_proj", "up_proj", "w1", "w3"}


@dataclass(frozen=True)
class Targets:
    modules: set[str]
    stacks: set[str]  # Parameters that hold a matrix for each expert.
    modules_to_save: set[str]  # They train in full, without an adapter.


class PeftTargets(TypedDict, total=False):
    """Arguments of `LoraConfig`."""

    target_modules: list[str]
    target_parameters: list[str]
    rank_pattern: dict[str, int]
    alpha_pattern: dict[str, float]


# Finding the targets


def find(model: PreTrainedModel, settings: AdapterSettings) -> Targets:
    """Experts are adapted, and routers are not."""
    for pattern in settings.lora_modules_to_save:
        if not modules_named(model, pattern, (nn.Module,)):
            raise _unknown_name("lora_modules_to_save", pattern, _module_names(model, (nn.Module,)))
    saved = modules_to_save(model, settings)
    lora_on_every_linear = settings.keeps(Legacy.LORA_ON_EVERY_LINEAR)
    protected = [] if lora_on_every_linear else structure.protected_modules(model)

    all_modules: set[str] = set()
    all_stacks: set[str] = set()
    for pattern in settings.lora_target_modules:
        modules = _matching_modules(model, pattern, protected, saved)
        stacks = set() if lora_on_every_linear else _outside(_matching_stacks(model, pattern), saved)
        if not modules and not stacks:
            if modules_named(model, pattern, (nn.Module,)).intersection(protected):
                raise _protected_target(pattern)
            known = [*_module_names(model, ADAPTABLE), *structure.expert_stacks(model)]
            raise _unknown_name("lora_target_modules", pattern, known)
        if settings.lora_experts is False:
            modules = {name for name in modules if ".experts." not in name}
            stacks = set()
            if not modules:
                raise UsageError(f"--lora_target_modules: only experts have '{pattern}', and they are left out.")
        all_modules |= modules
        all_stacks |= stacks
    for name, tower in towers.for_images(model).items():  # They are there only if they are to train.
        linears = {inner for inner, layer in tower.named_modules(prefix=name) if type(layer) is nn.Linear}
        all_modules |= _outside(linears, saved)
        if not linears:  # Gemma 3's projector is a bare matrix.
            saved.add(name)
    return Targets(all_modules, all_stacks, saved)


def modules_to_save(model: PreTrainedModel, settings: AdapterSettings) -> set[str]:
    """The full names of `--lora_modules_to_save`."""
    return {name for pattern in settings.lora_modules_to_save for name in modules_named(model, pattern, (nn.Module,))}


def modules_named(model: PreTrainedModel, suffix: str, classes: tuple[type, ...]) -> set[str]:
    """The modules of these classes whose dotted name ends with `suffix`."""
    return {name for name in _module_names(model, classes) if f".{name}".endswith(f".{suffix}")}


def _module_names(model: PreTrainedModel, classes: tuple[type, ...]) -> list[str]:
    return [name for name, module in model.named_modules() if isinstance(module, classes)]


def _outside(names: set[str], parents: Iterable[str]) -> set[str]:
    """Those `names` that are neither one of `parents` nor inside one."""
    prefixes = tuple(f"{parent}." for parent in parents)
    return {name for name in names if not f"{name}.".startswith(prefixes)}


def _matching_modules(model: PreTrainedModel, pattern: str, protected: list[str], saved: set[str]) -> set[str]:
    if pattern == ALL_LINEAR:
        return _outside(_linears_in_blocks(model), [*protected, *saved])
    matches = modules_named(model, pattern, ADAPTABLE)
    allowed = _outside(matches, protected)
    if matches and not allowed:
        raise _protected_target(pattern)
    return allowed


def _linears_in_blocks(model: PreTrainedModel) -> set[str]:
    """All but the Mamba projections that peft refuses."""

    def peft_allows(name: str) -> bool:
        try:
            _check_lora_target_modules_mamba(LoraConfig(), model, _last_part(name))
        except ValueError:
            return False
        return True

    return {
        f"{prefix}.{name}"
        for prefix, block in structure.blocks(model).items()
        for name in structure.linears(block)
        if peft_allows(name)
    }


def _matching_stacks(model: PreTrainedModel, pattern: str) -> set[str]:
    stacks = set(structure.expert_stacks(model))
    if pattern == ALL_LINEAR:
        return stacks
    parent, _, matrix = pattern.rpartition(".")
    suffixes = tuple(f".{parent}.{stack}".replace("..", ".") for stack in STACKS_BY_MATRIX.get(matrix, ()))
    # `mlp.down_proj` also means `mlp.experts.down_proj`.
    return {name for name in stacks if name.endswith(suffixes) or name.replace(".experts.", ".").endswith(suffixes)}


def _last_part(name: str) -> str:
    return name.rpartition(".")[2]


def _unknown_name(flag: str, pattern: str, full_names: list[str]) -> UsageError:
    short_names = set(map(_last_part, full_names))
    known = sorted(name for name in short_names if name and not name.isdigit())
    return UsageError(
        f"--{flag}: the model has no '{pattern}'.{nearest(pattern, known)} Its modules: {', '.join(known)}."
    )


def _protected_target(pattern: str) -> UsageError:
    return UsageError(
        f"--lora_target_modules: '{pattern}' is a router or a table of coefficients, which gets no adapter. "
        f"To train it, give --lora_modules_to_save {pattern}."
    )


# The experts' settings


def resolve_expert_settings(model: PreTrainedModel, settings: AdapterSettings) -> dict[str, bool | int]:
    """Resolve the settings for the experts' adapters, and refuse those that can't take effect."""
    targets = find(model, settings)
    if not targets.stacks:
        _refuse_expert_flags(model, settings, targets)
        return {}
    if settings.use_dora:
        verb = "Leave --lora_expert_r out and give" if settings.lora_expert_r else "Give"
        raise UsageError(
            f"DoRA can't adapt fused experts. {verb} --lora_experts false to leave them frozen, "
            "or leave --use_dora out to adapt them too."
        )
    halves = HALVES_OF_GATE_UP.intersection(map(_last_part, settings.lora_target_modules))
    if len(halves) == 1 and any(name.endswith("gate_up_proj") for name in targets.stacks):
        console.notice(f"An expert's gate and up projections are one matrix, so {min(halves)} adapts both there.")
    return {"lora_experts": True, "lora_expert_r": _expert_rank(model, settings)}


def _refuse_expert_flags(model: PreTrainedModel, settings: AdapterSettings, targets: Targets) -> None:
    """No stack is a target, so a flag for the experts would do nothing."""
    adapts_unfused_experts = any(".experts." in name for name in targets.modules)
    if settings.lora_expert_r:
        flag = "lora_expert_r"
    elif settings.lora_experts and not adapts_unfused_experts:
        flag = "lora_experts"
    else:
        return
    if settings.lora_experts is False:
        reason = "--lora_experts is false"
    elif structure.routers(model) or structure.experts(model):
        reason = "no target is a fused expert's matrix"
    else:
        reason = "the model has no experts"
    raise UsageError(f"--{flag} can't take effect: {reason}.")


def _expert_rank(model: PreTrainedModel, settings: AdapterSettings) -> int:
    """By default a token passes through as much adapter as in a dense layer."""
    return settings.lora_expert_r or max(1, settings.lora_r // structure.experts_per_token(model.config))


# Naming the targets to peft


def for_peft(model: PreTrainedModel, targets: Targets, settings: AdapterSettings) -> PeftTargets:
    target_modules = _target_modules(model, targets, settings)
    if not targets.stacks:
        return PeftTargets(target_modules=target_modules)
    stacks = _unique_suffixes(targets.stacks, dict(model.named_parameters()), forbidden=STACKS_BY_MATRIX)
    rank = _expert_rank(model, settings)
    # Every adapter gets the same scale, which is all that some servers can apply.
    alpha_ratio = math.sqrt(rank / settings.lora_r) if settings.use_rslora else rank / settings.lora_r
    return PeftTargets(
        target_modules=target_modules,
        target_parameters=stacks,
        rank_pattern=dict.fromkeys(stacks, rank),
        alpha_pattern=dict.fromkeys(stacks, settings.lora_alpha * alpha_ratio),
    )


def _target_modules(model: PreTrainedModel, targets: Targets, settings: AdapterSettings) -> list[str]:
    all_names = _module_names(model, (nn.Module,))
    lora_on_every_linear = settings.keeps(Legacy.LORA_ON_EVERY_LINEAR)
    if not lora_on_every_linear and (structure.experts(model) or structure.protected_modules(model)):
        # peft takes a bare `down_proj` to mean the experts' too on some models, and then picks their rank itself.
        return _unique_suffixes(targets.modules, all_names, forbidden=STACKS_BY_MATRIX)
    if ALL_LINEAR in settings.lora_target_modules or towers.for_images(model):
        return _unique_suffixes(targets.modules, all_names)
    return sorted(set(settings.lora_target_modules))


def _suffixes(name: str) -> list[str]:
    """`a.b.c` has `c`, `b.c` and `a.b.c`."""
    parts = name.split(".")
    return [".".join(parts[start:]) for start in reversed(range(len(parts)))]


def _unique_suffixes(chosen: set[str], all_names: Iterable[str], forbidden: Iterable[str] = ()) -> list[str]:
    """For each chosen name, its shortest suffix (q_proj) that matches only chosen names and isn't `forbidden`."""
    taken = set(forbidden)
    for name in all_names:
        if name not in chosen:
            taken.update(_suffixes(name))

    def shortest(name: str) -> str:
        return next((suffix for suffix in _suffixes(name) if suffix not in taken and not suffix[0].isdigit()), name)

    return sorted(set(map(shortest, chosen)))


# Reporting


def coverage(model: PreTrainedModel) -> tuple[float, float]:
    """The share of the weights that have an adapter: of the whole model, and of its blocks. peft has wrapped it."""
    blocks = nn.ModuleList(structure.blocks(model).values())
    of_model = min(1.0, _adapted_weights(model) / _base_weights(model))
    of_blocks = _adapted_weights(blocks) / max(1, _base_weights(blocks))
    return of_model, of_blocks


def _adapted_weights(module: nn.Module) -> int:
    wrappers: list[LoraLayer] = [layer for layer in module.modules() if hasattr(layer, "lora_A")]
    return sum(layer.in_features * layer.out_features * getattr(layer, "num_experts", 1) for layer in wrappers)


def _base_weights(module: nn.Module) -> int:
    sizes = {id(parameter): parameter.numel() for parameter in module.parameters()}
    for layer in structure.linears(module).values():  # An nf4 parameter holds two weights in each element.
        sizes[id(layer.weight)] = math.prod(structure.features(layer))
    for name, parameter in module.named_parameters():
        if "lora_" in name:
            del sizes[id(parameter)]
    return sum(sizes.values())
