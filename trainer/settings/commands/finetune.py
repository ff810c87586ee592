"""The settings that every training command has. Each command adds its objective's and its method's groups."""

from functools import cache

from trainer.settings.fields import Role, flag
from trainer.settings.groups.adapter import AdapterSettings
from trainer.settings.groups.data import DataSettings
from trainer.settings.groups.machine import MachineSettings
from trainer.settings.groups.model import ComputeSettings, ModelSettings
from trainer.settings.groups.output import HubSettings, OutputSettings, RunSettings, SaveSettings, TrackerSettings
from trainer.settings.groups.training import (
    BatchSettings,
    ExtensionSettings,
    OptimizerSettings,
    TokenAndExpertSettings,
    ValidationSettings,
)
from trainer.settings.legacy import Legacy

Reasons = dict[str, str]  # For each setting, why it can't take effect.


class TrainSettings(
    ModelSettings,
    DataSettings,
    ValidationSettings,
    BatchSettings,
    OptimizerSettings,
    TokenAndExpertSettings,
    ComputeSettings,
    MachineSettings,
    SaveSettings,
    RunSettings,
    TrackerSettings,
    ExtensionSettings,
    HubSettings,
    OutputSettings,
):
    """Training"""

    legacy: tuple[Legacy, ...] = flag(
        (), "Behaviours of the release that began the run.", free=True, roles=Role.PINNED | Role.RECORD_ONLY
    )

    def keeps(self, behaviour: Legacy) -> bool:
        return behaviour in self.legacy

    @property
    def adapter(self) -> AdapterSettings:
        """A command without these settings has their defaults, and so no adapter."""
        return self if isinstance(self, AdapterSettings) else _no_adapter()

    @property
    def fuses_adapters(self) -> bool:
        return self.fused_layers and not (self.adapter.use_dora and self.keeps(Legacy.FIRST_ARITHMETIC))

    @property
    def shares_recurrent_states(self) -> bool:
        return self.fused_layers and not self.keeps(Legacy.FIRST_ARITHMETIC)

    @property
    def trains_embeddings_beside_blocks(self) -> bool:
        """Whether the embeddings, the head and the norms train although most blocks are frozen."""
        return False

    def check(self) -> None:
        """Refuse what this command can't work with."""

    def refused(self) -> Reasons:
        """Settings that are an error, whether they are typed or in a recipe."""
        return {}

    def ineffective(self) -> Reasons:
        """Settings that are an error if they are typed, and are dropped from a recipe."""
        return {}

    def implied_defaults(self) -> dict[str, object]:
        """The defaults that depend on other settings."""
        if self.early_stopping_patience and self.do_eval is not False and self.eval_steps != 0:
            return {"load_best_model_at_end": True}
        return {}


@cache
def _no_adapter() -> AdapterSettings:
    return AdapterSettings()
