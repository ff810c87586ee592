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


class Turns(Protocol):
    """What happens between the turns of some episodes, which go by their numbers."""

    def end_turn(self, number: int, ids: Sequence[int], stopped: bool) -> bool:
        """Take a turn's sampled tokens. Return whether the episode goes on, once `results` has its tokens."""

    def results(self, may_wait: bool) -> dict[int, list[int]]:
        """The tokens that come before the next turn, for the episodes that have them by now. It waits only a moment."""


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
    # Of each sampled token: under a grammar, among the allowed ones; from a server, as that computed it.
    log_probs: list[float] = field(default_factory=list)
    given: list[tuple[int, int]] = field(default_factory=list)  # The spans of `ids` that hold tools' results.
    top_k: list[np.ndarray] = field(default_factory=list)  # For each token, a row of `SamplingParams.top_k`.
    # The reference's summed loss and correctly predicted tokens, if the decoder scores references.
    reference_scores: tuple[float, float] | None = None

    @property
    def sampled_tokens(self) -> int:
        return len(self.ids) - sum(end - start for start, end in self.given)

    @property
    def last_turn(self) -> list[int]:
        return self.ids[self.given[-1][1] :] if self.given else self.ids

    def go_on(self, tokens: Sequence[int], limit: int) -> bool:
        """Add the tokens before the next turn. Without room for that turn, it is cut here."""
        self.stopped = False
        if len(self.ids) + len(tokens) >= limit:
            return False
        self.given.append((len(self.ids), len(self.ids) + len(tokens)))
        self.ids += tokens
        return True

    def after(self, prompt: Sequence[int] | np.ndarray) -> Tokens:
        """Only sampled tokens train."""
        tokens = Tokens.of(prompt, self.ids)
        for start, end in self.given:
            tokens.trained[len(prompt) + start : len(prompt) + end] = False
        return tokens


class DecodedCompletion(NamedTuple):
    """A completion as a user reads it."""

    text: str
    stopped: bool
