"""A folder of images as rows. An image's label is the subfolder that it is in."""

from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from trainer.data.readers import splits
from trainer.data.readers.rows import Row


def by_split(folder: Path, files: Sequence[Path]) -> dict[Path, tuple[str, ...]]:
    """The images' names, by the folder that they are relative to: this one, or else its `train` and its `test`."""
    names = [file.relative_to(folder) for file in files]
    has_splits = all(len(name.parts) > 2 and splits.of_whole_name(name.parts[0]) for name in names)
    grouped: dict[Path, list[str]] = {}
    for name in names:
        top = name.parts[0] if has_splits else ""
        grouped.setdefault(folder / top, []).append(name.relative_to(top).as_posix())
    return {top: tuple(of_top) for top, of_top in grouped.items()}


def rows(names: Sequence[str]) -> Iterator[Row]:
    has_labels = any("/" in name for name in names)
    for number, name in enumerate(names, 1):
        label = "/".join(PurePosixPath(name).parts[:-1])
        yield Row({"image": name, "label": label} if has_labels else {"image": name}, number, "image")
