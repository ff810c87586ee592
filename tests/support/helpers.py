"""Helpers, and the plain torch loop that numbers are checked against."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from benchmarks import families
from trainer.settings.legacy import BY_MODEL_RULES

ROOT = Path(__file__).resolve().parents[2]
VERSION_1_0, VERSION_1_1 = BY_MODEL_RULES[1], BY_MODEL_RULES[2]


def words(*arguments, **flags):
    return [*map(str, arguments), *(f"--{name}={value}" for name, value in flags.items() if value is not None)]


@dataclass
class Outcome:
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def lines(self):
        return [json.loads(line) for line in self.out.splitlines()]


@dataclass
class Run:
    path: Path
    outcome: Outcome | None = None
    again: Callable | None = None

    @property
    def err(self):
        return self.outcome.err

    @property
    def record(self):
        return json.loads((self.path / "run.json").read_text())

    @property
    def sha(self):
        return self.record["weights_sha256"]

    @property
    def lines(self):
        return [json.loads(line) for line in (self.path / "metrics.jsonl").read_text().splitlines()]

    def series(self, name):
        return [line[name] for line in self.lines if name in line]

    @property
    def losses(self):
        return self.series("loss")

    @property
    def weights(self):
        return load_file(next((self.path / "model").glob("*.safetensors")))

    @property
    def checkpoints(self):
        return sorted(int(path.name[5:]) for path in (self.path / "checkpoints").iterdir())

    def assert_same_as(self, other):
        assert self.sha == other.sha
        assert [line | {"seconds": 0} for line in self.lines] == [line | {"seconds": 0} for line in other.lines]

    def wait_for_step(self, step, seconds=120):
        deadline, path = time.monotonic() + seconds, self.path / "metrics.jsonl"
        while not (path.exists() and f'"step": {step},' in path.read_text()):
            assert time.monotonic() < deadline, f"step {step} never came"
            time.sleep(0.005)


def until(condition, seconds=120, pause=0.05):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(pause)


def snapshot(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", **options)


def served(folder, **options):
    """The checkpoint on its own class, in fp32 and with transformers' plainest code."""
    plain = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    return families.own_class(folder).from_pretrained(folder, **plain | options)


def tensors_in(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def summed_loss(network, row):
    logits = network(input_ids=torch.tensor([row["input_ids"]]), use_cache=False).logits[0, :-1].float()
    return torch.nn.functional.cross_entropy(logits, torch.tensor(row["labels"][1:]), reduction="sum")


def mean_loss(network, rows):
    trained = sum(label != -100 for row in rows for label in row["labels"][1:])
    return sum(summed_loss(network, row) for row in rows) / trained


def plain_loop(network, rows, steps, batch=4, rate=1e-2, decay=0.0, loss_of=mean_loss):
    """One example at a time, in file order, with full logits; linear decay and clipping at 1."""
    trained = [value for value in network.parameters() if value.requires_grad]
    groups = [
        {"params": [value for value in trained if (value.ndim > 1) == matrix], "weight_decay": decay * matrix}
        for matrix in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, rate)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
    batches, losses, norms = [rows[start : start + batch] for start in range(0, len(rows), batch)], [], []
    network.train()
    for step in range(steps):
        loss = loss_of(network, batches[step % len(batches)])
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(trained, 1.0).item())
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return losses, norms
