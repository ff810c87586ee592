"""`merge`: fold an adapter into its base."""

import shlex
from pathlib import Path

from trainer import console, files
from trainer.commands import calling
from trainer.commands.results import Merged
from trainer.errors import UsageError
from trainer.model import outputs
from trainer.run.folder import refuse_run_folder
from trainer.settings.commands import MergeSettings
from trainer.settings.request import Request
from trainer.signals import StopRequest


def execute(request: Request[MergeSettings], _stop: StopRequest) -> Merged:
    settings = request.settings
    if not settings.adapter or not settings.output_dir:
        raise UsageError("Give --adapter (an adapter or a run folder) and --output_dir.")
    target = Path(settings.output_dir)
    files.require_writable(target, "--output_dir")
    refuse_run_folder(target, "--output_dir")
    folder = outputs.ModelFolder(target)
    folder.refuse_occupied()
    folder.handle_existing({}, settings.overwrite)

    from trainer.run import merging

    return Merged(
        merging.merge(settings.adapter, target, settings, settings.save_dtype, settings.check, settings.overwrite)
    )


def _as_text(merged: Merged, _settings: MergeSettings) -> str:
    question = f"tunecrate eval --model {shlex.quote(merged['model'])} --prompt 'YOUR QUESTION'"
    return console.table([("Merged", f"{merged.model_dir} ({merged.dtype})"), ("Next", question)])


run = calling.printing(execute, _as_text)
