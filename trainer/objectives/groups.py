"""A prompt's sampled completions with their rewards, and what is logged of them."""

from typing import Any, NamedTuple

import numpy as np

from trainer.agents import summary as episode_summary
from trainer.model.generation.requests import SampledCompletion
from trainer.rewards.calls import RewardInput
from trainer.runtime import console

LONGEST_KEPT = 2000  # Characters of a text in the metrics.


class RolloutGroup(NamedTuple):
    prompts: list[np.ndarray]  # One for each completion. An environment may make them differ.
    samples: list[SampledCompletion]
    answers: list[RewardInput]
    scores: np.ndarray  # [completions, 1 + functions]: the reward, then each function's score. NaN is abstaining.
    logged: dict[str, list[float]]  # By the functions, with `log_metric`.
    extras: dict[str, list[Any]]  # By `log_extra`: a value for each completion.

    @property
    def rewards(self) -> np.ndarray:
        return self.scores[:, 0]


def finite_mean(values: np.ndarray) -> float | None:
    finite = values[np.isfinite(values)]
    return float(finite.mean()) if len(finite) else None


def summary(groups: list[RolloutGroup], function_names: list[str]) -> dict[str, float]:
    scores = np.concatenate([group.scores for group in groups])
    samples = [sample for group in groups for sample in group.samples]
    names = ["reward", *(f"reward/{name}" for name in function_names)]
    means = dict(zip(names, map(finite_mean, scores.T), strict=True))
    for name in dict.fromkeys(name for group in groups for name in group.logged):
        means[f"logged/{name}"] = finite_mean(np.concatenate([group.logged.get(name, []) for group in groups]))
    return {name: mean for name, mean in means.items() if mean is not None} | {
        "answer_tokens": float(np.mean([sample.sampled_tokens for sample in samples])),
        "cut_answers": float(np.mean([not sample.stopped for sample in samples])),
        "unscored_answers": float(np.isnan(scores[:, 0]).mean()),
    }


def best_and_worst(group: RolloutGroup) -> dict[str, object]:
    ranking = np.argsort(-np.nan_to_num(group.rewards, nan=-np.inf), kind="stable")
    samples = [
        {
            "text": _as_shown(group.answers[index]),
            "reward": float(group.rewards[index]),
            "notes": {name: _shortened(values[index]) for name, values in group.extras.items() if index < len(values)},
        }
        for index in (ranking[0], ranking[-1])
    ]
    row = group.answers[0]
    question = row.prompt if isinstance(row.prompt, str) else row.prompt[-1]["content"]
    return {"prompt": _shortened(question), "reference": _shortened(row.reference), "samples": samples}


def _as_shown(answer: RewardInput) -> str:
    lines = [line for message in answer.messages for line in episode_summary.lines(message)]
    return "\n".join(map(_shortened, lines or [answer.text]))


def _shortened(text: str) -> str:
    text = console.redact(text)
    if len(text) <= LONGEST_KEPT:
        return text
    return f"{text[: LONGEST_KEPT // 2]} … {text[-LONGEST_KEPT // 2 :]}"
