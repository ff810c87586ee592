"""Find each prompt's likeliest class, without scoring every class.

The classes' tokens make a tree. Where it branches, the model's probabilities for the branches are scaled to sum to 1,
and a class's probability is their product along its path. No class is likelier than the branch that it is on, so a
best-first search is exact, and seldom leaves one path. Each token is computed once.
"""

import heapq
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.data.batching.prefix_tree import PackedSequence
from trainer.errors import TrainingError
from trainer.inference.scoring import micro_batcher
from trainer.model.generation import prefill
from trainer.model.generation.generator import Generator
from trainer.model.generation.prefill import Prefill
from trainer.model.generation.requests import Prompt
from trainer.model.layers.packed_layout import ThroughCache
from trainer.model.runner import ModelRunner

PROMPTS_AT_ONCE = 256
RIVAL_GAP = 1.5  # In log-probability. A branch this near the best is followed in the same pass.


@dataclass
class _Branch:
    tokens: list[int]  # Up to the next fork.
    index: int  # Of its first class.
    branches: list["_Branch"] = field(default_factory=list)  # Empty if it has one class.


class Choice(NamedTuple):
    option: int
    probability: float
    reference_scores: tuple[float, float] | None


class _Open(NamedTuple):
    """A branch that the search may follow."""

    cost: float  # Minus its log-probability.
    option: int  # It breaks ties: the open branches of a prompt have no class in common.
    branch: _Branch
    path: np.ndarray  # What comes before it: token ids, or their places in the cache.


def _tree(options: list[tuple[int, list[int]]]) -> _Branch:
    columns = zip(*(tokens for _, tokens in options), strict=False)
    shared = len(list(itertools.takewhile(lambda column: len(set(column)) == 1, columns)))
    branch = _Branch(options[0][1][:shared], options[0][0])
    by_token: dict[int, list[tuple[int, list[int]]]] = {}
    for index, tokens in options:
        if len(tokens) > shared:
            by_token.setdefault(tokens[shared], []).append((index, tokens[shared:]))
    branch.branches = list(map(_tree, by_token.values()))
    return branch


class ClassSearch:
    def __init__(self, generator: Generator, options: Sequence[Sequence[int]]) -> None:
        """Each option is a class's tokens, with the stop token."""
        self.generator = generator
        self.root = _tree([(index, list(tokens)) for index, tokens in enumerate(options)])
        self.longest = max(map(len, options))

    def choose(self, prompts: Sequence[Prompt], excluded: Sequence[int | None] = ()) -> list[Choice]:
        """`excluded` has for each prompt a class that it must not get."""
        generator = self.generator
        runner = generator.runner
        prompts = [prompt.followed_by(self.root.tokens) for prompt in prompts]
        examples = [prefill.ending_in_label(prefill.inputs_of(prompt)) for prompt in prompts]
        longest = max((len(example.ids) for example in examples), default=0) + self.longest
        tokens = 2 * prefill.TOKENS_AT_ONCE[runner.device.type]  # Its last passes are short, whatever its size.
        batcher = micro_batcher(runner.forward_path, runner.model.config, longest, tokens, PROMPTS_AT_ONCE)
        choices: dict[int, Choice] = {}
        with generator.prepared():
            for start in range(0, len(prompts), PROMPTS_AT_ONCE):
                for batch in batcher.split(examples[start : start + PROMPTS_AT_ONCE])[0]:
                    indices = [start + index for index in batch]
                    barred = [excluded[index] if excluded else None for index in indices]
                    choices.update(
                        zip(indices, self._search([prompts[index] for index in indices], barred), strict=True)
                    )
        return [choices[index] for index in range(len(prompts))]

    def _search(self, prompts: list[Prompt], excluded: list[int | None]) -> list[Choice]:
        generator = self.generator
        reader = _CachedReader(generator.runner) if generator.is_packed else _Rereader(generator.runner)
        generator.between_tokens()
        generator.runner.expect(prompt.ids for prompt in prompts)
        logits, paths, references = reader.start(prompts)
        heaps: list[list[_Open]] = [[] for _ in prompts]
        followed = [(row, _Open(0.0, 0, self.root, path)) for row, path in enumerate(paths)]
        while True:
            for (row, entry), path, of_row in zip(followed, paths, logits.cpu(), strict=True):
                for branch, log_prob in _forks(entry.branch, of_row):
                    if branch.branches or branch.index != excluded[row]:
                        heapq.heappush(heaps[row], _Open(entry.cost - log_prob, branch.index, branch, path))
            followed = [(row, entry) for row, heap in enumerate(heaps) for entry in _to_follow(heap)]
            if not followed:
                break
            generator.between_tokens()
            logits, paths = reader.extend([(entry.path, entry.branch.tokens) for _, entry in followed])
        return list(map(_best, heaps, references))


def _best(heap: list[_Open], reference_scores: Tensor | None) -> Choice:
    if not heap:  # There is only one class.
        return Choice(0, 1.0, None)
    return Choice(heap[0].option, float(np.exp(-heap[0].cost)), prefill.summed(reference_scores))


def _forks(branch: _Branch, logits: Tensor) -> list[tuple[_Branch, float]]:
    log_probs = logits[[each.tokens[0] for each in branch.branches]].double().log_softmax(0)
    if log_probs.isnan().any():
        raise TrainingError("The model's output is NaN. In fp16, give --fp16 false.")
    return list(zip(branch.branches, log_probs.tolist(), strict=True))


def _to_follow(heap: list[_Open]) -> list[_Open]:
    """None once the best entry is a class."""
    entries: list[_Open] = []
    while heap and heap[0].branch.branches and (not entries or heap[0].cost <= entries[0].cost + RIVAL_GAP):
        entries.append(heapq.heappop(heap))
    return entries


class _CachedReader:
    """Keeps the keys and values of every token so far. A path is the places of some of those."""

    def __init__(self, runner: ModelRunner) -> None:
        self.runner = runner
        self.layers: list[tuple[Tensor, Tensor]] = []
        self.ids = np.empty(0, dtype=np.int64)  # At each place.

    def start(self, prompts: list[Prompt]) -> tuple[Tensor, list[np.ndarray], list[Tensor | None]]:
        packed = Prefill.of(prompts, self.runner.forward_path.share)
        hidden, references = packed.run(self.runner, self._appending(packed.sequence.ids))
        return self.runner.logits(hidden), packed.paths, references

    def extend(self, branches: list[tuple[np.ndarray, list[int]]]) -> tuple[Tensor, list[np.ndarray]]:
        edges = np.cumsum([0, *(len(tokens) for _, tokens in branches)])
        new_places = np.split(len(self.ids) + np.arange(edges[-1]), edges[1:-1])
        paths = [np.concatenate([path, places]) for (path, _), places in zip(branches, new_places, strict=True)]
        ids = np.concatenate([tokens for _, tokens in branches])
        through_cache = self._appending(ids)
        sequence = PackedSequence(
            ids=ids,
            positions=np.concatenate([len(path) + np.arange(len(tokens)) for path, tokens in branches]),
            query_edges=edges.tolist(),
            key_edges=np.cumsum([0, *map(len, paths)]).tolist(),
            keys=np.concatenate(paths),
            sources=edges[1:] - 1,
            targets=edges[:0],
            owners=edges[:0],
            histories=[self.ids[path] for path in paths],
        )
        hidden = prefill.hidden_states(self.runner, sequence, through_cache)
        return self.runner.logits(hidden), paths

    def _appending(self, ids: np.ndarray) -> ThroughCache:
        earlier = self.layers
        self.layers = []
        self.ids = np.append(self.ids, ids)

        def through_cache(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            keys, values = earlier.pop(0) if earlier else (key[:0], value[:0])
            self.layers.append((torch.cat([keys, key]), torch.cat([values, value])))
            return self.layers[-1]

        return through_cache


class _Rereader:
    """For a model whose layers keep more than keys and values. A path is token ids, and is computed again."""

    def __init__(self, runner: ModelRunner) -> None:
        self.runner = runner

    def start(self, prompts: list[Prompt]) -> tuple[Tensor, list[np.ndarray], list[Tensor | None]]:
        logits, paths = self.extend([(np.array(prompt.ids), []) for prompt in prompts])
        return logits, paths, [None] * len(prompts)

    def extend(self, branches: list[tuple[np.ndarray, list[int]]]) -> tuple[Tensor, list[np.ndarray]]:
        paths = [np.append(path, np.array(tokens, dtype=path.dtype)) for path, tokens in branches]
        return self.runner.label_logits(list(map(prefill.ending_in_label, paths))), paths
