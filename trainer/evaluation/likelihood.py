"""Score how likely a model finds the data's own completions: the loss, token accuracy and preference margins."""

import numpy as np

from trainer.data.store import kinds
from trainer.data.store.examples import Examples
from trainer.data.store.kinds import LabelledCompletions, PreferencePairs, Prompts
from trainer.evaluation import preferences
from trainer.evaluation.measurement import KnownScores, Measurement, RowOutcome
from trainer.evaluation.spec import EvalData
from trainer.inference.scoring import Scoring
from trainer.model.runner import ModelRunner
from trainer.reporting import score_names
from trainer.reporting.intervals import Ratio
from trainer.settings.commands.evaluate import EvalSettings


def measure(runner: ModelRunner, data: EvalData, settings: EvalSettings, known: KnownScores) -> Measurement:
    examples = data.examples
    scoring = Scoring.alone(runner, settings, settings.max_length or examples.longest)
    references = examples.with_references if isinstance(examples, Prompts) else kinds.preferred(examples)
    measurement = Measurement(details={"tokens": int(references.trained_tokens.sum()), "examples": len(examples)})
    if isinstance(examples, PreferencePairs | LabelledCompletions):
        measurement.ratios, measurement.margins = preferences.measure(scoring, examples)
    if isinstance(examples, PreferencePairs):
        measurement.rows = _pair_outcomes(data, measurement.ratios["preference_accuracy"])
    if not len(references):
        return measurement

    tokens = references.trained_tokens.astype(float)
    if data.is_preference:
        losses = -measurement.ratios["chosen_log_prob"].numerators
    else:
        losses, correct = _cross_entropy(scoring, references, known).T
        measurement.ratios["token_accuracy"] = Ratio(correct, tokens)
    measurement.ratios = {"loss": Ratio(losses, tokens, may_be_share=False)} | measurement.ratios
    for source, positions in data.dataset.by_source(references).items():
        if len(positions):
            loss = Ratio(losses[positions], tokens[positions], may_be_share=False)
            measurement.ratios[score_names.SOURCE_LOSS_PREFIX + source] = loss
    measurement.details["computed_tokens"] = runner.computed_tokens + runner.sampled_tokens
    return measurement


def _cross_entropy(scoring: Scoring, examples: Examples, known: KnownScores) -> np.ndarray:
    """[examples, 2]"""
    scores = np.zeros((len(examples), 2))
    for position, of_example in known.items():
        scores[position] = of_example
    missing = np.setdiff1d(np.arange(len(examples)), np.fromiter(known, int))
    scores[missing] = scoring.cross_entropy(examples.select(missing))[:, :2]
    return scores


def _pair_outcomes(data: EvalData, accuracy: Ratio) -> list[RowOutcome]:
    outcomes = []
    for position, is_right in enumerate(accuracy.numerators.tolist()):
        prompt, place = data.dataset.shown(data.examples, position)
        texts = {
            "place": place,
            "prompt": prompt,
            "reference": "chosen",
            "prediction": "chosen" if is_right else "rejected",
        }
        outcomes.append({"example": position + 1, **texts, "scores": {"preference_accuracy": is_right}})
    return outcomes
