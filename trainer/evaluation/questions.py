"""The examples that have a prompt, as questions to put to a model."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trainer.data.dataset import Dataset
from trainer.data.store import kinds
from trainer.data.store.examples import Examples
from trainer.evaluation.measurement import KnownScores, RowOutcome
from trainer.model.generation.generator import Generator
from trainer.model.generation.requests import Prompt
from trainer.rewards.calls import RewardInput
from trainer.rewards.rows import reward_input


class Question(NamedTuple):
    position: int  # Among the examples.
    prompt: Prompt
    reference: str
    label: str  # The reference as the data has it, which a template may have trimmed.
    is_prompt_only: bool  # Then the reference is only the expected result, and may be empty.
    options: int  # Of a multiple-choice question.
    row: RewardInput | None  # For `--metric`.
    shown: str  # The user's own text, without any template.
    place: str


def of(generator: Generator, dataset: Dataset, examples: Examples) -> list[Question]:
    with_prompt = np.flatnonzero(examples.index["completion_start"]).tolist()
    return [_question(generator, dataset, examples, position) for position in with_prompt]


def _question(generator: Generator, dataset: Dataset, examples: Examples, position: int) -> Question:
    example = examples[position]
    ids = example.ids.tolist()
    start, end, options = examples.index[position][["completion_start", "completion_end", "options"]]
    is_prompt_only = isinstance(examples, kinds.Prompts)
    row = reward_input(dataset, examples, position) if dataset.originals else None
    # For a prompt alone, the stored tokens of the reference may be cut.
    reference = row.reference if row and is_prompt_only else generator.decode(ids[start:end]).text
    has_loss = dataset.kind == "supervised" and example.trained[start:].any()
    shown, place = dataset.shown(examples, position)
    return Question(
        position=position,
        prompt=Prompt(ids[:start], reference=example if has_loss else None),
        reference=reference,
        label=row.reference if row and row.reference else reference,
        is_prompt_only=is_prompt_only,
        options=int(options),
        row=row._replace(reference=reference) if row else None,
        shown=shown,
        place=place,
    )


def outcome(question: Question, prediction: str, scores: dict[str, float]) -> RowOutcome:
    return {
        "example": question.position + 1,
        "place": question.place,
        "prompt": question.shown,
        "reference": question.reference,
        "prediction": prediction,
        "scores": scores,
    }


def known_scores(asked: Sequence[Question], scores: Sequence[tuple[float, float] | None]) -> KnownScores:
    return {question.position: known for question, known in zip(asked, scores, strict=True) if known}
