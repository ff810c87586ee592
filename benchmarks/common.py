"""Run one measurement in a fresh process, and watch its memory."""

import io
import json
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, TypeVar

from trainer import cli
from trainer.runtime import allocator

T = TypeVar("T")
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M"
for _name, _value in (
    cli.QUIET_LIBRARIES | {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TQDM_DISABLE": "1", "PYTHONWARNINGS": "ignore"}
).items():
    os.environ.setdefault(_name, _value)


@contextmanager
def worker(tuned: bool = False) -> Iterator[Callable[..., Any]]:
    """Calls functions in a new process. `tuned` starts it as the `tunecrate` script starts itself."""
    os.environ["GLIBC_TUNABLES"] = allocator.TUNABLES if tuned else ""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(os.getpid).result()
        yield lambda work, *arguments: pool.submit(work, *arguments).result()


def isolated(work: Callable[..., T], *arguments: Any, tuned: bool = False) -> T:
    with worker(tuned) as call:
        return call(work, *arguments)


def status(field: str) -> int:
    """Read a size in bytes from /proc/self/status: VmRSS, VmHWM or RssAnon."""
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


def peak_memory() -> int:
    import torch

    return torch.cuda.max_memory_allocated() if torch.cuda.is_available() else status("VmHWM")


@contextmanager
def sampled(read: Callable[[], int], every: float = 0.01) -> Iterator[list[int]]:
    samples, done = [read()], threading.Event()

    def sample() -> None:
        while not done.wait(every):
            samples.append(read())

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


def quiet() -> Any:
    return redirect_stderr(io.StringIO())


def tunecrate(command: str, **flags: Any) -> str:
    """Run a command in this process, and return its stdout."""
    with quiet() as log, redirect_stdout(io.StringIO()) as output:
        code = cli.main([command, *(f"--{name}={value}" for name, value in flags.items())])
    if code:
        raise RuntimeError(f"{command} exited {code}:\n{log.getvalue()[-3000:]}")
    return output.getvalue()


def learner(command: str, flags: dict[str, Any], masters: Path = Path(), keep_memory: bool = True) -> Any:
    """Build a real run's Learner, without a run folder."""
    from trainer.distributed import machine as machines
    from trainer.distributed.ranks import Ranks
    from trainer.settings import request, rules
    from trainer.setup import resolve
    from trainer.training.build import build

    with quiet():
        asked = rules.check_training(request.resolve(command, {name: str(value) for name, value in flags.items()}))
        spec = resolve.resolve(asked, 1, group=Ranks())
        machines.configure(spec.machine, spec.settings)
        built = build(spec, Ranks(), masters)
    spec.machine.flush()
    if keep_memory:
        allocator.keep_freed_memory()
    return built


def show(rows: Sequence[Sequence[Any]]) -> None:
    """Print rows as a Markdown table."""
    header, *body = ([str(cell) for cell in row] for row in rows)
    print("\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body)) + "\n", flush=True)


def hardware() -> str:
    import torch

    from trainer.distributed import machine

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return json.dumps(machine.environment(machine.Machine([device], torch.float32), 1)["hardware"])


def random_billion(folder: Path) -> Path:
    """A Llama of 1.16 billion random bf16 parameters, with a real tokenizer."""
    import torch
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 1792, "intermediate_size": 4864, "num_hidden_layers": 32, "num_attention_heads": 14}
    config = LlamaConfig(vocab_size=49152, num_key_value_heads=2, tie_word_embeddings=True, **sizes)
    with torch.device("meta"):
        model = LlamaForCausalLM(config).to(torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    noise = torch.randn(config.vocab_size * config.hidden_size + 1000).mul_(0.02).bfloat16()
    for index, parameter in enumerate(model.parameters()):
        values = noise[index : index + parameter.numel()].view(parameter.shape)
        parameter.data.copy_(values + (parameter.ndim == 1))
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(SMALL_MODEL).save_pretrained(folder)
    return folder
