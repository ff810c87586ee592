"""Find and read recipes: flat YAML whose keys are flag names."""

from pathlib import Path

import yaml

from trainer.errors import UsageError, nearest
from trainer.settings.fields import Values
from trainer.storage import paths
from trainer.storage.decoding import read_small_text

PAIR_LISTS = ("columns", "data_weights")  # A mapping stands for a list of KEY=VALUE.
YAML_TEXTS = ("chat_template_kwargs", "sweep")  # These parse a mapping themselves, so that `false` can be a bool.


def bundled() -> dict[str, Path]:
    return {path.stem: path for path in sorted(paths.BUNDLED.glob("*.yaml"))}


def summary(path: Path) -> str:
    """Return a bundled recipe's first comment, which has the form "COMMAND: purpose"."""
    return path.read_text(encoding="utf-8").splitlines()[0].removeprefix("# ")


def _find(name: str, beside: Path | None = None) -> Path:
    """`beside` is the recipe that extends this one."""
    name = paths.local_path(name, f"{beside}: `extends`" if beside else "The recipe")
    if beside:
        for path in (beside.parent / name, beside.parent / f"{name}.yaml"):
            if path.is_file() and path.resolve() != beside.resolve():
                return path
    if name in bundled():
        return bundled()[name]
    file = paths.find_input(name)
    if file and file.is_file():
        return file
    raise UsageError(f"No recipe '{name}'.{nearest(name, bundled())} Give a file or one of: {', '.join(bundled())}.")


def chain(name: str, problems: list[str]) -> list[tuple[Path, Values]]:
    """A recipe and those that it extends, the most basic first. Each nested key adds a message to `problems`."""
    recipes: list[tuple[Path, Values]] = []
    path = _find(name)
    while True:
        if any(path.resolve() == seen.resolve() for seen, _ in recipes):
            raise UsageError(f"{path}: `extends` is circular. Remove one of the links.")
        values = _read(path, problems)
        parent = values.pop("extends", None)
        recipes.insert(0, (path, values))
        if not parent:
            return recipes
        path = _find(str(parent), beside=path)


def _read(path: Path, problems: list[str]) -> Values:
    """Read a recipe, keeping values as text: YAML's typing would turn `1.10` into 1.1 and `no` into False."""
    text = read_small_text(path)
    try:
        root = yaml.compose(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise UsageError(f"{path}: a recipe is a list of `flag: value` lines.")
    values: Values = {}
    for key, node in root.value:
        name = str(key.value).replace("-", "_")
        place = f"{path}, line {key.start_mark.line + 1}"
        if name in values:
            raise UsageError(f"{place}: `{name}` is set twice. Keep one.")
        if isinstance(node, yaml.ScalarNode):
            is_null = node.style is None and node.value in ("", "~", "null")
            values[name] = None if is_null else node.value
        elif is_flat_list(node):
            values[name] = [item.value for item in node.value]
        elif name in PAIR_LISTS and isinstance(node, yaml.MappingNode):
            values[name] = [f"{left.value}={right.value}" for left, right in node.value]
        elif name in YAML_TEXTS and isinstance(node, yaml.MappingNode):
            values[name] = " " * node.start_mark.column + text[node.start_mark.index : node.end_mark.index]
        else:
            problems.append(f"{place}: `{name}` is nested, and a recipe is flat. Write one `flag: value` per line.")
            values[name] = None
    return values


def is_flat_list(node: yaml.Node) -> bool:
    return isinstance(node, yaml.SequenceNode) and all(isinstance(item, yaml.ScalarNode) for item in node.value)
