"""Split a command line into named, still untyped values, and write settings back as one."""

import json
import re
from typing import Any

from pydantic.fields import FieldInfo

from trainer.errors import UsageError, nearest
from trainer.settings.commands import COMMANDS
from trainer.settings.fields import FALSE, TRUE, extra_of, flag, has_kind, spellings
from trainer.settings.shorthands import REFUSED, Shorthands

FLAG = re.compile(r"--?([A-Za-z][\w-]*)(?:=(.*))?", re.DOTALL)
RECIPE: FieldInfo = flag(None, "A bundled recipe's name, or a YAML file whose keys are these flags.")


def known_flags(command: str) -> tuple[dict[str, FieldInfo], dict[str, str]]:
    """A command's fields by name, and each accepted spelling's name."""
    spec = COMMANDS[command]
    if not spec.takes_recipe:
        return spec.settings.model_fields, spellings(spec.settings)
    fields = {"recipe": RECIPE} | spec.settings.model_fields | Shorthands.model_fields
    return fields, {"recipe": "recipe"} | spellings(spec.settings) | spellings(Shorthands)


def unknown_flag(name: str, names: dict[str, str], command: str) -> str:
    if name in REFUSED:
        return f"--{name} is not supported: {REFUSED[name]}."
    return f"Unknown flag --{name}.{nearest(name, names, '--')} `tunecrate {command} --help` lists the flags."


def split(command: str, words: list[str]) -> dict[str, Any]:
    fields, names = known_flags(command)
    positional = COMMANDS[command].positional
    flags: dict[str, Any] = {}
    rest = list(words)

    def value_follows() -> bool:
        return bool(rest) and not FLAG.fullmatch(rest[0])

    while rest:
        word = rest.pop(0)
        match = FLAG.fullmatch(word)
        if not match:
            if not positional or positional in flags:
                after = f" after --{list(flags)[-1]}" if flags else ""
                raise UsageError(f"Stray word{after}. Write --flag VALUE, and quote a value that has spaces.")
            flags[positional] = word
            continue
        spelling, value = match[1].replace("-", "_"), match[2]
        negated = spelling.removeprefix("no").removeprefix("_")
        if spelling not in names and negated in names and value is None and _is_switch(fields[names[negated]]):
            spelling, value = negated, "false"
        if spelling not in names:
            raise UsageError(unknown_flag(spelling, names, command))
        name = names[spelling]
        field = fields[name]
        if value is None and value_follows():
            frees_positional = has_kind(field, bool) and positional and positional not in flags
            if not frees_positional or rest[0].lower() in TRUE + FALSE:
                value = rest.pop(0)
        if value is None:
            if not _is_switch(field):
                raise UsageError(f"--{spelling} needs a value. For one that starts with a dash: --{spelling}=VALUE.")
            value = "true"
        if has_kind(field, tuple):
            flags.setdefault(name, []).append(value)
            while value_follows():
                flags[name].append(rest.pop(0))
        elif flags.setdefault(name, value) != value:
            raise UsageError(f"--{name} is given twice, with different values. Keep one.")
    return flags


def _is_switch(field: FieldInfo) -> bool:
    return has_kind(field, bool) or bool(extra_of(field, "switch"))


def join(command: str, settings: dict[str, Any]) -> list[str]:
    """The arguments that ask for `settings`, leaving out the defaults."""
    words = [command]
    for name, field in COMMANDS[command].settings.model_fields.items():
        value = settings.get(name, field.default)
        if isinstance(value, list | tuple):
            if tuple(value) != field.default:
                words.append(f"--{name}={json.dumps(list(value)) if len(value) != 1 else value[0]}")
        elif value != field.default:
            words.append(f"--{name}={str(value).lower() if isinstance(value, bool) else value}")
    return words
