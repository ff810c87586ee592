"""A user's own code, named by a setting as FILE.py:NAME."""

import functools
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from trainer import files, places
from trainer.errors import UsageError, first_line, nearest
from trainer.settings.fields import Group, Role

T = TypeVar("T")


def _locate(setting: str, text: str) -> tuple[Path, str]:
    file, _, name = text.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        kind = "CLASS" if setting in ("objective", "method") else "FUNCTION"
        page = "rewards" if setting in ("reward", "metric") else "extending"
        raise UsageError(f"--{setting} can't be '{text}'. Write FILE.py:{kind}; docs/{page}.md has an example.")
    path = places.find_input(file)
    if not path or not path.is_file():
        raise UsageError(f"--{setting}: there is no file {file}.")
    return path.absolute(), name


def names_a_file(text: str) -> bool:
    """Whether an entry of --reward or --metric is FILE.py:FUNCTION, and not a built-in one."""
    return ".py" in text and not text.startswith("regex:")


def _rewritten(settings: Group, write: Callable[[Path, str], str]) -> dict[str, Any]:
    """Each setting that names code, with each of its files and names written anew."""

    def entry(setting: str, text: str) -> str:
        return write(*_locate(setting, text)) if names_a_file(text) else text

    given = {setting: value for setting in settings.having(Role.CODE) if (value := getattr(settings, setting))}
    return {
        setting: write(*_locate(setting, value))
        if isinstance(value, str)
        else tuple(entry(setting, one) for one in value)
        for setting, value in given.items()
    }


def absolute(settings: Group) -> dict[str, Any]:
    return _rewritten(settings, lambda path, name: f"{path}:{name}")


def checksums(settings: Group) -> dict[str, str]:
    """Return a checksum of each user file, by setting. Modules that it imports are not included."""
    found = _rewritten(settings, lambda path, name: f"{name}@{files.checksum(path)}")
    return {setting: value if isinstance(value, str) else " ".join(value) for setting, value in found.items()}


def _member(setting: str, text: str) -> tuple[Path, str, Any]:
    path, name = _locate(setting, text)
    module = _module(path, path.read_bytes())
    if (found := getattr(module, name, None)) is None:
        raise UsageError(f"--{setting}: {path} has no {name}.{nearest(name, vars(module))}")
    return path, name, found


def load_function(setting: str, text: str) -> Callable[..., Any]:
    path, name, found = _member(setting, text)
    if not callable(found) or isinstance(found, type):
        raise UsageError(f"--{setting}: {name} in {path} must be a function.")
    return found


def load(setting: str, text: str, base: type[T]) -> type[T]:
    """The class that `text` names, which must be derived from `base`."""
    path, name, found = _member(setting, text)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise UsageError(f"--{setting}: {name} in {path} must be a subclass of {base.__module__}.{base.__name__}.")
    for member, value in vars(found).items():
        if isinstance(inspect.getattr_static(base, member, None), classmethod) and inspect.isfunction(value):
            raise UsageError(f"--{setting}: {name}.{member} needs @classmethod.")
        is_new_method = inspect.isroutine(value) and not hasattr(base, member) and not member.startswith("_")
        if is_new_method and (hint := nearest(member, dir(base))):
            raise UsageError(f"--{setting}: {name}.{member} overrides nothing.{hint} Otherwise name it _{member}.")
    return found


@functools.cache
def _module(path: Path, content: bytes) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"tunecrate_extension_{files.fingerprint(content.hex())}", path)
    assert spec and spec.loader
    # Bypass __pycache__: it would litter the user's folder, and miss a same-size edit within one second.
    vars(spec.loader)["get_code"] = lambda _: compile(content, path, "exec")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:  # The user's code can raise anything.
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f"{path}, line {lines[-1]}" if lines else path
        raise UsageError(f"{place} can't be loaded: {type(error).__name__}: {first_line(error)}") from None
    return module
