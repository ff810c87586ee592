"""Read a chat's user turns: from `--turns`, from a pipe, or at a terminal."""

import json
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from trainer.errors import UsageError
from trainer.runtime import console

CLEAR = "/clear"
IMAGE = "/image "
EXITS = ("/exit", "/quit", "/bye")
HELP = ("/help", "/?")
USAGE = (
    f"Ctrl+C stops an answer, {IMAGE}FILE adds an image to the next turn, {CLEAR} forgets the conversation, "
    f"and Ctrl+D or {EXITS[0]} ends the chat."
)
MAX_TURN_BYTES = 1 << 24


def from_json(text: str) -> list[str]:
    with suppress(ValueError, RecursionError):
        turns = json.loads(text)
        if isinstance(turns, list) and turns and all(isinstance(turn, str) and turn.strip() for turn in turns):
            for number, turn in enumerate(turns, 1):
                _require_utf8(turn, number)
            return turns
    raise UsageError('--turns must be a JSON list of texts that are not empty, such as ["Hello", "Go on"].')


def from_pipe() -> Iterator[str]:
    lines = iter(lambda: sys.stdin.buffer.readline(MAX_TURN_BYTES), b"")
    for number, line in enumerate(lines, 1):
        if len(line) == MAX_TURN_BYTES:
            raise UsageError(
                f"Line {number} of the input is over {console.size(MAX_TURN_BYTES)}. Give a turn per line."
            )
        turn = line.decode("utf-8-sig", "surrogateescape").strip()
        _require_utf8(turn, number)
        if turn:
            yield turn


def _require_utf8(turn: str, number: int) -> None:
    try:
        turn.encode()
    except UnicodeEncodeError:
        raise UsageError(f"Turn {number} is not valid UTF-8. Convert the input, for example with iconv.") from None


def from_terminal() -> Iterator[str]:
    import readline  # noqa: F401 (it gives `input` line editing and a history)

    console.say(USAGE)
    while True:
        try:
            with on_ctrl_c(signal.default_int_handler):
                turn = _input("> ").strip()
        except KeyboardInterrupt:
            console.say(f"\nCtrl+D or {EXITS[0]} ends the chat.")
            continue
        except EOFError:
            console.say("")
            return
        if turn in EXITS:
            return
        if turn in HELP:
            console.say(USAGE)
        elif turn:
            yield turn.encode(errors="replace").decode()


def _input(prompt: str) -> str:
    """`input` writes its prompt to stdout, which may be a file of the answers."""
    if sys.stdout.isatty():
        return input(prompt)
    print(prompt, end="", file=sys.stderr, flush=True)
    return input("")


@contextmanager
def on_ctrl_c(handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
