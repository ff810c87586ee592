"""Write a Python callable to a file, so that it works wherever FILE.py:FUNCTION does."""

import base64
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainer import files
from trainer.errors import UsageError, first_line

LOADER = '''"""A function that was passed to tunecrate from Python."""

import base64
import sys

import dill

{imports}{name} = dill.loads(base64.b64decode("{payload}"))
'''


def store(function: Callable[..., Any], flag: str, folder: Path) -> str:
    """The file is named by its content, so the same function resumes the same run, and a changed one is refused."""
    # Unlike plain dill, this leaves out line numbers and a notebook's cell names, and sorts sets.
    from datasets.utils._dill import dumps

    inner = getattr(function, "func", function)
    name = getattr(inner, "__name__", type(inner).__name__)
    name = name if name.isidentifier() else "function"
    try:
        payload = base64.b64encode(dumps(function)).decode()
    except Exception as error:  # Pickling can raise anything.
        raise UsageError(
            f"`{flag}`: {name} can't be passed to the training process ({first_line(error)}). "
            "Put it in a file, and give FILE.py:FUNCTION."
        ) from None
    text = LOADER.format(imports=_imports(inner), name=name, payload=payload)
    target = folder.absolute() / f"{name}-{files.fingerprint(text)}.py"
    files.require_writable(folder, "--cache_dir")
    folder.mkdir(parents=True, exist_ok=True)
    files.write_text(target, text)
    return f"{target}:{name}"


def _imports(function: Any) -> str:
    """Pickles name the functions of a module, so the child must find that module, and notice if it changes."""
    module = inspect.getmodule(function)
    file = getattr(module, "__file__", None)
    if not (module and file and Path(file).is_file()):
        return f"sys.path.append({str(Path(sys.path[0]).absolute())!r})\n"
    root = Path(file).absolute().parents[module.__name__.count(".") + (Path(file).name == "__init__.py")]
    version = "" if module.__name__ == "__main__" else f"  # {files.checksum(Path(file))}"
    return f"sys.path.append({str(root)!r}){version}\n"
