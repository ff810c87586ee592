"""`eval`: score a model, compare it with its base, or ask it one question."""

import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING

from trainer.commands import calling
from trainer.commands.results import Evaluation
from trainer.errors import CommandError, UsageError
from trainer.evaluation import gates, table
from trainer.runtime import console
from trainer.runtime.signals import StopRequest
from trainer.settings import rules
from trainer.settings.commands.evaluate import EvalSettings
from trainer.settings.commands.grpo import SamplingSettings, ScoringSettings
from trainer.settings.commands.preference import ReferenceSettings
from trainer.settings.groups.agents import AgentSettings
from trainer.settings.groups.endpoints import JUDGE_PREFIX
from trainer.settings.request import Request
from trainer.setup import other_models
from trainer.setup.inference import eval_preflight
from trainer.setup.other_models import OpenModels
from trainer.user_code import loading

if TYPE_CHECKING:
    from trainer.evaluation.measurement import Measurement
    from trainer.evaluation.spec import EvalSpec
    from trainer.rewards.judge import Judge
    from trainer.run.results import StoredModel


def execute(request: Request[EvalSettings], _stop: StopRequest) -> Evaluation:
    request = eval_preflight.check(rules.check_endpoints(request))
    settings = request.settings
    thresholds = gates.read(settings)

    from trainer.evaluation import evaluator
    from trainer.setup.inference import judges

    with other_models.for_one_command(settings, settings.cache_dir) as others:
        if settings.prompt is not None:
            return Evaluation(_answer_prompt(request, others))
        tuned, base = measure(request, others, judges.of(settings, others))
        if usage := others.usage_by_model():
            tuned.details["usage"] = usage
        scores = Evaluation(evaluator.conclude(settings, tuned, base))
    try:
        gates.enforce(thresholds, scores)
    except CommandError as error:
        raise error.carrying(scores) from None
    return scores


def measure(
    request: Request[EvalSettings], others: OpenModels, judges: Sequence["Judge"] = ()
) -> tuple["Measurement", "Measurement | None"]:
    """The model's scores, and with `--compare` its base's."""
    from trainer.data import question_rows
    from trainer.evaluation import evaluator, remote
    from trainer.setup.inference import models

    settings = request.settings
    if not settings.endpoint:
        return evaluator.measure(resolve(request, models.find(request)), judges)
    rows = question_rows.read(settings, settings.cache_dir)[: settings.limit or None]
    if not rows:
        raise UsageError("No row of the data is left to score.")
    measurement = remote.measure(others.remote(str(settings.model), settings.endpoint), rows, settings)
    evaluator.grade(judges, measurement)
    return measurement, None


def _answer_prompt(request: Request[EvalSettings], others: OpenModels) -> dict[str, str | bool]:
    from trainer.evaluation import evaluator, remote
    from trainer.setup.inference import evaluate, models

    settings = request.settings
    if not settings.endpoint:
        return evaluator.answer_prompt(evaluate.resolve_prompt(request, models.find(request)))
    return remote.answer_prompt(others.remote(str(settings.model), settings.endpoint), settings)


def resolve(request: Request[EvalSettings], stored: "StoredModel") -> "EvalSpec":
    from trainer.setup.inference import evaluate

    beta = stored.provenance.get("beta") or ReferenceSettings.default_of("beta")
    return evaluate.resolve(_with_run_rewards(request, stored), stored, beta)


def _with_run_rewards(request: Request[EvalSettings], stored: "StoredModel") -> Request[EvalSettings]:
    """By default, score a run's completions with its own rewards and length limit."""
    from trainer.run.record import settings_of

    if not (request.settings.generate and stored.record):
        return request
    run = settings_of(stored.record)
    seed = run.seed
    if not (isinstance(run, ScoringSettings) and isinstance(run, SamplingSettings)):
        return request
    built_in = tuple(
        reward for reward in run.reward if not (loading.names_user_code(reward) or reward.startswith(JUDGE_PREFIX))
    )
    # A run folder may be a stranger's, so its code runs only when the user names it.
    if len(built_in) < len(run.reward) and not request.settings.metric:
        console.notice(f"To score with the run's own functions too, give --metric {shlex.join(run.reward)}")
    if request.settings.has_tools and isinstance(run, AgentSettings):
        request = request.with_defaults(max_turns=run.max_turns, seed=seed)
    return request.with_defaults(metric=built_in, max_new_tokens=run.max_completion_length)


def _as_text(result: Evaluation, settings: EvalSettings) -> str:
    if settings.prompt is None:
        return table.render(result)
    if settings.compare:
        return f"tuned: {result.answer}\nbase: {result.base_answer}"
    return result.answer


run = calling.printing(execute, _as_text)
