"""The command lines with which each engine prompts a model, and stops it, as training did."""

import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from trainer.errors import UsageError
from trainer.export import llama_cpp
from trainer.model.lora import adapters
from trainer.run.results import StoredModel
from trainer.runtime import processes
from trainer.serving.server import API_KEY, Listener, Server

SLOTS = 4
VLLM_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
MIDDLEWARE = Path(__file__).with_name("middleware")


def llama_server(
    gguf: Path, name: str, listener: Listener, context: int | None, stops: Sequence[str], options: Sequence[str]
) -> Server:
    """The GGUF has the template and the stop tokens. `stops` are texts of several tokens."""
    command = [str(llama_cpp.locate().server), "--model", str(gguf), "--alias", name, *options]
    command += ["--parallel", str(SLOTS), "--temp", "0", "--jinja", "--offline", "--no-webui", "--no-slots"]
    command += ["--log-verbosity", "1", "--threads", str(processes.usable_cores())]
    if context:  # Each slot has its own, so that a long request can't starve the others.
        command += ["--ctx-size", str(SLOTS * context), "--no-kv-unified"]
    for stop in stops:
        command += ["--reverse-prompt", stop]
    environment = _environment("LLAMA_")
    if listener.api_key:
        environment["LLAMA_API_KEY"] = listener.api_key
    return Server("llama.cpp", command, environment, needs_origin_guard=not listener.api_key)


def vllm_loads_adapter(stored: StoredModel) -> bool:
    """Whether vLLM computes with it what training did. Otherwise it gets the merged model."""
    config = adapters.read_config(stored.source)
    if config.peft_type != "LORA" or stored.provenance.get("quantize") or stored.provenance.get("grown_vocabulary"):
        return False
    extras = (
        "use_dora",
        "modules_to_save",
        "trainable_token_indices",
        "target_parameters",
        "rank_pattern",
        "lora_bias",
    )
    is_plain = not any(getattr(config, name, None) for name in (*extras, "alpha_pattern")) and config.bias == "none"
    only_linear = all(".lora_A." in key or ".lora_B." in key for key in adapters.read_weights(stored.source))
    return is_plain and only_linear and config.r <= max(VLLM_RANKS) and not stored.provenance.get("model_class")


def vllm(
    model: str, revision: str | None, adapter: StoredModel | None, name: str, listener: Listener, options: Sequence[str]
) -> Server:
    """`model` is the full weights: the adapter's base, if there is an adapter."""
    program = shutil.which("vllm")
    if not program:
        raise UsageError(
            "There is no vllm on PATH. Install it in an environment of its own, or give --engine llama.cpp."
        )
    command = [program, "serve", model, *options]
    command += ["--revision", revision] if revision else []
    greedy = {"temperature": 0, "repetition_penalty": 1.0}
    command += ["--override-generation-config", json.dumps(greedy)]
    if adapter:
        folder = str(Path(str(adapter.source.file(adapters.CONFIG))).parent)
        rank = next(rank for rank in VLLM_RANKS if rank >= adapters.read_config(adapter.source).r)
        command += ["--served-model-name", f"{name}-base", "--enable-lora", "--max-lora-rank", str(rank)]
        command += ["--lora-modules", json.dumps({"name": name, "path": folder})]
        if adapter.provenance:  # Its template and its stop tokens, in place of the base's.
            command += ["--tokenizer", folder, "--generation-config", folder]
    else:
        command += ["--served-model-name", name]
    environment = _environment("VLLM_API_KEY") | {"VLLM_NO_USAGE_STATS": "1"}
    if listener.api_key:
        command += ["--middleware", "tunecrate_api_key.RequireKey"]
        environment |= {"VLLM_API_KEY": listener.api_key, "PYTHONPATH": str(MIDDLEWARE)}
    else:
        command += ["--allowed-origins", "[]"]  # Or any web page could read its answers.
    return Server("vLLM", command, environment)


def _environment(left_out: str) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith((left_out, API_KEY))}
