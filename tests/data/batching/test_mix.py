"""Several sources in one run."""

from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import tiny
from tests.support.helpers import load, mean_loss
from trainer.data.batching import mix
from trainer.errors import UsageError
from trainer.settings.groups.training import BatchSettings


@given(
    st.lists(st.tuples(st.integers(1, 30), st.integers(1, 9)), min_size=2, max_size=4),
    st.integers(1, 9),
    st.integers(1, 3),
)
def test_every_stretch_has_the_shares_and_an_epoch_is_the_first_source(sources, batch, epochs):
    sizes, weights = zip(*sources, strict=True)
    shares, settings = (
        [Fraction(weight, sum(weights)) for weight in weights],
        BatchSettings(global_batch_size=batch, num_train_epochs=epochs),
    )
    sampler, fresh = (mix.MixedSampler(np.ones(sum(sizes), int), settings, 8, sizes, shares) for _ in range(2))
    steps = [sampler.examples(step) for step in range(1, sampler.steps + 1)]
    assert [fresh.examples(step) for step in range(sampler.steps, 0, -1)] == steps[::-1]
    assert all(len(step) == batch for step in steps[:-1]) and steps[-1]
    owner, seen = np.repeat(np.arange(len(sizes)), sizes), Counter()
    for step in steps:
        seen.update(owner[step])
        assert all(abs(seen[source] - share * seen.total()) < 1.5 for source, share in enumerate(shares))
    uses = np.bincount(np.concatenate(steps), minlength=sum(sizes))
    assert uses.tolist() == sampler.uses().tolist() and set(uses[owner == 0]) == {epochs}
    assert all(np.ptp(uses[owner == source]) <= 1 for source in range(len(sizes)))


@given(st.lists(st.text("ab=1.-%e 0", max_size=6), max_size=3))
def test_weights_are_read_or_refused(entries):
    try:
        assert sum(mix.read_weights(entries, ["a", "b"])) == 1
    except UsageError as error:
        assert "--data_weights" in str(error)


def test_sources_are_named_by_their_stems():
    paths = ["/x/new.jsonl.gz", "/x/train.csv", "/y/train.csv", "/z/a.csv", "/z/a.json", "org/set (train)"]
    assert mix.source_names(paths) == ["new", "x/train", "y/train", "a.csv", "a.json", "set"]


@pytest.fixture
def sources(tmp_path, chats):
    (tmp_path / "pairs.csv").write_text(
        "prompt,completion\nred,\n" + "".join(f"{word},{word} boat\n" for word in tiny.WORDS[:5])
    )
    notes = tiny.write_rows(tmp_path / "notes.jsonl", [{"text": f"the old maps {number}"} for number in range(40)])
    return chats, tmp_path / "pairs.csv", notes


@pytest.mark.slow
def test_a_mix_is_counted_scored_and_resumed_by_source(train, tunecrate, model, sources):
    flags = {"data": ",".join(map(str, sources)), "data_weights": "pairs=1,notes=1,chats=2", "val_set_size": 6}
    flags |= {"max_steps": None, "num_train_epochs": 2}
    run = train("lora", **flags)
    counts = run.record["data"]["counts"]["train"]["sources"]
    assert {
        name: [own[key] for key in ("read", "dropped", "held_out", "drawn", "passes")] for name, own in counts.items()
    } == {
        "chats": [13, 0, 1, 24, 2],
        "pairs": [6, 1, 1, 12, 3],
        "notes": [40, 0, 4, 12, 1 / 3],
    }
    assert tunecrate("lora", model=model, dry_run=True, json=True, **flags).json["mix"] == {
        "chats": 24,
        "pairs": 12,
        "notes": 12,
    }
    assert "share of trained tokens" in (run.path / "report.html").read_text()
    scored = tunecrate("eval", run.path, json=True).json
    assert [scored[f"loss/{name}"] for name in counts] == pytest.approx(
        [run.lines[-1][f"eval_loss/{name}"] for name in counts], abs=1e-5
    )
    stopped = train("lora", stop_at_step=5, exits=75, **flags)
    assert "data_weights was" in stopped.again(data_weights="1,1,1", exits=2).err
    stopped.again().assert_same_as(run)
    shown = tunecrate("preview", model=model, limit=1, **flags).out
    assert all(f"--- {name}, example 1" in shown for name in counts) and "passes" in shown


def test_each_held_out_source_has_the_loss_of_its_own_rows(train, preview, sources):
    run = train(eval_data=",".join(map(str, sources)))
    for path in sources:
        expected = mean_loss(load(run.path / "model"), preview(path)).item()
        assert run.lines[-1][f"eval_loss/{path.stem}"] == pytest.approx(expected, abs=1e-5)


def test_a_folder_can_take_one_weight_and_packing_keeps_the_shares(tunecrate, model, chats, tmp_path):
    (tmp_path / "shards").mkdir()
    for number in range(3):
        tiny.write_rows(tmp_path / f"shards/{number}.jsonl", [{"text": "red boat"}] * 20)
    flags = {"data": f"{chats},{tmp_path / 'shards'}", "data_weights": "1,3", "packing": True, "max_length": 100}
    drawn = tunecrate("sft", model=model, dry_run=True, json=True, num_train_epochs=50, **flags).json["mix"]
    assert drawn == pytest.approx({"chats": 650, "shards": 1950}, rel=0.02)


@pytest.mark.parametrize(
    ("weights", "message"), [("1,2", "one weight for each"), ("1,0,1", "above 0"), ("chat=1", "Did you mean")]
)
def test_bad_weights_are_refused(train, sources, weights, message):
    assert message in train(data=",".join(map(str, sources)), data_weights=weights, exits=2).err


@pytest.mark.parametrize(("weights", "message"), [("1e-9,1", "less than a millionth"), ("1e-5,1", "an epoch")])
def test_a_vanishing_weight_is_refused(train, chats, tmp_path, weights, message):
    other = tiny.write_rows(tmp_path / "other.jsonl", tiny.chats(3))
    assert message in train(data=f"{chats},{other}", data_weights=weights, max_steps=None, exits=2).err
