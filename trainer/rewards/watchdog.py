"""Interrupt a user's function that takes too long, or that is running when the command must stop."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from trainer import console
from trainer.errors import UsageError
from trainer.signals import log_termination

# People's functions use SIGALRM themselves, and for that they must run on the main thread.
SIGNAL = signal.SIGRTMIN
POLL_SECONDS, GRACE_SECONDS = 0.1, 10


class Interrupted(BaseException):
    """Not an Exception, so that the function's own `except Exception` lets it through."""


@contextmanager
def watching(seconds: float, is_stopping: Callable[[], bool], last_words: str) -> Iterator[None]:
    """Raise Interrupted in the body. If the body keeps running all the same, exit with `last_words`."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    done, deadline, is_running = threading.Event(), time.monotonic() + seconds, True
    was_interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal was_interrupted
        if is_running:
            was_interrupted = True
            raise Interrupted

    def watch(main_thread: int) -> None:
        while not done.wait(POLL_SECONDS):
            if time.monotonic() > deadline + GRACE_SECONDS:
                console.warn(f"error: {last_words}")
                log_termination(console.redact(last_words))
                os._exit(UsageError.exit_code)
            if time.monotonic() > deadline or is_stopping():
                signal.pthread_kill(main_thread, SIGNAL)

    previous = signal.signal(SIGNAL, interrupt)
    watcher = threading.Thread(target=watch, args=(threading.get_ident(),), daemon=True)
    watcher.start()
    try:
        yield
    finally:
        is_running = False
        done.set()
        watcher.join()
        signal.signal(SIGNAL, previous)
    if was_interrupted:  # A bare `except:` caught it, so the result is not the function's own.
        raise Interrupted
