"""Put the offered tools' definitions into every prompt."""

from typing import TypeVar

from transformers import PreTrainedTokenizerBase

from trainer.agents.call_format import CallFormat
from trainer.agents.toolbox import Toolbox
from trainer.data.templates.formatter import Formatter
from trainer.settings.groups.data import DataSettings
from trainer.settings.request import Request

D = TypeVar("D", bound=DataSettings)


def offered(request: Request[D], toolbox: Toolbox | None, tokenizer: PreTrainedTokenizerBase) -> Request[D]:
    if not toolbox:
        return request
    CallFormat(Formatter(tokenizer, request.settings)).check()
    return request.changed(tool_schemas=toolbox.schemas_json)
