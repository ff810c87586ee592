"""Run an evaluation: score the model, then its base, compare them, and save the result."""

import gc
from collections.abc import Sequence
from contextlib import nullcontext

from trainer.data.store import kinds
from trainer.evaluation import (
    classes,
    completions,
    episodes,
    forgetting,
    harness,
    judging,
    likelihood,
    outputs,
    preferences,
    questions,
    tool_calls,
)
from trainer.evaluation.measurement import KnownScores, Measurement, Scores
from trainer.evaluation.spec import EvalData, EvalSpec, PromptSpec
from trainer.inference import answering
from trainer.inference.answering import Answerer
from trainer.model.generation.generator import Generator
from trainer.model.generation.requests import DecodedCompletion, Prompt, SamplingParams
from trainer.model.runner import ModelRunner
from trainer.reporting import intervals, score_names
from trainer.rewards import functions
from trainer.rewards.judge import Judge
from trainer.runtime import console
from trainer.settings.commands.evaluate import EvalSettings


def conclude(settings: EvalSettings, tuned: Measurement, base: Measurement | None) -> Scores:
    scores = tuned.scores
    if tuned.ratios:
        scores["intervals"] = intervals.of_scores(tuned.ratios)
    if base:
        scores["base"] = base.scores
        scores["comparison"] = intervals.paired(base.ratios, tuned.ratios)
    if settings.output_dir:
        scores = outputs.save(settings, scores, tuned, base)
    return scores


def measure(spec: EvalSpec, judges: Sequence[Judge] = ()) -> tuple[Measurement, Measurement | None]:
    """The model's scores, and with `--compare` its base's. A run keeps them for its report."""
    settings = spec.settings
    general = spec.general_format
    console.say("Scoring the model.")
    runner = spec.model.load_runner(spec.machine, settings)
    tuned = _measure(spec, runner)
    after = forgetting.ask(runner, general) if general else []
    del runner  # One model at a time is in memory.
    gc.collect()
    base = None
    if settings.compare or general:
        console.say("Scoring the base.")
        runner = spec.model.load_base_runner(spec.machine, settings)
        base = _measure(spec, runner) if settings.compare else None
        if general:
            tuned.details["forgetting"] = forgetting.compare(forgetting.ask(runner, general), after)
        del runner
        gc.collect()
    if base:
        _add_rewards(spec, tuned, base)
    grade(judges, tuned, base)
    _require_unchanged(spec)
    outputs.add_to_report(spec, tuned, base)
    return tuned, base


def grade(judges: Sequence[Judge], tuned: Measurement, base: Measurement | None = None) -> None:
    for judge in judges:
        judge.check(tuned.answers)
        console.say("The judge grades the answers.")
        for measurement in filter(None, (tuned, base)):
            judging.add_grades(measurement, judge)
        judging.add_agreement(tuned, judge)


def _measure(spec: EvalSpec, runner: ModelRunner) -> Measurement:
    measurement = Measurement()
    if spec.data and spec.toolbox:
        generator = Generator.of(runner, spec.data.dataset.formatter)
        asked = questions.of(generator, spec.data.dataset, spec.data.examples)
        measurement = episodes.measure(generator, spec.toolbox, spec.data, asked, spec.settings)
    elif spec.data:
        answered, known = _answer(spec, spec.data, runner)
        measurement = likelihood.measure(runner, spec.data, spec.settings, known)
        measurement.add(answered)
    if spec.tasks:
        measurement.details |= harness.run(runner, spec.model.tokenizer, spec.tasks, spec.settings)
    return measurement


def _answer(spec: EvalSpec, data: EvalData, runner: ModelRunner) -> tuple[Measurement, KnownScores]:
    """Choose among the model's classes, if it has any, and with `--generate` let it write as a server would."""
    settings = spec.settings
    answers = spec.model.answers(settings.classes)
    has_free_names = set(functions.names(settings.metric)).isdisjoint(score_names.OF_CLASSES)
    chooses = answers and answers["classes"] and not data.is_preference and _has_references(data) and has_free_names
    generator = Generator.of(runner, data.dataset.formatter)
    asked = (
        questions.of(generator, data.dataset, kinds.preferred(data.examples)) if chooses or settings.generate else []
    )
    measurement = Measurement()
    known: KnownScores = {}
    with generator.prepared() if asked else nullcontext():
        if asked and answers and chooses:
            sampling = SamplingParams(answering.most_tokens(answers))
            answerer = Answerer(
                generator, data.dataset.formatter, answers, sampling, settings.per_device_eval_batch_size
            )
            measurement, known = classes.measure(answerer, asked)
        if asked and settings.generate:
            unscored = [
                each._replace(prompt=Prompt(each.prompt.ids)) if each.position in known else each for each in asked
            ]
            generated, more = completions.measure(generator, unscored, settings)
            measurement.add(generated)
            known |= more
    measurement.add(tool_calls.measure(generator, data, settings))
    return measurement, known


def _has_references(data: EvalData) -> bool:
    examples = data.examples
    return not isinstance(examples, kinds.Prompts) or len(examples.with_references) == len(examples)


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
