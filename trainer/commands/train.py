"""`sft`, `lora`, `int8` and `dyntrain`: check the request, then train here or start the workers."""

import os
import time
from pathlib import Path

from trainer import console, files, places, processes
from trainer.data import sources
from trainer.engine import launcher
from trainer.errors import UsageError
from trainer.run.folder import Record, RunFolder, refuse_place_of_a_run
from trainer.settings import rules
from trainer.settings.commands import TrainSettings
from trainer.settings.request import Request
from trainer.signals import StopRequest


def run(request: Request[TrainSettings], stop: StopRequest) -> None:
    started = time.monotonic()
    processes.die_with_parent()
    request = rules.check_training(request)
    settings = request.settings
    if not settings.needs_gpu:  # Otherwise a missing GPU is the likelier mistake, and is named first.
        sources.require_present(settings.data + settings.eval_data)
    if settings.dry_run:
        from trainer.commands import dry_run

        return dry_run.run(request, _workers(request) * settings.nnodes)
    folder = RunFolder(str(settings.output_dir))
    record = None if settings.overwrite else folder.read(settings.model_dump(mode="json"))
    is_finished = bool(record and record["status"] == "finished" and _result_is_sound(folder, record))
    if not is_finished:
        _check_places(settings, folder)
    workers = _workers(request)
    os.environ.pop(console.ALREADY_NOTED, None)
    if "RANK" in os.environ:
        here = int(os.environ.get("LOCAL_WORLD_SIZE", workers))
        if settings.nproc not in (None, here):
            raise UsageError(f"--nproc {settings.nproc} can't take effect: torchrun started {here} worker(s) here.")
    elif workers * settings.nnodes > 1 and not is_finished:
        return launcher.launch(request.argv, settings, workers, stop)

    from trainer.engine import inputs
    from trainer.run import session

    request = inputs.with_absolute_paths(request)
    if record and is_finished:
        return session.confirm_finished(request, folder, record, workers * settings.nnodes)
    return session.train(request, folder, stop, started)


def _result_is_sound(folder: RunFolder, record: Record) -> bool:
    """If it is not, the run resumes from its last checkpoint and delivers the same bits again."""
    result = folder.result(record)
    faults = result.faults()
    if faults and result.has_sound_weights() and not any(folder.checkpoints.glob("step-*")):
        raise UsageError(
            f"{faults[0]}, and no checkpoint is left to write it from. Restore it, or train again with --overwrite."
        )
    if faults and "RANK" not in os.environ:
        console.notice(f"The run has finished, but {faults[0]}. Its result is made again.")
    return not faults


def _check_places(settings: TrainSettings, folder: RunFolder) -> None:
    files.require_writable(folder.path, "--output_dir")
    files.require_writable(places.cache(settings.cache_dir), "--cache_dir")
    for flag, path in (("--model_dir", settings.model_dir), ("--logging_dir", settings.logging_dir)):
        if path:
            files.require_writable(Path(path), flag)
    written = dict.fromkeys(folder.contents, "--output_dir")
    if settings.model_dir:
        model_dir = Path(settings.model_dir)
        if folder.path.resolve().is_relative_to(model_dir.resolve()):
            raise UsageError("--model_dir is for the result alone, so it can't hold --output_dir. Choose another.")
        refuse_place_of_a_run(model_dir, "--model_dir", folder)
        written.setdefault(model_dir, "--model_dir")
    for name in filter(None, (settings.model, settings.tokenizer, *settings.data, *settings.eval_data)):
        source = places.find_input(name)
        for place, flag in written.items():
            if source and source.resolve().is_relative_to(place.resolve()):
                raise UsageError(f"{name} is an input, and this run would write over it. Choose another {flag}.")


def _workers(request: Request[TrainSettings]) -> int:
    from trainer.engine.machine import no_gpu, visible_gpus

    settings, gpus = request.settings, visible_gpus(request.settings)
    if settings.needs_gpu and not (gpus or settings.use_cpu or settings.dry_run):
        raise no_gpu(f"this run of {settings.model} calls for one")
    if gpus and (settings.nproc or 0) > gpus and not settings.dry_run:
        raise UsageError(f"--nproc {settings.nproc} is more than the {gpus} visible GPU(s). Lower it.")
    workers = settings.nproc or (1 if settings.device_map else max(1, gpus))
    if settings.device_map and workers * settings.nnodes > 1:
        raise UsageError("--device_map auto spreads one worker over the GPUs. Leave it out, or --nproc and --nnodes.")
    if settings.device_map and gpus < 2:
        console.notice("--device_map is not needed: there is one device.")
    return workers
