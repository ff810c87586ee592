"""Training on images: speed beside `SFTTrainer`, and memory with ten times the images."""

import argparse
import contextlib
import io
import os
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks import common, contenders, tiny, vision_families
from trainer.data.images import shapes

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
EDGE = 512  # One tile of the model's own size.
EPOCHS = 3
BATCH = 8
EXAMPLES = 16
QUESTIONS = {
    "What does the picture show?": "It shows a {colour} {shape} on a plain background.",
    "Which colour is the shape?": "The shape is {colour}.",
    "Which shape is it?": "It is a {shape}.",
    "How many shapes are there?": "There is one, a {shape}.",
}


def draw_rows(folder: Path, questions: int) -> list[dict[str, str]]:
    rng = random.Random(0)
    rows = []
    for number in range(EXAMPLES // questions):
        drawn = {"colour": rng.choice(list(shapes.COLOURS)), "shape": rng.choice(list(shapes.SIDES))}
        path = folder / f"{number}.png"
        shapes.draw(drawn["colour"], drawn["shape"], rng).save(path)
        for question, answer in list(QUESTIONS.items())[:questions]:
            rows.append({"image": str(path), "prompt": question, "completion": answer.format(**drawn)})
    return rows


def ours(model: str, folder: Path, rows: list[dict[str, str]]) -> float:
    """From an empty cache. The time includes loading the tower."""
    flags = {"model": model, "data": tiny.write_rows(folder / "rows.jsonl", rows), "max_pixels": EDGE**2}
    flags |= {"lora_r": contenders.RANK, "num_train_epochs": EPOCHS, "global_batch_size": BATCH}
    learner = common.learner("lora", flags)
    return sum(step["seconds"] for step in contenders.our_steps(learner, learner.spec.sampler.steps))


def sft_trainer(model: str, rows: list[dict[str, str]], batch_size: int, epochs: int) -> float:
    """With the same adapter, a frozen tower, and no recomputation."""
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForImageTextToText, AutoProcessor
    from trl import SFTConfig, SFTTrainer

    def example(row: dict[str, str]) -> dict[str, Any]:
        prompt = [{"role": "user", "content": row["prompt"]}]
        completion = [{"role": "assistant", "content": row["completion"]}]
        return {"images": [Image.open(row["image"])], "prompt": prompt, "completion": completion}

    processor = AutoProcessor.from_pretrained(model, size={"longest_edge": EDGE})
    network = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    adapter = LoraConfig(r=contenders.RANK, target_modules=r".*text_model.*_proj", task_type="CAUSAL_LM")
    fixed = {"bf16": torch.cuda.is_available(), "save_strategy": "no", "report_to": [], "max_length": None}
    fixed |= {"activation_checkpointing": False, "num_train_epochs": epochs, "per_device_train_batch_size": batch_size}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        config = SFTConfig(folder, gradient_accumulation_steps=BATCH // batch_size, **fixed)
        data = Dataset.from_list(list(map(example, rows)))
        trainer = SFTTrainer(network, config, train_dataset=data, processing_class=processor, peft_config=adapter)
        started = time.perf_counter()
        trainer.train()
    return time.perf_counter() - started


def compare_speed(model: str, batch_sizes: list[int]) -> None:
    with tempfile.TemporaryDirectory() as name:
        one_step = draw_rows(Path(name), 1)[:BATCH]
        best = min(batch_sizes, key=lambda size: common.isolated(sft_trainer, model, one_step, size, 1))
    table = [("Questions an image", "tunecrate", f"SFTTrainer, batches of {best}", "Ratio")]
    for questions in (1, len(QUESTIONS)):
        with tempfile.TemporaryDirectory() as name:
            rows = draw_rows(Path(name), questions)
            os.environ["TUNECRATE_CACHE"] = str(Path(name, "cache"))
            seconds = common.isolated(ours, model, Path(name), rows, tuned=True)
            theirs = common.isolated(sft_trainer, model, rows, best, EPOCHS)
        table.append((str(questions), f"{seconds:.1f} s", f"{theirs:.1f} s", f"{theirs / seconds:.1f}×"))
    common.show(table)


def _peak_of_a_run(model: Path, data: Path, folder: Path) -> int:
    common.tunecrate("lora", model=model, data=data, cache_dir=folder / "cache", output_dir=folder / "run")
    return common.peak_memory()


def _write_photos(folder: Path, count: int, in_parquet: bool) -> Path:
    """Noise, which takes 0.5 MB as a JPEG and 2.4 MB decoded."""
    import pyarrow
    from pyarrow import parquet

    rows = []
    for number in range(count):
        path = folder / f"{number}.jpg"
        Image.fromarray(np.random.default_rng(number).integers(0, 256, (768, 1024, 3), np.uint8)).save(path)
        rows.append({"image": path.read_bytes() if in_parquet else path.name, "label": tiny.WORDS[number % 4]})
    if not in_parquet:
        return tiny.write_rows(folder / "rows.jsonl", rows)
    parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "rows.parquet", row_group_size=50)
    return folder / "rows.parquet"


def compare_memory(counts: tuple[int, int]) -> None:
    """With a tiny model, so that the images are what shows."""
    table = [("Images in", *(f"{count:,}" for count in counts))]
    for in_parquet in (False, True):
        peaks = []
        for count in counts:
            with tempfile.TemporaryDirectory() as name:
                model = common.isolated(vision_families.save, Path(name, "model"), "SmolVLM")
                data = common.isolated(_write_photos, Path(name), count, in_parquet)
                peaks.append(common.isolated(_peak_of_a_run, model, data, Path(name), tuned=True))
        table.append(("Parquet" if in_parquet else "Files", *(f"{peak / 1e6:,.0f} MB" for peak in peaks)))
    common.show(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("speed", "memory"))
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--batch_sizes", type=int, nargs="+", default=[1, 2, 8], help="that SFTTrainer tries")
    parser.add_argument("--images", type=int, default=100)
    options = parser.parse_args()
    if options.what == "speed":
        compare_speed(options.model, options.batch_sizes)
    else:
        compare_memory((options.images, 10 * options.images))


if __name__ == "__main__":
    main()
