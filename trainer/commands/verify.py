"""`verify`: does a run folder hold what its record says, and does training again give the same?"""

from pathlib import Path

from trainer.commands import calling
from trainer.commands.results import Verification
from trainer.data.dataset_record import data_kind
from trainer.data.readers import sources
from trainer.data.readers.splits import Use
from trainer.distributed.ranks import Ranks
from trainer.errors import CheckError, UsageError, first_line
from trainer.model.loading.source import ModelSource, local_folder
from trainer.model.saving import weight_files
from trainer.run import kept_data, metrics, replay
from trainer.run.checkpoints import Checkpoints
from trainer.run.folder import RunFolder
from trainer.run.record import Record, settings_of
from trainer.runtime import console
from trainer.runtime.signals import StopRequest
from trainer.settings import redaction
from trainer.settings.commands.verify import VerifySettings
from trainer.settings.request import Request
from trainer.setup import inputs, parents, resume
from trainer.storage import files, paths
from trainer.user_code import loading

INPUTS = ("data", "base", "code", "parent")  # A replay is pointless if one of these has changed.


def execute(request: Request[VerifySettings], stop: StopRequest) -> Verification:
    settings = request.settings
    if not settings.run:
        raise UsageError("Name the run: tunecrate verify RUN_FOLDER.")
    if not settings.replay:
        request.without(("steps",), "it limits a --replay")
    folder = RunFolder(local_folder(paths.fetched(settings.run, with_checkpoints=True)) or settings.run)
    record = folder.require()
    if settings.data:
        record["settings"]["data"] = list(sources.absolute(settings.data))
    checks = _check_files(folder, record)
    replayed = {}
    if settings.replay and not any(checks.get(name) for name in INPUTS):
        redaction.require_restored(record, folder.path)
        outcome = replay.compare(folder, record, settings.steps, paths.cache(record["settings"]["cache_dir"]), stop)
        checks["replay"] = outcome.differences
        replayed = {
            "replayed_steps": outcome.steps,
            "first_different_step": outcome.first_different_step,
            "environment": outcome.environment_changes,
        }
    differences = [f"{name}: {problem}" for name, problems in checks.items() for problem in problems]
    result = Verification(
        ok=not differences,
        status=record["status"],
        differences=differences,
        **replayed,
        step=record["step"],
        checks=checks,
    )
    if differences:
        raise CheckError(f"{folder.path} differs from its record. {'; '.join(differences)}.").carrying(result)
    return result


def _as_text(result: Verification, _settings: VerifySettings) -> str:
    rows = [("run", f"{result.status} at step {result.step}")]
    rows += [(name, problem) for name, problems in result.checks.items() for problem in problems or ["as recorded"]]
    if "replayed_steps" in result:
        rows += [("replayed", f"{result.replayed_steps} steps")]
        rows += [("environment", change) for change in result.environment or ["as recorded"]]
    return console.table(rows)


run = calling.printing(execute, _as_text)


def _check_files(folder: RunFolder, record: Record) -> dict[str, list[str]]:
    """Return the problems that each check finds."""
    checks = {
        "result": _result(folder, record),
        "checkpoints": _checkpoints(folder, record),
        "metrics": _metrics(folder, record),
        "data": _data(record),
        "base": _base(record),
    }
    if "images_checksum" in record["data"]:
        checks["images"] = _images(record)
    if "code" in record:
        checks["code"] = _code(record)
    if "parent" in record:
        checks["parent"] = _parent(record)
    if "reference" in record:
        checks["reference"] = _reference(folder, record)
    if "kept_data" in record:
        checks["kept_data"] = _kept_data(folder, record)
    return checks


def _code(record: Record) -> list[str]:
    try:
        current = loading.checksums(settings_of(record))
    except UsageError as error:
        return [str(error).rstrip(".")]
    return [f"{record['settings'][name]} has changed" for name in loading.changed(record["code"], current)]


def _parent(record: Record) -> list[str]:
    try:
        with console.muted():
            _, _, parent = parents.find(Request(record["command"], settings_of(record)))
        return resume.compare_parent(record, parent.record() if parent else None)
    except UsageError as error:
        return [str(error).rstrip(".")]


def _reference(folder: RunFolder, record: Record) -> list[str]:
    problems = []
    for split, checksum in record["reference"].items():
        path = folder.reference_file(split)
        if not path.is_file() or files.checksum(path) != checksum:
            problems.append(f"{path.name} is missing or has changed")
    return problems


def _kept_data(folder: RunFolder, record: Record) -> list[str]:
    changed = [name for name in record["kept_data"] if not kept_data.is_intact(folder, name, record)]
    return [f"{name} is missing or has changed" for name in changed]


def _result(folder: RunFolder, record: Record) -> list[str]:
    if record["status"] != "finished":
        return []
    if not folder.model.is_dir():
        return ["model/ is missing"]
    checksums = weight_files.checksums(folder.model, only=record["result_files"])
    current = checksums["result_files"]
    recorded = record["result_files"]
    problems = [f"model/{name} is missing" for name in recorded if name not in current]
    problems += [
        f"model/{name} has changed" for name in recorded if name in current and current[name] != recorded[name]
    ]
    if checksums["weights_sha256"] != record["weights_sha256"]:
        problems.append("the weights don't match weights_sha256")
    return problems


def _checkpoints(folder: RunFolder, record: Record) -> list[str]:
    checkpoints = Checkpoints(folder.checkpoints, Ranks())
    problems = []
    for step in checkpoints.steps():
        if damage := checkpoints.damage(step):
            problems.append(f"step-{step}: {damage}")
    if record["status"] != "finished" and record["step"] > max(checkpoints.steps(), default=0):
        problems.append(f"step-{record['step']} is missing")
    return problems


def _metrics(folder: RunFolder, record: Record) -> list[str]:
    positions = [metrics.position(line) for line in metrics.read(folder.metrics)]
    if positions != sorted(set(positions)):
        return ["metrics.jsonl repeats a step or is out of order"]
    if record["status"] == "finished" and (record["step"], 0) not in positions:
        return ["metrics.jsonl lacks the last step"]
    return []


def _data(record: Record) -> list[str]:
    settings = settings_of(record)
    problems = []
    splits = (
        (record["data"]["sources"], settings.data, settings.dataset_split, Use.TRAINING),
        (record["data"]["eval_sources"], settings.eval_data, settings.eval_split, Use.HOLDING_OUT),
    )
    for recorded, names, split, use in splits:
        try:
            located = sources.find(names, settings, split, use, settings.cache_dir)
        except UsageError as error:
            problems.append(str(error).rstrip("."))
        else:
            problems += resume.compare_sources(
                recorded, [{"name": source.name, "checksum": source.checksum} for source in located]
            )
    return problems


def _images(record: Record) -> list[str]:
    try:
        with console.muted():
            request, source, parent = parents.find(Request(record["command"], settings_of(record)))
            _, dataset, _ = inputs.prepare_data(request, source, parent, data_kind(record["data"]), record)
    except UsageError as error:
        return [first_line(error).rstrip(".")]
    return [] if dataset.record().get("images_checksum") == record["data"]["images_checksum"] else ["one has changed"]


def _base(record: Record) -> list[str]:
    checksum = record["model"]["checksum"]
    try:
        name = paths.fetched(record["model"]["name"])
    except UsageError as error:
        return [str(error).rstrip(".")]
    if not checksum:  # A hub model is pinned by its revision.
        return []
    if not Path(name, "config.json").is_file():
        return [f"{name} is missing, so the model that the run began with can't be checked until it is back there"]
    if ModelSource(name).checksum() != checksum:
        return [f"the files of {name} have changed"]
    return []
