"""Real tunecrate processes that start in milliseconds, forked from one that has imported the libraries."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path

from trainer.runtime.signals import STOP_SIGNALS

PRELOADED = [
    "benchmarks.common",
    "trainer.setup.attempt",
    "trainer.training.trainer",
    "trainer.commands.finetune",
    "fire",
    "bitsandbytes",
    "torch._inductor.config",
    "torch.distributed.fsdp",
]


def _main(argv: list[str], log: Path, environment: dict[str, str], prepare: Callable[[], None] | None) -> None:
    # A signal during these preparations waits for the command, which unblocks it.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    import torch

    from trainer import cli

    torch.set_num_threads(1)
    os.environ.update(environment)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    if prepare:
        prepare()
    # The inherited objects remember what kind of file their descriptors were.
    sys.stdout, sys.stderr = (os.fdopen(stream, "w", buffering=1, closefd=False) for stream in (1, 2))
    sys.argv = ["forked", *argv]
    sys.exit(cli.main())


def start(
    argv: list[str], log: Path, environment: dict[str, str] | None = None, prepare: Callable[[], None] | None = None
) -> BaseProcess:
    """Start a command in a forked process, which calls `prepare` first."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    passed = {name: value for name, value in os.environ.items() if name.startswith("TUNECRATE_")} | (environment or {})
    process = context.Process(target=_main, args=(argv, log, passed, prepare))
    process.start()
    return process


def wait(process: BaseProcess, seconds: float = 180) -> int:
    process.join(seconds)
    if process.exitcode is None:
        process.kill()
        raise TimeoutError(f"The process was still running after {seconds} s.")
    return process.exitcode


def rank_environments(size: int, port: int) -> list[dict[str, str]]:
    """For the ranks of one run, on loopback."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size)}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size)] if size > 1 else [{}]


def run_ranks(
    argv: list[str],
    log: Path,
    port: int,
    exits: int = 0,
    size: int = 2,
    prepare: Callable[[], None] | None = None,
    seconds: float = 180,
) -> None:
    """All ranks of one run. Each must exit with `exits`."""
    ranks = [start(argv, log, environment, prepare) for environment in rank_environments(size, port)]
    if (codes := [wait(rank, seconds) for rank in ranks]) != [exits] * size:
        raise RuntimeError(f"The ranks exited {codes}:\n{log.read_text()[-3000:]}")
