"""Which method a run has."""

from trainer import extensions
from trainer.methods.adapter import Adapter
from trainer.methods.base import Method
from trainer.methods.rotation import Rotation
from trainer.settings.commands import COMMANDS, TrainSettings

OF_COMMANDS: dict[str, type[Method]] = {"rotation": Rotation}


def method_for(command: str, settings: TrainSettings) -> type[Method]:
    if name := COMMANDS[command].method:
        return OF_COMMANDS[name]
    if settings.method:
        return extensions.load("method", settings.method, Method)
    return Adapter if settings.use_lora else Method
