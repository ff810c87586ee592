"""Resolve the settings for images."""

from typing import TypeVar

from transformers import PretrainedConfig, PreTrainedTokenizerBase

from trainer.data.dataset import Dataset
from trainer.data.images.processor import ImageProcessor
from trainer.errors import UsageError
from trainer.methods.base import Method
from trainer.model.loading.source import ModelSource
from trainer.model.lora import adapters
from trainer.model.vision import processing
from trainer.run.parent import Parent
from trainer.settings.commands.finetune import TrainSettings
from trainer.settings.groups.data import DataSettings
from trainer.settings.request import Request

D = TypeVar("D", bound=DataSettings)
T = TypeVar("T", bound=TrainSettings)


def processor_for(
    request: Request[D], source: ModelSource, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase
) -> tuple[Request[D], ImageProcessor | None]:
    processor = processing.load(source, config, tokenizer, request.settings.max_pixels)
    if not processor:
        request = request.without(("image_columns", "image_folder", "max_pixels"), "the model takes only text")
    return request, processor


def with_training_choice(
    request: Request[T], dataset: Dataset, source: ModelSource, parent: Parent | None, method: type[Method]
) -> Request[T]:
    """Decide `train_vision`. An adapter that is trained further keeps what it has."""
    if parent and parent.adapter and (dataset.has_images or parent.result.provenance.get("images")):
        has_vision = adapters.changes_vision(parent.adapter, source)
        if "train_vision" in request.typed and request.settings.train_vision != has_vision:
            raise UsageError(
                f"--train_vision can't take effect: the adapter to initialize from {'has' if has_vision else 'lacks'} "
                "a part in the vision tower. For a new adapter, fold it into its base with `tunecrate merge` first."
            )
        request = request.changed(train_vision=has_vision)
    elif not dataset.has_images:
        request = request.without(("train_vision",), "the data has no images")
    settings = request.settings
    if settings.train_vision and (settings.fsdp or settings.device_map or method.maps_weights):
        raise UsageError(
            "--train_vision needs the whole model on each device. Use `lora` or `sft`, without --fsdp or --device_map."
        )
    return request
