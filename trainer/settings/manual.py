"""`--help`, written from the settings themselves."""

import inspect
import textwrap
from typing import Any

from pydantic.fields import FieldInfo

from trainer import console
from trainer.settings import groups
from trainer.settings.arguments import RECIPE
from trainer.settings.commands import COMMANDS
from trainer.settings.fields import Group, choices, extra_of
from trainer.settings.shorthands import Shorthands

INDENT = " " * 6


def overview() -> str:
    commands = console.table([(f"  {name}", command.job) for name, command in COMMANDS.items()])
    return (
        "tunecrate fine-tunes language models. Stop it any time: the same command resumes.\n\n"
        f"Usage: tunecrate COMMAND [--flag VALUE ...]\n\n{commands}\n\n"
        "Try `tunecrate sft --recipe demo`. `tunecrate COMMAND --help` lists a command's flags."
    )


def command_help(name: str) -> str:
    command = COMMANDS[name]
    positional = f" [{command.positional.upper()}]" if command.positional else ""
    lines = [f"Usage: tunecrate {name}{positional} [--flag VALUE ...]", "", command.job]
    sections: list[type[Group]] = [base for base in command.settings.__mro__ if issubclass(base, Group)]
    if command.takes_recipe:
        lines += ["", *_describe("recipe", RECIPE)]
        unused = {"dyntrain": groups.AdapterSettings, "preview": None}.get(name, groups.RotationSettings)
        sections = [section for section in sections if section is not unused] + [Shorthands]
    for section in sections:
        if own := [key for key in inspect.get_annotations(section) if key in section.model_fields]:
            lines += ["", f"{section.__doc__}:"]
            lines += [line for key in own for line in _describe(key, section.model_fields[key])]
    return "\n".join(lines)


def _describe(name: str, field: FieldInfo) -> list[str]:
    aliases = extra_of(field, "aliases")
    if name == "as_json":
        name, aliases = "json", []
    text = str(field.description)
    if options := choices(field.annotation):
        text += f" One of: {', '.join(options)}."
    if aliases:
        text += f" Also --{', --'.join(aliases)}."
    wrapped = textwrap.wrap(text, 100, initial_indent=INDENT, subsequent_indent=INDENT, break_on_hyphens=False)
    return [f"  --{name}  (default: {_shown(field.default)})", *wrapped]


def _shown(value: Any) -> str:
    if value is None or value == ():
        return "unset"
    return ",".join(value) if isinstance(value, tuple) else str(value).lower()
