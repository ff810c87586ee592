"""The table of commands. Each command's settings are in the module of its name."""

from dataclasses import dataclass

from trainer.settings.commands.chat import ChatSettings
from trainer.settings.commands.compare import CompareSettings
from trainer.settings.commands.distill import DistillSettings, TeacherSettings
from trainer.settings.commands.doctor import DoctorSettings
from trainer.settings.commands.dpo import DpoSettings, PairSettings
from trainer.settings.commands.dyntrain import DyntrainSettings, RotationSettings
from trainer.settings.commands.evaluate import EvalSettings
from trainer.settings.commands.export import ExportSettings
from trainer.settings.commands.finetune import TrainSettings
from trainer.settings.commands.grpo import GrpoSettings, RewardSettings
from trainer.settings.commands.kto import KtoSettings
from trainer.settings.commands.merge import MergeSettings
from trainer.settings.commands.predict import AuditSettings, PredictSettings
from trainer.settings.commands.preference import ReferenceSettings
from trainer.settings.commands.recipes import RecipesSettings
from trainer.settings.commands.serve import ServeSettings
from trainer.settings.commands.sft import Int8Settings, LoraSettings, SftSettings
from trainer.settings.commands.train import CHOICES, AnyTrainSettings, AutoSettings, PreviewSettings
from trainer.settings.commands.verify import VerifySettings
from trainer.settings.fields import SettingsGroup
from trainer.settings.groups.adapter import AdapterSettings
from trainer.settings.groups.model import ComputeSettings
from trainer.settings.groups.output import RunSettings, SaveSettings
from trainer.settings.groups.training import BatchSettings, OptimizerSettings, ValidationSettings


@dataclass(frozen=True)
class Command:
    summary: str
    settings: type[SettingsGroup]
    module: str  # In trainer/commands.
    positional: str = ""  # The setting that a word without a flag gives.
    example: str = ""
    not_common: tuple[type[SettingsGroup], ...] = ()  # Groups that the short `--help` leaves out.
    chooses: tuple[str, ...] = ()  # Settings whose default depends on the model and the data.

    @property
    def takes_recipe(self) -> bool:
        return issubclass(self.settings, TrainSettings)

    @property
    def parsed_as(self) -> type[SettingsGroup]:
        """One recipe serves several training commands, so each parses the others' settings too."""
        if self.takes_recipe and not issubclass(self.settings, AnyTrainSettings):
            return AnyTrainSettings
        return self.settings


_INPUTS = "--model HuggingFaceTB/SmolLM2-135M-Instruct --data rows.jsonl"
_TRAINING = f"{_INPUTS} --val_set_size 0.1"
COMMANDS = {
    "train": Command(
        "Start here: it chooses the method, learning rate, length and held-out rows for you.",
        AutoSettings,
        "train",
        example=_INPUTS,
        not_common=(PairSettings,),
        chooses=(*CHOICES, "use_lora", "beta"),
    ),
    "sft": Command(
        "Fine-tune all weights, or an adapter with --use_lora.",
        SftSettings,
        "finetune",
        example=_TRAINING,
    ),
    "lora": Command(
        "Train an adapter: LoRA, DoRA, rsLoRA, or QLoRA with --quantize nf4.",
        LoraSettings,
        "finetune",
        example=_TRAINING,
    ),
    "int8": Command(
        "Train an adapter over a base loaded with LLM.int8.",
        Int8Settings,
        "finetune",
        example=_TRAINING,
    ),
    "dyntrain": Command(
        "Train all weights, a rotating subset at a time.",
        DyntrainSettings,
        "finetune",
        example=f"{_TRAINING} --quantize",
    ),
    "dpo": Command(
        "Learn from preference pairs: a chosen and a rejected answer.",
        DpoSettings,
        "finetune",
        example=f"{_INPUTS} --use_lora --val_set_size 0.1",
    ),
    "kto": Command(
        "Learn from answers that are marked good or bad.",
        KtoSettings,
        "finetune",
        example=f"{_INPUTS} --use_lora --val_set_size 0.1",
    ),
    "grpo": Command(
        "Learn from a reward: a program that scores sampled answers.",
        GrpoSettings,
        "finetune",
        example=f"{_INPUTS} --use_lora --reward final_number --max_completion_length 256",
    ),
    "distill": Command(
        "Learn from a teacher: a larger model, here or at an endpoint, or a long prompt.",
        DistillSettings,
        "finetune",
        example=f"{_TRAINING} --use_lora --teacher HuggingFaceTB/SmolLM2-360M-Instruct",
    ),
    "merge": Command(
        "Fold an adapter into its base.", MergeSettings, "merge", "adapter", "outputs/lora --output_dir outputs/merged"
    ),
    "eval": Command(
        "Score a hub id, a model folder, an adapter or a run folder.",
        EvalSettings,
        "evaluate",
        "model",
        "outputs/lora --data test.jsonl --generate --compare",
    ),
    "predict": Command(
        "Answer every row of a file.",
        PredictSettings,
        "predict",
        "model",
        "outputs/lora --data new.xlsx --output answered.xlsx",
    ),
    "audit": Command(
        "List a run's rows, those most likely to be wrong first.",
        AuditSettings,
        "audit",
        "model",
        "outputs/lora --output suspects.csv",
    ),
    "serve": Command(
        "Start an OpenAI-compatible server, by llama.cpp or vLLM.",
        ServeSettings,
        "serve",
        "model",
        "outputs/lora --port 8000",
    ),
    "chat": Command("Talk to anything that eval takes.", ChatSettings, "chat", "model", "outputs/lora --compare"),
    "export": Command(
        "Write a checked model.gguf and Modelfile, for llama.cpp and Ollama.",
        ExportSettings,
        "export",
        "model",
        "outputs/lora --quantization q4_k_m --output_dir outputs/gguf",
    ),
    "compare": Command(
        "Show runs side by side. With --data, score them on the same rows.",
        CompareSettings,
        "compare",
        "runs",
        "outputs/first outputs/second --data test.csv",
    ),
    "preview": Command(
        "Show the tokens that a run would train on.",
        PreviewSettings,
        "preview",
        example=_INPUTS,
        not_common=(
            ValidationSettings,
            BatchSettings,
            OptimizerSettings,
            AdapterSettings,
            ReferenceSettings,
            PairSettings,
            RewardSettings,
            TeacherSettings,
            RotationSettings,
            ComputeSettings,
            SaveSettings,
            RunSettings,
        ),
    ),
    "verify": Command(
        "Check a run's files against its record.", VerifySettings, "verify", "run", "outputs/lora --replay"
    ),
    "doctor": Command(
        "Test this machine, on random weights and without a network.", DoctorSettings, "doctor", example="--json"
    ),
    "recipes": Command("List the recipes, or print one.", RecipesSettings, "recipes", "name", "qlora"),
}
