"""Open `--model` for use. Settings that the user left out are inherited from how it was trained."""

import math
from typing import TypeVar

from transformers import PreTrainedTokenizerBase

from trainer.agents import toolbox
from trainer.data.answer_format import AnswerFormat
from trainer.data.templates import tokenizer_setup
from trainer.data.templates.formatter import Formatter
from trainer.distributed import machine as machines
from trainer.distributed.machine import Machine
from trainer.errors import UsageError
from trainer.inference import answering
from trainer.inference.loaded_model import LoadedModel
from trainer.inference.prompt_format import PromptFormat
from trainer.model.loading.source import ModelSource
from trainer.model.saving import card
from trainer.run import results
from trainer.run.results import StoredModel
from trainer.settings import redaction, rules
from trainer.settings.commands.chat import ChatSettings
from trainer.settings.commands.evaluate import EvalSettings
from trainer.settings.groups.data import DataSettings
from trainer.settings.groups.model import ComputeSettings, ModelSettings
from trainer.settings.request import Request
from trainer.setup import data_flags, device, inputs, parents, tools, vision

M = TypeVar("M", bound=ModelSettings)
C = TypeVar("C", bound=EvalSettings | ChatSettings)
ROOM_FOR_COMPLETIONS = 1.5  # Times the longest reference, since a right completion may be wordier.
INHERITED = (*card.FORMAT_SETTINGS, "quantize")


class InferenceSettings(ModelSettings, DataSettings, ComputeSettings):
    """What it takes to run a model and to read rows for it. A command may have flags for only some of these."""


def find(request: Request[M]) -> StoredModel:
    settings = request.settings
    stored = results.find(str(settings.model), settings, settings.revision)
    redaction.require_restored(stored.provenance, stored.source.name, request.typed)
    return stored


def find_base(request: Request[C], stored: StoredModel) -> ModelSource | None:
    """An adapter's base, or the one for `--compare`."""
    settings = request.settings
    if stored.is_adapter or settings.compare or (isinstance(settings, EvalSettings) and settings.forgetting):
        return stored.base(settings, settings.base_model)
    request.without(("base_model",), "the model is not an adapter, and there is no --compare")
    return None


def load(
    request: Request[M], stored: StoredModel, base: ModelSource | None
) -> tuple[Request[InferenceSettings], LoadedModel]:
    """Also return the settings that these commands share, with the inherited values filled in."""
    shared = rules.check_lengths(_shared_part(request))
    shared = parents.inherit(shared, stored, INHERITED)
    adapter_base = base if stored.is_adapter else None
    config = (adapter_base or stored.source).config()
    tokenizer = _tokenizer(shared, stored, adapter_base)
    shared = inputs.with_saved_defaults(shared, tokenizer)
    shared = inputs.with_template_date(inputs.fit_length(shared, config))
    shared = tools.offered(shared, toolbox.of(request.settings), tokenizer)
    continues_text = _continues_text(shared.settings, stored, tokenizer)
    shared, images = vision.processor_for(shared, adapter_base or stored.source, config, tokenizer)
    settings = shared.settings
    may_resize = not settings.noresize
    return shared, LoadedModel(stored, base, config, tokenizer, continues_text, may_resize, images, settings.cache_dir)


def _shared_part(request: Request[M]) -> Request[InferenceSettings]:
    values = {name: value for name, value in request.settings if name in InferenceSettings.model_fields}
    settings = InferenceSettings().model_copy(update=values)
    return Request(request.command, settings, request.typed, request.from_recipe)


def _tokenizer(
    request: Request[InferenceSettings], stored: StoredModel, adapter_base: ModelSource | None
) -> PreTrainedTokenizerBase:
    settings = request.settings
    if settings.tokenizer:
        tokenizer = inputs.locate_tokenizer(settings.tokenizer, settings, settings.tokenizer_revision).tokenizer()
    else:
        request.without(("tokenizer_revision",), "there is no --tokenizer")
        tokenizer = stored.tokenizer(settings, adapter_base)
    if settings.chat_template:
        tokenizer_setup.set_template(tokenizer, settings.chat_template)
    return tokenizer


def _continues_text(settings: InferenceSettings, stored: StoredModel, tokenizer: PreTrainedTokenizerBase) -> bool:
    if stored.provenance:
        return bool(stored.provenance.get("plain_text"))
    return not (tokenizer.chat_template or settings.prompt_template or settings.system_prompt)


def room_for_answers(longest_reference: int, answers: AnswerFormat | None = None) -> int:
    """In tokens."""
    return max(math.ceil(ROOM_FOR_COMPLETIONS * longest_reference), answering.most_tokens(answers) if answers else 0)


def require_tools(model: LoadedModel, are_offered: bool) -> None:
    """Without them, its answers would be unfinished calls or guesses. A run's code never runs unasked."""
    if (names := model.stored.provenance.get("tools")) and not are_offered:
        raise UsageError(
            f"This model was trained to call {', '.join(names)}. Give `eval`, `compare` or `chat` its --tools or "
            "--environment, or `serve` it to a client that runs them."
        )


def refuse_format_for_plain_text(request: Request[InferenceSettings], model: LoadedModel) -> None:
    if model.continues_text:
        request.without(("system_prompt", "prompt_template", "chat_template"), "the model was trained on plain text")


def prompt_format(
    request: Request[InferenceSettings], model: LoadedModel, takes_text_as_is: bool = False
) -> PromptFormat:
    """For the user's prompts. With `takes_text_as_is`, the formatter itself knows that the model continues text."""
    settings = request.settings
    if takes_text_as_is and model.continues_text:
        settings = settings.model_copy(update={"dataset_type": "s2s"})
    formatter = Formatter(model.tokenizer, settings, model.images)
    data_flags.check_template_kwargs(request, formatter)
    return PromptFormat(formatter, model.continues_text)


def prepare_machine(
    request: Request[InferenceSettings], model: LoadedModel
) -> tuple[Request[InferenceSettings], Machine]:
    request, machine = device.choose(request)
    request, machine = device.for_model(request, machine, model.config)
    machines.configure(machine, request.settings)
    return request, machine
