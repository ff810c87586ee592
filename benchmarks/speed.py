"""tunecrate beside SFTTrainer and a plain loop: one LoRA step of 16 examples, on the same tokens."""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import common, contenders, workloads
from benchmarks.contenders import Row

Runs = dict[str, list[dict[str, float]]]
EXAMPLES, SEARCH_EXAMPLES = 16, 2
UNCHECKPOINTED = {"activation_checkpointing": False}
SEARCHED = [
    {**UNCHECKPOINTED, "per_device_train_batch_size": 1},
    {**UNCHECKPOINTED, "per_device_train_batch_size": 2},
    {**UNCHECKPOINTED, "per_device_train_batch_size": 2, "padding_free": True, "max_length": None},
]
OFF: dict[str, Any] = {"share_prefixes": False, "fused_layers": False}
TECHNIQUES: dict[str, tuple[dict[str, Any], bool]] = {
    "logits only at labels, one example at a time": (OFF | {"per_device_train_batch_size": 1}, False),
    "+ flat rows": (OFF, False),
    "+ tuned allocator": (OFF, True),
    "+ lean layers": ({"share_prefixes": False}, True),
}


def product_rate() -> float:
    """The best of several large matrix products, in operations per second."""
    import torch

    on_gpu = torch.cuda.is_available()
    size = 8192 if on_gpu else 2048
    matrix = torch.randn(
        size, size, dtype=torch.bfloat16 if on_gpu else torch.float32, device="cuda" if on_gpu else "cpu"
    )
    times = []
    for _ in range(10):
        started = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)


def needed_operations(config: Any, rows: list[Row], computed: float) -> float:
    """Forward and backward, for `computed` tokens: frozen products, adapter products, attention, and the head."""
    hidden, inner = config.hidden_size, config.intermediate_size
    keys = hidden * config.num_key_value_heads // config.num_attention_heads
    shapes = [(hidden, hidden)] * 2 + [(hidden, keys)] * 2 + [(hidden, inner)] * 3
    per_token = sum(4 * rows_ * columns + 6 * contenders.RANK * (rows_ + columns) for rows_, columns in shapes)
    lengths = [len(row["input_ids"]) for row in rows]
    attention = 6 * hidden * sum(length**2 for length in lengths) / sum(lengths)
    labels = sum(label != -100 for row in rows for label in row["labels"])
    return config.num_hidden_layers * computed * (per_token + attention) + 4 * labels * hidden * config.vocab_size


def tokens_of(model: str, flags: dict[str, Any]) -> list[Row]:
    return [
        json.loads(line) for line in common.tunecrate("preview", model=model, json=True, limit=0, **flags).splitlines()
    ]


def measure(name: str, options: argparse.Namespace, rows: list[Row], flags: dict[str, Any]) -> tuple[Runs, float]:
    """Each way keeps a process of its own, and they take turns, so that a drifting machine treats them alike."""
    model = options.model
    tried = common.isolated(contenders.sft_trainer, model, rows[:SEARCH_EXAMPLES], SEARCHED + SEARCHED[::-1])
    seconds = [first["seconds"] + second["seconds"] for first, second in zip(tried, reversed(tried), strict=True)]
    fastest = SEARCHED[seconds.index(min(seconds))]
    print(f"SFTTrainer's fastest setting on {name}: {fastest}\n", flush=True)
    runs: Runs = {way: [] for way in ("SFTTrainer, fastest", "plain loop", "tunecrate")}
    rates = []
    with common.worker() as trl, common.worker() as plain, common.worker(tuned=True) as ours:
        for _ in range(options.rounds):
            runs["SFTTrainer, fastest"] += trl(contenders.sft_trainer, model, rows, [fastest])
            runs["plain loop"].append(plain(contenders.plain_loop, model, rows))
            runs["tunecrate"].append(ours(contenders.ours, model, flags))
            rates.append(plain(product_rate))
    if name in options.defaults:
        runs["SFTTrainer, defaults"] = common.isolated(contenders.sft_trainer, model, rows, [{}])
    for technique, (changes, tuned) in TECHNIQUES.items() if name in options.techniques else ():
        runs[technique] = [common.isolated(contenders.ours, model, flags | changes, tuned, tuned=tuned)]
    return runs, statistics.median(rates)


def compare(name: str, options: argparse.Namespace, folder: Path) -> None:
    from transformers import AutoConfig, AutoTokenizer

    model, tokenizer = options.model, AutoTokenizer.from_pretrained(options.model)
    flags = workloads.write(name, getattr(options, name), EXAMPLES, tokenizer, folder)
    rows = tokens_of(model, flags)
    runs, rate = measure(name, options, rows, flags | {"global_batch_size": EXAMPLES})
    tokens, config = sum(len(row["input_ids"]) for row in rows), AutoConfig.from_pretrained(model)
    times = {way: statistics.median(run["seconds"] for run in found) for way, found in runs.items()}
    table = [(f"{name}: {tokens:,} tokens", "Tokens/s", "Speed", "Peak memory", f"Of {rate / 1e9:.0f} GFLOP/s", "Loss")]
    for way, (first, *_) in runs.items():
        share = needed_operations(config, rows, first.get("computed_tokens", tokens)) / times[way] / rate
        speed, memory = times["SFTTrainer, fastest"] / times[way], first["memory"] / 1e9
        table.append(
            (
                way,
                f"{tokens / times[way]:.0f}",
                f"{speed:.2f}×",
                f"{memory:.2f} GB",
                f"{share:.0%}",
                f"{first['loss']:.4f}",
            )
        )
    common.show(table)
    for examples in (2, 20) if name in options.scaling else ():
        flags = workloads.write(name, getattr(options, name), examples, tokenizer, folder)
        step = common.isolated(contenders.ours, model, flags | {"global_batch_size": examples}, tuned=True)
        speed = sum(len(row["input_ids"]) for row in tokens_of(model, flags)) / step["seconds"]
        print(f"A step of {examples} examples: {speed:.0f} tokens/s, {step['memory'] / 1e9:.2f} GB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=f"{common.SMALL_MODEL}-Instruct", help="a Llama-shaped model")
    parser.add_argument("--chats", type=Path, help="JSON list of instruction/input/output rows")
    parser.add_argument("--shared", type=Path, help="JSON Lines of question/answer rows, in GSM8K's form")
    parser.add_argument("--text", type=Path, help="a plain text file")
    parser.add_argument("--rounds", type=int, default=3)
    parts = {"only": workloads.NAMES, "defaults": workloads.NAMES, "techniques": ["chats"], "scaling": ["text"]}
    for flag, default in parts.items():
        parser.add_argument(f"--{flag}", nargs="*", choices=workloads.NAMES, default=default, metavar="WORKLOAD")
    options = parser.parse_args()
    print(f"{common.isolated(common.hardware)}\n", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for name in options.only:
            compare(name, options, Path(folder))


if __name__ == "__main__":
    main()
