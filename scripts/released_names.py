"""List a release's public names, signatures and flags, for tests/test_released.py to hold later code to.

python scripts/released_names.py COMMIT > tests/fixtures/released/COMMIT.json
"""

import ast
import importlib
import inspect
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent


def parameters(function: Any) -> list[list[Any]] | None:
    """List each parameter's name, kind and default. A default that isn't a plain value is recorded as "..."."""
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    plain = (bool, int, float, str, tuple, type(None))
    return [
        [
            one.name,
            one.kind.name,
            None if one.default is one.empty else repr(one.default) if isinstance(one.default, plain) else "...",
        ]
        for one in found
    ]


def _defined(body: list[ast.stmt]) -> Iterator[tuple[str, ast.stmt]]:
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name, node
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                yield from ((name.id, node) for name in ast.walk(target) if isinstance(name, ast.Name))


def _names(owner: Any, body: list[ast.stmt], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, node in _defined(body):
        is_type_variable = len(name) == 1
        if not name.startswith("_") and not is_type_variable and hasattr(owner, name):
            value = getattr(owner, name)
            is_settings = hasattr(value, "model_fields")  # Its parameters are listed as flags.
            is_called = isinstance(node, ast.FunctionDef | ast.ClassDef) and not is_settings
            yield prefix + name, parameters(value) if is_called else None
            if isinstance(node, ast.ClassDef):
                yield from _names(value, node.body, f"{prefix}{name}.")


def flags() -> dict[str, dict[str, list[str]]]:
    """For each command and spelling: the setting, and its default."""
    from trainer.settings import arguments, commands

    found = {}
    for command in commands.COMMANDS:
        fields, names = arguments.known_flags(command)
        found[command] = {spelling: [name, repr(fields[name].default)] for spelling, name in sorted(names.items())}
    return found


def main(commit: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, check=True, capture_output=True).stdout
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        sys.path.insert(0, folder)
        modules = {}
        for path in sorted(Path(folder, "trainer").rglob("*.py")):
            name = ".".join(path.relative_to(folder).with_suffix("").parts).removesuffix(".__init__")
            if not name.endswith("__main__"):
                modules[name] = dict(_names(importlib.import_module(name), ast.parse(path.read_text()).body))
        parts = {"modules": modules, "flags": flags()}
    lines = {
        title: ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in part.items())
        for title, part in parts.items()
    }
    print("{" + ",\n".join(f'"{title}": {{\n{text}\n}}' for title, text in lines.items()) + "}")


if __name__ == "__main__":
    main(sys.argv[1])
