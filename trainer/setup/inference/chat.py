"""Load the models of a `chat`."""

from collections.abc import Callable
from functools import partial

from trainer.agents import toolbox
from trainer.inference.chat import ChatSession
from trainer.inference.tool_chat import ToolChatSession
from trainer.model import structure
from trainer.model.generation.requests import SamplingParams
from trainer.model.lora import adapters
from trainer.runtime import console
from trainer.settings.commands.chat import ChatSettings
from trainer.settings.request import Request
from trainer.setup.inference import models


def open_sessions(request: Request[ChatSettings]) -> dict[str, ChatSession]:
    """One for the "tuned" model, and with `--compare` one for its "base"."""
    settings = request.settings
    stored = models.find(request)
    shared, model = models.load(request, stored, models.find_base(request, stored))
    models.refuse_format_for_plain_text(shared, model)
    shared, machine = models.prepare_machine(shared, model)
    prompt_format = models.prompt_format(shared, model)
    tools = toolbox.of(settings)
    models.require_tools(model, bool(tools))
    new_session: Callable[..., ChatSession] = partial(
        partial(ToolChatSession, tools) if tools else ChatSession,
        prompt_format=prompt_format,
        sampling=SamplingParams(settings.max_new_tokens, settings.temperature, settings.top_p),
        seed=settings.seed,
        position_limit=structure.position_limit(model.config),
    )

    runner = model.load_runner(machine, shared.settings)
    sessions = {"tuned": new_session(runner)}
    if settings.compare and stored.is_adapter and adapters.can_be_switched_off(stored.source):
        sessions["base"] = new_session(runner, while_generating=partial(adapters.switched_off, runner.model))
    elif settings.compare:
        sessions["base"] = new_session(model.load_base_runner(machine, shared.settings))
    if not prompt_format.is_chat:
        reason = "continues your text" if model.continues_text else "was not trained on conversations"
        console.notice(f"This model {reason}, so each turn stands alone.")
    return sessions
