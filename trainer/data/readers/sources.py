"""Turn what `--data` names into sources, each with a checksum of its content and the split to read from it."""

import glob
import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from trainer.data.images import image, shapes
from trainer.data.images.locating import Folders
from trainer.data.readers import arrow_rows, excel_rows, file_rows, folders, hf_datasets, image_folders, splits
from trainer.data.readers.headers import IsHeader
from trainer.data.readers.hf_datasets import SplitChoice
from trainer.data.readers.rows import ReadOptions, Row
from trainer.data.readers.splits import Use
from trainer.errors import CommandError, UsageError, nearest
from trainer.runtime import console
from trainer.settings.groups.data import DataSettings
from trainer.settings.legacy import Legacy
from trainer.storage import decoding, files, paths
from trainer.storage.guard import FileGuard

if TYPE_CHECKING:
    from datasets import Dataset

HUB_ID = re.compile(r"[\w.-]+/[\w.-]+")
MANY_IMAGES = 3  # Fewer are taken for a logo or a figure.


@dataclass(frozen=True)
class Source:
    name: str
    checksum: str
    guard: FileGuard[Path] = field(compare=False)  # Made before the checksum was taken.
    dataset: "Dataset | None" = None  # Without one, `name` is a file.
    commit: str | None = None  # Of a hub data set, as NAME=COMMIT.
    entry: str | None = field(default=None, compare=False)  # The folder or the glob that it was found by.
    wanted: splits.Wanted = splits.ANY  # The rows to read, by the split that a column gives them.
    is_for_validation: bool = False  # Its name says so, and it was found among the training data.
    sheet: str | None = None  # Of a workbook, in place of --sheet.
    images: tuple[str, ...] = ()  # If `name` is a folder of images: their paths in it.
    images_beside: int = field(default=0, compare=False)  # In the folder that it was found in, if they are many.

    @property
    def image_folders(self) -> Folders:
        if self.images:
            return Folders(Path(self.name), None)
        if self.dataset is not None:
            return hf_datasets.image_folders(self.name.rpartition(" (")[0])
        folder = Path(self.name).absolute().parent
        return Folders(folder, Path(self.entry) if self.entry and Path(self.entry).is_dir() else folder)

    @property
    def kind(self) -> str | None:
        if self.images:
            return "images"
        return "dataset" if self.dataset is not None else file_rows.format_of(Path(self.name))

    def require_unchanged(self) -> None:
        """Raise if the files changed since they were found. The guard also notices a change that was undone."""
        if not self.guard.files:
            return
        with suppress(OSError):
            if not self.guard.changed() and files.checksum(*self.guard.files) == self.checksum:
                return
        raise CommandError(f"{self.name} changed while it was being read. Run the command again once it is complete.")

    def rows(self, is_header: IsHeader, as_text: bool, options: ReadOptions) -> Iterator[Row]:
        if self.images:
            return image_folders.rows(self.images)
        if self.dataset is not None:
            return arrow_rows.read_dataset(self.dataset)
        if self.sheet:
            options = replace(options, sheet=self.sheet)
        return file_rows.read_file(Path(self.name), is_header, as_text, options)


def find(
    names: tuple[str, ...],
    settings: DataSettings,
    split: str | None,
    use: Use,
    cache_dir: str | None,
) -> list[Source]:
    """Find the sources of a split. Those for training come with the files that are marked for validation."""
    is_held_out = use == Use.HOLDING_OUT
    choice = SplitChoice(split, use.value, "--eval_split" if is_held_out else "--dataset_split")
    sources = []
    for name in names:
        if name == shapes.NAME:
            name = str(shapes.folder(paths.cache(cache_dir).absolute()))
        sources += _sources_named(paths.fetched(name), settings, choice, cache_dir)
    if not sources or settings.keeps(Legacy.FIRST_READER) or split == splits.EVERY_ROW:
        return sources
    if use == Use.ANSWERING:
        if split and all(source.dataset is None for source in sources):
            raise UsageError("--dataset_split can't take effect: every row of a file is answered. Leave it out.")
        return sources
    for entry in {source.entry for source in sources if source.images}:
        image_folders.refuse_unclear({Path(each.name): each.images for each in sources if each.entry == entry})
    if is_held_out:
        sources = [_with_held_out_sheet(source, split) for source in sources]
    return _select_split(sources, choice, use)


def absolute(names: tuple[str, ...]) -> tuple[str, ...]:
    """Make local paths and globs absolute, so that they work from any working directory."""
    return tuple(_absolute(paths.fetched(name)) for name in names)


def _absolute(name: str) -> str:
    if path := paths.find_input(name):
        return str(path.absolute())
    for root in paths.input_roots():
        if _glob_under(root, name):
            return str(root.absolute() / name)
    return name


# From a name to its sources


def _sources_named(name: str, settings: DataSettings, choice: SplitChoice, cache_dir: str | None) -> list[Source]:
    if path := paths.find_input(name):
        if not path.is_dir():
            return [_file_source(path)]
        if hf_datasets.is_saved(path):
            return [_dataset_source(str(path), *hf_datasets.load_saved(path, choice))]
        data_files, images = folders.data_files(path, settings.keeps(Legacy.FIRST_READER))
        if not data_files:
            return _image_sources(path, images, str(path))
        beside = len(images) if len(images) >= max(MANY_IMAGES, len(data_files)) else 0
        return [replace(_file_source(file, entry=str(path)), images_beside=beside) for file in data_files]
    if matches := _glob(name):
        if all(image.has_suffix(file.name) for file in matches):
            fixed = itertools.takewhile(lambda part: not glob.has_magic(part), Path(_absolute(name)).parts[:-1])
            return _image_sources(Path(*fixed), [file.absolute() for file in matches], name)
        return [_file_source(file, entry=name) for file in folders.without_generated(matches)]
    if not _is_hub_id(name):
        raise _missing_error(name)
    commit = hf_datasets.commit_of(name, settings)
    revision = commit or settings.dataset_revision
    split, dataset = hf_datasets.load_from_hub(name, settings.dataset_config, revision, choice, cache_dir)
    return [replace(_dataset_source(name, split, dataset), commit=commit and f"{name}={commit}")]


def _file_source(path: Path, entry: str | None = None) -> Source:
    if not path.is_file():
        raise UsageError(f"{path} is not a regular file. A run reads its data again to resume, so save it to one.")
    with decoding.open_bytes(path):  # It explains a file that can't be opened.
        guard = FileGuard([path])
        return Source(str(path), files.checksum(path), guard, entry=entry)


def _image_sources(folder: Path, images: list[Path], entry: str) -> list[Source]:
    """Their checksums are of the names. The contents count as those of any source do: see `images/library.py`."""
    return [
        Source(str(top), files.fingerprint(names), FileGuard([]), entry=entry, images=names)
        for top, names in image_folders.by_split(folder, images).items()
    ]


def _dataset_source(name: str, split: str, dataset: "Dataset") -> Source:
    guard = FileGuard(dict.fromkeys(Path(entry["filename"]) for entry in dataset.cache_files))
    return Source(f"{name} ({split})", files.checksum(*guard.files), guard, dataset)


def _is_hub_id(name: str) -> bool:
    return bool(HUB_ID.fullmatch(name)) and not file_rows.format_of(Path(name)) and not name.startswith(".")


def _glob(pattern: str) -> list[Path]:
    """The matches under the first input root that has any."""
    for root in paths.input_roots():
        if matches := _glob_under(root, pattern):
            return matches
    return []


def _glob_under(root: Path, pattern: str) -> list[Path]:
    names = glob.glob(pattern, root_dir=root, recursive=True)  # noqa: PTH207 (Path.glob refuses absolute patterns)
    return sorted(root / name for name in names if (root / name).is_file())


def _missing_error(name: str) -> UsageError:
    roots = paths.input_roots()
    siblings = []
    if len(name) < 250:  # A longer one may be too long for the file system.
        siblings = [path.name for root in roots for path in (root / name).parent.glob("*")]
    looked = " and ".join(str(root.absolute()) for root in roots)
    mount = " Is its folder mounted at /data?" if len(roots) > 1 else ""
    return UsageError(f"No data at '{name}' (looked under {looked}).{nearest(Path(name).name, siblings)}{mount}")


# Choosing a split


def _with_held_out_sheet(source: Source, split: str | None) -> Source:
    """Choose the sheet that `split` names, or else the one for validation, or else the one for testing."""
    if source.kind != "xlsx":
        return source
    titles = excel_rows.sheet_titles(Path(source.name))
    marks = [splits.of_whole_name(split)] if split else [splits.VALIDATION, splits.TEST]
    named = [title for title in titles if split and excel_rows.is_same_title(title, split)]
    marked = [title for mark in marks for title in titles if mark and splits.of_whole_name(title) == mark]
    sheets = named or marked
    if not sheets:
        return source
    console.notice(f"Sheet {sheets[0]} of {source.name} is the held-out set. --eval_split names another.")
    return replace(source, sheet=sheets[0], wanted=splits.FOR_SCORING)


def _select_split(sources: list[Source], choice: SplitChoice, use: Use) -> list[Source]:
    """Leave out the files that are marked for another split, and say which rows to read from the rest."""
    asked = splits.of_name(choice.asked, anywhere=True) if choice.asked else None
    is_scored = use != Use.TRAINING
    marks = splits.of_files([Path(source.name) for source in sources if source.dataset is None])
    if not asked:
        marks = _trusted_marks(marks, len(sources), is_scored)
    wanted = _wanted_marks(asked, use, set(marks.values()))
    kept = []
    for source in sources:
        mark = marks.get(Path(source.name))
        if source.sheet:
            kept.append(source)
        elif source.dataset is not None:
            filters_rows = asked == splits.TRAINING or not choice.asked
            kept.append(replace(source, wanted=wanted if filters_rows else splits.ANY))
        elif mark is None or (mark == splits.TRAINING and mark in wanted):
            kept.append(replace(source, wanted=wanted))
        elif mark in wanted:
            kept.append(source)
        elif mark == splits.VALIDATION and not is_scored and wanted == splits.FOR_TRAINING:
            kept.append(replace(source, is_for_validation=True))
        else:
            console.notice(
                f"{source.name} is left out: its name marks it for {splits.PURPOSES[mark]}. "
                f"{choice.flag} all reads every file."
            )
    if all(source.is_for_validation for source in kept):
        raise UsageError(
            f"No file of the data is for {splits.PURPOSES[asked or splits.TRAINING]}, by their names. Name the files "
            "to read, or give --dataset_split all."
        )
    return kept


def _wanted_marks(asked: str | None, use: Use, of_files: set[str | None]) -> splits.Wanted:
    if asked == splits.TRAINING or (use == Use.TRAINING and not asked):
        return splits.FOR_TRAINING
    if asked:
        return frozenset([asked])
    # The validation rows may have picked the weights, so they are scored only for want of test rows.
    needs_validation = splits.VALIDATION in of_files and splits.TEST not in of_files
    return splits.FOR_SCORING if use == Use.HOLDING_OUT or needs_validation else splits.FOR_TESTING


def _trusted_marks(marks: dict[Path, str | None], source_count: int, is_scored: bool) -> dict[Path, str | None]:
    """The files' marks, where no flag asks for a split."""
    if len(marks) == source_count and len(set(marks.values())) == 1:  # The user chose just these files.
        path, mark = next(iter(marks.items()))
        if not is_scored and mark and mark != splits.TRAINING:
            console.notice(
                f"The name of {path} marks it for {splits.PURPOSES[mark]}. It is all the data, so that is disregarded."
            )
        return {}
    if not is_scored and (ambiguous := splits.ambiguous_files(marks)):
        path = ambiguous[0]
        raise UsageError(
            f"The name of {path} may mark it for {splits.PURPOSES[str(marks[path])]}, or only tell its "
            "subject. To keep such files out of training, give --dataset_split train\n"
            "To train on every row of every file, give --dataset_split all"
        )
    return marks


def require_present(names: tuple[str, ...]) -> None:
    """Fail early on missing data, before the slow imports."""
    for name in map(paths.fetched, names):
        if not (name == shapes.NAME or paths.find_input(name) or _is_hub_id(name) or _glob(name)):
            raise _missing_error(name)
