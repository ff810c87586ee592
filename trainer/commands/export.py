"""`export`: write a checked GGUF file and a Modelfile."""

import re
import shlex
from pathlib import Path
from typing import Any

from trainer.commands import calling
from trainer.commands.results import Exported
from trainer.data.readers import sources
from trainer.export import hub, llama_cpp
from trainer.export.folder import GGUF, MMPROJ, MODELFILE, ExportFolder
from trainer.run.folder import refuse_run_folder
from trainer.runtime import console
from trainer.runtime.signals import StopRequest
from trainer.settings import rules
from trainer.settings.commands.export import ExportSettings
from trainer.settings.request import Request
from trainer.storage import files, paths, run_files

MAX_NAME_LENGTH = 60


def execute(request: Request[ExportSettings], _stop: StopRequest) -> Exported:
    settings = rules.check_hub(request).settings
    rules.check_model_flags(settings)
    if not settings.check:
        request.without(("data", "limit", "max_new_tokens"), "nothing is checked")
    sources.require_present(settings.data)
    name = _name_of(settings)
    tools = llama_cpp.locate()
    folder = _output_folder(settings, name)
    repository = hub.claim(settings, folder.path) if settings.push_to_hub else None

    from trainer.export import pipeline
    from trainer.setup.inference import export

    record = pipeline.export(export.resolve(request, name), tools, folder)
    result = Exported(
        quantization=record["quantization"],
        size=record["size"],
        check=record["check"],
        limits=record["limits"],
        no_modelfile=record["no_modelfile"],
        gguf=str(folder.path / GGUF),
        modelfile=None if record["no_modelfile"] else str(folder.path / MODELFILE),
    )
    if "vision_options" in record:
        result["mmproj"] = str(folder.path / MMPROJ)
        result["vision_options"] = record["vision_options"]
    if repository:
        result["hub_url"] = repository.upload(folder)
    return result


def folder_name(model: str) -> str:
    """Of a run's result, the run's."""
    path = Path(model).resolve()
    if path.name in (run_files.MODEL, run_files.MERGED) and (path.parent / run_files.RECORD).exists():
        path = path.parent
    return console.redact(path.name)


def _name_of(settings: ExportSettings) -> str:
    """A name that Ollama takes."""
    name = re.sub(r"[^a-z0-9._]+", "-", folder_name(str(settings.model)).lower())
    return name.strip("-._")[:MAX_NAME_LENGTH] or "model"


def _output_folder(settings: ExportSettings, name: str) -> ExportFolder:
    folder = ExportFolder(Path(settings.output_dir or paths.outputs() / f"{name}-{settings.quantization}"))
    files.require_writable(folder.path, "--output_dir")
    refuse_run_folder(folder.path, "--output_dir")
    if settings.overwrite or not folder.holds_result():  # In a finished export, an edited Modelfile is no conflict.
        folder.refuse_conflicts()
    return folder


def _as_text(result: Exported, settings: ExportSettings) -> str:
    rows = [("GGUF", f"{result.gguf} ({result.quantization}, {console.size(result.size)})")]
    rows += _check_rows(result.check) if result.check else [("Checked", "no")]
    rows += [("Limit", limit) for limit in result.limits]
    if "hub_url" in result:
        rows.append(("Hub", result.hub_url))
    if result.no_modelfile:
        rows.append(("No Modelfile", result.no_modelfile))
    first, *others = _serving_steps(result, _name_of(settings))
    rows.append(("Next", first))
    rows += [("", step) for step in others]
    return console.table(rows)


def _check_rows(check: dict[str, Any]) -> list[tuple[str, str]]:
    count = check["prompts"]

    def out_of_all(name: str) -> str:
        return f"{round(check[name] * count)} of {count}"

    rows = [("Checked", f"plain chats have training's tokens; {out_of_all('stop_rate')} answers stop")]
    cost = f"{out_of_all('same_answers')} answers and {check['top_token_agreement']:.1%} of tokens are the same"
    rows.append(("Cost", f"{cost} as unquantized; KL divergence {check['kl_divergence']:.2g}"))
    if "exact_match" in check:
        rows.append(("", f"exact match {check['exact_match']:.3f}; unquantized {check['unquantized_exact_match']:.3f}"))
    if check.get("effect_kept") is not None:
        how = f"give or take {check['effect_margin']:.0%}, by its {check['effect_measured_on']}"
        rows.append(("Effect", f"{check['effect_kept']:.0%} of what the training changed is in the export ({how})"))
    if asked := check.get("image_prompts"):
        same = f"{round(check['image_same_answers'] * asked)} of {asked} answers are the same"
        rows.append(("Images", f"{same}; KL divergence {check['image_kl_divergence']:.2g}"))
        if difference := check["image_token_difference"]:
            rows.append(("", f"llama.cpp's prompt differs by {difference} token(s): it has its own line breaks there"))
    if check["other_prompts"]:
        cause = "they have tools, reasoning, an `input`, a system column, typed turn tokens or turns out of order"
        rows.append(("Note", f"as messages, {check['other_prompts']} of {count} rows may get other tokens: {cause}"))
    return rows


def _serving_steps(result: Exported, name: str) -> list[str]:
    steps = []
    folder = Path(result.gguf).parent
    if paths.is_in_bucket(console.with_urls(result.gguf)):  # Neither server reads a bucket.
        steps.append(f"download {folder}, and in that folder:")
        folder = Path()
    for_images = ["--mmproj", str(folder / MMPROJ), *result.vision_options] if "mmproj" in result else []
    steps.append(shlex.join(["llama-server", "--model", str(folder / GGUF), "--temp", "0", *for_images]))
    if result.modelfile:
        steps.append(f"ollama create {name} -f {shlex.quote(str(folder / MODELFILE))} && ollama run {name}")
    return steps


def next_steps(model: str) -> list[tuple[str, str]]:
    """The last "Next" lines of the commands that make a model."""
    quoted = shlex.quote(model)
    return [
        ("", f"tunecrate predict {quoted} --data NEW_ROWS --output answers.csv"),
        ("", f"tunecrate chat {quoted}"),
        ("", f"tunecrate serve {quoted}"),
        ("", f"tunecrate export {quoted}  # docs/serving.md"),
    ]


run = calling.printing(execute, _as_text)
