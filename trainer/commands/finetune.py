"""`sft`, `lora`, `int8`, `dyntrain`, `dpo`, `kto`, `grpo` and `distill`. They differ in objective and method."""

import os
import shlex
import time
from collections.abc import Sequence

from trainer.commands import calling, compare, sweep
from trainer.commands.export import next_steps
from trainer.commands.results import Comparison, Plan, Plans, Run
from trainer.data.readers import sources
from trainer.distributed import launcher
from trainer.errors import CheckError
from trainer.export import hub
from trainer.model.saving.model_folder import ModelFolder
from trainer.reporting import verdict
from trainer.run import metrics
from trainer.run.folder import RunFolder
from trainer.run.record import Record, has_held_out
from trainer.run.scores import HeldOutScores
from trainer.runtime import console, processes, rank_env
from trainer.runtime.signals import StopRequest
from trainer.settings import rules
from trainer.settings.commands.finetune import TrainSettings
from trainer.settings.commands.grpo import ScoringSettings
from trainer.settings.request import Request
from trainer.setup import preflight
from trainer.storage import paths
from trainer.user_code import loading


def execute(request: Request[TrainSettings], stop: StopRequest) -> Run | Plan | Comparison | Plans | None:
    """Train here, or start the workers, which run this again. They return None: the launcher returns the result."""
    started = time.monotonic()
    processes.die_with_parent()
    if request.settings.sweep:
        return sweep.execute(request, stop)
    request = rules.check_training(request)
    settings = request.settings
    loading.absolute(settings)  # A missing file is reported before any work.
    if not settings.needs_gpu:  # With needs_gpu, report a missing GPU first: it is the likelier mistake.
        sources.require_present(settings.data + settings.eval_data)
    if settings.dry_run:
        from trainer.commands import dry_run

        return dry_run.plan_of(request, preflight.workers(settings) * settings.nnodes)

    folder = RunFolder(str(settings.output_dir))
    record, is_finished = preflight.inspect(settings, folder)
    workers = preflight.workers(settings)
    os.environ.pop(console.ALREADY_NOTED, None)
    is_launched = os.environ.pop(launcher.LAUNCHED, None)
    uploads = settings.push_to_hub and not is_launched and _is_first_node(settings)
    if uploads:
        _try_the_hub(settings, folder, is_resumed=bool(record) and not is_finished)

    if record and is_finished:
        _confirm_finished(request, folder, record, workers * settings.nnodes)
    elif not rank_env.is_worker() and workers * settings.nnodes > 1:
        launcher.launch(request.argv, settings, workers, stop)
    else:
        _train(request, folder, stop, started)
    if is_launched:
        return None

    result = _result(folder)
    if settings.require_gain and not HeldOutScores.read(folder).has_gained():
        raise CheckError(
            f"On the held-out rows, the result is no better than the model that it started from. It is in "
            f"{folder.model}, and is neither uploaded nor copied. Try another --learning_rate or more "
            "data, or accept it with --require_gain false."
        ).carrying(result)
    if uploads:
        stop.stop_deferring()
        model = ModelFolder(folder.merged if settings.adapter.save_merged_model else folder.model)
        result["hub_url"] = hub.upload(settings, folder.path, model)
    return result


def _train(request: Request[TrainSettings], folder: RunFolder, stop: StopRequest, started: float) -> None:
    """From here on torch is needed, which takes seconds to import."""
    from trainer.setup import attempt as attempts
    from trainer.setup import inputs, resolve
    from trainer.training.trainer import Trainer

    with attempts.begin(inputs.with_absolute_paths(request), folder, stop) as attempt:
        spec = resolve.resolve(attempt.request(), attempt.ranks.size, attempt.earlier, attempt.ranks)
        record, base_files = attempt.record(spec)
        trainer = Trainer(spec, folder, record, base_files, attempt.ranks, stop, started)
        trainer.run(attempt.reward_was_fixed(record))


def _confirm_finished(request: Request[TrainSettings], folder: RunFolder, record: Record, ranks: int) -> None:
    from trainer.setup import finished, inputs

    finished.confirm(inputs.with_absolute_paths(request), folder, record, ranks)


def _is_first_node(settings: TrainSettings) -> bool:
    if rank_env.is_worker():
        return rank_env.is_rank_0()
    return launcher.node_rank(settings) == 0


def _try_the_hub(settings: TrainSettings, folder: RunFolder, is_resumed: bool) -> None:
    """An outage of the hub must not keep a resumed run from its GPUs."""
    try:
        hub.claim(settings, folder.path)
    except hub.UnreachableError:
        if not is_resumed:
            raise
        console.notice("The hub doesn't answer. The run goes on, and tries again when it has finished.")


def _result(folder: RunFolder) -> Run:
    record = folder.require()
    lines = metrics.read(folder.metrics)
    held_out = HeldOutScores(record, lines).losses_by_step()
    return Run(
        status=record["status"],
        step=record["step"],
        weights_sha256=record["weights_sha256"],
        loss=next((line["loss"] for line in reversed(lines) if "loss" in line), None),
        eval_loss=held_out.get(record.get("best_step") or record["step"]),
        base_eval_loss=held_out.get(0),
        output_dir=str(folder.path),
        model=str(folder.model),
        report=str(folder.report),
        verdict=verdict.of(record, HeldOutScores(record, lines)).text,
    )


def as_text(result: Run | Plan | Comparison | Plans, settings: TrainSettings) -> str:
    if isinstance(result, Comparison):
        return compare.as_text(result)
    if isinstance(result, Plan | Plans):
        from trainer.commands import dry_run

        if isinstance(result, Plan):
            return dry_run.as_text(result)
        return "\n\n".join(f"{plan['run']}:\n{dry_run.as_text(Plan(plan))}" for plan in result)
    folder = RunFolder(result.output_dir)
    rows = [("Verdict", result.verdict), ("Result", str(folder.model))]
    if settings.adapter.save_merged_model:
        rows.append(("Merged", str(folder.merged)))
    rows.append(("Report", str(folder.report)))
    if "hub_url" in result:
        rows.append(("Hub", result.hub_url))
    return console.table(rows + _next_commands(paths.for_a_command(result.output_dir), settings))


def _next_commands(output_dir: str, settings: TrainSettings) -> list[tuple[str, str]]:
    folder = RunFolder(output_dir)
    record = folder.require()
    quoted = shlex.quote(output_dir)
    eval_flags = _eval_flags(record, settings.reward if isinstance(settings, ScoringSettings) else ())
    if tools := verdict.tool_flags(record):  # An agent answers only with them.
        rows = [("Next", f"tunecrate chat {quoted} {tools}")]
        if has_held_out(record):
            rows.append(("", f"tunecrate eval {quoted} {eval_flags} {tools}"))
        return rows
    rows = [("Next", f"tunecrate eval --model {quoted} {eval_flags}")]
    if record.get("class_scores") and not folder.teacher.exists():
        rows.append(("", f"tunecrate audit {quoted} --output suspects.csv"))
    if (folder.model / "adapter_config.json").exists() and not settings.adapter.save_merged_model:
        rows.append(("", f"tunecrate merge --adapter {quoted} --output_dir {shlex.quote(f'{folder.path}-merged')}"))
    return rows + next_steps(output_dir)


def _eval_flags(record: Record, rewards: Sequence[str]) -> str:
    if not has_held_out(record):
        return "--prompt 'YOUR QUESTION'"
    if record["data"]["shapes"] in ([], ["text"], ["tokens"]):
        return "--compare"
    if any(map(loading.names_user_code, rewards)):  # `eval` runs a run's own code only when it is asked to.
        return f"--generate --compare --metric {shlex.join(rewards)}"
    return "--forgetting" if record.get("class_scores") else "--generate --compare"


run = calling.printing(execute, as_text)
