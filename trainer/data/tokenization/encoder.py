"""Turn examples into tokens and loss masks, within the length limits."""

import re
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from trainer.data.formats.examples import Example, Pretokenized, PromptCompletion
from trainer.data.formats.messages import Chat
from trainer.data.readers.rows import MAX_ROW_CHARACTERS, TOO_LARGE, BadRowError, Passage
from trainer.data.store.examples import NO_COMPLETION
from trainer.data.templates import escaping
from trainer.data.templates.formatter import Formatter
from trainer.data.templates.masks import Rendered, Span
from trainer.data.tokenization import image_tokens, long_text, offsets, shared_prefix
from trainer.data.tokenization.offsets import Encoding
from trainer.errors import UsageError
from trainer.settings.groups.data import DataSettings

DEFAULT_BLOCK = 2048
SURROGATE = re.compile("[\ud800-\udfff]")


class Encoded(NamedTuple):
    """An encoded example other than plain text. If `ids` is empty it is dropped, and `events` says why."""

    events: list[str]  # Keys of `counts.LABELS`.
    full_length: int = 0  # Before any cut.
    ids: Sequence[int] = ()
    trained: bytes = b""  # The loss mask.
    completion: Span = NO_COMPLETION  # The last one, in tokens.
    options: int = 0  # Of a multiple-choice question.
    earlier: Sequence["Encoded"] = ()  # The conversation's other sequences, if its completions need several.

    @property
    def prompt(self) -> list[int]:
        return list(self.ids[: self.completion[0]])


class EncodedPassage(NamedTuple):
    events: list[str]
    ids: Sequence[int]
    is_blank: bool
    is_last: bool


Outcome = Encoded | EncodedPassage | BadRowError


def block_length(settings: DataSettings, position_limit: int | None) -> int:
    """The tokens in a block of a document, or in a row under `--packing`."""
    return settings.max_length or min(DEFAULT_BLOCK, position_limit or DEFAULT_BLOCK)


def row_text(example: Example) -> str:
    """The text that came from the row, without any template."""
    if isinstance(example, Chat):
        return "\n".join([message["content"] + message.get("reasoning", "") for message in example.messages])
    if isinstance(example, PromptCompletion):
        return "\n".join((example.system, example.instruction, example.input, example.output))
    return example.text if isinstance(example, Passage) else ""


class Encoder:
    """It is stateless, so that any worker process can encode any example."""

    def __init__(self, formatter: Formatter, settings: DataSettings, position_limit: int | None) -> None:
        tokenizer = formatter.tokenizer
        self.formatter = formatter
        self.settings = settings
        self.max_length = settings.max_length or position_limit or MAX_ROW_CHARACTERS
        self.block_length = block_length(settings, position_limit)
        self.eos_ids = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._vocabulary_size = len(tokenizer)
        special_tokens = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special_token = re.compile("|".join(map(re.escape, special_tokens)) or "(?!)")
        self._escaper = formatter.sanitizer.escaper
        token = self._escaper.pattern.search(settings.system_prompt or "")
        if token and not formatter.keeps_first_reader:
            raise UsageError(
                f"--system_prompt holds {token[0]}, which every server would read as the control token. Remove it."
            )

    def encode(self, examples: list[Example | BadRowError]) -> list[Outcome]:
        # Each stage takes the whole batch, which keeps its code and tables in the processor's cache.
        renders = [self._render(example) for example in examples]
        texts = [_text_for_the_batch(rendered) for rendered in renders]
        encodings = shared_prefix.encode_batch(self._backend, texts, self._special_token)
        return list(map(self._outcome, examples, renders, encodings))

    # Text

    def _render(self, example: Example | BadRowError) -> Rendered | BadRowError:
        if isinstance(example, BadRowError):
            return example
        if isinstance(example, Pretokenized):
            return Rendered("", [], [])
        text = row_text(example)
        if len(text) > MAX_ROW_CHARACTERS:
            return BadRowError(TOO_LARGE)
        try:
            rendered = self._render_passage(text) if isinstance(example, Passage) else self._render_example(example)
        except BadRowError as error:
            return error
        if _has_surrogate(rendered) or any(map(_has_surrogate, rendered.earlier)):
            return BadRowError(
                "it holds half of a \\u surrogate pair, as when an emoji is cut in two. Remove that escape"
            )
        if isinstance(example, PromptCompletion) and not example.question.strip():
            rendered.events.append("empty_prompt")
        if self._special_token.search(text):
            rendered.events.append("control_tokens")
        return rendered

    def _render_passage(self, text: str) -> Rendered:
        if not self.formatter.keeps_first_reader:
            text = self._escaper.escape_mentions(text)
        return Rendered(text, [], [])

    def _render_example(self, example: Chat | PromptCompletion) -> Rendered:
        formatter = self.formatter
        if not (example.images and formatter.images):
            return self._apply_template(example)
        if formatter.uses_prompt_template(example) or formatter.is_templated(example):
            raise BadRowError("an image needs the model's chat template. Give plain messages, and no prompt template")
        rendered = self._apply_template(example)
        rendered.events.append("images")
        return image_tokens.expand(rendered, {image.id: image for image in example.images}, formatter.images)

    def _apply_template(self, example: Chat | PromptCompletion) -> Rendered:
        return self.formatter.render(example)

    # Tokens

    def _outcome(self, example: Example | BadRowError, rendered: Rendered | BadRowError, batched: Encoding) -> Outcome:
        if isinstance(rendered, BadRowError):
            return rendered
        assert not isinstance(example, BadRowError)
        if isinstance(example, Pretokenized):
            return self._from_tokens(example)
        encoding = self._tokenize(example, rendered, batched)
        if isinstance(example, Passage):
            return EncodedPassage(rendered.events, array("i", encoding.ids), not example.text.strip(), example.is_last)
        last = self._with_images(self._with_mask(example, rendered, encoding), rendered)
        return self._with_earlier(example, rendered, last) if rendered.earlier else last

    def _tokenize(self, example: Example, rendered: Rendered, batched: Encoding | None = None) -> Encoding:
        """`batched` is the batch's encoding of this text. The batch leaves out long texts, and those with escapes."""
        text = rendered.text
        encoding: Encoding
        if escaping.ESCAPE in text:
            encoding = self._escaper.encode(text)
        elif len(text) > long_text.LONG:
            encoding = self._tokenize_long(example, rendered)
        elif batched is None:
            encoding = self._backend.encode(text, add_special_tokens=False)
        else:
            encoding = batched
        if self.formatter.keeps_first_reader:
            return encoding
        # A server tokenizes the prompt alone, so no token may reach from the prompt into the completion.
        breaks = [start for start, _ in rendered.completions if offsets.is_inside_a_token(encoding, text, start)]
        return self._escaper.encode(text, breaks) if breaks else encoding

    def _tokenize_long(self, example: Example, rendered: Rendered) -> Encoding:
        if isinstance(example, Passage) or self.settings.source_max_len:
            return long_text.encode(self._backend, rendered.text)
        # Reading into the first completion also tells what max_length a dropped row would need.
        min_characters = rendered.completions[0][0] + long_text.WINDOW if rendered.completions else 0
        return long_text.encode(self._backend, rendered.text, self.max_length, min_characters)

    def _from_tokens(self, example: Pretokenized) -> Encoded | BadRowError:
        ids = example.ids
        if ids and max(ids) >= self._vocabulary_size:
            return BadRowError(
                f"token id {max(ids)} is outside the tokenizer's {self._vocabulary_size:,} tokens. "
                "Tokenize the data with this model's tokenizer"
            )
        end = example.trained.rfind(1) + 1
        start = example.trained.rfind(0, 0, end) + 1
        completion = (start, end) if start > 1 else NO_COMPLETION
        trained = bytearray(b"\1" * len(ids) if self.settings.train_on_inputs else example.trained)
        return self._truncate(ids, trained, [], len(ids), completion)

    def _with_earlier(
        self, example: Chat | PromptCompletion, rendered: Rendered, last: Encoded | BadRowError
    ) -> Encoded | BadRowError:
        """Add the sequences of the earlier completions. An evaluation generates only the last one."""
        outcomes = [
            self._with_images(self._with_mask(example, earlier, self._tokenize(example, earlier), False), earlier)
            for earlier in rendered.earlier
        ]
        sequences = []
        for outcome in (*outcomes, last):
            if isinstance(outcome, BadRowError):
                return outcome
            sequences.append(outcome)
        kept = [sequence for sequence in sequences if sequence.ids]
        if not kept:
            return sequences[0]
        events = list(dict.fromkeys(rendered.events))
        if len(kept) < len(sequences) or any("cut" in sequence.events for sequence in kept):
            events.append("cut")
        return kept[-1]._replace(events=events, earlier=kept[:-1])

    def _with_images(self, encoded: Encoded | BadRowError, rendered: Rendered) -> Encoded | BadRowError:
        """No token of an image has a loss, and no example ends inside one."""
        if not (rendered.images and self.formatter.images and isinstance(encoded, Encoded) and encoded.ids):
            return encoded
        ids, spans = image_tokens.with_ids(encoded.ids, rendered.images, self.formatter.images.token_id)
        trained = bytearray(encoded.trained[: len(ids)])
        for start, end in spans:
            trained[start:end] = bytes(end - start)
        if 1 not in trained:
            return _dropped("too_long", encoded.events, encoded.full_length)
        return encoded._replace(ids=array("q", ids.tolist()), trained=bytes(trained))

    # Loss masks and length limits

    def _with_mask(
        self, example: Chat | PromptCompletion, rendered: Rendered, encoding: Encoding, is_last: bool = True
    ) -> Encoded | BadRowError:
        completions = [offsets.token_span(encoding, start, end) for start, end in rendered.completions]
        if not completions:
            return _dropped("no_answer", rendered.events)
        ids = array("i", encoding.ids)
        shift = 0  # From a position in `encoding` to the same token in `ids`.
        if self.formatter.uses_prompt_template(example):
            ids, shift = self._with_bos_and_eos(ids)
            completions = [(shift + completions[0][0], len(ids))]
        trained = self._prompt_mask(len(ids), rendered, encoding, is_last)
        for start, end in completions:
            trained[start:end] = b"\1" * (end - start)

        full_length = len(ids)
        start, end = completions[-1]
        max_completion = self.settings.target_max_len
        if max_completion and end - start > max_completion:
            del ids[start + max_completion :]
            del trained[start + max_completion :]
        max_prompt = self.settings.source_max_len
        if max_prompt and start > max_prompt:
            for first, stop in _prompt_cuts(encoding, rendered, start - max_prompt):
                del ids[first + shift : stop + shift]
                del trained[first + shift : stop + shift]
                start -= stop - first
                end -= stop - first
            if start > max_prompt:
                return BadRowError(
                    f"the template alone is longer than source_max_len. Give --source_max_len {start + 1} or more"
                )
        completion = (start, end) if is_last else NO_COMPLETION
        options = example.options if isinstance(example, PromptCompletion) else 0
        return self._truncate(ids, trained, rendered.events, full_length, completion, options)

    def _with_bos_and_eos(self, ids: array) -> tuple[array, int]:
        """Add each unless it is there. Also return how many tokens came before the first."""
        bos_ids = self.formatter.leading_ids
        if ids[:1].tolist() == bos_ids:
            bos_ids = []
        if ids[-1:].tolist() != self.eos_ids:
            ids.extend(self.eos_ids)
        return array("i", bos_ids) + ids, len(bos_ids)

    def _prompt_mask(self, length: int, rendered: Rendered, encoding: Encoding, is_last: bool) -> bytearray:
        """The mask without the completions. With `train_on_inputs`, prompts train once: in the last sequence."""
        if not (self.settings.train_on_inputs and is_last):
            return bytearray(length)
        trained = bytearray(b"\1" * length)
        for span in rendered.trained_elsewhere:
            start, end = offsets.token_span(encoding, *span)
            trained[start:end] = bytes(end - start)
        return trained

    def _truncate(
        self, ids: array, trained: bytearray, events: list[str], full_length: int, completion: Span, options: int = 0
    ) -> Encoded | BadRowError:
        """Cut to `max_length`, and drop the example if nothing is left to train on."""
        if len(ids) > self.max_length and not self.settings.max_length:
            return self._too_long_for_the_model()
        if trained:
            trained[0] = 0  # The first token can't be predicted.
        length = min(len(ids), self.max_length)
        if 1 not in trained:
            return _dropped("no_answer", events)
        if 1 not in trained[:length]:
            return _dropped("too_long", events, full_length)
        events = list(dict.fromkeys(events))
        if full_length > length:
            events.append("cut")
        if completion[1] > length:
            completion = NO_COMPLETION
        return Encoded(events, full_length, ids[:length], bytes(trained[:length]), completion, options)

    def _too_long_for_the_model(self) -> BadRowError:
        return BadRowError(
            f"it is longer than the {self.max_length:,} tokens that the model was made for. "
            f"Shorten it, or give --max_length {self.max_length} to cut or drop such rows"
        )


def _text_for_the_batch(rendered: Rendered | BadRowError) -> str:
    """Empty for a text that has to be tokenized on its own."""
    if isinstance(rendered, BadRowError) or len(rendered.text) > long_text.LONG or escaping.ESCAPE in rendered.text:
        return ""
    return rendered.text


def _has_surrogate(rendered: Rendered) -> bool:
    return not rendered.text.isascii() and bool(SURROGATE.search(rendered.text))


def _prompt_cuts(encoding: Encoding, rendered: Rendered, excess: int) -> list[Span]:
    """The token spans to cut, last first: up to `excess` tokens off the ends of the row's texts in the prompt."""
    cuts = []
    for start, end in rendered.prompt_texts:
        first, stop = offsets.inner_token_span(encoding, rendered.text, start, end)
        count = min(excess, stop - first)
        if count:
            cuts.append((stop - count, stop))
            excess -= count
    return sorted(cuts, reverse=True)


def _dropped(reason: str, events: list[str], full_length: int = 0) -> Encoded:
    """Of a dropped row's other events, only a control token is counted."""
    if "control_tokens" in events:
        return Encoded([reason, "control_tokens"], full_length)
    return Encoded([reason], full_length)
