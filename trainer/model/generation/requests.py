"""What generation is asked for, and what it returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from trainer.data.store.examples import Tokens
from trainer.model.top_k import TopK


class Prompt(NamedTuple):
    ids: Sequence[int]
    seed: Sequence[int] = ()  # A completion's draws follow from this and its number.
    reference: Tokens | None = None  # The prompt with a known completion, to be scored in the same pass.

    def followed_by(self, tokens: Sequence[int]) -> "Prompt":
        """A reference that goes on otherwise can no longer share the pass."""
        ids = [*self.ids, *tokens]
        reference = self.reference
        if reference and not (reference.ids[: len(ids)].tolist() == ids and reference.trained[len(ids) :].any()):
            reference = None
        return self._replace(ids=ids, reference=reference)


class Matcher(Protocol):
    """Follows one completion."""

    def allowed(self) -> np.ndarray:
        """Whether each token may come next."""

    def take(self, token: int) -> None: ...


class Grammar(Protocol):
    def start(self) -> Matcher: ...


@dataclass(frozen=True)
class SamplingParams:
    max_new_tokens: int
    temperature: float = 0
    top_p: float = 1
    copies: int = 1  # Completions for each prompt.
    grammar: Grammar | None = None
    top_k: TopK | None = None  # What to keep of each position's distribution.


@dataclass
class SampledCompletion:
    """A completion as tokens."""

    ids: list[int] = field(default_factory=list)  # With the stop token, if it has one.
    stopped: bool = False
    entropy: float = 0.0  # Summed over its tokens. It is 0 at temperature 0.
    log_probs: list[float] = field(default_factory=list)  # Under a grammar: each token's, among the allowed ones.
    top_k: list[np.ndarray] = field(default_factory=list)  # For each token, a row of `SamplingParams.top_k`.
    # The reference's summed loss and correctly predicted tokens, if the decoder scores references.
    reference_scores: tuple[float, float] | None = None


class DecodedCompletion(NamedTuple):
    """A completion as a user reads it."""

    text: str
    stopped: bool
