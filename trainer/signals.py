"""Stop requests. While there is training to save, a handler only sets a flag."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType

from trainer.errors import Stopped

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)


def log_termination(message: str) -> None:
    """Kubernetes shows this file in the pod's status."""
    path = Path(os.environ.get("TUNECRATE_TERMINATION_LOG", "/dev/termination-log"))
    if path.exists() or "TUNECRATE_TERMINATION_LOG" in os.environ:
        with suppress(OSError):
            path.write_bytes(message.encode(errors="replace")[:4000])


class StopRequest:
    def __init__(self) -> None:
        self.reason: str | None = None
        self.farewell: Path | None = None  # Touched on leaving at once, so that peers know it was no crash.
        self._deferred = False
        self._interrupts = 0

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        self._interrupts += number == signal.SIGINT
        self.reason = signal.Signals(number).name
        if self._deferred and self._interrupts < 2:
            return
        message = f"Stopped at once by {self.reason}. The same command carries on from the last checkpoint, if any.\n"
        with suppress(OSError):
            if self.farewell:
                self.farewell.touch()
        with suppress(OSError):
            os.write(2, message.encode())
        log_termination(message)
        os._exit(Stopped.exit_code)

    def listen(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As `nohup` leaves it.
                    signal.signal(number, self._handle)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    @contextmanager
    def listening(self) -> Iterator["StopRequest"]:
        previous = {number: signal.getsignal(number) for number in STOP_SIGNALS}
        self.listen()
        try:
            yield self
        finally:
            if threading.current_thread() is threading.main_thread():
                for number, handler in previous.items():
                    signal.signal(number, handler)

    def defer(self) -> None:
        """From here on there is work to lose: the caller reads `reason` and ends in its own time."""
        self._deferred = True
