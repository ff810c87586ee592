"""The vision tower and its projector, which turn one image's pixels into its features.

Features are [levels, tokens, hidden]. Level 0 takes the place of the embeddings, and Qwen3-VL adds the others to the
outputs of its first blocks. Each image goes through alone, so that its features don't depend on any other.
"""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Protocol

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from trainer.data.images.families import PixelInputs
from trainer.data.images.processor import ImageProcessor
from trainer.distributed import machine as machines
from trainer.distributed.machine import Machine
from trainer.errors import TrainingError
from trainer.model.layers import onednn
from trainer.model.loading import load, towers
from trainer.model.loading.source import ModelSource
from trainer.model.transfer import send
from trainer.model.vision.feature_cache import FeatureCache
from trainer.storage import files, paths

VERSION = 1  # Increment when the same image gives other features.


class Tower(Protocol):
    def needs_pixels(self, image_id: int) -> bool: ...

    def features(self, image_id: int, pixels: Callable[[], PixelInputs]) -> Tensor: ...


class AttachedTower:
    """It is a part of the model, because it trains or has an adapter."""

    def __init__(self, model: PreTrainedModel, machine: Machine) -> None:
        self._model = model
        self._machine = machine
        for tower in towers.for_images(model).values():
            for layer in tower.modules():
                if isinstance(layer, GradientCheckpointingLayer):  # An image has many more patches than tokens.
                    layer.gradient_checkpointing = True
                    layer._gradient_checkpointing_func = partial(checkpoint, use_reentrant=False)

    def needs_pixels(self, image_id: int) -> bool:
        return True

    def features(self, image_id: int, pixels: Callable[[], PixelInputs]) -> Tensor:
        return _compute(self._model, pixels(), self._machine)


class FrozenTower:
    """It is apart from the model, and is loaded only when the cache lacks an image."""

    def __init__(self, source: ModelSource, processor: ImageProcessor, machine: Machine, cache_dir: str | None) -> None:
        self._source = source
        self._processor = processor
        self._machine = machine
        self._cache_dir = cache_dir

    def needs_pixels(self, image_id: int) -> bool:
        return not self._cache.has(image_id)

    @torch.no_grad()
    def features(self, image_id: int, pixels: Callable[[], PixelInputs]) -> Tensor:
        device = self._machine.device
        features = self._cache.read(image_id)
        if features is not None:
            return features.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else features
        features = _compute(self._model, pixels(), self._machine)
        on_host = features.cpu()
        if not on_host.isfinite().all():
            raise TrainingError("The vision tower's output is not finite. In fp16, give --fp16 false.")
        self._cache.write(image_id, on_host)
        return features

    @cached_property
    def _model(self) -> PreTrainedModel:
        return load.vision_only(self._source, self._machine.dtype, self._machine.device)

    @cached_property
    def _cache(self) -> FeatureCache:
        """By the tower's own weights, so that a base and the models that were trained from it share their features."""
        digest = xxhash.xxh3_128()
        for name, tensor in load.vision_weights(self._source):
            digest.update(f"{name} {tensor.dtype}".encode())
            digest.update(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
        environment = machines.environment(self._machine, ranks=1)
        arithmetic = [
            str(self._machine.dtype),
            torch.backends.cuda.matmul.allow_tf32,
            torch.are_deterministic_algorithms_enabled(),
        ]
        key = files.fingerprint([VERSION, digest.hexdigest(), self._processor.identity, environment, arithmetic])
        return FeatureCache(paths.cache(self._cache_dir), key)


def _compute(model: PreTrainedModel, pixels: PixelInputs, machine: Machine) -> Tensor:
    device = machine.device
    dtype = machine.dtype
    accepted = inspect.signature(model.get_image_features).parameters
    inputs = {name: send(np.ascontiguousarray(pixels[name]), device) for name in pixels if name in accepted}
    inputs["pixel_values"] = inputs["pixel_values"].to(dtype)
    autocast = torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)
    with autocast, onednn.matmuls() if device.type == "cpu" and onednn.is_faster() else nullcontext():
        output = model.get_image_features(**inputs, return_dict=True)
    levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
    return torch.stack([torch.cat(list(level)).to(dtype) for level in levels])
