"""Write Ollama's Modelfile, or say why Ollama can't prompt a model as training did."""

from collections.abc import Iterable

from trainer.data.formats.messages import Message
from trainer.data.readers.rows import BadRowError
from trainer.data.templates import reasoning
from trainer.export import go_template, prompt_layout
from trainer.export.prompt_layout import Tags
from trainer.export.serving_format import ServingFormat
from trainer.inference.prompt_format import assistant, system, user

OLLAMA_CONTEXT = 4096  # Its default. It cuts a longer prompt silently.
# By the start of the model's type. No line of a Modelfile unsets a renderer that `ollama create` has chosen.
UNFIT_MODELS = {
    ("gemma4", "nemotron_h", "laguna"): "Ollama ignores the template of a {} model, and prompts it in a way of its own",
    ("qwen3_vl",): "Ollama can't load a {} model without its vision tower, which an export leaves out",
    ("llama4", "gemma3n"): "Ollama computes other probabilities for a {} model than transformers and llama.cpp",
}
SPACED = [system(" Be brief. \n"), user("\n One "), assistant(" Two\n"), user(" Three \n")]
INLINE_REASONING = [user("One"), assistant("<think>\nHm.\n</think>\n\nTwo"), user("Three")]
# Where a template may do more than a layout can.
HARD_CHATS = {
    "the template writes a turn differently by its place in the chat": [
        prompt_layout.probe(turns, has_system) for turns in (1, 3, 5, 7) for has_system in (False, True)
    ],
    "the template rewrites the spaces around a message": [SPACED, SPACED[1:], SPACED[:2]],
    "the template rewrites the reasoning in earlier answers": [
        [user("One"), assistant("Two") | {"reasoning": "Hm."}, user("Three"), assistant("Four"), user("Five")],
    ],
    "the template reads switches such as /no_think in a message": [
        [system("Be brief. /no_think"), user("Hello /no_think")]
    ],
    "the template shortens or rewrites a long message": [[user("A line, of Text.\n\n" * 2000 + "End")]],
}


def obstacle(serving: ServingFormat, model_type: str, rows: Iterable[list[Message]]) -> str | None:
    """Why no Modelfile would give training's prompts. `rows` are the user's own prompts."""
    if serving.images:
        return "the model was trained on images, and Ollama's way with those is not checked"
    for types, cause in UNFIT_MODELS.items():
        if model_type.startswith(types):
            return cause.format(model_type)
    hard_chats = dict(HARD_CHATS)
    # With `think: false`, Ollama leaves these tags in answers.
    if serving.reasoning_tags == (reasoning.OPEN, reasoning.CLOSE):
        hard_chats["the template rewrites reasoning within an earlier answer"] = [INLINE_REASONING]
    try:
        for cause, chats in hard_chats.items():
            if not all(_fits(serving, chat) for chat in chats):
                return f"{cause}, and Ollama's can't"
    except prompt_layout.NoLayoutError as error:
        return str(error)
    for chat in rows:
        if not chat or any(message["role"] == "tool" or "tool_calls" in message for message in chat):
            continue  # Ollama refuses tools with an error.
        if not prompt_layout.alternates(chat):
            return "the rows have turns that don't alternate from the user's, which Ollama joins, moves or drops"
        if not _fits(serving, chat):
            return "the template rewrites the messages of some rows, and Ollama's can't"
    return None


def _fits(serving: ServingFormat, chat: list[Message]) -> bool:
    try:
        return serving.layout.render(chat) == serving.served_text(chat)
    except BadRowError:
        return True  # There is no prompt to differ from.


def text(serving: ServingFormat, gguf: str, context: int) -> str:
    lines = [f"FROM ./{gguf}", f'TEMPLATE """{template(serving)}"""']
    # The template has the system prompt in any case, for a text that a Modelfile can't hold.
    prompt = serving.formatter.system
    chat = prompt_layout.probe(1)
    if prompt and _can_hold(prompt) and serving.layout.render([system(prompt), *chat]) == serving.layout.render(chat):
        lines.append(f'SYSTEM """{prompt}"""')
    lines += [f'PARAMETER stop """{stop}"""' for stop in serving.stop_texts if _can_hold(stop)]
    # As `eval` and `chat` answer. Ollama's own defaults sample, and punish the repeats that JSON needs.
    lines += ["PARAMETER temperature 0", "PARAMETER repeat_penalty 1"]
    if context > OLLAMA_CONTEXT:
        lines.append(f"PARAMETER num_ctx {context}")
    return "\n".join(lines) + "\n"


def template(serving: ServingFormat) -> str:
    tags = serving.reasoning_tags
    if not (tags and _may_reason(serving, tags)):
        return go_template.text(serving.layout)
    return go_template.text(serving.layout, tags, _ending_without_reasoning(serving))


def _may_reason(serving: ServingFormat, tags: Tags) -> bool:
    """If the prompt ends with the reasoning closed, the model was trained to answer at once."""
    are_plain_text = all(_can_hold(tag) and "{" not in tag for tag in tags)
    return are_plain_text and tags.closing not in serving.layout.without_system.after_last


def _ending_without_reasoning(serving: ServingFormat) -> str | None:
    """How the prompt ends for `think: false`, if the template has such a switch and it changes nothing else."""
    chat = prompt_layout.probe(3)
    ending = serving.layout.without_system.after_last
    start = serving.served_text(chat).removesuffix(ending)
    switched = serving.served_text(chat, {"enable_thinking": False})
    if switched.startswith(start) and switched != start + ending:
        return switched.removeprefix(start)
    return None


def _can_hold(value: str) -> bool:
    """A Modelfile has no escapes, and its reader drops the characters that aren't printable."""
    is_whole = value == value.strip().strip('"') and '"""' not in value
    return is_whole and value.replace("\n", "").isprintable()
