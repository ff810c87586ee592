"""The turns of some episodes: read each turn's calls, run them, and give back the tokens of their results."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from multiprocessing import connection
from typing import Any, Self

from trainer.agents.call_format import Call, CallFormat
from trainer.agents.host import Ending, ToolResult
from trainer.agents.toolbox import LostHostError, RemoteHost, Toolbox
from trainer.data.formats.messages import Message
from trainer.data.templates.formatter import Formatter
from trainer.errors import RewardError
from trainer.rewards import parsing
from trainer.rewards.calls import LARGEST_SCORE, EnvironmentState, RewardInput

POLL_SECONDS = 0.002  # Other ranks may be waiting for this one between two tokens.
# In place of a tool's name. The model's own inventions must not become the names of metrics.
UNKNOWN = "unknown_tool"
MALFORMED = "malformed_call"


@dataclass
class Episode:
    row: RewardInput
    seed: int
    messages: list[Message] = field(default_factory=list)  # After the prompt.
    calls: list[tuple[str, bool]] = field(default_factory=list)  # Each one's tool, and whether it failed.
    is_over: bool = False  # Its last turn called no tool.
    ending: Ending = field(default_factory=lambda: Ending(None, {}))
    opened: str = ""  # The marker of reasoning that the template has begun for the next turn.
    host: RemoteHost | None = None
    is_lost: bool = False  # Its environment has crashed.
    waiting: deque[Call] = field(default_factory=deque)  # This turn's calls. The first is running.
    results: list[Message] = field(default_factory=list)  # Of this turn.

    @property
    def turns(self) -> int:
        return sum(message["role"] == "assistant" for message in self.messages)


class Episodes:
    """Implements `generation.requests.Turns`. An episode's calls run in order, and beside all other episodes'."""

    def __init__(
        self,
        toolbox: Toolbox,
        formatter: Formatter,
        text_of: Callable[[Sequence[int]], str],
        keep_waiting: Callable[[], None] = lambda: None,
    ) -> None:
        """`text_of` decodes a turn as a reward gets it. `keep_waiting` may raise, to stop."""
        self.all: list[Episode] = []
        self._toolbox = toolbox
        self._formatter = formatter
        self._format = CallFormat(formatter)
        self._text_of = text_of
        self._keep_waiting = keep_waiting
        self._running: set[int] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def close(self) -> None:
        for episode in self.all:
            if episode.host:
                episode.host.close()
        self.all = []

    def begin(self, episodes: list[Episode]) -> list[str]:
        """Return what each one's environment adds to its prompt."""
        self.all = episodes
        if not self._toolbox.code.environment:
            return [""] * len(episodes)
        for episode in episodes:
            self._start_host(episode)
        try:
            return [self._required(episode, "reset") for episode in episodes]
        except RewardError:
            self.close()
            raise

    def note_prompt(self, number: int, ids: Sequence[int]) -> None:
        self.all[number].opened = parsing.marker_after(ids, self._formatter.decode)

    def end_turn(self, number: int, ids: Sequence[int], stopped: bool) -> bool:
        episode = self.all[number]
        turn = self._format.parse(ids, self._toolbox.definitions.schemas, episode.opened) if stopped else None
        if turn and turn.calls:
            calls = [{"type": "function", "function": call["function"]} for call in turn.calls]
            episode.messages.append({"role": "assistant", "content": turn.content, "tool_calls": calls})
        else:
            episode.messages.append({"role": "assistant", "content": self._text_of(ids)})
        episode.is_over = bool(turn and not (turn.calls or turn.is_malformed))
        if not turn or episode.is_over or episode.turns >= self._toolbox.max_turns:
            return False
        episode.waiting = deque(turn.calls)
        episode.results = []
        if turn.is_malformed:
            _add_result(episode, MALFORMED, ToolResult.error("The tool call is malformed, and can't be read."))
        self._send_next(episode)
        self._running.add(number)
        return True

    def results(self, may_wait: bool) -> dict[int, list[int]]:
        busy = [episode for number in self._running if (episode := self.all[number]).waiting and episode.host]
        if may_wait and len(busy) == len(self._running):
            connection.wait([episode.host.connection for episode in busy if episode.host], POLL_SECONDS)
        for episode in busy:
            if episode.host and episode.host.is_ready():
                self._receive(episode, episode.host)
        tokens = {}
        for number in sorted(self._running):
            episode = self.all[number]
            if not episode.waiting:
                self._running.remove(number)
                episode.messages += episode.results
                tokens[number] = self._format.result_ids(episode.results)
                self.note_prompt(number, tokens[number])
        return tokens

    def finish(self) -> list[RewardInput]:
        """Each episode's row with its conversation, for the rewards. The tokens are still to be added."""
        environment = self._toolbox.code.environment
        with_environment = [episode for episode in self.all if environment and episode.host]
        for episode in with_environment:
            assert episode.host
            episode.host.send("finish", episode.row.place)
        for episode in with_environment:
            episode.ending = self._required(episode, "get_reward")
            if not math.isfinite(reward := episode.ending.reward or 0) or abs(reward) >= LARGEST_SCORE:
                raise RewardError(f"--environment: at {episode.row.place}, get_reward returned {reward}. Fix it.")
        return [
            episode.row._replace(
                text=next(each["content"] for each in reversed(episode.messages) if each["role"] == "assistant"),
                finished=episode.is_over
                and not parsing.unclosed_marker(episode.opened + episode.messages[-1]["content"]),
                messages=episode.messages,
                tool_calls=episode.calls,
                environment=EnvironmentState(environment, *episode.ending) if environment else None,
            )
            for episode in self.all
        ]

    # The hosts

    def _start_host(self, episode: Episode) -> None:
        episode.host = self._toolbox.new_host()
        row = episode.row
        episode.host.send("reset", {"prompt": row.prompt} | row.columns, row.place, episode.seed)

    def _required(self, episode: Episode, method: str) -> Any:
        assert episode.host
        while not episode.host.is_ready(POLL_SECONDS):
            self._keep_waiting()
        try:
            return episode.host.receive()
        except LostHostError as error:
            raise RewardError(f"--environment: at {episode.row.place}, {method} {error}. Fix it.") from None

    def _send_next(self, episode: Episode) -> None:
        """Start the first waiting call that can run."""
        while episode.waiting:
            function = episode.waiting[0]["function"]
            if function["name"] not in self._toolbox.names:
                problem = f"There is no such tool. The tools are: {', '.join(self._toolbox.names)}."
                _add_result(episode, UNKNOWN, ToolResult.error(problem))
            elif episode.is_lost:
                _add_result(episode, function["name"], ToolResult.error("The environment has crashed."))
            else:
                if not episode.host:
                    self._start_host(episode)
                    self._required(episode, "starting")
                assert episode.host
                episode.host.send("call", function["name"], function["arguments"])
                return
            episode.waiting.popleft()

    def _receive(self, episode: Episode, host: RemoteHost) -> None:
        name = episode.waiting.popleft()["function"]["name"]
        try:
            result = host.receive()
        except LostHostError as error:
            result = ToolResult.error(f"{name} {error}.")
            episode.host = None
            episode.is_lost = bool(self._toolbox.code.environment)
        _add_result(episode, name, result)
        self._send_next(episode)


def _add_result(episode: Episode, name: str, result: ToolResult) -> None:
    episode.results.append({"role": "tool", "name": name, "content": result.text})
    episode.calls.append((name, result.is_error))
