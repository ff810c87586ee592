"""`merge`: fold an adapter into its base."""

import shlex
from pathlib import Path

from trainer import console, files
from trainer.errors import UsageError
from trainer.model import outputs
from trainer.run.folder import refuse_place_of_a_run
from trainer.settings.commands import MergeSettings
from trainer.settings.request import Request
from trainer.signals import StopRequest


def run(request: Request[MergeSettings], _stop: StopRequest) -> None:
    settings = request.settings
    if not settings.adapter or not settings.output_dir:
        raise UsageError("Give --adapter (an adapter or a run folder) and --output_dir.")
    target = Path(settings.output_dir)
    files.require_writable(target, "--output_dir")
    refuse_place_of_a_run(target, "--output_dir")
    folder = outputs.ModelFolder(target)
    folder.refuse_occupied()
    folder.make_way({}, settings.overwrite)

    from trainer.model import merging

    facts = merging.merge(settings.adapter, target, settings, settings.save_dtype, settings.check, settings.overwrite)
    if settings.as_json:
        return console.result_json(facts)
    rows = [
        ("Merged", f"{target} ({facts['dtype']})"),
        ("Next", f"tunecrate eval --model {shlex.quote(str(target))} --prompt 'YOUR QUESTION'"),
    ]
    return console.result(console.table(rows))
