"""A name means one place, and no command writes over what it reads."""

import pytest

from benchmarks import tiny
from tests.support.helpers import snapshot


@pytest.fixture
def volumes(monkeypatch, tmp_path):
    for name, variable in (("data", "TUNECRATE_DATA"), ("outputs", "TUNECRATE_OUTPUTS")):
        (tmp_path / name).mkdir()
        monkeypatch.setenv(variable, str(tmp_path / name))
    monkeypatch.chdir(tmp_path / "outputs")
    return tmp_path / "data", tmp_path / "outputs"


@pytest.mark.parametrize("name", ["chats.jsonl", "*.jsonl"])
def test_a_name_on_both_volumes_is_refused(tunecrate, model, volumes, name):
    data, outputs = volumes
    tiny.write_rows(data / "chats.jsonl", tiny.chats(3))
    assert len(tunecrate("preview", model=model, data=name, limit=0, json=True).lines) == 3
    tiny.write_rows(outputs / "chats.jsonl", tiny.chats(5))
    assert f"could be {data / name} or {outputs / name}" in tunecrate("preview", model=model, data=name, exits=2).err
    assert len(tunecrate("preview", model=model, data=outputs / name, limit=0, json=True).lines) == 5


def test_an_old_run_on_the_data_volume_is_not_taken_for_the_new_one(train, tunecrate, volumes, monkeypatch, tmp_path):
    for volume in volumes:
        train("lora", output_dir=volume / "run")
    for folder in (volumes[1], tmp_path):
        monkeypatch.chdir(folder)
        assert "Give the whole path" in tunecrate("merge", adapter="run", output_dir="merged", exits=2).err


@pytest.mark.parametrize("flag", ["output_dir", "model_dir"])
@pytest.mark.parametrize("given", ["", "model"])
def test_the_base_under_an_adapter_is_an_input(train, tunecrate, tmp_path, flag, given):
    full = train("sft", model_dir=tmp_path / "copy")
    base = full.path if flag == "output_dir" else tmp_path / "copy"
    adapter = train("lora", model=base)
    before = snapshot(base)
    refused = train("lora", model=adapter.path / given, overwrite=True, exits=2, **{flag: base})
    assert "depends on" in refused.err and f"--{flag}" in refused.err
    tunecrate("merge", adapter.path, model=full.path / "model", output_dir=base, overwrite=True, exits=2)
    assert snapshot(base) == before


def test_a_model_made_of_links_depends_on_their_targets(train, tmp_path):
    full = train("sft")
    (tmp_path / "links").mkdir()
    for path in (full.path / "model").iterdir():
        (tmp_path / "links" / path.name).symlink_to(path)
    assert "is an input" in train("lora", model=tmp_path / "links", output_dir=full.path, overwrite=True, exits=2).err


def test_a_template_in_the_result_is_an_input(train):
    run = train("sft")
    assert "is an input" in run.again(chat_template=run.path / "model/chat_template.jinja", overwrite=True, exits=2).err


def test_the_parent_of_an_input_is_an_input(train):
    first = train("lora")
    second = train("lora", model=first.path)
    assert "depends on" in train("lora", model=second.path, output_dir=first.path, overwrite=True, exits=2).err


def test_a_sweep_checks_every_points_place_first(train, tmp_path):
    point = train("lora", output_dir=tmp_path / "sweep/lora_dropout-0.2")
    flags = {"sweep": "{lora_dropout: [0.1, 0.2]}", "output_dir": tmp_path / "sweep", "overwrite": True}
    assert "is an input" in train("lora", model=point.path, exits=2, **flags).err
    assert not (tmp_path / "sweep/lora_dropout-0.1").exists()


def test_a_run_that_is_named_after_its_data_resumes_and_can_be_named(train, tunecrate, volumes):
    data, outputs = volumes
    (data / "rows").mkdir()
    tiny.write_rows(data / "rows/chats.jsonl", tiny.chats(5))
    finished = train(data="rows", output_dir="rows", max_steps=2, stop_at_step=1, exits=75).again()
    assert f"tunecrate chat {outputs / 'rows'}" in finished.outcome.out
    assert tunecrate("eval", "outputs/rows", data="rows", json=True).json["examples"] == 5
