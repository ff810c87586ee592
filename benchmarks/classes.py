"""Classification from end to end, on a CSV file with the columns `text` and `category`, such as banking77's.

The runs stay in `--work`, so the same command goes on after a stop.
"""

import argparse
import csv
import json
import random
import signal
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import openpyxl

from benchmarks import common
from trainer.inference import calibration

Rows = list[tuple[str, str]]
MODEL = f"{common.SMALL_MODEL}-Instruct"
TRAINED = 20  # Rows of each class.
TESTED = 13
AUDITED_CLASSES = 10
AUDITED = 60
WRONG_SHARE = 0.05
PREDICTED = 1000


def _by_class(path: Path) -> dict[str, Rows]:
    with path.open(newline="", encoding="utf-8") as file:
        rows = [(row["text"], row["category"]) for row in csv.DictReader(file)]
    random.Random(0).shuffle(rows)
    by_class = defaultdict(list)
    for row in rows:
        by_class[row[1]].append(row)
    return by_class


def _shuffled(groups: list[Rows], part: slice) -> Rows:
    rows = [row for group in groups for row in group[part]]
    random.Random(1).shuffle(rows)
    return rows


def _write(path: Path, rows: Rows) -> Path:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("text", "category"), *rows])
    return path


def _command(*words: object) -> list[str]:
    return [sys.executable, str(Path(__file__).parents[1] / "entrypoint.py"), *map(str, words)]


def _run(*words: object) -> Any:
    return json.loads(subprocess.run(_command(*words, "--json"), stdout=subprocess.PIPE, check=True).stdout)


def _train(run: Path, rows: Rows) -> Path:
    data = _write(run.with_suffix(".csv"), rows)
    _run("train", "--model", MODEL, "--data", data, "--columns", "prompt=text,completion=category", "--output_dir", run)
    return run


def _tf_idf(trained: Rows, tested: Rows) -> tuple[float, float, float]:
    """Logistic regression on words, word pairs and runs of two to five letters."""
    from sklearn import feature_extraction, linear_model, metrics, pipeline

    words = feature_extraction.text.TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    letters = feature_extraction.text.TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    classifier = linear_model.LogisticRegression(C=30, max_iter=200)
    model = pipeline.make_pipeline(pipeline.make_union(words, letters), classifier).fit(*zip(*trained, strict=True))
    texts, expected = zip(*tested, strict=True)
    predicted = model.predict(texts)
    is_right = predicted == np.array(expected)
    error = calibration.expected_error(model.predict_proba(texts).max(1), is_right)
    return is_right.mean(), metrics.f1_score(expected, predicted, average="macro"), error


def quality(groups: list[Rows], work: Path) -> None:
    trained = _shuffled(groups, slice(TRAINED))
    tested = _shuffled(groups, slice(TRAINED, TRAINED + TESTED))
    scores = _run("eval", _train(work / "all", trained), "--data", _write(work / "tested.csv", tested))
    ours = [scores[name] for name in ("accuracy", "macro_f1", "calibration_error")]
    table = [(f"{len(groups)} classes, {len(tested):,} other rows", "Accuracy", "Macro-F1", "Calibration error")]
    for name, (accuracy, f1, error) in {"tunecrate": ours, "TF-IDF": _tf_idf(trained, tested)}.items():
        table.append((name, f"{accuracy:.1%}", f"{f1:.3f}", f"{error:.3f}"))
    common.show(table)


def _noisy_run(groups: list[Rows], work: Path) -> tuple[Path, Rows, dict[int, str]]:
    """The run, its rows, and the right labels of those that were made wrong."""
    rows = _shuffled(groups[:AUDITED_CLASSES], slice(AUDITED))
    labels = sorted({label for _, label in rows})
    rng = random.Random(2)
    right = {index: rows[index][1] for index in rng.sample(range(len(rows)), round(WRONG_SHARE * len(rows)))}
    for index, label in right.items():
        rows[index] = (rows[index][0], rng.choice([other for other in labels if other != label]))
    return _train(work / "noisy", rows), rows, right


def audit(groups: list[Rows], work: Path) -> None:
    run, rows, right = _noisy_run(groups, work)
    _run("audit", run, "--output", work / "suspects.jsonl")
    first = list(map(json.loads, (work / "suspects.jsonl").read_text().splitlines()))[: len(rows) // 10]
    by_text = {rows[index][0]: label for index, label in right.items()}
    caught = [row for row in first if row["text"] in by_text]
    mended = sum(row["suggestion"] == by_text[row["text"]] for row in caught)
    header = ("Rows", "Made wrong", "Of those, in the first tenth", "With the right suggestion")
    common.show([header, (len(rows), len(right), len(caught), mended)])


def _workbook(path: Path, groups: list[Rows], count: int) -> Path:
    texts = [text for text, _ in _shuffled(groups, slice(None))[:count]]
    book = openpyxl.Workbook()
    for row in [("id", "text"), *enumerate(texts)]:
        book.worksheets[0].append(row)
    book.save(path)
    return path


def _generate(run: Path, workbook: Path, size: int) -> list[str]:
    """What a user would write: the adapter merged, and batches of similar lengths."""
    import torch
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(run / "model", padding_side="left")
    network = AutoPeftModelForCausalLM.from_pretrained(run / "model", dtype=torch.float32).merge_and_unload()
    texts = [text for _, text in openpyxl.load_workbook(workbook).worksheets[0].iter_rows(2, values_only=True)]
    order = sorted(range(len(texts)), key=lambda index: len(tokenizer(texts[index])["input_ids"]))
    answers: dict[int, str] = {}
    for start in range(0, len(order), size):
        chats = [[{"role": "user", "content": texts[index]}] for index in order[start : start + size]]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        output = network.generate(**inputs, max_new_tokens=24, do_sample=False)[:, inputs["input_ids"].shape[1] :]
        answers.update(zip(order[start:], tokenizer.batch_decode(output, skip_special_tokens=True), strict=False))
    return [answers[index] for index in range(len(texts))]


def _predict(run: Path, workbook: Path, output: Path, kills: int = 0) -> tuple[float, int, list[tuple[Any, ...]]]:
    """Seconds, the peak of resident memory, and the rows."""
    import psutil

    output.unlink(missing_ok=True)
    command = _command("predict", run, "--data", workbook, "--output", output)
    for kill in range(kills):
        process = subprocess.Popen(command)
        while len(list(output.parent.glob(".*/*.answers"))) <= kill:
            time.sleep(0.05)
        time.sleep(1)
        process.send_signal(signal.SIGKILL)
        process.wait()
    started = time.perf_counter()
    watched = psutil.Popen(command, stdout=subprocess.DEVNULL)
    peak = 0
    while watched.poll() is None:
        peak = max(peak, watched.memory_info().rss)
        time.sleep(0.1)
    return time.perf_counter() - started, peak, list(openpyxl.load_workbook(output).worksheets[0].values)[1:]


def speed(groups: list[Rows], work: Path) -> None:
    run = _train(work / "all", _shuffled(groups, slice(TRAINED)))
    workbook = _workbook(work / "new.xlsx", groups, PREDICTED)
    seconds, _, rows = _predict(run, workbook, work / "labelled.xlsx")
    table = [(f"{PREDICTED:,} rows, from the start of the process", "Seconds", "Same answers")]
    table.append(("predict", f"{seconds:.1f}", ""))
    started = time.perf_counter()
    answers = common.isolated(_generate, run, workbook, 64)
    same = sum(answer == row[2] for answer, row in zip(answers, rows, strict=True))
    table.append(("generate, batches of 64", f"{time.perf_counter() - started:.1f}", str(same)))
    common.show(table)


def streaming(groups: list[Rows], work: Path) -> None:
    run = _train(work / "all", _shuffled(groups, slice(TRAINED)))
    workbook = _workbook(work / "new.xlsx", groups, PREDICTED)
    _, peak, rows = _predict(run, workbook, work / "labelled.xlsx")
    *_, resumed = _predict(run, workbook, work / "killed.xlsx", kills=2)
    print(f"Killed twice, {sum(map(tuple.__eq__, rows, resumed)):,} of {len(rows):,} rows are the same.", flush=True)
    _, larger, _ = _predict(run, _workbook(work / "many.xlsx", groups, 10 * PREDICTED), work / "many-labelled.xlsx")
    print(f"Peak memory: {peak / 1e6:,.0f} MB, and {larger / 1e6:,.0f} MB with ten times the rows.")


def main() -> None:
    parts = {part.__name__: part for part in (quality, audit, speed, streaming)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, default=Path("outputs/classes"))
    parser.add_argument("--only", nargs="*", choices=parts, default=list(parts))
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    for name in options.only:
        parts[name](list(_by_class(options.data).values()), options.work.absolute())


if __name__ == "__main__":
    main()
