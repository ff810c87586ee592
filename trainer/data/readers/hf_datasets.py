"""Load one split of a Hugging Face data set, from the hub or from a folder that `save_to_disk` wrote."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from trainer.data.images.locating import Folders
from trainer.data.readers import splits
from trainer.errors import CommandError, UsageError, first_line
from trainer.runtime import console
from trainer.settings.groups.data import DataSettings

if TYPE_CHECKING:
    from datasets import Dataset, DatasetDict


class SplitChoice(NamedTuple):
    asked: str | None
    defaults: tuple[str, ...]  # If none is asked for, the first of these that exists.
    flag: str


def is_saved(folder: Path) -> bool:
    return (folder / "state.json").exists() or (folder / "dataset_dict.json").exists()


def image_folders(name: str) -> Folders:
    """A saved data set's images are in its folder, and a hub one's among the downloads."""
    from huggingface_hub import constants

    folder = Path(name) if Path(name).is_dir() else Path(constants.HF_HUB_CACHE)
    return Folders(folder, folder)


def load_saved(folder: Path, choice: SplitChoice) -> tuple[str, "Dataset"]:
    """Return the split's name and its rows."""
    import datasets

    try:
        loaded = datasets.load_from_disk(str(folder))
    except Exception as error:
        raise UsageError(f"{folder} is not a complete saved data set ({first_line(error)}). Save it again.") from None
    if isinstance(loaded, datasets.DatasetDict):
        return _choose_split(str(folder), loaded, choice)
    if choice.asked and choice.asked != splits.EVERY_ROW:
        raise UsageError(f"{folder} has no splits, so split '{choice.asked}' can't be chosen. Leave it out.")
    return choice.defaults[0], loaded


def load_from_hub(
    name: str, config: str | None, revision: str | None, choice: SplitChoice, cache_dir: str | None
) -> tuple[str, "Dataset"]:
    """Return the split's name and its rows."""
    import datasets

    cache = str(Path(cache_dir, "datasets")) if cache_dir else None
    try:
        loaded = datasets.load_dataset(name, config, revision=revision, cache_dir=cache)
    except (FileNotFoundError, ValueError) as error:
        if configs := re.search(r"available configs: \[(.*)\]|not found\. Available: \[(.*)\]", str(error)):
            listing = console.excerpt((configs[1] or configs[2] or "").replace("'", ""), 2000)
            raise UsageError(f"{name} has several configs. Give --dataset_config with one of: {listing}.") from None
        raise UsageError(
            f"'{name}' is not a local file, and the hub says: {first_line(error)} Check the name, dataset_config and "
            "dataset_revision; a private or gated data set needs HF_TOKEN."
        ) from None
    except Exception as error:
        raise CommandError(f"'{name}' is not a local file, and the download failed: {first_line(error)}") from None
    return _choose_split(name, loaded, choice)


def commit_of(name: str, settings: DataSettings) -> str | None:
    """Return the data set's pinned commit, or else the one that `dataset_revision` points to now."""
    from huggingface_hub import HfApi

    entries = (entry.partition("=") for entry in settings.dataset_commits)
    pinned = {dataset: commit for dataset, _, commit in entries}
    if pinned.get(name):
        return pinned[name]
    try:
        return HfApi().dataset_info(name, revision=settings.dataset_revision, timeout=10).sha
    except Exception:  # Loading then finds a copy in the cache, or says what is wrong.
        return None


def _choose_split(name: str, by_split: "DatasetDict", choice: SplitChoice) -> tuple[str, "Dataset"]:
    split = choice.asked
    if not split or (split == splits.EVERY_ROW and split not in by_split and len(by_split) == 1):
        split = next((default for default in choice.defaults if default in by_split), choice.defaults[0])
    if split not in by_split:
        raise UsageError(f"{name} has no split '{split}'. Give {choice.flag} with one of: {', '.join(by_split)}.")
    return split, by_split[split]
