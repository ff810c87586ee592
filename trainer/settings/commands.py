"""The commands, and the settings that each one takes."""

from dataclasses import dataclass
from typing import Literal, get_args

from trainer.settings import groups
from trainer.settings.fields import Group, flag


class TrainSettings(
    groups.ModelSettings,
    groups.DataSettings,
    groups.ValidationSettings,
    groups.BatchSettings,
    groups.OptimizerSettings,
    groups.AdapterSettings,
    groups.RotationSettings,
    groups.ComputeSettings,
    groups.MachineSettings,
    groups.SaveSettings,
    groups.RunSettings,
    groups.TrackerSettings,
    groups.OutputSettings,
):
    """Training"""


class PreviewSettings(TrainSettings):
    """Preview"""

    limit: int = flag(3, "Examples to show; 0 shows all.", ge=0)


class EvalSettings(groups.ModelSettings, groups.DataSettings, groups.ComputeSettings, groups.OutputSettings):
    """Evaluation"""

    limit: int = flag(0, "Score only the first N examples (of each task, with tasks); 0 scores all.", ge=0)
    generate: bool = flag(False, "Also generate answers and score them against the references.")
    compare: bool = flag(False, "Score the base model too, side by side.")
    base_model: str | None = flag(None, "The base of an adapter or a comparison, if not the recorded one.", "base")
    prompt: str | None = flag(None, "Answer this text and do nothing else.")
    max_new_tokens: int = flag(256, "Most tokens in a generated answer.", ge=1)
    temperature: float = flag(0, "Sampling temperature; 0 takes the likeliest token.", ge=0)
    top_p: float = flag(1, "Sample from the likeliest tokens that hold this much probability.", gt=0, le=1)
    seed: int = flag(42, "Seed of sampling and of the confidence intervals.", ge=0, lt=2**32)
    output_dir: str | None = flag(
        None, "Folder for eval.json and predictions.jsonl (unset, with generate: outputs/eval)."
    )
    overwrite: bool = flag(
        False,
        "Replace an earlier eval's files (unset: they are kept, as eval-1.json and predictions-1.jsonl).",
        "overwrite_output_dir",
    )
    tasks: tuple[str, ...] = flag((), "lm-evaluation-harness tasks to run.")
    include_path: str | None = flag(None, "Folder with your own harness tasks.")
    num_fewshot: int | None = flag(None, "Worked examples before each harness question.", ge=0)
    fail_under: tuple[str, ...] = flag((), "Exit 4 if a score is below its bound: exact_match=0.8.")
    fail_over: tuple[str, ...] = flag((), "Exit 4 if a score is above its bound: loss=1.5.")


class MergeSettings(groups.ModelSettings, groups.SaveSettings, groups.OutputSettings):
    """Merging"""

    model: str | None = flag(None, "The base, if not the one that the adapter names.", "base_model", "base")
    adapter: str | None = flag(None, "Adapter folder, run folder or hub id.")
    check: bool | None = flag(None, "Compare merged and adapter logits (unset: if the model fits in memory).")


class VerifySettings(groups.OutputSettings):
    """Verification"""

    run: str | None = flag(None, "The run folder.", "output_dir")
    replay: bool = flag(False, "Train again from the record and compare.")
    steps: int | None = flag(None, "Replay only the first N steps.", "replay_steps", "max_steps", ge=1)
    data: tuple[str, ...] = flag((), "Where the training data is now, if it has moved.")


DoctorPart = Literal["attention", "kernels", "quantization", "collectives", "training"]


class DoctorSettings(groups.OutputSettings):
    """Checking the machine"""

    checks: tuple[DoctorPart, ...] = flag(get_args(DoctorPart), "What to try after the cards and the volumes, or none.")
    output_dir: str | None = flag(None, "Where your runs will go (unset: outputs). Nothing is left there.")
    cache_dir: str | None = flag(None, "The cache that your runs will use. Nothing is left there.")
    use_cpu: bool = flag(False, "Check the CPU, even if there is a GPU or should be one.")


class RecipesSettings(groups.OutputSettings):
    """Recipes"""

    name: str | None = flag(None, "A bundled recipe or a file, to print as resolved YAML.")


@dataclass(frozen=True)
class Command:
    job: str
    settings: type[Group]
    module: str
    positional: str | None = None

    @property
    def takes_recipe(self) -> bool:
        return issubclass(self.settings, TrainSettings)


COMMANDS = {
    "sft": Command("Fine-tune all weights, or an adapter with --use_lora.", TrainSettings, "train"),
    "lora": Command("Train an adapter: LoRA, DoRA, rsLoRA, or QLoRA with --quantize nf4.", TrainSettings, "train"),
    "int8": Command("Train an adapter over a base loaded with LLM.int8.", TrainSettings, "train"),
    "dyntrain": Command("Train all weights, a rotating subset at a time.", TrainSettings, "train"),
    "merge": Command("Fold an adapter into its base.", MergeSettings, "merge", "adapter"),
    "eval": Command("Score a hub id, a model folder, an adapter or a run folder.", EvalSettings, "evaluate", "model"),
    "preview": Command("Show the tokens that a run would train on.", PreviewSettings, "preview"),
    "verify": Command("Check a run's files against its record.", VerifySettings, "verify", "run"),
    "doctor": Command("Try this machine, on random weights and without a network.", DoctorSettings, "doctor"),
    "recipes": Command("List the recipes, or print one.", RecipesSettings, "recipes", "name"),
}
