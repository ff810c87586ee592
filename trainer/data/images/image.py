"""An image as a row names it, and the mark that stands for it in text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from trainer.errors import CommandError

TAG = "<image>"  # How users write an image's place, and how it is shown to them.
MARK_START = "\U00010490\U00010482"  # Rare letters, as in `templates/marks.py`.
MARK_END = "\U00010491"
SLOT = MARK_START + MARK_END  # The place of an image that is not yet known.
MARK = re.compile(f"{MARK_START}([0-9a-f]{{16}}){MARK_END}")
TEXT_ONLY = (
    "this model takes only text. For images, choose a SmolVLM, Qwen3-VL, Qwen3.5, Gemma 3, Gemma 4, Mistral 3 or "
    "Llama 4 that has its processor's config"
)
SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".heic", ".heif")


@dataclass(frozen=True)
class Image:
    id: int
    source: Path | bytes  # Its file, or the content that the row holds.

    @classmethod
    def of(cls, content: bytes, path: Path | None = None) -> "Image":
        return cls(id_of(content), path or content)

    @property
    def name(self) -> str:
        return str(self.source) if isinstance(self.source, Path) else "in it"

    @property
    def mark(self) -> str:
        return f"{MARK_START}{-self.id:016x}{MARK_END}"

    def read(self) -> bytes:
        if isinstance(self.source, bytes):
            return self.source
        try:
            content = self.source.read_bytes()
        except OSError as error:
            raise CommandError(f"The image {self.source} can no longer be read: {error.strerror}.") from None
        if id_of(content) != self.id:
            raise CommandError(f"The image {self.source} changed while it was in use. Put it back, or start again.")
        return content


def id_of(content: bytes) -> int:
    return -1 - (xxhash.xxh3_64_intdigest(content) >> 2)


def id_in(mark: re.Match[str]) -> int:
    return -int(mark[1], 16)


def with_tags(text: str) -> str:
    return MARK.sub(TAG, text)


def ids_among(tokens: Sequence[int] | np.ndarray) -> list[int]:
    """The images in a sequence, each once and in order."""
    tokens = np.asarray(tokens, dtype=np.int64)
    return list(dict.fromkeys(tokens[tokens < 0].tolist()))


def has_suffix(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)
