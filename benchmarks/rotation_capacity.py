"""`dyntrain` against `lora` on more made-up facts than the adapter can hold, in equal memory and equal time.

The base is a tiny Llama that has first learned other facts of the same form. Both methods have gradients and optimizer
state for about as many parameters.
"""

import argparse
import itertools
import json
import random
import statistics
import string
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import common, tiny

SIZES: dict[str, Any] = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "head_dim": 16}
TEMPLATE = "{% for message in messages %}{{ message.content }}<|end|>{% endfor %}"
BATCH = 128
FLAGS: dict[str, dict[str, Any]] = {"dyntrain": {"max_instant_params": 0.025}, "lora": {"lora_r": 6, "lora_dropout": 0}}
RATES = {"dyntrain": [2.5e-3, 5e-3, 1e-2], "lora": [2e-3, 5e-3, 1e-2]}
SEEDS = (1, 2, 3)


class Outcome(NamedTuple):
    loss: float
    recalled: float
    seconds: float  # Of the processor.


def _write_facts(folder: Path, count: int) -> tuple[Path, Path]:
    """The base's facts and the new ones. Each maps three capital letters to three random ones."""
    rng = random.Random(0)
    names = list(map("".join, itertools.product(string.ascii_uppercase, repeat=3)))
    rows = [{"prompt": name, "completion": rng.choice(names)} for name in rng.sample(names, 2 * count)]
    return tiny.write_rows(folder / "old.jsonl", rows[:count]), tiny.write_rows(folder / "new.jsonl", rows[count:])


def _train(command: str, flags: dict[str, Any]) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        started = time.process_time()
        common.tunecrate(command, output_dir=f"{folder}/run", **flags | FLAGS[command])
        seconds = time.process_time() - started
        scoring = {"data": flags["data"], "generate": True, "max_new_tokens": 5, "output_dir": f"{folder}/eval"}
        scores = json.loads(common.tunecrate("eval", model=f"{folder}/run", json=True, **scoring))
    return Outcome(scores["loss"], scores["exact_match"], seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--facts", type=int, default=2000)
    parser.add_argument("--steps", type=int, default=1000, help="of dyntrain; lora gets as many as take the same time")
    for command, rates in RATES.items():
        parser.add_argument(f"--{command}", type=float, nargs="*", default=rates, metavar="RATE")
    options = parser.parse_args()
    table = [("Command", "Best rate", "Steps", "Seconds", "Loss", "Facts recalled, by seed")]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        old, new = _write_facts(folder, options.facts)
        start = tiny.save_model(folder / "random", template=TEMPLATE, num_key_value_heads=4, **SIZES)
        shared: dict[str, Any] = {"global_batch_size": BATCH, "micro_batch_tokens": 2048}
        pretraining = {"model": start, "data": old, "learning_rate": 5e-3, "max_steps": options.steps}
        common.tunecrate("sft", output_dir=folder / "base", **shared | pretraining)
        shared |= {"model": folder / "base" / "model", "data": new}
        trial = shared | {"max_steps": options.steps // 5, "learning_rate": 5e-3}
        pace = {command: _train(command, trial).seconds for command in FLAGS}
        for command in FLAGS:
            flags = shared | {"max_steps": round(options.steps * pace["dyntrain"] / pace[command])}
            tried = {}
            for rate in getattr(options, command):
                tried[rate] = _train(command, flags | {"learning_rate": rate, "seed": SEEDS[0]})
                print(f"{command} at {rate:g}: {tried[rate]}", flush=True)
            rate = min(tried, key=tried.__getitem__)
            runs = [tried[rate], *(_train(command, flags | {"learning_rate": rate, "seed": s}) for s in SEEDS[1:])]
            loss, _, seconds = map(statistics.mean, zip(*runs, strict=True))
            recalled = ", ".join(f"{run.recalled:.1%}" for run in runs)
            table.append((command, f"{rate:g}", str(flags["max_steps"]), f"{seconds:.0f}", f"{loss:.3f}", recalled))
    common.show(table)


if __name__ == "__main__":
    main()
