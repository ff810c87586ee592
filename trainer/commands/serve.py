"""`serve`: an OpenAI-compatible server, by llama.cpp or vLLM."""

import shutil
from pathlib import Path

from trainer.commands import export as exporting
from trainer.commands.results import Served
from trainer.export.folder import GGUF, ExportFolder
from trainer.model.loading.source import local_folder
from trainer.runtime import console
from trainer.runtime.signals import StopRequest
from trainer.serving.server import API_KEY, Listener, Server
from trainer.settings import rules
from trainer.settings.commands.serve import ServeSettings
from trainer.settings.request import Request


def execute(request: Request[ServeSettings], stop: StopRequest, prints: bool = False) -> Served:
    """It returns when a signal has stopped the server."""
    settings = request.settings
    rules.check_model_flags(settings)
    listener = Listener.checked(settings.host, settings.port)
    name = exporting.folder_name(str(settings.model))
    server = _server(request, name, listener)
    result = Served(url=listener.url, model=name, engine=server.engine)

    def announce() -> None:
        key = f" Clients need the key in {API_KEY}." if listener.api_key else ""
        console.say(f"{server.engine} serves the model {name} at {listener.url}.{key} Ctrl+C stops it.")
        if prints and settings.as_json:
            console.result_json(result)
        elif prints:
            console.result(listener.url)

    server.run(listener, stop, announce)
    console.say(f"Stopped by {stop.reason}.")
    return result


def run(request: Request[ServeSettings], stop: StopRequest) -> None:
    execute(request, stop, prints=True)


def _server(request: Request[ServeSettings], name: str, listener: Listener) -> Server:
    from trainer.distributed import machine
    from trainer.settings.groups.model import ComputeSettings
    from trainer.setup.inference import serve

    settings = request.settings
    folder = local_folder(str(settings.model))
    if folder and (Path(folder) / GGUF).is_file():
        return serve.finished_export(request, ExportFolder(Path(folder)), name, listener)
    has_vllm = shutil.which("vllm") and machine.visible_gpus(ComputeSettings()) and "quantization" not in request.typed
    if (settings.engine or ("vllm" if has_vllm else "llama.cpp")) == "vllm":
        return serve.with_vllm(request, name, listener)
    return serve.with_llama_cpp(request, name, listener)
