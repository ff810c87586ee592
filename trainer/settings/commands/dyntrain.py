"""The settings of `dyntrain`."""

from trainer.settings.commands.finetune import Reasons, TrainSettings
from trainer.settings.fields import Role, SettingsGroup, flag


class RotationSettings(SettingsGroup):
    """Rotation"""

    max_instant_params: float | None = flag(
        None, "Millions of rotating parameters active at once (unset: a tenth).", gt=0, roles=Role.CHOSEN | Role.COMMON
    )
    reshuffle_steps: int | None = flag(
        None,
        "Steps between rotations (unset: 10, or fewer to fit a cycle).",
        "reshufle_steps",
        ge=1,
        roles=Role.CHOSEN | Role.COMMON,
    )
    churn_percent: float = flag(
        100, "Share of the active groups that retire at a rotation.", ge=10, le=100, needs="max_instant_params"
    )
    rotation_warmup_steps: int | None = flag(
        None,
        "Warm-up of a newly active group (unset: a tenth of reshuffle_steps, at least 1).",
        ge=0,
        roles=Role.CHOSEN,
    )
    train_non_linear_layers: bool = flag(False, "Also train embeddings, head and norms, on top of the budget.")
    non_linear_lr_scale: float = flag(
        0.1,
        "Learning rate of embeddings, head and norms, as a share of the main one.",
        gt=0,
        needs="train_non_linear_layers",
    )


class DyntrainSettings(TrainSettings, RotationSettings):
    """Rotating fine-tuning"""

    @property
    def trains_embeddings_beside_blocks(self) -> bool:
        return self.train_non_linear_layers

    def refused(self) -> Reasons:
        reasons = {"fsdp": "dyntrain trains whole, unsharded weights"}
        if not self.train_non_linear_layers:
            reasons["non_linear_lr_scale"] = "it needs --train_non_linear_layers"
        return reasons
