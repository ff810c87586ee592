"""The settings of `chat`."""

from trainer.settings.fields import Role, flag
from trainer.settings.groups.agents import AgentSettings
from trainer.settings.groups.data import PromptSettings
from trainer.settings.groups.model import ComputeSettings, ModelSettings
from trainer.settings.groups.output import OutputSettings
from trainer.settings.groups.training import DEFAULT_SEED


class ChatSettings(ModelSettings, PromptSettings, ComputeSettings, AgentSettings, OutputSettings):
    """Chat"""

    compare: bool = flag(False, "Show the base model's answer too.", roles=Role.COMMON)
    base_model: str | None = flag(
        None, "The base of an adapter or a comparison, if not the recorded one.", spelled="base", roles=Role.PATH
    )
    turns: str | None = flag(None, "Your turns, as a JSON list of texts (unset: read them from stdin).")
    max_new_tokens: int = flag(1024, "Most tokens in an answer.", ge=1, roles=Role.COMMON)
    temperature: float = flag(0, "Sampling temperature; 0 takes the likeliest token.", ge=0, roles=Role.COMMON)
    top_p: float = flag(1, "Sample from the likeliest tokens that hold this much probability.", gt=0, le=1)
    seed: int = flag(DEFAULT_SEED, "Seed of sampling.", ge=0, lt=2**32)
