"""Where data, caches and outputs live. The image points these at its volumes."""

import os
from contextlib import suppress
from pathlib import Path


def outputs() -> Path:
    return Path(os.environ.get("TUNECRATE_OUTPUTS", "outputs"))


def cache(chosen: str | None = None) -> Path:
    if folder := chosen or os.environ.get("TUNECRATE_CACHE"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser() / "tunecrate"


def make_scratch() -> None:
    """The image keeps these in the cache volume, which starts out empty."""
    for name in ("TMPDIR", "HOME") if "TUNECRATE_IMAGE" in os.environ else ():
        with suppress(OSError, KeyError):
            Path(os.environ[name]).mkdir(exist_ok=True)


def input_roots() -> list[Path]:
    volume = os.environ.get("TUNECRATE_DATA")
    return [Path(volume), Path()] if volume else [Path()]


def find_input(name: str) -> Path | None:
    """The file or folder that a user means by `name`, if there is one."""
    candidates = (root / os.path.expanduser(name) for root in input_roots())  # noqa: PTH111
    # Unlike Path.exists, this answers False for text that is too long to be a path.
    return next((path for path in candidates if os.path.exists(path)), None)  # noqa: PTH110
