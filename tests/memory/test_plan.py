"""The plan for real models, from their configs alone."""

import pytest
from transformers import Qwen3Config, Qwen3MoeConfig

from benchmarks import tiny
from trainer.doctor.samples import SHAPES
from trainer.run import upgrade

GIB = 2**30
CONFIGS = {
    "Qwen3-8B": Qwen3Config(**SHAPES["Qwen3-8B"]._asdict(), dtype="bfloat16", max_position_embeddings=2**20),
    "Qwen3-30B-A3B": Qwen3MoeConfig(
        num_hidden_layers=48, num_attention_heads=32, num_key_value_heads=4, head_dim=128, dtype="bfloat16"
    ),
}
ORDINARY = [1000] * 31


@pytest.fixture
def dry_run(tunecrate, tmp_path):
    """Plans two steps of `lora` over nf4 in 24 GiB, each on all rows."""

    def call(lengths, name="Qwen3-8B", command="lora", **flags):
        CONFIGS[name].save_pretrained(tmp_path / name)
        tiny.tokenizer().save_pretrained(tmp_path / name)
        rows = [{"input_ids": [6 + row] + [7] * (length - 1)} for row, length in enumerate(lengths)]
        usual = {"model": tmp_path / name, "data": tiny.write_rows(tmp_path / "rows.jsonl", rows), "max_steps": 2}
        usual |= {"global_batch_size": len(rows), "quantize": "nf4", "device_memory": 24, "json": True}
        return tunecrate(command, dry_run=True, **usual | flags)

    return call


def policies(plan):
    return [tuple(tier["policy"].values()) for tier in plan["tiers"]]


def test_100_000_tokens_of_qwen3_8b_fit_in_24_gib(dry_run):
    plan = dry_run([*ORDINARY, 100_000]).json
    assert plan["fits"]
    assert plan["device_memory"] <= 0.9 * 24 * GIB
    assert plan["offloaded"] == pytest.approx(36 * 100_000 * 4096 * 2, rel=0.02)
    assert plan["host_memory"] > plan["offloaded"]
    # Each way to save memory comes only when the one before it is used up.
    *recomputing, offloading, tiling = policies(plan)
    assert recomputing == [(layers, False, None) for layers, *_ in sorted(recomputing)]
    assert recomputing[0][0] == 0
    assert recomputing[-1][0] >= 35  # Recomputing the top block saves nothing.
    assert offloading == (36, True, None)
    assert tiling == (36, True, 8192)
    assert plan["settings"]["tile_above"] == plan["tiers"][-2]["tokens"]
    assert plan["settings"]["recompute_layers"] is None  # Or a replay would give it to every micro-batch.


@pytest.mark.slow
def test_a_long_row_costs_only_itself(dry_run):
    without = dry_run(ORDINARY).json
    text = dry_run([*ORDINARY, 32_768], json=None).out
    assert without["micro_batch_tokens"] >= 2048
    assert f"{without['micro_batch_tokens']:,} tokens, 0 layers recomputed" in text
    assert "the longest has 32,767 tokens, 36 layers recomputed" in text
    assert "tiles" not in text


@pytest.mark.slow
def test_the_length_that_would_fit_does(dry_run):
    plan = dry_run([300_000]).json
    length = plan["length_that_fits"]
    assert not plan["fits"]
    assert 100_000 < length < 300_000
    assert dry_run([300_000], max_length=length).json["device_memory"] == pytest.approx(0.9 * 24 * GIB, rel=0.01)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"recompute_layers": 30, "offload_activations": False}, {(30, False)}),
        ({"gradient_checkpointing": False}, {(0, False)}),
        ({"offload_activations": True}, {(36, True)}),
    ],
)
def test_flags_decide_for_every_micro_batch(dry_run, flags, expected):
    plan = dry_run([*ORDINARY, 60_000], **flags).json
    assert {policy[:2] for policy in policies(plan)} == expected


@pytest.mark.slow
def test_a_mixture_recomputes_to_keep_large_micro_batches(dry_run):
    plan = dry_run(ORDINARY, "Qwen3-30B-A3B", device_memory=48).json
    assert plan["fits"]
    assert plan["micro_batch_tokens"] == 16_384
    assert plan["recompute_layers"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(("gib", "quantize"), [(24, None), (16, "nf4")])
def test_train_quantizes_only_what_does_not_fit_otherwise(dry_run, gib, quantize):
    plan = dry_run([1000, 24_000], command="train", quantize=None, device_memory=gib).json
    assert plan["fits"]
    assert plan["settings"]["quantize"] == quantize


def test_offloading_is_refused_where_it_cannot_take_effect(train):
    assert "there is no GPU" in train(offload_activations=True, exits=2).err
    assert "recomputed layers" in train(offload_activations=True, gradient_checkpointing=False, exits=2).err


def test_a_run_from_before_tiling_is_never_tiled(train):
    record = train(max_steps=1).record
    del record["settings"]["tile_above"]
    record["plan"]["device"] = "cuda"
    assert upgrade.record(record)["settings"]["tile_above"] == 0
