"""Bring the bucket up to the local folder, in an order that leaves a run to resume wherever it is cut off."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from trainer.buckets.copies import Copies
from trainer.buckets.lease import Lease
from trainer.buckets.store import PART_BYTES, Entry, StoreError
from trainer.errors import UsageError
from trainer.mirror import keys, snapshot
from trainer.mirror.snapshot import OpenFile, Snapshot


class SupersededError(Exception):
    """The command is ending, and has a newer checkpoint than the one that is being uploaded."""


class Publisher:
    def __init__(self, copies: Copies, lease: Lease) -> None:
        self.copies, self.store, self.lease = copies, copies.store, lease
        self.objects: dict[str, Entry] = {}
        self.is_hurried = False
        self._is_listed = False
        self._origins: dict[str, Any] = {}  # By run: what tells the bucket's run from another.

    def runs(self) -> list[str]:
        folder = self.copies.folder
        found = (*folder.glob("sweep.json"), *folder.glob(f"*/{keys.RECORD}"))
        return keys.runs_in(path.relative_to(folder).as_posix() for path in found)

    def saved_steps(self, run: str) -> list[int]:
        """In the bucket, newest first."""
        objects = self.objects.copy()
        firsts = {step: own[0] for step, own in keys.checkpoints_in(objects, run).items()}
        return [
            step for step, key in firsts.items() if key.endswith(keys.MANIFEST) and not keys.is_fence(key, objects[key])
        ]

    def unsent_steps(self) -> str:
        """Names the saved work that would be lost with this machine, if any."""
        for run in self.runs():
            here, there = snapshot.newest_step(self.copies.folder / run), next(iter(self.saved_steps(run)), 0)
            if here > there:
                return f"Steps {there + 1} to {here}{f' of {run[:-1]}' * bool(run)} are saved only on this machine"
        return ""

    def refresh(self) -> None:
        self.objects, self._origins, self._is_listed = self.store.list(), {}, True
        self.copies.known = {key: known for key, known in self.copies.known.items() if key in self.objects}

    def publish(self) -> None:
        if not self._is_listed:
            self.refresh()
        self._is_listed = False  # After a failure, a request may or may not have arrived.
        try:
            for run in self.runs()[::-1]:  # A sweep's own record first.
                with snapshot.taken(self.copies, run) as local:
                    self._publish_run(run, local)
            self._is_listed = True
        finally:
            self.copies.save()

    def _publish_run(self, run: str, local: Snapshot) -> None:
        record, is_finished = run + keys.RECORD, local.record.get("status") == "finished"
        if record in local.opened and self._origin(run) != _origin_of(local.record):
            self._delete(key for own in keys.checkpoints_in(self.objects, run).values() for key in own)
        self._delete(key for key in self.copies.known if keys.is_kept(key, run) and key not in local.present)
        if record in local.opened and not (is_finished and self._origin(run) == _origin_of(local.record)):
            # Files without a record would be taken for a user's. A result counts only once it is all there.
            content = json.dumps(local.record | {"status": "running"}).encode() if is_finished else None
            self._commit(record, local.opened[record], content)
            self._origins[run] = _origin_of(local.record)
        changed = {key: file for key, file in local.opened.items() if key in local.present and key != record}
        results = {key: changed.pop(key) for key in list(changed) if key.startswith((f"{run}model/", f"{run}merged/"))}
        self._put_files(changed)
        for step in local.steps:
            self._put_checkpoint(run, step, local)
        self._put_files(results)
        if record in local.opened and is_finished:
            self._commit(record, local.opened[record])
        if local.steps:
            self._prune(run, local)

    def _origin(self, run: str) -> Any:
        if run not in self._origins:
            self._origins[run] = _origin_of(self._read_json(run + keys.RECORD))
        return self._origins[run]

    def _read_json(self, key: str) -> dict[str, Any]:
        with suppress(ValueError):
            return json.loads(self.store.read(key)[0])
        return {}

    def _put_files(self, changed: dict[str, OpenFile]) -> None:
        """A result's listing says which files are ours, so it goes first, as incomplete, and again last."""
        listings = {key: file for key, file in changed.items() if keys.LISTING.fullmatch(key)}
        for key, file in listings.items():
            listing, folder = json.loads(file.content()), key[: key.rfind("/") + 1]
            self._delete(folder + name for name in listing["files"] if folder + name in changed)
            self._commit(key, file, json.dumps(listing | {"complete": False}).encode())
        for key in sorted(changed.keys() - listings.keys(), key=lambda key: -changed[key].status.st_size):
            self._put(key, changed[key])
        for key, file in listings.items():
            self._commit(key, file)

    def _put_checkpoint(self, run: str, step: int, local: Snapshot) -> None:
        prefix = keys.checkpoint(run, step)
        manifest = local.opened[prefix + keys.MANIFEST]
        if self.copies.is_unchanged(prefix + keys.MANIFEST, manifest.status):
            return
        self._delete([prefix + keys.MANIFEST])
        listed = json.loads(manifest.content())["files"]
        earlier = keys.checkpoint(run, next(iter(self.saved_steps(run)), 0))
        has_groups = any(name.startswith("group-") for name in listed)
        unchanged = self._read_json(earlier + keys.MANIFEST).get("files", {}) if has_groups else {}
        for name, checksum in listed.items():
            key, file = prefix + name, local.opened[prefix + name]
            if self.copies.is_unchanged(key, file.status):
                continue
            # Only a file that this folder has sent or checked is known to be intact there.
            is_there = unchanged.get(name) == checksum and self.copies.is_unchanged(earlier + name, file.status)
            if not (is_there and self._copy(earlier + name, key, file)):
                self._put(key, file, (run, local.steps[-1]))
        self._commit(prefix + keys.MANIFEST, manifest)

    def _prune(self, run: str, local: Snapshot) -> None:
        """Later steps are left over from an upload that was cut off, or were found damaged."""
        newest, limit = local.steps[-1], local.record.get("settings", {}).get("save_total_limit")
        kept = {*[step for step in self.saved_steps(run) if step <= newest][: limit or None], *local.steps}
        for step, own in keys.checkpoints_in(self.objects, run).items():
            if step not in kept:
                self._delete(own, even_fences=step < newest)

    def _copy(self, source: str, key: str, file: OpenFile) -> bool:
        self.lease.confirm()
        with suppress(StoreError, UsageError):  # S3 copies at most 5 GB in one request.
            if entry := self.store.copy(source, key):
                self._note(key, file, entry)
                return True
        return False

    def _put(self, key: str, file: OpenFile, checkpoint: tuple[str, int] | None = None) -> None:
        def parts(length: int) -> Iterator[bytes]:
            for part in file.parts(length):
                if self.is_hurried and checkpoint:
                    run, step = checkpoint
                    if step < snapshot.newest_step(self.copies.folder / run):
                        raise SupersededError
                self.lease.confirm()
                yield part
            self.lease.confirm()

        self.lease.confirm()
        if file.status.st_size <= PART_BYTES:
            self._note(key, file, self.store.write_if(key, file.content(), self.objects.get(key)))
        else:
            self._note(key, file, self.store.upload(key, file.status.st_size, parts))

    def _commit(self, key: str, file: OpenFile, interim: bytes | None = None) -> None:
        """Write an object that makes others count. It fails once the lease has passed on, however late it is sent."""
        self.lease.renew(committing=key)
        self.objects[key] = entry = self.store.write_if(key, interim or file.content(), self.objects.get(key))
        if interim:
            self.copies.known.pop(key, None)
        else:
            self._note(key, file, entry)

    def _note(self, key: str, file: OpenFile, entry: Entry) -> None:
        self.objects[key] = entry
        self.copies.note(key, file.status, entry)

    def _delete(self, unwanted: Iterable[str], even_fences: bool = False) -> None:
        for key in [key for key in unwanted if key in self.objects]:
            if even_fences or not keys.is_fence(key, self.objects[key]):
                self.lease.confirm()
                self.store.delete(key)
                del self.objects[key]
                self.copies.known.pop(key, None)


def _origin_of(record: dict[str, Any]) -> Any:
    return record.get("requested"), [start["started"] for start in record.get("starts", [])[:1]]
