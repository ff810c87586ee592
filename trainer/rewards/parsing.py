"""Read the text or the JSON fields of a completion, apart from its reasoning. It is only ever parsed, never run."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence

MAX_DEPTH = 4  # Of nested JSON fields.
FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL)
PROMPT_END = 16  # Tokens, enough for a marker that opens a thought.
REASONING_MARKERS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "[THINK]": "[/THINK]",
    "<seed:think>": "</seed:think>",
    "◁think▷": "◁/think▷",
    "<|channel>thought": "<channel|>",
}
ANSWER_WORD = (
    r"answer|respuesta|réponse|antwort|antwoord|resposta|risposta|odpowiedź|cevap|jawaban(?:nya)?|đáp án"
    r"|ответ|відповідь|答案|正解|答え|정답|उत्तर|الإجابة|الجواب|คำตอบ"
)


def without_reasoning(text: str) -> str:
    """The text after the last block of reasoning, in Unicode's NFC form."""
    for closer in REASONING_MARKERS.values():
        text = text.rpartition(closer)[2]
    return unicodedata.normalize("NFC", text).strip()


def unclosed_marker(text: str) -> str:
    """The opening marker of reasoning that `text` begins and doesn't close, or ""."""
    rest = without_reasoning(text)
    return next((opener for opener in REASONING_MARKERS if opener in rest), "")


def ends_in_reasoning(completion: str, reference: str) -> bool:
    """Whether the completion ends inside its reasoning. If the reference does too, the marker is only text."""
    return bool(unclosed_marker(completion)) and not unclosed_marker(reference)


def marker_at_end(prompt: str) -> str:
    """The opening marker of reasoning that the prompt ends with, as in many chat templates, or ""."""
    return next((opener for opener in REASONING_MARKERS if prompt.rstrip().endswith(opener)), "")


def marker_after(ids: Sequence[int], decode: Callable[[Sequence[int]], str]) -> str:
    """The same for a prompt's tokens."""
    return marker_at_end(decode(ids[-PROMPT_END:]))


def is_json(text: str) -> bool:
    """Whether `text` is a JSON object or array. Bare numbers don't count, or any arithmetic answer would pass."""

    def refuse(constant: str) -> None:
        raise ValueError(constant)

    try:
        return isinstance(json.loads(text, parse_constant=refuse), dict | list)
    except (ValueError, RecursionError):
        return False


def fields(text: str) -> dict[str, str] | None:
    """A JSON object's fields by their dotted paths, each as JSON text. None if the text is no such object."""
    text = without_reasoning(text)
    if fenced := FENCED.fullmatch(text):
        text = fenced[1]
    try:
        value = json.loads(text)
        return dict(_leaves(value, "", MAX_DEPTH)) if isinstance(value, dict) else None
    except (ValueError, RecursionError):
        return None


def _leaves(value: dict[str, object], path: str, depth: int) -> Iterator[tuple[str, str]]:
    for key, item in value.items():
        if isinstance(item, dict) and item and depth:
            yield from _leaves(item, f"{path}{key}.", depth - 1)
        else:
            leaf = int(item) if isinstance(item, float) and item.is_integer() else item  # 1.0 equals 1.
            yield path + key, unicodedata.normalize("NFC", json.dumps(leaf, ensure_ascii=False, sort_keys=True))
