"""Answers from a model behind an endpoint."""

from dataclasses import dataclass

from trainer.data.formats import asking
from trainer.prediction.journal import Entry
from trainer.prediction.predictor import Examples
from trainer.respondents.base import ReplyOptions
from trainer.respondents.endpoint import DEFAULT_TOKENS, Endpoint
from trainer.settings.commands.predict import PredictSettings


@dataclass(frozen=True)
class RemoteResponder:
    """Implements `predictor.Responder`."""

    endpoint: Endpoint
    settings: PredictSettings

    def respond(self, first_row: int, examples: Examples) -> dict[int, Entry]:
        settings = self.settings
        chats = [asking.with_settings(asking.question_of(example), settings) for example in examples.values()]
        seeds = [settings.seed + first_row + number for number in examples] if settings.temperature else ()
        options = ReplyOptions(settings.max_new_tokens or DEFAULT_TOKENS, settings.temperature, settings.top_p, seeds)
        replies = self.endpoint.ask(chats, options)
        return {
            number: {"text": reply.shown, "problem": reply.problem, "retry": reply.may_pass_later}
            for number, reply in zip(examples, replies, strict=True)
        }
