"""Whether a run made the model better, by how much, and what to do next."""

import shlex
from typing import NamedTuple

from trainer.reporting import intervals
from trainer.run.record import Record
from trainer.run.scores import HeldOutScores


class Verdict(NamedTuple):
    headline: str
    evidence: str
    advice: str
    commands: list[str]
    is_good: bool = False

    @property
    def text(self) -> str:
        return f"{self.headline} {self.evidence}".strip()


def tool_flags(record: Record) -> str:
    """What gives another command the run's tools. Empty if it has none."""
    settings = record["settings"]
    words = [f"--tools={','.join(settings['tools'])}"] if settings.get("tools") else []
    if settings.get("environment"):
        words.append(f"--environment={settings['environment']}")
    return shlex.join(words)


def of(record: Record, scores: HeldOutScores) -> Verdict:
    run = shlex.quote(record["settings"]["output_dir"])
    if record["status"] == "failed":
        return Verdict("The run failed.", record["starts"][-1].get("message", ""), "Fix that, and run it again.", [])
    if record["status"] != "finished":
        return Verdict("Not finished.", f"It is at step {record['step']:,}.", "The same command goes on.", [])
    on_new_rows = f"tunecrate eval {run} --data NEW_ROWS --compare {tool_flags(record)}".rstrip()
    values = scores.values()
    if len(values) < 2:
        commands = [on_new_rows]
        return Verdict(
            "Not measured.", "No held-out rows were scored.", "Score it on rows that it hasn't seen:", commands
        )

    before, after = values
    rows = scores.scored_examples
    scored = "one held-out row" if rows == 1 else f"{rows:,} held-out rows"
    evidence = f"On {scored}, the {scores.metric.title} went from {before:.3f} to {after:.3f}."
    if chosen := record.get("class_scores"):
        low, high = chosen["interval"]
        evidence += (
            f" It picks the right class for {chosen['accuracy']:.0%} of them (95% interval: {low:.0%} to {high:.0%});"
            f" always picking the commonest gets {chosen['commonest']:.0%}."
        )
    audit = (
        []
        if record["data"].get("feedback") or record["data"]["shapes"] == ["text"]
        else [f"tunecrate audit {run} --output suspects.csv"]
    )
    if not scores.has_gained():
        return Verdict("No better than its start.", evidence, "Check the data, or try another --learning_rate.", audit)
    if chosen and chosen["accuracy"] <= chosen["commonest"]:
        return Verdict("No better than guessing.", evidence, "Check the labels, or add rows.", audit)
    interval = intervals.of_mean(after, scores.standard_error or 0.0, rows, scores.metric.is_share)
    if rows < 2 or (interval and interval[0] <= before <= interval[1]):
        commands = [on_new_rows]
        return Verdict(
            "Perhaps better.", evidence, "So few rows can't tell it from chance. Score it on more:", commands
        )
    if tools := tool_flags(record):
        return Verdict("Better than its start.", evidence, "Try it:", [f"tunecrate chat {run} {tools}"], True)
    commands = [
        *audit,
        f"tunecrate eval {run} --forgetting",
        f"tunecrate predict {run} --data NEW_ROWS --output out.csv",
    ]
    return Verdict(
        "Better than its start.", evidence, "Look for bad rows, see what it lost, then use it:", commands, True
    )
