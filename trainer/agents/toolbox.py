"""The command's side of the tools: their definitions, and a host for each episode."""

import json
import os
import signal
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from multiprocessing.connection import Connection, Listener
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from trainer.agents import host
from trainer.agents.host import Definitions, ToolCode
from trainer.errors import RewardError, UsageError
from trainer.rewards.calls import EnvironmentState, RewardInput
from trainer.runtime import console, processes
from trainer.settings.groups.agents import AgentSettings
from trainer.user_code import loading, process

GRACE_SECONDS = 2  # After a timeout that the host didn't obey.
IMPORT_SECONDS = 600


class LostHostError(RewardError):
    """It has crashed, or had to be killed."""


class RemoteHost:
    """A `host.Host` in its process. It takes one request at a time."""

    def __init__(self, connection: Connection, seconds: float) -> None:
        self.connection = connection
        self._pid: int = connection.recv()
        self._seconds = seconds
        self._deadline = 0.0

    def send(self, method: str, *arguments: object, extra_seconds: float = 0) -> None:
        self._deadline = time.monotonic() + self._seconds + extra_seconds + GRACE_SECONDS
        with suppress(OSError):  # `receive` reports it.
            self.connection.send((method, arguments))

    def is_ready(self, seconds: float = 0) -> bool:
        return self.connection.poll(seconds) or time.monotonic() > self._deadline

    def receive(self) -> Any:
        """Once it `is_ready`."""
        if not self.connection.poll():
            self.close()
            raise LostHostError(f"took over {self._seconds:g} seconds")
        try:
            result, error = self.connection.recv()
        except (EOFError, OSError):
            self.connection.close()
            raise LostHostError("crashed") from None
        self._deadline = 0.0
        if error:
            raise error
        return result

    def close(self) -> None:
        """An idle one ends by itself."""
        if self._deadline and not self.connection.closed:
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
        self.connection.close()


class Toolbox:
    def __init__(self, settings: AgentSettings) -> None:
        tools = tuple(loading.locate("tools", entry) for entry in settings.tools)
        environment = loading.locate("environment", settings.environment) if settings.environment else None
        self.code = ToolCode(tools, environment, settings.tool_timeout)
        self.max_turns = settings.max_turns

    def new_host(self) -> RemoteHost:
        with tempfile.TemporaryDirectory() as folder, Listener(str(Path(folder, "host"))) as listener:
            try:
                process.shared("tools").call(host.fork, self.code, listener.address)
                return RemoteHost(listener.accept(), self.code.seconds)
            except (process.NoResultError, EOFError) as error:
                raise UsageError(f"The tools' code can't be loaded: it {error or 'crashed'}. Fix it.") from None

    @cached_property
    def definitions(self) -> Definitions:
        remote = self.new_host()
        try:
            remote.send("define", extra_seconds=IMPORT_SECONDS)
            processes.wait_until(remote.is_ready)
            definitions: Definitions = remote.receive()
        except LostHostError as error:
            raise UsageError(f"--environment: creating it {error}. Fix it.") from None
        finally:
            remote.close()
        return _checked(definitions)

    @property
    def names(self) -> list[str]:
        return _names(self.definitions)

    def as_episodes(self, rows: Sequence[RewardInput]) -> list[RewardInput]:
        """To check a reward before training. It may ask for `environments`."""
        state = EnvironmentState(self.code.environment, None, {}) if self.code.environment else None
        return [row._replace(environment=state) for row in rows]

    @property
    def schemas_json(self) -> str:
        return json.dumps(self.definitions.schemas, ensure_ascii=False)


def _names(definitions: Definitions) -> list[str]:
    return [schema["function"]["name"] for schema in definitions.schemas]


def _checked(definitions: Definitions) -> Definitions:
    names = _names(definitions)
    left_out = ", ".join(definitions.left_out)
    if not names:
        raise UsageError(
            f"There is no tool to offer{f' among {left_out}' if left_out else ''}. "
            "A tool is a public function or method with type hints and a docstring."
        )
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise UsageError(f"Two tools are named {repeated}. Rename one.")
    console.say(f"Tools: {', '.join(names)}." + (f" Not offered: {left_out}." if left_out else ""))
    return definitions


def of(settings: object) -> Toolbox | None:
    """One for the command, so that the tools are defined once."""
    if not (isinstance(settings, AgentSettings) and settings.has_tools):
        return None
    toolbox = Toolbox(settings)
    return _opened.setdefault(process.shared("tools"), {}).setdefault((toolbox.code, toolbox.max_turns), toolbox)


_opened: WeakKeyDictionary[process.Process, dict[object, Toolbox]] = WeakKeyDictionary()
