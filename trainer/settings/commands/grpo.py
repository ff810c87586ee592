"""The settings of `grpo`."""

from typing import ClassVar

from trainer.errors import UsageError
from trainer.settings.commands.finetune import Reasons
from trainer.settings.commands.preference import LastAnswerSettings
from trainer.settings.fields import Role, SettingsGroup, flag
from trainer.settings.groups.agents import AgentSettings
from trainer.settings.groups.endpoints import JudgeSettings, Url


class ScoringSettings(JudgeSettings):
    """Rewards"""

    reward: tuple[str, ...] = flag(
        (),
        "exact_match, final_number, json_valid, json_fields, regex:PATTERN, length_limit:TOKENS, judge:RUBRIC.md, "
        "FILE.py:FUNCTION or MODULE:FUNCTION.",
        "reward_funcs",
        roles=Role.CODE | Role.BY_CONTENT | Role.COMMON,
        replaces=("reward_weights",),
    )
    reward_timeout: float = flag(300, "Seconds that one call of a reward function may take.", free=True, gt=0)


class SamplingSettings(SettingsGroup):
    """Sampling"""

    max_completion_length: int = flag(512, "Most tokens in a sampled completion.", ge=1, le=1 << 17, roles=Role.COMMON)
    temperature: float = flag(1.0, "Sampling temperature.", ge=0.01, le=100)
    sampling_batch_size: int | None = flag(
        None, "Most prompts that a worker samples at once (unset: from the memory plan).", ge=1, roles=Role.CHOSEN
    )


class RewardSettings(ScoringSettings, SamplingSettings, AgentSettings):
    """Groups of answers"""

    reward_weights: tuple[float, ...] = flag((), "Each reward's weight in their sum (unset: 1).")
    num_generations: int = flag(8, "Completions sampled for each prompt.", ge=2, le=4096)
    sampler_endpoint: Url | None = flag(
        None, "Base URL of a vLLM server with the same base, to sample there.", roles=Role.ENDPOINT
    )

    @property
    def weights_of_rewards(self) -> tuple[float, ...]:
        return self.reward_weights or (1.0,) * len(self.reward)


class GrpoSettings(LastAnswerSettings, RewardSettings):  # type: ignore[misc]  # Of pydantic's plugin.
    """GRPO"""

    DEFAULTS: ClassVar = {"beta": 0.0}

    def check(self) -> None:
        if self.sampler_endpoint and (not self.use_lora or self.quantize or self.temperature != 1):
            raise UsageError(
                "--sampler_endpoint needs --use_lora, without --quantize or a --temperature: the server holds the "
                "plain base, and reports its log-probabilities at a temperature of 1."
            )
        if not (self.reward or self.environment):
            raise UsageError("--reward is missing. Give a built-in one, such as final_number, or FILE.py:FUNCTION.")
        if len(self.weights_of_rewards) != len(self.reward):
            raise UsageError(
                f"--reward_weights has {len(self.reward_weights)} value(s) for {len(self.reward)} reward(s). "
                "Give one for each."
            )
        if not (any(self.weights_of_rewards) or self.environment):
            raise UsageError("--reward_weights are all 0, so nothing would be learned. Raise one.")

    def refused(self) -> Reasons:
        return {"fsdp": "a sharded model doesn't sample (`grpo` runs with DDP)"}

    def ineffective(self) -> Reasons:
        advice = "use --max_length and --max_completion_length"
        return super().ineffective() | {"source_max_len": advice, "target_max_len": advice}
