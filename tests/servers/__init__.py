"""Real servers on loopback, for the tests marked `service`, and a stand-in for the hub."""

import json
import os
import shutil
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress


def program(name):
    found = shutil.which(name)
    assert found, f"{name} is not on PATH. docs/development.md says how to install the servers."
    return found


@contextmanager
def running(command, is_ready, seconds=120, **environment):
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(list(map(str, command)), env=os.environ | environment, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + seconds
            while True:
                with suppress(OSError):
                    if is_ready():
                        break
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise AssertionError(f"{command[0]} didn't start: {log.read()[-2000:].decode(errors='replace')}")
                time.sleep(0.1)
            yield process
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
            process.kill()
            process.wait()


def ask(address, **body):
    request = urllib.request.Request(address, json.dumps(body).encode() if body else None)
    request.add_header("Content-Type", "application/json")
    try:
        with urllib.request.urlopen(request, timeout=300) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        raise OSError(f"{address}: {error.read()}") from None
