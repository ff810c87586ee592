"""Turn a job into a model on its device, with the method and the optimizer that train it."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from trainer import console
from trainer.engine import sharding
from trainer.engine.job import Job
from trainer.engine.optimizer import Optimizer
from trainer.engine.ranks import Ranks
from trainer.engine.step import Stepper
from trainer.errors import UsageError
from trainer.methods.adapter import Adapter
from trainer.methods.base import Method
from trainer.methods.rotation import Rotation
from trainer.model import adapters, fusion, lean, load, probe, structure
from trainer.model.lean_lora import StepBuffers
from trainer.model.scorer import PADDED, Route, Scorer


def build(job: Job, ranks: Ranks, masters_folder: Path) -> Stepper:
    settings, machine = job.settings, job.machine
    held_as = machine.dtype if settings.use_lora else torch.float32
    if job.rotates or settings.fsdp:
        model = load.mapped(job.source, machine.dtype)
    else:
        model = load.load(
            job.source, held_as, "auto" if len(machine.devices) > 1 else machine.device, settings.quantize
        )
    load.grow_vocabulary(model, len(job.tokenizer))
    if getattr(model.config.get_text_config(), "output_router_logits", False):
        console.notice("The loss is the labels' alone: the router's load-balancing term is not added.")
    method: Method | None = None
    if job.rotates:
        method = Rotation(model, settings, machine.dtype, machine.devices, masters_folder, ranks)
    torch.manual_seed(settings.seed)
    sharded_by = (settings.fsdp_transformer_layer_cls_to_wrap or "").split(",")  # These must stay, and be called.
    if settings.use_lora:
        is_lean = settings.fused_layers and "Linear" not in sharded_by
        method = Adapter(adapters.attach(model, settings, job.token_rows, is_lean), job.source)
    if settings.fused_layers:
        lean.slim(model, sharded_by)
    job, route = _try_out(model, job, ranks)
    _recompute(model, settings.recompute_layers or 0)
    method = method or Method(model)
    scorer = Scorer(model, route, machine.device, machine.dtype)
    if settings.fsdp:
        sharding.shard(scorer, settings, held_as, ranks)
        method.collect()
    elif isinstance(method, Adapter):
        method.buffers = StepBuffers(model, machine.dtype)
    optimizer = Optimizer(method, settings, job.sampler.steps, ranks)
    return Stepper(job, method, scorer.train(), optimizer, job.splitter(route, job.most_examples), ranks)


def _try_out(model: Any, job: Job, ranks: Ranks) -> tuple[Job, Route]:
    """Choose the kernels and the route, for the model as it will train. The job comes back with those kernels."""
    settings, machine, typed = job.settings, job.machine, job.request.typed
    kernels: tuple[str, ...] = ()
    if machine.has_gpu:
        kernels = fusion.choose(
            model, settings.kernels, machine.devices, machine.dtype, "kernels" in typed, ranks.gather
        )
        job = replace(job, request=job.request.changed(kernels=kernels))
    if settings.fsdp:
        route = sharding.route_before_sharding(model, settings, machine, "attn_implementation" in typed)
    else:
        route = probe.choose_route(model, settings, machine.device, machine.dtype, "attn_implementation" in typed)
    if len(set(ranks.gather(route.backend == PADDED))) > 1:  # They would cut a step into different micro-batches.
        raise UsageError("Only some of the workers can run flat rows. Give --attn_implementation padded.")
    return job, replace(route, fused_loss="loss" in kernels)


def _recompute(model: Any, layers: int) -> None:
    """The model's own switch takes all layers or none, and sends gradients below the lowest one that trains."""
    for block in list(structure.blocks(model).values())[:layers]:
        if not hasattr(block, "gradient_checkpointing"):
            raise UsageError("This model's layers can't be recomputed. Give --gradient_checkpointing false.")
        block.gradient_checkpointing = True  # type: ignore[assignment]
        block._gradient_checkpointing_func = partial(checkpoint, use_reentrant=False)  # type: ignore[assignment]
