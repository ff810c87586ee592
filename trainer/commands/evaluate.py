"""`eval`: score a model, compare it with its base, or ask it one question."""

import shlex
from typing import TYPE_CHECKING

from trainer.commands import calling
from trainer.commands.results import Evaluation
from trainer.errors import CommandError
from trainer.evaluation import gates, table
from trainer.runtime import console
from trainer.runtime.signals import StopRequest
from trainer.settings.commands.evaluate import EvalSettings
from trainer.settings.commands.grpo import RewardSettings
from trainer.settings.commands.preference import ReferenceSettings
from trainer.settings.request import Request
from trainer.setup.inference import eval_preflight
from trainer.user_code import loading

if TYPE_CHECKING:
    from trainer.evaluation.spec import EvalSpec
    from trainer.run.results import StoredModel


def execute(request: Request[EvalSettings], _stop: StopRequest) -> Evaluation:
    request = eval_preflight.check(request)
    thresholds = gates.read(request.settings)

    from trainer.evaluation import evaluator
    from trainer.setup.inference import evaluate, models

    stored = models.find(request)
    if request.settings.prompt is not None:
        return Evaluation(evaluator.answer_prompt(evaluate.resolve_prompt(request, stored)))
    scores = Evaluation(evaluator.evaluate(resolve(request, stored)))
    try:
        gates.enforce(thresholds, scores)
    except CommandError as error:
        raise error.carrying(scores) from None
    return scores


def resolve(request: Request[EvalSettings], stored: "StoredModel") -> "EvalSpec":
    from trainer.setup.inference import evaluate

    beta = stored.provenance.get("beta") or ReferenceSettings.default_of("beta")
    return evaluate.resolve(_with_run_rewards(request, stored), stored, beta)


def _with_run_rewards(request: Request[EvalSettings], stored: "StoredModel") -> Request[EvalSettings]:
    """By default, score a run's completions with its own rewards and length limit."""
    from trainer.run.record import settings_of

    if not (request.settings.generate and stored.record and stored.record["command"] == "grpo"):
        return request
    run = settings_of(stored.record)
    assert isinstance(run, RewardSettings)
    built_in = tuple(reward for reward in run.reward if not loading.names_user_code(reward))
    # A run folder may be a stranger's, so its code runs only when the user names it.
    if len(built_in) < len(run.reward) and not request.settings.metric:
        console.notice(f"To score with the run's own functions too, give --metric {shlex.join(run.reward)}")
    return request.with_defaults(metric=built_in, max_new_tokens=run.max_completion_length)


def _as_text(result: Evaluation, settings: EvalSettings) -> str:
    if settings.prompt is None:
        return table.render(result)
    if settings.compare:
        return f"tuned: {result.answer}\nbase: {result.base_answer}"
    return result.answer


run = calling.printing(execute, _as_text)
