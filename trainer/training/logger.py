"""Write run.json and metrics.jsonl as a run goes on."""

import time
from datetime import UTC, datetime
from typing import Unpack

from trainer.run import example_losses, metrics
from trainer.run.folder import RunFolder
from trainer.run.metrics import Line
from trainer.run.record import Ending, Notes, Record, Status
from trainer.runtime import console
from trainer.runtime.environment import Environment
from trainer.storage import files


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


class RunLogger:
    """Every rank keeps the record, but only one that `writes` touches the files."""

    def __init__(self, folder: RunFolder, record: Record, writes: bool, started: float = 0.0) -> None:
        self.folder = folder
        self.record = record
        self.writes = writes
        self._started = started
        # Totals of this attempt's steps.
        self.tokens = 0
        self.computed_tokens = 0
        self.step_seconds = 0.0

    def runtime(self) -> float:
        return time.monotonic() - self._started

    def begin_attempt(self, step: int, evaluated_step: int, environment: Environment) -> None:
        attempts = self.record["starts"]
        if attempts and "outcome" not in attempts[-1]:
            reached = max((line["step"] for line in metrics.read(self.folder.metrics)), default=step)
            attempts[-1] |= {"outcome": "killed", "last_step": reached}
        attempts.append({"started": _now(), "first_step": step, **environment})
        self.record |= {"status": "running", "step": step, **environment}
        self.record.pop("weights_sha256", None)
        self.record.pop("result_files", None)
        self.record.pop("wrote_merged", None)
        self.record.pop("saved_scores", None)
        self.record.pop("class_scores", None)
        self.write()
        if self.writes:
            metrics.rewind(self.folder.metrics, step, evaluated_step)
            example_losses.rewind(self.folder.example_losses, step)

    def count_step(self, line: Line, losses: list[tuple[int, float]]) -> None:
        self.tokens += line["tokens"]
        self.computed_tokens += line["computed_tokens"]
        self.step_seconds += line["seconds"]
        if self.writes:
            self.folder.require_held()
            if losses:
                example_losses.append(self.folder.example_losses, line["step"], losses)

    def log(self, line: Line) -> None:
        if self.writes:
            self.folder.require_held()
            metrics.append(self.folder.metrics, console.fit_for_json(line))

    def sync(self) -> None:
        if self.writes:
            files.sync(self.folder.metrics)

    def checkpoint_published(self, step: int) -> None:
        self.record["starts"][-1]["seconds"] = round(self.runtime(), 1)  # The run time, if this process is killed.
        self.record["step"] = step
        self.write()

    def note(self, **notes: Unpack[Notes]) -> None:
        self.record |= notes
        self.write()

    def end_attempt(self, status: Status, step: int, ending: Ending) -> None:
        """In memory only, so that the report can be written before the record says that the run has ended."""
        attempt = self.record["starts"][-1]
        attempt |= {"ended": _now(), "outcome": status, "last_step": step, "seconds": round(self.runtime(), 1)}
        attempt |= {**ending}
        self.record["status"] = status

    def write(self) -> None:
        if self.writes:
            self.folder.write(self.record)
