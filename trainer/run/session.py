"""One start of a run: check it against the folder, load, train, deliver, and say how it ended."""

import os
import shlex
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict
from typing import Any

import torch

from trainer import allocator, console, ownership
from trainer.engine import inputs
from trainer.engine import job as jobs
from trainer.engine import machine as machines
from trainer.engine import ranks as rank_groups
from trainer.engine.job import Job
from trainer.engine.loop import Loop
from trainer.engine.ranks import Ranks
from trainer.errors import LostPeerError, Stopped, TrainingError, UsageError, first_line
from trainer.methods.build import build
from trainer.model.watch import Watch
from trainer.run import delivery, follower, metrics, report, resume, samples
from trainer.run.checkpoints import Checkpoints
from trainer.run.folder import FORMAT_VERSION, MASTER_FILES, Record, RunFolder
from trainer.run.journal import Journal, report_is_lost, write_report
from trainer.run.trackers import Trackers
from trainer.settings.commands import TrainSettings
from trainer.settings.request import Request
from trainer.signals import StopRequest


def train(request: Request[TrainSettings], folder: RunFolder, stop: StopRequest, started: float) -> None:
    began = time.time()
    device = machines.devices_for(request.settings)[0]
    machines.select(device)
    try:
        with rank_groups.joined(device) as ranks, ExitStack() as held:
            stop.farewell = folder.farewell if ranks.size > 1 else None
            record, replaceable = ranks.on_leader(lambda: _claim(request, folder, ranks, held))
            if ranks.any(not folder.path.is_dir()):
                raise UsageError(f"Not every node sees {folder.path}. Put --output_dir on a volume that they share.")
            try:
                _train(request, folder, record, replaceable, ranks, stop, started)
            except Exception:
                folder.require_held()  # Losing the folder can show as almost any error.
                raise
    except LostPeerError:
        with suppress(OSError):
            if folder.farewell.stat().st_mtime >= began - 1:
                raise Stopped("Another rank was stopped at once. The same command resumes.") from None
        raise
    except (RuntimeError, MemoryError) as error:
        if _is_out_of_memory(error):
            raise _out_of_memory(request.settings, error) from None
        if "does not have a deterministic implementation" in str(error):
            kernel = str(error).split()[0]
            raise UsageError(
                f"This model needs {kernel}, which is not deterministic. Give --deterministic false."
            ) from None
        raise


def _claim(
    request: Request[TrainSettings], folder: RunFolder, ranks: Ranks, held: ExitStack
) -> tuple[Record | None, list[str]]:
    """The record of the run to resume, if any, and the results in `model_dir` that may be replaced."""
    settings = request.settings
    folder.refuse_foreign_files()
    held.enter_context(folder.locked())
    record = None if settings.overwrite else folder.read(resume.dump(settings))
    # Such a run holds nothing to lose, and fixing it takes other settings.
    failed_at_once = (
        record
        and record["status"] == "failed"
        and not record["step"]
        and not Checkpoints(folder.checkpoints, ranks).steps()
    )
    if record and not failed_at_once:
        _require_same_settings(request, record, ranks.size)
    delivery.claim_merged(settings, folder)
    return None if failed_at_once else record, delivery.claim_model_dir(settings, folder, record)


def _require_same_settings(request: Request[TrainSettings], record: Record, ranks: int) -> None:
    batch = request.settings.global_batch_size or jobs.implied_batch(request.settings, ranks)
    if differences := resume.compare_settings(request, record, batch, ranks):
        raise resume.refusal(request.settings.output_dir, differences)


def _train(
    asked: Request[TrainSettings],
    folder: RunFolder,
    earlier: Record | None,
    replaceable: list[str],
    ranks: Ranks,
    stop: StopRequest,
    started: float,
) -> None:
    request = resume.with_choices(asked, earlier, ranks.size) if earlier else asked
    if request.settings.fsdp and ranks.size == 1:
        console.notice("--fsdp is not needed: there is one worker, and nothing to shard.")
        request = request.changed(fsdp=None, fsdp_transformer_layer_cls_to_wrap=None)
    request, machine = machines.choose(request, spread=bool(request.settings.device_map))
    machines.configure(machine, request.settings)
    with inputs.explaining_older_reader(earlier):
        job = jobs.prepare(request, machine, ranks.size)
    base = Watch(job.source)
    base.checksum = ranks.on_leader(job.source.checksum)
    record = _record(asked, job, earlier, base.checksum)
    if replaceable:
        record[delivery.REPLACEABLE] = replaceable
    console.say(_overview(job, ranks))
    stepper = build(job, ranks, folder.masters)
    record["settings"] = resume.dump(stepper.job.settings)  # With the kernels that passed their trial.
    checkpoints = Checkpoints(folder.checkpoints, ranks, folder.require_held)
    journal = Journal(folder, record, ranks.is_leader, started)
    loop = Loop(stepper, checkpoints, journal, stop, base)
    loop.check_inputs()
    step = ranks.on_leader(lambda: checkpoints.newest_sound() if earlier else folder.clear())
    environment = machines.environment(machine, ranks.size) | {"attention": stepper.scorer.route.backend}
    environment["kernels"] = record["settings"]["kernels"]
    ranks.on_leader(folder.require_held)
    if step:
        loop.resume(step)
        console.say(f"Resuming from step {step} of {job.sampler.steps}.")
        if earlier and (changes := resume.compare_environment(earlier["starts"][-1], environment)):
            console.notice(f"The run goes on, but not bit for bit as it would have: {'; '.join(changes)}.")
    machine.flush()
    allocator.keep_freed_memory()
    stop.defer()
    ranks.on_leader(lambda: _tidy(folder, checkpoints, step or 0))
    journal.open(loop.progress.step, loop.progress.evaluated_step, environment)
    try:
        _train_and_deliver(loop, folder)
    except BaseException as raised:
        # Weights or tokens that were overwritten in mid-step can show as divergence, or as almost any other error.
        error = raised if isinstance(raised, Stopped) else loop.changed_input() or raised
        status = "stopped" if isinstance(error, Stopped) else "failed"
        facts = {"message": first_line(error), "out_of_memory": _is_out_of_memory(error)}
        journal.close(status, loop.progress.step, peak_memory=machine.peak_memory(), **facts)
        raise error from error.__cause__
    journal.close("finished", loop.progress.step, peak_memory=machine.peak_memory())
    ranks.barrier()
    _summarise(job, journal, folder)


def _tidy(folder: RunFolder, checkpoints: Checkpoints, step: int) -> None:
    checkpoints.discard_after(step)
    folder.remove_results()  # A result exists only while the run is finished.


def _train_and_deliver(loop: Loop, folder: RunFolder) -> None:
    job, journal, ranks = loop.job, loop.journal, loop.ranks
    loop.prune()
    if job.settings.eval_samples and loop.progress.step == 0:
        journal.note(samples=samples.answer(job, [], "before", loop.generate))
    loop.train()
    journal.end_display()
    loop.stepper.optimizer.forget(list(loop.stepper.method.parameters.values()))
    loop.load_best()
    loop.judge()
    if job.settings.eval_samples:
        journal.note(samples=samples.answer(job, journal.record.get("samples", []), "after", loop.generate))
    checksums = delivery.write_model(job, loop.stepper.method, folder, ranks, loop.base.checksum, loop.check_inputs)
    ranks.on_leader(lambda: delivery.write_copies(job.settings, folder, note=journal.note))
    if ranks.is_leader:
        folder.require_held()
        ownership.remove_named(folder.masters, MASTER_FILES)
    journal.record |= checksums | {"best_step": loop.progress.best_step}


def _record(asked: Request[TrainSettings], job: Job, earlier: Record | None, model_checksum: str | None) -> Record:
    data = job.dataset.record()
    if earlier and (differences := resume.compare_inputs(earlier, data, model_checksum)):
        raise resume.refusal(job.settings.output_dir, differences)
    if earlier and earlier["data"]["held_out_checksum"] != data["held_out_checksum"]:
        earlier.get("base_losses", {}).pop("held_out", None)  # It was measured on other rows.
    first: Record = {"format_version": FORMAT_VERSION, "status": "running", "step": 0, "starts": []}
    record = earlier or first | {
        "command": asked.command,
        "recipe": asked.recipe,
        "requested": resume.dump(asked.settings),
    }
    return record | {
        "steps": job.sampler.steps,
        "settings": resume.dump(job.settings),
        "model": {"name": job.source.name, "revision": job.source.commit, "checksum": model_checksum},
        "data": data,
        "plan": asdict(job.plan),
    }


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _overview(job: Job, ranks: Ranks) -> str:
    plan, unit = job.plan, "packed row" if job.settings.packing else "example"
    text = (
        f"Training {plan.trainable_parameters:,} parameters of a {plan.parameters:,}-parameter model, for "
        f"{_counted(job.sampler.steps, 'step')} of {_counted(job.sampler.batch, unit)}, "
        f"on {ranks.size} x {job.machine.device.type} in {str(job.machine.dtype).removeprefix('torch.')}: "
        f"{plan.micro_batch_tokens:,} tokens at a time, "
        f"{_counted(plan.recompute_layers, 'layer')} recomputed, about {console.size(plan.device_memory)} of memory."
    )
    if plan.device_memory > plan.capacity:
        text += (
            f"\nnote: The device has {console.size(plan.capacity)}, so this may not fit. --dry_run shows what takes it."
        )
    return text


def _is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def _out_of_memory(settings: TrainSettings, error: BaseException) -> TrainingError:
    smaller = "--quantize nf4" if settings.use_lora else "--optim adamw_8bit, --fsdp, or `lora` or `dyntrain`"
    return TrainingError(
        f"Out of memory ({first_line(error)[:160]}). The last checkpoint is kept, and the run resumes from it with a "
        "lower --micro_batch_tokens or with --gradient_checkpointing. For a new run, also try a lower --max_length, "
        f"or {smaller}. --dry_run shows the plan."
    )


def _summarise(job: Job, journal: Journal, folder: RunFolder) -> None:
    samples.show(journal.record.get("samples", []))
    peak, machine = job.machine.peak_memory(), job.machine
    rows = [
        ("Run time", report.run_time(journal.record)),
        (
            "Peak memory",
            f"{console.size(peak)} ({peak / machine.memory():.0%} of the {'GPU' if machine.has_gpu else 'host'})",
        ),
    ]
    if journal.tokens:
        saved = max(0.0, 1 - journal.computed_tokens / journal.tokens)
        rows.append(
            ("Speed", f"{journal.tokens / journal.step_seconds:,.0f} tokens/s, {saved:.0%} of them never computed")
        )
    if losses := report.held_out_losses(journal.record, metrics.read(folder.metrics)):
        rows.append(("Held-out loss", " -> ".join(f"{loss:.4f}" for loss in losses)))
    console.say("\n" + console.table(rows))
    _show_result(job.settings, folder, journal.record)


def _show_result(settings: TrainSettings, folder: RunFolder, record: Record) -> None:
    if settings.as_json:
        facts: dict[str, Any] = {name: record[name] for name in ("status", "step", "weights_sha256")}
        return console.result_json(facts | {"model": str(folder.model), "report": str(folder.report)})
    run = shlex.quote(str(folder.path))
    held_out = settings.eval_data or settings.val_set_size
    rows = [("Result", str(folder.model)), ("Report", str(folder.report))]
    rows.append(("Next", f"tunecrate eval --model {run} " + ("--compare" if held_out else "--prompt 'YOUR QUESTION'")))
    if settings.save_merged_model:
        rows.insert(1, ("Merged", str(folder.merged)))
    elif settings.use_lora:
        rows.append(("", f"tunecrate merge --adapter {run} --output_dir {shlex.quote(f'{folder.path}-merged')}"))
    return console.result(console.table(rows))


def confirm_finished(request: Request[TrainSettings], folder: RunFolder, record: Record, ranks: int) -> None:
    """Say so, if this is the command that finished here. Also catch up on extras that it lacks."""
    _require_same_settings(request, record, max(ranks, rank_groups.world_size()))
    request, source, config = inputs.locate_model(resume.with_choices(request, record, ranks))
    with inputs.explaining_older_reader(record):
        _, dataset, _ = inputs.prepare_data(request, source, config)
    if differences := resume.compare_inputs(record, dataset.record(), source.checksum()):
        raise resume.refusal(request.settings.output_dir, differences)
    settings = request.settings
    is_first = not settings.node_rank and all(
        os.environ.get(name, "0") == "0" for name in ("RANK", "JOB_COMPLETION_INDEX")
    )
    behind = [name for name in settings.report_to if follower.is_behind(name, folder)]
    lacks_report = report_is_lost(folder)
    if (behind or lacks_report or settings.save_merged_model or settings.model_dir) and is_first:
        with folder.locked():
            if lacks_report:
                console.notice(f"{folder.report} is missing or cut short, so it is written again.")
                write_report(folder, record)
            delivery.write_copies(settings, folder, only_missing=True, note=Journal(folder, record, True, 0).note)
            trackers = Trackers(folder)
            trackers.start(list(behind))
            trackers.close(hurry=False)
    if not any(line["step"] == record["step"] for line in metrics.read(folder.metrics)):
        console.notice(f"{folder.metrics} is missing or cut short. Only training again can restore it.")
    console.say(f"This run has already finished, at step {record['step']}. --overwrite starts it again.")
    _show_result(settings, folder, record)
