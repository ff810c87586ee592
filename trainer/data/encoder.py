"""Turn one example into tokens and a loss mask, within the length limits."""

import re
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any, NamedTuple

from trainer.data.formatter import Formatter
from trainer.data.masks import Rendered
from trainer.data.messages import Chat
from trainer.data.rows import LARGEST_ROW, TOO_LARGE, BadRowError, Passage
from trainer.data.shapes import Example, Pair
from trainer.settings.groups import DataSettings

SURROGATE = re.compile("[\ud800-\udfff]")


class Encoded(NamedTuple):
    """A chat or a pair. It is dropped if `ids` is empty, and `events` then says why."""

    events: list[str]  # Keys of `counts.LABELS`.
    whole_length: int = 0
    ids: Sequence[int] = ()
    trained: bytes = b""
    answer: tuple[int, int] = (0, 0)
    options: int = 0


class EncodedPassage(NamedTuple):
    events: list[str]
    ids: Sequence[int]
    is_blank: bool
    is_last: bool


Outcome = Encoded | EncodedPassage | BadRowError


class Encoder:
    """Keeps nothing from one example to the next, so that any process can encode any of them."""

    def __init__(self, formatter: Formatter, settings: DataSettings) -> None:
        assert settings.max_length
        self.formatter, self.settings, self.max_length = formatter, settings, settings.max_length
        tokenizer = formatter.tokenizer
        self.eos = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        controls = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._control = re.compile("|".join(map(re.escape, controls)) or "(?!)")

    def encode(self, examples: list[Example | BadRowError]) -> list[Outcome]:
        # Each stage takes the whole batch, which keeps its code and tables in the processor's cache.
        renders = [self._render(example) for example in examples]
        texts = [render.text if isinstance(render, Rendered) else "" for render in renders]
        encodings = self._backend.encode_batch(texts, add_special_tokens=False)
        return list(map(self._outcome, examples, renders, encodings))

    def _render(self, example: Example | BadRowError) -> Rendered | BadRowError:
        if isinstance(example, BadRowError):
            return example
        typed = typed_text(example)
        if len(typed) > LARGEST_ROW:
            return BadRowError(TOO_LARGE)
        try:
            rendered = Rendered(typed, [], []) if isinstance(example, Passage) else self.formatter.render(example)
        except BadRowError as error:
            return error
        if not rendered.text.isascii() and SURROGATE.search(rendered.text):
            return BadRowError(
                "it holds half of a \\u surrogate pair, as when an emoji is cut in two. Remove that escape"
            )
        if isinstance(example, Pair) and not example.question.strip():
            rendered.events.append("empty_prompt")
        if self._control.search(typed):
            rendered.events.append("control_tokens")
        return rendered

    def _outcome(self, example: Example | BadRowError, rendered: Rendered | BadRowError, encoding: Any) -> Outcome:
        if isinstance(rendered, BadRowError):
            return rendered
        assert not isinstance(example, BadRowError)
        if isinstance(example, Passage):
            return EncodedPassage(rendered.events, array("i", encoding.ids), not example.text.strip(), example.is_last)
        return self._masked(example, rendered, encoding)

    def _masked(self, example: Chat | Pair, rendered: Rendered, encoding: Any) -> Encoded:
        ids, answers = encoding.ids, [_token_span(encoding, *span) for span in rendered.answers]
        if not answers:
            return _dropped("no_answer", rendered)
        if self.formatter.is_plain(example):
            leading = self.formatter.leading_ids if ids[:1] != self.formatter.leading_ids else []
            ids = leading + ids + (self.eos if ids[-1:] != self.eos else [])
            answers = [(len(leading) + answers[0][0], len(ids))]
        trained = bytearray(b"\1" * len(ids) if self.settings.train_on_inputs else len(ids))
        for start, end in answers:
            trained[start:end] = b"\1" * (end - start)
        trained[0] = 0  # Nothing comes before it to predict it from.
        whole = len(ids)
        ids, trained, (start, end) = self._limit_sides(ids, trained, answers[-1])
        kept = min(len(ids), self.max_length)
        if 1 not in trained[:kept]:
            return _dropped("too_long" if 1 in trained else "no_answer", rendered, whole)
        return Encoded(
            [*dict.fromkeys(rendered.events), *["cut"] * (whole > kept)],
            whole,
            array("i", ids[:kept]),
            bytes(trained[:kept]),
            (start, end) if end <= kept else (0, 0),
            example.options if isinstance(example, Pair) else 0,
        )

    def _limit_sides(
        self, ids: list[int], trained: bytearray, answer: tuple[int, int]
    ) -> tuple[list[int], bytearray, tuple[int, int]]:
        source, target = self.settings.source_max_len, self.settings.target_max_len
        start, end = answer
        if target and end - start > target:
            ids, trained = ids[: start + target], trained[: start + target]
        if source and start > source:
            return ids[:source] + ids[start:], trained[:source] + trained[start:], (source, end - start + source)
        return ids, trained, answer


def _dropped(reason: str, rendered: Rendered, whole_length: int = 0) -> Encoded:
    return Encoded([reason, *["control_tokens"] * ("control_tokens" in rendered.events)], whole_length)


def typed_text(example: Example) -> str:
    if isinstance(example, Chat):
        return "\n".join([message["content"] + message.get("reasoning", "") for message in example.messages])
    if isinstance(example, Pair):
        return "\n".join((example.system, example.instruction, example.input, example.output))
    return example.text


def _token_span(encoding: Any, start: int, end: int) -> tuple[int, int]:
    """The tokens that overlap a span of characters."""
    tokens, span_of = range(len(encoding)), encoding.token_to_chars
    first = bisect_right(tokens, start, key=lambda token: span_of(token)[1])
    return first, bisect_left(tokens, end, first, key=lambda token: span_of(token)[0])
