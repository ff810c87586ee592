"""Choose and name the curves that the pages draw from a run's metrics."""

import math
from typing import NamedTuple

from trainer.run.metrics import Line
from trainer.run.scores import HeldOutScores, Series

HELD_OUT = "Held-out"
OF_EVERY_RUN = ("loss", "learning_rate", "grad_norm")
OF_THE_MODEL = ("trained_share", "expert_load", "router_aux_loss")
# Any other number that a step logs is the objective's or the method's, and gets a chart.
NOT_CHARTED = {
    *("step", "epoch", "seconds", "loss_scale", "active_parameters", "idle_experts", "unscored_answers"),
    *("tokens", "trained_tokens", "computed_tokens", "sampling_tokens", "tokens_saved"),
}
PER_TENSOR = ("gradients/", "parameters/")
# Any other title is made from the metric's name.
TITLES = {
    "grad_norm": "Gradient norm",
    "trained_share": "Share of the model trained",
    "expert_load": "Busiest expert's load, over the mean",
    "router_aux_loss": "Load-balancing loss",
    "chosen_log_prob": "Log-probability of chosen completions",
    "rejected_log_prob": "Log-probability of rejected completions",
    "answer_tokens": "Completion length, in tokens",
    "entropy": "Entropy per token",
    "cut_answers": "Share of completions truncated",
    "equal_groups": "Share of groups with equal rewards",
    "kl": "KL divergence",
    "turns": "Turns per episode",
    "tool_calls": "Tool calls per episode",
    "tool_errors": "Tool errors per episode",
    "sampler_gap": "Difference from the server's log-probabilities",
}


class Curve(NamedTuple):
    title: str
    metric: str
    series: Series


def of_training(scores: HeldOutScores, lines: list[Line]) -> list[Curve]:
    """The main metric, the objective's other metrics, and the optimizer's. Some of the curves may be empty."""
    main = scores.metric
    curves = [logged(lines, main.name), Curve(f"{HELD_OUT} {main.title}", main.name, scores.series())]
    for source, series in scores.series_by_source().items():
        curves.append(Curve(f"{HELD_OUT} {main.title}: {source}", main.name, series))
    others = _other_metrics(lines, main.name)
    curves += [logged(lines, name) for name in others]
    curves += [Curve(f"{_title(name)}, held out", name, _series(lines, f"eval_{name}")) for name in others]
    return curves + [logged(lines, name) for name in OF_EVERY_RUN if name != main.name]


def of_model(lines: list[Line]) -> list[Curve]:
    """Its speed, how much of it has trained, and its experts' load."""
    speed = [(line["step"], line["tokens"] / line["seconds"]) for line in timed_steps(lines)]
    return [Curve("Tokens per second", "speed", speed), *(logged(lines, name) for name in OF_THE_MODEL)]


def logged(lines: list[Line], metric: str) -> Curve:
    return Curve(_title(metric), metric, _series(lines, metric))


def timed_steps(lines: list[Line]) -> list[Line]:
    return [line for line in lines if "loss" in line and line["seconds"] > 0]


def _other_metrics(lines: list[Line], main: str) -> list[str]:
    names = dict.fromkeys(name for line in lines if "loss" in line for name in line)
    left_out = {main, *OF_EVERY_RUN, *OF_THE_MODEL, *NOT_CHARTED}
    parts_of_main = [name for name in names if name.startswith(f"{main}/")]
    if len(parts_of_main) == 1:  # It would repeat the main curve.
        left_out.update(parts_of_main)
    return [name for name in names if name not in left_out and not name.startswith(PER_TENSOR)]


def _series(lines: list[Line], name: str) -> Series:
    numbers = [(line["step"], line[name]) for line in lines if isinstance(line.get(name), int | float)]
    return [(step, value) for step, value in numbers if math.isfinite(value)]


def _title(metric: str) -> str:
    """`reward_accuracy` becomes "Reward accuracy", and `reward/json_valid` becomes "Reward: json_valid"."""
    name, _, part = metric.partition("/")
    title = TITLES.get(name) or name.replace("_", " ").capitalize()
    return f"{title}: {part}" if part else title
