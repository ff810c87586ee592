"""Every family in docs/models.md trains by every method, and its result is a drop-in for its base."""

import re

import pytest
import torch
from peft import PeftModel

from benchmarks.families import FAMILIES
from tests.support import pairwise
from tests.support.helpers import ROOT, mean_loss, served, tensors_in
from trainer.model.layers import compressed, quantized

IDS = torch.tensor([[0, 7, 20, 33, 9, 150, 5, 2, 270, 280, 290, 11, 12, 300, 8, 301]])
SHORT = {"max_steps": 2, "shuffle": False, "learning_rate": 3e-3}
ROTATION = {"reshuffle_steps": 1}
RUNS = {
    "lora": ("lora", {}),
    "nf4": ("lora", {"quantize": "nf4"}),
    "int8": ("int8", {}),
    "sft": ("sft", {}),
    "dyntrain": ("dyntrain", ROTATION),
    "dyntrain nf4": ("dyntrain", ROTATION | {"quantize": "nf4"}),
}


def documented():
    table = re.search(r"^\| Family \|.*?\n\n", (ROOT / "docs/models.md").read_text(), re.MULTILINE | re.DOTALL)[0]
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.strip().splitlines())
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}


@torch.no_grad()
def logits(network):
    return network.eval()(input_ids=IDS, use_cache=False).logits


@pytest.fixture
def first_loss(preview, chats):
    @torch.no_grad()
    def of(base):
        return float(mean_loss(served(base), preview(chats, model=base)[:4]))

    return of


def assert_drop_in(result, base):
    old = tensors_in(base)
    new = tensors_in(result)
    assert {name: (value.shape, value.dtype) for name, value in new.items()} == {
        name: (value.shape, value.dtype) for name, value in old.items()
    }
    changed = [name for name in old if not torch.equal(old[name], new[name])]
    assert changed and not [name for name in changed if re.search(r"vis(ion|ual)|multi_modal|mtp\.", name)]
    for path in base.iterdir():
        if path.name not in ("model.safetensors", "generation_config.json"):
            assert (result / path.name).read_bytes() == path.read_bytes(), path.name


def test_the_table_lists_the_families_that_are_tested():
    assert list(documented()) == list(FAMILIES)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("family", FAMILIES)
def test_an_adapter_acts_on_the_checkpoints_own_class_and_merges_into_it(
    train, tunecrate, base_of, first_loss, tmp_path, family
):
    base = base_of(family)
    row = documented()[family]
    run = train("lora", model=base, **SHORT)
    assert run.losses[0] == pytest.approx(first_loss(base), abs=2e-5)
    adapted = logits(PeftModel.from_pretrained(served(base), run.path / "model"))
    assert (adapted - logits(served(base))).abs().max() > 0.01
    tunecrate("merge", run.path, output_dir=tmp_path / "exact", save_dtype="fp32")
    torch.testing.assert_close(logits(served(tmp_path / "exact")), adapted, atol=1e-4, rtol=1e-4)
    tunecrate("merge", run.path, output_dir=tmp_path / "merged", check=False)
    assert_drop_in(tmp_path / "merged", base)

    assert run.record["attention"] == "sdpa" and row["Padding"] == "none"
    assert (not row["Shared prefixes"].startswith("no")) == (max(run.series("tokens_saved")) > 0)
    assert (row["Experts"] == "adapted") == any(".experts." in name for name in run.weights)
    assert ("vision" in row["Carried over"]) == any(re.search("vis(ion|ual)", name) for name in tensors_in(base))
    assert not [name for name in run.weights if re.search(r"\.(gate|router)\.|vis(ion|ual)", name)]


def check_run(train, base, first_loss, kind, tolerance):
    command, flags = RUNS[kind]
    if "nf4" in kind:
        tolerance = 0.4
    elif kind == "int8":
        tolerance = 0.1
    whole = train(command, model=base, **SHORT, **flags)
    assert whole.losses[0] == pytest.approx(first_loss(base), abs=tolerance)
    stopped = train(command, model=base, **SHORT, **flags, stop_at_step=1, exits=75)
    stopped.again(gradient_checkpointing=True).assert_same_as(whole)
    if command in ("sft", "dyntrain"):
        assert_drop_in(whole.path / "model", base)
    return whole


def experts_first():
    """In this order, the rotation gives every method both a mixture of experts and a dense model."""
    table = documented()
    return sorted(FAMILIES, key=lambda family: not table[family]["Experts"])


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(("family", "kind"), pairwise.cases(experts_first(), RUNS))
def test_every_method_starts_at_the_plain_loss_and_resumes_exactly(train, base_of, first_loss, family, kind):
    check_run(train, base_of(family), first_loss, kind, 2e-5)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(("family", "kind"), pairwise.cases(FAMILIES, ["lora", "nf4", "sft", "dyntrain nf4"]))
def test_every_family_on_a_gpu(train, base_of, first_loss, family, kind):
    assert check_run(train, base_of(family), first_loss, kind, 0.08).record["attention"] != "padded"


@pytest.mark.slow
def test_nf4_gives_the_loss_of_the_rounded_weights_where_rounding_matters_most(train, base_of, preview, chats):
    """Gemma 4 doesn't scale its attention scores, so at its real head size nf4 moves a random model's loss far."""
    base = base_of("Gemma 4")
    network = served(base)
    for name in quantized.linears(network):
        weight = network.get_submodule(name).weight
        weight.data = compressed.nf4_round_trip(weight.data)
    expected = mean_loss(network, preview(chats, model=base)[:4]).item()
    assert train("lora", model=base, quantize="nf4", **SHORT).losses[0] == pytest.approx(expected, abs=1e-3)
