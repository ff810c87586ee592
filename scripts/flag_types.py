"""Write the Python interface's keyword types from the settings: python -m scripts.flag_types"""

from datetime import date
from pathlib import Path
from typing import NamedTuple

from pydantic.fields import FieldInfo

from trainer.settings import arguments
from trainer.settings.commands import COMMANDS
from trainer.settings.commands.finetune import TrainSettings
from trainer.settings.fields import Role, choices, has_kind, info_of
from trainer.settings.shorthands import Shorthands

TARGET = Path(__file__).resolve().parent.parent / "tunecrate" / "_flags.py"
HEADER = '''"""The keywords of each function. Written from the settings by `python -m scripts.flag_types`."""

from collections.abc import Callable, Mapping, Sequence
from datetime import date
from typing import Literal, Protocol, TypedDict, Unpack, overload

from trainer.commands.results import Comparison, Plan, Plans, Run
from tunecrate._values import Class, Data, Functions, StrPath, Sweep
'''
# Python's types can't be generic in their keywords, so each training command gets a copy of this.
TRAINING_FUNCTION = """class {name}Function(Protocol):
    @overload
    def __call__(self, *, dry_run: Literal[False] | None = ..., sweep: None = ..., {flags}) -> Run: ...
    @overload
    def __call__(self, *, dry_run: Literal[True], sweep: None = ..., {flags}) -> Plan: ...
    @overload
    def __call__(self, *, dry_run: Literal[False] | None = ..., sweep: Sweep, {flags}) -> Comparison: ...
    @overload
    def __call__(self, *, dry_run: Literal[True], sweep: Sweep, {flags}) -> Plans: ...
    @overload
    def __call__(self, *, dry_run: bool | None = ..., sweep: Sweep | None = ..., {flags}) -> {any_result}: ...
"""
TRAINING_PARAMETERS = ("dry_run", "sweep")


class Flags(NamedTuple):
    """The TypedDict `{name}Flags`."""

    name: str
    command: str | None  # None for what all training commands share.
    bases: tuple[str, ...] = ()
    parameters: tuple[str, ...] = TRAINING_PARAMETERS  # The flags that the function's signature names itself.


TRAINING = (
    Flags("Sft", "sft", ("Shared",)),
    Flags("Dyntrain", "dyntrain", ("Shared",)),
    Flags("Dpo", "dpo", ("Sft",)),
    Flags("Kto", "kto", ("Sft",)),
    Flags("Grpo", "grpo", ("Sft",)),
    Flags("Distill", "distill", ("Sft",)),
    Flags("Train", "train", ("Dpo", "Kto", "Grpo", "Distill")),
)
CLASSES = (
    Flags("Shared", None),
    *TRAINING,
    Flags("Preview", "preview", ("Train", "Dyntrain"), parameters=("dry_run",)),
    Flags("Merge", "merge", parameters=("adapter",)),
    Flags("Eval", "eval", parameters=("model",)),
    Flags("Predict", "predict", parameters=("model", "data", "output")),
    Flags("Audit", "audit", parameters=("model", "output")),
    Flags("Serve", "serve", parameters=("model",)),
    Flags("Chat", "chat", parameters=("model", "turns")),
    Flags("Export", "export", parameters=("model",)),
    Flags("Compare", "compare", parameters=("runs",)),
    Flags("Verify", "verify", parameters=("run",)),
    Flags("Doctor", "doctor", parameters=()),
)
# Settings that take more kinds of value from Python than their own type says.
WIDER_TYPES = {
    **dict.fromkeys(("data", "eval_data"), "Data"),
    **dict.fromkeys(("columns", "fail_under", "fail_over"), "str | float | Sequence[str] | Mapping[str, object]"),
    **dict.fromkeys(("reward", "metric"), "Functions"),
    **dict.fromkeys(("objective", "method"), "Class"),
    "tools": "StrPath | Functions",
    "environment": "str | Callable[[], object]",
    "callback": "Class | Sequence[Class]",
    "chat_template_kwargs": "str | Mapping[str, object]",
    "data_weights": "str | Sequence[float] | Mapping[str, float]",
    "max_runtime": "float | str",
    "recipe": "StrPath",
    "reward_weights": "str | Sequence[float]",
    "sweep": "Sweep",
}
SCALAR_TYPES = {bool: "bool", int: "int", float: "float", date: "date | str", str: "str"}


def annotation(name: str, field: FieldInfo) -> str:
    if name in WIDER_TYPES:
        return WIDER_TYPES[name]
    if has_kind(field, tuple):
        return "str | Sequence[str]"
    if options := choices(field.annotation):
        literal = "Literal[" + ", ".join(f'"{option}"' for option in options) + "]"
        return f"{literal} | bool" if info_of(field).switch else literal
    if info_of(field).roles & Role.PATH:
        return "StrPath"
    return next(text for kind, text in SCALAR_TYPES.items() if has_kind(field, kind))


def keywords(flags: Flags) -> dict[str, str]:
    """Each keyword's type, also of those that the class inherits."""
    settings = COMMANDS[flags.command].settings if flags.command else TrainSettings
    fields = dict(settings.model_fields)
    if issubclass(settings, TrainSettings):
        fields |= {"recipe": arguments.RECIPE} | Shorthands.model_fields
    types: dict[str, str] = {}
    for name, field in fields.items():
        if name in ("as_json", *flags.parameters) or info_of(field).roles & Role.RECORD_ONLY:
            continue
        # Where the docs spell a setting differently, as with `base`, its former names stay valid.
        spellings = [name, *info_of(field).aliases] if info_of(field).spelled else [name]
        types |= dict.fromkeys(spellings, annotation(name, field))
    return types


def typed_dict(flags: Flags) -> str:
    inherited = {keyword for base in CLASSES if base.name in flags.bases for keyword in keywords(base)}
    bases = ", ".join(f"{base}Flags" for base in flags.bases) or "TypedDict"
    types = sorted(keywords(flags).items())
    lines = [f"    {keyword}: {text} | None\n" for keyword, text in types if keyword not in inherited]
    return f"class {flags.name}Flags({bases}, total=False):\n" + ("".join(lines) or "    pass\n")


def training_function(flags: Flags) -> str:
    return TRAINING_FUNCTION.format(
        name=flags.name, flags=f"**flags: Unpack[{flags.name}Flags]", any_result="Run | Plan | Comparison | Plans"
    )


def text() -> str:
    return "\n\n".join([HEADER, *map(typed_dict, CLASSES), *map(training_function, TRAINING)])


if __name__ == "__main__":
    TARGET.write_text(text())
