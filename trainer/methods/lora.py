"""LoRA: freeze the base, and train a low-rank update of each targeted matrix.

    y = W x + (alpha / r) * B A dropout(x)        W: [out, in], frozen    A: [r, in]    B: [out, r]

B starts at zero, so the untrained adapter changes nothing. A and B train and are saved in fp32, while W stays in the
compute dtype, or is quantized (QLoRA). rsLoRA divides by sqrt(r) instead of r. DoRA also learns each row's norm.

peft adds the layers (model/lora/adapters.py), and the result is a peft adapter folder.
"""

import copy
import json
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
from peft import PeftModel, get_peft_model_state_dict
from torch import Tensor, nn
from transformers import PreTrainedModel

from trainer.distributed import shards
from trainer.distributed.ranks import Ranks
from trainer.errors import CommandError, TrainingError
from trainer.methods.base import Method, MethodSetup, WeightFootprint, count_trained
from trainer.model import structure
from trainer.model.layers import compressed, quantized
from trainer.model.loading import formats, tensor_files
from trainer.model.loading.source import ModelSource
from trainer.model.lora import adapters, targets
from trainer.model.lora.fused_layers import FusedLora, StepBuffers
from trainer.runtime import console
from trainer.settings.commands.finetune import TrainSettings
from trainer.settings.groups.adapter import AdapterSettings
from trainer.storage import files, paths

QUANTIZED_BYTES = {"int8": 1.0, "nf4": 0.516}  # Per weight of a bitsandbytes layer.


class Lora(Method):
    is_adapter = True
    ways_to_save_memory = "--quantize nf4"

    # Training

    @classmethod
    def base_dtype(cls, compute: torch.dtype) -> torch.dtype:
        return compute

    @classmethod
    def prepare(
        cls,
        model: PreTrainedModel,
        setup: MethodSetup,
        source: ModelSource,
        devices: list[torch.device],
        folder: Path,
        ranks: Ranks,
    ) -> "Lora":
        settings = setup.settings
        fused = settings.fused_layers and "Linear" not in settings.sharded_classes  # FSDP must see those called.
        peft_model, frozen_tensors = _attach(model, setup, settings.adapter, fused)
        for layer in model.modules():
            if isinstance(layer, FusedLora):
                layer.fuses_dora = settings.fuses_adapters
        of_model, of_blocks = targets.coverage(model)
        console.say(f"Adapters are on {of_model:.0%} of the weights, and on {of_blocks:.0%} of those in the blocks.")
        return cls(peft_model, source, frozen_tensors)

    def __init__(self, peft_model: PeftModel, base: ModelSource, frozen_tensors: dict[str, Tensor]) -> None:
        super().__init__(peft_model.get_base_model())
        self.peft_model = peft_model
        self.base = base
        self.frozen_tensors = frozen_tensors
        self.buffers: StepBuffers | None = None

    def finish_setup(self, dtype: torch.dtype, is_sharded: bool) -> None:
        if is_sharded:
            super().finish_setup(dtype, is_sharded)
        else:
            self.buffers = StepBuffers(self.model, dtype)

    def accumulating(self) -> AbstractContextManager[None]:
        """Cast A and B to the compute dtype once per step, and not once per micro-batch."""
        return self.buffers.in_use() if self.buffers else nullcontext()

    # Saving

    def round_as_saved(self, dtype: torch.dtype) -> bool:
        return False  # An adapter is saved in fp32.

    def export(self, folder: Path | None, dtype: torch.dtype) -> None:
        tensors = self.write(folder)
        if folder:
            self._check_saved(folder / adapters.WEIGHTS, tensors)

    def write(self, folder: Path | None) -> dict[str, Tensor]:
        trained = {
            name: shards.whole(parameter).detach().cpu()  # Every rank takes part in gathering the shards.
            for name, parameter in self.peft_model.named_parameters(remove_duplicate=False)
            if parameter.requires_grad
        }
        if not folder:
            return {}
        tensors = self.frozen_tensors | get_peft_model_state_dict(self.peft_model, trained, save_embedding_layers=False)
        tensor_files.write(folder / adapters.WEIGHTS, tensors)
        self._write_config(folder / adapters.CONFIG)
        return tensors

    def _write_config(self, path: Path) -> None:
        config = copy.copy(self.peft_model.peft_config["default"])
        config.inference_mode = True
        config.base_model_name_or_path = paths.origin_of(self.base.name)
        config.revision = self.base.commit
        text = json.dumps(config.to_dict(), indent=1, sort_keys=True, default=sorted, ensure_ascii=False)
        files.write_text(path, text)

    def _check_saved(self, path: Path, written: dict[str, Tensor]) -> None:
        """Refuse an adapter that is not finite, doesn't read back, or has learned nothing."""
        if not all(tensor.isfinite().all() for tensor in written.values()):
            raise TrainingError("The adapter has values that are not finite, so it is not saved.")
        stored = tensor_files.read(path)
        is_complete = len(stored) >= len(self.parameters) and stored.keys() == written.keys()
        if not is_complete or not all(torch.equal(stored[name], tensor) for name, tensor in written.items()):
            raise CommandError(f"{path} doesn't read back as it was written. Check the disk, then run this again.")
        started_at_zero = [tensor for name, tensor in stored.items() if "lora_B" in name or "lora_embedding_A" in name]
        if not any(tensor.any() for tensor in started_at_zero):
            raise TrainingError(
                "The adapter is still all zero, so it would change nothing and is not saved. The learning rate "
                "was zero at every step, or fp16 skipped them all: train for longer, with --overwrite."
            )

    # Planning, on a meta model

    @classmethod
    def choices(cls, meta_model: PreTrainedModel, setup: MethodSetup) -> Mapping[str, object]:
        return {} if setup.adapter else targets.resolve_expert_settings(meta_model, setup.settings.adapter)

    @classmethod
    def trains_any(cls, meta_model: PreTrainedModel, settings: TrainSettings, modules: Collection[str]) -> bool:
        """Base weights train only in --lora_modules_to_save."""
        modules_to_save = targets.modules_to_save(meta_model, settings.adapter)
        return any(_overlap(module, saved) for module in modules for saved in modules_to_save)

    @classmethod
    def weights(cls, meta_model: PreTrainedModel, setup: MethodSetup, stored: torch.dtype) -> list[WeightFootprint]:
        settings = setup.settings
        is_tied = structure.is_tied(meta_model)
        frozen_bytes = _base_bytes(meta_model, setup)
        # DoRA starts from the weights' norms, and a meta model has no values. So its vectors are counted below.
        without_dora = settings.adapter.model_copy(update={"use_dora": False})
        _attach(meta_model, setup, without_dora, fused=settings.fuses_adapters)

        head_trains = _is_saved_whole(meta_model.get_output_embeddings())
        embeddings_train = _is_saved_whole(meta_model.get_input_embeddings())
        trainable = count_trained(meta_model)
        if is_tied and head_trains and embeddings_train:  # On a meta model, peft's two copies don't stay tied.
            trainable -= meta_model.get_output_embeddings().weight.numel()
        if settings.adapter.use_dora:
            trainable += sum(layer.out_features for layer in meta_model.modules() if hasattr(layer, "lora_A"))
        footprint = WeightFootprint(
            trainable=trainable,
            active=trainable,
            frozen_bytes=frozen_bytes,
            head_trains=head_trains,
            embeddings_train=embeddings_train,
            buffered=0 if settings.fsdp else _count_fused(meta_model),
        )
        return [footprint]


def _attach(
    model: PreTrainedModel, setup: MethodSetup, settings: AdapterSettings, fused: bool
) -> tuple[PeftModel, dict[str, Tensor]]:
    """Add a new adapter to `model` in place, or the adapter to initialize from.

    The latter may replace frozen tensors of the base, such as resized embeddings. Those are returned to be saved again.
    """
    if setup.adapter:
        return adapters.attach_to_train(model, setup.adapter, settings, setup.token_rows, fused)
    return adapters.attach(model, settings, setup.token_rows, fused), {}


def _base_bytes(meta_model: PreTrainedModel, setup: MethodSetup) -> float:
    """The memory of the frozen base."""
    settings = setup.settings
    parameters = structure.parameter_count(meta_model)
    quantization = settings.quantize or formats.name_of(meta_model.config)
    if quantization not in QUANTIZED_BYTES or settings.fsdp:
        return parameters * setup.dtype.itemsize
    in_linears = sum(meta_model.get_submodule(name).weight.numel() for name in quantized.linears(meta_model))
    in_experts = 0
    if settings.quantize and setup.quantizes_experts:
        in_experts = sum(stack.numel() for stack in structure.expert_stacks(meta_model).values())
    return (
        (parameters - in_linears - in_experts) * setup.dtype.itemsize
        + in_linears * QUANTIZED_BYTES[quantization]
        + in_experts * compressed.STACK_BYTES[quantization]
    )


def _count_fused(model: nn.Module) -> int:
    layers = [layer for layer in model.modules() if isinstance(layer, FusedLora)]
    return sum(matrix.numel() for layer in layers for matrix in layer.matrices)


def _is_saved_whole(layer: nn.Module) -> bool:
    return any(parameter.requires_grad and "modules_to_save" in name for name, parameter in layer.named_parameters())


def _overlap(first: str, second: str) -> bool:
    """Whether two module names are the same, or one module is inside the other."""
    return f"{first}.".startswith(f"{second}.") or f"{second}.".startswith(f"{first}.")
