"""How the command line and the Python interface call a command.

Each command's module has `execute(request, stop)`, which returns its result, and `run(request, stop)`, which prints it.
"""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from trainer import console
from trainer.errors import CommandError
from trainer.settings.commands import COMMANDS
from trainer.settings.request import Request
from trainer.signals import StopRequest

Execute = Callable[[Request[Any], StopRequest], Any]


def module_of(command: str) -> ModuleType:
    return importlib.import_module(f"trainer.commands.{COMMANDS[command].module}")


def printing(execute: Execute, as_text: Callable[[Any, Any], str]) -> Callable[[Request[Any], StopRequest], None]:
    """Build a command's `run`, which prints the result as JSON or with `as_text(result, settings)`.

    A result attached to an error is printed too.
    """

    def run(request: Request[Any], stop: StopRequest) -> None:
        def show(result: Any) -> None:
            if result is not None:
                settings = request.settings
                console.result_json(result) if settings.as_json else console.result(as_text(result, settings))

        try:
            show(execute(request, stop))
        except CommandError as error:
            show(error.result)
            raise

    return run
