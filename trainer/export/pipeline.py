"""Write an export, check it, and only then publish it."""

import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import NotRequired, TypedDict

from trainer import __version__
from trainer.errors import CheckError, CommandError, UsageError
from trainer.export import gguf_template, image_check, merging, modelfile, positions, projector, weights
from trainer.export.cases import Case
from trainer.export.check import Check, Figures
from trainer.export.conversion import Conversion
from trainer.export.folder import GGUF, MMPROJ, MODELFILE, RECORD, ExportFolder
from trainer.export.llama_cpp import LlamaCpp
from trainer.export.serving_format import ServingFormat
from trainer.export.weights import Weights
from trainer.inference.loaded_model import LoadedModel
from trainer.model.loading import load
from trainer.model.loading.file_guard import ModelFileGuard
from trainer.model.saving import card
from trainer.runtime import console
from trainer.settings import redaction
from trainer.settings.commands.export import ExportSettings
from trainer.storage import files

LLAMA_SERVER = ("llama-server", "--model", GGUF, "--temp", "0")
OLLAMA_USAGE = f"    ollama create NAME -f {MODELFILE}"
CHECK_INPUTS = "check (--data, --limit, --max_new_tokens)"


@dataclass(frozen=True)
class ExportSpec:
    settings: ExportSettings
    name: str  # The model's, in the GGUF and in Ollama.
    model: LoadedModel
    serving: ServingFormat
    cases: list[Case]  # Empty without `--check`.
    image_cases: list[Case]
    watches: list[ModelFileGuard]


class ExportRecord(TypedDict):
    """The type of export.json."""

    quantization: str
    check: Figures | None
    limits: list[str]  # What a client has to know.
    no_modelfile: str | None  # Why there is none.
    inputs: dict[str, str]  # Fingerprints, by the names that a refusal uses.
    vision_options: NotRequired[list[str]]  # With mmproj.gguf: what else llama-server needs for images.
    size: NotRequired[int]  # Known once the GGUF is written.


def export(spec: ExportSpec, tools: LlamaCpp, folder: ExportFolder) -> ExportRecord:
    """If the folder already holds this very export, nothing is written."""
    settings = spec.settings
    model = spec.model
    modelfile_text, obstacle = _modelfile(spec)
    _refuse_secrets(spec.serving)
    inputs = _fingerprints(spec, modelfile_text)
    if not settings.overwrite and (finished := _finished_export(folder)):
        _require_same_inputs(folder, finished, inputs, settings.check)
        console.notice(f"{folder.path} already holds this export.")
        if modelfile_text and MODELFILE not in folder.ours():
            console.notice(f"Its {MODELFILE} has been edited, and the edits are not checked.")
        return finished

    folder.refuse_conflicts()
    folder.check_overwrite({}, settings.overwrite)
    record = ExportRecord(
        quantization=settings.quantization,
        check=None,
        limits=spec.serving.limits() + positions.limits(model),
        no_modelfile=obstacle,
        inputs=inputs,
    )
    if spec.serving.images:
        record["vision_options"] = projector.server_options(spec.serving.images)
    with folder.replacing(settings.overwrite) as staging:
        record["check"] = _convert_and_check(spec, tools, staging, has_modelfile=not obstacle)
        for watch in spec.watches:
            watch.require_unchanged()
        record["size"] = (staging / GGUF).stat().st_size
        if modelfile_text:
            files.write_text(staging / MODELFILE, modelfile_text)
        files.write_json(staging / RECORD, {**record, "tunecrate": __version__})
        files.write_text(staging / card.README, _model_card(model, record))
    return record


def vision_options(record: ExportRecord, folder: Path) -> list[str]:
    """llama-server's options for the images of the export in `folder`."""
    return ["--mmproj", str(folder / MMPROJ), *record["vision_options"]] if "vision_options" in record else []


def _refuse_secrets(serving: ServingFormat) -> None:
    """A run of version 1 may have been given one. Masking it would change the prompt that the model was trained on."""
    text = f"{gguf_template.text(serving)}\n{serving.formatter.system or ''}"
    secrets = [f"the value of {variable}" for secret, variable in console.secrets().items() if secret in text]
    if console.without_url_passwords(text) != text:
        secrets.append("a URL's password")
    if secrets:
        raise UsageError(
            f"The model's system prompt or template holds {secrets[0]}, and an export would store it. "
            "Give a --system_prompt, --chat_template, --chat_template_kwargs or --prompt_template without it."
        )


def _modelfile(spec: ExportSpec) -> tuple[str | None, str | None]:
    """Its text, or else why there is none."""
    obstacle = modelfile.obstacle(spec.serving, spec.model.config.model_type, [case.messages for case in spec.cases])
    return None if obstacle else modelfile.text(spec.serving, GGUF, positions.longest_example(spec.model)), obstacle


def inputs_of(spec: ExportSpec) -> dict[str, str]:
    """A fingerprint of each thing that the export depends on."""
    modelfile_text, _ = _modelfile(spec)
    return _fingerprints(spec, modelfile_text)


def _fingerprints(spec: ExportSpec, modelfile_text: str | None) -> dict[str, str]:
    inputs: dict[str, object] = {
        "model": [*map(merging.identity, spec.model.sources), spec.model.tokenizer.backend_tokenizer.to_str()],
        "template or system prompt": [gguf_template.text(spec.serving), modelfile_text],
        "quantization": spec.settings.quantization,
        CHECK_INPUTS: [[case.prompt for case in spec.cases + spec.image_cases], spec.settings.max_new_tokens],
    }
    if spec.serving.images:
        inputs["image size"] = spec.serving.images.family.changes
    return {name: files.fingerprint(value) for name, value in inputs.items()}


def _finished_export(folder: ExportFolder) -> ExportRecord | None:
    if not (folder.holds_result() and {GGUF, RECORD} <= folder.ours().keys()):
        return None
    record: ExportRecord = files.read_json(folder.path / RECORD)
    record.setdefault("no_modelfile", None)  # Older exports always had a Modelfile.
    if "vision_options" in record and MMPROJ not in folder.ours():
        return None
    if record["no_modelfile"] or (folder.path / MODELFILE).is_file():
        return record
    return None


def _require_same_inputs(folder: ExportFolder, finished: ExportRecord, inputs: dict[str, str], checks: bool) -> None:
    for name, fingerprint in inputs.items():
        if fingerprint != finished["inputs"].get(name) and (checks or name != CHECK_INPUTS):
            raise UsageError(
                f"{folder.path} holds an export with another {name}. Add --overwrite, or choose another --output_dir."
            )


def _convert_and_check(spec: ExportSpec, tools: LlamaCpp, staging: Path, has_modelfile: bool) -> Figures | None:
    settings = spec.settings
    conversion = Conversion(
        tools=tools,
        model=spec.model,
        weights=weights.trained(spec.model),
        serving=spec.serving,
        name=spec.name,
        quantization=settings.quantization,
        work=staging / "work",
    )
    conversion.work.mkdir()
    conversion.require_disk()
    conversion.try_without_weights()
    start = _starting_weights(spec) if settings.check else None
    conversion.write(conversion.weights, staging / GGUF, staging / MMPROJ)
    figures = None
    if settings.check:
        try:
            figures = Check(conversion, spec.cases, settings.max_new_tokens, has_modelfile).run(staging / GGUF, start)
            if spec.image_cases:
                figures |= image_check.run(conversion, spec.image_cases, staging)
        except CheckError as error:
            raise CheckError(f"{error}\nNothing was written. To have it all the same, give --check false.") from None
    shutil.rmtree(conversion.work)
    return figures


def _starting_weights(spec: ExportSpec) -> Weights | None:
    """What the check measures the training's effect from, if that can be had."""
    stored = spec.model.stored
    named_base = spec.settings.base_model
    if not (stored.is_adapter or stored.provenance or named_base):
        return None  # A model from elsewhere has no training to measure.
    try:
        start = weights.before_training(spec.model, spec.settings, named_base)
        load.stored_dtype(start.base)  # Its weights may be missing, though its config is in the cache.
    except CommandError as error:
        if named_base:
            raise
        console.notice(f"The training's effect is not measured. {error}")
        return None
    return start


def _model_card(model: LoadedModel, record: ExportRecord) -> str:
    provenance = {"base_model": (model.base or model.stored.source).name, **model.stored.provenance, "export": record}
    obstacle = record["no_modelfile"]
    for_ollama = f"\nIt is not for Ollama: {obstacle}." if obstacle else OLLAMA_USAGE
    usage = f"    {shlex.join([*LLAMA_SERVER, *vision_options(record, Path())])}\n{for_ollama}"
    return card.page(redaction.shown(redaction.conceal(provenance)), "gguf", "A GGUF model", usage)
