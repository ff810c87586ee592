"""Locate, checksum and load the code that a setting names as FILE.py:NAME or MODULE:NAME."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from trainer.errors import UsageError, nearest
from trainer.settings.fields import Role, SettingsGroup
from trainer.settings.groups.endpoints import JUDGE_PREFIX
from trainer.storage import files, paths
from trainer.user_code import modules
from trainer.user_code.modules import UserCode

T = TypeVar("T")
CodeSettings = dict[str, str | tuple[str, ...]]  # By setting: its entry, or its entries.

BUILT_IN_PREFIXES = ("regex:", "length_limit:", JUDGE_PREFIX)  # These built-in rewards look like MODULE:NAME.
MODULE_AND_NAME = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*:[^\W\d]\w*")
# The file of a function that was passed from Python states its checksums, since not all of its content counts.
STATED_CHECKSUMS = re.compile(rb'"""Code that was passed to tunecrate .*\n# Checksums: (\w{32}\+\w{32})\n')
BOTH_CHECKSUMS = re.compile(r"@(\w{32})\+(\w{32})")


def locate(setting: str, entry: str) -> UserCode:
    """The name is empty for a whole file of tools."""
    is_whole_file = setting == "tools" and entry.endswith(".py")
    source, _, name = f"{entry}:".rpartition(":") if is_whole_file else entry.rpartition(":")
    if source.endswith(".py") and (is_whole_file or name.isidentifier()):
        path = paths.find_input(source)
        if not path or not path.is_file():
            raise UsageError(f"--{setting}: there is no file {source}.")
        return UserCode(path.absolute(), name)
    if setting in ("reward", "metric"):
        advice = "Write FILE.py:FUNCTION or MODULE:FUNCTION; docs/rewards.md has an example."
    elif setting in ("tools", "environment"):
        advice = "Write --tools FILE.py, or --environment FILE.py:CLASS; docs/agents.md has examples."
    else:
        advice = "Write FILE.py:CLASS or MODULE:CLASS; docs/extending.md has an example."
    if not MODULE_AND_NAME.fullmatch(entry):
        raise UsageError(f"--{setting} can't be '{entry}'. {advice}")
    path = modules.find_module(source, paths.input_roots())
    if not path:
        hint = nearest(f"{source}:", BUILT_IN_PREFIXES)
        raise UsageError(f"--{setting}: there is no module {source}, here or among the installed ones.{hint} {advice}")
    return UserCode(path, name, source)


def names_user_code(entry: str) -> bool:
    """Whether an entry of --reward or --metric names a user's function, and not a built-in one."""
    return not entry.startswith(BUILT_IN_PREFIXES) and (".py" in entry or bool(MODULE_AND_NAME.fullmatch(entry)))


def _code_settings(settings: SettingsGroup) -> CodeSettings:
    """The settings that name code and are set."""
    values = {setting: getattr(settings, setting) for setting in settings.having(Role.CODE)}
    return {setting: value for setting, value in values.items() if value}


def locate_rubric(entry: str) -> Path:
    name = entry.removeprefix(JUDGE_PREFIX)
    path = paths.find_input(paths.local_path(name, JUDGE_PREFIX)) if name else None
    if not (path and path.is_file()):
        raise UsageError(f"There is no file for {entry}. Write judge:RUBRIC.md, with a file that says how to grade.")
    return path.absolute()


def _rewritten(
    values: CodeSettings, of_code: Callable[[UserCode], str], of_rubric: Callable[[Path], str]
) -> CodeSettings:
    """Rewrite every entry that names a file."""

    def rewrite(setting: str, entry: str) -> str:
        if entry.startswith(JUDGE_PREFIX):
            return JUDGE_PREFIX + of_rubric(locate_rubric(entry))
        return of_code(locate(setting, entry)) if setting == "tools" or names_user_code(entry) else entry

    rewritten: CodeSettings = {}
    for setting, value in values.items():
        if isinstance(value, str):
            rewritten[setting] = of_code(locate(setting, value))
        else:
            rewritten[setting] = tuple(rewrite(setting, entry) for entry in value)
    return rewritten


def _entries(value: str | tuple[str, ...]) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else value


def code_entries(settings: SettingsGroup) -> list[str]:
    """Every entry of the settings that name code."""
    return [entry for value in _code_settings(settings).values() for entry in _entries(value)]


def absolute(settings: SettingsGroup) -> CodeSettings:
    """The settings that name code, with absolute paths. It raises if a file is missing."""
    return _rewritten(
        _code_settings(settings), lambda code: f"{code.module or code.path}:{code.name}".removesuffix(":"), str
    )


def checksums(settings: SettingsGroup) -> dict[str, str]:
    """By setting: NAME@CHECKSUM of each file, then +CHECKSUM of it and the user's modules that it imports."""
    values = _code_settings(settings)
    values.pop("callback", None)  # It can't change the weights, so it is no part of the run.
    rewritten = _rewritten(values, _checksum, files.checksum)
    return {setting: " ".join(_entries(value)) for setting, value in rewritten.items()}


def _checksum(code: UserCode) -> str:
    if stated := STATED_CHECKSUMS.match(code.path.read_bytes()):
        return f"{code.name}@{stated[1].decode()}"
    return f"{code.name}@{files.checksum(code.path)}+{files.checksum(code.path, *modules.imported_files(code))}"


def changed(recorded: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """The settings whose `checksums` differ."""

    def is_same(before: str, after: str) -> bool:
        # Release 1.1 recorded only the first checksum, which leaves out the imported modules.
        compared = r"@\2" if BOTH_CHECKSUMS.search(before) else r"@\1"
        return BOTH_CHECKSUMS.sub(compared, before) == BOTH_CHECKSUMS.sub(compared, after)

    return [name for name in {**now, **recorded} if not is_same(recorded.get(name, ""), now.get(name, ""))]


def may_be_a_fix(before: Sequence[str], now: Sequence[str]) -> bool:
    """Whether two lists of rewards differ only in the user's functions and patterns."""

    def without_users_part(entries: Sequence[str]) -> list[str | None]:
        return [None if names_user_code(entry) or entry.startswith("regex:") else entry for entry in entries]

    return without_users_part(before) == without_users_part(now)


def load(setting: str, entry: str, base: type[T]) -> type[T]:
    """The class that `entry` names, which must be derived from `base`."""
    code = locate(setting, entry)
    user_class = modules.member(setting, code, in_own_process=False)
    if not (isinstance(user_class, type) and issubclass(user_class, base)):
        raise UsageError(
            f"--{setting}: {code.name} in {code.path} must be a subclass of {base.__module__}.{base.__name__}."
        )
    _check_overrides(user_class, f"--{setting}: {code.name}")
    return user_class


def _check_overrides(user_class: type, shown_as: str) -> None:
    """Refuse a misspelled override, which would never be called, and one that lacks @classmethod."""
    inherited = {name: value for base in reversed(user_class.__mro__[1:]) for name, value in vars(base).items()}
    for name, value in vars(user_class).items():
        if isinstance(inherited.get(name), classmethod) and inspect.isfunction(value):
            raise UsageError(f"{shown_as}.{name} needs @classmethod.")
        if not inspect.isroutine(value) or name in inherited or name.startswith("_"):
            continue
        if hint := nearest(name, inherited):
            raise UsageError(f"{shown_as}.{name} overrides nothing.{hint} Otherwise name it _{name}.")
