"""What the keys under an `--output_dir` mean. It holds a run, a sweep's runs, or one result."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from trainer.run.sweep_folder import SweepFolder
from trainer.storage import run_files
from trainer.storage.buckets import lease
from trainer.storage.buckets.store import ObjectInfo
from trainer.storage.run_files import MANIFEST

# A key's `run` is its prefix: "" for the folder itself, or "POINT/" in a sweep.
SUBFOLDERS = (
    *(run_files.MODEL, run_files.MERGED, run_files.REFERENCE, run_files.TEACHER, run_files.EPISODES),
    *(run_files.TRACKERS, "additional_chat_templates"),
)
IN_CHECKPOINT = re.compile(rf"checkpoints/step-(\d+)/({run_files.CHECKPOINT_FILES})")
# A run's files apart from checkpoints and results: those that --overwrite removes, and the history that it keeps.
OF_ONE_RUN = re.compile(
    "|".join(map(re.escape, run_files.ALL))
    + f"|reference/({run_files.REFERENCE_FILES})"
    + f"|episodes/({run_files.EPISODE_FILES})"
    + f"|trackers/({run_files.TRACKER_FILES}|tensorboard/{run_files.TENSORBOARD_FILES})"
)
TRACKER_HISTORY = re.compile(r"trackers/(wandb|mlruns)/.+")
LISTING = re.compile(r"(.*/|)\.tunecrate-\w+\.json")
TRANSIENT = re.compile(r"(^|/)(\.[^/]*\.(partial|removed)(/|$)|[^/]*\.lock$|\.stopped$|\.lease$|\.[^/]*\.message$)")


def runs_in(folder: Path) -> list[str]:
    """The prefix of the folder itself, and of each point if it holds a sweep."""
    points = SweepFolder(folder).points()
    return ["", *(f"{point}/" for point in points if re.fullmatch(r"[^./][^/]*", point))]


def run_of(key: str, runs: Collection[str]) -> str:
    point = key[: key.find("/") + 1]
    return point if point in runs else ""


def folder_of(key: str) -> str:
    return key[: key.rfind("/") + 1]


def is_kept(key: str, run: str) -> bool:
    """Whether the key lies where that run writes, apart from its checkpoints. Those also hold dyntrain's masters."""
    folder, is_nested, _ = key.removeprefix(run).partition("/")
    return key.startswith(run) and (not is_nested or folder in SUBFOLDERS) and not TRANSIENT.search(key)


def is_fence(key: str, info: ObjectInfo) -> bool:
    """Whether this is the blank object with which a new lease holder blocked its predecessor's write."""
    return key.endswith(".json") and info.size == len(lease.BLANK)


def checkpoint(run: str, step: int) -> str:
    return f"{run}checkpoints/step-{step}/"


def checkpoints_in(keys: Iterable[str], run: str) -> dict[int, list[str]]:
    """By step, newest first. A manifest comes before its files."""
    by_step = defaultdict(list)
    for key in sorted(keys, key=lambda key: not key.endswith(MANIFEST)):
        if key.startswith(run) and (match := IN_CHECKPOINT.fullmatch(key.removeprefix(run))):
            by_step[int(match[1])].append(key)
    return dict(sorted(by_step.items(), reverse=True))
