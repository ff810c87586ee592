"""What `--elastic` adds to a step, on one worker and on two."""

import json
import statistics
import tempfile
from pathlib import Path

from benchmarks import common, forked, servers, tiny

ROUNDS, STEPS = 2, 3


def step_seconds(folder: Path, command: str, workers: int, elastic: bool) -> list[float]:
    """Without the first step, which grows the heap."""
    flags = {"model": f"{common.SMALL_MODEL}-Instruct", "data": tiny.write_rows(folder / "rows.jsonl", tiny.chats(16))}
    flags |= {"max_steps": STEPS, "global_batch_size": 16, "micro_batch_tokens": 160, "logging_steps": 1}
    flags |= {"output_dir": folder / "run", "overwrite": True, "elastic": elastic}
    argv = [command, *(f"--{name}={value}" for name, value in flags.items())]
    forked.run_ranks(argv, folder / "log", servers.free_port(), size=workers)
    lines = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines())
    return [line["seconds"] for line in lines if "loss" in line][1:]


def main() -> None:
    table = [("Seconds a step", "Without", "With `--elastic`", "Cost")]
    for command, workers in (("lora", 1), ("lora", 2), ("sft", 2)):
        found: dict[bool, list[float]] = {False: [], True: []}
        with tempfile.TemporaryDirectory() as folder:
            for elastic in [False, True] * ROUNDS:
                found[elastic] += step_seconds(Path(folder), command, workers, elastic)
        plain, ordered = map(statistics.median, found.values())
        shown = (f"{statistics.median(own):.2f} [{min(own):.2f}, {max(own):.2f}]" for own in found.values())
        table.append((f"`{command}` on {workers}", *shown, f"{ordered / plain - 1:+.0%}"))  # type: ignore[arg-type]
    print(common.hardware())
    common.show(table)


if __name__ == "__main__":
    main()
