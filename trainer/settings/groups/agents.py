"""The tools that a model may call."""

from trainer.settings.fields import Role, SettingsGroup, flag


class AgentSettings(SettingsGroup):
    """Tools"""

    tools: tuple[str, ...] = flag(
        (),
        "Functions that the model may call: FILE.py for its typed, documented ones, or FILE.py:FUNCTION.",
        roles=Role.CODE | Role.BY_CONTENT,
    )
    environment: str | None = flag(
        None,
        "FILE.py:CLASS, with an instance for each episode. Its methods are tools, and its get_reward scores.",
        "environment_factory",
        roles=Role.CODE | Role.BY_CONTENT,
    )
    max_turns: int = flag(10, "Most turns of the model in an episode.", ge=2, le=1000, needs="has_tools")
    tool_timeout: float = flag(60, "Seconds that one call of a tool may take.", free=True, gt=0, le=1e6)

    @property
    def has_tools(self) -> bool:
        return bool(self.tools or self.environment)
