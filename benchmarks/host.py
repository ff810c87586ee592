"""The host's time for one micro-batch of 28 blocks. Their widths are so small that the arithmetic takes none."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import common, tiny
from trainer.data.store.examples import Tokens

WAYS: dict[str, dict[str, Any]] = {
    "LoRA": {},
    "LoRA, transformers' and peft's layers": {"fused_layers": False},
    "DoRA": {"use_dora": True},
    "DoRA, transformers' and peft's layers": {"use_dora": True, "fused_layers": False},
}


def milliseconds(flags: dict[str, Any], repeats: int) -> float:
    """Forward and backward, for one example of 16 tokens."""
    learner = common.learner("lora", flags | {"lora_r": 4})
    example = Tokens(np.arange(10, 26, dtype=np.int32), np.arange(16) > 0)
    times = []
    with learner.method.accumulating():
        for _ in range(repeats):
            started = time.perf_counter()
            learner.runner.summed_loss([example]).backward()
            times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=20)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = tiny.save_model(folder / "model", "qwen3", num_hidden_layers=28)
        given = {"model": model, "data": tiny.write_rows(folder / "chats.jsonl", tiny.chats(4)), "cache_dir": folder}
        rows = [(way, f"{milliseconds(given | flags, options.repeats):.0f}") for way, flags in WAYS.items()]
    common.show([("28 blocks", "Milliseconds a micro-batch"), *rows])


if __name__ == "__main__":
    main()
