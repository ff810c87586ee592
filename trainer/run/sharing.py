"""What of a run may leave this machine: its record without rows, and its result without local paths."""

import json
import re
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml

from trainer.errors import UsageError
from trainer.model.saving import card
from trainer.run.metrics import Line
from trainer.run.record import Record
from trainer.runtime import console
from trainer.settings import redaction
from trainer.storage import files, paths
from trainer.storage.ownership import OutputFolder

# Only what is listed is shared, so a key that is new in the record can't leak.
WITHOUT_ROWS = (
    *("format_version", "status", "step", "steps", "steps_per_epoch", "command", "recipe", "model", "parent", "code"),
    *("plan", "packages", "image", "hardware", "attention", "kernels", "base_losses", "saved_scores", "best_step"),
    *("main_metric", "stopped_early", "weights_sha256", "result_files"),
)
OF_AN_ATTEMPT = (
    *("started", "ended", "outcome", "first_step", "last_step", "seconds", "peak_memory"),
    *("packages", "image", "hardware", "attention", "kernels"),
)
OF_THE_DATA = ("reader", "sources", "eval_sources", "tokens_checksum", "held_out_checksum", "shapes", "feedback")
MAY_BE_A_ROW = ("eval_prompt", "teacher_system_prompt")
# The keys under which libraries and our provenance store a location. A token or a prompt may begin with a slash too.
LOCATION_KEY = re.compile(r"(.*_)?(path|file|dir|folder|name|model|adapter|checkpoint|tokenizer)s?|Auto\w+")
LOCAL_PATH = re.compile(r"~?/[^/\s]+/")
VOCABULARIES = ("tokenizer.json", "vocab.json")
WEIGHTS = (".safetensors", ".gguf")
ORIGIN = re.compile(r"(?<=\n## Origin\n\n)(    .*\n)+")  # The model card's block of YAML.


def record_for_trackers(record: Record) -> Any:
    """Leaves out the sampled answers, and the messages of errors, which may quote a row. Secrets are masked."""
    shown = redaction.shown(record)
    shared = _only(shown, WITHOUT_ROWS)
    for key in ("settings", "requested"):
        shared[key] = {name: value for name, value in shown[key].items() if name not in MAY_BE_A_ROW}
    shared["starts"] = [_only(attempt, OF_AN_ATTEMPT) for attempt in shown["starts"]]
    counts = {split: _counts_without_rows(values) for split, values in shown["data"]["counts"].items()}
    shared["data"] = _only(shown["data"], OF_THE_DATA) | {"counts": counts}
    return shared


def _only(values: dict[str, object], keys: tuple[str, ...]) -> dict[str, object]:
    return {key: values[key] for key in keys if key in values}


def _counts_without_rows(counts: dict[str, Any]) -> dict[str, object]:
    sources = {name: numbers(of_source) for name, of_source in counts.get("sources", {}).items()}
    return numbers(counts) | {"sources": sources, "places": {}}


def numbers(line: Line) -> Line:
    """A line of metrics without its prompts and answers."""
    return {name: value for name, value in line.items() if value is None or isinstance(value, int | float)}


@contextmanager
def result_files(result: OutputFolder) -> Iterator[dict[str, Path]]:
    """Yield the files that tunecrate wrote there, by name. One that names a local path is replaced by a copy."""
    shared = {name: result.path / name for name in result.listing().files if (result.path / name).is_file()}
    if card.PROVENANCE in shared:
        _refuse_stored_secrets(shared[card.PROVENANCE])
    scrubber = _PathScrubber()
    texts = {name: scrubber.json_text(path) for name, path in shared.items() if path.suffix == ".json"}
    if card.README in shared:
        texts[card.README] = scrubber.card_text(shared[card.README])
    with TemporaryDirectory() as folder:
        for name, text in texts.items():
            if text is not None:
                shared[name] = Path(folder, name)
                shared[name].parent.mkdir(exist_ok=True)
                shared[name].write_text(text, "utf-8", "backslashreplace")
        _refuse_secrets(result.path, shared)
        yield shared


def _refuse_secrets(folder: Path, shared: dict[str, Path]) -> None:
    """A GGUF file's texts are also in its Modelfile, so weights need not be read."""
    for name, path in shared.items():
        if path.suffix in WEIGHTS:
            continue
        content = path.read_bytes()
        for secret, variable in console.secrets().items():
            if secret.encode(errors="replace") in content:
                raise UsageError(
                    f"{folder / name} holds the value of {variable}, so nothing is uploaded. "
                    "Take it out of the system prompt or the template, or unset that variable if it is no secret."
                )


def _refuse_stored_secrets(provenance: Path) -> None:
    """Version 1 kept a URL's password in plain text there, and a hash of any other secret."""
    with suppress(ValueError):
        if redaction.KEY in files.read_json(provenance):
            raise UsageError(
                f"{provenance} holds a secret of the run's settings, under `{redaction.KEY}`, so nothing is uploaded. "
                "Train again without that secret."
            )


class _PathScrubber:
    """Replaces a local path or a bucket's URL by ./NAME. A bare name might load a stranger's model from the hub."""

    def __init__(self) -> None:
        self._replaced: dict[str, str] = {}

    def json_text(self, path: Path) -> str | None:
        """Return the new text, or None if the file can go as it is."""
        if path.name in VOCABULARIES:
            return None
        with suppress(ValueError):
            content = json.loads(path.read_bytes())
            scrubbed = self._scrubbed(content)
            if scrubbed != content:
                return json.dumps(scrubbed, indent=2, ensure_ascii=False) + "\n"
        return None

    def card_text(self, path: Path) -> str | None:
        """The same for the model card. Call it last: it also replaces the paths that the JSON files had."""
        original = path.read_text("utf-8", "replace")
        text = ORIGIN.sub(self._origin_text, original)
        for location in sorted(self._replaced, key=len, reverse=True):  # In case the card has been edited.
            text = text.replace(location, self._replaced[location])
        return None if text == original else text

    def _origin_text(self, block: re.Match[str]) -> str:
        with suppress(yaml.YAMLError):
            metadata = yaml.safe_load(textwrap.dedent(block[0]))
            scrubbed = self._scrubbed(metadata)
            if scrubbed != metadata:
                lines = yaml.safe_dump(scrubbed, allow_unicode=True, sort_keys=False).splitlines()
                return "".join(f"    {line}\n" for line in lines)
        return block[0]

    def _scrubbed(self, value: object, key: str = "") -> object:
        if isinstance(value, dict):
            return {name: self._scrubbed(item, str(name)) for name, item in value.items()}
        if isinstance(value, list):
            return [self._scrubbed(item, key) for item in value]
        if not (isinstance(value, str) and LOCATION_KEY.fullmatch(key)):
            return value
        if not (paths.is_in_bucket(value) or LOCAL_PATH.match(value)):
            return value
        relative = f"./{Path(value).name}"
        self._replaced |= {value: relative, paths.origin_of(value): relative}
        return relative
