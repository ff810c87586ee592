"""Run a server until a signal comes, and end it with all its children."""

import http.client
import ipaddress
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from trainer.errors import CommandError, UsageError
from trainer.runtime import processes
from trainer.runtime.signals import StopRequest
from trainer.serving import origin_guard

API_KEY = "TUNECRATE_API_KEY"
GRACE_SECONDS = 10


@dataclass(frozen=True)
class Listener:
    host: str  # An IP address.
    port: int
    api_key: str | None

    @classmethod
    def checked(cls, host: str, port: int) -> "Listener":
        """Refuse before any work what the server would refuse after it, and an open door."""
        try:
            address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host.strip("[]"))
        except ValueError:
            raise UsageError(f"--host {host} is no IP address. Give one, such as 127.0.0.1 or 0.0.0.0.") from None
        api_key = os.environ.get(API_KEY, "").strip() or None
        if not (address.is_loopback or api_key):
            raise UsageError(f"On {host}, other machines could use the model. Set {API_KEY} to a key for its clients.")
        if api_key and not (api_key.isascii() and api_key.isprintable() and set(api_key).isdisjoint(' ,"')):
            raise UsageError(f"{API_KEY} must be ASCII, without a space, a comma or a quote.")
        family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
        try:
            socket.create_server((str(address), port), family=family).close()
        except OSError as error:
            reason = os.strerror(error.errno or 0)
            raise UsageError(f"Can't listen on {host}, port {port}: {reason}. Give another --port or --host.") from None
        return cls(str(address), port, api_key)

    @property
    def local_host(self) -> str:
        """Where this machine reaches it."""
        return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)

    @property
    def url(self) -> str:
        return f"http://{f'[{self.local_host}]' if ':' in self.host else self.local_host}:{self.port}/v1"

    def is_ready(self) -> bool:
        connection = http.client.HTTPConnection(self.local_host, self.port, timeout=2)
        with suppress(OSError, http.client.HTTPException), closing(connection):
            connection.request("GET", "/health")
            return connection.getresponse().status == http.HTTPStatus.OK
        return False


@dataclass(frozen=True)
class Server:
    engine: str
    command: list[str]  # Without `--host` and `--port`.
    environment: dict[str, str]  # The key is here, where other users can't read it.
    needs_origin_guard: bool = False

    def run(self, listener: Listener, stop: StopRequest, on_ready: Callable[[], None]) -> None:
        stop.defer()
        if not self.needs_origin_guard:
            self._run_at(listener.host, listener, stop, on_ready)
            return
        with tempfile.TemporaryDirectory() as folder:
            address = Path(folder, "s.sock")
            with origin_guard.forwarding(listener.host, listener.port, address):
                self._run_at(str(address), listener, stop, on_ready)

    def _run_at(self, address: str, listener: Listener, stop: StopRequest, on_ready: Callable[[], None]) -> None:
        process = subprocess.Popen(
            [*self.command, "--host", address, "--port", str(listener.port)],
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=sys.__stderr__,
            preexec_fn=partial(processes.die_with, os.getpid(), signal.SIGTERM),
            start_new_session=True,
        )

        def has_ended() -> bool:
            return bool(stop.reason) or process.poll() is not None

        try:
            processes.wait_until(lambda: has_ended() or listener.is_ready(), interval=0.2)
            if not has_ended():
                on_ready()
                processes.wait_until(has_ended, interval=0.2)
        finally:
            _end_group(process)
        if not stop.reason:
            raise CommandError(f"{self.engine} ended with exit code {process.returncode}. Its messages are above.")


def _end_group(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)
        processes.wait_until(lambda: process.poll() is not None, GRACE_SECONDS)
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
