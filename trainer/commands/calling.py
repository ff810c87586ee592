"""How the command line and the Python interface call a command.

Each command's module has `execute(request, stop)`, which returns its result, and `run(request, stop)`, which prints it.
"""

import importlib
import sys
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout
from dataclasses import replace
from types import ModuleType
from typing import Any

from trainer.distributed import launcher
from trainer.errors import CommandError
from trainer.runtime import console, rank_env
from trainer.runtime.signals import StopRequest
from trainer.settings import locations, rules
from trainer.settings.commands import COMMANDS
from trainer.settings.commands.finetune import TrainSettings
from trainer.settings.request import Request
from trainer.storage import paths
from trainer.storage.buckets import address as addresses
from trainer.user_code import process

Execute = Callable[[Request[Any], StopRequest], Any]


def module_of(command: str) -> ModuleType:
    return importlib.import_module(f"trainer.commands.{COMMANDS[command].module}")


def executed(execute: Execute, request: Request[Any], stop: StopRequest) -> Any:
    """Call `execute`. Processes for users' functions end with it, and what users' classes print goes to stderr."""
    has_classes = any(getattr(request.settings, name, None) for name in ("objective", "method", "callback"))
    redirection = redirect_stdout(sys.stderr) if has_classes else nullcontext()
    with process.closing_shared(), redirection:
        return _with_local_output(execute, request, stop)


def _with_local_output(execute: Execute, request: Request[Any], stop: StopRequest) -> Any:
    """If the output goes to a bucket, `execute` gets a local folder that stands for that."""
    settings = request.settings
    name = next((name for name in locations.OUTPUTS if getattr(settings, name, None)), "")
    target = addresses.parse(getattr(settings, name, ""))
    if not target:
        return execute(request, stop)
    address = replace(target, key=target.key.rpartition("/")[0]) if name == "output" else target

    from trainer.run.remote.session import mirrored

    writes = not getattr(settings, "dry_run", False)
    trains = isinstance(settings, TrainSettings)
    overwrites = getattr(settings, "overwrite", False)
    with mirrored(address, _node_of(request), stop, writes, trains, overwrites):
        return execute(request.changed(**{name: paths.local_copy(str(target), is_output=True)}), stop)


def _node_of(request: Request[Any]) -> int:
    """Under torchrun nothing of ours runs once per node, so each rank counts as one."""
    if not isinstance(request.settings, TrainSettings):
        return 0
    if rank_env.is_worker():
        return rank_env.rank()
    return launcher.node_rank(rules.with_slurm_placement(request).settings)


def printing(execute: Execute, as_text: Callable[[Any, Any], str]) -> Callable[[Request[Any], StopRequest], None]:
    """Build a command's `run`, which prints the result as JSON or with `as_text(result, settings)`.

    A result attached to an error is printed too.
    """

    def run(request: Request[Any], stop: StopRequest) -> None:
        settings = request.settings
        text = ""

        def execute_and_render(local: Request[Any], stop: StopRequest) -> Any:
            """`as_text` may read the output folder, and a bucket's local copy is free to vanish once it is uploaded."""
            nonlocal text
            result = execute(local, stop)
            if result is not None and not settings.as_json:
                text = as_text(result, settings)
            return result

        def show(result: Any) -> None:
            if result is None:
                return
            if settings.as_json:
                console.result_json(result)
            else:
                console.result(text or as_text(result, settings))

        try:
            show(executed(execute_and_render, request, stop))
        except CommandError as error:
            show(error.result)
            raise

    return run
