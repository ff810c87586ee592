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
from trainer.settings.request import Request
from trainer.storage import files, paths
from trainer.user_code import loading

FOR_READING_ROWS = [name for name in DataSettings.model_fields if name not in DataSettings.having(Role.SHAPES_PROMPT)]
FOR_SCORING = (*FOR_READING_ROWS, "limit", "forgetting", "metric", "tasks", "fail_under", "fail_over", "output_dir")


def check(request: Request[EvalSettings]) -> Request[EvalSettings]:
    """Also fill in `--output_dir`, if there will be predictions to save."""
    settings = request.settings
    rules.check_model_flags(settings)
    _refuse_unused_flags(request)
    sources.require_present(settings.data)
    _check_metrics(settings.metric)
    if settings.generate and settings.prompt is None and not settings.output_dir:
        request = request.changed(output_dir=str(paths.outputs() / "eval"))
    if output_dir := request.settings.output_dir:
        files.require_writable(Path(output_dir), "--output_dir")
        EvalFolder(Path(output_dir), with_predictions=settings.generate).refuse_conflicts()
    return request


def _refuse_unused_flags(request: Request[EvalSettings]) -> None:
    settings = request.settings
    if settings.prompt is not None:
        if not settings.prompt.strip():
            raise UsageError("--prompt is empty. Give the text to answer.")
        request.without(FOR_SCORING, "--prompt only answers")
    elif not settings.generate:
        request.without(("max_new_tokens", "temperature", "metric"), "nothing is generated (add --generate)")
    if not settings.temperature:
        request.without(("top_p",), "nothing is sampled (give a --temperature)")
    if not settings.tasks:
        request.without(("include_path", "num_fewshot"), "there are no --tasks")


def _check_metrics(metrics: tuple[str, ...]) -> None:
    functions.load("metric", metrics)
    names = [metric.rpartition(":")[2] for metric in metrics if loading.names_user_code(metric)]
    for name in names:
        if name in score_names.RESERVED or names.count(name) > 1:
            raise UsageError(f"--metric: there is already a score or a count named {name}. Rename the function.")
