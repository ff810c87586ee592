"""A chat template, and what probe conversations show about it: its turn delimiters, stop tokens and reasoning tags."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date, datetime, time
from functools import cached_property, lru_cache
from typing import Any

from jinja2 import Template

from trainer.data.formats.messages import REASONING_KEYS, Message
from trainer.data.readers.rows import BadRowError
from trainer.data.templates import image_parts, marks, probes
from trainer.data.templates.probes import PROBE
from trainer.data.templates.reasoning import CLOSE, OPEN, THINK_TAGS, ReasoningFormat
from trainer.errors import UsageError, first_line

Tools = Sequence[Mapping[str, object]] | None
IsSafe = Callable[[object, str, object], bool]

TAG = r"<[^<>\s]{1,60}>|\[/?[A-Z_]{2,30}\]"  # It counts as a control token even if the tokenizer lacks it.
RENDER_ARGUMENTS = {"messages", "tools", "add_generation_prompt"}
REFUSAL_FIX = ". Correct it, or use another --chat_template"


class ChatTemplate:
    # Learned from the probes:
    opening: str  # Between a user's text and the first character that the model must write.
    closing: str  # After an assistant's text, whether or not the chat goes on.
    end_tokens: list[str]  # The control tokens that the template writes last in an assistant's turn.
    header: str  # All that it writes before an assistant's text.
    role_header: str  # The end of `header`, from where it differs from a user's.
    has_generation_prompt: bool  # Whether a render for generation ends in the assistant's header.
    missing_header: str  # What such a render lacks otherwise.
    _before_user: str  # Between an assistant's text and the next user's.

    def __init__(
        self,
        sources: dict[str, str],
        special_tokens: Mapping[str, str],
        added_tokens: Iterable[str],
        today: date,
        kwargs: Mapping[str, object] | None = None,
        image_placeholder: str | None = None,
    ) -> None:
        """`sources` has Jinja by name: "default", and perhaps "tool_use"."""
        self.sources = sources
        self._image_placeholder = image_placeholder  # What it writes for an image part.
        self.plain_gaps = lru_cache(256)(self._plain_gaps)
        self._compiled = {name: _compile(source) for name, source in sources.items()}
        self._variables: dict[str, Any] = {
            **special_tokens,
            "documents": None,
            "strftime_now": datetime.combine(today, time()).strftime,
            **(kwargs or {}),
        }
        self._source = "".join(sources.values())
        self._words = set(re.findall(r"\w+", self._source)) - RENDER_ARGUMENTS
        printable = self._source + "".join(map(str, special_tokens.values()))
        used_tokens = [token for token in added_tokens if token.strip() and token in printable]
        used_tokens.sort(key=len, reverse=True)
        self._control_token = re.compile("|".join([*map(re.escape, used_tokens), TAG]))
        self._piece = re.compile(f"{self._control_token.pattern}|\\w+|.", re.DOTALL)

        self.needs_parts = False  # It takes content only as a list of parts, as vision models' templates do.
        self._needs_null_content = False
        self._learn_turns()
        self._needs_null_content = self._shows_calls_only_with_null_content()
        self.takes_system = probes.SYSTEM_TEXT in self._try_render([probes.SYSTEM, *PROBE])
        self.shows_tools = probes.TOOL_NAME in self._try_render(PROBE, [probes.TOOL])

    # Rendering

    def render(self, messages: list[Message], tools: Tools = None, prompt: bool = False) -> str:
        """`prompt` is `add_generation_prompt`."""
        template = self._compiled.get("tool_use" if tools else "default") or self._compiled["default"]
        images: list[str] = []
        if self._image_placeholder:
            messages = [image_parts.split(message, images) for message in messages]
        errors = []
        for arguments_as_text in (False, True):  # Most templates take an object, and a few insist on JSON text.
            try:
                adapted = [self._adapt(message, arguments_as_text) for message in messages]
                text = template.render(self._variables, messages=adapted, tools=tools, add_generation_prompt=prompt)
            except Exception as error:
                errors.append(error)
            else:
                return image_parts.put_back(text, str(self._image_placeholder), images) if images else text
        raise BadRowError(f"the chat template refuses it ({first_line(errors[0])}){REFUSAL_FIX}")

    def reads(self, variable: str) -> bool:
        """Whether a `chat_template_kwargs` entry of this name can have an effect."""
        return variable in self._words

    def first_control_token(self, text: str) -> str:
        token = self._control_token.search(text)
        return token[0] if token else ""

    def common_prefix(self, first: str, second: str) -> str:
        """The longest that splits no word and no control token."""
        length = 0
        for left, right in zip(self._piece.finditer(first), self._piece.finditer(second), strict=False):
            if left[0] != right[0]:
                break
            length = left.end()
        return first[:length]

    def _adapt(self, message: Message, arguments_as_text: bool) -> Mapping[str, object]:
        """The message in the form that this template takes."""
        if len(message) == 2 and not self.needs_parts:
            return message
        adapted: dict[str, object] = {key: value for key, value in message.items() if key not in ("weight", "prefix")}
        if "reasoning" in message:
            adapted |= dict.fromkeys(REASONING_KEYS, message["reasoning"])
        if self.needs_parts and isinstance(message["content"], str):
            adapted["content"] = [{"type": "text", "text": message["content"]}]
        elif self._needs_null_content and "tool_calls" in message:
            adapted["content"] = message["content"] or None
        if arguments_as_text and "tool_calls" in message:
            adapted["tool_calls"] = [_with_text_arguments(call) for call in message["tool_calls"]]
        return adapted

    def _try_render(self, messages: list[Message], tools: Tools = None, prompt: bool = False) -> str:
        try:
            return self.render(messages, tools, prompt)
        except BadRowError:
            return ""

    def _after_question(self, reply: Message | None) -> str:
        """What follows a question's text: this reply, or else the generation prompt."""
        chat = [probes.QUESTION, reply] if reply else [probes.QUESTION]
        return self._try_render(chat, prompt=not reply).partition(probes.QUESTION_TEXT)[2]

    def _with_system(self, messages: list[Message]) -> list[Message]:
        return [probes.SYSTEM, *messages] if self.takes_system else messages

    # Turns

    def _learn_turns(self) -> None:
        first_opening, self._before_user, last_opening, ending = self._gaps_of_two_rounds()
        try:
            (without_prompt,) = self._gaps(1)
            (with_prompt,) = self._gaps(1, prompt=True)
        except BadRowError:
            without_prompt = with_prompt = ""
        usual_opening = self.common_prefix(first_opening, last_opening)
        # A template may ignore add_generation_prompt, by always writing the header or by never writing it.
        ignores_flag = with_prompt == without_prompt
        always_writes_header = ignores_flag and bool(usual_opening) and with_prompt.startswith(usual_opening)
        self.has_generation_prompt = always_writes_header or not ignores_flag
        if self.has_generation_prompt:
            self.opening = with_prompt
            self.missing_header = ""
        else:
            self.opening = usual_opening
            # A last space belongs to the completion's first token.
            self.missing_header = self._after_common_prefix(usual_opening, with_prompt).rstrip(" ")
        if always_writes_header and (user_end := self._control_token.search(with_prompt)):
            ending = ending.removesuffix(with_prompt[user_end.end() :])
        self.closing = self.common_prefix(self._before_user, ending)
        self.header = self._after_common_prefix(usual_opening, self.closing).lstrip()
        self.role_header = self._after_common_prefix(usual_opening, self._before_user)
        self.end_tokens = self._find_end_tokens(ending)

    def _gaps_of_two_rounds(self) -> list[str]:
        """This also finds out `needs_parts`."""
        try:
            return self._gaps(4)
        except BadRowError as error:
            cause = str(error).removesuffix(REFUSAL_FIX)
        self.needs_parts = True
        try:
            return self._gaps(4)
        except BadRowError:
            raise UsageError(f"No loss mask can be established: {cause}. Use another --chat_template.") from None

    def _gaps(self, count: int, prompt: bool = False) -> list[str]:
        """The template's own text after each of the first `count` probe messages."""
        text, anchors = marks.remove(self.render(marks.add(PROBE[:count]), prompt=prompt))
        expected = [index for index in range(count) for _ in ("start", "end")]
        prints_the_list_of_parts = "'type': 'text'" in text
        if [anchor.message for anchor in anchors] != expected or prints_the_list_of_parts:
            raise BadRowError("it doesn't write each message of a plain chat once and in order")
        edges = [anchor.offset for anchor in anchors[1:]] + [len(text)]
        return [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]

    def _after_common_prefix(self, text: str, other: str) -> str:
        return text.removeprefix(self.common_prefix(text, other))

    def _find_end_tokens(self, ending: str) -> list[str]:
        """`ending` follows the last assistant's text."""
        eos = self._variables.get("eos_token")
        if eos and eos in self.closing:
            return [eos]
        if in_closing := self._control_token.findall(self.closing):
            return in_closing[-1:]
        # The last turn ends differently from the others, or a turn runs straight into the next one's header.
        end_tokens = self._control_token.findall(ending)[:1]
        before_user = self._control_token.findall(self._before_user)
        if len(before_user) > 1:
            end_tokens.append(before_user[0])
        return end_tokens

    def _shows_calls_only_with_null_content(self) -> bool:
        """DeepSeek's first templates do."""
        with_null = self._after_question(probes.CALL | {"content": None})
        return probes.CALL_NAME in with_null and probes.CALL_NAME not in self._after_question(probes.CALL)

    def _plain_gaps(self, roles: tuple[str, ...]) -> list[str]:
        """The text around the messages of a plain chat. Empty unless each is written once, in order."""
        text = self._try_render([{"role": role, "content": f"probe{index}probe"} for index, role in enumerate(roles)])
        pieces = re.split(r"probe(\d+)probe", text)
        return pieces[::2] if pieces[1::2] == list(map(str, range(len(roles)))) else []

    @cached_property
    def keeps_history(self) -> bool:
        """Whether a plain chat's text up to a question stays the same, however the chat goes on."""
        whole = self._try_render(self._with_system(PROBE))
        prompts = (self._try_render(self._with_system(PROBE[:count]), prompt=True) for count in (1, 3))
        return all(whole.startswith(prompt.rpartition(probes.USER_TEXT)[0]) for prompt in prompts)

    @cached_property
    def turn_tokens(self) -> set[str]:
        """The control tokens that start or end a turn."""
        chat = self._try_render(self._with_system(PROBE[:3]))
        before_answer = chat.partition(probes.USER_TEXT)[2].partition(probes.ASSISTANT_TEXT)[0]
        tokens = set(self._control_token.findall(before_answer)) - set(self.reasoning_tokens)
        tokens.update(self._control_token.findall(chat.replace(before_answer, " ")))
        tokens.update(self._control_token.findall(self._answer_frame[0]))
        tokens.update(self.end_tokens, self.stops)
        return tokens - {OPEN, CLOSE}

    # Stop tokens

    @cached_property
    def stops(self) -> list[str]:
        return [*self.answer_stops, *self.call_stops]

    @cached_property
    def answer_stops(self) -> list[str]:
        """What ends generation after an answer: its last token or, as in GLM, the header of the user's next turn."""
        if self.end_tokens:
            return [token for token in self.end_tokens if token not in self.reasoning_tokens] or self.end_tokens
        user_header = self._control_token.match(self._before_user.lstrip())
        return [user_header[0]] if user_header else []

    @cached_property
    def call_stops(self) -> list[str]:
        """What ends generation after a tool call, if that is not what ends an answer."""
        with_result = self._try_render([probes.QUESTION, probes.CALL, probes.RESULT])
        before_result = with_result.partition(probes.CALL_NAME)[2].partition(probes.RESULT_TEXT)[0]
        if not self.answer_stops or any(stop in before_result for stop in self.answer_stops):
            return []
        two_calls = probes.CALL | {"tool_calls": probes.CALL["tool_calls"] * 2}
        around_calls = self._after_question(two_calls).split(probes.CALL_NAME)
        if any(stop in around_calls[-1] for stop in self.answer_stops):
            return []  # DeepSeek's first templates forget the stop only after a single call.
        after_last_call = self._after_question(probes.CALL).partition(probes.CALL_NAME)[2]
        closing = self.common_prefix(after_last_call, before_result)
        closing_tokens = self._control_token.findall(closing)
        between_calls = self._control_token.findall("".join(around_calls[1:-1]))  # These close a call, not the turn.
        if closing_tokens and closing_tokens[-1] not in between_calls:
            return closing_tokens[-1:]
        return self._control_token.findall(before_result[len(closing) :])[:1]

    # Reasoning

    @cached_property
    def reasoning_format(self) -> ReasoningFormat | None:
        """None if the template knows nothing of reasoning."""
        # Some templates write reasoning only before a tool call.
        for reply, text in ((probes.ANSWER, probes.ANSWER_TEXT), (probes.CALL, probes.CALL_NAME)):
            if reasoning_format := self._probe_reasoning(reply, text):
                return reasoning_format
        return THINK_TAGS if OPEN in self._source or CLOSE in self._source else None

    def _probe_reasoning(self, reply: Message, text: str) -> ReasoningFormat | None:
        """Compare a reply with and without a `reasoning` field. `text` shows where the reply proper starts."""
        from_field = self._after_question(reply | {"reasoning": probes.REASONING_TEXT})
        before, _, after = from_field.partition(probes.REASONING_TEXT)
        if text not in after:
            return None
        without_reasoning = self._after_question(reply).partition(text)[0]
        header = self.common_prefix(self.common_prefix(before, without_reasoning), self._after_question(None))
        opening = before[before.rindex(OPEN) :] if OPEN in before else before[len(header) :]
        closing = after.partition(text)[0]
        if "tool_calls" in reply:
            closing = closing.removesuffix(without_reasoning[len(header) :])
        if not (opening.strip() and closing.strip()):
            return None
        tagged = THINK_TAGS.opening + probes.REASONING_TEXT + THINK_TAGS.closing + probes.ANSWER_TEXT
        from_tags = self._after_question(probes.ANSWER | {"content": tagged})
        needs_field = probes.REASONING_TEXT in from_tags and "".join(from_tags.split()) != "".join(from_field.split())
        return ReasoningFormat(opening, closing, needs_field)

    @cached_property
    def reasoning_tokens(self) -> list[str]:
        """The control tokens around reasoning. The answer is still to come, so they must not stop generation."""
        if not self.reasoning_format:
            return []
        return self._control_token.findall(self.reasoning_format.opening + self.reasoning_format.closing)

    # A model's raw output

    def normalize_completion(self, raw: str) -> str:
        """Rewrite a model's turn as its reasoning in `<think>` tags and its answer, without the template's text."""
        lead, trail = self._answer_frame
        if trail:
            raw = raw.rstrip().removesuffix(trail)
        text = raw.lstrip()
        if any(start.startswith(text) for start in self.raw_starts):  # It has said nothing yet.
            return ""
        if (
            self.reasoning_format
            and OPEN not in self.reasoning_format.opening
            and text.startswith(self.reasoning_format.opening.strip())
        ):
            return self._with_think_tags(text, self.reasoning_format)
        return text.removeprefix(lead) if lead and text.startswith(lead) else raw

    def _with_think_tags(self, text: str, delimiters: ReasoningFormat) -> str:
        # A tool call may follow in place of the answer, so only the closing's first token is certain.
        token = self._control_token.search(delimiters.closing)
        end = token[0] if token else delimiters.closing.strip()
        reasoning, has_ended, rest = text.removeprefix(delimiters.opening.strip()).partition(end)
        if not has_ended:
            return THINK_TAGS.opening + reasoning.strip()
        answer_header = delimiters.closing.partition(end)[2]
        answer = "" if answer_header.startswith(rest) else rest.removeprefix(answer_header).lstrip()
        return THINK_TAGS.opening + reasoning.strip() + THINK_TAGS.closing + answer

    @cached_property
    def raw_starts(self) -> tuple[str, ...]:
        """How a model's output starts, if `normalize_completion` has to rewrite it."""
        starts = [self._answer_frame[0]]
        if self.reasoning_format:
            starts.append(self.reasoning_format.opening.strip())
        return tuple(start for start in starts if start not in ("", OPEN))

    @cached_property
    def _answer_frame(self) -> tuple[str, str]:
        """The control tokens that the model writes before and after an answer's text, apart from the stop."""
        before, _, after = self._after_question(probes.ANSWER).partition(probes.ANSWER_TEXT)
        lead = self._after_common_prefix(before, self.opening)
        if CLOSE in lead or not self._control_token.search(lead):
            lead = ""
        trails = (after.partition(stop)[0] for stop in self.answer_stops if stop in after)
        return lead.strip(), min(trails, key=len, default="").strip()


@lru_cache
def _compile(source: str) -> Template:
    """Compile in transformers' Jinja sandbox. Its public renderer can't be used: it has no way to pin the date."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    try:
        environment = _compile_jinja_template("").environment.overlay()
        environment.is_safe_attribute = _cached(environment.is_safe_attribute)
        template = environment.from_string(source)
    except Exception as error:
        line = f", line {error.lineno}" if hasattr(error, "lineno") else ""
        raise UsageError(f"The chat template is not valid Jinja{line}: {first_line(error)}") from None
    template.globals = dict(template.globals)  # Each render copies them, and a ChainMap is slow to copy.
    return template


def _cached(is_safe: IsSafe) -> IsSafe:
    """The sandbox is slow to judge an attribute, and goes only by its name and its owner's type."""
    verdicts: dict[tuple[type, str], bool] = {}

    def is_safe_attribute(owner: object, name: str, value: object) -> bool:
        key = (type(owner), name)
        if key not in verdicts:
            verdicts[key] = is_safe(owner, name, value)
        return verdicts[key]

    return is_safe_attribute


def _with_text_arguments(call: Mapping[str, Any]) -> dict[str, object]:
    function = call["function"]
    return {**call, "function": {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False)}}
