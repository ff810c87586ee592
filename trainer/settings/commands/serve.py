"""The settings of `serve`."""

from typing import Literal

from trainer.settings.commands.export import GgufType
from trainer.settings.fields import Role, flag
from trainer.settings.groups.model import ModelSettings
from trainer.settings.groups.output import OutputSettings


class ServeSettings(ModelSettings, OutputSettings):
    """Serving"""

    engine: Literal["llama.cpp", "vllm"] | None = flag(
        None, "The server (unset: vllm if it is installed and there is a GPU).", roles=Role.COMMON
    )
    host: str = flag("127.0.0.1", "Address to listen on. Any but loopback needs TUNECRATE_API_KEY.", roles=Role.COMMON)
    port: int = flag(8000, "Port to listen on.", ge=1, le=65535, roles=Role.COMMON)
    quantization: GgufType = flag("f16", "How llama.cpp's copy of the weights is stored.", roles=Role.COMMON)
    context: int | None = flag(
        None, "Most tokens in a request and its answer (unset: 8,192, or what training had).", ge=16
    )
    base_model: str | None = flag(
        None, "The base of an adapter, if not the recorded one.", spelled="base", roles=Role.PATH
    )
    check: bool = flag(True, "Check the export for llama.cpp, and exit 4 if it differs from training.")
