"""Read a model's image processor from its files, and save it with a result."""

from pathlib import Path

from transformers import PretrainedConfig, PreTrainedTokenizerBase

from trainer.data.images import families
from trainer.data.images.families import Json
from trainer.data.images.processor import ImageProcessor
from trainer.model.loading import towers
from trainer.model.loading.source import ModelSource
from trainer.model.saving import base_files
from trainer.storage import files

PROCESSOR = "processor_config.json"
IMAGE_PROCESSOR = "preprocessor_config.json"  # Newer checkpoints have its content inside the other file.
NESTED = "image_processor"


def load(
    source: ModelSource, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase, max_pixels: int | None
) -> ImageProcessor | None:
    """None if the model takes no images, or is of a family that we don't know."""
    family = families.BY_MODEL_TYPE.get(config.model_type)
    if not (family and towers.multimodal_class(config) and config.vision_config):
        return None
    with source.loading("image processor"):
        options = _read(source, PROCESSOR).get(NESTED) or _read(source, IMAGE_PROCESSOR)
    if not options or config.image_token_id not in tokenizer.added_tokens_decoder:
        return None
    return ImageProcessor(family(config, tokenizer.convert_ids_to_tokens, options, max_pixels))


def _read(source: ModelSource, name: str) -> Json:
    path = source.file(name)
    return files.read_json(path) if path else {}


def save_changes(folder: Path, processor: ImageProcessor) -> None:
    """Edit the copies of the base's files, so that transformers and servers scale images as training did."""
    family = processor.family
    if not family.changes:
        return

    def change_processor(stored: Json) -> None:
        stored.update(family.processor_changes())
        if NESTED in stored:
            stored[NESTED].update(family.changes)

    if family.processor_changes() and not (folder / PROCESSOR).exists():
        files.write_json(folder / PROCESSOR, {})
    base_files.edit_json(folder / PROCESSOR, change_processor)
    base_files.edit_json(folder / IMAGE_PROCESSOR, lambda stored: stored.update(family.changes))
