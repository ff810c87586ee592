"""An example as the conversation that asks for its last answer."""

import json
from collections.abc import Sequence
from dataclasses import replace

from trainer.data.formats.examples import PromptCompletion
from trainer.data.formats.messages import Chat, Message
from trainer.settings.groups.data import PromptSettings

EMPTY_COMPLETION = {"role": "assistant", "content": ""}


def prompt_messages(chat: Chat) -> list[Message]:
    """The messages before the assistant's last one, or all if it has none."""
    messages = chat.messages
    for index in reversed(range(len(messages))):
        if messages[index]["role"] == "assistant":
            return messages[:index]
    return messages


def question_of(example: Chat | PromptCompletion) -> Chat:
    chat = example.as_chat() if isinstance(example, PromptCompletion) else example
    messages = [{key: value for key, value in message.items() if key != "weight"} for message in prompt_messages(chat)]
    return Chat(messages, chat.tools, example.template_kwargs, example.images)


def with_settings(question: Chat, settings: PromptSettings) -> Chat:
    """For a server, which can't know our `--system_prompt` and `--chat_template_kwargs`."""
    variables = json.loads(settings.chat_template_kwargs or "{}") | (question.template_kwargs or {})
    if settings.system_prompt and question.messages[0]["role"] != "system":
        question = with_system(question, settings.system_prompt)
    return replace(question, template_kwargs=variables or None)


def with_system(question: Chat, text: str) -> Chat:
    """It comes before any system message of the row's own."""
    first, *rest = question.messages
    if first["role"] == "system":
        return replace(question, messages=[first | {"content": f"{text}\n\n{first['content']}"}, *rest])
    return replace(question, messages=[{"role": "system", "content": text}, first, *rest])


def as_example(question: Chat, as_pair: bool) -> Chat | PromptCompletion:
    """With an empty answer. A model with a prompt template wants a single question `as_pair`."""
    roles: Sequence[str] = [message["role"] for message in question.messages]
    if as_pair and roles in (["user"], ["system", "user"]) and not question.tools:
        system = question.messages[0]["content"] if len(roles) > 1 else ""
        return PromptCompletion(question.messages[-1]["content"], "", "", system, images=question.images)
    return replace(question, messages=[*question.messages, EMPTY_COMPLETION])
