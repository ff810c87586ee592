"""Write an export, check it, and only then publish it."""

import shutil
from pathlib import Path
from typing import Any

from trainer import __version__, console, files, redaction
from trainer.errors import CheckError, UsageError
from trainer.model import card
from trainer.model.watch import Watch
from trainer.run import merging
from trainer.scoring import subject as subjects
from trainer.scoring.subject import Subject
from trainer.serving import cases, check, gguf_template, modelfile
from trainer.serving.conversion import Conversion
from trainer.serving.llama_cpp import LlamaCpp
from trainer.serving.outputs import GGUF, MODELFILE, RECORD, ExportFolder
from trainer.serving.prompt_format import PromptFormat
from trainer.serving.target import Target
from trainer.settings.commands import ExportSettings
from trainer.settings.request import Request

USAGE = f"    ollama create NAME -f {MODELFILE}\n    llama-server --model {GGUF} --temp 0"


def export(request: Request[ExportSettings], tools: LlamaCpp, folder: ExportFolder, name: str) -> dict[str, Any]:
    """Return the export's record. If the folder already holds this very export, nothing is written."""
    settings, subject = request.settings, subjects.find(request)
    if subject.continues_text:
        request.without(("system_prompt", "prompt_template", "chat_template"), "the model was trained on plain text")
    target = Target(PromptFormat(subject.formatter(), subject.continues_text))
    for_ollama = modelfile.text(target, GGUF, subject.request.settings.max_length or 0)
    sources = [source for source in (subject.result.source, subject.base) if source]
    watches = [Watch(source) for source in sources]
    prompts = _cases(subject, target, settings) if settings.check else []
    parts = {
        "model": [*map(merging.identity, sources), subject.tokenizer.backend_tokenizer.to_str()],
        "template or system prompt": [for_ollama, gguf_template.text(target)],
        "quantization": settings.quantization,
        "check (--data, --limit, --max_new_tokens)": [[case.prompt for case in prompts], settings.max_new_tokens],
    }
    inputs = {name: files.fingerprint(part) for name, part in parts.items()}
    if not settings.overwrite and (record := _finished(folder)):
        compared = list(inputs)[: None if settings.check else -1]
        if other := [name for name in compared if inputs[name] != record["inputs"].get(name)]:
            raise UsageError(
                f"{folder.path} holds an export with another {other[0]}. "
                "Add --overwrite, or choose another --output_dir."
            )
        console.notice(f"{folder.path} already holds this export.")
        if MODELFILE not in folder.ours():
            console.notice(f"Its {MODELFILE} has been edited, and the edits are not checked.")
        return record
    folder.refuse_conflicts()
    folder.handle_existing({}, settings.overwrite)
    record = {"quantization": settings.quantization, "check": None, "limits": target.limits(), "inputs": inputs}
    with folder.replacing(settings.overwrite) as staging:
        conversion = Conversion(tools, subject, target, name, settings.quantization, staging / "work")
        conversion.work.mkdir()
        conversion.require_disk()
        conversion.try_without_weights()
        model = conversion.merged(settings.check)
        conversion.write(model, staging / GGUF)
        try:
            if settings.check:
                how = (settings.max_new_tokens, settings.quantization)
                record["check"] = check.run(tools.server, staging / GGUF, model, target, prompts, *how)
        except CheckError as error:
            raise CheckError(f"{error}\nNothing was written. To have it all the same, give --check false.") from None
        shutil.rmtree(conversion.work)
        for watch in watches:
            watch.require_unchanged()
        record["size"] = (staging / GGUF).stat().st_size
        files.write_text(staging / MODELFILE, for_ollama)
        _write_record(staging, record, subject)
    return record


def _cases(subject: Subject, target: Target, settings: ExportSettings) -> list[cases.Case]:
    if settings.data:
        return cases.of_rows(subject, settings.limit)
    if subject.has_rows and not subject.continues_text:
        try:
            return cases.of_rows(subject, settings.limit)
        except UsageError as error:
            console.notice(f"The check uses built-in prompts, since the held-out rows can't be used. {error}")
    return cases.built_in(target.format)[: settings.limit or None]


def _finished(folder: ExportFolder) -> dict[str, Any] | None:
    is_whole = folder.holds_result() and {GGUF, RECORD} <= folder.ours().keys() and (folder.path / MODELFILE).is_file()
    return files.read_json(folder.path / RECORD) if is_whole else None


def _write_record(staging: Path, record: dict[str, Any], subject: Subject) -> None:
    files.write_json(staging / RECORD, record | {"tunecrate": __version__})
    provenance = {"base_model": (subject.base or subject.result.source).name} | subject.result.provenance
    facts = redaction.shown(redaction.conceal(provenance | {"export": record}))
    files.write_text(staging / card.README, card.page(facts, "gguf", "A GGUF model", USAGE))
