"""The memory that `--dry_run` plans, beside the peak that the same command then reaches."""

import argparse
import itertools
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import common, tiny, workloads

ENTRYPOINT = Path(__file__).resolve().parent.parent / "entrypoint.py"
COMMANDS = {"sft": [], "lora": [], "int8": [], "dyntrain": ["--quantize", "--reshuffle_steps=1"]}
BATCHES = (4, 8)  # On a CPU, one micro-batch a step and two.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=common.SMALL_MODEL)
    parser.add_argument("--only", nargs="+", choices=COMMANDS, default=COMMANDS)
    options, rng = parser.parse_args(), random.Random(0)
    rows = [
        {"prompt": workloads.prose(rng, 30), "completion": workloads.prose(rng, rng.randint(50, 250))}
        for _ in range(16)
    ]
    table: list[tuple[str, ...]] = [("Command", "Examples a step", "Planned", "Measured", "Error")]
    for command, batch in itertools.product(options.only, BATCHES):
        with tempfile.TemporaryDirectory() as folder:
            data = tiny.write_rows(Path(folder, "rows.jsonl"), rows)
            flags = [f"--model={options.model}", f"--data={data}", f"--output_dir={folder}/run"]
            flags += [f"--global_batch_size={batch}", "--num_train_epochs=1"]
            subprocess.run(
                [sys.executable, ENTRYPOINT, command, *COMMANDS[command], *flags], check=True, capture_output=True
            )
            record = json.loads(Path(folder, "run", "run.json").read_text())
        uses = record["plan"]["memory"]
        # torch counts a GPU's tensors, but not the CUDA context beside them.
        planned = sum(uses.values()) - uses["libraries"] * (record["plan"]["device"] == "cuda")
        measured = record["starts"][-1]["peak_memory"]
        sizes = (f"{size / 1e9:.2f} GB" for size in (planned, measured))
        table.append((command, str(batch), *sizes, f"{planned / measured - 1:+.0%}"))
    print(common.hardware())
    common.show(table)


if __name__ == "__main__":
    main()
