"""Normalize the many conversation formats to the one that chat templates take.

Functions that take `unused` add to it the keys of a message that they don't read.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from trainer.data.formats import dialects, verdicts
from trainer.data.formats.cell_text import as_text, as_text_or_json
from trainer.data.images.image import SLOT, Image
from trainer.data.images.locating import source_in
from trainer.data.readers import json_rows, nested
from trainer.data.readers.rows import BadRowError, Cell, Cells, as_list, without_nulls

# It has `role` and `content`. An assistant's may have `reasoning`, `tool_calls`, `weight` 0, and `prefix` if the next
# message goes on in the same turn. Until `row_images.py` has seen it, a user's or a tool's may have `images`: for each
# `SLOT` in its content a source, or None if a column has that. Templates add keys of their own.
Message = dict[str, Any]

IN_A_MESSAGE = " (of a message)"  # Follows the name of a message's key, where it stands among a row's columns.
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "ai", "chatgpt"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython", "function_response", "tool_response"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "function_call"),
}
BODY_KEYS = ("content", "value", "text")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
TEXT_PARTS = ("text", "input_text", "output_text")
REASONING_PARTS = ("reasoning", "thinking")
IMAGE_PARTS = ("image", "image_url", "input_image")
CALL_PARTS = ("tool_call", "tool_use", "function_call")
# Other trainers' names for `weight`.
WEIGHT_KEYS = ("weight", "loss", "loss_weight", "loss_mask", "step_loss_mask", "train", "training", "trainable")
TRUE_WEIGHTS = ("1", "1.0", "true", "yes")
FALSE_WEIGHTS = ("0", "0.0", "false", "no")
MEDIA_KEYS = frozenset(
    f"{kind}{ending}"
    for kind in ("image", "video", "audio")
    for ending in ("", "s", "_url", "_urls", "_path", "_paths")
)
MESSAGE_KEYS = frozenset(("role", "from", *BODY_KEYS, "name", "tool_call_id", *WEIGHT_KEYS, "masked"))
ASSISTANT_KEYS = MESSAGE_KEYS | {"tool_calls", "function_call", "prefix", *REASONING_KEYS}
# What pandas and `datasets` write into a CSV cell that held messages.
PRINTED_MESSAGES = re.compile(
    rf"""(?s)(?=\[\{{'(?:role|from|content|value)':).*?'(?:role|from)': '(?:{"|".join(ROLES)})'"""
)


@dataclass
class Chat:
    messages: list[Message]
    tools: list[Cells] | None = None
    template_kwargs: Cells | None = None
    images: Sequence[Image] = ()  # Those whose marks are in its messages.


class _Content(NamedTuple):
    text: str
    reasoning: str
    tool_calls: list[Cell]
    images: Sequence[Cell] = ()


def parse_cell(value: Cell, name: str) -> Cell:
    """Parse a list or object that is stored as JSON text, as in a table. Other types pass through."""
    if not isinstance(value, str):
        return value
    if PRINTED_MESSAGES.match(value):
        raise BadRowError(
            f"`{name}` holds messages as Python prints them, not as JSON. Save the table as JSON Lines or Parquet, "
            "or pass that column through json.dumps"
        )
    try:
        return json_rows.parse(value) if value.strip() else None
    except BadRowError as error:
        raise BadRowError(f"in `{name}`: {error}") from None


def is_message(value: object) -> bool:
    """Whether this is a chat message, rather than a JSON completion that happens to have a `role` key."""
    if not isinstance(value, dict):
        return False
    fields = {str(key).lower(): item for key, item in value.items()}
    has_body = not fields.keys().isdisjoint((*BODY_KEYS, "parts", "tool_calls", "function_call"))
    return has_body and str(fields.get("role", fields.get("from"))).strip().lower() in ROLES


# Conversations


def read_messages(value: Cell, name: str, unused: Cells | None = None) -> list[Message]:
    items = parse_cell(value, name)
    if not isinstance(items, list) or not items:
        raise BadRowError(f"`{name}` must be a list of messages, each with a role and content")
    messages = []
    for item in items:
        is_simple = type(item) is dict and len(item) == 2 and type(item.get("content")) is str
        if is_simple and item.get("role") in ("user", "assistant", "system"):  # The fast path.
            messages.append({"role": item["role"], "content": item["content"]})
        else:
            messages += [read_message(message, unused) for message in dialects.chat_messages(item)]
    if not messages:
        raise BadRowError(f"`{name}` holds no message with text")
    return join_turns(messages)


def ends_in_completion(messages: Cell) -> bool:
    try:
        last = parse_cell(messages, "messages")[-1:]
        return read_messages(last, "messages")[-1]["role"] == "assistant"
    except (BadRowError, LookupError, TypeError):
        return True  # Reading the messages will say what is wrong with them.


def read_system(value: Cell) -> str:
    """Read a system prompt, which some APIs take as a list of parts or as a message."""
    if not isinstance(value, dict | list):
        return as_text(value, "system")
    if isinstance(value, dict):
        value = value.get("parts") or value.get("content") or [value]
    texts = [read_messages([{"role": "system", "content": [part]}], "system")[0]["content"] for part in as_list(value)]
    return paragraphs(*texts)


def paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))


def join_turns(messages: list[Message]) -> list[Message]:
    """Merge separately logged reasoning, text and tool calls into one turn, so the model doesn't stop between them."""
    joined = messages[:1]
    for message in messages[1:]:
        if message["role"] == "assistant" == joined[-1]["role"] and _is_one_turn(joined[-1], message):
            joined[-1] = _merged(joined[-1], message)
        else:
            joined.append(message)
    return joined


def _is_one_turn(first: Message, second: Message) -> bool:
    only_reasons = "reasoning" in first and not first["content"] and "tool_calls" not in first
    return only_reasons or "tool_calls" in second


def _merged(first: Message, second: Message) -> Message:
    weights_differ = first.get("weight") != second.get("weight")
    names_differ = "name" in first and "name" in second and first["name"] != second["name"]
    if weights_differ or names_differ:
        key = "weight" if weights_differ else "name"
        raise BadRowError(
            f"two assistant messages in a row make one turn, but their `{key}` differs. Give both the same"
        )
    merged = first | second
    for key in {"content", "reasoning"} & merged.keys():
        merged[key] = paragraphs(first.get(key), second.get(key))
    if "tool_calls" in first:
        merged["tool_calls"] = first["tool_calls"] + second["tool_calls"]
    return merged


# One message


def read_message(item: Cell, unused: Cells | None = None) -> Message:
    if not isinstance(item, dict):
        raise BadRowError("a message must be an object with a role and content")
    fields = {key.lower(): value for key, value in item.items() if value is not None}
    role = _read_role(fields)
    body_keys = [key for key in BODY_KEYS if key in fields]
    body = fields[body_keys[0]] if body_keys else None
    calls = fields.get("tool_calls") or fields.get("function_call")
    if role == "function_call":
        role = "assistant"
        calls = body or calls
        body = ""
    if body is None and role != "assistant":
        raise BadRowError(f"a {role} message has no `content`. Add it, or remove the message")

    bad_verdicts = {key.lower() for key in item if role == "assistant" and _is_bad_verdict(key, item[key])}
    unused_keys = _unknown_keys(fields, role) | {key for key in body_keys[1:] if fields[key] not in ("", body)}
    unused_keys -= bad_verdicts
    image_keys = sorted(key for key in unused_keys & MEDIA_KEYS if key.startswith("image"))
    unused_keys -= set(image_keys)
    if media := unused_keys & MEDIA_KEYS:
        raise BadRowError(f"a message has `{min(media)}`, and only text and images can be trained. Remove it")

    content = _read_content(body, role)
    beside_content = [source for key in image_keys for each in as_list(fields[key]) if (source := source_in(each))]
    message: Message = {"role": role, "content": SLOT * len(beside_content) + content.text}
    if beside_content or content.images:
        if role not in ("user", "tool"):
            raise BadRowError(f"the {role}'s message has an image. Move it to the user's")
        message["images"] = [*beside_content, *content.images]
    for key in ("name", "tool_call_id"):
        if fields.get(key):
            message[key] = as_text(fields[key], key)
    if role == "assistant":
        message |= _assistant_fields(fields, content, calls)
        if not _is_trained(fields) or bad_verdicts:
            message["weight"] = 0
        elif isinstance(body, list):
            _require_all_parts_trained(body)
    if unused is not None:
        for key in item:
            if key.lower() in unused_keys:
                _note_unused(unused, key, item[key])
    return message


def _read_role(fields: Cells) -> str:
    written = as_text(fields.get("role", fields.get("from")), "role")
    if role := ROLES.get(written.strip().lower()):
        return role
    problem = f"unknown role {written!r}" if written.strip() else "a message has no role"
    raise BadRowError(f"{problem}. Use one of: {', '.join(ROLES)}")


def _unknown_keys(fields: Cells, role: str) -> set[str]:
    known = ASSISTANT_KEYS if role == "assistant" else MESSAGE_KEYS
    keys = {key for key, value in fields.items() if key not in known and value not in ("", [], {})}
    if isinstance(fields.get("label"), bool):  # It is a verdict, and counts as one.
        keys.discard("label")
    return keys


def _note_unused(unused: Cells, key: str, value: Cell) -> None:
    """Of the messages that have this key, keep the first one's value, or one that may be a bad rating."""
    name = key + IN_A_MESSAGE
    may_be_bad = (verdicts.is_bad(*rating) or verdicts.is_bad_rating(*rating) for rating in _ratings(key, value))
    if name not in unused or any(may_be_bad):
        unused[name] = value


def _assistant_fields(fields: Cells, content: _Content, calls: Cell) -> Message:
    message: Message = {}
    reasonings = [as_text(fields[key], key) for key in REASONING_KEYS if fields.get(key)]
    if reasoning := paragraphs(*dict.fromkeys((*reasonings, content.reasoning))):
        message["reasoning"] = reasoning
    if calls := as_list(parse_cell(calls, "tool_calls") or []) + content.tool_calls:
        message["tool_calls"] = [_read_tool_call(call) for call in calls]
    if fields.get("prefix") is True:
        message["prefix"] = True
    return message


def _read_content(body: Cell, role: str) -> _Content:
    if not isinstance(body, dict | list):
        return _Content(as_text(body, "content"), "", [])
    parts = as_list(body)
    if not any(map(_is_part, parts)) and any(isinstance(part, dict) for part in parts):
        return _Content(as_text_or_json(body, "content"), "", [])
    text = ""
    reasoning = ""
    calls = []
    images = []
    for part in parts:
        if not isinstance(part, dict):
            text += as_text(part, "content")
            continue
        kind = part.get("type") or next((key for key in IMAGE_PARTS if part.get(key)), "text")
        value = next((part[key] for key in ("text", "value", "content", str(kind)) if part.get(key) is not None), None)
        if kind in TEXT_PARTS and value is not None:
            text += as_text(value, "content")
        elif kind in REASONING_PARTS and value is not None and role == "assistant":
            reasoning += as_text(value, "content")
        elif kind in CALL_PARTS and role == "assistant":
            calls.append(part if value is None else value)
        elif kind in IMAGE_PARTS:
            text += SLOT
            images.append(source_in(part))
        else:
            raise BadRowError(
                f"a content part has type {part.get('type')!r}, and only text and images can be trained. Remove it"
            )
    return _Content(text, reasoning, calls, images)


def _is_part(value: object) -> bool:
    """Whether this is a content part, rather than a tool result or a completion in JSON."""
    if not isinstance(value, dict):
        return False
    keys = {key for key, item in value.items() if item is not None}
    return "type" in keys or keys == {"text"} or not keys.isdisjoint({*MEDIA_KEYS, "inline_data", "file_data"})


# Whether a message trains


def _is_trained(fields: Cells) -> bool:
    votes = set()
    for key in fields.keys() & {*WEIGHT_KEYS, "masked"}:
        written = as_text(fields[key], key).strip().lower()
        if not written:
            continue
        if written not in TRUE_WEIGHTS + FALSE_WEIGHTS:
            raise BadRowError(f"a message's {key} is {written}. Use 1 to train on it or 0 to keep it as context")
        votes.add(written in (FALSE_WEIGHTS if key == "masked" else TRUE_WEIGHTS))
    if len(votes) > 1:
        raise BadRowError("a message is marked both to be trained and not to be. Keep only its `weight`")
    return False not in votes


def _require_all_parts_trained(parts: list[Cell]) -> None:
    for part in filter(_is_part, parts):
        is_call = part.get("type") in CALL_PARTS  # Its arguments may have any names.
        if not _is_trained(part) or (not is_call and any(_is_bad_verdict(key, part[key]) for key in part)):
            raise BadRowError(
                "a part of an answer is marked not to be trained, and only whole messages can be left out. "
                "Give that part a message of its own, with `weight` 0"
            )


def _is_bad_verdict(key: str, value: Cell) -> bool:
    """Whether one of a message's keys, or anything inside it, clearly rates the message as bad."""
    return key not in ASSISTANT_KEYS and any(verdicts.is_bad(*rating) for rating in _ratings(key, value))


def _ratings(key: str, value: Cell) -> Iterator[tuple[str, str]]:
    for path, cell in ((key, value), *nested.leaves(key, value)):
        verdict_key = verdicts.key_of(path)
        if verdict_key and isinstance(cell, str | int | float):
            yield verdict_key, verdicts.in_english(str(cell).strip().lower())


# Tools


def _read_tool_call(call: Cell) -> Cells:
    call = parse_cell(call, "tool_calls")
    function = parse_cell(call.get("function") or call, "tool_calls") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise BadRowError('a tool call must be an object like {"name": ..., "arguments": {...}}')
    given = next((function[key] for key in ("arguments", "parameters", "args", "input") if function.get(key)), None)
    arguments = parse_cell(parse_cell(given, "arguments"), "arguments") or {}  # Logs often encode them twice.
    if not isinstance(arguments, dict):
        raise BadRowError("a tool call's `arguments` must be a JSON object")
    call_id = {"id": as_text(call["id"], "id")} if call.get("id") else {}
    name = as_text(function["name"], "name")
    return {**call_id, "type": "function", "function": {"name": name, "arguments": without_nulls(arguments)}}


def read_tools(value: Cell) -> list[Cells] | None:
    tools = parse_cell(parse_cell(value, "tools"), "tools")
    if not tools:
        return None
    tools = [without_nulls(parse_cell(tool, "tools")) for tool in as_list(tools)]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRowError("`tools` must be a list of function schemas")
    return [function for tool in tools for function in dialects.chat_tools(tool)]
