"""The cover that decides which cases of a grid are in the quick suite."""

from itertools import combinations, product

import pytest

from tests.support import pairwise


@pytest.mark.parametrize(("sizes", "most"), [((3, 3, 2), 10), ((2, 2, 2, 2), 6), ((20, 4, 3), 84)])
def test_every_pair_occurs_in_few_cases(sizes, most):
    chosen = pairwise.cover(sizes)
    assert len(chosen) <= most
    for first, second in combinations(range(len(sizes)), 2):
        pairs = {(case[first], case[second]) for case in chosen}
        assert pairs == set(product(range(sizes[first]), range(sizes[second])))


def test_two_axes_rotate():
    assert pairwise.cover((8, 3)) == [(index, index % 3) for index in range(8)]
    assert pairwise.cover((2, 5)) == [(index % 2, index) for index in range(5)]
    assert pairwise.cover((2, 1, 3)) == [(0, 0, 0), (1, 0, 1), (0, 0, 2)]


def test_the_rest_of_the_grid_is_exhaustive():
    params = pairwise.cases("ab", [{"x": 1}, {"x": 2}])
    assert [(*param.values, [mark.name for mark in param.marks]) for param in params] == [
        ("a", {"x": 1}, []),
        ("a", {"x": 2}, ["exhaustive"]),
        ("b", {"x": 1}, ["exhaustive"]),
        ("b", {"x": 2}, []),
    ]
