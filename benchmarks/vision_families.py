"""A tiny random checkpoint of each family that takes images, with its real template, tokens and processor."""

import copy
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import families, tiny

ROWS = 384
TEXT = {"vocab_size": ROWS, "pad_token_id": 2, "max_position_embeddings": 2048}
PATCHES = families.VISION | {"image_size": 16, "patch_size": 4, "initializer_range": 0.3}
QWEN_VISION = families.QWEN_VISION | {"num_position_embeddings": 16, "depth": 2, "initializer_range": 0.3}
QWEN_PROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "patch_size": 2,
    "size": {"shortest_edge": 64, "longest_edge": 400},
}
QWEN_IDS = {"image_token_id": "<|image_pad|>", "video_token_id": "<|video_pad|>"}
TILE_TOKENS = tuple(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2))
LLAMA_4_TOKENS = ("<|image_start|>", "<|image_end|>", "<|tile_x_separator|>", "<|tile_y_separator|>")


class Sighted(NamedTuple):
    model_type: str
    config: dict[str, Any]
    template: str  # The name of one of TRL's.
    ids: dict[str, str]  # The config's token ids, by the tokens' texts.
    image_processor: dict[str, Any]
    processor: dict[str, Any] = {}  # noqa: RUF012 - a tuple's field
    other_tokens: tuple[str, ...] = ()


def _like(family: str, vision: dict[str, Any], text: dict[str, Any] | None = None, **others: Any) -> dict[str, Any]:
    config = families.FAMILIES[family][1]
    text_config = config["text_config"] | TEXT | (text or {})
    return config | {"text_config": text_config, "vision_config": config["vision_config"] | vision} | others


FAMILIES = {
    "SmolVLM": Sighted(
        "idefics3",
        {"text_config": families.TEXT | TEXT | {"model_type": "llama"}, "vision_config": PATCHES, "scale_factor": 2},
        "smolvlm",
        {"image_token_id": "<image>"},
        {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 32},
            "max_image_size": {"longest_edge": 16},
        },
        {"processor_class": "Idefics3Processor", "image_seq_len": 4},
        ("<fake_token_around_image>", "<global-img>", *TILE_TOKENS),
    ),
    "Qwen3-VL": Sighted("qwen3_vl", _like("Qwen3-VL", QWEN_VISION), "qwen3_vl", QWEN_IDS, QWEN_PROCESSOR),
    "Qwen3.5": Sighted("qwen3_5", _like("Qwen3.5", QWEN_VISION), "qwen3_5_nothink", QWEN_IDS, QWEN_PROCESSOR),
    "Gemma 3": Sighted(
        "gemma3",
        _like("Gemma 3", PATCHES | {"vision_use_head": False}, mm_tokens_per_image=16),
        "gemma3",
        {"image_token_id": "<image_soft_token>", "boi_token_id": "<start_of_image>", "eoi_token_id": "<end_of_image>"},
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 16, "width": 16}},
        {"image_seq_length": 16},
    ),
    "Gemma 4": Sighted(
        "gemma4",
        _like(
            "Gemma 4",
            {"position_embedding_size": 256, "pooling_kernel_size": 2, "initializer_range": 0.3},
            {"use_bidirectional_attention": "vision", "vocab_size_per_layer_input": ROWS},
        ),
        "gemma4",
        {"image_token_id": "<|image|>", "boi_token_id": "<|image>", "eoi_token_id": "<image|>"},
        {
            "image_processor_type": "Gemma4ImageProcessor",
            "patch_size": 2,
            "pooling_kernel_size": 2,
            "max_soft_tokens": 70,
        },
    ),
    "Mistral 3": Sighted(
        "mistral3",
        _like("Mistral 3", PATCHES | {"image_size": 32}),
        "mistral_medium_3_5",
        {"image_token_id": "[IMG]"},
        {"image_processor_type": "PixtralImageProcessor", "patch_size": 4, "size": {"longest_edge": 32}},
        {"patch_size": 4, "spatial_merge_size": 2},
        ("[IMG_BREAK]", "[IMG_END]"),
    ),
    "Llama 4": Sighted(
        "llama4",
        _like("Llama 4", {"image_size": 16, "initializer_range": 0.3}, {"floor_scale": 8192}),
        "llama4",
        {"image_token_id": "<|patch|>"},
        {"image_processor_type": "Llama4ImageProcessor", "size": {"height": 16, "width": 16}, "max_patches": 4},
        {"patch_size": 4},
        LLAMA_4_TOKENS,
    ),
}


def template(name: str) -> str:
    from transformers.models.llama4 import processing_llama4

    from trainer.data.templates import tokenizer_setup

    return processing_llama4.chat_template if name == "llama4" else tokenizer_setup.named_templates()[name].read_text()


def save(folder: Path, family: str) -> Path:
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    sighted = FAMILIES[family]
    tokenizer = tiny.tokenizer(template(sighted.template))
    controls = re.findall(r"<\|\w+\|?>|<\w+\|>|<\w+_of_\w+>|\[/?[A-Z_]{3,}\]", tokenizer.chat_template)
    tokenizer.add_tokens(sorted({*controls, *sighted.ids.values(), *sighted.other_tokens}), special_tokens=True)
    ids = {name: tokenizer.convert_tokens_to_ids(token) for name, token in sighted.ids.items()}
    config = AutoConfig.for_model(sighted.model_type, **copy.deepcopy(sighted.config | ids))
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    for name, parameter in model.named_parameters():
        if "mm_input_projection" in name:  # It starts at zero, which would hide the images.
            parameter.data.normal_(std=0.3)
    model.bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(sighted.image_processor))
    (folder / "processor_config.json").write_text(json.dumps(sighted.processor))
    return folder
