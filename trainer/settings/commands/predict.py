"""The settings of `predict` and `audit`."""

from trainer.settings.fields import Role, SettingsGroup, flag
from trainer.settings.groups.data import DataSettings
from trainer.settings.groups.endpoints import EndpointSettings
from trainer.settings.groups.model import ComputeSettings, ModelSettings
from trainer.settings.groups.output import OutputSettings
from trainer.settings.groups.training import DEFAULT_SEED


class TableSettings(SettingsGroup):
    """The table"""

    output: str | None = flag(
        None, "The file to write: .csv, .tsv, .xlsx, .jsonl or .parquet.", roles=Role.PATH | Role.COMMON
    )
    base_model: str | None = flag(
        None, "The base of an adapter, if not the recorded one.", spelled="base", roles=Role.PATH
    )


class PredictSettings(ModelSettings, DataSettings, ComputeSettings, TableSettings, EndpointSettings, OutputSettings):
    """Prediction"""

    overwrite: bool = flag(False, "Replace what predict wrote there before, and start again.", roles=Role.COMMON)
    max_new_tokens: int | None = flag(
        None, "Most tokens in an answer (unset: 256, or more if training had long ones).", ge=1, roles=Role.COMMON
    )
    temperature: float = flag(0, "Sampling temperature; 0 takes the likeliest token.", ge=0)
    top_p: float = flag(1, "Sample from the likeliest tokens that hold this much probability.", gt=0, le=1)
    seed: int = flag(DEFAULT_SEED, "Seed of sampling.", ge=0, lt=2**32)
    nproc: int | None = flag(None, "Workers (unset: every visible GPU, else 1).", ge=1)


class AuditSettings(ModelSettings, ComputeSettings, TableSettings, OutputSettings):
    """Audit"""

    data: tuple[str, ...] = flag((), "The run's data, if it has moved.", roles=Role.PATH)
    limit: int = flag(0, "List only the N most suspect rows; 0 lists all.", ge=0, roles=Role.COMMON)
