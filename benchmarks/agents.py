"""`grpo` with tools beside GRPOTrainer: LoRA steps on episodes of four turns.

So that both do the same work, every turn is some sampled tokens and then a fixed call, which each side parses and runs.
"""

import argparse
import contextlib
import io
import itertools
import json
import tempfile
import time
from functools import cache
from pathlib import Path
from typing import Any

from benchmarks import common, contenders, grpo, shop_tools, tiny
from benchmarks.distill import STUDENT

CALLS = {
    "find_orders": {"customer": "sam@example.com"},
    "track_parcel": {"order": 4101},
    "search_policies": {"query": "late parcel"},
}
FREE_TOKENS = 16
MOST_TOKENS = 512
FILLER = 100  # In place of a sampled control token.


def _tokenizer() -> Any:
    from transformers import AutoTokenizer
    from trl import chat_template_utils

    return AutoTokenizer.from_pretrained(STUDENT, chat_template=chat_template_utils.qwen2_5_chat_template)


@cache
def _endings() -> list[list[int]]:
    calls = [json.dumps({"name": name, "arguments": arguments}) for name, arguments in CALLS.items()]
    texts = [*(f"\n<tool_call>\n{call}\n</tool_call>" for call in calls), ""]
    return _tokenizer()([text + "<|im_end|>" for text in texts]).input_ids


def _scripted(turn: int, position: int, sampled: int) -> int:
    return max(sampled, FILLER) if position < FREE_TOKENS else _endings()[turn][position - FREE_TOKENS]


def grpo_trainer(rows: list[Any], prompts: int, steps: int, batch_size: int) -> dict[str, float]:
    import torch
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    model = contenders.adapted(STUDENT)
    generate = model.generate
    turns = itertools.cycle(range(len(CALLS) + 1))

    def generate_a_turn(**inputs: Any) -> Any:
        turn = next(turns)

        def force(ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            position = ids.shape[1] - inputs["input_ids"].shape[1]
            if position < FREE_TOKENS:
                logits[:, :FILLER] = -torch.inf
            else:
                logits[:, _scripted(turn, position, 0)] = 1e4
            return logits

        return generate(**inputs, logits_processor=[force])

    model.generate = generate_a_turn
    fixed = {"bf16": False, "save_strategy": "no", "report_to": [], "activation_checkpointing": False}
    fixed |= {"learning_rate": grpo.RATE, "max_steps": steps, "num_generations": grpo.GENERATIONS, "logging_steps": 1}
    fixed |= {"per_device_train_batch_size": batch_size, "max_completion_length": MOST_TOKENS}
    tools = [shop_tools.find_orders, shop_tools.track_parcel, shop_tools.search_policies, shop_tools.refund]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        config = GRPOConfig(folder, gradient_accumulation_steps=prompts * grpo.GENERATIONS // batch_size, **fixed)
        data = Dataset.from_list(rows)
        trainer = GRPOTrainer(model, grpo.varied, config, data, processing_class=_tokenizer(), tools=tools)
        started = time.perf_counter()
        trainer.train()
    line = trainer.state.log_history[0]
    seconds = (time.perf_counter() - started) / steps
    return {"seconds": seconds, "calls": line["tools/call_frequency"], "tokens": line["completions/mean_length"]}


def ours(data: Path, prompts: int, steps: int) -> dict[str, float]:
    from unittest import mock

    from trainer.model.generation import episode_scheduler, scheduler

    def append_token(episode: Any, token: int, *rest: Any) -> None:
        scheduler.append_token(episode, _scripted(len(episode.given), len(episode.last_turn), token), *rest)

    flags = {"model": STUDENT, "chat_template": "qwen2_5", "data": data, "tools": shop_tools.__file__}
    flags |= {
        "reward": f"{grpo.__file__}:varied",
        "use_lora": True,
        "output_dir": data.parent,
        "global_batch_size": prompts,
    }
    learner = common.learner("grpo", flags | {"max_completion_length": MOST_TOKENS, "max_steps": steps})
    _endings()
    started = time.perf_counter()
    with mock.patch.object(episode_scheduler, "append_token", append_token):
        lines = [learner.train_step(step + 1, None, lambda: None) for step in range(steps)]
    seconds = (time.perf_counter() - started) / steps
    return {"seconds": seconds, "calls": lines[0]["tool_calls"], "tokens": lines[0]["answer_tokens"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=2)
    parser.add_argument("--steps", type=int, default=1)
    parser.add_argument("--batch_sizes", type=int, nargs="+", default=[1, 2], help="that GRPOTrainer tries")
    options = parser.parse_args()
    questions = (
        f"My order from May {day + 1} has not come. Where is it?" for day in range(options.prompts * options.steps)
    )
    rows = [{"prompt": [{"role": "user", "content": question}]} for question in questions]
    with tempfile.TemporaryDirectory() as folder:
        data = tiny.write_rows(Path(folder, "rows.jsonl"), rows)
        runs = {"tunecrate": common.isolated(ours, data, options.prompts, options.steps, tuned=True)}
    for size in options.batch_sizes:
        runs[f"GRPOTrainer, batches of {size}"] = common.isolated(
            grpo_trainer, rows, options.prompts, options.steps, size
        )
    table = [(f"{options.prompts} prompts a step", "Seconds a step", "Ratio", "Calls", "Sampled tokens")]
    for way, run in runs.items():
        ratio = run["seconds"] / runs["tunecrate"]["seconds"]
        table.append((way, f"{run['seconds']:.1f}", f"{ratio:.1f}×", f"{run['calls']:.1f}", f"{run['tokens']:.0f}"))
    common.show(table)


if __name__ == "__main__":
    main()
