"""Answer prompts in the form that the model was trained on: one of its classes, a JSON object, or free text."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from trainer.data import answer_format
from trainer.data.answer_format import WHOLE, AnswerFormat, FieldRecord
from trainer.data.formats.examples import PromptCompletion
from trainer.data.templates.formatter import Formatter
from trainer.data.tokenization.encoder import Encoded, Encoder
from trainer.errors import UsageError
from trainer.inference import calibration
from trainer.inference.class_search import ClassSearch
from trainer.model.generation.generator import Generator
from trainer.model.generation.requests import Prompt, SampledCompletion, SamplingParams
from trainer.rewards import parsing
from trainer.settings.groups.data import DataSettings

if TYPE_CHECKING:
    from trainer.model.generation.json_grammar import JsonGrammar

ROOM_FOR_TEXT = 4  # Times the longest value that a field had in training.
LEAST_ROOM = 100  # Characters.
KEY = re.compile(r'[\s{,]*"(?:[^"\\]|\\.)*"\s*:\s*')


@dataclass
class Answer:
    text: str
    problem: str = ""  # Why it is no whole answer.
    probabilities: dict[str, float] = field(default_factory=dict)  # By class list, and under `WHOLE` for all.
    confidences: dict[str, float] = field(default_factory=dict)  # The same, calibrated.
    reference_scores: tuple[float, float] | None = None


@dataclass(frozen=True)
class Answerer:
    generator: Generator
    formatter: Formatter
    answers: AnswerFormat | None  # None for free text.
    sampling: SamplingParams
    slots: int | None = None

    def answer(self, prompts: Sequence[Prompt]) -> list[Answer]:
        if not self.answers:
            completions = self.generator.sample_by_length(prompts, self.sampling, self.slots)
            return list(map(self._free_text, prompts, completions))
        answers = self._objects(prompts) if self.answers["fields"] else self.classes(prompts)
        scalings = self.answers.get("calibration", {})
        for answer in answers:
            for name, probability in answer.probabilities.items():
                scaling = scalings.get(name, calibration.UNCHANGED)
                answer.confidences[name] = calibration.confidence(probability, scaling)
        return answers

    def _completion_ids(self, text: str) -> list[int]:
        """The tokens that training had for this answer, with the stop token."""
        (encoded,) = self._encoder.encode([PromptCompletion("Which?", "", text)])
        if not (isinstance(encoded, Encoded) and encoded.ids):
            raise UsageError(f"The answer {text!r} can't be written in this template. Give --classes false.")
        return list(encoded.ids[slice(*encoded.completion)])

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.formatter, DataSettings(), position_limit=None)

    def _free_text(self, prompt: Prompt, completion: SampledCompletion) -> Answer:
        text, stopped = self.generator.decode(completion.ids)
        text = parsing.marker_after(prompt.ids, self.generator.prompt_text) + text
        problem = ""
        if not stopped:
            problem = self._cut
        elif parsing.unclosed_marker(text):
            problem = "the answer ended inside its reasoning"
        return Answer(parsing.without_reasoning(text), problem, reference_scores=completion.reference_scores)

    @property
    def _cut(self) -> str:
        return f"the answer was cut at --max_new_tokens {self.sampling.max_new_tokens}, or at the model's last position"

    # Classes

    def classes(self, prompts: Sequence[Prompt], excluded: Sequence[str] = ()) -> list[Answer]:
        """`excluded` has for each prompt a class that it must not get."""
        assert self.answers
        labels = list(self.answers["classes"][WHOLE])
        barred = [labels.index(label) if label in labels else None for label in excluded]
        return [
            Answer(labels[option], probabilities={WHOLE: probability}, reference_scores=scores)
            for option, probability, scores in self._search.choose(prompts, barred)
        ]

    @cached_property
    def _search(self) -> ClassSearch:
        assert self.answers
        return ClassSearch(self.generator, list(map(self._completion_ids, self.answers["classes"][WHOLE])))

    # JSON objects

    def _objects(self, prompts: Sequence[Prompt]) -> list[Answer]:
        # A template may put something before every answer, such as an empty thought.
        ids = self._completion_ids("{}")
        opening = next(count for count in range(len(ids)) if "{" in self.generator.tokenizer.decode(ids[: count + 1]))
        sampling = replace(self.sampling, grammar=self._grammar)
        prompts = [prompt.followed_by(ids[:opening]) for prompt in prompts]
        return list(map(self._object, self.generator.sample_by_length(prompts, sampling, self.slots)))

    @cached_property
    def _grammar(self) -> "JsonGrammar":
        from trainer.model.generation.json_grammar import JsonGrammar

        assert self.answers
        fields = self.answers["fields"]
        schema = {
            "type": "object",
            "properties": {name: _schema(record) for name, record in fields.items()},
            "required": [name for name, record in fields.items() if record["required"]],
            "additionalProperties": False,
        }
        return JsonGrammar(schema, self.generator.tokenizer, self.generator.stop_ids[0])

    def _object(self, completion: SampledCompletion) -> Answer:
        assert self.answers
        if not completion.stopped:
            return Answer("", self._cut, reference_scores=completion.reference_scores)
        pieces = [self._grammar.tokenizer.decode_bytes([token]) for token in completion.ids[:-1]]
        text = b"".join(pieces).decode()
        ends = list(accumulate(map(len, pieces)))
        log_probs = dict.fromkeys(self.answers["classes"], 0.0)
        for name, (start, end) in _value_spans(text).items():
            for piece, piece_end, log_prob in zip(pieces, ends, completion.log_probs, strict=False):
                if name in log_probs and piece_end > start and piece_end - len(piece) < end:
                    log_probs[name] += log_prob
        if log_probs:
            log_probs[WHOLE] = sum(log_probs.values())
        probabilities = {name: math.exp(log_prob) for name, log_prob in log_probs.items()}
        return Answer(text.strip(), probabilities=probabilities, reference_scores=completion.reference_scores)


def _room(record: FieldRecord) -> int:
    return record["longest"] if "values" in record else max(LEAST_ROOM, ROOM_FOR_TEXT * record["longest"])


def _schema(record: FieldRecord) -> dict[str, Any]:
    return {"enum": record["values"]} if "values" in record else {"type": record["types"], "maxLength": _room(record)}


def most_tokens(answers: AnswerFormat) -> int:
    """Enough for the longest object that the schema allows, at a token a character, with its spacing."""
    return sum(len(name) + _room(record) + 72 for name, record in answers["fields"].items())


def full_fields(text: str, answers: AnswerFormat) -> list[str]:
    """The fields of free text that reached their limit, and so had to end."""
    values = answer_format.as_object(text) or {}
    texts = {name: record for name, record in answers["fields"].items() if "values" not in record}
    return [
        name
        for name, record in texts.items()
        if isinstance(values.get(name), str) and len(values[name]) >= _room(record)
    ]


def _value_spans(text: str) -> dict[str, tuple[int, int]]:
    """Where each field's value is in a JSON object, in bytes."""
    decoder = json.JSONDecoder()
    spans = {}
    end = 0
    while key := KEY.match(text, end):
        name, _ = decoder.raw_decode(text, text.index('"', end))
        _, end = decoder.raw_decode(text, key.end())
        spans[name] = (len(text[: key.end()].encode()), len(text[:end].encode()))
    return spans
