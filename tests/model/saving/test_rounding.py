"""A 16-bit result keeps updates that are smaller than its precision, and the last score is the saved model's."""

import pytest
import torch

from benchmarks import tiny
from tests.support.helpers import load, mean_loss, tensors_in
from trainer.model.saving import effect, rounding

HALVES = [torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("share", [-0.02, 0.02, 0.3])
def test_rounding_keeps_a_small_change_on_average(dtype, share):
    base = torch.randn(200_000, generator=torch.Generator().manual_seed(0)).to(dtype)
    neighbour = torch.nextafter(base, torch.tensor(share * torch.inf, dtype=dtype))
    trained = torch.lerp(base.float(), neighbour.float(), abs(share))
    assert torch.equal(trained.to(dtype), base)
    rounded = rounding.stochastic(trained, dtype, "seed")
    assert ((rounded == base) | (rounded == neighbour)).all()
    assert (rounded == neighbour).float().mean() == pytest.approx(abs(share), rel=0.05)
    assert torch.equal(rounded, rounding.stochastic(trained, dtype, "seed"))
    assert not torch.equal(rounded, rounding.stochastic(trained, dtype, "another"))


@pytest.mark.parametrize("dtype", HALVES)
def test_rounding_changes_no_value_that_fits(dtype):
    every = torch.arange(-(1 << 15), 1 << 15).short().view(dtype)
    rounded = rounding.stochastic(every.float(), dtype, "seed")
    torch.testing.assert_close(rounded, every, rtol=0, atol=0, equal_nan=True)
    all_ones = torch.full((64,), 0x7FFFFFFF, dtype=torch.int32).view(torch.float32)  # A GPU's NaN.
    assert rounding.stochastic(all_ones, dtype, "seed").isnan().all()


def test_the_surviving_share_ignores_noise():
    start, change, noise = torch.randn(3, 100_000, generator=torch.Generator().manual_seed(0))
    assert effect.surviving(start, start + change, start + 0.3 * change + noise) == pytest.approx(0.3, abs=0.01)
    assert effect.surviving(start, start, start + noise) is None


@pytest.fixture
def wide(model_of):
    """With enough weights that rounding's noise is small beside the update."""
    return model_of(dtype="bfloat16", hidden_size=128, intermediate_size=512, head_dim=32)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "flags"), [("sft", {}), ("dyntrain", {}), ("dyntrain", {"quantize": "nf4", "add_tokens": "<x>"})]
)
def test_the_last_score_is_that_of_the_saved_weights(train, preview, wide, chats, command, flags):
    run = train(command, model=wide, eval_data=chats, learning_rate=1e-5, json=True, **flags)
    with torch.no_grad():
        saved = mean_loss(load(run.path / "model", dtype=torch.float32), preview(chats, model=run.path)).item()
    assert run.outcome.json["eval_loss"] == pytest.approx(saved, abs=1e-5)
    assert f"-> {run.outcome.json['eval_loss']:.4f}" in run.err
    if "add_tokens" not in flags:
        start = mean_loss(load(wide, dtype=torch.float32), preview(chats, model=wide)).item()
        assert run.outcome.json["base_eval_loss"] == pytest.approx(start, abs=1e-5)
    if command == "sft":
        base = run.outcome.json["base_eval_loss"]
        assert base - saved == pytest.approx(base - run.series("eval_loss")[-1], rel=0.2)
    unscored = train(command, model=wide, learning_rate=1e-5, **flags)
    assert unscored.sha == run.sha
    assert (
        train(command, model=wide, eval_data=chats, learning_rate=1e-5, stop_at_step=2, exits=75, **flags).again().sha
        == run.sha
    )


@pytest.mark.slow
def test_quantized_experts_are_scored_as_saved(train, tunecrate, model_of):
    flags = {"quantize": "nf4", "val_set_size": 3, "eval_on_start": True, "json": True}
    run = train("dyntrain", model=model_of("qwen3_moe", dtype="bfloat16"), **flags)
    scores = tunecrate("eval", run.path, compare=True, json=True).json
    assert scores["loss"] == pytest.approx(run.outcome.json["eval_loss"], abs=1e-5)
    assert scores["base"]["loss"] == pytest.approx(run.outcome.json["base_eval_loss"], abs=1e-5)


@pytest.mark.slow
def test_dpo_keeps_its_margin(train, tunecrate, wide, tmp_path):
    pairs = tiny.write_rows(tmp_path / "pairs.jsonl", tiny.pairs(8))
    run = train("dpo", model=wide, data=pairs, eval_data=pairs, learning_rate=1e-5)
    margin = tunecrate("eval", run.path, json=True).json["reward_margin"]
    assert margin == pytest.approx(run.record["saved_scores"]["eval_reward_margin"], abs=1e-4)
    assert margin == pytest.approx(run.series("eval_reward_margin")[-1], rel=0.15)


@pytest.mark.slow
def test_a_merge_keeps_a_small_adapter_and_says_how_much(train, tunecrate, wide, tmp_path, monkeypatch):
    run = train("lora", model=wide, learning_rate=3e-5, save_merged_model=True)
    merged = tunecrate("merge", run.path, output_dir=tmp_path / "merged", json=True)
    assert merged.json["effect_kept"] == pytest.approx(1, abs=0.15)
    again = tensors_in(run.path / "merged")
    assert all(torch.equal(again[name], tensor) for name, tensor in tensors_in(tmp_path / "merged").items())

    monkeypatch.setattr(rounding, "stochastic", lambda tensor, dtype, _seed: tensor.to(dtype))
    nearest = tunecrate("merge", run.path, output_dir=tmp_path / "nearest", json=True)
    assert nearest.json["effect_kept"] < 0.5
    assert f"keeps {nearest.json['effect_kept']:.0%} of the change" in nearest.err


def test_a_continued_run_rounds_with_new_random_numbers(train, wide):
    first = train("sft", model=wide, learning_rate=1e-5)
    second = train("sft", model=first.path, learning_rate=1e-5)
    name = "model.layers.0.mlp.up_proj.weight"
    moved = first.weights[name] != tensors_in(wide)[name], second.weights[name] != first.weights[name]
    is_large = tensors_in(wide)[name].abs() > 0.0625  # Each of these moves with a chance of a few percent.
    assert (moved[0] & moved[1])[is_large].sum() < 0.2 * moved[1][is_large].sum()
