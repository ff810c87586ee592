"""Rank a run's rows by how likely they are to be wrong.

A model learns a wrong answer late or never. So a row's suspicion is how far its loss lay above that of the rows around
it, each time that it was trained on, and at the end. The end alone would miss the rows that were learned by heart.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from rapidfuzz import process
from rapidfuzz.distance import OSA

from trainer.data import answer_format
from trainer.data.answer_format import WHOLE, Classes
from trainer.data.dataset import Dataset
from trainer.data.readers.rows import Cells
from trainer.data.store.examples import Examples
from trainer.data.store.originals import Original
from trainer.evaluation import questions
from trainer.inference.answering import Answerer
from trainer.inference.scoring import Scoring
from trainer.runtime import console
from trainer.runtime.numbers import ceil_div

COLUMNS: dict[str, type] = {"source": str, "row": int, "reason": str, "suggestion": str}
NEIGHBOURS = 64  # Entries of the training losses that share one baseline.
EXPLAINED_SHARE = 0.1
MOST_GENERATED = 200
CLEAR_SUSPICION = 0.5  # In loss. Below this, a label that the model agrees with gets no suggestion.
RARE_SHARE = 0.2  # Of the rows of the class that a label resembles.
DISAGREES = "the model disagrees"
SLOW = "the model was slow to learn this answer"
SURPRISING = "the model finds this answer unlikely"


class Finding(NamedTuple):
    reason: str
    suggestion: str
    is_certain: bool = False  # Something is wrong here, whatever the model thinks.


@dataclass(frozen=True)
class Audit:
    dataset: Dataset
    examples: Examples  # The last example of each row.
    history: np.ndarray  # See `run/example_losses.py`.
    scoring: Scoring
    answerer: Answerer

    @property
    def classes(self) -> Classes:
        return self.answerer.answers["classes"] if self.answerer.answers else {}

    def original(self, position: int) -> Original:
        assert self.dataset.originals
        return self.dataset.originals.of(self.examples, position)

    def ranked(self) -> list[tuple[int, Finding | None]]:
        """Each row's position, the most suspect first."""
        console.say(f"Scoring {len(self.examples):,} rows.")
        suspicion = self._suspicion()
        findings = self._conflicts(suspicion) | self._misspellings()
        order = np.argsort(-suspicion, kind="stable").tolist()
        explained = max(10, ceil_div(len(order), round(1 / EXPLAINED_SHARE)))
        chosen = [position for position in order[:explained] if position not in findings]
        findings |= self._disagreements(chosen if WHOLE in self.classes else chosen[:MOST_GENERATED], suspicion)
        order.sort(key=lambda position: not (position in findings and findings[position].is_certain))
        return [(position, findings.get(position)) for position in order]

    def _suspicion(self) -> np.ndarray:
        # A label is one decision, however many tokens it has.
        tokens = np.ones(len(self.examples)) if WHOLE in self.classes else self.examples.trained_tokens
        final = self.scoring.cross_entropy(self.examples)[:, 0] / tokens
        digests, first, of_example = np.unique(self.examples.digests, return_index=True, return_inverse=True)
        history = self.history[np.isin(self.history["digest"], digests)]
        of_entry = np.searchsorted(digests, history["digest"])
        losses = history["loss"] / tokens[first][of_entry]
        blocks = np.array_split(losses, max(1, len(losses) // NEIGHBOURS))
        baselines = (
            np.concatenate([np.full(len(block), np.median(block)) for block in blocks]) if len(losses) else losses
        )
        # Early on, the model is unsure of every row, so those losses say less.
        weights = 1 / (1 + baselines) ** 2
        final_weight = 1 / (1 + np.median(final)) ** 2
        totals = np.bincount(of_entry, weights * (losses - baselines), len(digests))[of_example]
        total_weights = np.bincount(of_entry, weights, len(digests))[of_example]
        return (totals + final_weight * (final - np.median(final))) / (total_weights + final_weight)

    def _conflicts(self, suspicion: np.ndarray) -> dict[int, Finding]:
        """Among rows with one prompt, the commonest answer counts as right, or else the one that the model prefers."""
        by_prompt = defaultdict(list)
        _, of_example, sizes = np.unique(self.examples.prompt_hashes, return_inverse=True, return_counts=True)
        for position in np.flatnonzero(sizes[of_example] > 1).tolist():
            by_prompt[of_example[position]].append(position)
        findings = {}
        for positions in by_prompt.values():
            originals = {position: self.original(position) for position in positions}
            votes = Counter(original.reference for original in originals.values())
            best = max(positions, key=lambda position: (votes[originals[position].reference], -suspicion[position]))
            reason = f"the same prompt has another answer in {originals[best].short_place}"
            for position, original in originals.items():
                if original.reference != originals[best].reference:
                    findings[position] = Finding(reason, originals[best].reference, is_certain=bool(self.classes))
        return findings

    @cached_property
    def _corrections(self) -> dict[tuple[str, str], str]:
        return {
            (field, label): usual
            for field, known in self.classes.items()
            for label in known
            if (usual := _usual_spelling(label, known))
        }

    def _misspellings(self) -> dict[int, Finding]:
        corrections = self._corrections
        if not corrections:
            return {}
        findings = {}
        for position in range(len(self.examples)):
            for field, label in answer_format.labels_in(self.original(position).reference, self.classes).items():
                if usual := corrections.get((field, label)):
                    findings[position] = Finding(f"the label {label!r} looks misspelt", usual, is_certain=True)
        return findings

    def _disagreements(self, positions: list[int], suspicion: np.ndarray) -> dict[int, Finding]:
        asked = questions.of(
            self.answerer.generator, self.dataset, self.examples.select(np.array(positions, dtype=int))
        )
        prompts = [question.prompt._replace(reference=None) for question in asked]
        findings = dict.fromkeys(positions, Finding(SURPRISING, ""))
        agreeing = []
        for question, answer in zip(asked, self.answerer.answer(prompts), strict=True):
            position = positions[question.position]
            text = self._corrections.get((WHOLE, answer.text), answer.text)
            if text.strip() == question.label.strip():
                findings[position] = Finding(SLOW, "")
                if suspicion[position] >= CLEAR_SUSPICION:
                    agreeing.append(question)
            elif not answer.problem:
                findings[position] = Finding(DISAGREES if self.classes else SURPRISING, text)
        if WHOLE in self.classes and agreeing:
            prompts = [question.prompt._replace(reference=None) for question in agreeing]
            others = self.answerer.classes(prompts, excluded=[question.label for question in agreeing])
            for question, other in zip(agreeing, others, strict=True):
                if (WHOLE, other.text) not in self._corrections:
                    findings[positions[question.position]] = Finding(SLOW, other.text)
        return findings

    def rows(self, ranked: list[tuple[int, Finding | None]]) -> Iterator[tuple[Cells, Cells]]:
        for position, finding in ranked:
            original = self.original(position)
            source, _, number = original.place.rpartition(", ")
            reason, suggestion, _ = finding or Finding("", "")
            cells = original.columns or {"messages": original.prompt, "answer": original.reference}
            yield cells, {"source": source, "row": int(number.split()[-1]), "reason": reason, "suggestion": suggestion}


def _usual_spelling(label: str, known: dict[str, int]) -> str | None:
    """A much commoner class that differs in case, spacing or by a typo. Not by a digit: `level 1` is no `level 2`."""
    digits = sorted(filter(str.isdigit, label))
    common = {
        answer_format.folded(name): name
        for name in reversed(known)
        if known[label] <= RARE_SHARE * known[name] and sorted(filter(str.isdigit, name)) == digits
    }
    typos = min(2, len(label) // 4) if len(label) > 3 else int(len(label) == 3)
    match = process.extractOne(answer_format.folded(label), list(common), scorer=OSA.distance, score_cutoff=typos)
    return common[match[0]] if match and known[label] else None
