"""A run's episodes, a file for each step. A replay trains on them again, without a tool or a server."""

import gzip
import json
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from trainer.errors import UsageError
from trainer.model.generation.requests import SampledCompletion
from trainer.objectives.groups import RolloutGroup
from trainer.rewards.calls import RewardInput
from trainer.runtime import console
from trainer.storage import files

BUDGET = 1 << 30  # Bytes, compressed.
OF_AN_ANSWER = ("prompt", "text", "reference", "place", "finished", "messages", "tool_calls")


class EpisodeRecord:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sizes: dict[str, int] | None = None
        self._is_full = False

    def write(self, name: str, groups: list[RolloutGroup]) -> None:
        """The first steps are the ones to keep, since a replay needs all before its last."""
        if self._sizes is None:
            self._sizes = {path.name: path.stat().st_size for path in self._folder.glob("*.gz")}
        if self._is_full:
            return
        secrets = console.secrets()
        text = "".join(console.json_line(_as_line(group, secrets)) + "\n" for group in groups)
        content = gzip.compress(text.encode(), compresslevel=6, mtime=0)
        path = self._path(name)
        self._sizes[path.name] = len(content)
        if sum(self._sizes.values()) > BUDGET:
            self._is_full = True
            path.unlink(missing_ok=True)
            console.notice(f"The episodes have filled {console.size(BUDGET)}. From {name} on, none is recorded.")
            return
        self._folder.mkdir(exist_ok=True)
        with files.replacing(path) as partial:
            partial.write_bytes(content)

    def read(self, name: str) -> list[RolloutGroup]:
        try:
            lines = gzip.decompress(self._path(name).read_bytes()).splitlines()
        except (OSError, EOFError, zlib.error):
            raise UsageError(
                f"A replay needs {self._path(name)}, which is missing or damaged. --steps replays the steps before it."
            ) from None
        return [_from_line(json.loads(line)) for line in lines]

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.jsonl.gz"


def _as_line(group: RolloutGroup, secrets: dict[str, str]) -> dict[str, Any]:
    episodes = [
        {
            **console.fit_for_json({name: getattr(answer, name) for name in OF_AN_ANSWER}, secrets),
            "scores": console.fit_for_json(scores.tolist()),
            "prompt_ids": prompt.tolist(),
            "sample": asdict(sample),
        }
        for prompt, sample, answer, scores in zip(
            group.prompts, group.samples, group.answers, group.scores, strict=True
        )
    ]
    return {"episodes": episodes, "logged": group.logged, "extras": console.fit_for_json(group.extras, secrets)}


def _from_line(line: dict[str, Any]) -> RolloutGroup:
    episodes = line["episodes"]
    return RolloutGroup(
        prompts=[np.array(episode["prompt_ids"]) for episode in episodes],
        samples=[SampledCompletion(**episode["sample"]) for episode in episodes],
        answers=[RewardInput(columns={}, **{name: episode[name] for name in OF_AN_ANSWER}) for episode in episodes],
        scores=np.array([episode["scores"] for episode in episodes], dtype=float),
        logged=line["logged"],
        extras=line["extras"],
    )
