"""What the commands return. Each is the object that `--json` prints, and its keys can be read as attributes too."""

from pathlib import Path
from typing import Any

from trainer.run import metrics


class Result(dict[str, Any]):
    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"This {type(self).__name__} has no {name}. It has: {', '.join(self)}.") from None


class Run(Result):
    """A finished run. Give it wherever a run folder is wanted."""

    output_dir: str
    status: str
    step: int
    weights_sha256: str
    loss: float | None  # Of the last step.
    eval_loss: float | None  # Of the final weights, if examples were held out.
    base_eval_loss: float | None

    def __fspath__(self) -> str:
        return self.output_dir

    @property
    def model_dir(self) -> Path:
        return Path(self["model"])

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl."""
        return metrics.read(Path(self.output_dir, "metrics.jsonl"))


class Plan(Result):
    """What a training command returns with `dry_run`."""

    settings: dict[str, Any]
    steps: int
    parameters: int
    trainable_parameters: int
    device_memory: int
    fits: bool


class Merged(Result):
    dtype: str

    def __fspath__(self) -> str:
        return self["model"]

    @property
    def model_dir(self) -> Path:
        return Path(self["model"])


class Evaluation(Result):
    """Scores; or with `prompt`, the `answer`."""

    loss: float
    perplexity: float
    tokens: int
    answer: str


class Preview(Result):
    examples: list[dict[str, list[int]]]  # Each has `input_ids` and `labels`.
    counts: dict[str, dict[str, Any]]


class Verification(Result):
    ok: bool
    differences: list[str]


class Diagnosis(Result):
    ok: bool
    checks: list[dict[str, Any]]
