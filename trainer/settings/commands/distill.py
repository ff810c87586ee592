"""The settings of `distill`."""

from trainer.errors import UsageError
from trainer.settings.commands.finetune import Reasons, TrainSettings
from trainer.settings.commands.grpo import SamplingSettings, ScoringSettings
from trainer.settings.fields import Role, SettingsGroup, flag
from trainer.settings.groups.adapter import AdapterSettings
from trainer.settings.groups.endpoints import Url

DEFAULT_TOP_K = 20


class TeacherSettings(SettingsGroup):
    """Teacher"""

    teacher: str | None = flag(
        None,
        "The model to learn from (unset, with a teacher_system_prompt: the model itself).",
        "teacher_model",
        roles=Role.PATH | Role.COMMON,
    )
    teacher_endpoint: Url | None = flag(None, "Base URL of the server that has the teacher.", roles=Role.ENDPOINT)
    teacher_system_prompt: str | None = flag(None, "A system message that only the teacher gets.")
    teacher_top_k: int | None = flag(
        None,
        f"Learn this many of the teacher's likeliest tokens at each position; 0 learns its text "
        f"(unset: {DEFAULT_TOP_K} where the vocabularies match).",
        ge=0,
    )
    on_policy: bool = flag(False, "The student answers, and the teacher scores each of its tokens.")

    @property
    def has_teacher(self) -> bool:
        return bool(self.teacher or self.teacher_endpoint or self.teacher_system_prompt)


class DistillSettings(TrainSettings, AdapterSettings, TeacherSettings, ScoringSettings, SamplingSettings):
    """Distillation"""

    def check(self) -> None:
        if not self.teacher and (self.teacher_endpoint or not self.teacher_system_prompt):
            raise UsageError("--teacher is missing. Give a hub id, a folder, or a model's name at --teacher_endpoint.")
        if self.teacher == self.model and not (self.teacher_endpoint or self.teacher_system_prompt):
            raise UsageError(
                "The teacher is the model itself, so there is nothing to learn. Give another --teacher, or a "
                "--teacher_system_prompt."
            )
        if self.teacher_endpoint and (self.on_policy or self.teacher_top_k):
            flag_name = "--on_policy" if self.on_policy else "--teacher_top_k"
            raise UsageError(f"{flag_name} needs a local teacher: an endpoint gives only its text.")
        if self.on_policy and self.teacher_top_k == 0:
            raise UsageError("--on_policy learns from the teacher's probabilities, so --teacher_top_k can't be 0.")

    def refused(self) -> Reasons:
        reasons = {"objective": "`distill` has a loss of its own"}
        if self.on_policy:
            reasons["fsdp"] = "a sharded model doesn't sample (--on_policy runs with DDP)"
            reasons["reward"] = "it filters the teacher's answers, and with --on_policy the student answers"
        return reasons

    def ineffective(self) -> Reasons:
        reasons = dict.fromkeys(("source_max_len", "target_max_len"), "use --max_length and --max_completion_length")
        reasons["packing"] = "a step counts whole examples, and nothing is padded anyway"
        reasons["train_on_inputs"] = "only the teacher's answers are learned"
        reasons["similar_labels"] = "the teacher's answers are learned as they are"
        if not self.on_policy:
            reasons |= dict.fromkeys(("temperature", "sampling_batch_size"), "only with --on_policy is there sampling")
        if not self.reward:
            reasons["reward_timeout"] = "there is no --reward"
        return reasons
