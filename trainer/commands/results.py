"""What the commands return. Each is the object that `--json` prints, and its keys can be read as attributes too."""

import html
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any


class Result(dict[str, Any]):
    if not TYPE_CHECKING:  # A type checker then knows only the declared names, and finds typos.

        def __getattr__(self, name: str) -> Any:
            try:
                return self[name]
            except KeyError:
                raise AttributeError(f"This {type(self).__name__} has no {name}. It has: {', '.join(self)}.") from None


class Run(Result):
    """A finished run. It is path-like, and stands for its folder."""

    output_dir: str
    model: str
    status: str
    step: int
    weights_sha256: str
    loss: float | None  # Of the last step.
    eval_loss: float | None  # Of the final weights, if examples were held out.
    base_eval_loss: float | None
    report: str
    verdict: str  # Whether it is better than its start, and by how much.
    hub_url: str  # With `push_to_hub`.
    metrics: list[dict[str, Any]]  # The lines of metrics.jsonl. `--json` leaves them out.

    def __repr__(self) -> str:
        without_metrics = {key: value for key, value in self.items() if key != "metrics"}
        return f"Run({without_metrics})"

    def _repr_html_(self) -> str:
        """What a notebook shows."""
        rows = {
            "Steps": f"{self.step:,}",
            "Model": self.model,
            "Report": self.report,
            "Weights": self.weights_sha256[:16],
        }
        cells = "".join(f"<tr><th>{title}</th><td>{html.escape(text)}</td></tr>" for title, text in rows.items())
        name = html.escape(Path(self.output_dir).name)
        return f"<p><b>{name}</b>: {html.escape(self.verdict)}</p><table>{cells}</table>"

    def __fspath__(self) -> str:
        return self.output_dir

    @property
    def model_dir(self) -> Path:
        return Path(self.model)


class Plan(Result):
    """What a training command returns with `dry_run`."""

    settings: dict[str, Any]
    steps: int
    parameters: int
    trainable_parameters: int
    device_memory: int
    fits: bool
    tokens: int
    tokens_saved: float
    active_parameters: int
    micro_batch_tokens: int
    recompute_layers: int  # In a full micro-batch of ordinary rows.
    largest_micro_batch: int
    tiers: list[dict[str, Any]]  # Each has the most `tokens` of its micro-batches, and their `policy`.
    length_that_fits: int | None  # If the longest rows don't.
    device: str
    capacity: int
    memory: dict[str, int]
    host_memory: int
    offloaded: int
    checkpoint: int
    disk: int
    mix: dict[str, int]  # With `data_weights`: the examples that the run draws from each source.


class Plans(list[dict[str, Any]]):
    """What a sweep returns with `dry_run`: each point's plan, with its name as `run`."""


class Comparison(list[dict[str, Any]]):
    """Runs, the best first. Each has `run`, `eval_loss`, `evaluations` and the `settings` that differ.

    With `data`, each also has `against_first`.
    """


class Merged(Result):
    """A merged model. It is path-like, and stands for its folder."""

    model: str
    dtype: str
    logit_gap: float
    effect_kept: float  # The share of the adapter's change to the log-probabilities.
    hub_url: str  # With `push_to_hub`.

    def __fspath__(self) -> str:
        return self.model

    @property
    def model_dir(self) -> Path:
        return Path(self.model)


class Evaluation(Result):
    """Scores; or with `prompt`, the `answer`."""

    loss: float
    perplexity: float
    tokens: int
    token_accuracy: float
    intervals: dict[str, list[float] | None]
    base: dict[str, Any]  # With `compare`.
    forgetting: dict[str, Any]  # With `forgetting`.
    # For a model with classes:
    accuracy: float
    macro_f1: float
    calibration_error: float
    automated_at_95: float
    automated_at_99: float
    classes: dict[str, dict[str, float]]
    confusion_matrix: list[dict[str, Any]]
    # With `generate`:
    exact_match: float
    rouge_l: float
    json_valid: float
    stop_rate: float
    choice_accuracy: float
    confusions: dict[str, list[dict[str, Any]]]
    confusions_left_out: dict[str, int]
    fields_left_out: int
    # With `prompt`:
    answer: str
    stopped: bool
    base_answer: str


class Predicted(Result):
    """The answered file. It is path-like, and stands for that."""

    output: str
    rows: int
    errors: int  # Rows without a whole answer.
    first_error: str | None
    failed_requests: int  # Those among them that an endpoint may yet answer.

    def __fspath__(self) -> str:
        return self.output


class Audited(Result):
    output: str
    rows: int
    suspects: list[dict[str, str]]  # The first few, each with `place`, `prompt`, `reference`, `reason`, `suggestion`.


class Served(Result):
    url: str
    model: str  # Its name in requests.
    engine: str


class Conversation(list[dict[str, Any]]):
    """A chat's turns. Each has `user`, `answer` and `stopped`; with `compare`, also `base_answer`."""


class Exported(Result):
    gguf: str
    modelfile: str | None
    no_modelfile: str | None  # Why there is none.
    quantization: str
    size: int
    check: dict[str, Any] | None  # What running it in llama.cpp showed.
    limits: list[str]  # What a client has to know.
    mmproj: str  # The vision tower, if the model was trained on images.
    vision_options: list[str]  # With it: what else llama-server needs for images.
    hub_url: str  # With `push_to_hub`.


class Preview(Result):
    examples: list[dict[str, Any]]  # Each has `input_ids` and `labels`; a pair has two such, `chosen` and `rejected`.
    counts: Mapping[str, Mapping[str, Any]]


class Verification(Result):
    ok: bool
    differences: list[str]
    status: str
    step: int
    checks: dict[str, list[str]]
    # With `replay`:
    replayed_steps: int
    environment: list[str]


class Diagnosis(Result):
    ok: bool
    checks: list[dict[str, Any]]
    packages: dict[str, str]
    image: str | None
    cpu: str
