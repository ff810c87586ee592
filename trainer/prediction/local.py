"""Answers from a model on this machine."""

from dataclasses import dataclass

from trainer.data.tokenization.encoder import Encoded
from trainer.data.tokenization.prompts import PromptEncoder
from trainer.inference.answering import Answerer
from trainer.model.generation.requests import Prompt
from trainer.prediction.journal import Entry
from trainer.prediction.predictor import Examples


@dataclass(frozen=True)
class LocalResponder:
    """Implements `predictor.Responder`."""

    answerer: Answerer
    encoder: PromptEncoder
    seed: int

    def respond(self, first_row: int, examples: Examples) -> dict[int, Entry]:
        """The whole chunk at once, so that each row has the same neighbours after a stop."""
        entries: dict[int, Entry] = {}
        prompts = {}
        if processor := self.encoder.formatter.images:
            processor.library.loose = {image.id: image for example in examples.values() for image in example.images}
        for number, outcome in zip(examples, self.encoder.encode(list(examples.values())), strict=True):
            if isinstance(outcome, Encoded) and outcome.ids:
                prompts[number] = Prompt(outcome.prompt, (self.seed, first_row + number))
            elif isinstance(outcome, Encoded):
                entries[number] = {"text": "", "problem": f"its prompt has over {self.encoder.max_length - 1:,} tokens"}
            else:
                entries[number] = {"text": "", "problem": str(outcome).split(". ")[0]}
        for number, answer in zip(prompts, self.answerer.answer(list(prompts.values())), strict=True):
            entries[number] = {"text": answer.text, "problem": answer.problem, "confidences": answer.confidences}
        return entries
