"""Requests to one OpenAI-compatible server, through the `openai` library: its key, its rate limit, and retries."""

import asyncio
import json
import os
import random
import time
from collections.abc import AsyncIterator, Coroutine, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, Self, TypeVar

import openai

from trainer.errors import CommandError, UsageError, first_line
from trainer.runtime import console
from trainer.settings.groups.endpoints import OPENAI_KEY, is_openai

T = TypeVar("T")
TIMEOUT = "TUNECRATE_ENDPOINT_TIMEOUT"
DEFAULT_TIMEOUT = 600
ATTEMPTS = 8
FIRST_PAUSE = 0.25  # Seconds. It doubles with each attempt.
LONGEST_PAUSE = 60
RATE_LIMIT_PATIENCE = 600  # Seconds without any answer.
UNAVAILABLE = (502, 503)
WRONG_SETUP = (401, 402, 403, 404, 405)
# The library adds the user's OpenAI organization, and any headers from their environment.
PLAIN_HEADERS = ("host", "accept", "accept-encoding", "connection", "content-type", "content-length", "user-agent")
GOES_ON = "The answers so far are kept, and the same command goes on."


class RequestError(Exception):
    """This request has failed for good. Others may still succeed."""

    def __init__(self, problem: str, may_pass_later: bool) -> None:
        super().__init__(console.excerpt(console.redact(problem), 300))
        self.may_pass_later = may_pass_later


def read_key(variable: str | None) -> str | None:
    if not variable:
        return None
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable() and key):
        subject = variable if variable == OPENAI_KEY else "The variable that --api_key_env names"  # It may be a key.
        raise UsageError(f"{subject} holds no key. Export the key in it; with Docker, also add -e and its name.")
    console.FORMER_SECRETS[key] = variable
    return key


@asynccontextmanager
async def running(coroutines: Iterable[Coroutine[Any, Any, T]]) -> AsyncIterator[list[asyncio.Task[T]]]:
    """Tasks that end with the block. A TaskGroup would wrap our errors in a group."""
    tasks = list(map(asyncio.create_task, coroutines))
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class Connection:
    """It belongs to one event loop."""

    def __init__(self, url: str, key: str | None) -> None:
        self.url = url
        self._key = key
        self._paused_until = 0.0  # A rate limit holds back all requests.
        self._last_answer = time.monotonic()
        hooks = {} if is_openai(url) else {"request": [self._keep_plain_headers]}
        self._client = openai.AsyncOpenAI(
            base_url=url,
            api_key=key or "none",
            max_retries=0,
            timeout=float(os.environ.get(TIMEOUT) or DEFAULT_TIMEOUT),
            # A redirect would take the rows to a server that the user didn't name.
            http_client=openai.DefaultAsyncHttpxClient(follow_redirects=False, event_hooks=hooks),
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_error: object) -> None:
        await self._client.close()

    async def _keep_plain_headers(self, request: Any) -> None:
        for name in set(request.headers) - set(PLAIN_HEADERS):
            del request.headers[name]
        if self._key:
            request.headers["authorization"] = f"Bearer {self._key}"

    async def post(self, route: str, body: Mapping[str, object], is_json: bool = True) -> Any:
        """The response's JSON. A server that is down or refuses us ends the command."""
        attempt = 0
        while True:
            while (pause := self._paused_until - time.monotonic()) > 0:
                await asyncio.sleep(pause)
            try:
                text = await self._client.post(route, body=body, cast_to=str)
                self._last_answer = time.monotonic()
                return json.loads(text) if is_json else text
            except openai.RateLimitError as error:
                self._slow_down(error)
            except (openai.APIError, ValueError) as error:
                attempt += 1
                self._give_up_if_due(error, is_last=attempt == ATTEMPTS)
                await asyncio.sleep(FIRST_PAUSE * 2 ** (attempt - 1) * random.uniform(0.5, 1))

    def _slow_down(self, error: openai.RateLimitError) -> None:
        now = time.monotonic()
        if error.code == "insufficient_quota" or now - self._last_answer > RATE_LIMIT_PATIENCE:
            raise CommandError(f"{self.url} takes no more requests: {_explanation(error)} {GOES_ON}")
        pause = max(FIRST_PAUSE, (now - self._last_answer) / 2)
        with suppress(ValueError, KeyError):
            pause = float(error.response.headers["retry-after"])
        with suppress(ValueError, KeyError):
            pause = float(error.response.headers["retry-after-ms"]) / 1000
        self._paused_until = max(self._paused_until, now + min(LONGEST_PAUSE, pause))

    def _give_up_if_due(self, error: Exception, is_last: bool) -> None:
        status = getattr(error, "status_code", None)
        if status in WRONG_SETUP or (status and 300 <= status < 400):
            raise UsageError(
                f"{self.url} answers {_explanation(error)} Check the URL, which mostly ends in /v1, the model's name "
                f"and the key (--api_key_env). {GOES_ON}"
            )
        if status and status < 500 and status not in (408, 409):
            raise RequestError(f"the endpoint answered {_explanation(error)}", may_pass_later=False)
        if not is_last:
            return
        is_unreachable = type(error) is openai.APIConnectionError or status in UNAVAILABLE
        if is_unreachable:
            raise CommandError(f"{self.url} can't be reached: {_explanation(error)} {GOES_ON}")
        raise RequestError(f"{ATTEMPTS} requests failed: {_explanation(error)}", may_pass_later=True)


def _explanation(error: Exception) -> str:
    if isinstance(error, openai.APIStatusError):
        message = error.body.get("message", error.body) if isinstance(error.body, dict) else error.body
        return f"{error.status_code}: {console.excerpt(str(message or 'no reason'), 200).rstrip('.')}."
    if isinstance(error, ValueError):
        return "the response is no JSON."
    return first_line(error).rstrip(".") + "."
