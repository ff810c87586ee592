"""The vision tower as llama.cpp's `mmproj` file, and the options with which it then scales images as training did."""

from pathlib import Path

import gguf
import torch
from torch import Tensor

from trainer.data.images import families
from trainer.data.images.processor import ImageProcessor
from trainer.data.templates import saved_template
from trainer.errors import CommandError, UsageError
from trainer.export.llama_cpp import LlamaCpp
from trainer.model.loading import load, tensor_files, towers
from trainer.model.loading.source import ModelSource
from trainer.model.saving import base_files
from trainer.model.vision import processing
from trainer.storage import files

MARKER = "<__media__>"  # llama-server puts it into a message's text, in an image's place.


def write(tools: LlamaCpp, source: ModelSource, processor: ImageProcessor, name: str, work: Path, target: Path) -> None:
    """In fp32: it is small, and in 16 bits llama.cpp takes minutes for an image on a CPU."""
    work.mkdir()
    base_files.copy_the_rest(work, source)
    processing.save_changes(work, processor)
    config = files.read_json(Path(str(source.file("config.json"))))
    config.pop("_name_or_path", None)
    config.pop("auto_map", None)
    stored = {key: tensor for path in source.weight_files() for key, tensor in tensor_files.read(path).items()}
    tensors = {key: stored[key] for key in towers.tower_keys(load.meta_model(source), stored)}
    family = processor.family
    if isinstance(family, families.Idefics3):
        config["vision_config"]["image_size"] = family.tile_edge
        (key,) = (key for key in tensors if key.endswith("position_embedding.weight"))
        tensors[key] = tensors[key][_positions_of_a_tile(family)]
    files.write_json(work / "config.json", config)
    tensor_files.write(work / "model.safetensors", tensors)
    try:
        tools.convert(work, target, name, "--mmproj", "--outtype=f32")
    except CommandError as error:
        raise UsageError(f"{name} was trained on images, and its vision can't be converted. {error}") from None
    if isinstance(family, families.Idefics3) and not family.splits_images:
        _turn_off_tiling(target)
    files.remove(work)


def _positions_of_a_tile(family: families.Idefics3) -> Tensor:
    """The rows of the position table that transformers looks up. llama.cpp adds all of a table to a tile."""
    from transformers.models.idefics3.modeling_idefics3 import Idefics3VisionEmbeddings

    embeddings = Idefics3VisionEmbeddings(family.vision)
    looked_up: list[Tensor] = []
    embeddings.position_embedding.register_forward_pre_hook(lambda _, inputs: looked_up.extend(inputs))
    patches = family.tile_edge // family.vision.patch_size
    embeddings(torch.zeros(1, 3, family.tile_edge, family.tile_edge), torch.ones(1, patches, patches, dtype=torch.bool))
    return looked_up[0][0]


def _turn_off_tiling(path: Path) -> None:
    """llama.cpp would give an image of one tile both as that tile and as the whole."""
    field = gguf.GGUFReader(path, "r+").fields["clip.vision.preproc_image_size"]
    field.parts[field.data[0]][0] = 0


def server_options(processor: ImageProcessor) -> list[str]:
    """llama.cpp has bounds of its own for the families whose tokens vary with the image."""
    bounds = processor.family.token_bounds
    return ["--image-min-tokens", str(bounds[0]), "--image-max-tokens", str(bounds[1])] if bounds else []


def fit_template(template: str, processor: ImageProcessor) -> str:
    """llama-server gives a template an image as text, so what the model's processor writes around it is made up for."""
    family = processor.family
    if isinstance(family, families.Idefics3):
        served, trained = f"User: {MARKER}", f"User:{MARKER}"
    elif isinstance(family, families.Gemma3):
        served, trained = MARKER, f"\n\n{MARKER}\n\n"
    else:
        return template
    replaced = f"prompt.replace({saved_template.literal(served)}, {saved_template.literal(trained)})"
    return "{%- set prompt %}" + template.removesuffix("\n") + "{% endset %}{{ " + replaced + " }}"
