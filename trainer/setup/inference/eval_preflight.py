"""What `eval` refuses before it imports torch."""

from pathlib import Path

from trainer.data.readers import sources
from trainer.errors import UsageError
from trainer.evaluation.folder import EvalFolder
from trainer.reporting import score_names
from trainer.rewards import functions
from trainer.settings import rules
from trainer.settings.commands.evaluate import EvalSettings
from trainer.settings.fields import Role
from trainer.settings.groups.data import DataSettings
from trainer.settings.groups.endpoints import JUDGE_PREFIX
from trainer.settings.request import Request
from trainer.storage import files, paths
from trainer.user_code import loading

FOR_READING_ROWS = [name for name in DataSettings.model_fields if name not in DataSettings.having(Role.SHAPES_PROMPT)]
FOR_SCORING = (*FOR_READING_ROWS, "limit", "forgetting", "metric", "tasks", "fail_under", "fail_over", "output_dir")


def check(request: Request[EvalSettings]) -> Request[EvalSettings]:
    """Also fill in `--output_dir`, if there will be predictions to save."""
    rules.check_model_flags(request.settings)
    rules.check_remote_model(request)
    if request.settings.endpoint:
        request = _for_an_endpoint(request)
    rules.check_tools(request)
    if request.settings.has_tools:
        request = request.changed(generate=True)
    if any(metric.startswith(JUDGE_PREFIX) for metric in request.settings.metric):
        request = request.with_defaults(generate=True)
    settings = request.settings
    _refuse_unused_flags(request)
    sources.require_present(settings.data)
    _check_metrics(settings.metric)
    if settings.generate and settings.prompt is None and not settings.output_dir:
        request = request.changed(output_dir=str(paths.outputs() / "eval"))
    if output_dir := request.settings.output_dir:
        files.require_writable(Path(output_dir), "--output_dir")
        EvalFolder(Path(output_dir), with_predictions=settings.generate).refuse_conflicts()
    return request


def _for_an_endpoint(request: Request[EvalSettings]) -> Request[EvalSettings]:
    """It gives text, and neither tokens nor probabilities."""
    from trainer.respondents.endpoint import DEFAULT_TOKENS

    settings = request.settings
    if not settings.data and settings.prompt is None:
        raise UsageError("Give --data or --prompt: a model at an endpoint has no held-out rows.")
    if any(metric.startswith("length_limit:") for metric in settings.metric):
        raise UsageError("length_limit counts tokens, and an endpoint gives only text. Use a function of your own.")
    return request.changed(generate=settings.prompt is None).with_defaults(max_new_tokens=DEFAULT_TOKENS)


def _refuse_unused_flags(request: Request[EvalSettings]) -> None:
    settings = request.settings
    if settings.prompt is not None:
        if not settings.prompt.strip():
            raise UsageError("--prompt is empty. Give the text to answer.")
        request.without(FOR_SCORING, "--prompt only answers")
        request.without(("tools", "environment"), "--prompt has one turn (use `chat`)")
    elif not settings.generate:
        request.without(("max_new_tokens", "temperature", "metric"), "nothing is generated (add --generate)")
    if not settings.temperature:
        request.without(("top_p",), "nothing is sampled (give a --temperature)")
    if not settings.tasks:
        request.without(("include_path", "num_fewshot"), "there are no --tasks")


def _check_metrics(metrics: tuple[str, ...]) -> None:
    functions.load("metric", [metric for metric in metrics if not metric.startswith(JUDGE_PREFIX)])
    names = [metric.rpartition(":")[2] for metric in metrics if loading.names_user_code(metric)]
    for name in names:
        if name in score_names.RESERVED or names.count(name) > 1:
            raise UsageError(f"--metric: there is already a score or a count named {name}. Rename the function.")
