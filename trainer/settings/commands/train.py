"""The settings of `train` and `preview`, which learn from the data what kind of run it is."""

from trainer.settings.commands.distill import TeacherSettings
from trainer.settings.commands.dpo import PairSettings
from trainer.settings.commands.dyntrain import RotationSettings
from trainer.settings.commands.finetune import TrainSettings
from trainer.settings.commands.grpo import RewardSettings
from trainer.settings.commands.kto import LabelSettings
from trainer.settings.commands.preference import ReferenceSettings
from trainer.settings.fields import Role, flag
from trainer.settings.groups.adapter import AdapterSettings

# What `train` may choose, and the other settings by which a user takes that choice away.
CHOICES = {
    "quantize": ("fsdp",),
    "learning_rate": (),
    "warmup_ratio": ("warmup_steps",),
    "num_train_epochs": ("max_steps",),
    "global_batch_size": ("per_device_train_batch_size", "gradient_accumulation_steps"),
    "val_set_size": ("eval_data",),
    "eval_steps": (),
    "eval_on_start": (),
    "eval_samples": ("fsdp",),
    "load_best_model_at_end": (),
    "require_gain": (),
    "elastic": ("fsdp",),
}


class AutoSettings(
    TrainSettings, AdapterSettings, ReferenceSettings, PairSettings, LabelSettings, TeacherSettings, RewardSettings
):
    """The settings of every command that `train` may choose"""

    @property
    def command_for_prompts(self) -> str | None:
        """If a flag says that the rows are prompts."""
        if self.has_teacher:
            return "distill"
        return "grpo" if self.reward or self.has_tools else None


class AnyTrainSettings(AutoSettings, RotationSettings):
    """Every training command's settings, as a recipe may hold them"""


class PreviewSettings(AnyTrainSettings):
    """Preview"""

    limit: int = flag(3, "Examples to show; 0 shows all.", ge=0, roles=Role.COMMON)
