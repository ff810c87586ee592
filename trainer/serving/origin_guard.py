"""llama-server lets any web page call it. Without a key it therefore listens on a Unix socket, behind this.

A browser names the page in the header `Origin`, and other clients send none.
"""

import re
import shutil
import socket
import socketserver
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

MOST_HEADER_LINES = 200
LONGEST_LINE = 1 << 16
LOCAL_PAGE = re.compile(rb"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?")
REFUSAL = b"HTTP/1.1 403 Forbidden\r\nConnection: close\r\n\r\nFor web pages, serve with TUNECRATE_API_KEY set.\n"


class _Guard(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, host: str, port: int, engine: Path) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.engine = engine
        super().__init__((host, port), _Connection)


class _Connection(socketserver.StreamRequestHandler):
    """It carries one request, so that each one's headers are seen."""

    server: _Guard
    disable_nagle_algorithm = True
    rbufsize = 0

    def handle(self) -> None:
        with suppress(OSError), socket.socket(socket.AF_UNIX) as engine:
            head = self._checked_head()
            if head is None:
                self.wfile.write(REFUSAL)
                return
            engine.connect(str(self.server.engine))
            engine.sendall(head)
            threading.Thread(target=self._send_body, args=(engine,), daemon=True).start()
            shutil.copyfileobj(engine.makefile("rb", buffering=0), self.wfile)

    def _checked_head(self) -> bytes | None:
        lines: list[bytes] = []
        for _ in range(MOST_HEADER_LINES):
            line = self.rfile.readline(LONGEST_LINE)
            if not line.strip():
                return b"".join([*lines, b"Connection: close\r\n\r\n"])
            name, _, value = line.lower().partition(b":")
            if name == b"origin" and not LOCAL_PAGE.fullmatch(value.strip()):
                break
            if name != b"connection":
                lines.append(line)
        return None

    def _send_body(self, engine: socket.socket) -> None:
        with suppress(OSError):
            while block := self.request.recv(LONGEST_LINE):
                engine.sendall(block)
            engine.shutdown(socket.SHUT_WR)  # The client has left, so the engine can stop its answer.


@contextmanager
def forwarding(host: str, port: int, engine: Path) -> Iterator[None]:
    with _Guard(host, port, engine) as guard:
        threading.Thread(target=guard.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            guard.shutdown()
