"""What the settings of `dpo`, `kto` and `grpo` share."""

from typing import ClassVar

from trainer.errors import UsageError
from trainer.settings.commands.finetune import Reasons, TrainSettings
from trainer.settings.fields import Role, SettingsGroup, flag
from trainer.settings.groups.adapter import AdapterSettings


class ReferenceSettings(SettingsGroup):
    """Reference model"""

    beta: float = flag(0.1, "How firmly the model is held to its reference.", ge=0, roles=Role.COMMON)


class LastAnswerSettings(TrainSettings, AdapterSettings, ReferenceSettings):
    """Training on a conversation's last answer"""

    def ineffective(self) -> Reasons:
        return {
            "packing": "a step counts whole examples, and nothing is padded anyway",
            "train_on_inputs": "only the last answer is scored",
        }


class PreferenceSettings(LastAnswerSettings):
    """Training on preference data"""

    DEFAULTS: ClassVar = {"num_train_epochs": 1.0}

    def check(self) -> None:
        if not self.beta:
            raise UsageError("--beta can't be 0 with preference data: it should be greater than 0.")

    def ineffective(self) -> Reasons:
        return super().ineffective() | {"answer_format": "only the last answer is scored"}
