"""The three workloads of the speed benchmark, from public files where those are given and made up otherwise."""

import json
import random
from pathlib import Path
from typing import Any

from benchmarks.tiny import write_rows

NAMES = ("chats", "shared", "text")
BLOCK = 256
SHARED_TOKENS = 300
WORDS = [
    "the",
    "of",
    "a",
    "to",
    "in",
    "is",
    "that",
    "for",
    "it",
    "as",
    "with",
    "on",
    "by",
    "river",
    "market",
    "number",
    "garden",
    "train",
    "letter",
    "price",
    "winter",
    "friend",
]


def prose(rng: random.Random, words: int) -> str:
    return " ".join(rng.choices(WORDS, k=words)).capitalize() + "."


def write(name: str, source: Path | None, examples: int, tokenizer: Any, folder: Path) -> dict[str, Any]:
    """Writes `examples` examples, and returns the settings that read them."""
    rng, path = random.Random(0), folder / f"{name}-{examples}.jsonl"
    if name == "text":
        text = source.read_text()[: examples * BLOCK * 8] if source else prose(rng, examples * BLOCK)
        ids = tokenizer(text)["input_ids"][: examples * BLOCK - 2]
        return {"data": write_rows(path, [{"text": tokenizer.decode(ids)}]), "max_length": BLOCK}
    if name == "chats":
        made_up = [{"instruction": prose(rng, 20), "output": prose(rng, rng.randint(10, 300))} for _ in range(examples)]
        return {"data": write_rows(path, json.loads(source.read_text())[:examples] if source else made_up)}
    made_up = [
        {"question": prose(rng, rng.randint(30, 80)), "answer": f"{prose(rng, 90)} #### 42"}
        for _ in range(examples + 8)
    ]
    rows = [json.loads(line) for line in source.read_text().splitlines()] if source else made_up
    worked = "\n\n".join(f"{row['question']}\n{row['answer']}" for row in rows[-8:])
    system = tokenizer.decode(tokenizer(worked)["input_ids"][:SHARED_TOKENS])
    pairs = [
        {"system": system, "question": row["question"], "answer": row["answer"].split("####")[-1].strip()}
        for row in rows
    ]
    return {"data": write_rows(path, pairs[:examples])}
