"""Train an adapter over a frozen base."""

import copy
import json
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from peft import get_peft_model_state_dict

from trainer import files
from trainer.engine import sharding
from trainer.errors import CommandError, TrainingError
from trainer.methods.base import Method
from trainer.model import adapters, tensor_files
from trainer.model.lean_lora import StepBuffers
from trainer.model.source import ModelSource


class Adapter(Method):
    is_adapter = True

    def __init__(self, wrapped: Any, source: ModelSource) -> None:
        super().__init__(wrapped.get_base_model())
        self.wrapped, self.source = wrapped, source
        self.buffers: StepBuffers | None = None

    def accumulating(self) -> AbstractContextManager[None]:
        return self.buffers.in_use() if self.buffers else super().accumulating()

    def export(self, folder: Path | None, dtype: torch.dtype) -> None:
        named = self.wrapped.named_parameters(remove_duplicate=False)
        trained = {name: sharding.whole(value).detach().cpu() for name, value in named if value.requires_grad}
        if not folder:
            return
        tensors = get_peft_model_state_dict(self.wrapped, state_dict=trained, save_embedding_layers=False)
        tensor_files.write(folder / adapters.WEIGHTS, tensors)
        config = copy.copy(self.wrapped.peft_config["default"])
        config.inference_mode, config.base_model_name_or_path, config.revision = (
            True,
            self.source.name,
            self.source.commit,
        )
        files.write_text(
            folder / adapters.CONFIG, json.dumps(config.to_dict(), indent=1, sort_keys=True, default=sorted)
        )
        self._read_back(folder / adapters.WEIGHTS, tensors)

    def _read_back(self, path: Path, written: dict[str, torch.Tensor]) -> None:
        stored = tensor_files.read(path)
        if any(not tensor.isfinite().all() for tensor in written.values()):
            raise TrainingError("The adapter has values that are not finite, so it is not delivered.")
        complete = len(stored) >= len(self.parameters) and stored.keys() == written.keys()
        if not complete or any(not torch.equal(stored[name], tensor) for name, tensor in written.items()):
            raise CommandError(f"{path} doesn't read back as it was written. Check the disk, then run this again.")
        learned = (tensor for name, tensor in stored.items() if "lora_B" in name or "lora_embedding_A" in name)
        if not any(tensor.any() for tensor in learned):
            raise TrainingError(
                "The adapter is still all zero, so it would change nothing and is not delivered. The learning rate "
                "was zero at every step, or fp16 skipped them all: train for longer, with --overwrite."
            )
