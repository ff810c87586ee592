"""A folder of images as rows. An image's label is the subfolder that it is in."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from trainer.data.readers import splits
from trainer.data.readers.rows import Row
from trainer.errors import UsageError


def by_split(folder: Path, files: Sequence[Path]) -> dict[Path, tuple[str, ...]]:
    """The images' names, by the folder that they are relative to: this one, or else its `train` and its `test`."""
    common = Path(os.path.commonpath([file.parent for file in files]))
    by_top: dict[Path, list[str]] = {}
    for file in files:
        top, *rest = file.relative_to(common).parts
        by_top.setdefault(common / top if rest else common, []).append("/".join(rest or [top]))
    marked = [top for top in by_top if top != common and splits.of_name(top.name)]
    # A `train` without subfolders may be a class of vehicles.
    has_classes = any("/" in name for top in marked for name in by_top[top])
    if len(marked) == len(by_top) or (has_classes and splits.TRAINING in (splits.of_name(top.name) for top in marked)):
        return {top: tuple(names) for top, names in by_top.items()}
    return {folder: tuple(file.relative_to(folder).as_posix() for file in files)}


def refuse_unclear(by_folder: dict[Path, tuple[str, ...]]) -> None:
    """Where test images might train, or a folder might be no class."""
    for folder, names in by_folder.items():
        if len(by_folder) > 1 and not splits.of_name(folder.name):
            raise UsageError(
                f"The images in {folder} are beside those of a split, and belong to none. Name the folders to read in "
                "--data and --eval_data."
            )
        labels = set(_labels(names).values())
        for label in sorted(labels) if len(labels) > 1 else ():
            path = PurePosixPath(label)
            if any(splits.of_whole_name(part) in (splits.TEST, splits.VALIDATION) for part in path.parts):
                raise UsageError(
                    f"{label} in {folder} seems to be held out, and would train as a class. Lay the images out as "
                    "train/CLASS and test/CLASS. If it is a class, give --dataset_split all."
                )
            if outer := next((parent for parent in map(str, path.parents) if parent in labels), None):
                raise UsageError(
                    f"The class {outer} in {folder} also has a subfolder, {label}. Move those images up or out. "
                    "If it is a class of its own, give --dataset_split all."
                )


def _labels(names: Sequence[str]) -> dict[str, str]:
    """By subfolder. Those that only wrap all the classes don't count."""
    subfolders = {name.rpartition("/")[0] for name in names}
    wrapper = os.path.commonpath([subfolder.rpartition("/")[0] for subfolder in subfolders])
    return {subfolder: subfolder.removeprefix(wrapper).lstrip("/") for subfolder in subfolders}


def rows(names: Sequence[str]) -> Iterator[Row]:
    labels = _labels(names)
    has_labels = any(labels.values())
    for number, name in enumerate(names, 1):
        label = labels[name.rpartition("/")[0]]
        yield Row({"image": name, "label": label} if has_labels else {"image": name}, number, "image")
