"""Spread the cases of a costly test over the suites, so that `make test` and CI keep to their time."""

from collections import defaultdict

import pytest

# A test's marker says how many of its cases may run in the quicker suites. The others get the second marker.
LIMITS = {"ci_cases": "exhaustive", "quick_cases": "slow"}


def evenly_spaced(cases: list, count: int) -> list:
    count = min(count, len(cases))
    return [cases[index * len(cases) // count] for index in range(count)]


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    for limit, later in LIMITS.items():
        tests = defaultdict(list)
        for item in items:
            is_later = item.get_closest_marker("exhaustive") or item.get_closest_marker(later)
            if item.get_closest_marker(limit) and not is_later:
                tests[item.function, bool(item.get_closest_marker("gpu"))].append(item)
        for cases in tests.values():
            kept = evenly_spaced(cases, *cases[0].get_closest_marker(limit).args)
            for case in cases:
                if case not in kept:
                    case.add_marker(later)
