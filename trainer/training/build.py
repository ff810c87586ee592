"""Load a run's model onto its device, and make it ready to train."""

import re
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn
from transformers import PreTrainedModel

from trainer.distributed.ranks import Ranks
from trainer.errors import UsageError
from trainer.model import sharding, structure
from trainer.model.activations import tiling
from trainer.model.activations.manager import ActivationManager
from trainer.model.activations.policy import ActivationPolicy
from trainer.model.layers import fused, last_block, recurrent
from trainer.model.layers.routing import RouterMonitor
from trainer.model.loading import formats, load, towers
from trainer.model.runner import PADDED, ForwardPath, ModelRunner
from trainer.model.self_tests import kernel_choice, probe
from trainer.model.vision.inputs import Vision
from trainer.runtime import console
from trainer.settings.legacy import Legacy
from trainer.training.optimizer import Optimizer
from trainer.training.spec import RunSpec
from trainer.training.step import Learner

DROPOUT_NAME = re.compile("dropout|jitter|layerdrop")


def build(spec: RunSpec, ranks: Ranks, masters_folder: Path) -> Learner:
    settings = spec.settings
    machine = spec.machine
    base_dtype = spec.method.base_dtype(machine.dtype)
    model = _load(spec, base_dtype)
    load.grow_vocabulary(model, len(spec.tokenizer))
    if not spec.objective.uses_dropout:
        _turn_off_dropout(model)
    torch.manual_seed(settings.seed)
    method = spec.method.prepare(model, spec.method_setup, spec.source, machine.devices, masters_folder, ranks)
    if settings.fused_layers:
        # FSDP must find the classes that it shards by, and see them called.
        fused.replace_layers(model, spared_classes=settings.sharded_classes)
    recurrent.prepare_for_packing(model, settings.fused_layers)
    kernels = _choose_kernels(model, spec, ranks)
    path = replace(_choose_forward_path(model, spec, ranks), fused_loss="loss" in (kernels or ()))
    if settings.keeps(Legacy.FIRST_ARITHMETIC):
        path = replace(path, legacy_arithmetic=True, rereads_prefixes=bool(recurrent.layers_of(model)))
    else:
        last_block.skip_unread_tokens(model, settings.tile_above)
    if kernels is not None and spec.objective.rollouts:
        kernels += kernel_choice.choose_decoding(path, settings.kernels, machine, spec.requires_kernels, ranks.gather)
        path = replace(path, fused_decoding="decode" in kernels)
    _manage_activations(model, spec, ranks)
    runner = ModelRunner(model, path, machine.device, machine.dtype)
    if processor := spec.dataset.formatter.images:
        runner.vision = Vision(model, spec.source, processor, machine, settings.cache_dir)
    if structure.experts(model):
        runner.routing = RouterMonitor(model, machine.device)
    if settings.fsdp:
        sharding.shard(runner, settings, base_dtype, ranks)
    method.finish_setup(machine.dtype, bool(settings.fsdp))
    optimizer = Optimizer(method, settings, spec.schedule, ranks)
    return Learner(spec, method, runner.train(), optimizer, ranks, kernels)


def _load(spec: RunSpec, base_dtype: torch.dtype) -> PreTrainedModel:
    settings = spec.settings
    machine = spec.machine
    spec.source.side_files()  # Download them now, so that the end of the run doesn't depend on the hub.
    stored_as = formats.name_of(spec.config)
    keeps_format = spec.method.is_adapter and stored_as in formats.TRAINABLE_AS_STORED and not settings.fsdp
    if stored_as and not (keeps_format and settings.quantize in (None, stored_as)):
        console.notice(f"{spec.source.name} is stored in {stored_as}, and is dequantized as it loads.")
    if spec.method.maps_weights or settings.fsdp:
        return load.mapped(spec.source, machine.dtype, defer="experts" if settings.fsdp else "all")
    device = "auto" if len(machine.devices) > 1 else machine.device
    quantizes_experts = spec.method_setup.quantizes_experts
    dequantizes = not spec.method.is_adapter
    kept: towers.Kept = "vision" if settings.train_vision else "none"
    model = load.load(spec.source, base_dtype, device, settings.quantize, quantizes_experts, dequantizes, kept)
    for tower in towers.for_images(model).values():
        tower.requires_grad_(True)
    return model


def _turn_off_dropout(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        # Some layers hold the probability as a number, and not in a Dropout module.
        for name, value in list(vars(module).items()):
            if isinstance(value, float) and DROPOUT_NAME.search(name):
                setattr(module, name, 0.0)


def _choose_kernels(model: PreTrainedModel, spec: RunSpec, ranks: Ranks) -> tuple[str, ...] | None:
    """None on a CPU, so that a later attempt on a GPU can still choose."""
    machine = spec.machine
    if not machine.has_gpu:
        return None
    wanted = spec.settings.kernels
    if wanted and spec.objective.rollouts:  # That one is tested once the model's kinds of attention are known.
        wanted = tuple(kernel for kernel in wanted if kernel != "decode")
    return kernel_choice.choose(model, wanted, machine.devices, machine.dtype, spec.requires_kernels, ranks.gather)


def _choose_forward_path(model: PreTrainedModel, spec: RunSpec, ranks: Ranks) -> ForwardPath:
    machine = spec.machine
    if spec.settings.fsdp:
        path = sharding.choose_forward_path_before_sharding(model, spec.settings, machine, spec.requires_attention)
    else:
        legacy = spec.settings.keeps(Legacy.FIRST_ATTENTION)
        path = probe.choose_forward_path(
            model, spec.settings, machine.device, machine.dtype, spec.requires_attention, legacy=legacy
        )
    if len(set(ranks.gather(path.backend == PADDED))) > 1:  # They would cut a step into different micro-batches.
        raise UsageError("Only some of the workers can run packed sequences. Give --attn_implementation padded.")
    return path


def _manage_activations(model: PreTrainedModel, spec: RunSpec, ranks: Ranks) -> None:
    """FSDP gathers a block outside its recomputation and its tiles, so the ranks' policies may differ.

    A part of a block that is sharded apart is gathered whenever it runs, so it must run equally often on all ranks.
    """
    sharded_classes = spec.settings.sharded_classes if spec.settings.fsdp else []

    def has_sharded_part(module: nn.Module) -> bool:
        return any(type(part).__name__ in sharded_classes for part in module.modules() if part is not module)

    ranks_must_agree = any(map(has_sharded_part, structure.blocks(model).values()))

    def policy_for(tokens: int) -> ActivationPolicy:
        policy = spec.plan.policy_for(tokens)
        if ranks_must_agree and torch.is_grad_enabled():
            return replace(policy, recompute_layers=max(ranks.gather(policy.recompute_layers)))
        return policy

    tiled = [module for module in tiling.modules(model) if not has_sharded_part(module)]
    ActivationManager(policy_for).attach(model, tiled)
