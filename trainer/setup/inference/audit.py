"""Resolve an `audit` request: the run's model, and its rows as it read them."""

import numpy as np

from trainer.errors import UsageError
from trainer.inference.answering import Answerer
from trainer.inference.loaded_model import LoadedModel
from trainer.inference.scoring import Scoring
from trainer.model.generation.generator import Generator
from trainer.model.generation.requests import SamplingParams
from trainer.prediction.audit import Audit
from trainer.prediction.output_file import OutputFile
from trainer.run import example_losses
from trainer.runtime import allocator
from trainer.settings.commands.predict import AuditSettings
from trainer.settings.request import Request
from trainer.setup.inference import models, rows

SPARE_TOKENS = 8  # A share of a one-word label is no room.


def resolve(request: Request[AuditSettings], output: OutputFile) -> tuple[Audit, LoadedModel]:
    settings = request.settings
    stored = models.find(request)
    record = stored.record
    if not record:
        raise UsageError(f"{settings.model} is not a run folder, so its training rows aren't known. Name the run.")
    if record["data"].get("feedback") or {"text", "passage"} & set(record["data"]["shapes"]):
        raise UsageError("audit needs a run on prompts with their answers. This one has other data.")
    base = stored.base(settings, settings.base_model) if stored.is_adapter else None
    shared, model = models.load(request, stored, base)
    dataset, examples = rows.of_training(model, record, settings.data, settings.cache_dir)
    output.require_free(dataset.train_sources + dataset.eval_sources)
    shared, machine = models.prepare_machine(shared, model)
    runner = model.load_runner(machine, shared.settings)
    allocator.keep_freed_memory()

    examples = examples.select(np.append(examples.row_starts[1:], len(examples)) - 1)
    answers = model.answers(uses_classes=True)
    longest = (examples.index["completion_end"] - examples.index["completion_start"]).max()
    most = models.room_for_answers(longest, answers) + SPARE_TOKENS
    answerer = Answerer(Generator.of(runner, dataset.formatter), dataset.formatter, answers, SamplingParams(most))
    history = example_losses.read(model.run_folder.example_losses)
    scoring = Scoring.alone(runner, shared.settings, examples.longest)
    return Audit(dataset, examples, history, scoring, answerer), model
