"""How a setting is declared, and how text becomes its value."""

import copy
import enum
import json
import re
import types
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Union, get_args, get_origin

import yaml
from pydantic import BaseModel, ConfigDict, Field
from pydantic.fields import FieldInfo

from trainer.settings.legacy import Legacy
from trainer.storage import paths

TRUE = ("true", "yes", "on", "1")
FALSE = ("false", "no", "off", "0")

Values = dict[str, Any]  # Settings by name. Each has a type of its own, which its field checks.


class Role(enum.Flag):
    """What a setting does on resume, in a recipe, in the report and in `--help`."""

    NONE = 0
    # On resume. By default, a change to a setting that isn't `free` is refused.
    CHOSEN = enum.auto()  # If it is unset, the first attempt fills it in, and every later attempt repeats that.
    PINNED = enum.auto()  # Resolved to a commit, which later attempts use even in place of a typed branch.
    BY_CONTENT = enum.auto()  # What it names is compared, and not the name.
    BATCH = enum.auto()  # May change with the number of workers, if the global batch stays the same.
    PICKS_BEST = enum.auto()  # Free, unless load_best_model_at_end lets it decide the result.
    # In the report and in `verify --replay`.
    PER_ATTEMPT = enum.auto()  # Describes how one attempt was run, not what was trained.
    NOT_REPLAYED = enum.auto()  # Doesn't affect the weights, or would make a replay write to the run's outputs.
    # On the command line and in recipes.
    PATH = enum.auto()  # May name a file or a folder, so `~` is expanded and a URL is refused.
    BESIDE_RECIPE = enum.auto()  # A recipe may give that path relative to itself.
    TEMPLATE = enum.auto()  # May also be a template's own text.
    CODE = enum.auto()  # Has the form FILE.py:NAME, and the file's checksum is part of the run.
    ENDPOINT = enum.auto()  # The URL of a server that gets rows.
    NEEDS_HELD_OUT = enum.auto()
    COMMON = enum.auto()  # Listed by the short `--help`.
    RECORD_ONLY = enum.auto()  # A record or a replay needs it, so `--help` leaves it out.
    # In a result.
    PROMPT_FORMAT = enum.auto()  # Stored with the model, so that `eval` prompts it as training did.
    SHAPES_PROMPT = enum.auto()  # A data setting that also applies to `eval --prompt`.
    MODEL_TEXT = enum.auto()  # The model is given this text, so a secret in it must be restored exactly.


@dataclass(frozen=True)
class FlagInfo:
    """What a setting declares besides its type, default and description."""

    aliases: tuple[str, ...]
    free: bool  # It can't change the weights, so it may differ between the attempts of a run.
    switch: str | None  # What a bare `--name` or `--name true` stands for, in a setting that isn't a bool.
    roles: Role
    replaces: tuple[str, ...]  # Settings that are dropped from a recipe when this one is set over it.
    needs: str | None  # It has an effect only while that attribute of the settings is true.
    spelled: str | None  # Its name in `--help` and in the docs, if that is not the name under which it is stored.


class SettingsGroup(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True, protected_namespaces=()
    )

    DEFAULTS: ClassVar[Values] = {}  # A command's own defaults for settings that it inherits.

    @classmethod
    def __pydantic_init_subclass__(cls, **options: object) -> None:
        for name, default in vars(cls).get("DEFAULTS", {}).items():
            cls.model_fields[name] = copy.copy(cls.model_fields[name])
            cls.model_fields[name].default = default

    @classmethod
    def default_of(cls, name: str) -> Any:
        return cls.model_fields[name].default

    def keeps(self, behaviour: Legacy) -> bool:
        """Whether these are the settings of a run that an earlier release began with this behaviour."""
        return False

    @classmethod
    def having(cls, roles: Role) -> tuple[str, ...]:
        """The settings that have any of these roles."""
        return tuple(name for name, field in cls.model_fields.items() if info_of(field).roles & roles)


def flag(
    default: object,
    description: str,
    *aliases: str,
    free: bool = False,
    switch: str | None = None,
    roles: Role = Role.NONE,
    replaces: tuple[str, ...] = (),
    needs: str | None = None,
    spelled: str | None = None,
    **limits: Any,
) -> Any:
    """Declare a setting. `limits` are pydantic's, such as `ge`, and `FlagInfo` explains the other keywords."""
    if spelled:
        aliases += (spelled,)
    extra: Values = {"flag": FlagInfo(aliases, free, switch, roles, replaces, needs, spelled)}
    return Field(default, description=description, json_schema_extra=extra, **limits)


def info_of(field: FieldInfo) -> FlagInfo:
    assert isinstance(field.json_schema_extra, dict)
    extra: Values = field.json_schema_extra
    return extra["flag"]


def flag_name(name: str, field: FieldInfo) -> str:
    return info_of(field).spelled or name


def spellings(group: type[SettingsGroup]) -> dict[str, str]:
    """Every accepted name, mapped to the setting's own."""
    aliases = {alias: name for name, field in group.model_fields.items() for alias in info_of(field).aliases}
    return aliases | {name: name for name in group.model_fields}


def _kinds(annotation: object) -> Iterator[object]:
    """The types that an annotation allows, without their parameters."""
    origin = get_origin(annotation)
    if origin in (Union, types.UnionType):
        for member in get_args(annotation):
            yield from _kinds(member)
    elif origin is Annotated:
        yield from _kinds(get_args(annotation)[0])
    else:
        yield origin or annotation


def has_kind(field: FieldInfo, kind: type) -> bool:
    return kind in _kinds(field.annotation)


def choices(annotation: object) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for member in get_args(annotation) for choice in choices(member)]


def read_value(field: FieldInfo, value: object) -> object:
    """Convert text for validation. The setting's type decides how, never what the text looks like."""
    if has_kind(field, tuple):
        return _read_list(field, value)
    if not isinstance(value, str):
        return value
    is_optional = has_kind(field, types.NoneType)
    if is_optional and value == "":
        return None
    if has_kind(field, str):
        return value
    word = value.strip().lower()
    if is_optional and word in ("none", "null", "auto") and word not in choices(field.annotation):
        return None
    switch = info_of(field).switch
    if switch and word in TRUE + FALSE:
        return switch if word in TRUE else None
    return word


def _read_list(field: FieldInfo, value: object) -> tuple[object, ...]:
    if value is None:
        return ()
    split = _split_model_text if Role.MODEL_TEXT in info_of(field).roles else _split
    given = value if isinstance(value, list) else [value]
    items: list[object] = []
    for item in given:
        items += split(item) if isinstance(item, str) else [item]
    if [str(item).lower() for item in items] == ["none"]:
        return ()
    return tuple(items)


def _split(text: str) -> list[str]:
    """Split a list or a mapping in brackets, or else at commas. The name of an existing file stays whole."""
    if text and "://" not in text and paths.find_input(text):
        return [text]
    stripped = text.strip()
    pattern = re.search(r"(?:^|, ?)(regex:.*)", text, re.DOTALL)  # A reward's pattern may hold commas.
    if pattern and not stripped.startswith("["):
        return [*_split(text[: pattern.start()]), pattern[1]]
    brackets = stripped[:1] + stripped[-1:]
    if brackets not in ("[]", "()", "{}"):
        return _split_at_commas(text)
    try:
        parsed = yaml.load(f"[{stripped[1:-1]}]" if brackets == "()" else stripped, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        return [text]
    if isinstance(parsed, dict):
        return [f"{key}={value}" for key, value in parsed.items()]
    return parsed


def _split_model_text(text: str) -> list[str]:
    """Split a JSON list of strings, or else at commas. Unlike in `_split`, [TOOL] keeps its brackets."""
    with suppress(ValueError, RecursionError):
        parsed = json.loads(text)
        if isinstance(parsed, list) and all(isinstance(part, str) for part in parsed):
            return list(filter(None, parsed))
    return _split_at_commas(text)


def _split_at_commas(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]
