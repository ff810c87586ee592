"""How each family of models turns an image into pixel values and tokens. The pixels always come from PIL."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np

from trainer.data.images import llama4_tiles
from trainer.data.images.decoding import Picture
from trainer.errors import UsageError

if TYPE_CHECKING:
    from transformers import PretrainedConfig

Json = dict[str, Any]
PixelInputs = Mapping[str, Any]  # What an image processor returns for one image, as numpy arrays.
BothWays = Literal["all layers", "sliding layers"]


class Family:
    """`options` are those of the model's image processor, with `--max_pixels` applied."""

    processor_class: ClassVar[str]  # In transformers.
    token_types_argument: ClassVar[str | None] = None  # By which its own attention learns where images are.
    has_grid: ClassVar[bool] = False  # An image's tokens have positions in two dimensions.

    def __init__(
        self, config: "PretrainedConfig", token_of: Callable[[int], str], options: Json, max_pixels: int | None
    ) -> None:
        self.config = config
        self.vision = config.vision_config
        self.token_of = token_of
        self.options = options
        self.max_pixels = max_pixels

    @cached_property
    def token(self) -> str:
        """The one whose embedding the tower replaces."""
        return self.token_of(self.config.image_token_id)

    @property
    def placeholder(self) -> str:
        """What the chat template writes for an image."""
        return self.token

    @property
    def patches_per_token(self) -> int:
        raise NotImplementedError

    @property
    def both_ways(self) -> BothWays | None:
        """Where an image's tokens also attend to its later ones."""
        return None

    @property
    def token_bounds(self) -> tuple[int, int] | None:
        """The fewest and the most tokens of an image, if its size is chosen by those."""
        return None

    def expansion(self, inputs: PixelInputs) -> str:
        """The text that takes the placeholder's place."""
        raise NotImplementedError

    def grid(self, size: tuple[int, int]) -> tuple[int, int]:
        """The rows and columns of the tokens of an image of this width and height."""
        raise NotImplementedError

    def limited(self, pixels: int) -> Json:
        """The changes to `options` with which no image has more pixels."""
        raise NotImplementedError

    def processor_changes(self) -> Json:
        """What must change with them in the config of transformers' whole processor."""
        return {}

    @cached_property
    def changes(self) -> Json:
        return self.limited(self.max_pixels) if self.max_pixels else {}

    def preprocess(self, picture: Picture) -> PixelInputs:
        return self._processor([picture], return_tensors="np", **self._call_options())

    def _call_options(self) -> Json:
        return {}

    @cached_property
    def _processor(self) -> Any:
        return self._new_processor(self.options | self.changes)

    @cached_property
    def _unlimited(self) -> Any:
        return self._new_processor(self.options)

    def _new_processor(self, options: Json) -> Any:
        import transformers

        return getattr(transformers, self.processor_class).from_dict(options)

    def _require_pixels(self, least: int) -> None:
        if self.max_pixels and self.max_pixels < least:
            raise UsageError(f"--max_pixels is too low: this model sees an image with at least {least} pixels.")


class Idefics3(Family):
    """SmolVLM. An image is cut into square tiles, and a scaled-down copy of the whole follows them."""

    processor_class = "Idefics3ImageProcessorPil"
    AROUND = "<fake_token_around_image>"

    @property
    def patches_per_token(self) -> int:
        return self.config.scale_factor**2

    @property
    def _token_edge(self) -> int:
        return self.vision.patch_size * self.config.scale_factor

    @property
    def tile_edge(self) -> int:
        return self._processor.max_image_size["longest_edge"]

    @property
    def splits_images(self) -> bool:
        return self._processor.do_image_splitting and self._processor.size["longest_edge"] > self.tile_edge

    @property
    def _tokens_per_tile(self) -> int:
        return (self.tile_edge // self._token_edge) ** 2

    def _call_options(self) -> Json:
        return {"return_row_col_info": True}

    def expansion(self, inputs: PixelInputs) -> str:
        tile = self.token * self._tokens_per_tile
        rows = int(inputs["rows"][0][0])
        columns = int(inputs["cols"][0][0])
        lines = [
            "".join(f"{self.AROUND}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        return "".join(lines) + "\n" * bool(rows) + f"{self.AROUND}<global-img>{tile}{self.AROUND}"

    def limited(self, pixels: int) -> Json:
        self._require_pixels(self._token_edge**2)
        edge = math.isqrt(pixels)
        tile = min(self._unlimited.max_image_size["longest_edge"], edge - edge % self._token_edge)
        longest = min(self._unlimited.size["longest_edge"], edge - edge % tile)
        return {"size": {"longest_edge": longest}, "max_image_size": {"longest_edge": tile}}

    def processor_changes(self) -> Json:
        return {"image_seq_len": self._tokens_per_tile}


class SmolVlm2(Idefics3):
    processor_class = "SmolVLMImageProcessorPil"


class Qwen(Family):
    processor_class = "Qwen2VLImageProcessorPil"
    has_grid = True

    @property
    def patches_per_token(self) -> int:
        return self.vision.spatial_merge_size**2

    @property
    def _token_edge(self) -> int:
        return self.vision.patch_size * self.vision.spatial_merge_size

    @property
    def token_bounds(self) -> tuple[int, int]:
        least, most = (self._processor.size[name] // self._token_edge**2 for name in ("shortest_edge", "longest_edge"))
        return max(1, least), most

    def expansion(self, inputs: PixelInputs) -> str:
        return self.token * (int(inputs["image_grid_thw"][0].prod()) // self.patches_per_token)

    def grid(self, size: tuple[int, int]) -> tuple[int, int]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        bounds = self._processor.size
        height, width = smart_resize(*size[::-1], self._token_edge, bounds["shortest_edge"], bounds["longest_edge"])
        return height // self._token_edge, width // self._token_edge

    def limited(self, pixels: int) -> Json:
        self._require_pixels(self._token_edge**2)
        bounds = self._unlimited.size
        most = min(pixels, bounds["longest_edge"])
        least = min(most // 4, bounds["shortest_edge"])  # Scaling up rounds up, so it needs room below the most.
        by_older_names = {"min_pixels": least, "max_pixels": most} if "max_pixels" in self.options else {}
        return {"size": {"shortest_edge": least, "longest_edge": most}, **by_older_names}


class Gemma3(Family):
    processor_class = "Gemma3ImageProcessorPil"
    token_types_argument = "token_type_ids"

    @property
    def placeholder(self) -> str:
        return self.token_of(self.config.boi_token_id)

    @property
    def patches_per_token(self) -> int:
        return (self.vision.image_size // self.vision.patch_size) ** 2 // self.config.mm_tokens_per_image

    @property
    def both_ways(self) -> BothWays:
        return "all layers"

    def _call_options(self) -> Json:
        return {"do_pan_and_scan": False}  # As its whole processor has it, whatever the file says.

    def expansion(self, inputs: PixelInputs) -> str:
        end = self.token_of(self.config.eoi_token_id)
        return f"\n\n{self.placeholder}{self.token * self.config.mm_tokens_per_image}{end}\n\n"

    def limited(self, pixels: int) -> Json:
        self._require_pixels(self.vision.image_size**2)
        return {}


class Gemma4(Family):
    processor_class = "Gemma4ImageProcessorPil"
    token_types_argument = "mm_token_type_ids"
    TOKEN_BUDGETS = (70, 140, 280, 560, 1120)

    @property
    def patches_per_token(self) -> int:
        return self.vision.pooling_kernel_size**2

    @property
    def both_ways(self) -> BothWays | None:
        return "sliding layers" if self.config.text_config.use_bidirectional_attention == "vision" else None

    @property
    def token_bounds(self) -> tuple[int, int]:
        return self._processor.max_soft_tokens, self._processor.max_soft_tokens

    def expansion(self, inputs: PixelInputs) -> str:
        start, end = map(self.token_of, (self.config.boi_token_id, self.config.eoi_token_id))
        return start + self.token * int(inputs["num_soft_tokens_per_image"][0]) + end

    def limited(self, pixels: int) -> Json:
        per_token = self.patches_per_token * self.vision.patch_size**2
        self._require_pixels(per_token * self.TOKEN_BUDGETS[0])
        budget = max(tokens for tokens in self.TOKEN_BUDGETS if tokens * per_token <= pixels)
        return {"max_soft_tokens": min(budget, self._unlimited.max_soft_tokens)}


class Mistral3(Family):
    processor_class = "PixtralImageProcessorPil"

    @property
    def patches_per_token(self) -> int:
        return self.config.spatial_merge_size**2

    @property
    def _token_edge(self) -> int:
        return self.vision.patch_size * self.config.spatial_merge_size

    def _call_options(self) -> Json:
        return {"patch_size": self._token_edge}

    def expansion(self, inputs: PixelInputs) -> str:
        rows, columns = np.asarray(inputs["image_sizes"][0]) // self._token_edge
        return "[IMG_BREAK]".join([self.token * int(columns)] * int(rows)) + "[IMG_END]"

    def limited(self, pixels: int) -> Json:
        self._require_pixels(self._token_edge**2)
        edge = math.isqrt(pixels)
        return {"size": {"longest_edge": min(self._unlimited.size["longest_edge"], edge - edge % self._token_edge)}}


class Llama4(Family):
    """transformers has its image processor only for torchvision."""

    USUAL_TILES = 16

    @property
    def placeholder(self) -> str:
        return "<|image|>"

    @property
    def patches_per_token(self) -> int:
        return round(self.vision.pixel_shuffle_ratio**-2)

    def preprocess(self, picture: Picture) -> PixelInputs:
        options = {"max_patches": self.USUAL_TILES} | self.options | self.changes
        return llama4_tiles.preprocess(picture, self.vision.image_size, options)

    def expansion(self, inputs: PixelInputs) -> str:
        tile = self.token * ((self.vision.image_size // self.vision.patch_size) ** 2 // self.patches_per_token)
        rows, columns = inputs["aspect_ratios"][0].tolist()
        line = "<|tile_x_separator|>".join([tile] * columns) + "<|tile_y_separator|>"
        return f"<|image_start|>{line * rows if rows * columns > 1 else ''}{self.placeholder}{tile}<|image_end|>"

    def limited(self, pixels: int) -> Json:
        per_tile = self.vision.image_size**2
        self._require_pixels(per_tile)
        return {"max_patches": min(self.options.get("max_patches", self.USUAL_TILES), pixels // per_tile)}


BY_MODEL_TYPE: dict[str, type[Family]] = {
    "idefics3": Idefics3,
    "smolvlm": SmolVlm2,
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), Qwen),
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "mistral3": Mistral3,
    "llama4": Llama4,
}
