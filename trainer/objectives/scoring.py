"""A run's `--reward`: its functions, and its judge."""

from collections.abc import Sequence

import numpy as np

from trainer.agents.toolbox import Toolbox
from trainer.data.dataset import Dataset
from trainer.data.store.examples import Examples
from trainer.objectives.context import RunContext
from trainer.respondents.base import Respondent
from trainer.respondents.reply_log import ReplyLog
from trainer.rewards import functions
from trainer.rewards.functions import Scorer
from trainer.rewards.rows import reward_input
from trainer.settings.commands.grpo import ScoringSettings
from trainer.settings.legacy import Legacy

CHECKED_ROWS = 1000


def load(settings: ScoringSettings, context: RunContext, grades: ReplyLog | None = None) -> list[Scorer]:
    def judge() -> Respondent:
        return context.models.open(str(settings.judge), settings.judge_endpoint)

    return functions.load("reward", settings.reward, judge, grades, settings.keeps(Legacy.FIRST_REWARDS))


def check(scorers: Sequence[Scorer], dataset: Dataset, prompts: Examples, tools: Toolbox | None = None) -> None:
    spread = np.unique(np.linspace(0, len(prompts) - 1, CHECKED_ROWS).astype(int))
    rows = [reward_input(dataset, prompts, position) for position in spread]
    for scorer in scorers:
        scorer.check(tools.as_episodes(rows) if tools else rows)


def judge_memory(settings: ScoringSettings, context: RunContext) -> dict[str, int]:
    if not settings.judge or settings.judge_endpoint:
        return {}
    return {"judge": context.models.local(settings.judge).memory}
