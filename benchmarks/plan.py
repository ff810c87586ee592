"""The memory that `--dry_run` plans, beside the peak that the same command then reaches."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import common, tiny, workloads

ENTRYPOINT = Path(__file__).resolve().parent.parent / "entrypoint.py"
COMMANDS = (["sft"], ["lora"], ["int8"], ["dyntrain", "--quantize", "--reshuffle_steps=1"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=common.SMALL_MODEL)
    model, chance = parser.parse_args().model, random.Random(0)
    rows = [
        {"prompt": workloads.prose(chance, 30), "completion": workloads.prose(chance, chance.randint(50, 250))}
        for _ in range(16)
    ]
    table = [("Command", "Planned", "Measured", "Error")]
    for command in COMMANDS:
        with tempfile.TemporaryDirectory() as folder:
            data = tiny.write_rows(Path(folder, "rows.jsonl"), rows)
            flags = [
                f"--model={model}",
                f"--data={data}",
                "--global_batch_size=4",
                "--max_steps=4",
                f"--output_dir={folder}/run",
            ]
            subprocess.run([sys.executable, ENTRYPOINT, *command, *flags], check=True, capture_output=True)
            record = json.loads(Path(folder, "run", "run.json").read_text())
        uses = record["plan"]["memory"]
        # torch counts a GPU's tensors, but not the CUDA context beside them.
        planned = sum(uses.values()) - uses["libraries"] * (record["plan"]["device"] == "cuda")
        measured = record["starts"][-1]["peak_memory"]
        table.append(
            (command[0], f"{planned / 1e9:.2f} GB", f"{measured / 1e9:.2f} GB", f"{planned / measured - 1:+.0%}")
        )
    print(common.hardware())
    common.show(table)


if __name__ == "__main__":
    main()
