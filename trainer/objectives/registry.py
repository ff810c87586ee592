"""Which objective a run has: its command's, or the user's own."""

from typing import Any

from trainer.data.store.kinds import DataKind
from trainer.errors import UsageError
from trainer.objectives.base import Objective
from trainer.objectives.distill import Distill
from trainer.objectives.dpo import Dpo
from trainer.objectives.grpo import Grpo
from trainer.objectives.kto import Kto
from trainer.objectives.preference import PreferenceObjective
from trainer.objectives.rollouts import RolloutObjective
from trainer.objectives.sft import Sft
from trainer.run.scores import Metric
from trainer.settings.groups.training import ExtensionSettings
from trainer.user_code import loading

BY_COMMAND: dict[str, type[Objective[Any]]] = {
    "sft": Sft,
    "lora": Sft,
    "int8": Sft,
    "dyntrain": Sft,
    "dpo": Dpo,
    "kto": Kto,
    "grpo": Grpo,
    "distill": Distill,
}
LOGGED_NAMES = {
    *("step", "epoch", "seconds", "loss", "eval_loss", "loss_scale", "learning_rate", "grad_norm", "generation"),
    *("tokens", "trained_tokens", "computed_tokens", "sampling_tokens", "tokens_saved", "trained_share"),
    *("expert_load", "idle_experts", "router_aux_loss"),
}


def command_for(kind: DataKind) -> str:
    return next(command for command, objective in BY_COMMAND.items() if objective.data_kind == kind)


def objective_for(command: str, settings: ExtensionSettings) -> type[Objective[Any]]:
    built_in = BY_COMMAND[command]
    if not settings.objective:
        return built_in
    objective = loading.load("objective", settings.objective, Objective)
    name = objective.__name__
    if objective.data_kind != built_in.data_kind:
        raise UsageError(
            f"--objective: {name} trains on {objective.data_kind} data, and `{command}` on {built_in.data_kind} data. "
            f"Run it with `{command_for(objective.data_kind)}`, or derive it from another base (docs/extending.md)."
        )
    if objective.loss is Objective.loss and objective.micro_batch_loss is Objective.micro_batch_loss:
        raise UsageError(f"--objective: {name} must define loss(self, log_probs, unit).")
    if isinstance(objective.metrics, str):
        raise UsageError(f"--objective: {name}.metrics is a string. Write ({objective.metrics!r},).")
    if taken := {*LOGGED_NAMES, *objective.logged_names}.intersection(objective.metrics):
        raise UsageError(f"--objective: the run itself logs `{min(taken)}`. Give that metric of {name} another name.")
    _check_main_metric(objective)
    return objective


def _check_main_metric(objective: type[Objective[Any]]) -> None:
    """Otherwise another figure would be shown under its name."""
    metric = objective.main_metric
    if not isinstance(metric, Metric):
        raise UsageError(f"--objective: {objective.__name__}.main_metric is no Metric. Write Metric({metric!r}).")
    if metric == Objective.main_metric:
        return
    if objective.evaluate in (Objective.evaluate, RolloutObjective.evaluate):
        raise UsageError(
            f"--objective: {objective.__name__}.main_metric can't take effect: on this data the held-out score is "
            "the cross-entropy, or for sampled answers the reward. Leave it out."
        )
    if objective.evaluate is PreferenceObjective.evaluate and metric.name not in ("loss", *objective.metrics):
        raise UsageError(f"--objective: {objective.__name__}.main_metric names `{metric.name}`. Add it to `metrics`.")


def unread_settings(command: str, objective: type[Objective[Any]]) -> list[str]:
    """The settings of the command's own objective that this one doesn't read."""
    groups = [group for group in BY_COMMAND[command].settings_groups if group not in objective.settings_groups]
    return [name for group in groups for name in group.model_fields]
