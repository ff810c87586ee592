"""The command line: fire dispatches, and every way of ending becomes an exit code."""

import errno
import importlib
import json
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from trainer import __version__, allocator, console, places
from trainer.errors import CommandError, Stopped, TrainingError, UsageError, first_line, nearest
from trainer.signals import StopRequest, log_termination

QUIET_LIBRARIES = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit code."""
    stop = StopRequest()
    if argv is None:
        allocator.restart_tuned()
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
        stop.listen()  # This is the whole process, so the handlers stay until it is gone.
        return _run(sys.argv[1:], stop)
    with stop.listening():
        return _run(list(argv), stop)


def _run(argv: list[str], stop: StopRequest) -> int:
    for name, value in QUIET_LIBRARIES.items():
        os.environ.setdefault(name, value)
    places.make_scratch()
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        _dispatch(argv, stop)
    except BrokenPipeError:  # `preview | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        return _report(error)
    return 0


def _dispatch(argv: list[str], stop: StopRequest) -> None:
    import fire

    from trainer.settings import arguments, manual, request
    from trainer.settings.commands import COMMANDS

    if argv[:1] == ["--version"]:
        return console.result(f"tunecrate {__version__}")
    if not argv or argv[0] in ("--help", "-h", "help"):
        return console.result(manual.overview())
    name, words = argv[0], argv[1:]
    if name not in COMMANDS:
        raise UsageError(f"Unknown command '{name}'.{nearest(name, COMMANDS)} The commands: {', '.join(COMMANDS)}.")
    if "--help" in words or "-h" in words:
        return console.result(manual.command_help(name))

    def bind(command: str) -> Callable[..., None]:
        @fire.decorators.SetParseFn(json.loads)
        def call(**flags: Any) -> None:
            resolved = request.resolve(command, flags, argv)
            importlib.import_module(f"trainer.commands.{COMMANDS[command].module}").run(resolved, stop)

        return call

    # Left alone, fire guesses types and reports a typo only after the run. It gets checked names and quoted values.
    flags = arguments.split(name, words)
    quoted = [f"--{key}={json.dumps(value)}" for key, value in flags.items()]
    fire.Fire({command: bind(command) for command in COMMANDS}, command=[name, *quoted], name="tunecrate")
    return None


def _report(error: Exception) -> int:
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        error = TrainingError(f"Out of memory: {first_line(error)}")
    elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
        error = CommandError(f"{error}. Make room or mend the permissions, then run the same command.")
    if not isinstance(error, CommandError):
        console.warn("".join(traceback.format_exception(error)))
        error = CommandError(f"{type(error).__name__}: {first_line(error)}")
    message = str(error) if isinstance(error, Stopped) else f"error: {error}"
    # The ranks of a node all meet these two together, so one of them speaks.
    speaks = not isinstance(error, UsageError | Stopped) or os.environ.get("LOCAL_RANK", "0") == "0"
    if speaks and str(error):
        console.warn(message)
        log_termination(console.redact(message))
    return error.exit_code
