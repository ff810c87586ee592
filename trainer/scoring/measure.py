"""Measure one model on the examples."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trainer.data import tokenizer as tokenizers
from trainer.data.formatter import Formatter
from trainer.data.store import Examples
from trainer.engine import evaluation, job, plan
from trainer.model.generate import Answer, Generator
from trainer.model.scorer import Scorer
from trainer.ranks import Ranks
from trainer.scoring import answers, statistics
from trainer.scoring.statistics import Ratio
from trainer.settings.commands import EvalSettings

GENERATION_BATCH = 16


@dataclass
class Measurement:
    ratios: dict[str, Ratio] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)
    predictions: list[dict[str, Any]] = field(default_factory=list)

    @property
    def scores(self) -> dict[str, Any]:
        values = {name: ratio.value for name, ratio in self.ratios.items()}
        derived = {"loss": values["loss"], "perplexity": statistics.perplexity(values["loss"])} if values else {}
        return derived | values | self.facts


def generator_for(scorer: Scorer, formatter: Formatter) -> Generator:
    own = scorer.model.generation_config.eos_token_id
    stops = tokenizers.stop_ids(formatter.tokenizer, formatter.template) + (own if isinstance(own, list) else [own])
    return Generator(scorer, formatter.tokenizer, [token for token in dict.fromkeys(stops) if token is not None])


def generate(generator: Generator, prompts: list[list[int]], settings: EvalSettings) -> list[Answer]:
    batch = settings.per_device_eval_batch_size or GENERATION_BATCH
    return generator.answer(
        prompts, settings.max_new_tokens, batch, settings.temperature, settings.top_p, settings.seed
    )


def measure(scorer: Scorer, examples: Examples, formatter: Formatter, settings: EvalSettings) -> Measurement:
    tokens = settings.micro_batch_tokens or plan.MICRO_BATCH_TOKENS[scorer.device.type][0]
    splitter = job.splitter(
        scorer.route, scorer.model.config, settings.max_length, tokens, settings.per_device_eval_batch_size
    )
    loss, correct, trained = evaluation.score(scorer, examples, splitter, Ranks(), lambda: None).T
    facts = {"tokens": int(trained.sum()), "examples": len(examples), "computed_tokens": scorer.computed_tokens}
    found = Measurement({"loss": Ratio(loss, trained), "token_accuracy": Ratio(correct, trained)}, facts)
    if settings.generate:
        _answer(found, generator_for(scorer, formatter), examples, settings)
    return found


def _answer(found: Measurement, generator: Generator, examples: Examples, settings: EvalSettings) -> None:
    chosen = np.flatnonzero(examples.index["answer_start"]).tolist()
    prompts = [examples[index].ids[: examples.index["answer_start"][index]].tolist() for index in chosen]
    scored = []
    for index, prompt, answer in zip(chosen, prompts, generate(generator, prompts, settings), strict=True):
        entry = examples.index[index]
        reference = generator.text_of(examples[index].ids[entry["answer_start"] : entry["answer_end"]].tolist()).text
        scored.append(answers.score(answer.text, reference, answer.stopped, int(entry["options"])))
        texts = {"prompt": generator.tokenizer.decode(prompt), "reference": reference, "prediction": answer.text}
        found.predictions.append({"example": index + 1, **texts, **scored[-1]})
    for name in dict.fromkeys(name for scores in scored for name in scores):
        values = np.array([scores[name] for scores in scored if name in scores])
        found.ratios[name] = Ratio(values, np.ones(len(values)))
    found.facts["answers"] = len(chosen)
