"""The judges of `eval` and `compare`."""

from functools import partial

from trainer.rewards import functions
from trainer.rewards.judge import Judge
from trainer.settings.commands.evaluate import EvalSettings
from trainer.settings.groups.endpoints import JUDGE_PREFIX
from trainer.setup.other_models import OpenModels


def of(settings: EvalSettings, models: OpenModels) -> list[Judge]:
    """A wrong rubric, model or key shows now, before any answer is paid for."""
    entries = [entry for entry in settings.metric if entry.startswith(JUDGE_PREFIX)]
    model = partial(models.open, str(settings.judge), settings.judge_endpoint)
    judges = [scorer for scorer in functions.load("metric", entries, model) if isinstance(scorer, Judge)]
    for judge in judges:
        judge.check([])
    return judges
