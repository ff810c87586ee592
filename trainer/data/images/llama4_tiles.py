"""Llama 4's preprocessing, with PIL: an image goes onto a black canvas of square tiles, and a small copy follows."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image as Pillow

from trainer.data.images.decoding import Picture


def preprocess(picture: Picture, edge: int, options: Mapping[str, Any]) -> dict[str, np.ndarray]:
    fills_canvas = bool(options.get("resize_to_max_canvas"))
    rows, columns = _grid(picture, edge, options["max_patches"], fills_canvas)
    canvas = Pillow.new("RGB", (columns * edge, rows * edge))
    width, height = canvas.size
    if not fills_canvas:  # Then a small image grows only to one tile.
        width = min(width, max(picture.width, edge))
        height = min(height, max(picture.height, edge))
    resample = options.get("resample", Pillow.Resampling.BILINEAR)
    canvas.paste(picture.resize(_fitted(picture, width, height), resample))
    tiles = np.asarray(canvas).reshape(rows, edge, columns, edge, 3).swapaxes(1, 2).reshape(-1, edge, edge, 3)
    if len(tiles) > 1:
        tiles = np.concatenate([tiles, np.asarray(picture.resize((edge, edge), resample))[None]])
    return {"pixel_values": _normalized(tiles, options), "aspect_ratios": np.array([[rows, columns]])}


def _grid(picture: Picture, edge: int, most_tiles: int, fills_canvas: bool) -> tuple[int, int]:
    """Of the canvases that need no scaling down, the tightest. If all do, the one that needs the least."""
    scales = {
        (rows, columns): np.float32(min(rows * edge / picture.height, columns * edge / picture.width))
        for rows in range(1, most_tiles + 1)
        for columns in range(1, most_tiles // rows + 1)
    }
    enlarging = [scale for scale in scales.values() if scale >= 1]
    chosen = min(enlarging) if enlarging and not fills_canvas else max(scales.values())
    return min((grid for grid, scale in scales.items() if scale == chosen), key=math.prod)


def _fitted(picture: Picture, width: int, height: int) -> tuple[int, int]:
    """The largest size within these bounds that keeps its proportions."""
    across = width / picture.width
    down = height / picture.height
    if across < down:
        return width, max(1, min(height, math.floor(picture.height * across)))
    return max(1, min(width, math.floor(picture.width * down))), height


def _normalized(tiles: np.ndarray, options: Mapping[str, Any]) -> np.ndarray:
    """[tiles, channels, edge, edge]. The model was trained on values that were computed in bf16."""
    import torch

    values = torch.from_numpy(tiles.copy()).bfloat16() * options.get("rescale_factor", 1 / 255)
    mean, deviation = (torch.tensor(options.get(name, 0.5)).bfloat16() for name in ("image_mean", "image_std"))
    return ((values - mean) / deviation).permute(0, 3, 1, 2).float().contiguous().numpy()
