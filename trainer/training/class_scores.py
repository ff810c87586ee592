"""At a run's end, let the model choose the held-out rows' classes. That scores it, and calibrates its confidence."""

from collections import Counter
from typing import Any

from trainer.data.answer_format import AnswerFormat
from trainer.evaluation import classes, questions
from trainer.inference import answering
from trainer.inference.answering import Answerer
from trainer.model.generation.generator import Generator
from trainer.model.generation.requests import SamplingParams
from trainer.runtime import console
from trainer.training.spec import RunSpec

MOST_ROWS = 2000


def are_measured(spec: RunSpec) -> bool:
    """Sharded weights can't generate."""
    has_questions = spec.evaluates and spec.dataset.held_out.index["completion_start"].any()
    return bool(spec.answers and spec.answers["classes"] and has_questions and not spec.settings.fsdp)


def measure(spec: RunSpec, generator: Generator) -> tuple[AnswerFormat, dict[str, Any]]:
    """Return the calibrated format, and the scores for the record."""
    answers = spec.answers
    assert answers
    held_out = spec.dataset.held_out
    spread = held_out.select(held_out.index["completion_start"] > 0)
    spread = spread.select(slice(None, None, len(range(0, len(spread), MOST_ROWS))))
    asked = questions.of(generator, spec.dataset, spread)
    answerer = Answerer(generator, spec.dataset.formatter, answers, SamplingParams(answering.most_tokens(answers)))
    given = answerer.answer([question.prompt._replace(reference=None) for question in asked])
    judged = classes.judge(given, asked, answers["classes"])
    measurement = classes.scores(judged, answers["classes"])
    accuracy = measurement.ratios["accuracy"]
    scores = {
        "accuracy": accuracy.value,
        "interval": accuracy.interval(),
        "commonest": max(Counter(str(row.expected) for row in judged).values()) / len(judged),
        **{name: measurement.details[name] for name in ("macro_f1", "classes", "confusion_matrix")},
    }
    return classes.calibrated(answers, judged), console.fit_for_json(scores)
