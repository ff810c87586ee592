"""A model behind an OpenAI-compatible endpoint. Each reply is logged as it arrives, and never asked for again."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any
from urllib.parse import urlsplit

from trainer.data.formats.messages import Chat
from trainer.data.readers.rows import BadRowError
from trainer.errors import CommandError, Stopped, UsageError
from trainer.respondents import chat_api, connection
from trainer.respondents.base import IsStopping, Reply, ReplyOptions, never
from trainer.respondents.connection import Connection, RequestError
from trainer.respondents.reply_log import ReplyLog
from trainer.runtime import console, processes
from trainer.settings.groups.endpoints import AccessSettings, is_openai
from trainer.storage import files

DEFAULT_TOKENS = 1024  # Of an answer. Nothing says how long this model's are.
ATTEMPTS_IF_EMPTY = 4
MOST_FAILURES_IN_A_ROW = 10  # Then the server is at fault, and not the rows.
SECONDS_BETWEEN_LINES = 10
OPTIONAL = ("temperature", "response_format")  # Some models refuse these, and answer without them.


@dataclass
class Usage:
    """Of the whole job, with its earlier attempts."""

    replies: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    stored_replies: int = 0  # Those that came from the log.

    def add(self, entry: dict[str, Any]) -> None:
        self.replies += 1
        self.prompt_tokens += entry["prompt_tokens"]
        self.completion_tokens += entry["completion_tokens"]

    def __str__(self) -> str:
        return f"{self.replies:,} answers, {self.prompt_tokens:,} prompt and {self.completion_tokens:,} answer tokens"


class Endpoint:
    """Implements `Respondent`. Without `access`, it gives only what is in the log."""

    def __init__(self, url: str, model: str, log: ReplyLog, access: AccessSettings | None) -> None:
        self.url = url
        self.model = model
        self.log = log
        self.usage = Usage()
        self._access = access
        self._key = connection.read_key(access.key_variable(url)) if access else None
        self._refused_options: set[str] = set()
        self._failures_in_a_row = 0
        self._counted: set[str] = set()
        self._shown_at = time.monotonic()

    def ask(self, chats: Sequence[Chat], options: ReplyOptions, is_stopping: IsStopping = never) -> list[Reply]:
        seeds: Sequence[int | None] = options.seeds or [None] * len(chats)
        keys = [self._key_of(chat, options, seed) for chat, seed in zip(chats, seeds, strict=True)]
        replies: dict[str, Reply] = {}
        missing = {}
        for key, chat, seed in zip(keys, chats, seeds, strict=True):
            if entry := self.log.get(key):
                self.usage.stored_replies += key not in self._counted
                replies[key] = self._counted_reply(key, entry)
            else:
                missing[key] = (chat, seed)
        if missing:
            replies |= asyncio.run(self._ask_all(missing, options, is_stopping))
        return [replies[key] for key in keys]

    def close(self) -> None:
        pass

    def _key_of(self, chat: Chat, options: ReplyOptions, seed: int | None) -> str:
        """An image's mark in the text holds its hash."""
        request = [self.url, self.model, chat.messages, chat.tools, chat.template_kwargs, seed]
        return files.fingerprint([*request, options.max_tokens, options.temperature, options.top_p, options.schema])

    def _counted_reply(self, key: str, entry: dict[str, Any]) -> Reply:
        if key not in self._counted:
            self._counted.add(key)
            self.usage.add(entry)
        return Reply(**entry["reply"])

    async def _ask_all(
        self, missing: dict[str, tuple[Chat, int | None]], options: ReplyOptions, is_stopping: IsStopping
    ) -> dict[str, Reply]:
        if not self._access:
            raise UsageError(f"A replay asks no endpoint, and {self.log.path} lacks an answer of {self.model}.")
        replies: dict[str, Reply] = {}
        waiting = iter(missing.items())

        async def work(server: Connection) -> None:
            for key, (chat, seed) in waiting:
                try:
                    entry = await self._ask_one(server, chat, options, seed)
                except RequestError as error:
                    self._count_failure(error)
                    replies[key] = Reply("failed", problem=str(error), may_pass_later=error.may_pass_later)
                else:
                    self._failures_in_a_row = 0
                    self.log.add(key, entry)
                    replies[key] = self._counted_reply(key, entry)

        count = min(len(missing), self._access.concurrency)
        async with (
            Connection(self.url, self._key) as server,
            connection.running(work(server) for _ in range(count)) as workers,
        ):
            await self._watch(set(workers), is_stopping)
        return replies

    async def _watch(self, workers: set[asyncio.Task[None]], is_stopping: IsStopping) -> None:
        while workers:
            finished, workers = await asyncio.wait(workers, timeout=processes.POLL_SECONDS)
            for worker in finished:
                worker.result()
            if is_stopping():
                raise Stopped
            if time.monotonic() - self._shown_at > SECONDS_BETWEEN_LINES:
                self._shown_at = time.monotonic()
                console.say(f"{self.model}  {self.usage}")

    def _count_failure(self, error: RequestError) -> None:
        """A server that has answered nothing yet may be refusing the request's form, and not its row."""
        self._failures_in_a_row += error.may_pass_later or not self.usage.replies
        if self._failures_in_a_row >= MOST_FAILURES_IN_A_ROW:
            raise CommandError(f"{self.url} fails on every row: {error} {connection.GOES_ON}")

    async def _ask_one(self, server: Connection, chat: Chat, options: ReplyOptions, seed: int | None) -> dict[str, Any]:
        body = await asyncio.to_thread(self._body, chat, options, seed)
        prompt_tokens = completion_tokens = 0
        reply: Reply | None
        for _ in range(ATTEMPTS_IF_EMPTY):
            response = await self._post(server, body)
            try:
                reply = chat_api.reply_of(response, options.max_tokens)
                of_prompt, of_completion = chat_api.tokens_of(response)
            except (LookupError, TypeError, AttributeError, ValueError):
                reply = None
                continue
            prompt_tokens += of_prompt
            completion_tokens += of_completion
            if reply.outcome != "empty":
                break
        if not reply:
            raise RequestError(f"the response is no whole chat completion: {response}", may_pass_later=True)
        return {"reply": asdict(reply), "prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}

    async def _post(self, server: Connection, body: dict[str, Any]) -> Any:
        sent = {name: value for name, value in body.items() if name not in self._refused_options}
        try:
            return await server.post("/chat/completions", sent)
        except RequestError as error:
            refused = [name for name in OPTIONAL if name in sent and name in str(error)]
            if error.may_pass_later or not refused or (refused == ["temperature"] and body["temperature"]):
                raise
        if "temperature" in set(refused) - self._refused_options:
            console.notice(f"{self.model} takes no temperature, so it samples as its server chooses.")
        self._refused_options.update(refused)
        return await self._post(server, body)

    def _body(self, chat: Chat, options: ReplyOptions, seed: int | None) -> dict[str, Any]:
        try:
            messages = chat_api.messages_of(chat, getattr(self._access, "max_pixels", None))
        except BadRowError as error:
            raise RequestError(str(error), may_pass_later=False) from None
        is_openais = is_openai(self.url) or str(urlsplit(self.url).hostname).endswith(".azure.com")
        body = {
            "model": self.model,
            "messages": messages,
            "max_completion_tokens" if is_openais else "max_tokens": options.max_tokens,
            "temperature": options.temperature,
            "top_p": options.top_p if options.top_p < 1 else None,
            "seed": seed,
            "tools": chat.tools or None,
            "chat_template_kwargs": chat.template_kwargs or None,
        }
        if options.schema:
            json_schema = {"name": "reply", "strict": True, "schema": options.schema}
            body["response_format"] = {"type": "json_schema", "json_schema": json_schema}
        return {name: value for name, value in body.items() if value is not None}
