"""The type of run.json. A key that a released format lacks is optional, or is added by `upgrade`."""

from typing import Any, Literal, NotRequired, TypedDict, cast

from trainer.data.dataset_record import DataRecord
from trainer.runtime.environment import Environment, Hardware
from trainer.settings.commands import COMMANDS
from trainer.settings.commands.finetune import TrainSettings

Status = Literal["running", "stopped", "finished", "failed"]


class Ending(TypedDict, total=False):
    peak_memory: int
    message: str
    out_of_memory: bool
    failed_reward: str  # The checksums of the run's code, if a reward or an environment ended the run.


class AttemptRecord(Environment, Ending):
    """One launch of a run, stored under `starts`. An attempt that was killed has no ending."""

    started: str
    first_step: int
    ended: NotRequired[str]
    outcome: NotRequired[Status | Literal["killed"]]
    last_step: NotRequired[int]
    seconds: NotRequired[float]


class BaseModelRecord(TypedDict):
    name: str
    revision: str | None
    checksum: str | None  # Of a local model's files.


class ParentRecord(TypedDict):
    name: str
    weights_sha256: str


class MetricRecord(TypedDict):
    name: str
    higher_is_better: bool
    is_share: bool


class Notes(TypedDict, total=False):
    """What is added to the record as the run goes on."""

    base_losses: dict[str, float]  # Before training: on some "trained" examples, and on the "held_out" ones.
    samples: list[dict[str, str]]
    other_models: dict[str, str]  # The checksum or the commit of a local teacher or judge, by its name.
    kept_data: dict[str, str]  # The checksums of the held-out rows' and the prompt hashes' files.
    saved_scores: dict[str, float]  # On the held-out rows, if saving rounded the weights.
    classes: dict[str, dict[str, int]]  # See `AnswerFormat`.
    class_scores: dict[str, Any]  # Of the result, on the held-out rows.
    rewarded_otherwise_until: int  # The last evaluation before a failed reward was fixed.
    best_step: int | None
    stopped_early: bool
    reference: dict[str, str]  # The checksum of each file of the reference model's log-probabilities.
    weights_sha256: str
    result_files: dict[str, str | None]
    wrote_merged: bool
    model_dir_results: list[str]  # The results in `model_dir` that this run may replace.


class Record(Notes):
    format_version: int
    status: Status
    step: int  # Of the newest checkpoint.
    steps: int
    steps_per_epoch: NotRequired[int]
    command: str
    recipe: str | None
    requested: dict[str, Any]  # The settings as the first attempt was given them.
    settings: dict[str, Any]  # With every choice filled in.
    main_metric: MetricRecord
    model: BaseModelRecord
    parent: NotRequired[ParentRecord]  # The run or the adapter that this one was initialized from.
    data: DataRecord
    code: NotRequired[dict[str, str]]  # For each setting that names the user's code: its checksum.
    plan: dict[str, Any]
    starts: list[AttemptRecord]
    packages: NotRequired[dict[str, str]]  # These five repeat the latest attempt's.
    image: NotRequired[str | None]
    hardware: NotRequired[Hardware]
    attention: NotRequired[str]
    kernels: NotRequired[list[str] | None]
    redacted: NotRequired[list[dict[str, Any]]]


def dump_settings(settings: TrainSettings) -> dict[str, Any]:
    return settings.model_dump(mode="json", exclude={"overwrite", "dry_run", "as_json"})


def settings_of(record: Record, key: Literal["settings", "requested"] = "settings") -> TrainSettings:
    """A setting that was added since takes its default, which must therefore keep the earlier behaviour."""
    settings_class = cast(type[TrainSettings], COMMANDS[record["command"]].settings)
    values = {name: value for name, value in record[key].items() if name in settings_class.model_fields}
    return settings_class(**values)


def has_held_out(record: Record) -> bool:
    """The rows may also have been marked for validation in the data itself."""
    settings = record["settings"]
    return bool(settings["val_set_size"] or settings["eval_data"] or "eval" in record["data"]["counts"])
