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

EXAMPLES, SEARCH_EXAMPLES = 16, 4
UNCHECKPOINTED = {"activation_checkpointing": False}
SEARCHED = [
    {**UNCHECKPOINTED, "per_device_train_batch_size": 1},
    {**UNCHECKPOINTED, "per_device_train_batch_size": 4},
    {**UNCHECKPOINTED, "per_device_train_batch_size": 4, "padding_free": True, "max_length": None},
]
OFF = {"share_prefixes": False, "fused_layers": False}
TECHNIQUES = {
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


def compare(name: str, options: argparse.Namespace, folder: Path, rate: float) -> None:
    from transformers import AutoConfig, AutoTokenizer

    model, tokenizer = options.model, AutoTokenizer.from_pretrained(options.model)
    flags = workloads.write(name, getattr(options, name), EXAMPLES, tokenizer, folder)
    rows, ours = tokens_of(model, flags), flags | {"global_batch_size": EXAMPLES}
    tried = common.isolated(contenders.sft_trainer, model, rows[:SEARCH_EXAMPLES], SEARCHED)
    fastest = min(zip(SEARCHED, tried, strict=True), key=lambda pair: pair[1]["seconds"])[0]
    runs = {"SFTTrainer, defaults": common.isolated(contenders.sft_trainer, model, rows, [{}])}
    for _ in range(options.rounds):
        runs.setdefault("SFTTrainer, fastest", []).extend(
            common.isolated(contenders.sft_trainer, model, rows, [fastest])
        )
        runs.setdefault("plain loop", []).append(common.isolated(contenders.plain_loop, model, rows))
        runs.setdefault("tunecrate", []).append(common.isolated(contenders.ours, model, ours, tuned=True))
    for technique, (changes, keep_memory) in TECHNIQUES.items() if name in options.techniques else ():
        runs[technique] = [common.isolated(contenders.ours, model, ours | changes, keep_memory, tuned=keep_memory)]
    tokens, config = sum(len(row["input_ids"]) for row in rows), AutoConfig.from_pretrained(model)
    medians = {
        way: {key: statistics.median(run[key] for run in found) for key in found[0]} for way, found in runs.items()
    }
    table = [(f"{name}: {tokens:,} tokens", "Tokens/s", "Against fastest", "Peak memory", "Of product rate", "Loss")]
    for way, median in medians.items():
        seconds = median["seconds"]
        share = needed_operations(config, rows, median.get("computed_tokens", tokens)) / seconds / rate
        speed = f"{medians['SFTTrainer, fastest']['seconds'] / seconds:.2f}×"
        table.append(
            (
                way,
                f"{tokens / seconds:.0f}",
                speed,
                f"{median['memory'] / 1e9:.2f} GB",
                f"{share:.0%}",
                f"{median['loss']:.4f}",
            )
        )
    common.show(table)
    print(f"SFTTrainer's fastest: {fastest}\n", flush=True)
    if name in options.scaling:
        flags = workloads.write(name, getattr(options, name), 10 * EXAMPLES, tokenizer, folder)
        large = common.isolated(contenders.ours, model, flags | {"global_batch_size": 10 * EXAMPLES}, tuned=True)
        speed = sum(len(row["input_ids"]) for row in tokens_of(model, flags)) / large["seconds"]
        print(
            f"With ten times the examples in a step: {speed:.0f} tokens/s, {large['memory'] / 1e9:.2f} GB\n", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=f"{common.SMALL_MODEL}-Instruct", help="a Llama-shaped model")
    parser.add_argument("--chats", type=Path, help="JSON list of instruction/input/output rows")
    parser.add_argument("--shared", type=Path, help="JSON Lines of question/answer rows, in GSM8K's form")
    parser.add_argument("--text", type=Path, help="a plain text file")
    parser.add_argument("--rounds", type=int, default=3)
    for flag, default in (("only", workloads.NAMES), ("techniques", ["chats"]), ("scaling", ["chats"])):
        parser.add_argument(f"--{flag}", nargs="*", choices=workloads.NAMES, default=default, metavar="WORKLOAD")
    options = parser.parse_args()
    rate = common.isolated(product_rate)
    print(f"{common.hardware()}; matrix product: {rate / 1e9:.0f} GFLOP/s\n", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for name in options.only:
            compare(name, options, Path(folder), rate)


if __name__ == "__main__":
    main()
