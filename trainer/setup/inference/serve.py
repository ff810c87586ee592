"""Make what an engine needs of a model, in the cache, and return the server to start."""

from pathlib import Path
from typing import Any

import torch

from trainer.errors import UsageError
from trainer.export import llama_cpp, merging, pipeline, positions
from trainer.export.folder import GGUF, MMPROJ, RECORD, ExportFolder
from trainer.model import structure
from trainer.runtime import console
from trainer.serving import engines
from trainer.serving.server import Listener, Server
from trainer.settings.commands.export import ExportSettings
from trainer.settings.commands.serve import ServeSettings
from trainer.settings.groups.model import ModelSettings
from trainer.settings.request import Request
from trainer.setup.inference import export, models
from trainer.storage import files, paths

USUAL_CONTEXT = 8192


def _cache_folder(settings: ServeSettings, *inputs: object) -> Path:
    folder = paths.cache(settings.cache_dir) / "served" / files.fingerprint(inputs)[:16]
    files.require_writable(folder, "--cache_dir")
    return folder


def with_llama_cpp(request: Request[ServeSettings], name: str, listener: Listener) -> Server:
    settings = request.settings
    tools = llama_cpp.locate()
    shared = {key: value for key, value in settings if key in ExportSettings.model_fields}
    asked = Request("export", ExportSettings().model_copy(update=shared), request.typed & shared.keys())
    spec = export.resolve(asked, "model")
    folder = ExportFolder(_cache_folder(settings, pipeline.inputs_of(spec), settings.check), "--cache_dir")
    console.say(f"llama.cpp gets a {settings.quantization} export, in {folder.path}.")
    record = pipeline.export(spec, tools, folder)
    for caveat in record["limits"]:
        if "Ollama" not in caveat and "`stop`" not in caveat:
            console.notice(f"In this server, {caveat}.")
    limit = positions.short_context(spec.model) or structure.position_limit(spec.model.config) or USUAL_CONTEXT
    context = settings.context or min(limit, max(USUAL_CONTEXT, positions.longest_example(spec.model)))
    options = pipeline.vision_options(record, folder.path)
    return engines.llama_server(folder.path / GGUF, name, listener, context, spec.serving.spelled_stops, options)


def finished_export(request: Request[ServeSettings], folder: ExportFolder, name: str, listener: Listener) -> Server:
    settings = request.settings
    request.without(("quantization", "base_model"), "the model is an export already")
    if settings.engine == "vllm":
        raise UsageError(
            f"{folder.path} is an export for llama.cpp. Give vLLM the run or the model that it was made of."
        )
    ours = folder.ours().keys()
    record: Any = files.read_json(folder.path / RECORD) if RECORD in ours else {"check": None}
    options = pipeline.vision_options(record, folder.path)
    is_checked = GGUF in ours and record["check"] and (MMPROJ in ours or not options)
    if settings.check and not is_checked:
        raise UsageError(f"{folder.path / GGUF} hasn't passed export's check. Serve its run, or give --check false.")
    return engines.llama_server(folder.path / GGUF, name, listener, settings.context, (), options)


def with_vllm(request: Request[ServeSettings], name: str, listener: Listener) -> Server:
    settings = request.settings
    request.without(("quantization", "check", "tokenizer"), "that is for --engine llama.cpp")
    stored = models.find(request)
    options = ["--trust-remote-code"] if settings.trust_remote_code else []
    if (gpus := torch.cuda.device_count()) > 1:
        console.notice(f"vLLM takes the first of the {gpus} GPUs.")
    if settings.context:
        options += ["--max-model-len", str(settings.context)]
    if not stored.is_adapter:
        request.without(("base_model",), "the model is not an adapter")
        return engines.vllm(stored.source.name, stored.source.commit, None, name, listener, options)
    base = stored.base(settings, settings.base_model)
    if engines.vllm_loads_adapter(stored):
        return engines.vllm(base.name, base.commit, stored, name, listener, options)
    folder = _cache_folder(settings, merging.identity(stored.source), merging.identity(base))
    console.say(f"vLLM can't load this adapter as it was trained, so it gets the merged model, in {folder}.")
    access = ModelSettings(
        model=settings.base_model, cache_dir=settings.cache_dir, trust_remote_code=settings.trust_remote_code
    )
    merging.merge(str(settings.model), folder, access, None, check=None, overwrite=False, repeatable=True)
    return engines.vllm(str(folder), None, None, name, listener, options)
