"""Read a run's held-out scores from its record and its metrics. Whatever shows or ranks a result reads it here."""

from dataclasses import dataclass

from trainer.run import metrics
from trainer.run.folder import RunFolder
from trainer.run.metrics import Line
from trainer.run.record import Record, settings_of
from trainer.settings.commands.sft import SftSettings
from trainer.settings.fields import Role, info_of

SOURCE_PREFIX = "eval_loss/"
SHARES = ("eval_reward_accuracy",)  # Scores besides the main metric that count right and wrong examples.
Series = list[tuple[int, float]]  # A value for each step.


@dataclass(frozen=True)
class Metric:
    """The held-out figure that picks the best checkpoint and ranks runs.

    Whatever its name, it is also stored as `eval_loss`, negated if higher is better, so that lower always wins there.
    """

    name: str = "loss"
    higher_is_better: bool = False
    is_share: bool = False  # Between 0 and 1, which its interval then respects.

    @property
    def title(self) -> str:
        return "KL divergence" if self.name == "kl" else self.name.replace("_", " ")

    @property
    def key(self) -> str:
        """The name of its held-out value."""
        return f"eval_{self.name}"

    @property
    def is_loss(self) -> bool:
        return self.name == "loss"

    def to_loss(self, value: float) -> float:
        return 0.0 - value if self.higher_is_better else value  # A plain minus would give -0.0.

    def from_loss(self, loss: float) -> float:
        return self.to_loss(loss)


class HeldOutScores:
    """Here a "loss" is the stored `eval_loss`, and a "value" is the main metric with its own sign."""

    def __init__(self, record: Record, lines: list[Line]) -> None:
        self.metric = Metric(**record["main_metric"])
        self._record = record
        self._lines = {line["step"]: line for line in lines if line.get("eval_loss") is not None}
        self._result_step = record.get("best_step") or max(self._lines, default=0)

    @classmethod
    def read(cls, folder: RunFolder) -> "HeldOutScores":
        return cls(folder.require(), metrics.read(folder.metrics))

    # The start and the result

    @property
    def start(self) -> Line:
        """The scores of the model that the run started from, if they were measured."""
        base = self._record.get("base_losses", {})
        scores = self._lines.get(0, {}) | {name: base[name] for name in base if name.startswith("eval_")}
        if base.get("held_out") is not None:
            scores["eval_loss"] = base["held_out"]
        return scores

    @property
    def result(self) -> Line:
        """The scores of the weights as saved, or of the latest ones while the run is unfinished."""
        latest = self._lines.get(self._result_step, {}) if self._result_step else {}
        return latest | self._record.get("saved_scores", {})

    def losses_by_step(self) -> dict[int, float]:
        losses = {step: line["eval_loss"] for step, line in self._lines.items()}
        if "eval_loss" in self.start:
            losses[0] = self.start["eval_loss"]
        if "saved_scores" in self._record:
            losses[self._result_step] = self.result["eval_loss"]
        return losses

    def losses(self) -> list[float]:
        """The start's loss and the result's, or the one of the two that was measured."""
        by_step = self.losses_by_step()
        return [by_step[step] for step in dict.fromkeys((0, self._result_step)) if step in by_step]

    def values(self) -> list[float]:
        """The same, as the main metric."""
        return [self.metric.from_loss(loss) for loss in self.losses()]

    def values_by_source(self) -> dict[str, list[float]]:
        """Each source's value at the start, if that was measured, and in the result."""
        ends = (self.start, self.result)
        return {
            key.removeprefix(SOURCE_PREFIX): [self.metric.from_loss(end[key]) for end in ends if key in end]
            for key in self.result
            if key.startswith(SOURCE_PREFIX)
        }

    def has_gained(self) -> bool:
        """False if the result was scored, and is no better than its start."""
        losses = self.losses()
        return len(losses) < 2 or losses[1] < losses[0]

    # The result alone

    @property
    def start_loss(self) -> float | None:
        return self.start.get("eval_loss")

    @property
    def loss(self) -> float | None:
        return self.result.get("eval_loss")

    @property
    def value(self) -> float | None:
        return self._value_of(self.result)

    @property
    def standard_error(self) -> float | None:
        return self.result.get("eval_loss_error")

    @property
    def scored_examples(self) -> int:
        counts = self._record["data"]["counts"]
        held_out = counts["eval"]["examples"] if "eval" in counts else counts["train"].get("held_out", 0)
        return round(held_out * _scored_share(self.result))

    def shares(self) -> dict[str, float]:
        result = self.result
        return {key: result[key] for key in SHARES if key != self.metric.key and result.get(key) is not None}

    # Every evaluation

    def series(self) -> Series:
        values = {step: self._value_of(line) for step, line in self._lines.items()}
        return [(step, value) for step, value in values.items() if value is not None]

    def series_by_source(self) -> dict[str, Series]:
        by_source: dict[str, Series] = {}
        for step, line in self._lines.items():
            for key, loss in line.items():
                if key.startswith(SOURCE_PREFIX):
                    source = key.removeprefix(SOURCE_PREFIX)
                    by_source.setdefault(source, []).append((step, self.metric.from_loss(loss)))
        return by_source

    def _value_of(self, line: Line) -> float | None:
        if line.get("eval_loss") is None or not _scored_share(line):
            return None
        return self.metric.from_loss(line["eval_loss"])

    # Two runs' scores compare only if these agree

    @property
    def rows_checksum(self) -> str | None:
        """Of the tokens that the result was scored on. None if it wasn't scored."""
        return None if self.loss is None else self._record["data"]["held_out_checksum"]

    @property
    def has_users_objective(self) -> bool:
        return "objective" in self._record.get("code", {})

    def definition(self) -> str:
        """All that the score depends on, besides the rows and the trained weights."""
        record = self._record
        code = record.get("code", {})
        if not record["data"].get("feedback"):  # There is no reference model, and no setting changes the loss.
            return str([self.metric, code.get("objective")])
        settings = settings_of(record)
        of_objective = {}
        for name, field in type(settings).model_fields.items():
            info = info_of(field)
            if name not in SftSettings.model_fields and not info.free and Role.CHOSEN not in info.roles:
                of_objective[name] = (getattr(settings, name), code.get(name))
        reference = (record["model"]["name"], record.get("parent"))
        return str([record["command"], code.get("objective"), reference, of_objective])


def _scored_share(line: Line) -> float:
    """A reward function may abstain on some held-out examples, or on all."""
    return 1 - line.get("eval_unscored_answers", 0)
