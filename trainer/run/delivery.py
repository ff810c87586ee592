"""Turn a trained model into the run's result."""

import shutil
from pathlib import Path
from typing import Any

import torch

from trainer import files
from trainer.data import prompts
from trainer.engine.job import Job
from trainer.engine.ranks import Ranks
from trainer.methods.base import Method
from trainer.model import card, export, load, merging
from trainer.run.folder import RunFolder
from trainer.settings.commands import TrainSettings
from trainer.settings.groups import ModelSettings


def provenance(job: Job, base_checksum: str | None) -> dict[str, Any]:
    settings = job.settings.model_dump(mode="json")
    asked_as = {name: settings[name] for name in card.FORMAT_SETTINGS}
    template = job.dataset.formatter.prompt_template
    uses_prompts = template is not None and template is not prompts.DEFAULT and not job.dataset.is_plain_text
    return {
        "base_model": job.source.name,
        "base_revision": job.source.commit,
        "base_checksum": base_checksum,
        "command": job.request.command,
        "quantize": settings["quantize"] if job.settings.use_lora else None,
        "steps": job.sampler.steps,
        "data": [Path(source.name).name for source in job.dataset.train_sources],
        "plain_text": job.dataset.is_plain_text,
        **asked_as | {"prompt_template": template if uses_prompts else None},
    }


def write_model(job: Job, method: Method, folder: RunFolder, ranks: Ranks, base_checksum: str | None) -> dict[str, Any]:
    """Returns its checksums, for the record."""
    asked = job.settings.save_dtype
    dtype = getattr(torch, asked) if asked else load.stored_dtype(job.source)
    if ranks.is_leader:
        with files.atomic_folder(folder.model) as partial:
            method.export(partial, dtype)
            export.write_text_files(partial, method.model, job.tokenizer, job.stop_ids)
            card.write(partial, provenance(job, base_checksum), method.is_adapter)
    else:
        method.export(None, dtype)
    return ranks.on_leader(lambda: export.checksums(folder.model))


def write_copies(settings: TrainSettings, folder: RunFolder, only_missing: bool = False) -> None:
    """The merged model and `model_dir`, where they are asked for."""
    merges = settings.save_merged_model
    if merges and not (only_missing and folder.merged.exists()):
        access = ModelSettings(cache_dir=settings.cache_dir, trust_remote_code=settings.trust_remote_code)
        merging.merge(str(folder.model), folder.merged, access, settings.save_dtype, check=None)
    target = Path(settings.model_dir or folder.model)
    if target.resolve() != folder.model.resolve() and not (only_missing and (target / card.PROVENANCE).exists()):
        card.refuse_occupied(target, "--model_dir")
        with files.atomic_folder(target) as partial:
            shutil.copytree(
                folder.merged if merges else folder.model, partial, dirs_exist_ok=True, copy_function=shutil.copyfile
            )
