"""Decide how each example becomes text: through the chat template, a prompt template, or as it is."""

import json
from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from trainer.data.formats.examples import PromptCompletion
from trainer.data.formats.messages import REASONING_KEYS, Chat
from trainer.data.images.processor import ImageProcessor
from trainer.data.readers.rows import BadRowError, column_key
from trainer.data.templates import escaping, masks, probes, prompt_templates, saved_template, templated, tokenizer_setup
from trainer.data.templates.assistant_turns import Renderer, Stops
from trainer.data.templates.chat_template import ChatTemplate
from trainer.data.templates.masks import Rendered
from trainer.data.templates.prompt_templates import PromptTemplate
from trainer.data.templates.sanitizer import Sanitizer
from trainer.errors import UsageError
from trainer.settings.groups.data import DataSettings
from trainer.settings.legacy import Legacy

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class NeedsChatTemplateError(Exception):
    """The data has a conversation, and the tokenizer has no template."""


class Formatter:
    """A conversation goes through `template`. So does a prompt and its completion, unless `prompt_template` is set."""

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        settings: DataSettings,
        images: ImageProcessor | None = None,
        in_one_sequence: bool = False,
    ) -> None:
        """`in_one_sequence` keeps a conversation's completions together, as preference data needs them."""
        self.tokenizer = tokenizer
        self.images = images  # None if the model takes only text.
        self._image_placeholder = images.family.placeholder if images else None
        self.system = settings.system_prompt
        self.template_kwargs: dict[str, Any] = json.loads(settings.chat_template_kwargs or "{}")
        self.tools = json.loads(settings.tool_schemas or "null")  # If there are any, they replace a row's own.
        self.today = settings.template_date or date.today()
        self.template = tokenizer_setup.chat_template(
            tokenizer, self.today, self.template_kwargs, self._image_placeholder
        )
        self.prompt_template = _choose_prompt_template(settings, self.template)
        self.leading_ids = tokenizer_setup.leading_ids(tokenizer)
        self.keeps_first_reader = settings.keeps(Legacy.FIRST_READER)
        self._keeps_space_in_prompt = settings.keeps(Legacy.SPACE_IN_PROMPT)
        self._settings = settings
        self._in_one_sequence = in_one_sequence
        self._template_with = lru_cache(64)(self._new_template)
        self._renderer = lru_cache(64)(self._new_renderer)

    @cached_property
    def sanitizer(self) -> Sanitizer:
        ignored = set(map(column_key, self._settings.ignore_columns))
        drops_reasoning = not self.keeps_first_reader and not ignored.isdisjoint(map(column_key, REASONING_KEYS))
        image_tokens = {self.images.family.token, self.images.family.placeholder} if self.images else set()
        return Sanitizer(self.tokenizer, self.template, drops_reasoning, image_tokens)

    def uses_prompt_template(self, example: Chat | PromptCompletion) -> bool:
        """If so, its text still lacks BOS and EOS."""
        return isinstance(example, PromptCompletion) and self.prompt_template is not None

    # For training

    def render(self, example: Chat | PromptCompletion) -> Rendered:
        if self.is_templated(example):
            return self._render_templated(example)
        example = self._sanitize(example)
        if isinstance(example, PromptCompletion) and self.prompt_template is not None:
            return self._render_plain(example, self.prompt_template)
        template, events = self._template_for(example)
        if self.keeps_first_reader:
            rendered = masks.render_at_once(template, self._chat(example), bool(self._settings.source_max_len))
        else:
            rendered = self._renderer(template).render(self._chat(example))
        rendered.events.extend(events)
        return rendered

    def _render_plain(self, example: PromptCompletion, template: PromptTemplate) -> Rendered:
        pieces = prompt_templates.pieces(template, self._with_system(example))
        prompt = "".join(piece.text for piece in pieces)
        text = prompt + example.output
        start = len(prompt if self._keeps_space_in_prompt else prompt_templates.prompt_of(pieces))
        completions = [(start, len(text))] if example.output.strip() else []
        prompt_texts = prompt_templates.row_spans(pieces)[::-1] if self._settings.source_max_len else ()
        return Rendered(text, completions, _unused_kwargs(example), prompt_texts)

    # For generating

    def render_prompt(self, example: Chat | PromptCompletion) -> Rendered:
        """The text that asks for the example's last completion. Tokenize it with `ids_of`."""
        example = self._sanitize(example)
        if isinstance(example, PromptCompletion) and self.prompt_template is not None:
            pieces = prompt_templates.pieces(self.prompt_template, self._with_system(example))
            return Rendered(prompt_templates.prompt_of(pieces), [], _unused_kwargs(example))
        template, events = self._template_for(example)
        chat = self._chat(example)
        context = chat.messages[:-1]
        if not self.keeps_first_reader:
            return Rendered(self._renderer(template).prompt(Chat(context, chat.tools), events), [], events)
        text = template.render(masks.fold_system(template, context, events), chat.tools, prompt=True)
        if chat.tools and not template.shows_tools:
            events.append("tools_dropped")
        return Rendered(text + template.missing_header, [], events)

    def prompt_ids(self, question: str, as_text: bool = False) -> list[int]:
        """Tokenize `question` in the prompt format of training, or `as_text` to be continued."""
        if as_text:
            return self.ids_of(question, is_plain=True)
        example = PromptCompletion(question, "", "")
        return self.ids_of(self.render_prompt(example).text, self.uses_prompt_template(example))

    def ids_of(self, prompt: str, is_plain: bool) -> list[int]:
        """A prompt `is_plain` if no chat template wrote it, so that it lacks BOS."""
        if escaping.ESCAPE in prompt:
            ids = self.sanitizer.escaper.encode(prompt).ids.tolist()
        else:
            ids = self.tokenizer(prompt, add_special_tokens=False)["input_ids"]
        return self.with_bos(ids) if is_plain else ids

    def decode(self, ids: Sequence[int] | np.ndarray, **options: bool) -> str:
        """For a prompt, which may have images."""
        return self.tokenizer.decode(self.images.with_placeholders(ids) if self.images else list(ids), **options)

    def with_bos(self, ids: list[int]) -> list[int]:
        return ids if ids[:1] == self.leading_ids else self.leading_ids + ids

    def stop_ids(self, model_eos: int | list[int] | None = None) -> list[int]:
        """The stop tokens for training, the saved model and every command. See `tokenizer_setup.stop_ids`."""
        stop_ids = tokenizer_setup.stop_ids(self.tokenizer, self.template, model_eos)
        if self.prompt_template is not None:  # Then EOS comes first.
            stop_ids = tokenizer_setup.stop_ids(self.tokenizer, None) + stop_ids
        return list(dict.fromkeys(stop_ids))

    def normalize_completion(self, raw: str) -> str:
        """A model's turn as `<think>`, its reasoning, `</think>` and its answer, however the template spells them."""
        return self.template.normalize_completion(raw) if self.template else raw

    # For saving

    def saved_templates(self) -> dict[str, str]:
        """The chat templates for a result, by name. With them, a server builds the prompt that training did."""
        if self.prompt_template is not None:
            return {"default": self._as_chat_template(self.prompt_template)}
        assert self.template
        defaults = saved_template.Defaults(self.system, self.template_kwargs)
        names = self.template.sources
        return {name: saved_template.for_chats(self.template, name, defaults, self.today) for name in names}

    def _as_chat_template(self, template: PromptTemplate) -> str:
        bos = self.tokenizer.bos_token if self.leading_ids else ""

        def prompt(system: str, question: str) -> str:
            pieces = prompt_templates.pieces(template, PromptCompletion(question, "", "", system))
            return bos + prompt_templates.prompt_of(pieces).removeprefix(bos)

        replaced = self.template.sources["default"] if self.template else ""
        return saved_template.for_one_question(prompt, self.system, replaced)

    # Rows that have been through a chat template already

    def is_templated(self, example: Chat | PromptCompletion) -> bool:
        if self.keeps_first_reader:
            return False
        if isinstance(example, PromptCompletion):
            return templated.is_templated(example.question, example.output)
        return any(
            message["role"] == "user" and templated.is_templated(message["content"]) for message in example.messages[:2]
        )

    def split_templated(self, example: Chat | PromptCompletion) -> tuple[str, str]:
        """The prompt, and the completion without a stop token."""
        if isinstance(example, Chat):
            raise BadRowError(f"a message has been through a chat template already. {templated.FIX}")
        has_custom_template = self.prompt_template not in (None, prompt_templates.BARE, prompt_templates.DEFAULT)
        if self.system or example.system or has_custom_template:
            raise BadRowError(
                "it has been through a chat template already, so no system prompt or prompt template can be added. "
                + templated.FIX
            )
        if self.prompt_template is not None:
            return example.question, example.output
        assert self.template
        prompt, completion = templated.split(self.template, example.question, example.output)
        bos = self.tokenizer.bos_token
        if bos and not prompt.startswith(bos) and self.template.render([probes.QUESTION]).startswith(bos):
            prompt = bos + prompt
        return prompt, templated.without_stop(completion, self.sanitizer.stops, is_templated=True)

    def _render_templated(self, example: Chat | PromptCompletion) -> Rendered:
        prompt, completion = self.split_templated(example)
        if not completion.strip():
            return Rendered(prompt, [], [])
        text = prompt + completion
        if self.prompt_template is None and (stops := self._renderer(self.template).stops.of_answers):
            text += stops[0]
        return Rendered(text, [(len(prompt), len(text))], ["templated"])

    # Preparing an example and its template

    def _sanitize(self, example: Chat | PromptCompletion) -> Chat | PromptCompletion:
        if self.keeps_first_reader:
            return example
        if isinstance(example, Chat):
            return self.sanitizer.chat(example)
        return self.sanitizer.prompt_completion(example, adds_bos=self.prompt_template is not None)

    def _with_system(self, example: PromptCompletion) -> PromptCompletion:
        return example if example.system else replace(example, system=self.system or "")

    def _chat(self, example: Chat | PromptCompletion) -> Chat:
        chat = example.as_chat() if isinstance(example, PromptCompletion) else example
        if self.tools:
            chat = replace(chat, tools=self.tools)
        if self.system and chat.messages[0]["role"] != "system":
            return Chat([{"role": "system", "content": self.system}, *chat.messages], chat.tools)
        return chat

    def _template_for(self, example: Chat | PromptCompletion) -> tuple[ChatTemplate, list[str]]:
        """The template with the row's own `chat_template_kwargs`, and any event to count."""
        if self.template is None:
            raise NeedsChatTemplateError
        if not example.template_kwargs:
            return self.template, []
        used = {name: value for name, value in example.template_kwargs.items() if self.template.reads(name)}
        template = self._template_with(json.dumps(used, default=str)) if used else self.template
        events = ["kwargs_unused"] if len(used) < len(example.template_kwargs) else []
        return template, events

    def _new_template(self, kwargs_json: str) -> ChatTemplate:
        """Probe the template again with a row's variables, which may change it, as `enable_thinking` does."""
        kwargs = self.template_kwargs | json.loads(kwargs_json)
        try:
            template = tokenizer_setup.chat_template(self.tokenizer, self.today, kwargs, self._image_placeholder)
        except UsageError as error:
            raise BadRowError(f"with its chat_template_kwargs: {str(error).rstrip('.')}") from None
        assert template
        return template

    def _new_renderer(self, template: ChatTemplate) -> Renderer:
        def single_tokens(stops: list[str]) -> tuple[str, ...]:
            return tuple(
                stop for stop in stops if stop and tokenizer_setup.single_token(self.tokenizer, stop) is not None
            )

        # Generation can't stop on several tokens, so EOS takes the place of such a stop.
        answer_stops = single_tokens([*template.answer_stops, self.tokenizer.eos_token])
        return Renderer(
            template,
            Stops(answer_stops, single_tokens(template.call_stops)),
            with_prompt_texts=bool(self._settings.source_max_len),
            with_history=self._settings.train_on_inputs,
            in_one_sequence=self._in_one_sequence,
        )


def _choose_prompt_template(settings: DataSettings, chat_template: ChatTemplate | None) -> PromptTemplate | None:
    if settings.prompt_template:
        return prompt_templates.load(settings.prompt_template)
    if settings.dataset_type == "s2s" and not settings.chat_template:
        return prompt_templates.BARE
    return prompt_templates.DEFAULT if chat_template is None else None


def _unused_kwargs(example: PromptCompletion) -> list[str]:
    """A prompt template reads none."""
    return ["kwargs_unused"] if example.template_kwargs else []
