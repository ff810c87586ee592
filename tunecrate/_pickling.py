"""Pickle a function or a class to the same bytes each time."""

import io
import operator
import os
import warnings
from collections.abc import Callable, Iterable
from enum import EnumType
from functools import partial
from types import FunctionType, ModuleType, new_class
from typing import Any

import dill
import xxhash
from datasets.utils import _dill  # Unlike plain dill, it leaves out line numbers and cell names, and sorts sets.

from tunecrate._contents import Contents, is_importable

Reduced = tuple[Callable[..., object], tuple[Any, ...]]


def dumps(value: object, contents: Contents) -> bytes:
    output = io.BytesIO()
    _Pickler(output, contents).dump(value)
    return output.getvalue()


def dumps_as_release_1(value: object) -> bytes:
    with warnings.catch_warnings(action="ignore"):
        return _dill.dumps(value)


class _Call:
    """Unpickles as the call's result."""

    def __init__(self, function: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        self._reduced = (function, arguments)

    def __reduce__(self) -> Reduced:
        return self._reduced


def _is_of_the_script(kind: type) -> bool:
    return kind.__module__ == "__main__" or "<locals>" in kind.__qualname__


def _once(kind: type, created: _Call) -> Reduced:
    """An environment and a reward are stored apart, and must find one class. Its instances pickle by its name."""
    definition = io.BytesIO()
    _Pickler(definition, Contents(), shares_classes=False).dump(kind)
    key = f"_class_{xxhash.xxh3_128_hexdigest(definition.getvalue())}"
    main = _Call(vars, (_Call(__import__, ("__main__",)),))
    shared = _Call(dict.setdefault, (main, key, created))
    return operator.getitem, ((shared, _Call(dict.setdefault, (main, kind.__qualname__, shared))), 0)


def _as_functional_enum(kind: Any) -> Reduced:
    """dill would store only its name."""
    *mixins, base = kind.__bases__
    methods = (value for value in vars(kind).values() if isinstance(value, FunctionType | property | classmethod))
    if any(getattr(method, "__module__", None) != "enum" for method in methods):
        raise TypeError(f"the enum {kind.__name__} has methods")
    members = [(name, member.value) for name, member in kind.__members__.items()]
    options = {"module": kind.__module__, "qualname": kind.__qualname__, "type": next(iter(mixins), None)}
    return partial(base, **options), (kind.__name__, members)


class _Pickler(_dill.Pickler):
    def __init__(self, output: io.BytesIO, contents: Contents, shares_classes: bool = True) -> None:
        super().__init__(output, recurse=True)
        self._contents = contents
        self._shares_classes = shares_classes
        self._saving: list[object] = []  # The object that is being saved, after those that hold it.

    def save(self, obj: object, save_persistent_id: bool = True) -> None:
        self._contents.add(obj)
        self._saving.append(obj)
        try:
            if obj is os.environ:  # The other process has its own.
                self.save_reduce(getattr, (os, "environ"))
            elif isinstance(obj, ModuleType) and is_importable(obj):  # dill would store all of a user's module.
                self.save_reduce(__import__, (obj.__name__, None, None, ("__name__",)))
            elif isinstance(obj, EnumType) and _is_of_the_script(obj) and id(obj) not in self.memo:
                self.save_reduce(*_as_functional_enum(obj), obj=obj)
            elif type(obj) is frozenset:
                self.save_reduce(frozenset, (sorted(obj, key=repr),))
            else:
                super().save(obj, save_persistent_id)
        finally:
            self._saving.pop()

    def save_reduce(self, func: Callable[..., object], args: tuple[Any, ...], *rest: object, **options: Any) -> None:
        """dill rebuilds a class from `__orig_bases__` even if that is inherited, which would skip the class's parent.

        Every objective inherits it, since `Objective` is generic. Save such a class as dill saves any other.
        """
        user_class = options.get("obj")
        if func is new_class and isinstance(user_class, type) and "__orig_bases__" not in vars(user_class):
            namespace = args[-1].keywords["source"]
            namespace.pop("__parameters__", None)  # `Generic` adds it again, so keep it out of the checksum.
            func = dill._dill._create_type
            args = (type(user_class), user_class.__name__, user_class.__bases__, namespace)
        if self._shares_classes and isinstance(user_class, type) and _is_of_the_script(user_class):
            func, args = _once(user_class, _Call(func, args))
        super().save_reduce(func, args, *rest, **options)

    def _batch_setitems(self, items: Iterable[tuple[object, object]], *rest: object, **options: object) -> None:
        """datasets sorts every dict, though its order may matter. Only a function's globals come in no fixed order."""
        pairs = list(items)
        if not isinstance(self._saving[-1], dict):
            pairs.sort(key=lambda pair: repr(pair[0]))
        self._contents.add_variables(pairs)
        dill.Pickler._batch_setitems(self, iter(pairs), *rest, **options)
