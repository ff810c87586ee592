"""Track which files tunecrate wrote ("ours"), so that it never removes or replaces a user's file.

A file is ours because a listing beside it has its name and checksum (`OutputFolder`), or because it has one of a
run's own names inside a run folder (`remove_named`).
"""

import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from trainer.errors import CommandError, UsageError
from trainer.storage import files, run_files

Checksums = dict[str, str | None]  # By path within the folder. None: unknown.


@dataclass(frozen=True)
class Listing:
    files: Checksums
    complete: bool = True  # False while files are being moved in or out.


def _files_in(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def remove(folder: Path, names: Collection[str]) -> None:
    """Remove these files, in this order, and the folder if that empties it. A linked folder stays."""
    if not folder.is_dir():
        return
    if not folder.is_symlink() and set(os.listdir(folder)) <= set(names):  # noqa: PTH208
        with suppress(OSError):  # A mount point can't be renamed.
            files.remove(folder)
            return
    _unlink(folder, names)
    with suppress(OSError):
        folder.rmdir()


def _unlink(folder: Path, names: Collection[str]) -> None:
    for name in names:
        (folder / name).unlink(missing_ok=True)
        for parent in Path(name).parents[:-1]:
            with suppress(OSError):
                (folder / parent).rmdir()


def named(folder: Path, pattern: str) -> list[str]:
    """List the files in `folder` that match `pattern`, and any `.partial` leftovers of them."""
    matches = re.compile(rf"({pattern})|\.({pattern})\.partial").fullmatch
    return sorted(path.name for path in folder.glob("*") if matches(path.name) and not path.is_dir())


def remove_named(folder: Path, pattern: str) -> None:
    shutil.rmtree(files.temporary_path(folder, "removed"), ignore_errors=True)  # What a kill left of an earlier call.
    remove(folder, named(folder, pattern))


class OutputFolder:
    """The files of one kind that a command writes to a folder, which may hold anything else as well."""

    kind: str
    reserved: str  # A regex of the names that this output may write. A user's file with such a name is a conflict.
    markers: tuple[str, ...] = ()  # Files that mark the output as complete: removed first, written last.
    optional: tuple[str, ...] = ()  # Files that are skipped if the user has one of the same name.

    def __init__(self, path: Path, flag: str = "--output_dir") -> None:
        self.path = path
        self.flag = flag
        self._listing_name = run_files.listing(self.kind)

    def unlisted_files(self) -> Checksums:
        """Identify our files in a folder from version 1.0, which wrote no listing."""
        return {}

    def is_replaceable(self, name: str) -> bool:
        """Whether this file may be replaced even though its checksum has changed."""
        return False

    def listing(self) -> Listing:
        with suppress(OSError, ValueError, TypeError, AttributeError):
            stored = Listing(**files.read_json(self.path / self._listing_name))
            # The listing is untrusted input: ignore paths that lead outside the folder.
            root = self.path.resolve()
            inside = {
                name: checksum
                for name, checksum in stored.files.items()
                if (root / name).resolve() == root / name and (root / name).is_relative_to(root)
            }
            return Listing(inside, stored.complete)
        return Listing(
            {name: value for name, value in self.unlisted_files().items() if not (self.path / name).is_symlink()}
        )

    def holds_result(self) -> bool:
        listing = self.listing()
        return listing.complete and any((self.path / name).is_file() for name in listing.files)

    def ours(self) -> Checksums:
        """Return the listed files that exist and that the user hasn't edited."""
        unedited = {}
        for name, checksum in self.listing().files.items():
            path = self.path / name
            if path.is_file() and (checksum is None or self.is_replaceable(name) or files.checksum(path) == checksum):
                unedited[name] = checksum
        return unedited

    def refuse_conflicts(self) -> None:
        """Raise if a user's file would be replaced. Call this before the work starts, so that none is wasted."""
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
        shutil.rmtree(files.temporary_path(self.path, "removed"), ignore_errors=True)
        remove(self.path, [*self._markers_first(self.ours()), self._listing_name])

    def _markers_first(self, names: Collection[str]) -> list[str]:
        return sorted(names, key=lambda name: name not in self.markers)

    def _staging(self) -> Path:
        """Return the staging folder.

        It is inside the target if that exists, since it may be a mount point or have a read-only parent.
        """
        target = self.path.resolve()
        if target.exists():
            return files.temporary_path(target / f"tunecrate-{self.kind}")
        return files.temporary_path(target)

    def check_overwrite(self, new: Checksums, overwrite: bool) -> None:
        """Raise if an earlier result is here and `overwrite` is off. Called just before `new` replaces it."""
        if not overwrite and self.holds_result():
            raise UsageError(
                f"{self.path} already holds a {self.kind}. Add --overwrite, or choose another {self.flag}."
            )

    @contextmanager
    def replacing(self, overwrite: bool = True) -> Iterator[Path]:
        """Yield a staging folder. On success its files replace ours, and all other files stay."""
        target = self.path.resolve()
        staging = self._staging()
        staging.mkdir(parents=True, exist_ok=True)
        with files.exclusive(staging) as is_free:
            if not is_free:
                raise CommandError(f"Another process is writing to {self.path}. Wait, or choose another {self.flag}.")
            try:
                for leftover in list(staging.iterdir()):
                    files.remove(leftover)
                yield staging
                self._publish(staging, target, overwrite)
            finally:
                shutil.rmtree(staging, ignore_errors=True)

    def _publish(self, staging: Path, target: Path, overwrite: bool) -> None:
        new: Checksums = {name: files.checksum(staging / name) for name in _files_in(staging)}
        files.sync_contents(staging)
        if target.exists():
            self.refuse_conflicts()
            self.check_overwrite(new, overwrite)
            self._move_in(staging, new)
        else:
            files.write_json(staging / self._listing_name, asdict(Listing(new)))
            files.rename_folder(staging, target)

    def _move_in(self, staging: Path, new: Checksums) -> None:
        """Move the staged files in. After a crash, the listing still covers our files, and old and new never mix."""
        old = self.ours()
        new = self._without_users_files(new, old)
        self._write_listing(Listing(old, complete=False))
        _unlink(self.path, self._markers_first(old))
        self._write_listing(Listing(new, complete=False))
        for name in reversed(self._markers_first(new)):
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).replace(self.path / name)
        self._write_listing(Listing(new))

    def _without_users_files(self, new: Checksums, old: Checksums) -> Checksums:
        """Skip a name that a user's file has, if ours is optional or identical. Otherwise raise."""
        to_write = {}
        for name, checksum in new.items():
            path = self.path / name
            if name in old or not os.path.lexists(path):
                to_write[name] = checksum
            elif name not in self.optional and not (path.is_file() and files.checksum(path) == checksum):
                raise self._conflict(name)
        return to_write

    def _write_listing(self, listing: Listing) -> None:
        files.sync(self.path)
        files.write_json(self.path / self._listing_name, asdict(listing))
        files.sync(self.path)
