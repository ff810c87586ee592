"""Give a command a local folder that stands for a folder in a bucket."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from trainer import console, files, places
from trainer.buckets.address import Address
from trainer.buckets.copies import Copies
from trainer.buckets.lease import Lease
from trainer.buckets.store import Store
from trainer.errors import UsageError
from trainer.mirror import refusals
from trainer.mirror.publish import Publisher
from trainer.mirror.restore import restore
from trainer.mirror.uploader import Uploader
from trainer.signals import StopRequest


@contextmanager
def mirrored(address: Address, node: int, stop: StopRequest, writes: bool, trains: bool) -> Iterator[Path]:
    """Each node has a folder of its own, and only the first writes to the bucket. Its workers need not know of that."""
    root = places.bucket_root() / (f"node-{node}" if writes else "reader")
    folder, state = address.under(root), root / files.fingerprint(str(address))
    files.require_writable(folder, "--cache_dir")
    root.mkdir(parents=True, exist_ok=True)
    with files.exclusive(state.with_suffix(".lock")) as is_free, ExitStack() as held:
        if not is_free:
            raise UsageError(f"Another process here is writing to {address}. Stop it, or choose another --output_dir.")
        copies = Copies(Store(address), folder, state.with_suffix(".json"))
        refusals.refuse_part_of_a_run(address)
        if trains:
            refusals.refuse_foreign_objects(copies.store)
        if node or not writes:
            restore(copies, copies.store.list(), with_checkpoint=False)
        else:
            held.enter_context(_published(copies, stop))
        os.environ[places.MIRROR] = str(root)
        held.callback(os.environ.pop, places.MIRROR)
        yield folder


@contextmanager
def _published(copies: Copies, stop: StopRequest) -> Iterator[None]:
    lease = Lease(copies.store.address)
    previous = lease.acquire(dead_writer=copies.writer)
    try:
        lease.keep(when_replaced=lambda: setattr(stop, "reason", "another command"))
        # If nobody has written since this folder did, it may hold work that the bucket lacks.
        is_newest = previous is not None and previous == copies.writer and copies.folder.is_dir()
        copies.writer = lease.token if is_newest else None
        copies.save()
        publisher = Publisher(copies, lease)
        publisher.refresh()
        if not (is_newest and _is_whole(copies)):
            if unsent := publisher.unsent_steps():
                console.notice(f"{unsent}, and are dropped: {copies.store.address} has changed since, and it counts.")
            restore(copies, publisher.objects, with_checkpoint=True)
        copies.writer = lease.token
        copies.save()
        uploader = Uploader(publisher)
        uploader.start()
        stop.at_risk = publisher.unsent_steps
        try:
            yield
        finally:
            stop.defer()
            uploader.finish()
    finally:
        lease.release()


def _is_whole(copies: Copies) -> bool:
    """A cache may be cleaned in part. Uploading what is left would remove the rest from the bucket too."""
    return all((copies.folder / key).exists() for key in copies.known if "checkpoints/" not in key)
