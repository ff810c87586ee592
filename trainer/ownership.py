"""Which files are ours. In a folder that a user chose, nothing else is ever removed or replaced.

A file is ours because a listing beside it has its name and checksum (`Output`), or because it has one of a run's own
names inside a run folder (`remove_named`).
"""

import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from trainer import files
from trainer.errors import CommandError, UsageError

Checksums = dict[str, str | None]  # By path within the folder. None: unknown.


@dataclass(frozen=True)
class Listing:
    files: Checksums
    complete: bool = True  # False while files are being moved in or out.


def names_in(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def remove(folder: Path, names: Collection[str]) -> None:
    """Remove these files, in this order, and the folder if that empties it. A linked folder stays."""
    if not folder.is_dir():
        return
    if not folder.is_symlink() and set(os.listdir(folder)) <= set(names):  # noqa: PTH208
        with suppress(OSError):  # A mount point can't be renamed.
            return files.remove(folder)
    _unlink(folder, names)
    with suppress(OSError):
        folder.rmdir()
    return None


def _unlink(folder: Path, names: Collection[str]) -> None:
    for name in names:
        (folder / name).unlink(missing_ok=True)
        for parent in Path(name).parents[:-1]:
            with suppress(OSError):
                (folder / parent).rmdir()


def named(folder: Path, pattern: str) -> list[str]:
    """The files in `folder` whose names match, with what an interrupted write of one left behind."""
    matches = re.compile(rf"({pattern})|\.({pattern})\.partial").fullmatch
    return sorted(path.name for path in folder.glob("*") if matches(path.name) and not path.is_dir())


def remove_named(folder: Path, pattern: str) -> None:
    remove(folder, named(folder, pattern))


class Output:
    """The files of one kind that a command writes to a folder, which may hold anything else as well."""

    kind: str
    reserved: str  # A pattern of the names that this kind may write. Nobody else's file may have one.
    markers: tuple[str, ...] = ()  # Readers look for these first, so they are the first to go and the last to come.
    optional: tuple[str, ...] = ()  # Where the user has their own file of such a name, it stays in place of ours.

    def __init__(self, path: Path, flag: str = "--output_dir") -> None:
        self.path, self.flag = path, flag
        self._listing_name = f".tunecrate-{self.kind}.json"

    def recognise(self) -> Checksums:
        """Our files in a folder without a listing, as version 1.0 wrote it."""
        return {}

    def is_replaceable(self, name: str) -> bool:
        """Whether a file of ours that has changed holds nothing of the user's."""
        return False

    def listing(self) -> Listing:
        with suppress(OSError, ValueError, TypeError, AttributeError):
            stored = Listing(**files.read_json(self.path / self._listing_name))
            # A folder may come from anywhere, and its listing must not reach outside it.
            root = self.path.resolve()
            inside = {
                name: checksum
                for name, checksum in stored.files.items()
                if (root / name).resolve() == root / name and (root / name).is_relative_to(root)
            }
            return Listing(inside, stored.complete)
        return Listing({name: value for name, value in self.recognise().items() if not (self.path / name).is_symlink()})

    def holds_result(self) -> bool:
        listing = self.listing()
        return listing.complete and any((self.path / name).is_file() for name in listing.files)

    def ours(self) -> Checksums:
        """The listed files that are present, but for those that the user has edited since."""
        return {
            name: checksum
            for name, checksum in self.listing().files.items()
            if (self.path / name).is_file()
            and (checksum is None or self.is_replaceable(name) or files.checksum(self.path / name) == checksum)
        }

    def refuse_conflicts(self) -> None:
        """Call this before the work, so that none is wasted."""
        if self.path.exists() and not self.path.is_dir():
            raise UsageError(f"{self.path} is a file, not a folder. Choose another {self.flag}.")
        ours = self.ours()
        for path in sorted(self.path.glob("*")):
            if re.fullmatch(self.reserved, path.name) and path.name not in ours:
                raise self._conflict(path.name)

    def _conflict(self, name: str) -> UsageError:
        is_listed = name in self.listing().files
        what = "has changed since tunecrate wrote it" if is_listed else "is a file that tunecrate didn't write"
        return UsageError(
            f"{self.path / name} {what}, so it is not replaced. Move or delete it, or choose another {self.flag}."
        )

    def remove(self) -> None:
        shutil.rmtree(self._staging(), ignore_errors=True)
        shutil.rmtree(files.aside(self.path, "removed"), ignore_errors=True)
        remove(self.path, [*self._markers_first(self.ours()), self._listing_name])

    def _markers_first(self, names: Collection[str]) -> list[str]:
        return sorted(names, key=lambda name: name not in self.markers)

    def _staging(self) -> Path:
        """Inside an existing folder, which may be a mount point or have a read-only parent."""
        target = self.path.resolve()
        return files.aside(target / f"tunecrate-{self.kind}" if target.exists() else target)

    def make_way(self, new: Checksums, overwrite: bool) -> None:
        """Decide about an earlier result, at the last moment before `new` replaces it."""
        if not overwrite and self.holds_result():
            raise UsageError(
                f"{self.path} already holds a {self.kind}. Add --overwrite, or choose another {self.flag}."
            )

    @contextmanager
    def replacing(self, overwrite: bool = True) -> Iterator[Path]:
        """Fill the folder that this yields. Its files then take the place of ours, and all others stay."""
        target, staging = self.path.resolve(), self._staging()
        staging.mkdir(parents=True, exist_ok=True)
        with files.exclusive(staging) as free:
            if not free:
                raise CommandError(f"Another process is writing to {self.path}. Wait, or choose another {self.flag}.")
            try:
                for leftover in list(staging.iterdir()):
                    files.remove(leftover)
                yield staging
                new: Checksums = {name: files.checksum(staging / name) for name in names_in(staging)}
                for path in staging.rglob("*"):
                    files.sync(path)
                if target.exists():
                    self.refuse_conflicts()
                    self.make_way(new, overwrite)
                    self._move_in(staging, new)
                else:
                    files.write_json(staging / self._listing_name, asdict(Listing(new)))
                    files.sync(staging)
                    staging.rename(target)
                    files.sync(target.parent)
            finally:
                shutil.rmtree(staging, ignore_errors=True)

    def _move_in(self, staging: Path, new: Checksums) -> None:
        """Wherever this is cut short, the listing has all our files, and old and new ones are never mixed."""
        old = self.ours()
        for name in [name for name in new if name not in old and os.path.lexists(self.path / name)]:
            present = self.path / name
            if name not in self.optional and not (present.is_file() and files.checksum(present) == new[name]):
                raise self._conflict(name)
            new = {other: checksum for other, checksum in new.items() if other != name}
        self._list(Listing(old, complete=False))
        _unlink(self.path, self._markers_first(old))
        self._list(Listing(new, complete=False))
        for name in reversed(self._markers_first(new)):
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).replace(self.path / name)
        self._list(Listing(new))

    def _list(self, listing: Listing) -> None:
        files.sync(self.path)
        files.write_json(self.path / self._listing_name, asdict(listing))
        files.sync(self.path)
