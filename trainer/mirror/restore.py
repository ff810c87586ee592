"""Make the local folder what the bucket holds, with the one checkpoint that a resume needs."""

from contextlib import suppress

from trainer import files
from trainer.buckets.copies import Copies
from trainer.buckets.store import Entry
from trainer.mirror import keys


def restore(copies: Copies, objects: dict[str, Entry], with_checkpoint: bool) -> None:
    objects = {key: entry for key, entry in objects.items() if not keys.is_fence(key, entry)}
    runs = keys.runs_in(objects)
    wanted = {key: entry for key, entry in objects.items() if any(keys.is_kept(key, run) for run in runs)}
    copies.keep_only(objects)
    copies.fetch(wanted)
    for run in runs if with_checkpoint else ():
        if not _is_delivered(copies, run):
            wanted |= _newest_sound(copies, objects, run)
    copies.keep_only(wanted)
    copies.known = {key: copies.known[key] for key in wanted}


def _is_delivered(copies: Copies, run: str) -> bool:
    with suppress(OSError, ValueError, LookupError, TypeError):
        record, model = files.read_json(copies.folder / run / keys.RECORD), copies.folder / run / "model"
        return all(files.checksum(model / name) == checksum for name, checksum in record["result_files"].items())
    return False


def _newest_sound(copies: Copies, objects: dict[str, Entry], run: str) -> dict[str, Entry]:
    """Fetch it, and the best one before it. Damaged ones on the way stay, for the run to report."""
    by_step, fetched = keys.checkpoints_in(objects, run), {}

    def is_sound(step: int) -> bool:
        prefix = keys.checkpoint(run, step)
        if prefix + keys.MANIFEST not in objects:
            return False
        fetched.update(own := {key: objects[key] for key in by_step[step]})
        copies.fetch(own)
        with suppress(OSError, ValueError, LookupError, TypeError):
            listed = files.read_json(copies.folder / prefix / keys.MANIFEST)["files"]
            return all(files.checksum(copies.folder / prefix / name) == checksum for name, checksum in listed.items())
        return False

    for step in filter(is_sound, by_step):
        best = files.read_json(copies.folder / keys.checkpoint(run, step) / keys.STATE)["best_step"]
        if best in (None, step) or is_sound(best):
            break
    return fetched
