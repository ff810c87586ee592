"""What such a model is asked, and what it replies."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

from trainer.data.formats.messages import Chat, Message
from trainer.data.templates import reasoning

Outcome = Literal["answered", "failed", "refused", "cut", "empty"]
IsStopping = Callable[[], bool]


def never() -> bool:
    return False


@dataclass(frozen=True)
class ReplyOptions:
    max_tokens: int
    temperature: float = 0
    top_p: float = 1
    seeds: Sequence[int] = ()  # With a temperature: one for each conversation.
    schema: dict[str, Any] | None = None  # Of the JSON that the reply must be.


@dataclass(frozen=True)
class Reply:
    outcome: Outcome
    text: str = ""  # Without any reasoning.
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    problem: str = ""  # Why it is no whole answer.
    may_pass_later: bool = False  # The server failed, and not the request.

    @classmethod
    def of(cls, message: Message, cut_at: int | None = None) -> "Reply":
        """`cut_at` is the limit of tokens, if the reply reached it."""
        thoughts, text = reasoning.split(message)
        reply = cls("answered", text.strip(), thoughts.strip(), message.get("tool_calls", []))
        if cut_at:
            return replace(reply, outcome="cut", problem=f"the answer was cut at {cut_at:,} tokens")
        if reasoning.is_unfinished(message):
            return replace(reply, outcome="cut", problem="the answer ended inside its reasoning")
        if not (reply.text or reply.tool_calls):
            return replace(reply, outcome="empty", problem="the answer is empty")
        return reply

    @property
    def is_whole(self) -> bool:
        return self.outcome == "answered"

    @property
    def shown(self) -> str:
        """The text, and a line of JSON for each tool call."""
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in self.tool_calls]
        return "\n".join(filter(None, [self.text, *calls]))

    @property
    def with_think_tags(self) -> str:
        """As a reward function gets it."""
        opening, closing, _ = reasoning.THINK_TAGS
        return f"{opening}{self.reasoning}{closing}{self.text}" if self.reasoning else self.text

    @property
    def message(self) -> Message:
        optional = {"reasoning": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.text} | {key: value for key, value in optional.items() if value}


class Respondent(Protocol):
    def ask(self, chats: Sequence[Chat], options: ReplyOptions, is_stopping: IsStopping = never) -> list[Reply]:
        """A reply for each conversation. Those end before the assistant's turn."""

    def close(self) -> None:
        """Free its memory. It may still be asked again."""
