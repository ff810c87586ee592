"""What the keys under an `--output_dir` mean. It holds a run, a sweep's runs, or one result."""

import re
from collections import defaultdict
from collections.abc import Iterable

from trainer.buckets import lease
from trainer.buckets.store import Entry
from trainer.run.folder import CHECKPOINT_FILES

RECORD, MANIFEST, STATE = "run.json", "manifest.json", "state.json"
SUBFOLDERS = ("model", "merged", "reference", "trackers", "additional_chat_templates")
IN_CHECKPOINT = re.compile(rf"checkpoints/step-(\d+)/({CHECKPOINT_FILES})")
LISTING = re.compile(r"(.*/|)\.tunecrate-\w+\.json")
TRANSIENT = re.compile(r"(^|/)(\.[^/]*\.(partial|removed)(/|$)|[^/]*\.lock$|\.stopped$|\.lease$)")


def runs_in(keys: Iterable[str]) -> list[str]:
    """The prefix of each point of a sweep, and of the folder itself."""
    keys = set(keys)
    points = (key.removesuffix(RECORD) for key in keys if re.fullmatch(r"[^/]+/run\.json", key))
    return [*sorted(points), ""] if "sweep.json" in keys else [""]


def is_kept(key: str, run: str) -> bool:
    """Whether the key is a file of that run, apart from its checkpoints. dyntrain's masters are also in those."""
    folder, is_nested, _ = key.removeprefix(run).partition("/")
    return key.startswith(run) and (not is_nested or folder in SUBFOLDERS) and not TRANSIENT.search(key)


def is_fence(key: str, entry: Entry) -> bool:
    return key.endswith(".json") and entry.size == len(lease.BLANK)


def checkpoint(run: str, step: int) -> str:
    return f"{run}checkpoints/step-{step}/"


def checkpoints_in(keys: Iterable[str], run: str) -> dict[int, list[str]]:
    """By step, newest first. A manifest comes before its files."""
    found = defaultdict(list)
    for key in sorted(keys, key=lambda key: not key.endswith(MANIFEST)):
        if key.startswith(run) and (match := IN_CHECKPOINT.fullmatch(key.removeprefix(run))):
            found[int(match[1])].append(key)
    return dict(sorted(found.items(), reverse=True))
