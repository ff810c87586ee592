"""Where data, caches and outputs live. The image points these at its volumes."""

import glob
import os
import re
from contextlib import suppress
from pathlib import Path

from trainer.errors import UsageError
from trainer.runtime import console
from trainer.storage import run_files
from trainer.storage.buckets import address as addresses

PACKAGE = Path(__file__).resolve().parent.parent
BUNDLED = PACKAGE / "bundled" if (PACKAGE / "bundled").is_dir() else PACKAGE.parent / "recipes"
# pathlib turns s3://bucket into s3:/bucket.
URL = re.compile(r"\s*([a-z][a-z0-9+.-]*(?=://)|(?:s3|gs|az|https?)(?=:/))", re.IGNORECASE)
INSTEAD_OF_URL = {
    "file": "Give the path without file://.",
    **dict.fromkeys(("http", "https", "hf"), "Give a local path, or for the hub an id such as OWNER/NAME."),
}
BUCKETS = "tunecrate-buckets"
INPUTS = "inputs"
MIRROR = "TUNECRATE_MIRROR"  # The local root of an `--output_dir` in a bucket, while a command mirrors it.
COPY_OF_INPUT = re.compile(rf"/.*?/{BUCKETS}/{INPUTS}/({'|'.join(addresses.SCHEMES)})/(.+)")
_command_cache: str | None = None
_fetched: dict[Path, bool] = {}  # What this command has downloaded, and whether with its checkpoints.


def local_path(text: str, origin: str) -> str:
    """Expand `~` in a path, and refuse a URL. `origin` is the flag or variable to name in the error."""
    if url := URL.match(text):
        scheme = url[1].lower()  # The rest may hold a password or a signature.
        advice = INSTEAD_OF_URL.get(
            scheme, "Give a local path. Data, models, runs and --output_dir take s3://, gs:// and az://."
        )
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


def begin_command(cache_dir: str | None) -> None:
    global _command_cache
    _command_cache = cache_dir
    _fetched.clear()


def bucket_root() -> Path:
    return cache(_command_cache).absolute() / BUCKETS


def local_copy(name: str, is_output: bool = False) -> str:
    """The path that stands for a bucket's URL. An output has one only while it is mirrored."""
    address = addresses.parse(name)
    if not address:
        return name
    root = os.environ.get(MIRROR) if is_output else bucket_root() / INPUTS
    if not root:
        return name
    console.SHOWN_AS[f"{root}/{address.scheme}/"] = f"{address.scheme}://"
    return str(address.under(Path(root)))


def origin_of(name: str) -> str:
    """The URL that `name` is a local copy of, on this machine or another. Any other name stays as it is."""
    if match := COPY_OF_INPUT.fullmatch(name):
        return f"{match[1]}://{match[2]}"
    return name


def identity(path: Path) -> Path:
    """Resolve `path` for comparing it with another. All local copies of one place in a bucket get the same result."""
    path = path.resolve()
    for root in filter(None, (os.environ.get(MIRROR), str(bucket_root() / INPUTS))):
        if path.is_relative_to(Path(root).resolve()):
            return Path("/", BUCKETS, path.relative_to(Path(root).resolve()))
    return path


def is_in_bucket(name: str) -> bool:
    return bool(addresses.URL.fullmatch(origin_of(name)))


def fetched(name: str, with_checkpoints: bool = False) -> str:
    """If `name` is in a bucket, download what has changed. A run's record may hold another machine's path for it."""
    address = addresses.parse(origin_of(name))
    if not address:
        return name
    path = local_copy(str(address))
    root = bucket_root() / INPUTS
    for earlier in (Path(path), *Path(path).parents):
        if earlier in _fetched and (_fetched[earlier] or not with_checkpoints):
            return path

    from trainer.storage.buckets import copies

    copies.fetch_input(address, root, with_checkpoints)
    _fetched[Path(path)] = with_checkpoints
    return path


def make_scratch() -> None:
    """Create TMPDIR and HOME. The image puts them in the cache volume, which starts out empty."""
    if "TUNECRATE_IMAGE" not in os.environ:
        return
    for name in ("TMPDIR", "HOME"):
        with suppress(OSError, KeyError):
            Path(os.environ[name]).mkdir(exist_ok=True)


def input_roots() -> list[Path]:
    """Where a relative input is looked for: the data volume, if any, and then the working directory."""
    if os.environ.get("TUNECRATE_DATA"):
        return [_from_environment("TUNECRATE_DATA", ""), Path()]
    return [Path()]


def matches(name: str) -> list[Path]:
    """The files and folders that `name` may mean, in the order of `input_roots`."""
    candidates = (root / os.path.expanduser(name) for root in input_roots())  # noqa: PTH111
    # Unlike Path.exists, this answers False for text that is too long to be a path.
    return [path for path in candidates if os.path.exists(path)]  # noqa: PTH110


def refuse_ambiguous(name: str, flag: str, is_model: bool = False) -> None:
    """Raise if a name or a pattern is on the data volume and elsewhere too. A model may also be a run's name."""
    if os.path.isabs(name):  # noqa: PTH117
        return
    roots = input_roots()
    if is_model and "TUNECRATE_DATA" in os.environ:
        roots.append(outputs())
    is_pattern = flag in ("--data", "--eval_data") and not matches(name)

    def is_under(root: Path) -> bool:
        if os.path.exists(root / name):  # noqa: PTH110
            return True
        return is_pattern and any(glob.iglob(name, root_dir=root, recursive=True))  # noqa: PTH207

    candidates = [(root / name).absolute() for root in roots if is_under(root)]
    for other in candidates[1:]:
        if other.resolve() != candidates[0].resolve() and (is_model or not _is_a_run(other)):
            raise UsageError(
                f"{flag} {name} could be {candidates[0]} or {other}. Give the whole path of the one you mean."
            )


def _is_a_run(path: Path) -> bool:
    """Or the empty start of one. A run that is named after its data must still resume."""
    markers = {run_files.RECORD, run_files.SWEEP_RECORD, run_files.LOCK}
    return path.is_dir() and (not any(path.iterdir()) or any((path / name).exists() for name in markers))


def for_a_command(output: str) -> str:
    """An output's name as the next command's input, which would look on the data volume first."""
    return str(Path(output).absolute()) if os.environ.get("TUNECRATE_DATA") and not is_in_bucket(output) else output


def find_input(name: str) -> Path | None:
    """The file or folder that a user means by `name`, if there is one."""
    if paths := matches(fetched(name)):
        return paths[0]
    # The manual's examples also work outside a clone.
    bundled = BUNDLED / name.removeprefix("recipes/")
    return bundled if name.startswith("recipes/demo/") and os.path.isfile(bundled) else None  # noqa: PTH113
