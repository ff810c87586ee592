"""What the loop needs from a training method, and full fine-tuning, which the others build on."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainer.engine import sharding
from trainer.model import export
from trainer.run.checkpoints import Saved, StoredFile


class Method:
    """Trains every weight, in fp32."""

    is_adapter = False

    def __init__(self, model: Any) -> None:
        self.model = model
        self.parameters: dict[str, nn.Parameter] = {}  # All that ever train.
        self.collect()

    def collect(self) -> None:
        """Sharding replaces the parameters, so this runs again after it."""
        self.parameters = {name: value for name, value in self.model.named_parameters() if value.requires_grad}

    def rate_group(self, name: str) -> str:
        """Parameters of one group share a learning rate."""
        return ""

    def rate_factor(self, group: str, step: int) -> float:
        return 1.0

    def begin_step(self, step: int) -> list[nn.Parameter]:
        """Returns the parameters that stop training here."""
        return []

    def accumulating(self) -> AbstractContextManager[None]:
        """Surrounds a step's forward and backward passes. The gradients are complete once it is left."""
        return nullcontext()

    def metrics(self, step: int) -> dict[str, float]:
        return {}

    def state_dict(self) -> dict[str, Tensor]:
        return {name: value for name, value in self.parameters.items() if value.requires_grad}

    def finished_files(self) -> list[StoredFile]:
        """State that is on disk already and never changes there. A checkpoint links to it."""
        return []

    @torch.no_grad()
    def load_state_dict(self, saved: Saved) -> None:
        for name, value in self.state_dict().items():
            sharding.local(value).copy_(saved.read(name, sharding.local_rows(value)))

    def export(self, folder: Path | None, dtype: torch.dtype) -> None:
        """Every rank calls this, and the one with a folder writes."""
        tensors = export.stored_tensors(self.model)
        export.write_weights(folder, self.model, tensors, lambda name: sharding.whole(tensors[name]), dtype)
