"""Fine-tune language models from Python. There is a function for each command, and its keywords are the flags.

    run = tunecrate.lora(model="base", data=[{"prompt": "2+2?", "completion": "4"}], output_dir="out")
    tunecrate.evaluate(model=run, data="test.jsonl").loss

Each call works in a process of its own, so it changes nothing in yours. Messages go to `sys.stderr`.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack, overload

from tunecrate import _shadowing

with _shadowing.our_trainer():
    from trainer import __version__
    from trainer.commands.results import (
        Audited,
        Comparison,
        Conversation,
        Diagnosis,
        Evaluation,
        Exported,
        Merged,
        Plan,
        Plans,
        Predicted,
        Preview,
        Run,
        Served,
        Verification,
    )
    from trainer.errors import CheckError, CommandError, Stopped, TrainingError, UsageError
    from tunecrate import _flags, _frames
    from tunecrate._process import call
    from tunecrate._training import training_function
    from tunecrate._values import Data, StrPath

__all__ = [
    "Audited",
    "CheckError",
    "CommandError",
    "Comparison",
    "Conversation",
    "Diagnosis",
    "Evaluation",
    "Exported",
    "Merged",
    "Plan",
    "Plans",
    "Predicted",
    "Preview",
    "Run",
    "Served",
    "Stopped",
    "TrainingError",
    "UsageError",
    "Verification",
    "__version__",
    "audit",
    "chat",
    "compare",
    "distill",
    "doctor",
    "dpo",
    "dyntrain",
    "evaluate",
    "export",
    "grpo",
    "int8",
    "kto",
    "lora",
    "merge",
    "predict",
    "preview",
    "recipes",
    "serve",
    "sft",
    "train",
    "verify",
]

train: _flags.TrainFunction = training_function(
    "train", "Train with the method, learning rate, length and held-out rows chosen for you, unless you give them."
)
sft: _flags.SftFunction = training_function("sft", "Fine-tune all weights, or an adapter with `use_lora`.")
lora: _flags.SftFunction = training_function(
    "lora", 'Train an adapter: LoRA, DoRA, rsLoRA, or QLoRA with `quantize="nf4"`.'
)
int8: _flags.SftFunction = training_function("int8", "Train an adapter over a base loaded with LLM.int8.")
dyntrain: _flags.DyntrainFunction = training_function("dyntrain", "Train all weights, a rotating subset at a time.")
dpo: _flags.DpoFunction = training_function(
    "dpo", "Learn from pairs of a `chosen` and a `rejected` answer: all weights, or an adapter with `use_lora`."
)
kto: _flags.KtoFunction = training_function(
    "kto", "Learn from answers with a good or bad `label`: all weights, or an adapter with `use_lora`."
)
grpo: _flags.GrpoFunction = training_function(
    "grpo", "Learn from a `reward`: built-in names or callables. All weights, or an adapter with `use_lora`."
)
distill: _flags.DistillFunction = training_function(
    "distill", "Learn from a `teacher`'s answers to prompts: all weights, or an adapter with `use_lora`."
)


def merge(adapter: StrPath, **flags: Unpack[_flags.MergeFlags]) -> Merged:
    """Fold an adapter into its base, and write the model to `output_dir`."""
    result = call("merge", {"adapter": adapter, **flags})
    return Merged(result, model=str(Path(result["model"]).absolute()))


def evaluate(model: StrPath, **flags: Unpack[_flags.EvalFlags]) -> Evaluation:
    """Score a hub id, a model folder, an adapter or a run. A missed threshold raises `CheckError`."""
    return call("eval", {"model": model, **flags}, Evaluation)


def predict(model: StrPath, data: Data, output: StrPath | None = None, **flags: Unpack[_flags.PredictFlags]) -> Any:
    """Answer every row. With an `output`, write that file and return a `Predicted`.

    Otherwise return the rows with the new columns: a DataFrame for a DataFrame, and else a list of dicts.
    """
    if output is None:
        return _frames.predicted(model, data, flags)
    result = call("predict", {"model": model, "data": data, "output": output, **flags}, Predicted)
    return Predicted(result, output=_frames.absolute(result.output))


def audit(run: StrPath, output: StrPath, **flags: Unpack[_flags.AuditFlags]) -> Audited:
    """Write the run's rows to `output`, those most likely to be wrong first."""
    result = call("audit", {"model": run, "output": output, **flags}, Audited)
    return Audited(result, output=_frames.absolute(result.output))


def serve(model: StrPath, **flags: Unpack[_flags.ServeFlags]) -> Served:
    """Run an OpenAI-compatible server until a signal, such as Ctrl+C, stops it."""
    return call("serve", {"model": model, **flags}, Served)


def chat(
    model: StrPath, *texts: str, turns: Sequence[str] | None = None, **flags: Unpack[_flags.ChatFlags]
) -> Conversation:
    """Say each of `turns` to the model, in one conversation. They may also follow `model` as arguments."""
    return call("chat", {"model": model, "turns": texts if turns is None else turns, **flags}, Conversation)


def export(model: StrPath, **flags: Unpack[_flags.ExportFlags]) -> Exported:
    """Write model.gguf and, where Ollama can serve it, a Modelfile to `output_dir`.

    A failed check raises `CheckError`.
    """
    result = call("export", {"model": model, **flags}, Exported)
    paths = {name: str(Path(result[name]).absolute()) for name in ("gguf", "modelfile", "mmproj") if result.get(name)}
    return Exported(result, **paths)


def compare(*runs: StrPath | Sequence[StrPath], **flags: Unpack[_flags.CompareFlags]) -> Comparison:
    """Runs, or the points of a sweep, side by side. It also writes a page."""
    folders: list[object] = []
    for given in runs:
        folders += given if isinstance(given, list | tuple) else [given]
    return call("compare", {"runs": folders, **flags}, Comparison)


def preview(**flags: Unpack[_flags.PreviewFlags]) -> Preview:
    """The tokens that a run would train on: `limit` examples, or all with `limit=0`."""
    return call("preview", flags, Preview)


def verify(run: StrPath, **flags: Unpack[_flags.VerifyFlags]) -> Verification:
    """Check a run's files against its record. A difference raises `CheckError`."""
    return call("verify", {"run": run, **flags}, Verification)


def doctor(**flags: Unpack[_flags.DoctorFlags]) -> Diagnosis:
    """Test this machine. A failed check raises `CheckError`."""
    return call("doctor", flags, Diagnosis)


@overload
def recipes(name: None = None) -> list[dict[str, str]]: ...
@overload
def recipes(name: StrPath) -> dict[str, Any]: ...
def recipes(name: StrPath | None = None) -> list[dict[str, str]] | dict[str, Any]:
    """The bundled recipes, or one recipe's settings."""
    return call("recipes", {"name": name})


if _shadowing.is_shadowed():
    # Or pickle would look for a result's or an exception's class in the user's `trainer`.
    for _name in __all__:
        if isinstance(globals()[_name], type):
            globals()[_name].__module__ = __name__
