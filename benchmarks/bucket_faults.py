"""Kill runs that write to a MinIO, wipe their disk, cut or slow the connection, and compare the final bits."""

import argparse
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from benchmarks import common, faults, forked, servers
from trainer import files
from trainer.buckets import address
from trainer.buckets.store import Store

LEASE_SECONDS = 1.5
MOMENTS = ("any time", "in an upload", "in an upload")
WEATHERS = ("fine", "slow", "down at times")


def _small_parts() -> None:
    """So that a tiny checkpoint takes the path of a large one."""
    from trainer.mirror import publish

    publish.PART_BYTES = 1 << 14


class Bench:
    def __init__(self, root: Path, port: int) -> None:
        self.local, self.root, self.port = faults.Bench(root), root, port

    def _start(self, command: str, url: str, proxy: servers.Proxy) -> Any:
        """On an empty disk."""
        shutil.rmtree(self.root / "disk", ignore_errors=True)
        flags = [flag for flag in self.local.flags if not flag.startswith("--cache_dir")]
        argv = [command, *flags, *faults.COMMANDS[command], f"--data={self.local.data[command]}"]
        argv += [f"--output_dir={url}", f"--cache_dir={self.root / 'disk'}"]
        variables = servers.s3_environment(proxy.port) | {"TUNECRATE_LEASE_SECONDS": str(LEASE_SECONDS)}
        return forked.start(argv, self.root / "bucket.log", variables, _small_parts)

    def trial(self, seed: int) -> tuple[list[str], str | None]:
        """Returns what happened to the run, and what went wrong."""
        rng, command = random.Random(seed), list(faults.COMMANDS)[seed % len(faults.COMMANDS)]
        (digest, lines), duration, _ = self.local.unbroken(command)
        url, weather = f"s3://{servers.BUCKET}/trial-{seed}", rng.choice(WEATHERS)
        store, events = Store(address.Address("s3", servers.BUCKET, f"trial-{seed}")), [weather]
        (self.root / "bucket.log").unlink(missing_ok=True)
        with closing(servers.Proxy(self.port)) as proxy:
            proxy.delay = 0.03 * (weather == "slow")
            for moment in [*rng.choices(MOMENTS, k=rng.randint(1, 3)), None]:
                process = self._start(command, url, proxy)
                _disturb(process, proxy, rng, moment, duration, weather == "down at times")
                code = forked.wait(process)
                events += [f"killed {moment}"] if code == -signal.SIGKILL else []
                if code not in (0, -signal.SIGKILL):
                    return events, f"it exited {code}"
                if not code:
                    break
        record = json.loads(store.read("run.json")[0])
        logged = [json.loads(line) for line in store.read("metrics.jsonl")[0].splitlines()]
        logged = [{name: value for name, value in line.items() if name != "seconds"} for line in logged]
        if (record["status"], record["weights_sha256"], logged) != ("finished", digest, lines[:-1]):
            return events, "the weights or the metrics differ"
        for name, checksum in record["result_files"].items():
            (self.root / "object").write_bytes(store.read(f"model/{name}")[0])
            if files.checksum(self.root / "object") != checksum:
                return events, f"model/{name} differs"
        return events + ["resumed from a checkpoint"] * any(start["first_step"] for start in record["starts"]), None


def _disturb(
    process: Any, proxy: servers.Proxy, rng: random.Random, moment: str | None, duration: float, has_outage: bool
) -> None:
    kill_at, outage_at, length = rng.randint(4, 45), rng.randint(5, 30), rng.uniform(0.2, 2 * LEASE_SECONDS)
    writes, delay = [0], rng.uniform(0.1, 1.2) * duration
    began = threading.Event()

    def kill() -> None:
        with suppress(ProcessLookupError):
            if process.exitcode is None:
                os.kill(process.pid, signal.SIGKILL)

    def on_request(line: str) -> None:
        if "run.json" in line and line.startswith("PUT"):
            began.set()
        writes[0] += began.is_set() and line.startswith(("PUT", "POST", "DELETE"))
        if moment == "in an upload" and writes[0] == kill_at:
            kill()
        if has_outage and writes[0] == outage_at and not proxy.is_down:
            proxy.is_down, writes[0] = True, writes[0] + 1
            threading.Timer(length, setattr, (proxy, "is_down", False)).start()

    proxy.on_request = on_request
    if moment == "any time" and began.wait(10):
        time.sleep(delay)
        kill()
    process.join(180)
    while proxy.is_down:  # A command that finds the store down at its start exits 1, for its scheduler to retry.
        time.sleep(0.05)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100)
    count, events, failed = parser.parse_args().trials, Counter[str](), 0
    with tempfile.TemporaryDirectory() as root, servers.minio(Path(root, "minio")) as port:
        os.environ.update(servers.s3_environment(port))
        bench = Bench(Path(root), port)
        for seed in range(count):
            happened, problem = bench.trial(seed)
            events.update(happened)
            if problem:
                failed += 1
                print(
                    f"Trial {seed}, {happened}: {problem}\n{Path(root, 'bucket.log').read_text()[-1500:]}", flush=True
                )
    print(f"{count - failed} of {count} ended on the unbroken run's bits. {common.hardware()}\n{dict(events)}")
    sys.exit(failed > 0)


if __name__ == "__main__":
    main()
