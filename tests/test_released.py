"""A program written against a release keeps working: its names, parameters, flags and defaults are all still here."""

import functools
import importlib
import json

import pytest

from scripts import released_names
from tests.support import ROOT

RELEASES = {path.stem: json.loads(path.read_text()) for path in (ROOT / "tests/fixtures/released").glob("*.json")}
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def breaks(old, new):
    """The ways in which a call that fitted the parameters `old` could fail with `new`, or mean something else."""
    places = {name: (at, kind, default) for at, (name, kind, default) in enumerate(new)}
    for at, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR_"):
            yield from [f"*{name} is gone"] * all(kind != other for _, other, _ in new)
        elif name.startswith("_") and at < len(new):  # Unused, so given only by position.
            continue
        elif name not in places:
            yield f"{name} is gone"
        elif kind in POSITIONAL and places[name][:2] != (at, kind):
            yield f"{name} has moved"
        elif default not in (None, places[name][2]):
            yield f"{name} has another default"
    known = [new[at][0] if name.startswith("_") and at < len(new) else name for at, (name, _, _) in enumerate(old)]
    for name, kind, default in new:
        if name not in known and default is None and not kind.startswith("VAR_"):
            yield f"{name} is required"


def test_the_comparison_sees_each_kind_of_break():
    old = released_names.parameters(lambda a, b=1, c=2, *rest: None)
    new = released_names.parameters(lambda b, d, c=3: None)
    assert list(breaks(old, new)) == [
        "a is gone",
        "b has moved",
        "c has another default",
        "*rest is gone",
        "d is required",
    ]
    assert not list(breaks(old, released_names.parameters(lambda a, b=1, c=2, *more, e=5: None)))


@pytest.mark.parametrize("commit", RELEASES)
def test_names_and_parameters(commit):
    found = []
    for module, names in RELEASES[commit]["modules"].items():
        for name, old in names.items():
            try:
                value = functools.reduce(getattr, name.split("."), importlib.import_module(module))
            except (ImportError, AttributeError):
                found.append(f"{module}.{name} is gone")
            else:
                new = released_names.parameters(value) if old else None
                found += [f"{module}.{name}: {problem}" for problem in breaks(old or [], new or [])]
    assert not found, "\n".join(found)


@pytest.mark.parametrize("commit", RELEASES)
def test_flags_and_defaults(commit):
    now = released_names.flags()
    for command, flags in RELEASES[commit]["flags"].items():
        assert {spelling: now[command].get(spelling) for spelling in flags} == flags
