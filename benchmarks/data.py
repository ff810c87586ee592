"""Time and memory to prepare short chats, as their number grows, beside SFTTrainer's preparation."""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

from benchmarks import common, workloads

MODEL = f"{common.SMALL_MODEL}-Instruct"


def write(path: Path, count: int) -> Path:
    chance = random.Random(0)
    with path.open("w") as file:
        for number in range(count):
            question, answer = (
                f"{number}: {workloads.prose(chance, 15)}",
                workloads.prose(chance, chance.randint(5, 45)),
            )
            turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            file.write(json.dumps({"messages": turns}) + "\n")
    return path


def ours(data: Path, cache: Path) -> tuple[float, int]:
    from transformers import AutoTokenizer

    from trainer.data import dataset
    from trainer.settings.groups import DataSettings

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    before, started = common.status("VmHWM"), time.perf_counter()
    dataset.prepare(tokenizer, DataSettings(data=(str(data),), max_length=1024), str(cache))
    return time.perf_counter() - started, common.status("VmHWM") - before


def sft_trainer(data: Path, cache: Path, processes: int | None) -> tuple[float, int]:
    import datasets
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    model, tokenizer = AutoModelForCausalLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
    config = SFTConfig(str(cache), assistant_only_loss=True, dataset_num_proc=processes, bf16=False, report_to=[])
    before, started = common.status("VmHWM"), time.perf_counter()
    rows = datasets.load_dataset("json", data_files=str(data), split="train", cache_dir=str(cache))
    SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer)
    return time.perf_counter() - started, common.status("VmHWM") - before


def main() -> None:
    from trainer.processes import usable_cores

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--trl-up-to", type=int, default=100_000, help="the most rows to give SFTTrainer")
    options = parser.parse_args()
    table = [("Rows", "Way", "Seconds", "Rows/s", "Memory above start-up")]
    for count in options.rows:
        with tempfile.TemporaryDirectory() as folder:
            data, cache = write(Path(folder, "chats.jsonl"), count), Path(folder)
            ways = {way: common.isolated(ours, data, cache) for way in ("tunecrate", "tunecrate, second start")}
            for processes in (None, usable_cores()) if count <= options.trl_up_to else ():
                found = common.isolated(sft_trainer, data, cache / f"trl-{processes}", processes)
                ways[f"SFTTrainer, dataset_num_proc={processes}"] = found
        for way, (seconds, memory) in ways.items():
            table.append((f"{count:,}", way, f"{seconds:.1f}", f"{count / seconds:,.0f}", f"{memory / 1e6:.0f} MB"))
    print(common.hardware())
    common.show(table)


if __name__ == "__main__":
    main()
