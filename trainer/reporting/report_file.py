"""Write a run's report.html without secrets, and tell it from a user's page of that name."""

import re

from trainer.reporting import evaluations, report
from trainer.run import metrics
from trainer.run.folder import RunFolder
from trainer.run.record import Record
from trainer.runtime import console
from trainer.settings import redaction
from trainer.storage import files

PAGE_START = b"<!doctype html>\n<html"
TITLE_END = " · tunecrate</title>".encode()


def write(folder: RunFolder, record: Record) -> None:
    # HTML escaping would hide a secret from redaction, so mask those with special characters first.
    special = {value: name for value, name in console.secrets().items() if not re.fullmatch(r"[\w.-]+", value)}
    masked = console.fit_for_json({key: value for key, value in record.items() if key != redaction.KEY}, special)
    folder.require_held()
    page = report.render(
        masked, metrics.read(folder.metrics), evaluations.read(folder, record), evaluations.findings(folder, record)
    )
    files.write_text(folder.report, console.redact(page))


def is_lost(folder: RunFolder) -> bool:
    """Whether the report is missing or truncated. A page that starts differently is the user's, and is kept."""
    page = folder.report.read_bytes() if folder.report.exists() else b""
    return PAGE_START.startswith(page[: len(PAGE_START)]) and b"</html>" not in page


def is_ours(folder: RunFolder) -> bool:
    return is_lost(folder) or TITLE_END in folder.report.read_bytes()
