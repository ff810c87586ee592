"""A stand-in for an OpenAI-compatible server, on loopback."""

import json
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HANG = object()


def completion(content, finish_reason="stop", **message):
    choice = {"finish_reason": finish_reason, "message": {"role": "assistant", "content": content, **message}}
    return {"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": 3}}


def question(body):
    return body["messages"][-1]["content"]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self._reply(self.server.respond(self.path, None))

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        with server.lock:
            server.requests.append(body)
            server.headers.append({name.lower(): value for name, value in self.headers.items()})
            server.attempts[json.dumps(body)] += 1
            attempt = server.attempts[json.dumps(body)]
            server.in_flight += 1
            server.most_in_flight = max(server.most_in_flight, server.in_flight)
        reply = (
            server.respond(body, attempt) if self.path.endswith("/chat/completions") else server.other(self.path, body)
        )
        with server.lock:
            server.in_flight -= 1
        self._reply(reply)

    def _reply(self, reply):
        if reply is HANG:
            time.sleep(1)
            self.close_connection = True
            return
        status, reply, headers = reply if isinstance(reply, tuple) else (200, reply, {})
        content = json.dumps(completion(reply) if isinstance(reply, str) else reply).encode()
        with suppress(OSError):
            self.send_response(status)
            for name, value in {"content-type": "application/json", "content-length": len(content), **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *_arguments):
        pass


def error(status, message="no", **headers):
    return status, {"error": {"message": message}}, {name.replace("_", "-"): value for name, value in headers.items()}


@contextmanager
def serving(respond, other=None):
    """`respond(body, attempt)` returns the answer's text, a whole response, an `error`, or HANG."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.handle_error = lambda *_: None  # A killed client resets its connections.
    vars(server).update(respond=respond, other=other, requests=[], headers=[], attempts=Counter())
    vars(server).update(lock=threading.Lock(), in_flight=0, most_in_flight=0)
    server.url = f"http://127.0.0.1:{server.server_port}/v1"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
