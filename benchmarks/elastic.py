"""What `--elastic` adds to a step, on one worker and on two."""

import json
import statistics
import tempfile
from pathlib import Path

from benchmarks import common, forked, servers, tiny

ROUNDS, STEPS = 2, 4
USUAL, SMALL = (144, 1024), (16, 160)  # Chats in a step, and tokens in a micro-batch.
CASES = [("lora", 1, USUAL), ("lora", 2, USUAL), ("sft", 2, USUAL), ("lora", 1, SMALL), ("lora", 2, SMALL)]


def step_seconds(folder: Path, command: str, workers: int, size: tuple[int, int], elastic: bool) -> list[float]:
    """Without the first step, which grows the heap."""
    data = tiny.write_rows(folder / "rows.jsonl", tiny.chats(size[0]))
    flags = {"model": f"{common.SMALL_MODEL}-Instruct", "data": data, "max_steps": STEPS, "logging_steps": 1}
    flags |= {"global_batch_size": size[0], "micro_batch_tokens": size[1]}
    flags |= {"output_dir": folder / "run", "overwrite": True, "elastic": elastic}
    argv = [command, *(f"--{name}={value}" for name, value in flags.items())]
    forked.run_ranks(argv, folder / "log", servers.free_port(), size=workers)
    lines = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines())
    return [line["seconds"] for line in lines if "loss" in line][1:]


def main() -> None:
    table = [("Seconds a step", "Without", "With `--elastic`", "Cost")]
    for command, workers, size in CASES:
        found: dict[bool, list[float]] = {False: [], True: []}
        with tempfile.TemporaryDirectory() as folder:
            for elastic in [False, True] * ROUNDS:
                found[elastic] += step_seconds(Path(folder), command, workers, size, elastic)
        plain, ordered = map(statistics.median, found.values())
        shown = (f"{statistics.median(own):.2f} [{min(own):.2f}, {max(own):.2f}]" for own in found.values())
        case = f"`{command}` on {workers}, {size[0]} chats in micro-batches of {size[1]:,} tokens"
        table.append((case, *shown, f"{ordered / plain - 1:+.0%}"))  # type: ignore[arg-type]
    print(common.hardware())
    common.show(table)


if __name__ == "__main__":
    main()
