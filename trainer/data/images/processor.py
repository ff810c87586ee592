"""A model's way with images, and the images that a command has met."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import NamedTuple

import numpy as np

from trainer.data.images import decoding
from trainer.data.images.families import Family
from trainer.data.images.image import Image, ids_among
from trainer.data.images.library import ImageLibrary
from trainer.data.readers.rows import BadRowError
from trainer.errors import first_line

REMEMBERED = 4096
MOST_THUMBNAILS = 4


class Expansion(NamedTuple):
    text: str
    tokens: int  # Those of it that the tower fills.


class ImageProcessor:
    def __init__(self, family: Family) -> None:
        self.family = family
        self.library = ImageLibrary()
        self.token_id: int = family.config.image_token_id
        self._expansions: dict[int | tuple[int, int], Expansion] = {}  # By an image's id, and by its size.

    @property
    def identity(self) -> list[object]:
        """What its results depend on."""
        family = self.family
        sizes = {name: value for name, value in family.config.to_dict().items() if isinstance(value, int)}
        return [family.config.model_type, sizes, family.vision.to_dict(), family.options, family.changes, *_versions()]

    def expansion(self, image: Image) -> Expansion:
        """This also finds out whether the image is broken."""
        known = self._expansions
        if len(known) > REMEMBERED:
            known.clear()
        if image.id not in known:
            picture = decoding.checked(image)
            if picture.size not in known:
                known[picture.size] = self._expand(image, picture)
            known[image.id] = known[picture.size]
        return known[image.id]

    def _expand(self, image: Image, picture: decoding.Picture) -> Expansion:
        try:
            text = self.family.expansion(self.family.preprocess(picture))
        except ValueError as error:
            raise BadRowError(
                f"the model can't take the image {image.name}, of {picture.width}x{picture.height} pixels "
                f"({first_line(error)}). Crop it"
            ) from None
        return Expansion(text, text.count(self.family.token))

    def with_placeholders(self, ids: Sequence[int] | np.ndarray) -> np.ndarray:
        """The ids that the model gets."""
        ids = np.asarray(ids, dtype=np.int64)
        return np.where(ids < 0, self.token_id, ids)

    def thumbnails(self, ids: Sequence[int] | np.ndarray) -> list[str]:
        return [decoding.thumbnail(self.library[image_id]) for image_id in ids_among(ids)[:MOST_THUMBNAILS]]


def _versions() -> list[str]:
    return [version(name) for name in ("pillow", "numpy", "transformers")]
