"""A chat template. Its turn delimiters are found by rendering a few probe conversations."""

import json
import re
from collections.abc import Iterable
from datetime import date, datetime, time
from functools import lru_cache
from typing import Any

from trainer.data import marks
from trainer.data.messages import REASONING_KEYS, Message
from trainer.data.rows import BadRowError
from trainer.errors import UsageError, first_line

TAG = r"<[^<>\s]{1,60}>|\[/?[A-Z_]{2,30}\]"
PROBE = [{"role": role, "content": f"probe {role}"} for role in ("user", "assistant") * 2]
PROBE_TOOL = {
    "type": "function",
    "function": {"name": "probe_tool", "description": "A probe.", "parameters": {"type": "object", "properties": {}}},
}


@lru_cache
def _compile(source: str) -> Any:
    """Compile in transformers' Jinja sandbox. Its public renderer can't be used: it has no way to pin the date."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    template = _compile_jinja_template("").environment.from_string(source)
    template.globals = dict(template.globals)  # Each render copies them, and a ChainMap is slow to copy.
    return template


class ChatTemplate:
    """After construction:

    `opening` lies between a user's text and the first character that the model must write.
    `stops` are the strings that end an answer; where there are none, `closing` follows each answer.
    """

    def __init__(
        self,
        sources: dict[str, str],
        variables: dict[str, Any],
        controls: Iterable[str],
        today: date,
        kwargs: dict[str, Any] | None = None,
    ) -> None:
        try:
            self._compiled = {name: _compile(source) for name, source in sources.items()}
        except Exception as error:
            line = f", line {error.lineno}" if hasattr(error, "lineno") else ""
            raise UsageError(f"The chat template is not valid Jinja{line}: {first_line(error)}") from None
        self._variables: dict[str, Any] = {
            **variables,
            "documents": None,
            "strftime_now": datetime.combine(today, time()).strftime,
            **(kwargs or {}),
        }
        source = "".join(sources.values()) + "".join(map(str, variables.values()))
        used = sorted((token for token in controls if token.strip() and token in source), key=len, reverse=True)
        self._control = re.compile("|".join([*map(re.escape, used), TAG]))
        self._unit = re.compile(f"{self._control.pattern}|\\w+|.", re.DOTALL)
        self._words = set(re.findall(r"\w+", "".join(sources.values()))) - {
            "messages",
            "tools",
            "add_generation_prompt",
        }
        self._needs_parts = False
        self._learn_turns()
        self.takes_system = self._shows([{"role": "system", "content": "probe system"}, *PROBE], None, "probe system")
        self.shows_tools = self._shows(PROBE, [PROBE_TOOL], "probe_tool")

    def render(self, messages: list[Message], tools: list[dict[str, Any]] | None = None, prompt: bool = False) -> str:
        template = self._compiled.get("tool_use" if tools else "default") or self._compiled["default"]
        failure: Exception | None = None
        for arguments_as_text in (False, True):  # Most templates take an object, and a few insist on JSON text.
            try:
                shown = [self._show(message, arguments_as_text) for message in messages]
                return template.render(self._variables, messages=shown, tools=tools, add_generation_prompt=prompt)
            except Exception as error:
                failure = failure or error
        assert failure
        raise BadRowError(
            f"the chat template refuses it ({first_line(failure)}). Correct it, or use another --chat_template"
        )

    def reads(self, variable: str) -> bool:
        """Whether a `chat_template_kwargs` entry of this name can have an effect."""
        return variable in self._words

    def _show(self, message: Message, arguments_as_text: bool) -> Message:
        if len(message) == 2 and not self._needs_parts:
            return message
        shown = {key: value for key, value in message.items() if key != "weight"}
        if "reasoning" in shown:
            shown |= dict.fromkeys(REASONING_KEYS, shown["reasoning"])
        if self._needs_parts:
            shown["content"] = [{"type": "text", "text": shown["content"]}]
        if arguments_as_text and "tool_calls" in shown:
            shown["tool_calls"] = [_with_text_arguments(call) for call in shown["tool_calls"]]
        return shown

    def common(self, first: str, second: str) -> str:
        """Return the longest common prefix that splits no word and no control token."""
        length = 0
        for left, right in zip(self._unit.finditer(first), self._unit.finditer(second), strict=False):
            if left[0] != right[0]:
                break
            length = left.end()
        return first[:length]

    def _shows(self, messages: list[Message], tools: list[dict[str, Any]] | None, text: str) -> bool:
        try:
            return text in self.render(messages, tools)
        except BadRowError:
            return False

    def _gaps(self, count: int, prompt: bool = False) -> list[str]:
        """Return the template's own text after each of the first `count` probe messages."""
        text, anchors = marks.untag(self.render(marks.tag(PROBE[:count]), prompt=prompt))
        in_order = [anchor.message for anchor in anchors] == [index for index in range(count) for _ in range(2)]
        # The second test catches a template that prints a list of parts verbatim.
        if not in_order or "'type': 'text'" in text:
            raise BadRowError("it doesn't write each message of a plain chat once and in order")
        edges = [anchor.at for anchor in anchors[1:]] + [len(text)]
        return [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]

    def _learn_turns(self) -> None:
        try:
            gaps = self._gaps(4)
        except BadRowError as error:
            self._needs_parts = True
            try:
                gaps = self._gaps(4)
            except BadRowError:
                cause = str(error).removesuffix(". Correct it, or use another --chat_template")
                raise UsageError(f"No loss mask can be established: {cause}. Use another --chat_template.") from None
        first_opening, between, last_opening, ending = gaps
        try:
            (unasked,), (asked,) = self._gaps(1), self._gaps(1, prompt=True)
        except BadRowError:
            unasked = asked = ""
        usual = self.common(first_opening, last_opening)
        # A template may ignore add_generation_prompt, by always writing the header or by never writing it.
        self.prompts = asked != unasked or (bool(usual) and asked.startswith(usual))
        self.opening = asked if self.prompts else usual
        # What a prompt then lacks. A last space belongs to the answer's first token.
        self.unprompted = "" if self.prompts else usual[len(self.common(usual, asked)) :].rstrip(" ")
        self.header = usual[len(self.common(usual, between)) :]
        if asked == unasked and self.prompts and (header := self._after_first_control(asked)):
            ending = ending.removesuffix(header)
        self.closing = self.common(between, ending)
        self.stops = self._control.findall(self.closing)[-1:]
        if not self.stops:
            # The last turn ends differently from the others, or a turn runs straight into the next one's header.
            controls = self._control.findall(between)
            self.stops = self._control.findall(ending)[:1] + (controls[:1] if len(controls) > 1 else [])
        eos = self._variables.get("eos_token")
        if eos and eos in self.closing:
            self.stops = [eos]

    def _after_first_control(self, text: str) -> str:
        control = self._control.search(text)
        return text[control.end() :] if control else ""


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return {**call, "function": {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False)}}
