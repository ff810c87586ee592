"""examples.losses: each example's loss at each step that trained on it. They tell `audit` what was hard to learn."""

from pathlib import Path

import numpy as np

from trainer.storage import files

ENTRY = np.dtype([("step", "<i4"), ("loss", "<f4"), ("digest", "<u8")])  # The loss is summed over its tokens.


def read(path: Path) -> np.ndarray:
    """Without an entry that a kill cut short."""
    content = path.read_bytes() if path.is_file() else b""
    return np.frombuffer(content, ENTRY, len(content) // ENTRY.itemsize)


def rewind(path: Path, step: int) -> None:
    if path.exists():
        entries = read(path)
        with files.replacing(path) as partial:
            entries[entries["step"] <= step].tofile(partial)


def append(path: Path, step: int, losses: list[tuple[int, float]]) -> None:
    """`losses` has each example's digest and loss."""
    with path.open("ab") as file:
        file.write(np.array([(step, loss, digest) for digest, loss in sorted(losses)], ENTRY).tobytes())
