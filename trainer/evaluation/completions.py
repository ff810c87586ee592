"""`--generate`: sample a completion for each prompt, and score it against its reference."""

import math
from dataclasses import dataclass

from trainer.evaluation import fields, metrics, questions
from trainer.evaluation.measurement import KnownScores, Measurement
from trainer.evaluation.questions import Question
from trainer.model.generation.generator import Generator
from trainer.model.generation.requests import Prompt, SampledCompletion, SamplingParams
from trainer.reporting import score_names
from trainer.reporting.intervals import Ratio
from trainer.rewards import aggregation, parsing
from trainer.rewards import functions as rewards
from trainer.runtime import console
from trainer.settings.commands.evaluate import EvalSettings


@dataclass
class _Prediction:
    question: Question
    prompt_text: str
    completion: SampledCompletion
    text: str
    stopped: bool
    finished: bool  # It stopped, and not inside its reasoning.
    scores: dict[str, float]


def generate(generator: Generator, prompts: list[Prompt], settings: EvalSettings) -> list[SampledCompletion]:
    sampling = SamplingParams(settings.max_new_tokens, settings.temperature, settings.top_p)
    seeded = [prompt._replace(seed=(settings.seed, index)) for index, prompt in enumerate(prompts)]
    return generator.sample_by_length(seeded, sampling, settings.per_device_eval_batch_size)


def measure(generator: Generator, asked: list[Question], settings: EvalSettings) -> tuple[Measurement, KnownScores]:
    """A prompt is computed once, so this also returns its reference's scores, where the decoder gives them."""
    measurement = Measurement()
    functions = rewards.load("metric", settings.metric)
    for function in functions:
        function.check([question.row for question in asked if question.row])

    completions = generate(generator, [question.prompt for question in asked], settings)
    predictions = [_score(generator, *pair) for pair in zip(asked, completions, strict=True)]
    by_field = _add_field_scores(predictions)
    if functions:
        _add_metric_scores(generator, predictions, functions, settings.seed)
    _note_unscored(predictions, by_field, settings.max_new_tokens)

    measurement.ratios |= _means(predictions)
    measurement.details["answers"] = len(predictions)
    if any(question.reference for question in asked):
        measurement.details |= by_field.details
    measurement.predictions = [_line(prediction) for prediction in predictions]
    measurement.rows = [questions.outcome(each.question, each.text, each.scores) for each in predictions]
    names = [function.name for function in functions]
    measurement.worst_first = sorted(measurement.rows, key=lambda row: _quality(row["scores"], names))
    return measurement, questions.known_scores(asked, [completion.reference_scores for completion in completions])


def _score(generator: Generator, question: Question, completion: SampledCompletion) -> _Prediction:
    text, stopped = generator.decode(completion.ids)
    prompt_text = generator.prompt_text(question.prompt.ids)
    opened = rewards.open_reasoning_marker(prompt_text, question.row)
    # A reference continues its prompt, and so any reasoning that the prompt opens. A bare result doesn't.
    whole_reference = question.reference if question.is_prompt_only else opened + question.reference
    finished = stopped and not parsing.ends_in_reasoning(opened + text, whole_reference)
    scores = {}
    if question.reference or not question.is_prompt_only:
        scores = metrics.score(text, question.reference, finished, question.options)
    scores["stop_rate"] = float(stopped)
    return _Prediction(question, prompt_text, completion, text, stopped, finished, scores)


def _add_field_scores(predictions: list[_Prediction]) -> fields.FieldScores:
    texts = [prediction.text if prediction.finished else None for prediction in predictions]
    by_field = fields.score(texts, [prediction.question.reference for prediction in predictions])
    for prediction, scores in zip(predictions, by_field.scores, strict=True):
        prediction.scores |= scores
    return by_field


def _add_metric_scores(
    generator: Generator, predictions: list[_Prediction], functions: list[rewards.ScoringFunction], seed: int
) -> None:
    rows = []
    for prediction in predictions:
        row = prediction.question.row
        assert row
        text = generator.scored_text(prediction.completion)
        rows.append(row._replace(text=text, ids=prediction.completion.ids, finished=prediction.finished))
    for function in functions:
        context = rewards.ScoringContext()
        rewards.seed([function], aggregation.combined_seed([seed]), context)
        values = function(rows, context)
        if all(value is None for value in values):
            console.notice(f"{function.name} abstained on every answer, so it has no score.")
        for prediction, value in zip(predictions, values, strict=True):
            if value is not None:
                prediction.scores[function.name] = value


def _note_unscored(predictions: list[_Prediction], by_field: fields.FieldScores, max_new_tokens: int) -> None:
    if by_field.fields_left_out:
        console.notice(f"The {fields.MAX_FIELDS} commonest fields are scored, and {by_field.fields_left_out} are not.")
    total = len(predictions)
    cut = sum(not prediction.stopped for prediction in predictions)
    is_at_flag = all(len(each.completion.ids) >= max_new_tokens for each in predictions if not each.stopped)
    if cut:
        limit = f"--max_new_tokens {max_new_tokens}" if is_at_flag else "the model's positions"
        console.notice(f"{cut:,} of {total:,} answers didn't end within {limit}, and earn no built-in score.")
    in_reasoning = sum(prediction.stopped and not prediction.finished for prediction in predictions)
    if in_reasoning:
        console.notice(f"{in_reasoning:,} of {total:,} answers ended inside a thought, and earn no built-in score.")


def _means(predictions: list[_Prediction]) -> dict[str, Ratio]:
    """Each score's mean over the predictions that have it."""
    values: dict[str, list[float]] = {}
    for prediction in predictions:
        for name, value in prediction.scores.items():
            values.setdefault(name, []).append(value)
    return {name: Ratio.mean(values[name]) for name in values}


def _line(prediction: _Prediction) -> dict[str, str | float]:
    return {
        "example": prediction.question.position + 1,
        "prompt": prediction.prompt_text,
        "reference": prediction.question.reference,
        "prediction": prediction.text,
        **prediction.scores,
    }


def _quality(scores: dict[str, float], metric_names: list[str]) -> tuple[float, ...]:
    """Completions rank by the user's metrics, then by their share of right fields, then by ROUGE-L."""
    of_metrics = [scores.get(name, math.inf) for name in metric_names]
    of_fields = [value for name, value in scores.items() if name.startswith(score_names.FIELD_PREFIX)]
    accuracy = sum(of_fields) / len(of_fields) if of_fields else scores.get("exact_match", 0)
    return *of_metrics, accuracy, scores.get("rouge_l", 0)
