"""Sample on a vLLM server that has the same base. Only token ids and an adapter's path pass between us."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from trainer.errors import CommandError, UsageError
from trainer.model.generation.requests import Prompt, SampledCompletion, SamplingParams, Turns
from trainer.respondents.connection import Connection, RequestError, running

T = TypeVar("T")
POLL_SECONDS = 0.002
# Otherwise the server takes them from the model's generation config.
PLAIN_SAMPLING = {"top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1, "ignore_eos": True}


@dataclass(frozen=True)
class RemoteSampler:
    url: str
    key: str | None
    adapter: str  # Its name there. The server caches prefixes by name, so new weights need a new one.
    stop_ids: Sequence[int] = ()
    between_tokens: Callable[[], None] = lambda: None

    def load(self, folder: Path) -> None:
        """The server reads the folder itself."""
        body = {"lora_name": self.adapter, "lora_path": str(folder.absolute())}
        try:
            self._run(lambda server: server.post("/load_lora_adapter", body, is_json=False))
        except (RequestError, UsageError) as error:
            raise UsageError(
                f"The server doesn't load the adapter: {error}\nStart vLLM with --enable-lora, a --max-lora-rank that "
                f"is large enough, and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1. It must see {folder} under that path."
            ) from None

    def unload(self) -> None:
        with suppress(RequestError, CommandError):
            self._run(lambda server: server.post("/unload_lora_adapter", {"lora_name": self.adapter}, is_json=False))

    def episodes(
        self, prompts: Sequence[Prompt], sampling: SamplingParams, turns: Turns | None = None
    ) -> list[SampledCompletion]:
        """Each prompt's completions in turn. With `turns`, each goes on as soon as its own tools have answered."""
        if any(token < 0 for prompt in prompts for token in prompt.ids):
            raise UsageError("--sampler_endpoint takes only text. Leave it out for rows with images.")
        seeded = [prompt._replace(seed=(*prompt.seed, copy)) for prompt in prompts for copy in range(sampling.copies)]
        arrived: dict[int, list[int]] = {}

        async def play(server: Connection, number: int, prompt: Prompt) -> SampledCompletion:
            episode = SampledCompletion()
            while True:
                await self._sample_turn(server, prompt, episode, sampling)
                if not (turns and turns.end_turn(number, episode.last_turn, episode.stopped)):
                    return episode
                while number not in arrived:
                    await asyncio.sleep(POLL_SECONDS)
                if not episode.go_on(arrived.pop(number), sampling.max_new_tokens):
                    return episode

        async def play_all(server: Connection) -> list[SampledCompletion]:
            async with running(play(server, *numbered) for numbered in enumerate(seeded)) as tasks:
                while not all(task.done() for task in tasks):
                    await asyncio.wait(tasks, timeout=POLL_SECONDS)
                    self.between_tokens()
                    arrived.update(turns.results(may_wait=False) if turns else {})
                    for task in filter(asyncio.Task.done, tasks):
                        task.result()
                return [task.result() for task in tasks]

        try:
            return self._run(play_all)
        except RequestError as error:
            raise UsageError(f"{self.url} can't sample: {error}") from None

    async def _sample_turn(
        self, server: Connection, prompt: Prompt, episode: SampledCompletion, sampling: SamplingParams
    ) -> None:
        room = sampling.max_new_tokens - len(episode.ids)
        body = {
            "model": self.adapter,
            "prompt": [*prompt.ids, *episode.ids],
            "max_tokens": room,
            "temperature": sampling.temperature,
            "seed": int(np.random.SeedSequence([*prompt.seed, len(episode.given)]).generate_state(1)[0]),
            "stop_token_ids": list(self.stop_ids),
            "logprobs": 0,
            "return_token_ids": True,
        }
        response = await server.post("/completions", body | PLAIN_SAMPLING)
        try:
            (choice,) = response["choices"]
            ids = list(map(int, choice["token_ids"]))
            log_probs = list(map(float, choice["logprobs"]["token_logprobs"]))
            is_whole = 0 < len(ids) == len(log_probs) <= room and all(map(math.isfinite, log_probs))
        except (LookupError, TypeError, ValueError):
            is_whole = False
        if not is_whole:
            raise UsageError(f"{self.url} returns no token ids with their log-probabilities. It must be a vLLM server.")
        episode.ids += ids
        episode.log_probs += log_probs
        episode.entropy -= sum(log_probs)  # An estimate without bias.
        episode.stopped = ids[-1] in self.stop_ids

    def _run(self, work: Callable[[Connection], Awaitable[T]]) -> T:
        async def connected() -> T:
            async with Connection(self.url, self.key) as server:
                return await work(server)

        return asyncio.run(connected())
