"""Check and resolve the settings that name files, folders or buckets."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from trainer.errors import UsageError
from trainer.settings.commands.train import AnyTrainSettings
from trainer.settings.fields import Role, Values
from trainer.settings.groups.endpoints import JUDGE_PREFIX
from trainer.storage import paths
from trainer.storage.buckets import address

OUTPUTS = ("output_dir", "output")
MODELS = ("model", "tokenizer", "base_model", "adapter_base", "adapter", "run", "runs", "teacher", "judge")
FROM_BUCKETS = ("data", "eval_data", "image_folder", *MODELS)
TEMPLATES = AnyTrainSettings.having(Role.TEMPLATE)
CODE = (*AnyTrainSettings.having(Role.CODE), "metric")
BESIDE_RECIPE = AnyTrainSettings.having(Role.BESIDE_RECIPE)

Names = str | tuple[str, ...]  # A setting's value: one name or several.


def checked(setting: str, value: object, origin: str) -> object:
    """Expand `~`, and refuse a URL unless the setting may be in a bucket. `origin` is for the message."""
    if isinstance(value, tuple):
        return tuple(checked(setting, item, origin) for item in value)
    if not isinstance(value, str) or (setting in TEMPLATES and "{" in value):
        return value
    if setting in (*FROM_BUCKETS, *OUTPUTS):
        if address.parse(value, origin):
            return value
        url = paths.URL.match(value)
        if url and url[1].lower() in address.SCHEMES:
            raise UsageError(f"{origin} is not a well-formed URL. Write it as {url[1].lower()}://BUCKET/PATH.")
    return paths.local_path(value, origin)


def with_local_copies(values: Values) -> Values:
    """Replace each bucket's URL by the path of its local copy."""
    copies = {
        setting: _mapped(partial(paths.local_copy, is_output=setting in OUTPUTS), value)
        for setting, value in values.items()
        if setting in (*FROM_BUCKETS, *OUTPUTS) and value
    }
    return values | copies


def refuse_ambiguous(values: Values) -> None:
    for setting in (*FROM_BUCKETS, *TEMPLATES, *CODE):
        names = values.get(setting) or ()
        if isinstance(names, str):
            names = (names,)
        for name in names:
            path = name.rpartition(":")[0] if setting in CODE and ":" in name else name
            if path:
                paths.refuse_ambiguous(path, f"--{setting}", is_model=setting in MODELS)


def beside_recipe(values: Values, recipe: Path) -> Values:
    """Resolve a recipe's paths relative to its folder, where the files are there."""
    resolved = dict(values)
    for setting, value in values.items():
        if value and setting in BESIDE_RECIPE:
            resolved[setting] = _mapped(partial(_file_beside, recipe), value)
        elif value and setting in CODE:
            resolved[setting] = _mapped(partial(_code_beside, recipe), value)
    return resolved


def _file_beside(recipe: Path, name: str) -> str:
    """A file that is found without the recipe wins, except in a bundled recipe."""
    if address.parse(name) or (recipe.parent != paths.BUNDLED and paths.find_input(name)):
        return name
    return str(paths.find_input(str(recipe.parent.absolute() / name)) or name)


def _code_beside(recipe: Path, name: str) -> str:
    if name.startswith(JUDGE_PREFIX):
        return JUDGE_PREFIX + _file_beside(recipe, name.removeprefix(JUDGE_PREFIX))
    if name.endswith(".py"):
        return _file_beside(recipe, name)
    file, _, member = name.rpartition(":")
    return f"{_file_beside(recipe, file)}:{member}" if file.endswith(".py") else name


def _mapped(function: Callable[[str], str], names: Names) -> Names:
    return tuple(map(function, names)) if isinstance(names, tuple) else function(names)
