"""A run's latest evaluation, kept in its folder for the report and for `compare`."""

from contextlib import suppress
from typing import Any

from trainer import console, files
from trainer.run.folder import Record, RunFolder

WORST_ANSWERS, LONGEST_TEXT = 20, 1000
MINOR = (
    "perplexity",
    "token_accuracy",
    "json_valid",
    "stop_rate",
    "rouge_l",
    "chosen_log_prob",
    "rejected_log_prob",
)  # `compare` leaves them out.


def read(folder: RunFolder, record: Record) -> dict[str, Any] | None:
    """Return None unless the evaluation is of the run's present weights."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        evaluation = files.read_json(folder.evaluation)
        if evaluation["weights_sha256"] == record.get("weights_sha256"):
            return evaluation
    return None


def write(folder: RunFolder, record: Record, evaluation: dict[str, Any], worst_first: list[dict[str, Any]]) -> None:
    def clipped(value: Any) -> Any:
        """The end of a long prompt is where it differs from the others."""
        return "…" + value[-LONGEST_TEXT:] if isinstance(value, str) and len(value) > LONGEST_TEXT else value

    answers = [
        {key: clipped(value) for key, value in one.items()} for one in console.fit_for_json(worst_first[:WORST_ANSWERS])
    ]
    own = {"weights_sha256": record["weights_sha256"], **evaluation, "answers": answers}
    files.write_json(folder.evaluation, console.fit_for_json(own))
