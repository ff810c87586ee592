"""Write a model folder that plain `from_pretrained` loads."""

import copy
import hashlib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from torch import Tensor
from transformers import GenerationConfig
from transformers.core_model_loading import revert_weight_conversion

from trainer import files
from trainer.errors import TrainingError
from trainer.model import tensor_files
from trainer.model.source import WEIGHTS_INDEX

SHARD_BYTES = 5 * 10**9


def stored_tensors(model: Any) -> dict[str, Tensor]:
    """Parameters and persistent buffers by name, with tied ones once, under the name that transformers expects."""
    tensors = model.state_dict(keep_vars=True)
    copies = {name for name, origin in model.all_tied_weights_keys.items() if tensors.get(name) is tensors.get(origin)}
    return {name: tensor for name, tensor in tensors.items() if name not in copies}


def write_weights(
    folder: Path | None, model: Any, shapes: Mapping[str, Tensor], produce: Callable[[str], Tensor], dtype: torch.dtype
) -> None:
    """Write under the names of the base's own files, asking `produce` for one tensor at a time.

    Without a folder the same tensors are asked for in the same order, which a rank needs to take part in gathering.
    """
    protected = getattr(model, "_keep_in_fp32_modules_strict", None) or ()

    def blank(name: str, like: Tensor) -> Tensor:
        cast = like.is_floating_point() and not any(part in name for part in protected)
        return torch.empty(like.shape, dtype=dtype if cast else like.dtype, device="meta")

    blanks = {name: blank(name, like) for name, like in shapes.items()}

    def checked(name: str) -> Tensor:
        tensor = produce(name).detach()
        if tensor.numel() and tensor.is_floating_point():
            extremes = torch.stack(tensor.aminmax()).to(blanks[name].dtype)
            if not extremes.isfinite().all():
                raise TrainingError(f"{name} is not finite in {blanks[name].dtype}, so no model is written.")
        return tensor

    layout, own_names = revert_weight_conversion(model, blanks), {id(like): name for name, like in blanks.items()}
    fetch: Callable[[str], Tensor] = lambda name: checked(own_names[id(layout[name])])  # noqa: E731
    # The file layout differs from the module's, as with fused experts.
    if any(id(like) not in own_names for like in layout.values()):
        layout = revert_weight_conversion(model, {name: checked(name).to("cpu", blanks[name].dtype) for name in blanks})
        fetch = layout.__getitem__
    shards = _shards(layout)
    for name, shard in shards.items():
        if folder:
            tensor_files.write(folder / name, shard, fetch)
        else:
            for key in tensor_files.write_order(shard):
                fetch(key)
    if folder and len(shards) > 1:
        places = {key: name for name, shard in shards.items() for key in shard}
        total = sum(like.nbytes for like in layout.values())
        files.write_json(folder / WEIGHTS_INDEX, {"metadata": {"total_size": total}, "weight_map": places})
    if folder:
        config = copy.deepcopy(model.config)
        for part in (config, *filter(None, (getattr(config, name) for name in config.sub_configs))):
            part.dtype = dtype
        config.architectures = [type(model).__name__.removeprefix("FSDP")]
        config.save_pretrained(folder)
        if model.is_remote_code():
            from transformers.dynamic_module_utils import custom_object_save

            custom_object_save(model, folder, config=config)


def _shards(layout: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    split = split_state_dict_into_shards_factory(
        dict(sorted(layout.items())),
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    return {file: {name: layout[name] for name in names} for file, names in split.filename_to_tensors.items()}


def write_text_files(folder: Path, model: Any, tokenizer: Any, stop_ids: list[int]) -> None:
    """The tokenizer, its chat template, and a generation config that stops where the training data does."""
    tokenizer.save_pretrained(folder)
    generation = copy.deepcopy(getattr(model, "generation_config", None)) or GenerationConfig()
    known = generation.eos_token_id
    stops = list(dict.fromkeys([*stop_ids, *(known if isinstance(known, list) else [] if known is None else [known])]))
    generation.eos_token_id = stops or None
    generation._from_model_config = False
    if tokenizer.pad_token_id is not None:
        generation.pad_token_id = tokenizer.pad_token_id
    generation.to_json_file(folder / "generation_config.json")  # save_pretrained refuses configs that many bases have.


def checksums(folder: Path, only: Collection[str] | None = None) -> dict[str, Any]:
    """For the record, in one pass: each file's checksum, and a SHA-256 of the safetensors files in name order."""
    weights, found = hashlib.sha256(), {}
    for path in sorted(path for path in folder.iterdir() if path.is_file() and (only is None or path.name in only)):
        found[path.name] = files.checksum(path, also=weights.update if path.suffix == ".safetensors" else None)
    return {"weights_sha256": weights.hexdigest(), "result_files": found}
