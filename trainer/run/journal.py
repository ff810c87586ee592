"""A run's reporting while it trains: record, metrics, progress, trackers and report."""

import re
import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import Unpack

from trainer import console, files, redaction
from trainer.run import evaluations, metrics, report
from trainer.run.display import Display
from trainer.run.folder import Record, RunFolder
from trainer.run.metrics import Line
from trainer.run.record import Ending, Environment, Notes, Status
from trainer.run.trackers import Trackers


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def write_report(folder: RunFolder, record: Record) -> None:
    # HTML escaping would hide a secret from redaction, so mask those with special characters first.
    special = {value: name for value, name in console.secrets().items() if not re.fullmatch(r"[\w.-]+", value)}
    facts = console.fit_for_json({key: value for key, value in record.items() if key != redaction.KEY}, special)
    folder.require_held()
    files.write_text(
        folder.report,
        console.redact(report.render(facts, metrics.read(folder.metrics), evaluations.read(folder, record))),
    )


def report_is_lost(folder: RunFolder) -> bool:
    """Whether the report is missing or truncated. A page that starts differently is the user's, and is kept."""
    page = folder.report.read_bytes() if folder.report.exists() else b""
    return b"<!doctype html>\n<html".startswith(page[:21]) and b"</html>" not in page


def report_is_ours(folder: RunFolder) -> bool:
    return report_is_lost(folder) or " · tunecrate</title>".encode() in folder.report.read_bytes()


class Journal:
    """Records a run's progress. Every rank has one, but only the leader's writes files."""

    def __init__(self, folder: RunFolder, record: Record, writes: bool, started: float) -> None:
        self.folder, self.record, self.writes, self._started = folder, record, writes, started
        self._display: Display | None = None
        self._trackers = Trackers(folder)
        self.tokens = self.computed_tokens = 0
        self.step_seconds = 0.0

    def runtime(self) -> float:
        return time.monotonic() - self._started

    def open(self, step: int, evaluated_step: int, environment: Environment) -> None:
        starts = self.record["starts"]
        if starts and "outcome" not in starts[-1]:
            reached = max((line["step"] for line in metrics.read(self.folder.metrics)), default=step)
            starts[-1] |= {"outcome": "killed", "last_step": reached}
        starts.append({"started": now(), "first_step": step, **environment})
        self.record |= {"status": "running", "step": step, **environment}
        self.record.pop("weights_sha256", None)
        self.record.pop("result_files", None)
        self.record.pop("wrote_merged", None)
        if self.writes:
            self.folder.write(self.record)
            metrics.rewind(self.folder.metrics, step, evaluated_step)
            self._trackers.start(self.record["settings"]["report_to"])

    def stepped(self, line: Line, logged: bool) -> None:
        self.tokens += line["tokens"]
        self.computed_tokens += line["computed_tokens"]
        self.step_seconds += line["seconds"]
        if self.writes:
            self.folder.require_held()
            if logged:
                metrics.append(self.folder.metrics, line)
            self._shown(line["step"] - 1).stepped(line, logged)

    def evaluated(self, line: Line) -> None:
        if self.writes:
            self.folder.require_held()
            metrics.append(self.folder.metrics, console.fit_for_json(line))
            self._shown(line["step"]).evaluated(line)

    def _shown(self, step: int) -> Display:
        self._display = self._display or Display(step, self.record["steps"])
        return self._display

    def sync(self) -> None:
        if self.writes:
            files.sync(self.folder.metrics)

    def saved(self, step: int) -> None:
        # Kept as the run time if this process is killed.
        self.record["starts"][-1]["seconds"] = round(self.runtime(), 1)
        self.record["step"] = step
        self.note()

    def note(self, **facts: Unpack[Notes]) -> None:
        self.record |= facts
        if self.writes:
            self.folder.write(self.record)

    def end_display(self) -> None:
        if self._display:
            self._display.close()

    def close(self, status: Status, step: int, **facts: Unpack[Ending]) -> None:
        self.end_display()
        self.record["starts"][-1] |= {
            "ended": now(),
            "outcome": status,
            "last_step": step,
            "seconds": round(self.runtime(), 1),
            **facts,
        }
        self.record["status"] = status
        if not self.writes:
            return
        if self.folder.is_lost():
            self._trackers.kill()
            self.folder.require_held()
        try:
            write_report(self.folder, self.record)
            self.folder.write(self.record)
        except OSError:
            with suppress(OSError):
                self.folder.write(self.record)
            if status == "finished":
                raise
        finally:
            self._trackers.close(hurry=status != "finished")
