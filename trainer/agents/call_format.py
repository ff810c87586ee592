"""How a chat template spells tool calls and their results. Probe conversations show it."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from trainer.data.formats.messages import Message
from trainer.data.images import image
from trainer.data.readers.rows import BadRowError
from trainer.data.templates import probes
from trainer.data.templates.escaping import Escaper
from trainer.data.templates.formatter import Formatter
from trainer.errors import UsageError
from trainer.rewards import parsing

Call = dict[str, Any]  # Its `function` has a `name` and `arguments`.
PROBE_VALUES = ("  a probe's \\ value\n", "probe value")  # The second is for a template that can't write the first.
PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": probes.CALL_NAME,
        "description": "A probe.",
        "parameters": {
            "type": "object",
            "properties": {
                "word": {"type": "string", "description": "A word."},
                "count": {"type": "integer", "description": "A count."},
            },
        },
    },
}
FIX = "Choose a model that calls tools, or a --chat_template such as qwen2_5."
# In the form of transformers' response templates, for families that have none yet.
MISTRAL = {
    "start_anchor": "[/INST]",
    "fields": {
        "reasoning_content": {"open": "[THINK]", "close": "[/THINK]", "content": "text"},
        "tool_calls": {
            "open_pattern": r"\[TOOL_CALLS\](?P<name>[^\[\s]+)(\[CALL_ID\]\w+)?\[ARGS\]",
            "close_pattern": r"(?=\[TOOL_CALLS\])|</s>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "</s>", "content": "text"},
    },
}
# TRL's pattern for LFM2 ends a string at a quote or a bracket inside it.
LFM2 = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "reasoning_content": {"open_pattern": r"<think>(?=[\s\S]*</think>)", "close": "</think>", "content": "text"},
        "tool_calls": {
            "open": "<|tool_call_start|>",
            "close": "<|tool_call_end|>",
            "content": "python-call-list",
            "transform_each": True,
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}},
        },
        "content": {"close": "<|im_end|>", "content": "text"},
    },
}


class Turn(NamedTuple):
    content: str
    calls: list[Call]
    is_malformed: bool = False  # It begins a call that can't be read.


def call_of(name: str, arguments: dict[str, Any], number: int = 0) -> Call:
    return {"id": f"call{number:05}", "type": "function", "function": {"name": name, "arguments": arguments}}


class CallFormat:
    def __init__(self, formatter: Formatter) -> None:
        if not formatter.template or formatter.prompt_template is not None:
            raise UsageError(f"Tools need a chat template. {FIX}")
        self._formatter = formatter
        self._template = formatter.template
        self._tokenizer = formatter.tokenizer

    def check(self) -> None:
        """Refuse a template with which no episode could be played."""
        try:
            is_complete = bool(self._template.shows_tools and self._response_template)
            is_complete = is_complete and probes.RESULT_TEXT in self._after_calls([{**probes.RESULT, "name": "tool"}])
        except BadRowError:
            is_complete = False
        if not is_complete:
            raise UsageError(f"The chat template has no tool calls and results that can be read. {FIX}")

    # Calls

    def _turn_text(self, calls: list[Call]) -> str:
        """As a model writes it."""
        template = self._template
        prompt = template.render([probes.QUESTION], [PROBE_TOOL], prompt=True).rpartition(probes.QUESTION_TEXT)[2]
        whole = template.render([probes.QUESTION, probes.CALL | {"tool_calls": calls}], [PROBE_TOOL])
        whole = whole.rpartition(probes.QUESTION_TEXT)[2]
        return parsing.marker_at_end(prompt) + whole.removeprefix(template.common_prefix(whole, prompt))

    @cached_property
    def marker(self) -> str:
        """The text that opens a call. Empty if the template has none."""
        with suppress(BadRowError):
            lead, has_name, _ = self._turn_text([call_of(probes.CALL_NAME, {})]).partition(probes.CALL_NAME)
            lead = parsing.without_reasoning(lead) if has_name else ""
            return self._template.first_control_token(lead) or lead
        return ""

    @cached_property
    def _response_template(self) -> dict[str, Any] | None:
        """The first that reads back what the chat template wrote."""
        for value in PROBE_VALUES:
            call = call_of(probes.CALL_NAME, {"word": value, "count": 7})
            text = self._turn_text([call])
            for candidate in (variant for each in self._candidates() for variant in (_keeping_spaces(each), each)):
                with suppress(ValueError):
                    if [each["function"] for each in _parse(text, candidate, [PROBE_TOOL]).calls] == [call["function"]]:
                        return candidate
        return None

    def _candidates(self) -> Iterator[dict[str, Any]]:
        if of_the_model := getattr(self._tokenizer, "response_template", None):
            yield of_the_model
        yield LFM2
        from trl import chat_template_utils

        for name, value in vars(chat_template_utils).items():
            if name.endswith("_template") and isinstance(value, dict) and "fields" in value:
                yield value
        yield MISTRAL

    def parse(self, ids: Sequence[int], tools: list[Any] | None, opened: str = "") -> Turn:
        """`ids` has the stop token. `opened` is the marker of any reasoning that the prompt has begun."""
        text = opened + self._tokenizer.decode(list(ids))
        begins_a_call = bool(self.marker) and self.marker in parsing.without_reasoning(text)
        turn = Turn("", [])
        with suppress(ValueError):
            turn = _parse(text, self._response_template, tools) if self._response_template else turn
        if not turn.calls:
            return Turn("", [], is_malformed=begins_a_call)
        content = turn.content
        for stop in self._template.stops:
            content = content.removesuffix(stop)
        return turn._replace(content=content.strip())

    # Results

    def _after_calls(self, results: list[Message]) -> str:
        """The text from the token that ends the model's turn to the start of its next."""
        numbers = itertools.count()
        calls = [call_of(result["name"], {"word": probes.ANSWER_TEXT}, next(numbers)) for result in results]
        answered = [result | {"tool_call_id": call["id"]} for result, call in zip(results, calls, strict=True)]
        asking = probes.CALL | {"tool_calls": calls}
        text = self._template.render([probes.QUESTION, asking, *answered], [PROBE_TOOL], prompt=True)
        after = text.split(probes.ANSWER_TEXT, len(calls))[-1] + self._template.missing_header
        stops = [after.index(stop) for stop in self._template.stops if stop in after]
        return after[min(stops) :] if stops else ""

    @cached_property
    def _escaper(self) -> Escaper:
        return Escaper(self._tokenizer, set(self._tokenizer.get_added_vocab()))

    def result_ids(self, results: list[Message]) -> list[int]:
        """The tokens between the model's stop token and its next turn. No control token in a result stays one."""
        plain = [result | {"content": self._escaper.escape(as_plain_text(result["content"]))} for result in results]
        try:
            text = self._after_calls(plain)
        except BadRowError:  # Llama 3's template has one call in a turn.
            text = self._after_calls([plain[0] | {"content": "\n".join(result["content"] for result in plain)}])
        return self._escaper.encode(text).ids.tolist()[1:]


def _keeping_spaces(response_template: dict[str, Any]) -> dict[str, Any]:
    """The parsers of arguments in tags strip them, and so would take the indentation off a line of code."""
    changed = copy.deepcopy(response_template)
    options = changed.get("fields", {}).get("tool_calls", {}).get("content_args", {})
    if options.get("value_parser") == {"name": "text"}:
        options["value_parser"]["args"] = {"strip": False}
        options["tag_pattern"] = options["tag_pattern"].replace(r"\s*(?P<value>.*?)\s*", r"\n?(?P<value>.*?)\n?")
    return changed


def as_plain_text(text: str) -> str:
    return image.with_tags(text.encode(errors="replace").decode())


def _parse(text: str, response_template: dict[str, Any], tools: list[Any] | None) -> Turn:
    from transformers.utils.chat_parsing.response_parser import parse_response

    try:
        message = parse_response(text, response_template, prefix="", tools=tools)
        functions = [call["function"] for call in message.get("tool_calls") or ()]
        calls = [call_of(each["name"], each.get("arguments") or {}, number) for number, each in enumerate(functions)]
    except Exception as error:  # The model's text can make a parser raise anything.
        raise ValueError(error) from None
    for call in calls:
        if not (isinstance(call["function"]["name"], str) and isinstance(call["function"]["arguments"], dict)):
            raise ValueError(call)
    return Turn(str(message.get("content") or ""), calls)
