"""Conversations and replies, as OpenAI's chat completions spell them."""

import itertools
import json
import math
from collections import deque
from typing import Any

from trainer.data.formats.messages import REASONING_KEYS, Chat, Message
from trainer.data.images import decoding, image
from trainer.data.images.image import Image
from trainer.respondents.base import Reply

JPEG_START = b"\xff\xd8"
# Any other reason to finish, such as vLLM's "abort", leaves a part of an answer.
WHOLE = ("stop", "eos", "eos_token", "end_turn", "stop_sequence", "tool_calls", "tool_use", "function_call")


def messages_of(chat: Chat, max_pixels: int | None) -> list[Message]:
    """Each tool result answers the oldest open call, since files often have no ids."""
    images = {each.id: each for each in chat.images}
    numbers = itertools.count(1)
    open_calls: deque[str] = deque()
    messages = []
    for message in chat.messages:
        sent = {"role": message["role"], "content": _content(message["content"], images, max_pixels)}
        if "tool_calls" in message:
            sent["tool_calls"] = [_call(call, f"call{next(numbers):05}") for call in message["tool_calls"]]
            open_calls = deque(call["id"] for call in sent["tool_calls"])
        if message["role"] == "tool":
            sent["tool_call_id"] = message.get("tool_call_id") or (open_calls.popleft() if open_calls else "")
        messages.append(sent)
    return messages


def _call(call: dict[str, Any], default_id: str) -> dict[str, Any]:
    function = call["function"]
    arguments = json.dumps(function["arguments"], ensure_ascii=False)
    return {"id": call.get("id", default_id), "type": "function", "function": function | {"arguments": arguments}}


def _content(text: str, images: dict[int, Image], max_pixels: int | None) -> str | list[dict[str, Any]]:
    parts: list[dict[str, Any]] = []
    end = 0
    for mark in image.MARK.finditer(text) if images else ():
        parts.append({"type": "text", "text": text[end : mark.start()]})
        parts.append({"type": "image_url", "image_url": {"url": _as_url(images[image.id_in(mark)], max_pixels)}})
        end = mark.end()
    if not parts:
        return text
    return [part for part in (*parts, {"type": "text", "text": text[end:]}) if part.get("text") != ""]


def _as_url(source: Image, max_pixels: int | None) -> str:
    """Upright, and without its metadata, which may say where a photo was taken."""
    picture = decoding.decode(source)
    if max_pixels and (scale := math.sqrt(max_pixels / (picture.width * picture.height))) < 1:
        picture = picture.resize((max(1, int(picture.width * scale)), max(1, int(picture.height * scale))))
    return decoding.as_url(picture, "JPEG" if source.read().startswith(JPEG_START) else "PNG", quality=95)


def reply_of(response: dict[str, Any], max_tokens: int) -> Reply:
    """Raises LookupError, TypeError, AttributeError or ValueError if the response is no whole chat completion."""
    choice = response["choices"][0]
    sent = choice["message"]
    if sent.get("refusal") or choice.get("finish_reason") == "content_filter":
        return Reply("refused", problem=f"the model refused: {sent.get('refusal') or 'a content filter'}")
    content = sent.get("content") or ""
    if isinstance(content, list):
        content = "".join(part["text"] for part in content if part["type"] == "text")
    thoughts = next((sent[key] for key in REASONING_KEYS if isinstance(sent.get(key), str)), "")
    message = {"content": content, "reasoning": thoughts}
    if choice.get("finish_reason") == "length":
        return Reply.of(message, cut_at=max_tokens)
    if str(choice.get("finish_reason") or "stop").lower() not in WHOLE:
        raise ValueError(choice["finish_reason"])
    try:
        return Reply.of(message | {"tool_calls": list(map(_read_call, sent.get("tool_calls") or ()))})
    except (ValueError, RecursionError):
        return Reply("failed", problem="a tool call's arguments are no JSON")


def _read_call(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    arguments = function["arguments"]
    if isinstance(arguments, str):
        arguments = json.loads(arguments or "{}")
    return {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def tokens_of(response: dict[str, Any]) -> tuple[int, int]:
    """Of the prompt, and of the completion."""
    usage = response.get("usage") or {}
    return int(usage.get("prompt_tokens") or 0), int(usage.get("completion_tokens") or 0)
