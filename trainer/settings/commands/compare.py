"""The settings of `compare`."""

from trainer.settings.fields import Role, flag
from trainer.settings.groups.agents import AgentSettings
from trainer.settings.groups.data import DataSettings
from trainer.settings.groups.endpoints import EndpointSettings, JudgeSettings
from trainer.settings.groups.model import ComputeSettings
from trainer.settings.groups.output import OutputSettings


class CompareSettings(DataSettings, ComputeSettings, AgentSettings, EndpointSettings, JudgeSettings, OutputSettings):
    """Comparison"""

    runs: tuple[str, ...] = flag((), "Run folders, or the folder of a sweep. With data, any models.", roles=Role.PATH)
    output_dir: str | None = flag(None, "Folder for compare.html (unset: outputs/compare).", roles=Role.PATH)
    limit: int = flag(0, "With data: score only the first N examples; 0 scores all.", ge=0)
    metric: tuple[str, ...] = flag((), "With data: the score to compare by, as for eval (unset: by the task).")
    max_new_tokens: int = flag(256, "Most tokens in an answer (unset: more, if a reference is long).", ge=1)
    trust_remote_code: bool = flag(False, "Run Python code that comes with a model.")
    cache_dir: str | None = flag(None, "Folder for downloads and tokenized data.", roles=Role.PATH)
