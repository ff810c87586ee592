"""What one block of Qwen3-8B's proportions asks of a GPU, forward and backward: operations, traffic and memory.

It counts, and times nothing: python -m tests.simulated_gpu -- -m benchmarks.operations
"""

import argparse
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks import common, contenders, tiny
from trainer.data.store.examples import Tokens
from trainer.model.generation.requests import Prompt, SamplingParams
from trainer.model.kernels import launch

# A sixteenth of Qwen3-8B's width, and of the usual rank.
SIZES: dict[str, Any] = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 8}
SIZES |= {"num_key_value_heads": 2, "head_dim": 32, "num_hidden_layers": 3}
RANK, TOKENS = 1, 256
STOCK = {"fused_layers": False, "kernels": "none"}
WAYS: dict[str, dict[str, Any]] = {
    "LoRA": {},
    "LoRA over nf4": {"quantize": "nf4"},
    "LoRA over int8": {"quantize": "int8"},
    "DoRA": {"use_dora": True},
    "LoRA, stock layers": STOCK,
    "LoRA over nf4, stock layers": STOCK | {"quantize": "nf4"},
}
SAMPLERS: dict[str, dict[str, Any] | None] = {
    "LoRA": {},
    "LoRA over nf4": {"quantize": "nf4"},
    "transformers' generate, with peft": None,
}
LAUNCH_NOTHING = {"_unsafe_view", "empty", "new_empty", "empty_like", "empty_strided", "host_view"}
NOT_POINTWISE = ("mm", "matmul", "attn", "attention", "4bit")  # Products, attention, and unpacking weights.


@dataclass(frozen=True)
class Cost:
    operations: Counter[str]
    pointwise_bytes: int  # Read and written, per token.
    kept_bytes: int  # For the backward pass, per token.


class _Tally(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operations, self.moved = Counter[str](), Counter[str]()

    def add(self, name: str, values: Any) -> None:
        if tensors := [value for value in tree_leaves(values) if isinstance(value, Tensor) and value.is_cuda]:
            self.operations[name] += 1
            self.moved[name] += sum(tensor.nbytes for tensor in tensors)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = operator(*args, **kwargs or {}), operator.overloadpacket.__name__
        if not operator.is_view and name not in LAUNCH_NOTHING:
            self.add(name, (args, result))
        return result


@contextmanager
def _tallied() -> Iterator[_Tally]:
    """A fused kernel counts as one operation."""
    start = launch.launch

    def counted(kernel: Any, grid: Any, *arguments: Any, **constants: Any) -> None:
        tally.add(kernel.fn.__name__, arguments)
        start(kernel, grid, *arguments, **constants)

    with _Tally() as tally, mock.patch.object(launch, "launch", counted):
        yield tally


def cost(flags: dict[str, Any], folder: Path) -> Cost:
    """The difference between three blocks and two, which leaves out the embeddings and the head."""
    model = tiny.save_model(folder / "model", "qwen3", dtype="bfloat16", initializer_range=0.02, **SIZES)
    data = tiny.write_rows(folder / "chats.jsonl", tiny.chats(4))
    learner = common.learner("lora", {"model": model, "data": data, "lora_r": RANK, "cache_dir": folder} | flags)
    ids = np.random.RandomState(0).randint(10, 200, (2, TOKENS // 2 + 1)).astype(np.int32)
    rows = [Tokens(row, np.arange(len(row)) > 0) for row in ids]
    decoder, marks, tallies = learner.runner.model.model, [], []
    for block in decoder.layers:
        block.register_forward_pre_hook(lambda *_: marks.append(torch.cuda.memory_allocated()))
    for blocks in (decoder.layers, decoder.layers[:2]):
        decoder.layers = blocks
        with _tallied() as tally, learner.method.accumulating():
            learner.runner.summed_loss(rows).backward()
        learner.optimizer.clear_gradients()
        tallies.append(tally)
    moved = tallies[0].moved - tallies[1].moved
    pointwise = sum(size for name, size in moved.items() if not any(part in name for part in NOT_POINTWISE))
    return Cost(tallies[0].operations - tallies[1].operations, pointwise // TOKENS, (marks[2] - marks[1]) // TOKENS)


class SamplingCost(NamedTuple):
    """For each sampled token."""

    per_block: float
    beside_blocks: float
    waits: float


def sampling_cost(folder: Path, flags: dict[str, Any] | None) -> SamplingCost:
    """With two prompts of eight answers. Without `flags`, that of transformers' `generate` with peft."""
    counts = [_per_token(folder / str(blocks), blocks, flags) for blocks in (1, 2)]
    per_block = counts[1][0] - counts[0][0]
    return SamplingCost(per_block, counts[0][0] - per_block, counts[1][1])


def _per_token(folder: Path, blocks: int, flags: dict[str, Any] | None) -> tuple[float, float]:
    """Operations and waits: the difference between 32 tokens and 16."""
    from tests.simulated_gpu.operators import waits

    sizes: dict[str, Any] = SIZES | {"num_hidden_layers": blocks}
    model = tiny.save_model(folder, "qwen3", dtype="bfloat16", initializer_range=0.02, **sizes)
    ids = np.random.RandomState(0).randint(10, 200, (2, 64))
    ids[1, :48] = ids[0, :48]
    if flags is None:
        plain = contenders.adapted(str(model)).to("cuda", torch.bfloat16).eval()

        def sample(tokens: int) -> None:
            lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
            plain.generate(torch.tensor(ids).repeat_interleave(8, 0).cuda(), do_sample=True, top_k=0, **lengths)
    else:
        data = tiny.write_rows(folder / "prompts.jsonl", tiny.prompts(4))
        given = {"model": model, "data": data, "use_lora": True, "lora_r": RANK, "reward": "json_valid"}
        learner = common.learner("grpo", given | {"cache_dir": folder} | flags)
        generator = replace(learner.generator, stop_ids=[])

        def sample(tokens: int) -> None:
            with learner.method.accumulating():
                generator.sample([Prompt(row, (0,)) for row in ids.tolist()], SamplingParams(tokens, 1, copies=8))

    counts = []
    for tokens in (16, 32):
        waits.clear()
        with _tallied() as tally:
            sample(tokens)
        counts.append((tally.operations.total(), waits.total()))
    return (counts[1][0] - counts[0][0]) / 16, (counts[1][1] - counts[0][1]) / 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--names", action="store_true", help="also list the operations")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU, or the simulated one")
    costs = {}
    for way, flags in WAYS.items():
        with tempfile.TemporaryDirectory() as folder:
            costs[way] = cost(flags, Path(folder))
    table: list[tuple[Any, ...]] = [("Per block", "Operations", "Pointwise bytes per token", "Bytes kept per token")]
    for way, found in costs.items():
        kept = f"{found.kept_bytes:,} ({found.kept_bytes / costs['LoRA'].kept_bytes:.2f}×)"
        table.append((way, found.operations.total(), f"{found.pointwise_bytes:,}", kept))
    common.show(table)
    sampled = []
    for way, changes in SAMPLERS.items():
        with tempfile.TemporaryDirectory() as folder:
            sampled.append((way, *(f"{count:.3g}" for count in sampling_cost(Path(folder), changes))))
    common.show([("Per sampled token", "Operations a block", "Other operations", "Waits"), *sampled])
    for way, found in costs.items() if options.names else ():
        print(f"{way}: {dict(found.operations.most_common())}")


if __name__ == "__main__":
    main()
