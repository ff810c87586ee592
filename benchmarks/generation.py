"""Greedy answers to the same prompts, from the same fp32 weights, beside transformers and llama-server."""

import argparse
import json
import subprocess
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import common, servers, tiny, workloads
from trainer.export import llama_cpp
from trainer.runtime import processes

Ids = list[int]
LONGEST_PROMPT = 200  # Characters.
LONGEST_REFERENCE = 400  # Such questions get answers of mixed lengths. The others would all be cut.


class Job(NamedTuple):
    model: str
    prompts: list[Ids]
    max_new_tokens: int
    stop_id: int


class Outcome(NamedTuple):
    seconds: float
    answers: list[Ids]  # Without the stop token.

    @property
    def speed(self) -> float:
        return sum(map(len, self.answers)) / self.seconds


def _outcome(job: Job, started: float, answers: list[Ids]) -> Outcome:
    seconds = time.perf_counter() - started
    return Outcome(seconds, [ids[: [*ids, job.stop_id].index(job.stop_id)] for ids in answers])


def ours(job: Job, folder: Path, with_onednn: bool) -> Outcome:
    from trainer.model.generation import stacking
    from trainer.model.generation.requests import Prompt, SamplingParams

    flags = {"model": job.model, "data": tiny.write_rows(folder / "chats.jsonl", tiny.chats(2))}
    if not with_onednn:
        stacking.MOST_COPIED_ON_CPU = 0
        flags["legacy"] = "first_arithmetic"
    generator = common.learner("sft", flags).generator
    started = time.perf_counter()
    completions = generator.sample_by_length(list(map(Prompt, job.prompts)), SamplingParams(job.max_new_tokens))
    return _outcome(job, started, [completion.ids for completion in completions])


def _network(job: Job) -> Any:
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32)


def _greedy(job: Job) -> Any:
    from transformers import GenerationConfig

    stop = {"eos_token_id": job.stop_id, "pad_token_id": job.stop_id}
    return GenerationConfig(max_new_tokens=job.max_new_tokens, do_sample=False, **stop)


def batched(job: Job, size: int) -> Outcome:
    """`generate`, on batches of similar lengths."""
    import torch

    network = _network(job)
    order = sorted(range(len(job.prompts)), key=lambda index: len(job.prompts[index]))
    answers: dict[int, Ids] = {}
    started = time.perf_counter()
    for start in range(0, len(order), size):
        batch = [job.prompts[index] for index in order[start : start + size]]
        width = max(map(len, batch))
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in batch])
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in batch])
        output = network.generate(ids, _greedy(job), attention_mask=mask)
        answers.update(zip(order[start:], output[:, width:].tolist(), strict=False))
    return _outcome(job, started, [answers[index] for index in range(len(order))])


def continuous(job: Job, batch_tokens: int) -> Outcome:
    """transformers' continuous batching, which shares whole blocks of a prefix."""
    from transformers import ContinuousBatchingConfig

    network = _network(job)
    config = ContinuousBatchingConfig(page_size=32, num_blocks=1024, max_batch_tokens=batch_tokens)
    started = time.perf_counter()
    results = network.generate_batch(job.prompts, _greedy(job), config, progress_bar=False)
    by_prompt = {tuple(result.prompt_ids): result.generated_tokens for result in results.values()}
    return _outcome(job, started, [by_prompt[tuple(prompt)] for prompt in job.prompts])


def _to_gguf(model: str, folder: Path) -> Path:
    from huggingface_hub import snapshot_download

    source = snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    gguf = folder / "model.gguf"
    llama_cpp.locate().convert(Path(source), gguf, model, "--outtype", "f32")
    return gguf


def llama_server(job: Job, gguf: Path, slots: int) -> Outcome:
    """Its key-value cache is in 16 bits, its default, and unified, so that all slots share one batch."""
    port = servers.free_port()
    context = slots * (max(map(len, job.prompts)) + job.max_new_tokens + 8)
    flags = {"model": gguf, "port": port, "parallel": slots, "ctx-size": context, "threads": processes.usable_cores()}
    words = [str(word) for name, value in flags.items() for word in (f"--{name}", value)]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def answer(prompt: Ids) -> Ids:
        body = {"prompt": prompt, "n_predict": job.max_new_tokens, "temperature": 0, "top_k": 1, "return_tokens": True}
        with opener.open(f"http://127.0.0.1:{port}/completion", json.dumps(body).encode()) as response:
            return json.load(response)["tokens"]

    def is_ready() -> bool:
        with suppress(OSError), opener.open(f"http://127.0.0.1:{port}/health"):
            return True
        return False

    server = llama_cpp.start([llama_cpp.locate().server, "--host", "127.0.0.1", "-kvu", *words], subprocess.DEVNULL)
    with processes.killed_on_exit(server), ThreadPoolExecutor(slots) as pool:
        processes.wait_until(is_ready)
        started = time.perf_counter()
        return _outcome(job, started, list(pool.map(answer, job.prompts)))


def _job(options: argparse.Namespace, shares_prompt: bool) -> Job:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    rows = json.loads(options.data.read_text())
    texts = [f"{row['instruction']}\n{row['input']}".strip() for row in rows]
    system = []
    if shares_prompt:
        worked = "\n\n".join(
            f"{text}\n{row['output'][:200]}" for text, row in zip(texts[-16:], rows[-16:], strict=True)
        )
        content = tokenizer.decode(tokenizer(f"Answer like this.\n\n{worked}")["input_ids"][: workloads.SHARED_TOKENS])
        system = [{"role": "system", "content": content}]
    short = [text for text, row in zip(texts, rows, strict=True) if len(row["output"]) <= LONGEST_REFERENCE]
    chats = [[*system, {"role": "user", "content": text}] for text in short if len(text) <= LONGEST_PROMPT]
    prompts = tokenizer.apply_chat_template(chats[: options.prompts], add_generation_prompt=True, return_dict=False)
    return Job(options.model, prompts, options.tokens, tokenizer.eos_token_id)


def compare(name: str, options: argparse.Namespace, folder: Path) -> None:
    job = _job(options, shares_prompt=name == "shared")
    outcomes = {"tunecrate": common.isolated(ours, job, folder, True, tuned=True)}
    for size in options.batch_sizes:
        outcomes[f"generate, batches of {size}"] = common.isolated(batched, job, size)
    for tokens in options.batch_tokens:
        outcomes[f"continuous batching, {tokens} tokens"] = common.isolated(continuous, job, tokens)
    if name == "short":
        gguf = _to_gguf(options.model, folder)
        for slots in options.slots:
            outcomes[f"llama-server, {slots} slots"] = llama_server(job, gguf, slots)
        outcomes["tunecrate without oneDNN"] = common.isolated(ours, job, folder, False, tuned=True)
    reference = outcomes["tunecrate"]
    lengths = sorted(map(len, reference.answers))
    title = f"{name}: answers of {lengths[0]} to {lengths[-1]} tokens, {lengths[len(lengths) // 2]} at the median"
    table = [(title, "Seconds", "Tokens/s", "tunecrate's speed", "Same answers")]
    for way, outcome in outcomes.items():
        same = sum(first == second for first, second in zip(outcome.answers, reference.answers, strict=True))
        ratio = f"{reference.speed / outcome.speed:.2f}×"
        table.append((way, f"{outcome.seconds:.1f}", f"{outcome.speed:.0f}", ratio, str(same)))
    common.show(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a JSON list of instruction/input/output rows")
    parser.add_argument("--model", default=f"{common.SMALL_MODEL}-Instruct")
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--only", nargs="*", choices=("short", "shared"), default=("short", "shared"))
    for name, default in {"batch-sizes": [32, 64], "batch-tokens": [256], "slots": [16, 64]}.items():
        parser.add_argument(f"--{name}", type=int, nargs="*", default=default)
    options = parser.parse_args()
    print(f"{common.isolated(common.hardware)}\n", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for name in options.only:
            compare(name, options, Path(folder))


if __name__ == "__main__":
    main()
