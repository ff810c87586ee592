"""The tokenizer, with the chat template that a run will use."""

import importlib.util
from datetime import date
from pathlib import Path
from typing import Any

from trainer import places
from trainer.data.template import ChatTemplate
from trainer.decoding import read_small_text
from trainer.errors import UsageError, nearest

CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def named_templates() -> dict[str, Path]:
    spec = importlib.util.find_spec("trl")  # Importing trl would take seconds.
    assert spec and spec.origin
    return {path.stem: path for path in sorted(Path(spec.origin).with_name("chat_templates").glob("*.jinja"))}


def set_template(tokenizer: Any, given: str) -> None:
    path = places.find_input(given)
    if given == "chatml":
        adopt_chatml(tokenizer)
    elif path and path.is_file():
        tokenizer.chat_template = read_small_text(path)
    elif "{{" in given or "{%" in given:
        tokenizer.chat_template = given
    elif given in (named := named_templates()):
        tokenizer.chat_template = read_small_text(named[given])
    else:
        raise UsageError(
            f"--chat_template '{given}' is not a file or a known name.{nearest(given, ['chatml', *named])} "
            "Give a .jinja file, chatml, or the name of one of TRL's templates, such as llama3 or qwen2_5."
        )


def adopt_chatml(tokenizer: Any) -> None:
    tokenizer.chat_template = ("{{ bos_token }}" if leading_ids(tokenizer) else "") + CHATML
    known = tokenizer.get_added_vocab()
    tokenizer.add_tokens([token for token in CHATML_TOKENS if token not in known], special_tokens=True)


def leading_ids(tokenizer: Any) -> list[int]:
    """BOS, for the tokenizers that put one before plain text."""
    bos = tokenizer.bos_token_id
    return [bos] if bos is not None and tokenizer("a")["input_ids"][0] == bos else []


def template_sources(tokenizer: Any) -> dict[str, str]:
    template = tokenizer.chat_template
    if isinstance(template, dict):
        return {"default": next(iter(template.values())), **template}
    return {"default": template} if template else {}


def chat_template(tokenizer: Any, today: date, kwargs: dict[str, Any] | None = None) -> ChatTemplate | None:
    if not (sources := template_sources(tokenizer)):
        return None
    return ChatTemplate(sources, tokenizer.special_tokens_map, tokenizer.get_added_vocab(), today, kwargs)


def usable_template(tokenizer: Any) -> ChatTemplate | None:
    """Return the chat template, or None if it is missing or gives no loss mask. For callers that need no mask."""
    try:
        return chat_template(tokenizer, date.today())
    except UsageError:
        return None


def stop_ids(tokenizer: Any, template: ChatTemplate | None) -> list[int]:
    """The single tokens that end an answer, the template's first."""
    encoded = [tokenizer(stop, add_special_tokens=False)["input_ids"] for stop in (template.stops if template else ())]
    found = [ids[0] for ids in encoded if len(ids) == 1] + [tokenizer.eos_token_id]
    return [token for token in dict.fromkeys(found) if token is not None]
