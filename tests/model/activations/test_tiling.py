"""Tiles give the model's own loss and gradients, at the cost of no more than one more forward pass of the MLP."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.support.helpers import served, summed_loss
from trainer.memory.plan import MemoryPlan
from trainer.model.activations import tiling
from trainer.model.activations.manager import ActivationManager
from trainer.model.activations.policy import ActivationPolicy
from trainer.model.layers import fused
from trainer.model.loading import load
from trainer.model.loading.source import ModelSource
from trainer.model.runner import ModelRunner
from trainer.model.self_tests import probe
from trainer.model.self_tests.kernel_tests import fully_trained
from trainer.settings.groups.model import ComputeSettings

CPU = torch.device("cpu")
EXAMPLES = [np.arange(10, 29), np.arange(40, 53)]  # 30 inputs.


def runner_of(folder, policy_for):
    model = load.load(ModelSource(str(folder)), torch.float32, CPU)
    fused.replace_layers(model)
    path = probe.choose_forward_path(model, ComputeSettings(), CPU, torch.float32, strict=False)
    ActivationManager(policy_for).attach(model, tiling.modules(model))
    return ModelRunner(model, path, CPU, torch.float32).train()


def loss_of(runner, examples=EXAMPLES):
    return runner.summed_loss(list(map(fully_trained, examples)))


def rows_seen_by(layer):
    rows = []
    layer.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].shape[:-1].numel()))
    return rows


# Gemma 2 norms the MLP's output. Bloom is padded, and its MLP also takes the residual.
@pytest.mark.parametrize("architecture", ["qwen3", "gemma2", "gpt2", "bloom", "qwen3_moe"])
def test_the_loss_and_gradients_equal_those_of_the_untiled_model(model_of, architecture):
    runner = runner_of(model_of(architecture), lambda _: ActivationPolicy(recompute_layers=1, tile_tokens=8))
    assert len(tiling.modules(runner.model)) == 2
    reference = served(model_of(architecture))
    loss = loss_of(runner)
    expected = sum(summed_loss(reference, {"input_ids": ids.tolist(), "labels": ids.tolist()}) for ids in EXAMPLES)
    (loss + expected).backward()
    torch.testing.assert_close(loss, expected)
    for name, parameter in runner.model.named_parameters():
        gradient = reference.get_parameter(name).grad
        assert (parameter.grad - gradient).norm() <= 1e-4 * gradient.norm() + 1e-6, name


@pytest.mark.parametrize("recompute_layers", [0, 2])
def test_each_tile_runs_once_in_forward_once_in_backward_and_once_in_scoring(model, recompute_layers):
    runner = runner_of(model, lambda _: ActivationPolicy(recompute_layers, tile_tokens=16))
    rows = rows_seen_by(runner.model.model.layers[0].mlp.up_proj)
    loss_of(runner).backward()
    with torch.no_grad():
        loss_of(runner)
    assert rows == [16, 14, 14, 16, 16, 14]


def test_each_pass_keeps_its_own_policy_until_its_backward(model):
    long_policy = ActivationPolicy(recompute_layers=2, tile_tokens=8)
    runner = runner_of(model, lambda tokens: long_policy if tokens > 20 else ActivationPolicy(recompute_layers=0))
    rows = rows_seen_by(runner.model.model.layers[0].self_attn.q_proj)
    long_loss = loss_of(runner)
    short_loss = loss_of(runner, EXAMPLES[1:])
    (long_loss + short_loss).backward()
    assert rows == [30, 12, 30]


def test_backward_drops_what_forward_dropped():
    x = torch.ones(10, 50, requires_grad=True)
    output = tiling.run(nn.Dropout(0.5), 4, x)
    output.sum().backward()
    assert torch.equal(x.grad, output)
    assert not torch.equal(output[:4], output[4:8])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt-oss", pytest.param("Llama 4", marks=pytest.mark.slow)])
def test_tiled_experts_keep_the_routers_statistics(train, base_of, monkeypatch, family):
    flags = {"model": base_of(family), "max_steps": 2, "router_aux_loss_coef": 0.1, "learning_rate": 1e-4}
    untiled = train(**flags)
    monkeypatch.setattr(MemoryPlan, "policy_for", lambda *_: ActivationPolicy(recompute_layers=1, tile_tokens=40))
    tiled = train(**flags)
    for metric in ("loss", "grad_norm", "router_aux_loss", "expert_load"):
        assert len(untiled.series(metric)) == 2
        assert tiled.series(metric) == pytest.approx(untiled.series(metric), rel=1e-4)
