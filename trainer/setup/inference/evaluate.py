"""Resolve an `eval` request: the model, the rows to score it on, and what to compare it with."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from trainer.agents import toolbox
from trainer.data.store import kinds
from trainer.data.store.examples import Examples
from trainer.errors import CommandError, UsageError
from trainer.evaluation import harness
from trainer.evaluation.spec import EvalData, EvalSpec, PromptSpec
from trainer.inference.loaded_model import LoadedModel
from trainer.run import kept_data
from trainer.run.results import StoredModel
from trainer.runtime import allocator, console
from trainer.settings.commands.evaluate import EvalSettings
from trainer.settings.groups.data import DataSettings
from trainer.settings.request import Request
from trainer.setup.inference import models, rows
from trainer.setup.inference.models import InferenceSettings


def resolve_prompt(request: Request[EvalSettings], stored: StoredModel) -> PromptSpec:
    shared, model = models.load(request, stored, models.find_base(request, stored))
    models.refuse_format_for_plain_text(shared, model)
    models.require_tools(model, are_offered=False)
    shared, machine = models.prepare_machine(shared, model)
    allocator.keep_freed_memory()
    settings = request.changed(**dict(shared.settings)).settings
    return PromptSpec(settings, machine, model, models.prompt_format(shared, model))


def resolve(request: Request[EvalSettings], stored: StoredModel, beta: float) -> EvalSpec:
    shared, model = models.load(request, stored, models.find_base(request, stored))
    watches = model.watch_files()
    shared, machine = models.prepare_machine(shared, model)
    allocator.keep_freed_memory()
    request = request.changed(**dict(shared.settings))

    has_rows = rows.exist(shared.settings, model)
    if not has_rows:
        _require_only_tasks(request, stored)
    tasks = harness.find_tasks(request.settings) if request.settings.tasks else None
    tools = toolbox.of(request.settings)
    if has_rows and request.settings.generate:
        models.require_tools(model, bool(tools))
    data = _read(request.settings, shared, model) if has_rows else None
    if data:
        request = _fit_max_new_tokens(request, data.examples)
    parent = None
    if data and data.is_preference:
        request, model = _compare_by_default(request, model)
        parent = _find_parent(request.settings, model)
        watches += (parent or model).watch_files()  # The base or the parent may be new.
    general = models.prompt_format(shared, model) if request.settings.forgetting else None
    return EvalSpec(request.settings, machine, model, data, tasks, parent, beta, watches, general, tools)


def _require_only_tasks(request: Request[EvalSettings], stored: StoredModel) -> None:
    if not (request.settings.tasks or request.settings.forgetting):
        cause = "This run has no held-out data" if stored.record else "There is nothing to score the model on"
        raise UsageError(f"{cause}. Give --data, --tasks or --prompt.")
    request.without(sorted(request.typed & {"generate", *DataSettings.model_fields}), "there is no --data")


def _read(settings: EvalSettings, shared: Request[InferenceSettings], model: LoadedModel) -> EvalData:
    # They get the rows as the data has them, and may need no reference.
    has_metrics = bool(settings.metric) or settings.has_tools
    examples, dataset = rows.read(shared, model, needs_originals=has_metrics, allows_prompts=has_metrics)
    data = EvalData(examples.select(slice(settings.limit or None)), dataset)
    if settings.data:
        _note_trained_rows(model, data)
    _check_scorable(data.examples, settings.generate)
    return data


def _note_trained_rows(model: LoadedModel, data: EvalData) -> None:
    record = model.stored.record
    if not record:
        return
    trained_prompts = kept_data.trained_prompts(model.run_folder, record)
    if trained_prompts is None:  # Then only whole files can be recognised.
        checksums = {source["checksum"] for source in record["data"]["sources"]}
        overlap = ", ".join(source.name for source in data.dataset.train_sources if source.checksum in checksums)
    else:
        count = int(np.isin(data.examples.prompt_hashes, trained_prompts).sum())
        overlap = f"{count:,} of these {len(data.examples):,} prompts" if count else ""
    if overlap:
        console.notice(f"The run trained on {overlap}, so these scores don't say how it does on new rows.")


def _check_scorable(examples: Examples, generates: bool) -> None:
    if not generates:
        if isinstance(examples, kinds.Prompts) and not len(examples.with_references):
            raise UsageError("These rows are prompts without answers, so they have no loss. Add --generate.")
        return
    without_prompt = int((examples.index["completion_start"] == 0).sum())
    if without_prompt == len(examples):
        raise UsageError(
            "--generate needs prompts with whole answers, and these rows are plain text or cut by max_length."
        )
    if without_prompt:
        console.notice(
            f"{without_prompt} example(s) are plain text or cut by max_length, so no answer is generated for them."
        )


def _fit_max_new_tokens(request: Request[EvalSettings], examples: Examples) -> Request[EvalSettings]:
    """Raise the default, so that it covers the longest reference."""
    settings = request.settings
    if isinstance(examples, kinds.Prompts) and not settings.data:
        return request  # Held-out prompts keep their run's limit, so that they get the reward that it reported.
    index = kinds.preferred(examples).index
    lengths = (index["completion_end"] - index["completion_start"])[index["completion_start"] > 0]
    needed = models.room_for_answers(lengths.max(initial=0))
    return request.with_defaults(max_new_tokens=max(settings.max_new_tokens, needed))


def _compare_by_default(
    request: Request[EvalSettings], model: LoadedModel
) -> tuple[Request[EvalSettings], LoadedModel]:
    """Rewards on preference data need the base's scores. So compare, if the base is known and can be opened."""
    if "compare" not in request.typed:
        with suppress(CommandError):
            base = model.base or model.stored.base(request.settings)
            return request.changed(compare=True), replace(model, base=base)
    return request, model


def _find_parent(settings: EvalSettings, model: LoadedModel) -> LoadedModel | None:
    if not settings.compare:
        return None
    try:
        return model.parent_adapter(settings)
    except UsageError as error:
        console.notice(f"The rewards are against the base, since the run's parent can't be used. {error}")
        return None
