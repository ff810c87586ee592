"""`recipes`: list the bundled recipes, or print one resolved."""

import yaml

from trainer import console
from trainer.settings import recipes
from trainer.settings.commands import RecipesSettings, TrainSettings
from trainer.settings.request import Request, recipe_values
from trainer.signals import StopRequest


def run(request: Request[RecipesSettings], _stop: StopRequest) -> None:
    settings = request.settings
    if settings.name is None:
        rows = [(name, *recipes.summary(path).split(": ", 1)) for name, path in recipes.bundled().items()]
        if settings.as_json:
            return console.result_json([dict(zip(("name", "command", "purpose"), row, strict=True)) for row in rows])
        return console.result(console.table([("RECIPE", "COMMAND", "PURPOSE"), *rows]))
    values = recipe_values(settings.name)
    resolved = TrainSettings(**values).model_dump(mode="json", include=set(values))
    if settings.as_json:
        return console.result_json(resolved)
    return console.result(
        yaml.safe_dump({name: resolved[name] for name in values}, sort_keys=False, allow_unicode=True).rstrip()
    )
