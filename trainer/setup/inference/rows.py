"""The rows to run a model on: those of `--data`, or else those that its run held out."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

from trainer.data import preparation
from trainer.data.dataset import DataError, Dataset
from trainer.data.dataset_record import READER_VERSION, data_kind
from trainer.data.readers import sources
from trainer.data.readers.splits import Use
from trainer.data.store import held_out_rows
from trainer.data.store.examples import Examples
from trainer.data.templates.formatter import Formatter
from trainer.errors import UsageError
from trainer.inference.loaded_model import LoadedModel
from trainer.model import structure
from trainer.run import kept_data
from trainer.run.record import Record, has_held_out, settings_of
from trainer.runtime import console
from trainer.settings.commands.finetune import TrainSettings
from trainer.settings.groups.data import DataSettings
from trainer.settings.legacy import Legacy
from trainer.settings.request import Request
from trainer.setup import data_flags, inputs
from trainer.setup.inference.models import InferenceSettings


def exist(settings: InferenceSettings, model: LoadedModel) -> bool:
    record = model.stored.record
    return bool(settings.data or (record and has_held_out(record)))


def read(
    request: Request[InferenceSettings], model: LoadedModel, needs_originals: bool, allows_prompts: bool = False
) -> tuple[Examples, Dataset]:
    """Return the examples, and the data set that they are from. With `allows_prompts`, rows need no completion."""
    if not request.settings.data:
        return _held_out(request, model, needs_originals)
    dataset = _as_trained(request, model) or _prepare(request, model, allows_prompts)
    dataset.spellings = []  # A label is matched to the model's classes, however it is spelled.
    data_flags.check_use(request, dataset)
    inputs.check_positions(dataset.train.longest, model.config)
    console.say(replace(dataset, answers=None).summary())
    return dataset.train, dataset


def _as_trained(request: Request[InferenceSettings], model: LoadedModel) -> Dataset | None:
    """With the run's `--columns` and `--ignore_columns`, if no flag names columns and these rows have them."""
    provenance = model.stored.provenance
    trained = {name: tuple(provenance.get(name) or ()) for name in ("columns", "ignore_columns")}
    if any(trained.values()) and request.typed.isdisjoint((*trained, "prompt_columns", "completion_columns")):
        with suppress(UsageError):
            return _prepare(request.changed(**trained), model, allows_prompts=False)
    return None


def _prepare(request: Request[InferenceSettings], model: LoadedModel, allows_prompts: bool) -> Dataset:
    settings = request.settings
    trained_on_prompts = model.stored.provenance.get("data_kind") == "prompts"
    options: dict[str, Any] = _model_options(model) | {"use": Use.SCORING}

    def as_prompts(reading: InferenceSettings) -> Dataset:
        return preparation.prepare(model.tokenizer, reading, settings.cache_dir, kind="prompts", **options)

    if settings.tool_schemas:
        return as_prompts(settings)
    try:
        dataset = preparation.prepare_any(
            model.tokenizer, settings, settings.cache_dir, keeps_originals=True, **options
        )
    except UsageError as error:
        if not (allows_prompts or trained_on_prompts):
            raise
        inherits_columns = settings.completion_columns and "completion_columns" not in request.typed
        if inherits_columns or isinstance(error, DataError):
            with suppress(UsageError):
                return as_prompts(settings)
        if inherits_columns:  # These rows may lack the columns that held the run's completions.
            with suppress(UsageError):
                return as_prompts(settings.model_copy(update={"completion_columns": ()}))
        raise
    if trained_on_prompts and dataset.kind != "supervised":  # Its labels are for the reward functions.
        return as_prompts(settings)
    return dataset


def _model_options(model: LoadedModel) -> dict[str, Any]:
    return {"position_limit": structure.position_limit(model.config), "images": model.images}


def _held_out(
    request: Request[InferenceSettings], model: LoadedModel, keeps_originals: bool
) -> tuple[Examples, Dataset]:
    settings = request.settings
    record = model.stored.record
    assert record
    if typed := request.typed & DataSettings.model_fields.keys():
        raise UsageError(
            f"--{min(typed)} can't take effect: the run's held-out rows are read as the run read them. Give --data."
        )
    run = _run_settings(model, record)
    if settings.tool_schemas not in (None, run.tool_schemas):
        raise UsageError("The run's held-out prompts offer other tools than these, or none. Give --data.")
    kept_file = model.run_folder.held_out
    if kept_data.is_intact(model.run_folder, kept_file.name, record) and not settings.tokenizer:
        formatter = Formatter(model.tokenizer, run, model.images)
        dataset = held_out_rows.read(kept_file, record["data"], formatter, settings.cache_dir)
        if dataset.originals or not keeps_originals:
            return dataset.held_out, dataset
    return _read_again(model, record, run, settings.cache_dir, keeps_originals)


def _run_settings(model: LoadedModel, record: Record) -> TrainSettings:
    """They name a template file, which may be gone. The run's result has the template itself."""
    template = model.stored.provenance.get("prompt_template")
    return settings_of(record).model_copy(update={"prompt_template": json.dumps(template) if template else None})


def of_training(
    model: LoadedModel, record: Record, moved: tuple[str, ...], cache_dir: str | None
) -> tuple[Dataset, Examples]:
    """The rows of the run's data, with any that it held out of them."""
    run = _run_settings(model, record)
    run = run.model_copy(update={"data": moved or run.data})
    try:
        sources.require_present(run.data)
    except UsageError as error:
        raise UsageError(f"The run's data is needed. {error} If it has moved, give --data.") from None
    dataset = preparation.prepare(model.tokenizer, run, cache_dir, keeps_originals=True, **_model_options(model))
    if [source.checksum for source in dataset.train_sources] != [
        each["checksum"] for each in record["data"]["sources"]
    ]:
        console.notice(f"{', '.join(run.data)} has changed since the run. Its rows are judged as they are now.")
    return dataset, dataset.train


def _read_again(
    model: LoadedModel, record: Record, run: TrainSettings, cache_dir: str | None, keeps_originals: bool
) -> tuple[Examples, Dataset]:
    """Read the run's data and split it as the run did, where the run's own copy of the rows won't do."""
    if run.eval_data:
        run = _with_only_eval_data(run, record)
    dataset = preparation.prepare(
        model.tokenizer,
        run,
        cache_dir,
        use=Use.HOLDING_OUT if run.eval_data else Use.TRAINING,
        kind=data_kind(record["data"]),
        keeps_originals=keeps_originals,
        **_model_options(model),
    )
    trained_prompts = kept_data.trained_prompts(model.run_folder, record)
    if trained_prompts is not None:
        dataset.seen_prompts = trained_prompts
    if run.val_set_size:
        dataset.hold_out(run.val_set_size, run.seed, by_position=run.keeps(Legacy.SPLIT_BY_POSITION))
    held_out = dataset.train if run.eval_data else dataset.held_out
    if held_out.checksum() != record["data"]["held_out_checksum"]:
        cause = "has changed since the run"
        if record["data"].get("reader", 1) != READER_VERSION:
            cause += ", or is read differently than by the release that made it"
        raise UsageError(f"{', '.join(run.data)} {cause}, so its held-out rows are lost. Give --data.")
    return held_out, dataset


def _with_only_eval_data(run: TrainSettings, record: Record) -> TrainSettings:
    """The training data need not be at hand."""
    run = run.model_copy(update={"data": run.eval_data, "dataset_split": run.eval_split, "data_weights": ()})
    is_from_hub = any(source["name"].endswith(")") for source in record["data"]["eval_sources"])
    if is_from_hub:
        return run
    return run.model_copy(update={"dataset_config": None, "dataset_revision": None})
