"""A few held-out prompts, answered before and after training."""

from collections.abc import Callable
from typing import Any

import numpy as np

from trainer.data.store import kinds
from trainer.runtime import console
from trainer.training.callbacks.base import Callback, RunInfo
from trainer.training.logger import RunLogger
from trainer.training.spec import RunSpec

Generate = Callable[[list[list[int]], int], list[str]]
MOST_TOKENS = 256


class Samples(Callback):
    on_every_rank = True  # Generating ends in a collective.

    def __init__(self, spec: RunSpec, logger: RunLogger, generate: Generate) -> None:
        self._spec = spec
        self._logger = logger
        self._generate = generate

    def on_start(self, run: RunInfo) -> None:
        if run.first_step == 0:
            self._answer("before", known=[])

    def on_result(self) -> None:
        self._answer("after", known=self._logger.record.get("samples", []))

    def _answer(self, moment: str, known: list[dict[str, str]]) -> None:
        formatter = self._spec.dataset.formatter
        held_out = kinds.preferred(self._spec.dataset.held_out)
        prompts = []
        references = []
        shown = []
        with_prompt = np.flatnonzero(held_out.index["completion_start"])
        count = self._spec.settings.eval_samples
        stride = max(1, len(with_prompt) // count) if self._spec.dataset.has_images else 1  # Folders come by class.
        for index in with_prompt[::stride][:count]:
            ids = held_out[index].ids.tolist()
            entry = held_out.index[index]
            shown.append(self._spec.dataset.shown(held_out, index))
            prompts.append(ids[: entry["completion_start"]])
            references.append(ids[entry["completion_start"] : entry["completion_end"]])
        if not prompts:
            return
        completions = self._generate(prompts, self._most_tokens(references))
        stop_ids = formatter.stop_ids()
        samples = []
        for number, ((prompt, place), reference_ids, completion) in enumerate(
            zip(shown, references, completions, strict=True)
        ):
            reference = formatter.tokenizer.decode([token for token in reference_ids if token not in stop_ids])
            sample: dict[str, Any] = {
                "place": place,
                "prompt": prompt,
                "reference": formatter.normalize_completion(reference).strip(),
                moment: completion,
            }
            if thumbnails := self._spec.dataset.thumbnails(prompts[number]):
                sample["thumbnails"] = thumbnails
            # A run of an earlier release noted the prompt inside its template.
            is_known = number < len(known) and console.redact(prompt) in console.redact(known[number]["prompt"])
            samples.append(known[number] | sample if is_known else sample)
        self._logger.note(samples=samples)

    def _most_tokens(self, references: list[list[int]]) -> int:
        if rollouts := self._spec.objective.rollouts:
            return rollouts.completion_tokens
        return min(MOST_TOKENS, max(map(len, references)) * 3 // 2 + 8)
