"""Cover a grid of test parameters with few cases."""

import random
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import combinations, product

import pytest

Case = tuple[int, ...]  # An index into each axis.


def cover(sizes: Sequence[int]) -> list[Case]:
    """Cases in which every pair of values from two axes occurs. The choice is greedy, and always the same.

    If only two axes vary, that would be the whole grid. Then every value occurs, with partners in rotation.
    """
    varying_axes = sum(size > 1 for size in sizes)
    strength = 2 if varying_axes > 2 else 1
    grid = {case: set(combinations(enumerate(case), strength)) for case in product(*map(range, sizes))}
    uncovered = set().union(*grid.values())
    uses = Counter()

    def merit(case: Case) -> tuple[int, int]:
        """First what it newly covers, then how little its values have been used."""
        return len(grid[case] & uncovered), -sum(uses[value] for value in enumerate(case))

    chosen = []
    while uncovered:
        best = max(grid, key=merit)
        chosen.append(best)
        uncovered -= grid[best]
        uses.update(enumerate(best))
    return chosen


def cases(*axes: Iterable) -> list:
    """The whole grid, for `pytest.mark.parametrize`. The cases outside the cover are marked `exhaustive`."""
    values = [list(axis) for axis in axes]
    sizes = [len(axis) for axis in values]
    quick = set(cover(sizes))
    params = []
    for case in product(*map(range, sizes)):
        arguments = [axis[index] for axis, index in zip(values, case, strict=True)]
        params.append(pytest.param(*arguments, marks=() if case in quick else pytest.mark.exhaustive))
    return params


def sampled_cover(axes: dict[str, Sequence], excluded: Collection[frozenset], seed: int = 0) -> list[dict]:
    """For a grid too large to list: cases with every pair of values, and with none of the `excluded` pairs."""

    def pairs_of(case: dict) -> set[frozenset]:
        return set(map(frozenset, combinations(case.items(), 2)))

    rng = random.Random(seed)
    drawn = ({name: rng.choice(values) for name, values in axes.items()} for _ in range(6000))
    candidates = [(case, pairs) for case in drawn if (pairs := pairs_of(case)).isdisjoint(excluded)]
    uncovered = set().union(*(pairs for _, pairs in candidates))
    chosen = []
    while uncovered:
        case, pairs = max(candidates, key=lambda candidate: len(candidate[1] & uncovered))
        chosen.append(case)
        uncovered -= pairs
    return chosen
