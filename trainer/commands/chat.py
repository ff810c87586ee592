"""`chat`: talk to a model, at a terminal or through a pipe."""

import os
import sys
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from trainer.commands.results import Conversation
from trainer.errors import UsageError
from trainer.inference import turns
from trainer.runtime import console, streams
from trainer.runtime.signals import StopRequest
from trainer.settings import rules
from trainer.settings.commands.chat import ChatSettings
from trainer.settings.request import Request
from trainer.storage import paths

if TYPE_CHECKING:
    from trainer.inference.chat import ChatSession
    from trainer.model.generation.generator import DecodedCompletion

ONLY_FOR_BATCHES = ("micro_batch_tokens", "per_device_eval_batch_size", "share_prefixes")
Sessions = dict[str, "ChatSession"]  # "tuned", and with `--compare` also "base".


def execute(request: Request[ChatSettings], _stop: StopRequest) -> Conversation:
    user_turns = turns.from_json(request.settings.turns or "[]")
    sessions = _open(request)
    questions = (text for text in user_turns if not _attaches_image(sessions, text))
    return Conversation(_reply(sessions, text, threading.Event(), prints=False) for text in questions)


def run(request: Request[ChatSettings], _stop: StopRequest) -> None:
    settings = request.settings
    at_terminal = settings.turns is None and sys.stdin.isatty()
    user_turns = _user_turns(settings, at_terminal)
    sessions = _open(request)
    for text in user_turns:
        if at_terminal and text == turns.CLEAR:
            for session in sessions.values():
                session.clear()
            continue
        try:
            if not _attaches_image(sessions, text):
                _print_reply(sessions, text, settings.as_json)
        except UsageError as error:
            if not at_terminal:
                raise
            console.warn(f"error: {error}")
        if streams.reader_closed():
            break


def _user_turns(settings: ChatSettings, at_terminal: bool) -> Iterable[str]:
    if settings.turns:
        return turns.from_json(settings.turns)
    return turns.from_terminal() if at_terminal else turns.from_pipe()


def _open(request: Request[ChatSettings]) -> Sessions:
    rules.check_model_flags(request.settings)
    rules.check_tools(request)
    request.without(ONLY_FOR_BATCHES, "a chat has one prompt at a time")
    if not request.settings.temperature:
        request.without(("top_p", "seed"), "nothing is sampled (give a --temperature)")

    from trainer.setup.inference import chat

    return chat.open_sessions(request)


def _attaches_image(sessions: Sessions, text: str) -> bool:
    """If this turn is the command for that, carry it out."""
    if not text.startswith(turns.IMAGE):
        return False
    name = os.path.expanduser(text.removeprefix(turns.IMAGE).strip().strip("'\""))  # noqa: PTH111 (it never raises)
    for session in sessions.values():
        session.attach(paths.find_input(name) or Path(name))
    return True


def _print_reply(sessions: Sessions, text: str, as_json: bool) -> None:
    interrupted = threading.Event()
    with turns.on_ctrl_c(lambda *_: interrupted.set()):
        reply = _reply(sessions, text, interrupted, prints=not as_json)
        if as_json:
            console.result_json(reply)


def _reply(sessions: Sessions, text: str, interrupted: threading.Event, prints: bool) -> dict[str, str | bool]:
    def is_interrupted() -> bool:
        return interrupted.is_set() or streams.reader_closed()

    def print_as_generated(session: "ChatSession", label: str) -> "DecodedCompletion":
        output = console.GrowingResult()
        completion = session.reply(text, lambda so_far: output.show(label + so_far), is_interrupted)
        output.finish(label + completion.text)
        if not (completion.stopped or is_interrupted()):
            console.notice("That answer was cut, by --max_new_tokens, --max_turns or the model's last position.")
        return completion

    completions = {}
    for name, session in sessions.items():
        interrupted.clear()
        if prints:
            completions[name] = print_as_generated(session, f"{name}: " if len(sessions) > 1 else "")
        else:
            completions[name] = session.reply(text, lambda _: None, is_interrupted)
    tuned = completions["tuned"]
    reply: dict[str, str | bool] = {"user": text, "answer": tuned.text, "stopped": tuned.stopped}
    if "base" in completions:
        reply["base_answer"] = completions["base"].text
    return reply
