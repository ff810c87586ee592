"""Run the user's tools. One process imports their code, and forks a host for each episode.

So episodes don't wait for each other, share no state, and lose only their own host to a crash.
"""

import asyncio
import functools
import inspect
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Any, NamedTuple

from trainer.errors import CommandError, RewardError, UsageError, first_line
from trainer.runtime.signals import STOP_SIGNALS
from trainer.user_code import modules, seeds
from trainer.user_code.modules import UserCode

LONGEST_RESULT = 4000  # Characters.
NOT_TOOLS = ("reset", "get_reward")
TIMEOUT_SIGNAL = signal.SIGUSR2  # A tool may use SIGALRM itself.
NEW_HOST = "__import__('trainer.agents.host', fromlist=['serve_anew']).serve_anew()"
Function = Callable[..., Any]


class ToolCode(NamedTuple):
    tools: tuple[UserCode, ...]
    environment: UserCode | None
    seconds: float  # For each call.


class Definitions(NamedTuple):
    schemas: list[dict[str, Any]]
    left_out: list[str]  # A file's public functions without types or a docstring.
    reward_name: str | None  # The environment's, if it has `get_reward`.


class ToolResult(NamedTuple):
    text: str
    is_error: bool = False

    @classmethod
    def error(cls, message: str) -> "ToolResult":
        """In TRL's words."""
        return cls(str({"error": message[:LONGEST_RESULT]}), is_error=True)


class Ending(NamedTuple):
    reward: float | None
    attributes: dict[str, bytes]  # Those of the environment that can be pickled.


class _TimedOut(BaseException):
    """A tool's `except Exception` must not catch it."""


def fork(code: ToolCode, address: str) -> None:
    """The child serves whoever listens at `address`."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # An import may wait for a process of its own.
    can_fork = _loads_nothing_live(code)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Nobody waits for the hosts.
    connection = Client(address)
    if os.fork():
        connection.close()
    elif can_fork:
        _serve(code, connection)
    else:
        os.set_inheritable(connection.fileno(), True)
        arguments = [pickle.dumps(code).hex(), str(connection.fileno())]
        os.execv(sys.executable, [sys.executable, "-P", "-c", NEW_HOST, *arguments])


@functools.cache
def _loads_nothing_live(code: ToolCode) -> bool:
    """A fork would lose the threads that the import has started, and share the connections that it has opened."""
    before = _threads_and_files()
    _load(code)
    return _threads_and_files() == before


def _threads_and_files() -> tuple[int, int]:
    return threading.active_count(), len(list(Path("/proc/self/fd").iterdir()))


def _load(code: ToolCode) -> tuple[list[tuple[Function, bool]], Any]:
    return _functions(code), code.environment and modules.member("environment", code.environment, in_own_process=True)


def serve_anew() -> None:
    _serve(pickle.loads(bytes.fromhex(sys.argv[1])), Connection(int(sys.argv[2])))


def _serve(code: ToolCode, connection: Connection) -> None:
    try:
        _prepare_process()
        host = Host(*_load(code), code.seconds)
        connection.send(os.getpid())
        while True:
            method, arguments = connection.recv()
            try:
                connection.send((getattr(host, method)(*arguments), None))
            except CommandError as error:
                connection.send((None, error))
    finally:
        sys.stderr.flush()
        os._exit(0)


def _prepare_process() -> None:
    def set_stop_signals(handler: Any) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, handler)

    def time_out(*_: object) -> None:
        raise _TimedOut

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(TIMEOUT_SIGNAL, time_out)
    # Slurm signals every process of a job. A host that died of it would put an error into its episode.
    set_stop_signals(lambda *_: None)
    os.register_at_fork(after_in_child=lambda: set_stop_signals(signal.SIG_DFL))


def _functions(code: ToolCode) -> list[tuple[Function, bool]]:
    """Each with whether the user named it, and not just its file."""
    functions: list[tuple[Function, bool]] = []
    for entry in code.tools:
        member: Any = modules.member("tools", entry, in_own_process=True)
        if entry.name:
            functions.append((member, True))
        elif hasattr(member, "__all__"):
            functions += [(getattr(member, name), True) for name in member.__all__]
        else:
            for name, value in vars(member).items():
                is_defined_here = callable(value) and getattr(value, "__module__", None) == member.__name__
                if is_defined_here and not (name.startswith("_") or isinstance(value, type)):
                    functions.append((value, False))
    return functions


def _is_meant_as_tool(function: Function) -> bool:
    is_reward = "completions" in inspect.signature(function).parameters
    is_typed = getattr(function, "__annotations__", None) or not inspect.signature(function).parameters
    return bool(inspect.getdoc(function) and is_typed and not is_reward)


class Host:
    def __init__(self, functions: list[tuple[Function, bool]], factory: Function | None, seconds: float) -> None:
        self._offered = [function for function, is_named in functions if is_named or _is_meant_as_tool(function)]
        self._left_out = [function.__name__ for function, _ in functions if function not in self._offered]
        self._factory = factory
        self._seconds = seconds
        self._environment: Any = None
        self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)

    # What the command asks for

    def define(self) -> Definitions:
        from transformers.utils.chat_template_utils import get_json_schema

        self._create_environment()
        schemas = []
        for function in self._offered:
            try:
                schemas.append(get_json_schema(function))
            except Exception as error:  # transformers has two kinds of its own, and a partial object raises others.
                raise UsageError(
                    f"The tool {getattr(function, '__name__', function)} can't be offered: {first_line(error)}. "
                    "Give it type hints, and a docstring with an `Args:` line for each. A leading _ hides a helper."
                ) from None
        has_reward = hasattr(self._environment, "get_reward")
        return Definitions(schemas, self._left_out, type(self._environment).__name__ if has_reward else None)

    def reset(self, row: dict[str, Any], place: str, seed: int) -> str:
        """Return what the environment adds to the prompt."""
        seeds.seed_all(seed)
        if not self._factory:
            return ""
        self._create_environment()
        parameters = inspect.signature(self._environment.reset).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            row = {name: cell for name, cell in row.items() if name in parameters}
        observation = self._required(f"at {place}, reset", self._environment.reset, row)
        if not isinstance(observation, str | None):
            raise RewardError(f"--environment: at {place}, reset returned no text. Return a string or None.")
        return observation or ""

    def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        function = next(function for function in self._offered if function.__name__ == name)
        try:
            result = self._timed(function, arguments)
            text = str(result)
        except _TimedOut:
            return ToolResult.error(f"{name} took over {self._seconds:g} seconds.")
        except BaseException as error:  # The user's code can raise anything, such as SystemExit.
            return ToolResult.error(str(error) or type(error).__name__)
        if len(text) > LONGEST_RESULT:
            text = f"{text[:LONGEST_RESULT]}\n[{len(text) - LONGEST_RESULT:,} more characters are left out]"
        return ToolResult(text)

    def finish(self, place: str) -> Ending:
        reward = None
        if hasattr(self._environment, "get_reward"):
            reward = self._required(f"at {place}, get_reward", self._environment.get_reward, {})
            try:
                reward = None if reward is None else float(reward)
            except (TypeError, ValueError):
                raise RewardError(f"--environment: at {place}, get_reward returned no number.") from None
        attributes = {}
        for name, value in getattr(self._environment, "__dict__", {}).items():
            with suppress(Exception):  # A client or a file stays here.
                attributes[name] = pickle.dumps(value)
        return Ending(reward, attributes)

    # Calling the user's code

    def _create_environment(self) -> None:
        if not self._factory:
            return
        self._environment = self._required("creating it without arguments", self._factory, {})
        if not callable(getattr(self._environment, "reset", None)):
            raise UsageError("--environment needs a method reset(self, **row). docs/agents.md has an example.")
        for name, _ in inspect.getmembers(type(self._environment), inspect.isfunction):
            if not name.startswith("_") and name not in NOT_TOOLS:
                self._offered.append(getattr(self._environment, name))

    def _required(self, what: str, function: Function, arguments: dict[str, Any]) -> Any:
        """The model is not to blame for a failure here."""
        try:
            return self._timed(function, arguments)
        except _TimedOut:
            raise RewardError(f"--environment: {what} took over {self._seconds:g} s. Raise --tool_timeout.") from None
        except BaseException as error:
            raise RewardError(f"--environment: {what} raised {type(error).__name__}: {first_line(error)}") from None

    def _timed(self, function: Function, arguments: dict[str, Any]) -> Any:
        timer = threading.Timer(self._seconds, signal.pthread_kill, (threading.get_ident(), TIMEOUT_SIGNAL))
        timer.start()
        try:
            result = function(**arguments)
            if inspect.isawaitable(result):
                return self._awaited(result)
            return result
        finally:
            timer.cancel()
            timer.join()

    def _awaited(self, awaitable: Any) -> Any:
        task = asyncio.ensure_future(awaitable, loop=self._loop)
        try:
            return self._loop.run_until_complete(task)
        finally:
            task.cancel()  # After a timeout it must not go on during the next call.
