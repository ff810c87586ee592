"""Turn a trained model into the run's result."""

import shutil
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainer.data.templates import prompt_templates
from trainer.distributed.ranks import Ranks
from trainer.errors import UsageError
from trainer.export import merging
from trainer.methods.base import Method
from trainer.model.loading import load, towers
from trainer.model.saving import card, text_files, weight_files
from trainer.model.saving.model_folder import ModelFolder
from trainer.run.folder import RunFolder
from trainer.run.record import Record
from trainer.run.scores import HeldOutScores
from trainer.runtime import console
from trainer.settings.commands.finetune import TrainSettings
from trainer.settings.groups.model import ModelSettings
from trainer.training import checks
from trainer.training.logger import RunLogger
from trainer.training.spec import RunSpec


def provenance(spec: RunSpec, record: Record) -> dict[str, Any]:
    """What the result's tunecrate.json says: its base, and how to prompt it."""
    settings = spec.settings.model_dump(mode="json")
    prompt_format = {name: settings[name] for name in card.FORMAT_SETTINGS}
    template = spec.dataset.formatter.prompt_template
    has_pairs = not {"pair", "choice"}.isdisjoint(spec.dataset.formats)
    prompt_format["prompt_template"] = template if has_pairs and template is not prompt_templates.DEFAULT else None
    index = spec.dataset.train.index
    has_grown = len(spec.tokenizer) > spec.config.get_text_config().vocab_size
    return {
        "base_model": spec.source.name,
        "base_revision": spec.source.commit,
        "base_checksum": record["model"]["checksum"],
        "command": spec.command,
        "objective": type(spec.objective).__name__,
        "data_kind": spec.dataset.kind,
        "quantize": settings["quantize"] if spec.method.is_adapter else None,
        "legacy": settings["legacy"],
        "quantizes_experts": spec.method_setup.quantizes_experts,
        "longest_example": spec.dataset.longest,
        "generation": card.generation(spec.source) + (not spec.method.is_adapter),
        "model_class": towers.multimodal_class(spec.config),
        "grown_vocabulary": len(spec.tokenizer) if has_grown else None,
        "beta": settings.get("beta"),
        "data": [Path(source.name).name for source in spec.dataset.train_sources],
        "tools": [tool["function"]["name"] for tool in spec.dataset.formatter.tools or ()],
        "plain_text": spec.dataset.is_plain_text,
        "images": spec.dataset.has_images or bool(spec.parent and spec.parent.result.provenance.get("images")),
        **prompt_format,
        "columns": settings["columns"],
        "ignore_columns": settings["ignore_columns"],
        "prompt_sources": spec.dataset.prompt_columns,
        "longest_answer": int(np.max(index["completion_end"] - index["completion_start"], initial=0)),
        "answers": spec.answers,
        "parent": record.get("parent"),
    }


def saved_dtype(spec: RunSpec) -> torch.dtype:
    name = spec.settings.save_dtype
    return getattr(torch, name) if name else load.stored_dtype(spec.source)


def write_model(
    spec: RunSpec, method: Method, logger: RunLogger, steps: int, ranks: Ranks, check_inputs: Callable[[], None]
) -> weight_files.ResultChecksums:
    """Write the result and return its checksums. Every rank calls `check_inputs` just before it is published."""
    folder = logger.folder
    result = folder.result(None)
    staging = None

    def write_other_files() -> None:
        assert staging
        origin = provenance(spec, logger.record) | {"steps": steps}
        text_files.write(staging, method.model, spec.tokenizer, origin)
        card.write(staging, origin, method.is_adapter)
        if not method.is_adapter:
            checks.check_weights(staging, spec.source, method.model.base_model_prefix, spec.schedule.peak)

    with ExitStack() as publishing:
        if ranks.is_rank_0:
            folder.require_held()
            staging = publishing.enter_context(result.replacing())
        method.export(staging, saved_dtype(spec))
        ranks.on_rank_0(write_other_files)
        check_inputs()
        ranks.on_rank_0(folder.require_held)
        ranks.on_rank_0(publishing.close)
    return ranks.on_rank_0(lambda: weight_files.checksums(folder.model, only=result.listing().files))


def claim_merged(settings: TrainSettings, folder: RunFolder) -> None:
    if settings.adapter.save_merged_model:
        merged = ModelFolder(folder.merged)
        merged.refuse_conflicts()
        merged.check_overwrite({}, settings.overwrite or folder.owns_merged())


def _model_dir(settings: TrainSettings, folder: RunFolder) -> ModelFolder | None:
    """Return the `--model_dir` folder, or None if it is unset or is where the result goes anyway."""
    of_the_run = (folder.model.resolve(), final_model(settings, folder).path.resolve())
    if not settings.model_dir or Path(settings.model_dir).resolve() in of_the_run:
        return None
    return ModelFolder(Path(settings.model_dir), "--model_dir")


def final_model(settings: TrainSettings, folder: RunFolder) -> ModelFolder:
    return ModelFolder(folder.merged if settings.adapter.save_merged_model else folder.model)


def claim_model_dir(settings: TrainSettings, folder: RunFolder, record: Record | None) -> list[str]:
    """Refuse a `model_dir` that this run may not write to. Returns the results there that it may replace."""
    replaceable = list(record.get("model_dir_results", ())) if record else []
    if not (target := _model_dir(settings, folder)):
        return replaceable
    target.refuse_occupied()
    present = target.identity()
    if present is None or present in replaceable:
        return replaceable
    of_the_run = [folder.result(record), ModelFolder(folder.merged)] if record else []
    if not settings.overwrite and not any(result.identity() == present for result in of_the_run):
        raise UsageError(
            f"{target.path} holds a model that this run didn't make. Choose another --model_dir, delete that model, "
            "or replace it and start this run from step 0 with --overwrite."
        )
    return [*replaceable, present]


def write_copies(settings: TrainSettings, logger: RunLogger, only_missing: bool = False) -> None:
    """Write the merged model and the `model_dir` copy, if requested."""
    folder = logger.folder

    def is_due(copy: ModelFolder) -> bool:
        problems = copy.problems() if only_missing else []
        if problems and copy.path.exists():
            console.notice(f"{problems[0]}, so that copy of the result is written again.")
        return bool(problems) or not only_missing

    source = final_model(settings, folder)
    target = _model_dir(settings, folder)
    if settings.adapter.save_merged_model and is_due(source):
        source.refuse_conflicts()
        logger.note(wrote_merged=True)
        access = ModelSettings(cache_dir=settings.cache_dir, trust_remote_code=settings.trust_remote_code)
        merging.merge(str(folder.model), folder.merged, access, settings.save_dtype, check=None)
    if not target or (settings.require_gain and not HeldOutScores.read(folder).has_gained()):
        return
    # Another run may have written there since this one started, and --overwrite doesn't cover that.
    replaceable = claim_model_dir(settings.model_copy(update={"overwrite": False}), folder, folder.read())
    if (target.holds_result() and target.identity() != source.identity()) or is_due(target):
        logger.note(model_dir_results=list(dict.fromkeys([*replaceable, str(source.identity())])))
        with target.replacing(overwrite=target.holds_result()) as staging:
            for name in source.listing().files:
                if name not in source.optional or (source.path / name).exists():
                    (staging / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(source.path / name, staging / name)
