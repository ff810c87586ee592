"""Fine-tune language models from Python. There is a function for each command, and its keywords are the flags.

    run = tunecrate.lora(model="base", data=[{"prompt": "2+2?", "completion": "4"}], output_dir="out")
    tunecrate.evaluate(model=run, data="test.jsonl").loss

Each call works in a process of its own, so it changes nothing in yours. Messages go to `sys.stderr`.
"""

from typing import Any, Literal, Unpack, overload

from trainer import __version__
from trainer.commands.results import Diagnosis, Evaluation, Merged, Plan, Preview, Run, Verification
from trainer.errors import CheckError, CommandError, Stopped, TrainingError, UsageError
from tunecrate._flags import DoctorFlags, EvalFlags, MergeFlags, PreviewFlags, TrainFlags, VerifyFlags
from tunecrate._process import call
from tunecrate._values import Place

__all__ = [
    "CheckError",
    "CommandError",
    "Diagnosis",
    "Evaluation",
    "Merged",
    "Plan",
    "Preview",
    "Run",
    "Stopped",
    "TrainingError",
    "UsageError",
    "Verification",
    "__version__",
    "doctor",
    "dyntrain",
    "evaluate",
    "int8",
    "lora",
    "merge",
    "preview",
    "recipes",
    "sft",
    "verify",
]


def _train(command: str, dry_run: bool, flags: TrainFlags) -> Run | Plan:
    result = call(command, {**flags, "dry_run": dry_run or None})
    return Run(result) if "weights_sha256" in result else Plan(result)  # A recipe can ask for a dry run too.


@overload
def sft(*, dry_run: Literal[False] = False, **flags: Unpack[TrainFlags]) -> Run: ...
@overload
def sft(*, dry_run: Literal[True], **flags: Unpack[TrainFlags]) -> Plan: ...
def sft(*, dry_run: bool = False, **flags: Unpack[TrainFlags]) -> Run | Plan:
    """Fine-tune all weights, or an adapter with `use_lora`. The same call resumes."""
    return _train("sft", dry_run, flags)


@overload
def lora(*, dry_run: Literal[False] = False, **flags: Unpack[TrainFlags]) -> Run: ...
@overload
def lora(*, dry_run: Literal[True], **flags: Unpack[TrainFlags]) -> Plan: ...
def lora(*, dry_run: bool = False, **flags: Unpack[TrainFlags]) -> Run | Plan:
    """Train an adapter: LoRA, DoRA, rsLoRA, or QLoRA with `quantize="nf4"`. The same call resumes."""
    return _train("lora", dry_run, flags)


@overload
def int8(*, dry_run: Literal[False] = False, **flags: Unpack[TrainFlags]) -> Run: ...
@overload
def int8(*, dry_run: Literal[True], **flags: Unpack[TrainFlags]) -> Plan: ...
def int8(*, dry_run: bool = False, **flags: Unpack[TrainFlags]) -> Run | Plan:
    """Train an adapter over a base loaded with LLM.int8. The same call resumes."""
    return _train("int8", dry_run, flags)


@overload
def dyntrain(*, dry_run: Literal[False] = False, **flags: Unpack[TrainFlags]) -> Run: ...
@overload
def dyntrain(*, dry_run: Literal[True], **flags: Unpack[TrainFlags]) -> Plan: ...
def dyntrain(*, dry_run: bool = False, **flags: Unpack[TrainFlags]) -> Run | Plan:
    """Train all weights, a rotating subset at a time. The same call resumes."""
    return _train("dyntrain", dry_run, flags)


def merge(adapter: Place, **flags: Unpack[MergeFlags]) -> Merged:
    """Fold an adapter into its base, and write the model to `output_dir`."""
    return call("merge", {"adapter": adapter, **flags}, Merged)


def evaluate(model: Place, **flags: Unpack[EvalFlags]) -> Evaluation:
    """Score a hub id, a model folder, an adapter or a run. A missed threshold raises `CheckError`."""
    return call("eval", {"model": model, **flags}, Evaluation)


def preview(**flags: Unpack[PreviewFlags]) -> Preview:
    """The tokens that a run would train on: `limit` examples, or all with `limit=0`."""
    return call("preview", flags, Preview)


def verify(run: Place, **flags: Unpack[VerifyFlags]) -> Verification:
    """Check a run's files against its record. A difference raises `CheckError`."""
    return call("verify", {"run": run, **flags}, Verification)


def doctor(**flags: Unpack[DoctorFlags]) -> Diagnosis:
    """Test this machine. A failed check raises `CheckError`."""
    return call("doctor", flags, Diagnosis)


@overload
def recipes() -> list[dict[str, str]]: ...
@overload
def recipes(name: Place) -> dict[str, Any]: ...
def recipes(name: Place | None = None) -> list[dict[str, str]] | dict[str, Any]:
    """The bundled recipes, or one recipe's settings."""
    return call("recipes", {"name": name})
