"""`pytest -m gpu`. Nothing here downloads."""

import numpy as np
import pytest
import torch

from tests.support import load, mean_loss
from trainer.data import prefix_tree
from trainer.data.store import Tokens
from trainer.model import attention, head

pytestmark = pytest.mark.gpu
WAYS = [
    ("sft", {}),
    ("sft", {"fp16": True, "optim": "adamw_8bit"}),
    ("lora", {"lora_dropout": 0.1, "gradient_checkpointing": True}),
    ("lora", {"quantize": "nf4"}),
    ("int8", {}),
    ("dyntrain", {"quantize": "int8", "reshuffle_steps": 4}),
    ("dyntrain", {"quantize": "nf4", "optim": "adamw_8bit", "reshuffle_steps": 4}),
]


@pytest.fixture
def wide(model_of):
    return model_of(hidden_size=128, head_dim=32, initializer_range=0.05)


@pytest.mark.parametrize(("command", "flags"), WAYS)
def test_each_command_trains_and_resumes_exactly(train, preview, wide, chats, command, flags):
    flags = flags | {
        "model": wide,
        "max_steps": 30,
        "learning_rate": 2e-3,
        "nproc": 1,
        "shuffle": False,
        "eval_data": chats,
        "eval_steps": 10,
    }
    unbroken = train(command, **flags)
    assert unbroken.record["hardware"]["gpus"]
    assert unbroken.record["attention"] == attention.candidates(torch.device("cuda"), torch.bfloat16)[0]
    assert unbroken.losses[0] == pytest.approx(mean_loss(load(wide), preview(chats)[:4]).item(), abs=0.15)
    assert unbroken.losses[-2] < unbroken.losses[0] - 0.3
    train(command, stop_at_step=13, exits=75, **flags).again().assert_same_as(unbroken)


@pytest.mark.parametrize("backend", attention.BACKENDS)
@pytest.mark.parametrize(("window", "softcap"), [(None, None), (9, None), (9, 5.0)])
def test_attention_matches_the_cpu_reference(backend, window, softcap):
    if backend not in attention.candidates(torch.device("cuda"), torch.bfloat16):
        pytest.skip(f"{backend} is not available here")
    rows = [np.arange(40), np.r_[np.arange(25), np.arange(100, 130)], np.arange(200, 217)]
    row = prefix_tree.flatten([Tokens(ids, np.arange(len(ids)) > 0) for ids in rows], share=True)
    torch.manual_seed(0)
    states = [torch.randn(1, heads, len(row.ids), 64).bfloat16() for heads in (4, 2, 2)]

    def attend(name, device, dtype):
        inputs = [tensor.to(device, dtype).requires_grad_() for tensor in states]
        layout = attention.Layout(row, name)
        output, _ = attention.attend(
            torch.nn.Identity(), *inputs, None, 0.0, 0.125, softcap, layout, sliding_window=window
        )
        return [tensor.float().cpu() for tensor in (output, *torch.autograd.grad(output.float().sin().sum(), inputs))]

    torch.testing.assert_close(
        attend(backend, "cuda", torch.bfloat16), attend("sdpa", "cpu", torch.float32), atol=0.1, rtol=0.05
    )


@pytest.mark.parametrize("rule", [head.LogitRule(), head.LogitRule(0.5, 3.0)])
def test_the_fused_head_matches_the_plain_loss(rule):
    torch.manual_seed(0)
    layer = torch.nn.Linear(64, 70_000, bias=False, device="cuda")
    hidden, targets = (
        torch.randn(300, 64, device="cuda", requires_grad=True),
        torch.randint(70_000, (300,), device="cuda"),
    )
    plain = torch.nn.functional.cross_entropy(rule(layer(hidden)), targets, reduction="sum")
    results = [
        (loss, *torch.autograd.grad(loss, [hidden, layer.weight]))
        for loss in (head.summed_loss(layer, rule, hidden, targets), plain)
    ]
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("flags", [{"nproc": 2}, {"nproc": 2, "fsdp": True}, {"device_map": "auto"}])
def test_two_gpus_match_one(train, wide, flags):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    command = "dyntrain" if "device_map" in flags else "sft"
    shared = {"model": wide, "learning_rate": 1e-3} | ({"max_instant_params": 1} if command == "dyntrain" else {})
    assert train(command, **shared, **flags).losses == pytest.approx(train(command, nproc=1, **shared).losses, abs=0.05)
