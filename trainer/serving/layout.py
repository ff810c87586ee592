"""A prompt format as plain data: the text that it writes around each message, found by rendering probe chats."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from trainer.data.messages import Message
from trainer.data.rows import BadRowError
from trainer.errors import UsageError
from trainer.serving.prompt_format import assistant, system, user

SYSTEM = "Probe0system0probe"
TURN = re.compile(r"Probe0turn\d+0probe")


class Gaps(NamedTuple):
    """Each may hold `SYSTEM`, which stands for the system message."""

    before_only: str  # Before the user's turn, if it is the only one.
    before_first: str
    before_answer: str
    before_next: str
    before_last: str
    after_last: str


@dataclass(frozen=True)
class Layout:
    with_system: Gaps
    without_system: Gaps
    keeps_history: bool

    def render(self, messages: list[Message]) -> str:
        """For a chat whose turns alternate, and end with the user's."""
        own_system = messages[0]["content"] if messages[0]["role"] == "system" else ""
        gaps = Gaps(
            *(gap.replace(SYSTEM, own_system) for gap in (self.with_system if own_system else self.without_system))
        )
        turns = [message["content"] for message in messages if message["role"] != "system"]
        if len(turns) == 1 or not self.keeps_history:
            return gaps.before_only + turns[-1] + gaps.after_last
        between = [gaps.before_answer, gaps.before_next] * (len(turns) // 2)
        before = [gaps.before_first, *between[:-1], gaps.before_last]
        return "".join(gap + turn for gap, turn in zip(before, turns, strict=True)) + gaps.after_last


def probe(turns: int, has_system: bool = False) -> list[Message]:
    chat = [(assistant if at % 2 else user)(f"Probe0turn{at}0probe") for at in range(turns)]
    return [system(SYSTEM)] * has_system + chat


def of(render: Callable[[list[Message]], str], keeps_history: bool) -> Layout:
    def split(turns: int, has_system: bool) -> list[str]:
        try:
            gaps = TURN.split(render(probe(turns, has_system)))
        except BadRowError as error:
            raise UsageError(f"No Modelfile can be written for a plain chat: {error}.") from None
        if len(gaps) != turns + 1:
            raise UsageError("No Modelfile can be written: the template doesn't write each turn exactly once.")
        return gaps

    def gaps(has_system: bool) -> Gaps:
        before_only, after_last = split(1, has_system)
        first, answer, following, _, last, _ = split(5, has_system) if keeps_history else [""] * 6
        return Gaps(before_only, first, answer, following, last, after_last)

    return Layout(gaps(True), gaps(False), keeps_history)


def is_plain(messages: list[Message]) -> bool:
    """Whether it is a chat of texts alone, in which the user speaks first and last and the turns alternate."""
    roles = [message["role"] for message in messages]
    roles = roles[roles[:1] == ["system"] :]
    has_only_text = all(message.keys() == {"role", "content"} and message["content"] for message in messages)
    return has_only_text and roles == ["user", "assistant"] * (len(roles) // 2) + ["user"]
