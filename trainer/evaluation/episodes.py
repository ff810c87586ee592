"""`--tools` and `--environment`: play an episode for each prompt, and score its last turn."""

from typing import cast

import numpy as np

from trainer.agents import summary
from trainer.agents.toolbox import Toolbox
from trainer.data.store.kinds import Prompts
from trainer.evaluation import completions
from trainer.evaluation.completions import Prediction
from trainer.evaluation.measurement import Measurement
from trainer.evaluation.questions import Question
from trainer.evaluation.spec import EvalData
from trainer.model.generation.generator import Generator
from trainer.model.generation.playing import Played, Player
from trainer.model.generation.requests import SamplingParams
from trainer.reporting.intervals import Ratio
from trainer.rewards.functions import EnvironmentReward
from trainer.runtime import console
from trainer.settings.commands.evaluate import EvalSettings

EPISODES_AT_ONCE = 16  # Each has a process.


def measure(
    generator: Generator, toolbox: Toolbox, data: EvalData, asked: list[Question], settings: EvalSettings
) -> Measurement:
    rows = toolbox.as_episodes([question.row for question in asked if question.row])
    functions = completions.load_metrics(rows, settings)
    if name := toolbox.definitions.reward_name:
        functions.append(EnvironmentReward(name))
    player = Player(toolbox, data.dataset, cast(Prompts, data.examples))
    sampling = SamplingParams(settings.max_new_tokens, settings.temperature, settings.top_p)
    seeds = [(question.position, (settings.seed, 0, question.position)) for question in asked]  # As a run's held-out.
    size = settings.per_device_eval_batch_size or EPISODES_AT_ONCE
    played: list[Played] = []
    for start in range(0, len(seeds), size):
        played += player.play(generator, seeds[start : start + size], sampling)
    predictions = [_prediction(generator, *pair) for pair in zip(asked, played, strict=True)]
    if cut := sum(not prediction.stopped for prediction in predictions):
        console.notice(
            f"{cut:,} of {len(played):,} episodes didn't end within --max_turns {settings.max_turns} and "
            f"--max_new_tokens {settings.max_new_tokens}, and earn no built-in score."
        )
    measurement = completions.score(predictions, functions, settings.seed)
    for line, episode in zip(measurement.predictions, played, strict=True):
        line["messages"] = episode.answer.messages
    counts = [summary.counts(episode.answer, toolbox.names) for episode in played]
    for name in counts[0]:
        values = np.array([each[name] for each in counts], dtype=float)
        if values.any() or "/" not in name:
            measurement.ratios[name] = Ratio.mean(values)._replace(may_be_share=False)
    return measurement


def _prediction(generator: Generator, question: Question, episode: Played) -> Prediction:
    answer = episode.answer
    prompt_text = generator.prompt_text(episode.prompt)
    return Prediction(question, prompt_text, answer.text.strip(), answer.finished, answer.finished, answer)
