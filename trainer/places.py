"""Where data, caches and outputs live. The image points these at its volumes."""

import os
import re
from contextlib import suppress
from pathlib import Path

from trainer.errors import UsageError

# pathlib turns s3://bucket into s3:/bucket.
URL = re.compile(r"\s*([a-z][a-z0-9+.-]*(?=://)|(?:s3|gs|az|https?)(?=:/))", re.IGNORECASE)
INSTEAD_OF_URL = {
    "file": "Give the path without file://.",
    **dict.fromkeys(("http", "https", "hf"), "Give a local path, or for the hub an id such as OWNER/NAME."),
}


def local_path(text: str, origin: str) -> str:
    """Expand `~` in a path, and refuse a URL. `origin` is the flag or variable to name in the error."""
    if url := URL.match(text):
        scheme = url[1].lower()  # The rest may hold a password or a signature.
        advice = INSTEAD_OF_URL.get(scheme, "Buckets are not supported yet: give a local path, or mount the bucket.")
        raise UsageError(f"{origin} can't be a URL ({scheme}://...). {advice}")
    if "\0" in text:
        raise UsageError(f"{origin} holds a NUL character, which no path can. Remove it.")
    expanded = os.path.expanduser(text)  # noqa: PTH111 (Path would also expand ./~)
    if expanded.startswith("~") and not os.path.lexists(expanded) and not _is_on_data_volume(expanded):
        home = text.partition("/")[0]
        raise UsageError(f"{origin}: there is no home folder {home}. Write ~/ for yours, or ./{home} for that name.")
    return expanded


def _is_on_data_volume(name: str) -> bool:
    volume = os.environ.get("TUNECRATE_DATA")
    return bool(volume and os.path.lexists(Path(volume, name)))


def _from_environment(name: str, default: str) -> Path:
    return Path(local_path(os.environ.get(name) or default, name))


def outputs() -> Path:
    return _from_environment("TUNECRATE_OUTPUTS", "outputs")


def cache(chosen: str | None = None) -> Path:
    if chosen:
        return Path(os.path.expanduser(chosen))  # noqa: PTH111
    if os.environ.get("TUNECRATE_CACHE"):
        return _from_environment("TUNECRATE_CACHE", "")
    return _from_environment("XDG_CACHE_HOME", "~/.cache") / "tunecrate"


def make_scratch() -> None:
    """Create TMPDIR and HOME. The image puts them in the cache volume, which starts out empty."""
    for name in ("TMPDIR", "HOME") if "TUNECRATE_IMAGE" in os.environ else ():
        with suppress(OSError, KeyError):
            Path(os.environ[name]).mkdir(exist_ok=True)


def input_roots() -> list[Path]:
    return [_from_environment("TUNECRATE_DATA", ""), Path()] if os.environ.get("TUNECRATE_DATA") else [Path()]


def find_input(name: str) -> Path | None:
    """The file or folder that a user means by `name`, if there is one."""
    candidates = (root / os.path.expanduser(name) for root in input_roots())  # noqa: PTH111
    # Unlike Path.exists, this answers False for text that is too long to be a path.
    return next((path for path in candidates if os.path.exists(path)), None)  # noqa: PTH110
