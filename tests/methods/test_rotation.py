import shutil
from collections import Counter
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import common
from tests.support.helpers import Run, load, plain_loop
from trainer.methods.rotation.placement import assign_gpus
from trainer.methods.rotation.schedule import RotationSchedule
from trainer.model.layers.compressed import CompressedMatrix

SMALL = {"max_instant_params": 0.0154, "reshuffle_steps": 2}  # One MLP and one attention block.


@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=12),
    st.integers(0, 40),
    st.sampled_from([10, 50, 100]),
    st.integers(0, 9),
)
def test_the_schedule_is_fair_and_within_budget(sizes, spare, churn, seed):
    budget = max(sizes) + spare
    rotations = RotationSchedule(sizes, budget, churn, seed)
    intervals = [rotations.active(interval) for interval in range(3 * len(sizes))]
    assert all(0 < sum(sizes[group] for group in active) <= budget for active in intervals)
    assert {group for active in intervals[: rotations.cycle_length()] for group in active} == set(range(len(sizes)))
    assert intervals == [
        RotationSchedule(sizes, budget, churn, seed).active(interval) for interval in range(len(intervals))
    ]


def test_churn_retires_the_oldest_and_each_group_has_one_turn_per_cycle():
    rotations = RotationSchedule([1] * 12, 4, 50, seed=0)
    intervals = [list(rotations.active(interval)) for interval in range(5)]
    assert all(now[:2] == before[2:] for before, now in pairwise(intervals))
    assert Counter(intervals[0] + [group for active in intervals[1:] for group in active[2:]]) == Counter(range(12))


def test_placement_follows_memory_and_active_groups_are_balanced():
    assert assign_gpus([1] * 8, [24, 8], reserved=0) == [0] * 6 + [1] * 2
    assert assign_gpus([1] * 6, [10, 10], reserved=2) == [0, 0, 1, 1, 1, 1]
    gpus = assign_gpus([1] * 12, [10, 10], reserved=0)
    rotations = RotationSchedule([1] * 12, 4, 100, 0, gpus)
    assert all(sorted(gpus[group] for group in rotations.active(interval)) == [0, 0, 1, 1] for interval in range(9))


@pytest.mark.parametrize(("quantize", "error", "width"), [(None, 0.003, 2), ("int8", 0.01, 1.02), ("nf4", 0.1, 0.57)])
def test_packed_weights_are_close_and_small(quantize, error, width):
    weight = torch.randn(301, 77)
    compressed = CompressedMatrix(weight, quantize, torch.bfloat16)
    assert (compressed.decompress(torch.float32) - weight).norm() / weight.norm() < error
    assert compressed.nbytes <= 1.01 * width * weight.numel()


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mixtral", "mamba"])
def test_exactly_the_active_weights_change_and_then_all_have(model_of, chats, tmp_path, architecture):
    flags = {
        "model": model_of(architecture),
        "data": chats,
        "quantize": "int8",
        "reshuffle_steps": 1,
        "max_steps": 50,
        "learning_rate": 0.01,
        "warmup_ratio": 0,
    }
    learner = common.learner("dyntrain", flags, tmp_path, keep_memory=False)
    method = learner.method
    touched = set()
    backward = []

    def masters():
        live = method.state_dict()
        return {
            name: (live[name] if name in live else method.masters.read(number, name)).detach().clone()
            for number, group in enumerate(method.groups)
            for name in group.parameters
        }

    method.model.get_input_embeddings().register_forward_hook(
        lambda _, __, output: backward.append(output.requires_grad)
    )
    for step in range(1, method.rotations.cycle_length() + 1):
        before = masters()
        line = learner.train_step(step, None, lambda: None)
        changed = {name for name, value in masters().items() if not torch.equal(value, before[name])}
        assert (
            changed == set(learner.optimizer.active) == {name.split("/")[0] for name in learner.optimizer.state_dict()}
        )
        assert line["active_parameters"] <= learner.spec.settings.max_instant_params * 1e6 + 0.5
        touched |= changed
    assert touched == set(before)
    assert not any(backward)


@pytest.mark.slow
def test_a_budget_that_covers_the_model_matches_full_training(train, preview, model, chats):
    everything = train(
        "dyntrain",
        max_instant_params=1,
        reshuffle_steps=1,
        train_non_linear_layers=True,
        non_linear_lr_scale=1,
        weight_decay=0.1,
    )
    assert everything.losses == pytest.approx(train(weight_decay=0.1).losses, abs=1e-5)
    network = load(model)
    for name, value in network.named_parameters():
        value.requires_grad_("_proj" in name)
    run = train("dyntrain", max_instant_params=1, reshuffle_steps=1, shuffle=False, quantize=True)
    assert run.losses == pytest.approx(plain_loop(network, preview(chats), 4)[0], abs=1e-4)


@pytest.mark.parametrize("quantize", [None, "int8", "nf4"])
def test_tiny_updates_survive_rotation_without_quantization_error(train, model, quantize):
    run = train("dyntrain", quantize=quantize, learning_rate=1e-6, lr_scheduler_type="constant", max_steps=8, **SMALL)
    for name, before in load(model).state_dict().items():
        moved = (run.weights[name] - before).abs()
        assert moved.max() < 2e-5
        assert (moved > 0).float().mean() > 0.9 if "_proj" in name else not moved.any()
    assert run.series("trained_share") == sorted(run.series("trained_share"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"quantize": "int8", "churn_percent": 50},
        {"quantize": "nf4", "adam8bit": True, "train_non_linear_layers": True},
    ],
)
def test_resume_is_exact_inside_an_interval_and_at_its_edge(train, model_of, tmp_path, flags):
    flags = (
        flags
        | SMALL
        | {
            "model": model_of(dtype="bfloat16", attention_dropout=0.1),
            "max_steps": 7,
            "save_total_limit": 1,
            "save_dtype": "fp32",
        }
    )
    run = train("dyntrain", stop_at_step=3, exits=75, **flags)
    run.again(stop_at_step=4, exits=75)
    copy = shutil.copytree(run.path, tmp_path / "copy", ignore=shutil.ignore_patterns("masters"))
    shutil.rmtree(run.path)
    assert "Resuming from step 4" in run.again(output_dir=copy).err
    Run(copy).assert_same_as(train("dyntrain", **flags))


def test_checkpoints_write_only_what_changed(train):
    run = train("dyntrain", save_steps=1, save_total_limit=0, **SMALL)
    third, fourth = (
        {path.name: path.stat().st_ino for path in (run.path / "checkpoints" / f"step-{step}").glob("group-*")}
        for step in (3, 4)
    )
    assert third
    assert third == fourth


def test_newly_active_groups_warm_up(train, model):
    def largest_move(warmup):
        run = train("dyntrain", max_steps=3, lr_scheduler_type="constant", rotation_warmup_steps=warmup, **SMALL)
        return min(
            float((run.weights[name] - before).abs().max())
            for name, before in load(model).state_dict().items()
            if "_proj" in name
        )

    assert (largest_move(0), largest_move(3)) == pytest.approx((0.01, 0.0025), rel=0.01)


def test_a_small_budget_names_the_least_that_works_and_a_short_run_warns(train):
    least = train("dyntrain", max_instant_params=0.001, exits=2).err.split("works is ")[1].strip(".\n")
    assert "too short for a full cycle" in train("dyntrain", max_instant_params=least, max_steps=1).err
