"""Is what the run is about to deliver a trained model: neither its base over again, nor ruined?"""

import math
from pathlib import Path

import numpy as np
import torch

from trainer import console
from trainer.engine.job import Job
from trainer.errors import TrainingError
from trainer.model import tensor_files
from trainer.model.source import ModelSource

SAMPLE_SIZE = 8
RUINOUS_GROWTH = 100  # Of a matrix's norm. Fine-tuning moves it by a few percent.
START_AGAIN = "then start again with --overwrite."


def sample(job: Job) -> np.ndarray:
    """A few examples from all over the run. Having trained on them, a model should do no worse there than its base."""
    steps = np.linspace(1, min(job.sampler.steps, job.sampler.steps_per_epoch), SAMPLE_SIZE).round().astype(int)
    batches = (job.sampler.examples(int(step)) for step in steps)
    return np.unique([batch[turn % len(batch)] for turn, batch in enumerate(batches)])


def judge_loss(job: Job, before: float | None, after: float) -> None:
    """`before` is unknown for a run that version 1.0 started. No base is worse than guessing, so that stands in."""
    reference = math.log(len(job.tokenizer)) if before is None else before
    change = f"went from {before:.4g} to {after:.4g}" if before is not None else f"is {after:.4g}"
    if not after <= max(2 * reference, reference + 1):
        raise _ruined(job, f"its loss on examples that it trained on {change}")
    if after > 1.1 * reference + 0.1:
        console.notice(
            f"Training made the model worse: its loss on examples that it trained on {change}. "
            f"--learning_rate {job.settings.learning_rate:g} is probably too high."
        )


def _ruined(job: Job, evidence: str) -> TrainingError:
    return TrainingError(
        f"Training diverged and ruined the model, so it is not delivered: {evidence}. "
        f"Lower --learning_rate ({job.settings.learning_rate:g}), {START_AGAIN}"
    )


def judge_weights(job: Job, folder: Path, prefix: str) -> None:
    """Compare the full weights in `folder` with the base's, as far as the first matrix that differs."""
    base = _tensors(job.source, prefix)
    compared = differing = 0
    for name, tensor in _tensors(ModelSource(str(folder.absolute())), prefix).items():
        if name not in base or tensor.ndim == 0 or tensor.shape[1:] != base[name].shape[1:]:
            continue
        original = base[name].to(tensor.dtype)
        trained = tensor[: len(original)]  # Added tokens make the embeddings longer.
        compared += 1
        if not torch.equal(trained, original):
            differing += 1
            if tensor.ndim > 1 and (norm := _norm(original)):
                if (growth := _norm(trained) / norm) > RUINOUS_GROWTH:
                    raise _ruined(job, f"{name} is {growth:.3g} times as large as in the base")
                return
    if not differing and (compared or not job.settings.learning_rate):
        raise TrainingError(
            "The trained weights equal the base's, so they are not delivered. The learning rate was zero at every "
            "step, fp16 skipped them all, or the updates vanish when rounded to the saved type. Raise "
            f"--learning_rate ({job.settings.learning_rate:g}) or train for longer, {START_AGAIN}"
        )


def _tensors(source: ModelSource, prefix: str) -> dict[str, torch.Tensor]:
    """Some bases are stored without the `prefix` that their model class adds to each name."""
    stored = (item for path in source.weight_files() for item in tensor_files.read(path).items())
    return {name.removeprefix(f"{prefix}."): tensor for name, tensor in stored}


def _norm(tensor: torch.Tensor) -> float:
    pieces = tensor.reshape(-1).split(tensor_files.ELEMENTS_AT_ONCE)
    return math.hypot(*(float(piece.double().norm()) for piece in pieces))
