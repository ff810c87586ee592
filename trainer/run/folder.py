"""The run folder: its layout, its lock, and its record."""

import errno
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from trainer.errors import CommandError, UsageError
from trainer.model.saving.model_folder import ModelFolder
from trainer.run import upgrade
from trainer.run.record import Record
from trainer.settings import redaction
from trainer.storage import files, ownership, run_files
from trainer.storage.run_files import CHECKPOINT_FILES, MASTER_FILES, REFERENCE_FILES, TENSORBOARD_FILES, TRACKER_FILES

FORMAT_VERSION = 2
REQUIRED_KEYS = {"format_version", "status", "step", "command", "settings", "requested", "data", "model", "starts"}
# A killed worker may hold the lock for a moment after its launcher has exited.
LOCK_WAIT_SECONDS = 2
NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP)  # On a file system without locks, go on unlocked.


def refuse_run_folder(target: Path, flag: str, writer: "RunFolder | None" = None) -> None:
    """Refuse to write a model over a run's own files. `writer` is the run that is writing it, if any."""
    resolved = target.resolve()
    for run in map(RunFolder, (resolved, *resolved.parents)):
        is_writer = writer is not None and run.path == writer.path.resolve()
        if not (is_writer or run.exists()):
            continue
        if resolved == run.model and not is_writer:
            raise UsageError(f"{target} holds the adapter or model of the run in {run.path}. Choose another {flag}.")
        if resolved == run.path or any(map(resolved.is_relative_to, (run.checkpoints, run.masters, run.trackers))):
            raise UsageError(f"{target} belongs to the run in {run.path}. Choose another {flag}.")


class RunFolder:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self.record_file = self.path / run_files.RECORD
        self.metrics = self.path / run_files.METRICS
        self.report = self.path / run_files.REPORT
        self.evaluation = self.path / run_files.EVALUATION
        self.held_out = self.path / run_files.HELD_OUT
        self.prompt_hashes = self.path / run_files.PROMPT_HASHES
        self.example_losses = self.path / run_files.EXAMPLE_LOSSES
        self.checkpoints = self.path / run_files.CHECKPOINTS
        self.model = self.path / run_files.MODEL
        self.merged = self.path / run_files.MERGED
        self.reference = self.path / run_files.REFERENCE
        self.teacher = self.path / run_files.TEACHER
        self.episodes = self.path / run_files.EPISODES
        self.grades = self.path / run_files.GRADES
        self.masters = self.path / run_files.MASTERS
        self.trackers = self.path / run_files.TRACKERS
        self.stop_marker = self.path / run_files.STOP_MARKER
        self._lock = self.path / run_files.LOCK
        self._held_lock: os.stat_result | None = None
        self._has_written = False

    @property
    def contents(self) -> tuple[Path, ...]:
        """The paths that a run writes to, and where nothing of the user's may be."""
        return tuple(self.path / name for name in run_files.RESERVED)

    def reference_file(self, split: str) -> Path:
        return self.reference / f"{split}.log_probs"

    def exists(self) -> bool:
        return os.access(self.record_file, os.R_OK) and self._record_is_ours()

    def result(self, record: Record | None) -> ModelFolder:
        return ModelFolder(self.model, recorded=record.get("result_files") if record else None)

    def read(self, typed: object = None) -> Record | None:
        """Read run.json, or return None if there is none. `typed` is as for `redaction.restore`."""
        if not self.record_file.exists():
            return None
        try:
            record = files.read_json(self.record_file)
            if record["format_version"] > FORMAT_VERSION:
                raise UsageError(f"{self.path} was written by a newer tunecrate. Upgrade to open it.")
            if not record.keys() >= REQUIRED_KEYS:
                raise KeyError(min(REQUIRED_KEYS - record.keys()))
            return upgrade.record(redaction.restore(record, typed))
        except (ValueError, LookupError, TypeError, IsADirectoryError) as error:
            if not self._record_is_ours():
                raise self._foreign_record_error() from None
            raise UsageError(
                f"{self.record_file} is damaged ({error}). Restore it, or start again with --overwrite."
            ) from None

    def _record_is_ours(self) -> bool:
        """Whether tunecrate wrote this run.json, as other programs use the name too.

        A damaged one is recognised by its keys or by the files next to it.
        """
        if self.record_file.is_dir():
            return False
        with suppress(ValueError):
            if record := files.read_json(self.record_file):
                return isinstance(record, dict) and len(record.keys() & REQUIRED_KEYS) >= len(REQUIRED_KEYS) - 2
        begins_like_ours = self.record_file.read_bytes().startswith(b'{\n "format_version"')
        return begins_like_ours or (self._lock.exists() and self.metrics.exists())

    def _foreign_record_error(self) -> UsageError:
        return UsageError(
            f"{self.record_file} is a file that tunecrate didn't write, so {self.path} is not a run folder. "
            "Choose another folder."
        )

    def _read_if_valid(self) -> Record | None:
        with suppress(UsageError):
            return self.read()
        return None

    def require(self) -> Record:
        if record := self.read():
            return record
        raise UsageError(f"{self.path} has no run.json, so it is not a run folder.")

    def write(self, record: Record) -> None:
        self.require_held()
        files.write_json(self.record_file, redaction.conceal(record))
        self._has_written = True

    def refuse_foreign_files(self) -> None:
        if self.record_file.exists():
            if not self._record_is_ours():
                raise self._foreign_record_error()
            self.result(self._read_if_valid()).refuse_conflicts()
        # An empty folder, or a link to one, is how a user puts checkpoints on another disk.
        elif taken := [path.name for path in self.contents if path.is_file() or any(path.glob("*"))]:
            raise UsageError(
                f"{self.path} holds {taken[0]} but no run.json, so tunecrate won't replace it. "
                "Move it away, or choose another --output_dir."
            )

    def owns_merged(self) -> bool:
        """Whether the run wrote `merged/`. If the user's own `merge` command did, the run must not remove it."""
        record = self._read_if_valid()
        return bool(record and (record.get("wrote_merged") or record["settings"].get("save_merged_model")))

    def remove_results(self) -> None:
        self.require_held()
        self.result(self._read_if_valid()).remove()
        if self.owns_merged():
            ModelFolder(self.merged).remove()

    def remove_masters(self) -> None:
        self.require_held()
        ownership.remove_named(self.masters, MASTER_FILES)

    def clear(self) -> None:
        """Remove what an earlier run wrote. W&B's and MLflow's stores keep its history, as their servers would."""
        self.remove_results()
        for checkpoint in self.checkpoints.glob("step-*"):
            if checkpoint.name.removeprefix("step-").isdigit():
                ownership.remove_named(checkpoint, CHECKPOINT_FILES)
        self.remove_masters()
        ownership.remove_named(self.reference, REFERENCE_FILES)
        ownership.remove_named(self.episodes, run_files.EPISODE_FILES)
        ownership.remove_named(self.trackers / "tensorboard", TENSORBOARD_FILES)
        ownership.remove_named(self.trackers, TRACKER_FILES)
        for path in (
            self.held_out,
            self.prompt_hashes,
            self.example_losses,
            self.grades,
            self.metrics,
            self.report,
            self.evaluation,
        ):
            path.unlink(missing_ok=True)

    def is_lost(self) -> bool:
        """Whether the folder that this process locked has been removed, moved, emptied or replaced."""
        if not self._held_lock:
            return False
        try:
            is_same = os.path.samestat(self._lock.stat(), self._held_lock)
        except (FileNotFoundError, NotADirectoryError):
            return True
        return not is_same or (self._has_written and not self.record_file.exists())

    def require_held(self) -> None:
        if self.is_lost():
            raise CommandError(
                f"{self.path} was removed, moved or replaced while this run was using it, so the run ends here and "
                "writes nothing more. Run the command again, with --output_dir where the folder is now."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        is_new = not self.path.exists()
        had_lock = self._lock.exists()
        self.path.resolve().mkdir(parents=True, exist_ok=True)
        with self._acquire_lock():
            self._held_lock = self._lock.stat()  # The file stays open, so no other can get its inode.
            try:
                yield
            finally:
                if not (had_lock or self.is_lost() or self.record_file.exists()):  # The run never began.
                    self._lock.unlink()
                    if is_new:
                        with suppress(OSError):
                            self.path.rmdir()
                self._held_lock = None

    def _acquire_lock(self) -> AbstractContextManager[object]:
        try:
            # A soft lock would outlive a killed holder, and block the resume.
            return FileLock(self._lock, LOCK_WAIT_SECONDS, mode=0o666, fallback_to_soft=False).acquire()
        except Timeout:
            raise UsageError(
                f"Another process is training in {self.path}. Stop it, or choose another --output_dir."
            ) from None
        except OSError as error:
            if error.errno not in NO_LOCKS:
                raise
            return self._lock.open("a")
