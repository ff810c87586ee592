"""Keep the old import paths of moved modules working, as aliases of the new ones."""

import codecs
import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    "trainer.data.decoding": "trainer.decoding",
    "trainer.engine.ranks": "trainer.ranks",
    "trainer.methods.build": "trainer.training.build",
    "trainer.model.merging": "trainer.run.merging",
    "trainer.model.results": "trainer.run.results",
    "trainer.run.delivery": "trainer.training.delivery",
    "trainer.run.samples": "trainer.training.samples",
    "trainer.run.session": "trainer.training.session",
}


def _answer(job: Any, known: list[dict[str, Any]], moment: str, generate: Any) -> list[dict[str, Any]]:
    samples = importlib.import_module(MOVED["trainer.run.samples"])
    return samples.add_answers(known, moment, job.dataset, job.settings.eval_samples, generate)


# Released names that the code no longer uses. They are added when the old path is imported.
RETIRED: dict[str, dict[str, Any]] = {
    "trainer.run.samples": {"answer": _answer},
    "trainer.data.decoding": {
        "GZIP": b"\x1f\x8b",
        "MARKS": (
            *((mark, "utf-32") for mark in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)),
            *((mark, "utf-16") for mark in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)),
        ),
    },
}


class _OldPaths:
    def find_spec(self, name: str, _path: Any = None, _target: Any = None, /) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, _spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        old = placeholder.__name__
        sys.modules[old] = module = importlib.import_module(MOVED[old])
        vars(module).update(RETIRED.get(old, {}))


def install() -> None:
    sys.meta_path.append(_OldPaths())
