"""Recurrent layers, sinks and chunks on a packed sequence: the model's own results, and examples that stay apart."""

import numpy as np
import pytest
import torch

from tests.support.helpers import served, summed_loss
from trainer.data.batching.micro_batches import MAX_PADDING
from trainer.model.activations.manager import ActivationManager
from trainer.model.activations.policy import ActivationPolicy
from trainer.model.layers import delta_rule, recurrent
from trainer.model.loading import load
from trainer.model.loading.source import ModelSource
from trainer.model.runner import ModelRunner
from trainer.model.self_tests import probe
from trainer.model.self_tests.kernel_tests import fully_trained
from trainer.settings.groups.model import ComputeSettings

CPU = torch.device("cpu")
IDS = np.random.RandomState(0).randint(6, 300, 400)
# The second and third share 70 tokens, the fourth is part of the third, and the last is shorter than a convolution.
EXAMPLES = [IDS[:9], IDS[10:150], np.r_[IDS[10:80], IDS[200:230]], IDS[10:40], IDS[300:302]]
FAMILIES = ["Qwen3.5", "Qwen3-Next", "Granite 4", "LFM2", "gpt-oss", "Llama 4"]


def runner_of(base, fused=True):
    network = load.load(ModelSource(str(base)), torch.float32, CPU)
    recurrent.prepare_for_packing(network, fused)
    forward_path = probe.choose_forward_path(
        network, ComputeSettings(attn_implementation="sdpa"), CPU, torch.float32, strict=True
    )
    return ModelRunner(network, forward_path, CPU, torch.float32).train()


def labelled(examples):
    return list(map(fully_trained, examples))


@pytest.mark.parametrize(("family", "fused"), [*((family, True) for family in FAMILIES), ("Qwen3.5", False)])
def test_losses_and_gradients_equal_those_of_each_example_alone(base_of, family, fused):
    runner = runner_of(base_of(family), fused)
    plain = served(base_of(family))
    ActivationManager(lambda _: ActivationPolicy(recompute_layers=1)).attach(runner.model)
    losses = torch.stack([-values.sum() for values in runner.log_probs(labelled(EXAMPLES))])
    expected = torch.stack(
        [summed_loss(plain, {"input_ids": ids.tolist(), "labels": ids.tolist()}) for ids in EXAMPLES]
    )
    torch.testing.assert_close(losses, expected, atol=1e-4, rtol=1e-5)
    assert runner.computed_tokens == 8 + 139 + 29 + 1
    (losses.sum() + expected.sum()).backward()
    for name, value in runner.model.named_parameters():
        reference = plain.get_parameter(name).grad
        assert (value.grad - reference).norm() <= 1e-3 * reference.norm() + 1e-6, name


def test_a_recurrent_state_is_computed_once_for_each_fork(base_of, monkeypatch):
    """Forks at 70 and at 150 tokens are shared. The 10 tokens after a fork are cheaper to read again."""
    examples = [IDS[:170], np.r_[IDS[:150], IDS[300:310]], np.r_[IDS[:80], IDS[320:325]], np.r_[IDS[:70], IDS[330:340]]]
    runner = runner_of(base_of("Qwen3.5"))
    plain = served(base_of("Qwen3.5"))
    lengths = set()
    apply = delta_rule.apply
    monkeypatch.setattr(delta_rule, "apply", lambda *given: lengths.add(given[0].shape[1]) or apply(*given))
    losses = torch.stack([-values.sum() for values in runner.log_probs(labelled(examples))])
    assert lengths == {169 + 9 + (10 + 4) + 9}
    expected = [summed_loss(plain, {"input_ids": ids.tolist(), "labels": ids.tolist()}) for ids in examples]
    torch.testing.assert_close(losses, torch.stack(expected), atol=1e-4, rtol=1e-5)
    (losses.sum() + sum(expected)).backward()
    for name, value in runner.model.named_parameters():
        reference = plain.get_parameter(name).grad
        assert (value.grad - reference).norm() <= 1e-3 * reference.norm() + 1e-6, name


@pytest.mark.parametrize("family", FAMILIES)
def test_no_gradient_crosses_from_one_example_to_another(base_of, family):
    runner = runner_of(base_of(family))
    examples = [np.arange(10, 30), np.arange(40, 60), np.arange(70, 90)]
    embedded = []
    runner.model.get_input_embeddings().register_forward_hook(lambda _, __, output: embedded.append(output))
    middle = runner.log_probs(labelled(examples))[1].sum()
    reached = torch.autograd.grad(middle, embedded[0])[0][0].any(1)
    assert reached.tolist() == [False] * 19 + [True] * 19 + [False] * 19


@pytest.mark.parametrize("architecture", ["bloom", "mamba"])
def test_the_padded_path_has_little_padding(train, model_of, architecture):
    run = train("lora", model=model_of(architecture), global_batch_size=13, max_steps=1)
    fed = run.lines[0]["tokens"] - 2 * 13  # The last label and the line break after it predict nothing.
    assert run.record["attention"] == "padded"
    assert fed <= run.lines[0]["computed_tokens"] <= fed / (1 - MAX_PADDING)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize(("family", "capability"), [("Qwen3.5-MoE", "9.0"), ("gpt-oss", "9.0"), ("gpt-oss", "7.5")])
def test_experts_and_sinks_on_a_gpu(train, cards, base_of, family, capability):
    cards(capability=capability)
    flags = {"model": base_of(family), "quantize": "nf4", "max_steps": 2, "learning_rate": 1e-3}
    run = train("lora", fp16=capability == "7.5", **flags)
    assert run.record["attention"] != "padded"
    assert run.losses[0] == pytest.approx(train("lora", use_cpu=True, **flags).losses[0], abs=0.08)
