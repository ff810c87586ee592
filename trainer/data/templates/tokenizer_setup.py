"""Set a tokenizer's chat template, and find its template, BOS and stop tokens."""

import importlib.util
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING

from trainer.data.templates import saved_template
from trainer.data.templates.chat_template import ChatTemplate
from trainer.errors import UsageError, nearest
from trainer.storage import paths
from trainer.storage.decoding import read_small_text

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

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


def set_template(tokenizer: "PreTrainedTokenizerBase", given: str) -> None:
    """`given` is "chatml", a file, Jinja, or the name of one of TRL's templates."""
    path = paths.find_input(given)
    if given == "chatml":
        adopt_chatml(tokenizer)
    elif path and path.is_file():
        tokenizer.chat_template = read_small_text(path)
    elif "{{" in given or "{%" in given:
        tokenizer.chat_template = given
    elif given in named_templates():
        tokenizer.chat_template = read_small_text(named_templates()[given])
    else:
        raise UsageError(
            f"--chat_template '{given}' is not a file or a known name.{nearest(given, ['chatml', *named_templates()])} "
            "Give a .jinja file, chatml, or the name of one of TRL's templates, such as llama3 or qwen2_5."
        )


def adopt_chatml(tokenizer: "PreTrainedTokenizerBase") -> None:
    bos = "{{ bos_token }}" if leading_ids(tokenizer) else ""
    tokenizer.chat_template = bos + CHATML
    known = tokenizer.get_added_vocab()
    tokenizer.add_tokens([token for token in CHATML_TOKENS if token not in known], special_tokens=True)


def leading_ids(tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    """BOS, for the tokenizers that put one before plain text."""
    bos = tokenizer.bos_token_id
    return [bos] if bos is not None and tokenizer("a")["input_ids"][0] == bos else []


def template_sources(tokenizer: "PreTrainedTokenizerBase") -> dict[str, str]:
    """Its Jinja by name. Empty if it has none, and otherwise with a "default"."""
    template = tokenizer.chat_template
    if isinstance(template, dict):
        return {"default": next(iter(template.values())), **template}
    return {"default": template} if template else {}


def saved_defaults(tokenizer: "PreTrainedTokenizerBase") -> saved_template.Defaults:
    """The system prompt and the variables that an earlier run saved in the tokenizer's template."""
    return saved_template.split(template_sources(tokenizer).get("default", ""))[0]


def chat_template(
    tokenizer: "PreTrainedTokenizerBase",
    today: date,
    kwargs: Mapping[str, object] | None = None,
    image_placeholder: str | None = None,
) -> ChatTemplate | None:
    """The tokenizer's template, without the defaults that an earlier run saved in it."""
    sources = {name: saved_template.split(source)[1] for name, source in template_sources(tokenizer).items()}
    if not sources.get("default"):
        return None
    added_tokens = tokenizer.get_added_vocab()
    return ChatTemplate(sources, tokenizer.special_tokens_map, added_tokens, today, kwargs, image_placeholder)


def usable_template(tokenizer: "PreTrainedTokenizerBase") -> ChatTemplate | None:
    """The chat template, or None if it is missing or gives no loss mask. For callers that need no mask."""
    try:
        return chat_template(tokenizer, date.today())
    except UsageError:
        return None


def single_token(tokenizer: "PreTrainedTokenizerBase", text: str) -> int | None:
    ids = tokenizer(text, add_special_tokens=False)["input_ids"]
    return ids[0] if len(ids) == 1 else None


def stop_ids(
    tokenizer: "PreTrainedTokenizerBase", template: ChatTemplate | None, model_eos: int | list[int] | None = None
) -> list[int]:
    """Every token that ends generation. The first is the one that training puts after a completion.

    `model_eos` is a generation config's `eos_token_id`. Version 1 saved the token that ends gpt-oss's reasoning there.
    """

    def ids_of(texts: list[str]) -> list[int | None]:
        return [single_token(tokenizer, text) for text in texts]

    ids = [tokenizer.eos_token_id]
    model_ids = model_eos if isinstance(model_eos, list) else [model_eos]
    if template:
        ids = [*ids_of(template.answer_stops), *ids, *ids_of(template.call_stops)]
        reasoning_ids = ids_of(template.reasoning_tokens)
        model_ids = [token for token in model_ids if token not in reasoning_ids]
    return [token for token in dict.fromkeys(ids + model_ids) if token is not None]
