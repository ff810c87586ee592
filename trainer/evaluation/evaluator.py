"""Run an evaluation: score the model, then its base, compare them, and save the result."""

import gc

from trainer.evaluation import completions, harness, likelihood, outputs, preferences
from trainer.evaluation.measurement import KnownScores, Measurement, Scores
from trainer.evaluation.spec import EvalSpec, PromptSpec
from trainer.model.generation.generator import Generator
from trainer.model.generation.requests import DecodedCompletion, Prompt
from trainer.model.runner import ModelRunner
from trainer.reporting import intervals
from trainer.runtime import console


def evaluate(spec: EvalSpec) -> Scores:
    settings = spec.settings
    console.say("Scoring the model.")
    tuned = _measure(spec, spec.model.load_runner(spec.machine, settings))
    gc.collect()  # One model at a time is in memory.
    base = None
    if settings.compare:
        console.say("Scoring the base.")
        base = _measure(spec, spec.model.load_base_runner(spec.machine, settings))
        gc.collect()
        _add_rewards(spec, tuned, base)
    _require_unchanged(spec)

    scores = tuned.scores
    if tuned.ratios:
        scores["intervals"] = intervals.of_scores(tuned.ratios)
    if base:
        scores["base"] = base.scores
        scores["comparison"] = intervals.paired(base.ratios, tuned.ratios)
    if settings.output_dir:
        scores = outputs.save(settings, scores, tuned, base)
    outputs.add_to_report(spec, tuned, base)
    return scores


def _measure(spec: EvalSpec, runner: ModelRunner) -> Measurement:
    measurement = Measurement()
    if spec.data:
        generated = Measurement()
        known: KnownScores = {}
        if spec.settings.generate:
            generated, known = completions.measure(runner, spec.data, spec.settings)
        measurement = likelihood.measure(runner, spec.data, spec.settings, known)
        measurement.add(generated)
    if spec.tasks:
        measurement.details |= harness.run(runner, spec.model.tokenizer, spec.tasks, spec.settings)
    return measurement


def _add_rewards(spec: EvalSpec, tuned: Measurement, base: Measurement) -> None:
    """On preference data, compare the model's margins with those of the model that its run began from."""
    reference = base
    if spec.parent and spec.data:
        console.say("Scoring the parent, which the rewards are against.")
        parent = spec.parent.load_runner(spec.machine, spec.settings)
        reference = likelihood.measure(parent, spec.data, spec.settings, known={})
    if tuned.margins is not None and reference.margins is not None:
        tuned.ratios |= preferences.rewards(tuned.margins, reference.margins, spec.beta)


def _require_unchanged(spec: EvalSpec) -> None:
    if spec.data:
        spec.data.dataset.require_unchanged()
    for watch in spec.watches:
        watch.require_unchanged()


def answer_prompt(spec: PromptSpec) -> dict[str, str | bool]:
    settings = spec.settings
    formatter = spec.prompt_format.formatter
    prompt = formatter.prompt_ids(str(settings.prompt), as_text=spec.prompt_format.continues_text)

    def complete(runner: ModelRunner) -> DecodedCompletion:
        generator = Generator.of(runner, formatter)
        (completion,) = completions.generate(generator, [Prompt(prompt)], settings)
        return generator.decode(completion.ids)

    tuned = complete(spec.model.load_runner(spec.machine, settings))
    base = complete(spec.model.load_base_runner(spec.machine, settings)) if settings.compare else None
    if not tuned.stopped or (base and not base.stopped):
        console.notice(
            f"An answer was cut: it reached --max_new_tokens {settings.max_new_tokens}, or the last position."
        )
    result: dict[str, str | bool] = {"answer": tuned.text, "stopped": tuned.stopped}
    if base:
        result["base_answer"] = base.text
    return result
