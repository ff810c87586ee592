"""Import a user's file or module, together with the modules beside it."""

import ast
import functools
import hashlib
import importlib
import importlib.util
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from importlib.machinery import EXTENSION_SUFFIXES, ExtensionFileLoader, FileFinder, ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import NamedTuple

from trainer.errors import UsageError, first_line, nearest

# A file beside the user's code doesn't hide one of these.
RESERVED_NAMES = frozenset({"trainer", "tunecrate", *sys.stdlib_module_names})


class UserCode(NamedTuple):
    """Where a user's function or class is."""

    path: Path
    name: str
    module: str | None = None  # If it was named as MODULE:NAME.

    @property
    def root(self) -> Path:
        """The folder that holds its top-level package, or else the file."""
        if self.module:
            return import_root(self.module, self.path)
        outside_packages = (folder for folder in self.path.parents if not (folder / "__init__.py").exists())
        return next(outside_packages, self.path.parent)

    @property
    def folders(self) -> list[Path]:
        """Where its imports are looked up, besides the installed packages."""
        if self.module:
            return [] if is_installed(self.path) else [self.root]
        return list(dict.fromkeys([self.path.parent, self.root]))


def import_root(module: str, path: Path) -> Path:
    """The folder that must be on `sys.path` to import the file `path` under this name."""
    depth = module.count(".")
    if path.name == "__init__.py":
        depth += 1
    return path.parents[depth]


def is_installed(path: Path) -> bool:
    if "site-packages" in path.parts or "dist-packages" in path.parts:
        return True
    return path.is_relative_to(sysconfig.get_path("stdlib"))


def find_module(name: str, folders: list[Path]) -> Path | None:
    """The source file of a module, in `folders` or on `sys.path`. None of it is run."""
    package, *submodules = name.split(".")
    for folder in folders:
        if path := _module_file(folder.absolute().joinpath(package, *submodules)):
            return path
    try:
        spec = importlib.util.find_spec(package)
    except ValueError:  # It is imported already, and has no spec.
        return None
    if not spec:
        return None
    if not submodules:
        return Path(spec.origin) if spec.origin and spec.origin.endswith(".py") else None
    for location in spec.submodule_search_locations or ():
        if path := _module_file(Path(location, *submodules)):
            return path
    return None


def _module_file(stem: Path) -> Path | None:
    return next((path for path in (stem / "__init__.py", Path(f"{stem}.py")) if path.is_file()), None)


def imported_files(code: UserCode) -> list[Path]:
    """The user's other files that the code's `import` statements reach, at any depth."""
    if not code.folders:
        return []
    reached = [code.path]
    for path in reached:  # The list grows meanwhile.
        for imported in _imports(path):
            for file in _files_of(imported, path, code.folders):
                if file not in reached:
                    reached.append(file)
    return reached[1:]


class _Import(NamedTuple):
    parts: list[str]  # ["a", "b", "c"] for `from a.b import c`.
    level: int  # The dots of a relative import.


def _imports(path: Path) -> Iterator[_Import]:
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError, RecursionError):  # Loading the file reports the line.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (_Import(alias.name.split("."), 0) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = node.module.split(".") if node.module else []
            yield from (_Import([*package, alias.name], node.level) for alias in node.names)


def _files_of(imported: _Import, importer: Path, folders: list[Path]) -> Iterator[Path]:
    """The user's files that one import runs: each package on the way, and the module."""
    if imported.level:
        folders = list(importer.parents)[imported.level - 1 : imported.level]
    elif imported.parts[0] in RESERVED_NAMES:
        return
    for folder in folders:
        for count in range(1, len(imported.parts) + 1):
            if file := _module_file(folder.joinpath(*imported.parts[:count])):
                yield file


class _Loader(SourceFileLoader):
    """Bypasses __pycache__, which would litter the user's folder, and miss a same-size edit within one second."""

    def get_code(self, fullname: str) -> CodeType:
        return compile(Path(self.path).read_bytes(), self.path, "exec", dont_inherit=True)


class _Finder(FileFinder):
    """Finds modules in a user's folder for `_Loader`, except those whose names are `hidden`."""

    def __init__(self, folder: Path) -> None:
        super().__init__(str(folder), (ExtensionFileLoader, EXTENSION_SUFFIXES), (_Loader, [".py"]))
        self.hidden = set(RESERVED_NAMES)

    def find_spec(self, fullname: str, target: ModuleType | None = None) -> ModuleSpec | None:
        if fullname in self.hidden:
            return None
        spec = super().find_spec(fullname, target)
        if spec and spec.submodule_search_locations:
            for location in spec.submodule_search_locations:
                sys.path_importer_cache[location] = _Finder(Path(location))
        return spec


def _add_to_path(code: UserCode, in_own_process: bool) -> None:
    """Make the code's folders importable. A file named after a library, such as math_verify.py, doesn't hide it."""
    stem = code.path.stem
    is_named_after_library = not code.module and stem.isidentifier() and find_module(stem, []) not in (None, code.path)
    for folder in reversed(code.folders):
        if str(folder) not in sys.path:
            sys.path_importer_cache[str(folder)] = _Finder(folder)
            sys.path.insert(0 if in_own_process else len(sys.path), str(folder))
    finder = sys.path_importer_cache.get(str(code.path.parent))
    if is_named_after_library and isinstance(finder, _Finder):
        finder.hidden.add(stem)


def member(flag: str, code: UserCode, in_own_process: bool) -> object:
    """Import the function or class, or without a name the module.

    In a process of their own, the user's modules come first on `sys.path`, as in their script. In ours they come last.
    """
    try:
        module = _import(code._replace(name=""), code.path.read_bytes(), in_own_process)
        value = getattr(module, code.name, None) if code.name else module
    except (Exception, SystemExit) as error:  # The user's code can raise anything.
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(code.path)]
        place = f"{code.path}, line {lines[-1]}" if lines else code.path
        raise UsageError(f"{place} can't be loaded: {type(error).__name__}: {first_line(error)}") from None
    if value is None:
        raise UsageError(f"--{flag}: {code.module or code.path} has no {code.name}.{nearest(code.name, dir(module))}")
    return value


@functools.cache
def _import(code: UserCode, content: bytes, in_own_process: bool) -> ModuleType:
    _add_to_path(code, in_own_process)
    if code.module:
        return importlib.import_module(code.module)
    is_in_package = code.root != code.path.parent
    if is_in_package and any(imported.level for imported in _imports(code.path)):  # Relative imports need the package.
        return importlib.import_module(".".join(code.path.relative_to(code.root).with_suffix("").parts))
    # Under its own name, a sibling that imports it gets the same module, and a spawned process can find it.
    stem = code.path.stem
    if in_own_process and stem.isidentifier() and find_module(stem, []) == code.path:
        return importlib.import_module(stem)
    name = f"tunecrate_extension_{hashlib.sha256(content).hexdigest()[:32]}"
    spec = importlib.util.spec_from_file_location(name, code.path, loader=_Loader(name, str(code.path)))
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    spec.loader.exec_module(module)
    return module
