"""`--generate`: sample a completion for each prompt, and score it against its reference."""

import math
from dataclasses import dataclass, field

from trainer.evaluation import fields, metrics, questions
from trainer.evaluation.measurement import KnownScores, Measurement
from trainer.evaluation.questions import Question
from trainer.model.generation.generator import Generator
from trainer.model.generation.requests import Prompt, SampledCompletion, SamplingParams
from trainer.reporting import score_names
from trainer.reporting.intervals import Ratio
from trainer.rewards import aggregation, parsing
from trainer.rewards import functions as rewards
from trainer.rewards.calls import RewardInput, ScoringContext
from trainer.runtime import console
from trainer.settings.commands.evaluate import EvalSettings
from trainer.settings.groups.endpoints import JUDGE_PREFIX


@dataclass
class Prediction:
    question: Question
    prompt_text: str
    text: str
    stopped: bool
    finished: bool  # It stopped, and not inside its reasoning.
    row: RewardInput | None  # With this answer, for `--metric`.
    scores: dict[str, float] = field(default_factory=dict)


def generate(generator: Generator, prompts: list[Prompt], settings: EvalSettings) -> list[SampledCompletion]:
    sampling = SamplingParams(settings.max_new_tokens, settings.temperature, settings.top_p)
    seeded = [prompt._replace(seed=(settings.seed, index)) for index, prompt in enumerate(prompts)]
    return generator.sample_by_length(seeded, sampling, settings.per_device_eval_batch_size)


def measure(generator: Generator, asked: list[Question], settings: EvalSettings) -> tuple[Measurement, KnownScores]:
    """A prompt is computed once, so this also returns its reference's scores, where the decoder gives them."""
    functions = load_metrics([question.row for question in asked if question.row], settings)
    completions = generate(generator, [question.prompt for question in asked], settings)
    predictions = [_decoded(generator, *pair) for pair in zip(asked, completions, strict=True)]
    _note_unscored(predictions, completions, settings.max_new_tokens)
    known = questions.known_scores(asked, [completion.reference_scores for completion in completions])
    return score(predictions, functions, settings.seed), known


def load_metrics(rows: list[RewardInput], settings: EvalSettings) -> list[rewards.Scorer]:
    """All but the judges, which wait until the model's memory is free."""
    functions = rewards.load("metric", [entry for entry in settings.metric if not entry.startswith(JUDGE_PREFIX)])
    for function in functions:
        function.check(rows)
    return functions


def score(predictions: list[Prediction], functions: list[rewards.Scorer], seed: int) -> Measurement:
    for prediction in predictions:
        question = prediction.question
        if question.reference or not question.is_prompt_only:
            prediction.scores = metrics.score(
                prediction.text, question.reference, prediction.finished, question.options
            )
        prediction.scores["stop_rate"] = float(prediction.stopped)
    by_field = _add_field_scores(predictions)
    if by_field.fields_left_out:
        console.notice(f"The {fields.MAX_FIELDS} commonest fields are scored, and {by_field.fields_left_out} are not.")
    answers = [prediction.row for prediction in predictions if prediction.row]
    _add_metric_scores(predictions, answers, functions, seed)

    measurement = Measurement(_means(predictions), {"answers": len(predictions)}, answers=answers)
    if any(prediction.question.reference for prediction in predictions):
        measurement.details |= by_field.details
    measurement.predictions = [_line(prediction) for prediction in predictions]
    measurement.rows = [questions.outcome(each.question, each.text, each.scores) for each in predictions]
    names = [function.name for function in functions]
    measurement.worst_first = sorted(measurement.rows, key=lambda row: _quality(row["scores"], names))
    return measurement


def _decoded(generator: Generator, question: Question, completion: SampledCompletion) -> Prediction:
    text, stopped = generator.decode(completion.ids)
    prompt_text = generator.prompt_text(question.prompt.ids)
    opened = rewards.open_reasoning_marker(prompt_text, question.row)
    # A reference continues its prompt, and so any reasoning that the prompt opens. A bare result doesn't.
    whole_reference = question.reference if question.is_prompt_only else opened + question.reference
    finished = stopped and not parsing.ends_in_reasoning(opened + text, whole_reference)
    row = question.row
    if row:
        row = row._replace(text=generator.scored_text(completion), ids=completion.ids, finished=finished)
    return Prediction(question, prompt_text, text, stopped, finished, row)


def _add_field_scores(predictions: list[Prediction]) -> fields.FieldScores:
    texts = [prediction.text if prediction.finished else None for prediction in predictions]
    by_field = fields.score(texts, [prediction.question.reference for prediction in predictions])
    for prediction, scores in zip(predictions, by_field.scores, strict=True):
        prediction.scores |= scores
    return by_field


def _add_metric_scores(
    predictions: list[Prediction], rows: list[RewardInput], functions: list[rewards.Scorer], seed: int
) -> None:
    for function in functions:
        context = ScoringContext()
        rewards.seed([function], aggregation.combined_seed([seed]), context)
        values = function(rows, context)
        if all(value is None for value in values):
            console.notice(f"{function.name} abstained on every answer, so it has no score.")
        for prediction, value in zip(predictions, values, strict=True):
            if value is not None:
                prediction.scores[function.name] = value


def _note_unscored(predictions: list[Prediction], completions: list[SampledCompletion], max_new_tokens: int) -> None:
    total = len(predictions)
    cut = sum(not prediction.stopped for prediction in predictions)
    is_at_flag = all(len(each.ids) >= max_new_tokens for each in completions if not each.stopped)
    if cut:
        limit = f"--max_new_tokens {max_new_tokens}" if is_at_flag else "the model's positions"
        console.notice(f"{cut:,} of {total:,} answers didn't end within {limit}, and earn no built-in score.")
    in_reasoning = sum(prediction.stopped and not prediction.finished for prediction in predictions)
    if in_reasoning:
        console.notice(f"{in_reasoning:,} of {total:,} answers ended inside a thought, and earn no built-in score.")


def _means(predictions: list[Prediction]) -> dict[str, Ratio]:
    """Each score's mean over the predictions that have it."""
    values: dict[str, list[float]] = {}
    for prediction in predictions:
        for name, value in prediction.scores.items():
            values.setdefault(name, []).append(value)
    return {name: Ratio.mean(values[name]) for name in values}


def _line(prediction: Prediction) -> dict[str, str | float]:
    return {
        "example": prediction.question.position + 1,
        "row": prediction.question.place,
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
