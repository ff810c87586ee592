"""Train again from a record, in a scratch folder, and compare."""

import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from trainer.errors import CommandError, Stopped, UsageError
from trainer.run import metrics, reproduce, upgrade
from trainer.run.folder import RunFolder
from trainer.run.record import Record
from trainer.runtime import console, environment, processes
from trainer.runtime.signals import TERMINATION_LOG, StopRequest
from trainer.settings import arguments
from trainer.settings.commands.train import AnyTrainSettings
from trainer.settings.fields import Role
from trainer.storage import files, run_files

NOT_REPLAYED = AnyTrainSettings.having(Role.NOT_REPLAYED)
REPLAY_OF = "TUNECRATE_REPLAY_OF"  # The run whose records stand in for endpoints and tools.
COMPARED = ("loss", "grad_norm", "eval_loss")


@dataclass(frozen=True)
class Replay:
    steps: int
    first_different_step: int | None
    differences: list[str]
    environment_changes: list[str]


def compare(folder: RunFolder, record: Record, steps: int | None, scratch: Path, stop: StopRequest) -> Replay:
    last_step = min(steps or record["step"], record["step"])
    if not last_step:
        raise UsageError(f"{folder.path} has no saved step yet, so there is nothing to replay.")
    files.require_writable(scratch, "TUNECRATE_CACHE")
    scratch.mkdir(parents=True, exist_ok=True)
    stop.defer()
    with tempfile.TemporaryDirectory(dir=scratch, prefix="replay-") as temporary:
        replayed = RunFolder(temporary)
        _train(record, folder, replayed, last_step, stop)
        now = replayed.require()["starts"][0]
        first_step, differences = _metrics_difference(folder, replayed, last_step)
        differences = differences or _weights_difference(folder, replayed, last_step)
    changes = [change for attempt in record["starts"] for change in environment.differences(attempt, now)]
    return Replay(last_step, first_step, differences, list(dict.fromkeys(changes)))


def original() -> RunFolder | None:
    """The run that this process replays, if any."""
    return RunFolder(os.environ[REPLAY_OF]) if REPLAY_OF in os.environ else None


def _train(record: Record, run: RunFolder, folder: RunFolder, last_step: int, stop: StopRequest) -> None:
    variables = {TERMINATION_LOG: os.devnull, console.ALREADY_NOTED: "1"}  # The original run has printed the notes.
    variables[REPLAY_OF] = str(run.path.absolute())
    hardware = record["starts"][0]["hardware"]
    if "threads" in hardware:
        variables["OMP_NUM_THREADS"] = str(hardware["threads"])
    command = processes.python("trainer", *_command_line(record, folder, last_step))
    with processes.killed_on_exit(processes.start(command, variables, stdout=subprocess.DEVNULL)) as process:
        processes.wait_until(lambda: process.poll() is not None or stop.reason)
        if process.returncode is None:
            raise Stopped(f"The replay was stopped by {stop.reason}.")
    replayed = folder.read()
    if process.returncode not in (0, Stopped.exit_code) or not replayed or replayed["step"] != last_step:
        error_class = UsageError if process.returncode == UsageError.exit_code else CommandError
        raise error_class(f"The replay ended early, with exit code {process.returncode}. Its message is above.")


def _command_line(record: Record, folder: RunFolder, last_step: int) -> list[str]:
    settings = {name: value for name, value in reproduce.settings(record).items() if name not in NOT_REPLAYED}
    settings |= {
        "output_dir": str(folder.path),
        "nproc": record["starts"][0]["hardware"]["ranks"],
        "stop_at_step": last_step,
        "save_total_limit": 1,
    }
    if record["status"] == "finished" and last_step == record["step"]:  # It must get there by itself.
        del settings["stop_at_step"]
    if record["settings"].get("save_merged_model"):
        del settings["save_dtype"]  # It applied to the merged model, which a replay doesn't write.
    for name in ("system_prompt", "chat_template_kwargs"):
        if record["settings"].get(name) is None:
            settings[name] = ""  # Or the replay would inherit the model's, which the run may have turned off.
    return arguments.join(record["command"], settings)


def _metrics_difference(folder: RunFolder, replayed: RunFolder, last_step: int) -> tuple[int | None, list[str]]:
    """Return the first step that differs, and how."""
    replayed_lines = {metrics.position(line): line for line in metrics.read(replayed.metrics)}
    for old in metrics.read(folder.metrics):
        step = old["step"]
        if step > last_step:
            continue
        new = replayed_lines.get(metrics.position(old), {})
        for name in COMPARED:
            if name in new and old.get(name) != new[name]:
                return step, [f"step {step} is the first that differs: {name} was {old.get(name)} and is {new[name]}"]
    return None, []


def _weights_difference(folder: RunFolder, replayed: RunFolder, last_step: int) -> list[str]:
    """Compare the results if both have one, and otherwise the last checkpoints."""
    record = folder.require()
    old_sha = record.get("weights_sha256")
    new_sha = replayed.require().get("weights_sha256")
    if old_sha and new_sha and not upgrade.was_rounded_to_nearest(record):
        return [] if old_sha == new_sha else ["the logged steps agree, but the final weights differ"]
    manifest = Path(f"step-{last_step}", run_files.MANIFEST)
    if not (folder.checkpoints / manifest).exists():
        return []
    old = files.read_json(folder.checkpoints / manifest)["files"]
    new = files.read_json(replayed.checkpoints / manifest)["files"]
    if any(old[name] != new[name] for name in old.keys() & new.keys() if name.startswith("weights.")):
        return [f"the logged steps agree, but the weights at step {last_step} differ"]
    return []
