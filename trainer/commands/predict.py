"""`predict`: answer every row of a file."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from trainer.commands import calling
from trainer.commands.results import Predicted
from trainer.data.readers import sources
from trainer.data.readers.splits import Use
from trainer.distributed import launcher
from trainer.errors import UsageError
from trainer.prediction.journal import Journal, require_same
from trainer.prediction.output_file import OutputFile
from trainer.runtime import console, processes, rank_env
from trainer.runtime.signals import StopRequest
from trainer.settings import rules
from trainer.settings.commands.predict import PredictSettings
from trainer.settings.groups.machine import MachineSettings
from trainer.settings.request import Request
from trainer.storage import files, paths

if TYPE_CHECKING:
    from trainer.prediction.predictor import PredictSpec

ROWS = "TUNECRATE_ROWS"  # For the workers' progress.
FOR_TRAINING = (
    *("completion_columns", "drop_rows", "answer_format", "source_max_len", "target_max_len", "train_on_inputs"),
    *("skip_bad_rows", "hidden_rows", "similar_labels", "dataset_type"),
)


def execute(request: Request[PredictSettings], stop: StopRequest) -> Predicted | None:
    """A worker returns None: the process that started it writes the file."""
    processes.die_with_parent()
    settings = request.settings
    rules.check_model_flags(settings)
    rules.check_endpoints(request)
    rules.check_remote_model(request)
    request.without(FOR_TRAINING, "predict answers every row, and reads only its prompt")
    if not settings.temperature:
        request.without(("top_p", "seed"), "nothing is sampled (give a --temperature)")
    if not settings.data:
        raise UsageError("Give --data: the rows to answer.")
    output = OutputFile(settings.output)
    data = _sources(settings)
    output.require_free(data)
    journal = Journal(_journal_folder(output.file, settings.cache_dir))

    from trainer.prediction import predictor
    from trainer.setup import data_flags
    from trainer.setup.inference import predict

    data_flags.check_file_types(request, data)
    spec = predict.resolve(request, data, output, journal)
    if os.environ.pop(launcher.LAUNCHED, None):
        predictor.answer_rows(spec, int(os.environ[ROWS]), rank_env.rank(), rank_env.world_size())
        return None
    record = None if settings.overwrite else output.record()
    if record:
        require_same(record["inputs"], spec.inputs, f"{output.file} was made")
        if not (record["counts"].get("failed_requests") and journal.replies.path.exists()):
            console.notice(f"{output.file} already holds these answers.")
            journal.remove()
            return Predicted(output=str(output.file), **record["counts"])
    return _predict(request, spec, stop)


def _sources(settings: PredictSettings) -> list[sources.Source]:
    """Every file and row, whatever split it is marked for. Of a hub data set, one split."""
    sources.require_present(settings.data)
    return sources.find(settings.data, settings, settings.dataset_split, Use.ANSWERING, settings.cache_dir)


def _journal_folder(output: Path, cache_dir: str | None) -> Path:
    """Beside the output, unless that is a bucket's local copy."""
    url = console.with_urls(str(output))
    if paths.is_in_bucket(url):
        return paths.cache(cache_dir) / "answers" / files.fingerprint(url)
    return files.temporary_path(output, "answers")


def _predict(request: Request[PredictSettings], spec: "PredictSpec", stop: StopRequest) -> Predicted:
    from trainer.prediction import predictor

    table = predictor.survey(spec)
    journal = spec.journal
    journal.folder.mkdir(parents=True, exist_ok=True)
    with files.exclusive(journal.folder) as is_free:
        if not is_free:
            raise UsageError(f"Another process is writing {spec.output.file}. Stop it, or choose another --output.")
        journal.begin(spec.inputs, request.settings.overwrite, spec.output.file)
        workers = _workers(request.settings, chunks=len(range(0, table.rows, spec.chunk_rows)))
        console.say(f"Answering {table.rows:,} rows.")
        if workers > 1:
            os.environ[ROWS] = str(table.rows)
            launcher.launch(request.argv, MachineSettings(), workers, stop)
            stop.stop_deferring()
        else:
            predictor.answer_rows(spec, table.rows)
        result = Predicted(output=str(spec.output.file), **predictor.write(spec, table))
        if not result.failed_requests:
            journal.remove()
    return result


def _workers(settings: PredictSettings, chunks: int) -> int:
    from trainer.distributed import machine

    if settings.endpoint:
        return 1
    return min(chunks, settings.nproc or max(1, machine.visible_gpus(settings)))


def _as_text(result: Predicted, _settings: PredictSettings) -> str:
    rows = [("Output", result.output), ("Answered", f"{result.rows - result.errors:,} of {result.rows:,} rows")]
    if result.errors:
        rows.append(("Errors", f"{result.errors:,}, in the column `error`. The first is {result.first_error}"))
    if result.get("failed_requests"):
        rows.append(("", f"The server failed on {result.failed_requests:,}. The same command asks again for those."))
    if usage := result.get("usage"):
        rows.append(("Tokens", f"{usage['prompt_tokens']:,} of prompts, {usage['completion_tokens']:,} of answers"))
    return console.table(rows)


run = calling.printing(execute, _as_text)
