"""Bring the many spellings of a conversation to the one that chat templates take."""

import math
from dataclasses import dataclass
from datetime import date, time
from decimal import Decimal
from typing import Any

from trainer.data import json_rows
from trainer.data.rows import BadRowError, WrittenFloat

Message = dict[str, Any]

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython", "function_response"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "function_call"),
}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
TEXT_PARTS = ("text", "input_text", "output_text")


@dataclass
class Chat:
    """Each message has `role` and `content`; an assistant's may have `reasoning`, `tool_calls` and `weight` 0."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None


def as_text(value: Any, name: str) -> str:
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, WrittenFloat):
        return value.written
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and math.isnan(value):
        return ""
    if isinstance(value, int | float | Decimal | date | time):
        return str(value)
    raise BadRowError(f"`{name}` holds {_kind(value)} where text is expected. Write it as a string")


def _kind(value: Any) -> str:
    return "an object" if isinstance(value, dict) else "a list" if isinstance(value, list) else "binary data"


def structured(value: Any, name: str) -> Any:
    """A table's cell, and many a JSON field, holds its list or object as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return json_rows.parse(value) if value.strip() else None
    except BadRowError as error:
        raise BadRowError(f"in `{name}`: {error}") from None


def read_messages(value: Any, name: str) -> list[Message]:
    items = structured(value, name)
    if not isinstance(items, list) or not items:
        raise BadRowError(f"`{name}` must be a list of messages, each with a role and content")
    messages: list[Message] = []
    for item in items:
        message = read_message(item)
        previous = messages[-1] if messages else {}
        if "tool_calls" in message and not message["content"] and "tool_calls" in previous:
            previous["tool_calls"] += message["tool_calls"]
        else:
            messages.append(message)
    return messages


def read_message(item: Any) -> Message:
    if not isinstance(item, dict):
        raise BadRowError("a message must be an object with a role and content")
    fields = {key.lower(): value for key, value in item.items() if value is not None}
    written_role = as_text(fields.get("role", fields.get("from")), "role")
    role = ROLES.get(written_role.strip().lower())
    if role is None:
        raise BadRowError(f"unknown role {written_role!r}. Use one of: {', '.join(ROLES)}")
    content = fields.get("content", fields.get("value", fields.get("text")))
    calls = fields.get("tool_calls") or fields.get("function_call")
    if role == "function_call":
        role, content, calls = "assistant", "", content
    if content is None and role != "assistant":
        raise BadRowError(f"a {role} message has no `content`. Add it, or remove the message")
    message: Message = {"role": role, "content": _content(content)}
    for key in ("name", "tool_call_id"):
        if fields.get(key):
            message[key] = as_text(fields[key], key)
    if role != "assistant":
        return message
    if reasoning := next((fields[key] for key in REASONING_KEYS if fields.get(key)), None):
        message["reasoning"] = as_text(reasoning, "reasoning")
    if calls := structured(calls, "tool_calls"):
        message["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    weight = as_text(fields.get("weight"), "weight").lower()
    if weight in ("0", "0.0", "false"):
        message["weight"] = 0
    elif weight not in ("", "1", "1.0", "true"):
        raise BadRowError(f"a message's weight is {weight}. Use 1 to train on it or 0 to keep it as context")
    return message


def _content(content: Any) -> str:
    if not isinstance(content, list):
        return as_text(content, "content")
    texts = []
    for part in content:
        if isinstance(part, dict) and (part.get("type", "text") not in TEXT_PARTS or "text" not in part):
            raise BadRowError(f"a content part has type {part.get('type')!r}, and only text can be trained. Remove it")
        texts.append(as_text(part["text"] if isinstance(part, dict) else part, "content"))
    return "".join(texts)


def _tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise BadRowError('a tool call must be an object like {"name": ..., "arguments": {...}}')
    arguments = structured(function.get("arguments", function.get("parameters")), "arguments") or {}
    if not isinstance(arguments, dict):
        raise BadRowError("a tool call's `arguments` must be a JSON object")
    identity = {"id": as_text(call["id"], "id")} if call.get("id") else {}
    name = as_text(function["name"], "name")
    return {**identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    tools = structured(value, "tools")
    if not tools:
        return None
    tools = [structured(tool, "tools") for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRowError("`tools` must be a list of function schemas")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
