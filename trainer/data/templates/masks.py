"""Render a conversation, and find the characters that the assistant writes."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from trainer.data.formats.messages import Chat, Message
from trainer.data.readers.rows import BadRowError
from trainer.data.templates import marks, reasoning
from trainer.data.templates.chat_template import ChatTemplate
from trainer.data.templates.marks import Anchor

Span = tuple[int, int]
TOOLS_FIX = "Use a --chat_template that supports tools, such as qwen2_5"


class Rendered(NamedTuple):
    text: str
    completions: list[Span]  # Each from the end of the generation prompt through the end-of-turn token.
    events: list[str]  # Keys of `counts.LABELS`.
    prompt_texts: Sequence[Span] = ()  # The row's own text before the last completion, in the order to cut it.
    earlier: Sequence["Rendered"] = ()  # For the completions that need another context than the last one's.
    trained_elsewhere: Sequence[Span] = ()  # Where `text` has those completions, as history.
    images: Sequence[tuple[int, int]] = ()  # Once expanded: each one's id, and the tokens that the tower fills.


class Trace:
    """A conversation's render, and where each of its messages went. An `index` is a message's."""

    def __init__(self, template: ChatTemplate, chat: Chat) -> None:
        self.template = template
        self.messages = chat.messages
        self.tools = chat.tools
        self.text = template.render(chat.messages, chat.tools)
        # For each message, the anchors in its turn. Empty if the render has none of its text.
        self.anchors = self._anchors_of_plain_chat() or _anchors_by_turn(self._marked[1], self.messages)

    def up_to(self, index: int) -> "Trace":
        """The trace of the conversation that ends with this message."""
        return Trace(self.template, Chat(self.messages[: index + 1], self.tools))

    # Locating the messages

    def _anchors_of_plain_chat(self) -> list[list[Anchor]] | None:
        """Saves the render with marks, if this one is the messages' texts between what the template usually writes."""
        if self.tools or not all(map(_is_only_text, self.messages)):
            return None
        gaps = self.template.plain_gaps(tuple([message["role"] for message in self.messages]))
        if not gaps:
            return None
        anchors = []
        end = 0
        for index, (message, gap) in enumerate(zip(self.messages, gaps, strict=False)):
            if not self.text.startswith(gap + message["content"], end):
                return None
            start = end + len(gap)
            end = start + len(message["content"])
            anchors.append([Anchor(start, index, marks.CONTENT), Anchor(end, index, marks.CONTENT)])
        return anchors if self.text[end:] == gaps[-1] else None

    @cached_property
    def _marked(self) -> tuple[list[Message], list[Anchor]]:
        """The messages with marks, and where those went."""
        for marked in _markings(self.messages):
            try:
                text, anchors = marks.remove(self.template.render(marked, self.tools))
            except BadRowError:
                continue
            if text == self.text:
                return marked, anchors
        raise BadRowError(
            "no loss mask can be established, because the chat template rewrites or inspects this row's text. "
            "Use a --chat_template that writes messages as they are"
        )

    # Where a turn starts and ends

    def anchor_before(self, index: int) -> Anchor | None:
        for earlier in reversed(range(index)):
            if self.anchors[earlier]:
                return self.anchors[earlier][-1]
        return None

    def follows_user(self, index: int) -> bool:
        """Whether the previous message is a user's, and is in the render."""
        return index > 0 and bool(self.anchors[index - 1]) and self.messages[index - 1]["role"] == "user"

    def span(self, index: int) -> Span:
        return self.start(index), self.end(index)

    def start(self, index: int) -> int:
        """Where the model starts to write this assistant's turn."""
        before = self.anchor_before(index)
        gap_start = before.offset if before else 0
        gap = self.text[gap_start : self.anchors[index][0].offset]
        expected = self._expected_gap(index, before)
        if expected and gap.startswith(expected):
            return gap_start + len(expected)
        length = len(self.template.common_prefix(expected, gap))
        header = self.template.role_header
        if header.strip() and header in gap:
            length = max(length, gap.rindex(header) + len(header))
        elif not expected and gap.strip():
            raise BadRowError("no loss mask can be established: the chat template doesn't show where an answer starts")
        return gap_start + length

    def _expected_gap(self, index: int, before: Anchor | None) -> str:
        """What a generation prompt for this turn has after the previous message's text. Empty if unknown."""
        context = self._marked[0][:index]
        if self.follows_user(index):
            return self.template.opening
        if self.template.has_generation_prompt and context:
            with suppress(BadRowError):  # Some templates refuse a prompt without a question, as before a greeting.
                return self._text_after(before, context, prompt=True)
        return ""

    def end(self, index: int) -> int:
        return self.end_and_has_stop(index)[0]

    def end_and_has_stop(self, index: int) -> tuple[int, bool]:
        """Where this assistant's turn ends, and whether that is in a control token."""
        template = self.template
        last = self.anchors[index][-1]
        gap = self.text[last.offset : self._offset_after(index)]
        token = _first_occurrence(template.end_tokens, gap)
        if "tool_calls" in self.messages[index]:
            as_last_turn = self._text_after(last, self._marked[0][: index + 1], prompt=False)
            closing = len(template.common_prefix(as_last_turn, gap).rstrip())
            if closing and (not token or gap[closing : token[0]].strip()):  # The call closes with a token of its own.
                return last.offset + closing, bool(template.end_tokens)
        if token:
            return last.offset + token[1], True
        return last.offset + len(template.common_prefix(template.closing, gap)), False

    def _offset_after(self, index: int) -> int:
        """Where the next message's text starts."""
        for later in range(index + 1, len(self.anchors)):
            if self.anchors[later]:
                return self.anchors[later][0].offset
        return len(self.text)

    def _text_after(self, anchor: Anchor | None, marked: list[Message], prompt: bool) -> str:
        """Render only these messages, and return what follows the text of the anchor's message."""
        text, anchors = marks.remove(self.template.render(marked, self.tools, prompt))
        if anchor is None:
            return text
        turn = _anchors_by_turn(anchors, marked)[anchor.message]
        return text[turn[-1].offset :] if turn else ""

    # What the render has

    def shows_reasoning(self, index: int) -> bool:
        return any(anchor.kind == marks.REASONING for anchor in self.anchors[index])

    def shows_text(self, index: int) -> bool:
        """True also if there is no text to show."""
        if any(anchor.kind == marks.CONTENT for anchor in self.anchors[index]):
            return True
        _, answer = reasoning.split(self.messages[index])
        return not answer.strip()

    def drops_reasoning(self, index: int) -> bool:
        return reasoning.is_in(self.messages[index]) and not self.shows_reasoning(index)

    def shows_all(self, index: int) -> bool:
        return bool(self.anchors[index]) and self.shows_text(index) and not self.drops_reasoning(index)

    def prompt_texts(self, limit: int) -> list[Span]:
        """The spans of the messages' own texts up to `limit`, with the system message last."""
        offsets = [[anchor.offset for anchor in turn if anchor.kind == marks.CONTENT] for turn in self.anchors]
        spans = [(edges[0], edges[-1]) for edges in offsets if edges and edges[-1] <= limit]
        if self.messages[0]["role"] == "system" and offsets[0]:
            return spans[1:] + spans[:1]
        return spans


def render_at_once(template: ChatTemplate, chat: Chat, with_prompt_texts: bool = False) -> Rendered:
    """One render of the whole conversation, whatever it leaves out. For runs that keep `Legacy.FIRST_READER`."""
    events: list[str] = []
    trace = Trace(template, Chat(fold_system(template, chat.messages, events), chat.tools))
    events += check_messages_shown(trace)
    if chat.tools and not template.shows_tools:
        events.append("tools_dropped")
    completions = []
    for index, message in enumerate(trace.messages):
        if message["role"] != "assistant" or message.get("weight") == 0:
            continue
        if not trace.anchors[index]:
            events.append("empty_turn")
            continue
        start = trace.start(index)
        end, has_stop = trace.end_and_has_stop(index)
        completions.append((start, end))
        if not has_stop:
            events.append("no_stop")
    prompt_texts = trace.prompt_texts(completions[-1][0]) if with_prompt_texts and completions else ()
    return Rendered(trace.text, completions, events, prompt_texts)


def fold_system(template: ChatTemplate, messages: list[Message], events: list[str]) -> list[Message]:
    """If the template takes no system message, put its text before the first question."""
    if template.takes_system or messages[0]["role"] != "system":
        return messages
    events.append("system_folded")
    system, *rest = messages
    if rest and rest[0]["role"] == "user":
        joined = "\n\n".join(filter(None, (system["content"], rest[0]["content"])))
        return [rest[0] | {"content": joined}, *rest[1:]]
    return [system | {"role": "user"}, *rest]


def check_messages_shown(trace: Trace) -> list[str]:
    """Refuse a render that lacks a message. Dropped reasoning, or text beside a call, is only returned as an event."""
    events = []
    for index, (message, anchors) in enumerate(zip(trace.messages, trace.anchors, strict=True)):
        role = message["role"]
        text = message["content"]
        if "tool_calls" in message:
            _check_calls_shown(len(message["tool_calls"]), anchors)
        if role == "assistant":
            text = text.rpartition(reasoning.CLOSE)[2]
            if trace.drops_reasoning(index):
                events.append("reasoning_dropped")
        is_shown = marks.CONTENT in [anchor.kind for anchor in anchors]
        if is_shown or not text.strip() or (role == "system" and index == 0):
            continue
        if "tool_calls" in message:
            events.append("text_dropped")
        elif role == "tool":
            raise BadRowError(f"the chat template drops its tool results. {TOOLS_FIX}")
        else:
            raise BadRowError(
                f"the chat template drops or moves message {index + 1} ({role}). Use another --chat_template"
            )
    return events


def _check_calls_shown(count: int, anchors: list[Anchor]) -> None:
    shown = len({anchor.call for anchor in anchors if anchor.kind == marks.CALL_NAME})
    if not shown:
        raise BadRowError(f"the chat template drops its tool calls. {TOOLS_FIX}")
    if shown < count:
        raise BadRowError(
            f"the chat template drops {count - shown} of the {count} tool calls in one turn. Put each call in a "
            "turn of its own, followed by its result, or use a --chat_template that writes them all, such as qwen2_5"
        )


def _is_only_text(message: Message) -> bool:
    content = message["content"]
    has_other_fields = len(message) != (3 if "weight" in message else 2)
    return not has_other_fields and bool(content) and content == content.strip() and reasoning.CLOSE not in content


def _markings(messages: list[Message]) -> Iterator[list[Message]]:
    """First with all marks. Then with none in system messages and arguments, which some templates inspect."""
    yield marks.add(messages)
    marked = marks.add(messages, in_arguments=False)
    yield [message if message["role"] == "system" else marked[index] for index, message in enumerate(messages)]


def _anchors_by_turn(anchors: list[Anchor], messages: list[Message]) -> list[list[Anchor]]:
    """Each message's anchors within its own turn. A tool's name is often echoed later, beside its result."""
    turns: list[list[Anchor]] = [[] for _ in messages]
    name_anchors_left = [[2] * len(message.get("tool_calls", ())) for message in messages]
    latest_message = 0
    for anchor in anchors:
        if anchor.kind == marks.CALL_NAME:
            name_anchors_left[anchor.message][anchor.call] -= 1
            if name_anchors_left[anchor.message][anchor.call] < 0:
                continue
        if anchor.message >= latest_message:
            turns[anchor.message].append(anchor)
            latest_message = anchor.message
    return turns


def _first_occurrence(tokens: list[str], text: str) -> Span | None:
    spans = []
    for token in tokens:
        start = text.find(token)
        if start >= 0:
            spans.append((start, start + len(token)))
    return min(spans, default=None)
