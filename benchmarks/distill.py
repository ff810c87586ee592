"""`distill`: what each way of learning gains, a prompt that moves into an adapter, and the speed beside TRL."""

import argparse
import contextlib
import io
import json
import os
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import common, contenders, tiny

TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
STUDENT = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH = 8
EPOCHS = 3
MOST_TOKENS = 64
WAYS: dict[str, dict[str, Any]] = {"text": {"teacher_top_k": 0}, "top-20": {}, "on-policy": {"on_policy": True}}
OPENING = "Ahoy!"
EXAMPLES = {
    "What is the capital of France?": "The capital of France is Paris.",
    "Name a fruit that is yellow.": "A banana is yellow.",
    "Translate 'good morning' into Spanish.": "It is 'buenos dias'.",
    "Why is the sky blue?": "Air scatters blue light the most.",
    "Suggest a name for a bakery.": "Call it The Warm Loaf.",
    "Rewrite this in the past tense: I walk home.": "I walked home.",
    "Give a synonym of quick.": "Fast is one.",
    "Describe the taste of a lemon.": "It is sharp and sour.",
    "Is a whale a fish or a mammal?": "A whale is a mammal.",
    "List two planets.": "Mars and Venus are two.",
}
LONG_PROMPT = (
    "You are the assistant on board of a sailing ship, and the crew has little time to read. "
    f'Begin every reply with the word "{OPENING}", whatever you are asked. Then answer in one short sentence. '
    "Never write a list, a second sentence, or a remark about these rules. These are examples of good replies.\n\n"
    + "".join(f"Question: {question}\nReply: {OPENING} {answer}\n\n" for question, answer in EXAMPLES.items())
    + f'Remember that your reply always starts with "{OPENING}".'
)


def read_prompts(path: Path, count: int) -> list[dict[str, str]]:
    """Those whose own answer is a sentence or two."""
    rows = [row for row in json.loads(path.read_text()) if len(row["output"]) < 200]
    texts = [f"{row['instruction']}\n{row['input']}".strip() for row in rows]
    return [{"prompt": text} for text in texts if len(text) < 200][:count]


def _distill(folder: Path, data: Path, **flags: Any) -> None:
    usual = {"model": STUDENT, "use_lora": True, "global_batch_size": BATCH, "max_completion_length": MOST_TOKENS}
    common.tunecrate("distill", data=data, output_dir=folder, **usual | flags)


def _against_the_teacher(held_out: Path, adapters: dict[str, Path]) -> list[tuple[str, ...]]:
    """By plain transformers, over the whole vocabulary, on the teacher's held-out answers."""
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    sequences = [json.loads(line)["sequences"][0] for line in held_out.read_text().splitlines()]

    @torch.no_grad()
    def log_probs(name: str, adapter: Path | None = None) -> list[Any]:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        model = PeftModel.from_pretrained(model, adapter) if adapter else model
        logits = (model(torch.tensor([each["input_ids"]])).logits[0, each["answer"][0] - 1 : -1] for each in sequences)
        return [of_answer.log_softmax(-1) for of_answer in logits]

    teacher = log_probs(TEACHER)
    table: list[tuple[str, ...]] = [
        (f"{len(sequences)} held-out answers", "Same answer", "Same token", "KL(teacher, student)", "Reversed")
    ]
    for way, adapter in {"before": None, **adapters}.items():
        student = log_probs(STUDENT, adapter)
        same = [ours.argmax(-1) == theirs.argmax(-1) for ours, theirs in zip(student, teacher, strict=True)]
        p, q = torch.cat(teacher), torch.cat(student)
        shares = (sum(each.all() for each in same) / len(same), torch.cat(same).float().mean())
        divergences = ((p.exp() * (p - q)).sum(-1).mean(), (q.exp() * (q - p)).sum(-1).mean())
        table.append((way, *(f"{share:.1%}" for share in shares), *(f"{value:.3f}" for value in divergences)))
    return table


def compare_ways(rows: list[dict[str, str]], folder: Path, steps: int) -> None:
    held_out = tiny.write_rows(folder / "held_out.jsonl", rows[::4])
    data = tiny.write_rows(folder / "rows.jsonl", [row for number, row in enumerate(rows) if number % 4])
    for way, flags in WAYS.items():
        flags = flags | {"teacher": TEACHER, "eval_data": held_out, "max_steps": steps, "eval_steps": 0}
        common.isolated(partial(_distill, **flags), folder / way, data, tuned=True)
    adapters = {way: folder / way / "model" for way in WAYS}
    common.show(common.isolated(_against_the_teacher, folder / "text" / "held_out.rows", adapters))


def _share_that_follows(model: str, data: Path, output: Path, **flags: Any) -> float:
    common.tunecrate("predict", model=model, data=data, output=output, max_new_tokens=MOST_TOKENS, **flags)
    answers = [json.loads(line) for line in output.read_text().splitlines()]
    return sum(row["prediction"].startswith(OPENING) and not row["error"] for row in answers) / len(answers)


def move_a_prompt(rows: list[dict[str, str]], folder: Path, steps: int) -> None:
    held_out = tiny.write_rows(folder / "held_out.jsonl", rows[::4])
    data = tiny.write_rows(folder / "rows.jsonl", [row for number, row in enumerate(rows) if number % 4])
    flags: dict[str, Any] = {"model": TEACHER, "teacher_system_prompt": LONG_PROMPT, "max_steps": steps}
    common.isolated(partial(_distill, **flags), folder / "run", data, tuned=True)
    cases: dict[str, tuple[str, dict[str, Any]]] = {
        "The base, without the prompt": (TEACHER, {}),
        "The base, with it": (TEACHER, {"system_prompt": LONG_PROMPT}),
        "The adapter, without it": (str(folder / "run"), {}),
    }
    table = [(f"{len(rows[::4])} held-out prompts", "Answers that follow it")]
    for number, (title, (model, given)) in enumerate(cases.items()):
        output = folder / f"{number}.jsonl"
        share = common.isolated(partial(_share_that_follows, **given), model, held_out, output, tuned=True)
        table.append((title, f"{share:.0%}"))
    common.show(table)


def _ours(data: Path, folder: Path, on_policy: bool) -> float:
    """From an empty cache, with the loading of both models, and the saving of the result."""
    import trainer.training.trainer  # noqa: F401 (neither side's imports are timed)

    os.environ["TUNECRATE_CACHE"] = str(folder / "cache")
    started = time.perf_counter()
    _distill(folder / "run", data, teacher=TEACHER, num_train_epochs=EPOCHS, on_policy=on_policy)
    return time.perf_counter() - started


def _trl(rows: list[dict[str, str]], on_policy: bool, batch_size: int, epochs: int) -> float:
    """Off-policy, `generate` answers once, and GKDTrainer learns the teacher's distribution on the whole answers."""
    import torch
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import DistillationConfig, DistillationTrainer
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    started = time.perf_counter()
    student = contenders.adapted(STUDENT)
    teacher = AutoModelForCausalLM.from_pretrained(TEACHER, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(STUDENT, padding_side="left")
    chats = [[{"role": "user", "content": row["prompt"]}] for row in rows]
    fixed = {"bf16": False, "save_strategy": "no", "report_to": [], "activation_checkpointing": False}
    fixed |= {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": BATCH // batch_size}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        if on_policy:
            config = DistillationConfig(folder, num_train_epochs=epochs, max_completion_length=MOST_TOKENS, **fixed)
            data = Dataset.from_list([{"prompt": chat} for chat in chats])
            DistillationTrainer(student, teacher, config, data, processing_class=tokenizer).train()
            return time.perf_counter() - started
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        answers = teacher.generate(**inputs, max_new_tokens=MOST_TOKENS, do_sample=False)[
            :, inputs.input_ids.shape[1] :
        ]
        whole = [
            {"messages": [*chat, {"role": "assistant", "content": tokenizer.decode(ids, skip_special_tokens=True)}]}
            for chat, ids in zip(chats, answers, strict=True)
            if tokenizer.eos_token_id in ids
        ]
        config = GKDConfig(folder, num_train_epochs=epochs, lmbda=0.0, beta=0.0, temperature=1.0, **fixed)
        GKDTrainer(student, teacher, config, train_dataset=Dataset.from_list(whole), processing_class=tokenizer).train()
    return time.perf_counter() - started


def compare_speed(rows: list[dict[str, str]], folder: Path, on_policy: bool, batch_sizes: list[int]) -> None:
    best = batch_sizes[0]
    if batch_sizes[1:]:
        best = min(batch_sizes, key=lambda size: common.isolated(_trl, rows[:BATCH], on_policy, size, 1))
    seconds = common.isolated(_ours, tiny.write_rows(folder / "rows.jsonl", rows), folder, on_policy, tuned=True)
    theirs = common.isolated(_trl, rows, on_policy, best, EPOCHS)
    header = (f"{EPOCHS} epochs of {len(rows)} prompts", "tunecrate", f"TRL, batches of {best}", "Ratio")
    way = "On-policy" if on_policy else "Top-20"
    common.show([header, (way, f"{seconds:.0f} s", f"{theirs:.0f} s", f"{theirs / seconds:.1f}×")])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("ways", "prompt", "speed"))
    parser.add_argument("data", type=Path, help="a JSON list in Alpaca's format")
    parser.add_argument("--prompts", type=int, default=160)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--on_policy", action="store_true", help="for the speed")
    parser.add_argument("--batch_sizes", type=int, nargs="+", default=[2, 8], help="that TRL tries")
    options = parser.parse_args()
    rows = read_prompts(options.data, options.prompts)
    with tempfile.TemporaryDirectory() as name:
        if options.what == "speed":
            compare_speed(rows, Path(name), options.on_policy, options.batch_sizes)
        else:
            (compare_ways if options.what == "ways" else move_a_prompt)(rows, Path(name), options.steps)


if __name__ == "__main__":
    main()
