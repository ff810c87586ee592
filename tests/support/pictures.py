"""Pictures, rows about them, and the inputs that transformers itself makes of such rows."""

import json
from functools import cache
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from PIL import Image

from benchmarks import families, tiny
from trainer.data.images import llama4_tiles

SIZES = [(20, 12), (9, 30), (16, 16), (40, 22)]
COLOURS = {"red": (220, 30, 30), "old": (30, 200, 30), "north": (30, 30, 220)}


class PixtralProcessor:
    """transformers' own can't be imported without torchvision."""

    def replace_image_token(self, inputs, index):
        height, width = inputs["image_sizes"][index]
        return (("[IMG]" * (width // 8) + "[IMG_BREAK]") * (height // 8)).removesuffix("[IMG_BREAK]") + "[IMG_END]"


PROCESSORS = {
    "idefics3": transformers.Idefics3Processor,
    "qwen3_vl": transformers.Qwen3VLProcessor,
    "qwen3_5": transformers.Qwen3VLProcessor,
    "gemma3": transformers.Gemma3Processor,
    "gemma4": transformers.Gemma4Processor,
    "mistral3": PixtralProcessor,
    "llama4": transformers.Llama4Processor,
}


def noise(seed, size=(20, 12)):
    return Image.fromarray(np.random.RandomState(seed).randint(0, 256, (*size[::-1], 3), dtype=np.uint8))


def save(path, picture, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.save(path, **options)
    return path


def user(*pieces):
    parts = [
        {"type": "image", "path": piece} if piece.endswith(".png") else {"type": "text", "text": piece}
        for piece in pieces
    ]
    return {"role": "user", "content": parts}


def assistant(text):
    return {"role": "assistant", "content": [{"type": "text", "text": text}]}


def mixed_rows(folder):
    """Images of different sizes: one with several questions, two in a turn, one twice, and a row with none."""
    for number, size in enumerate(SIZES):
        save(folder / f"{number}.png", noise(number, size))
    chats = [
        [user("0.png", "the red boat"), assistant("sails home")],
        [user("0.png", "the red river"), assistant("turns north")],
        [user("2.png", "the red boat"), assistant("old maps")],
        [user("a quiet river"), assistant("seven")],
        [user("3.png", " and ", "1.png", "old maps"), assistant("a boat")],
        [user("1.png", "north"), assistant("home")],
        [user("seven ", "3.png", " boats ", "0.png"), assistant("the river")],
    ]
    return tiny.write_rows(folder / "rows.jsonl", [{"messages": chat} for chat in chats]), chats


def colour_folder(folder, count=12):
    """A subfolder for each class."""
    random = np.random.RandomState(0)
    for number in range(count):
        name = list(COLOURS)[number % len(COLOURS)]
        colour = tuple(int(value) for value in np.array(COLOURS[name]) + random.randint(-25, 25, 3))
        save(folder / name / f"{number}.png", Image.new("RGB", SIZES[number % len(SIZES)], colour))
    return folder


def plain_model(folder):
    return families.own_class(folder).from_pretrained(folder, dtype=torch.float32).eval()


@cache
def _processor(folder):
    """transformers' own, as far as it can be built without torchvision."""
    config = transformers.AutoConfig.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    options = json.loads((folder / "processor_config.json").read_text())
    processor = object.__new__(PROCESSORS[config.model_type])
    token = tokenizer.convert_ids_to_tokens(config.image_token_id)
    image_options = {}
    if config.model_type == "llama4":
        stored = json.loads((folder / "preprocessor_config.json").read_text())
        preprocess = lambda pictures, **_: llama4_tiles.preprocess(pictures[0], 16, stored)  # noqa: E731
        vars(processor).update(downsample_ratio=4)
    else:
        preprocess = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    vars(processor).update(options, image_processor=preprocess, image_token=token)
    placeholder = {"gemma3": "<start_of_image>", "llama4": "<|image|>"}.get(config.model_type, token)
    if config.model_type == "idefics3":
        vars(processor).update(fake_image_token="<fake_token_around_image>", global_image_tag="<global-img>")
        image_options = {"return_row_col_info": True}
    if config.model_type == "gemma3":
        processor.full_image_sequence = f"\n\n<start_of_image>{token * options['image_seq_length']}<end_of_image>\n\n"
    if config.model_type == "gemma4":
        vars(processor).update(boi_token="<|image>", eoi_token="<image|>")
    if config.model_type == "mistral3":
        image_options = {"patch_size": 8}
    return SimpleNamespace(**locals())


def tokenizer(folder):
    return _processor(folder).tokenizer


def plain_inputs(folder, messages, images_in, as_prompt=False):
    """The keyword arguments with which the model's own forward pass runs its own tower."""
    made = _processor(folder)
    parts = [part for message in messages for part in message["content"] if part["type"] == "image"]
    pictures = [Image.open(images_in / part["path"]) for part in parts]
    first, *pieces = made.tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=as_prompt
    ).split(made.placeholder)
    alone = [made.preprocess([picture], return_tensors="np", **made.image_options) for picture in pictures]
    expansions = [made.processor.replace_image_token(inputs, 0) for inputs in alone]
    text = first + "".join(expansion + piece for expansion, piece in zip(expansions, pieces, strict=True))
    ids = made.tokenizer(text, add_special_tokens=False, return_tensors="pt")["input_ids"]
    if not pictures:
        return {"input_ids": ids}
    kind = made.config.model_type
    if kind == "llama4":
        pixels = {"pixel_values": torch.cat([torch.as_tensor(inputs["pixel_values"]) for inputs in alone])}
    else:
        pixels = dict(made.preprocess(pictures, return_tensors="pt", **made.image_options))
    inputs = {name: torch.as_tensor(value) for name, value in pixels.items() if name.startswith(("pixel", "image"))}
    is_image = (ids == made.config.image_token_id).long()
    if kind == "gemma3":
        inputs["token_type_ids"] = is_image
    elif kind.startswith(("qwen", "gemma4")):
        inputs["mm_token_type_ids"] = is_image
    return inputs | {"input_ids": ids}
