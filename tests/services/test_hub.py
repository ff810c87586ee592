"""`--push_to_hub`, with the real client."""

import json
import shutil

import pytest
from huggingface_hub import constants, snapshot_download

from benchmarks import tiny
from tests.support.helpers import load, snapshot
from tests.support.servers import hub as stand_in
from tests.support.servers.hub import Repository
from trainer.errors import UsageError
from trainer.export.hub import upload
from trainer.model.saving.model_folder import ModelFolder
from trainer.settings.groups.output import HubSettings

NAME = "me/boats"


@pytest.fixture
def hub(monkeypatch):
    with stand_in.running() as server:
        # The client reads its variables once, so this process needs the constants too.
        for name, value in (
            ("HF_HUB_OFFLINE", False),
            ("HF_HUB_DISABLE_XET", True),
            ("HF_HUB_DISABLE_TELEMETRY", True),
        ):
            monkeypatch.setattr(constants, name, value)
            monkeypatch.setenv(name, str(int(value)))
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.address)
        monkeypatch.setenv("HF_ENDPOINT", server.address)
        monkeypatch.setenv("HF_TOKEN", stand_in.WRITING)
        yield server


@pytest.fixture
def push(train, hub):
    return lambda command="lora", **flags: train(command, **{"push_to_hub": True, "hub_model_id": "boats"} | flags)


NAME_THE_BASE = ("README.md", "adapter_config.json", "tunecrate.json")


def masked(files):
    return {name: None if name in NAME_THE_BASE else content for name, content in files.items()}


def contents(folder):
    return masked({path.name: path.read_bytes() for path in folder.glob("[!.]*")})


@pytest.mark.parametrize(
    ("flags", "part"),
    [
        ({}, "model"),
        ({"save_merged_model": True}, "merged"),
        pytest.param({"nproc": 2}, "model", marks=pytest.mark.slow),
    ],
)
def test_the_result_alone_goes_up_in_one_private_commit(push, hub, flags, part):
    run = push(**flags)
    (run.path / part / "notes.txt").write_text("mine")
    run.again()
    expected = contents(run.path / part)
    del expected["notes.txt"]
    (repository,) = hub.repositories.values()
    assert (repository.private, masked(repository.files), repository.commits) == (True, expected, 1)
    assert "README.md" in expected
    assert f"{hub.address}/{NAME}" in run.outcome.out
    assert not any(stand_in.WRITING.encode() in content for content, _ in snapshot(run.path).values())


def test_a_public_repository_is_used_only_when_asked_for(push, hub):
    push(hub_private_repo=False)
    assert not hub.repositories[NAME].private
    assert "is public" in push(exits=2).err
    push(hub_model_id="other")
    assert "is private" in push(hub_model_id="other", hub_private_repo=False, exits=2).err


@pytest.mark.parametrize(
    ("token", "name", "message"),
    [
        (stand_in.READING, NAME, "doesn't let this token write"),
        ("hf_unknown", "boats", "doesn't let this token write"),
        (stand_in.WRITING, "others/boats", "doesn't let this token write"),
        (stand_in.WRITING, "me/a b", "can't name a repository"),
        (stand_in.WRITING, "me/foreign", "holds files that tunecrate didn't upload"),
    ],
)
def test_access_is_checked_before_training(push, hub, monkeypatch, token, name, message):
    hub.repositories |= {NAME: Repository(True), "me/foreign": Repository(True, {"config.json": b"{}"})}
    monkeypatch.setenv("HF_TOKEN", token)
    run = push(hub_model_id=name, exits=2)
    assert message in run.err
    assert not (run.path / "run.json").exists()


def test_the_same_command_finishes_a_failed_upload(push, hub):
    hub.failing = "/commit/"
    run = push(exits=1)
    assert "The result is safe" in run.err
    before, hub.failing = snapshot(run.path / "model"), None
    run.again()
    assert snapshot(run.path / "model") == before
    assert (masked(hub.repositories[NAME].files), hub.uploads) == (contents(run.path / "model"), 1)


def test_an_outage_keeps_no_resumed_run_from_training(push, hub):
    run = push(stop_at_step=2, exits=75)
    assert not hub.repositories[NAME].files
    hub.failing = "."
    assert "The result is safe" in run.again(exits=1).err
    assert run.record["status"] == "finished"


def test_a_finished_run_can_be_pushed_later_and_keeps_an_edited_card(train, hub):
    run = train("lora")
    run.again(push_to_hub=True)
    files = hub.repositories[f"me/{run.path.name}"].files
    files["README.md"] = b"My own words"
    run.again(push_to_hub=True, save_merged_model=True, overwrite=True)
    assert (masked(files), files["README.md"]) == (contents(run.path / "merged"), b"My own words")


def test_a_secret_in_the_result_stays_here(push, hub, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text(f"{{# {stand_in.WRITING} #}}" + "{% for m in messages %}{{ m.content }}</s>{% endfor %}")
    assert "holds the value of HF_TOKEN" in push(chat_template=template, exits=2).err
    assert not hub.repositories[NAME].files


@pytest.mark.parametrize("merged", [False, True])
def test_no_local_path_and_no_row_goes_up(train, push, hub, model, chats, tmp_path, merged):
    base = shutil.copytree(model, tmp_path / ("a long name that YAML folds " * 4) / "my base")
    config = json.loads((base / "config.json").read_text()) | {"_name_or_path": str(tmp_path / "earlier")}
    (base / "config.json").write_text(json.dumps(config))
    shutil.copy(chats, base / "rows.jsonl")
    (base / "training_args.json").write_text(json.dumps({"output": str(tmp_path)}))
    parent = train("lora", model=base, val_set_size=3, system_prompt="/no_think/please")
    run = push(model=parent.path, val_set_size=3, eval_samples=1, save_merged_model=merged)
    files = hub.repositories[NAME].files
    for private in (
        tmp_path.parent.name,
        "folds",
        json.loads(chats.read_text().splitlines()[0])["messages"][-2]["content"] + '"',
    ):
        assert [name for name, content in files.items() if private.encode() in content] == []
    provenance = json.loads(files["tunecrate.json"])
    assert (provenance["base_model"], provenance["system_prompt"]) == ("./my base", "/no_think/please")
    assert json.loads((run.path / "model/adapter_config.json").read_text())["base_model_name_or_path"] == str(base)


def test_a_password_that_version_1_stored_stays_here(train, hub):
    folder = train("lora").path / "model"
    entry = {"at": ["system_prompt"], "parts": ["https://me:hunter2@host/"]}
    (folder / "tunecrate.json").write_text(json.dumps({"redacted": [entry]}))
    with pytest.raises(UsageError, match="nothing is uploaded"):
        upload(HubSettings(push_to_hub=True, hub_model_id=NAME), folder, ModelFolder(folder))
    assert not hub.repositories[NAME].files


def test_a_full_quota_is_not_blamed_on_the_token(push, hub):
    hub.is_full = True
    run = push(exits=2)
    assert "storage limit reached" in run.err and "The result is safe" in run.err and "HF_TOKEN" not in run.err
    hub.is_full = False
    run.again()
    assert hub.repositories[NAME].commits == 1


@pytest.mark.parametrize("offline", [False, True])
def test_a_model_from_hf_download(train, tunecrate, hub, model, tmp_path, monkeypatch, offline):
    folder = shutil.copytree(model, tmp_path / "sharded", ignore=shutil.ignore_patterns("*.safetensors"))
    load(model).save_pretrained(folder, max_shard_size="60KB")
    files = {path.name: path.read_bytes() for path in folder.iterdir()} | {"original/config.json": b"{}"}
    hub.repositories["me/base"] = Repository(False, files)
    cached = snapshot_download("me/base", cache_dir=tmp_path / "hub", max_workers=1)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    hub.failing = "." if offline else None
    run = train(model="me/base", cache_dir=tmp_path)
    assert run.sha == train(model=folder).sha
    assert not (run.path / "model/original").exists()
    if offline:
        shard = min(name for name in files if name.endswith(".safetensors"))
        (tmp_path / cached / shard).unlink()
        assert f"The cache lacks {shard}" in train(model="me/base", cache_dir=tmp_path, exits=1).err


def test_a_data_set_that_needs_a_config_lists_them(train, tmp_path, monkeypatch):
    import datasets

    names = ("boats", "maps")
    for name in names:
        tiny.write_rows(tmp_path / f"{name}.jsonl", tiny.chats(2))
    configs = "".join(f"- config_name: {name}\n  data_files: {name}.jsonl\n" for name in names)
    (tmp_path / "README.md").write_text(f"---\nconfigs:\n{configs}---\n")
    load_dataset = datasets.load_dataset  # A folder has its configs in its card, as a repository does.
    monkeypatch.setattr(datasets, "load_dataset", lambda _, *rest, **named: load_dataset(str(tmp_path), *rest, **named))
    for config in (None, "rivers"):
        assert "boats, maps" in train(data="me/rows", dataset_config=config, cache_dir=tmp_path / "cache", exits=2).err


@pytest.mark.slow
def test_merge_does_not_merge_again_to_finish_an_upload(train, tunecrate, hub, tmp_path):
    flags = {"adapter": train("lora").path, "output_dir": tmp_path / "boats", "push_to_hub": True}
    hub.failing = "/commit/"
    tunecrate("merge", exits=1, **flags)
    hub.failing = None
    assert "already holds this merge" in tunecrate("merge", **flags).err
    assert masked(hub.repositories[NAME].files) == contents(tmp_path / "boats")
    assert "--overwrite" in tunecrate("merge", exits=2, **flags | {"adapter": train("lora", seed=5).path}).err


@pytest.mark.service
def test_an_export_goes_up(model_of, tunecrate, push, hub, tmp_path):
    tunecrate("export", model_of(for_gguf=True), output_dir=tmp_path / "boats", check=False, push_to_hub=True)
    assert masked(hub.repositories[NAME].files) == contents(tmp_path / "boats")
    assert not any(bytes(tmp_path.parent) in content for content in hub.repositories[NAME].files.values())
    assert {"model.gguf", "Modelfile", "README.md"} <= hub.repositories[NAME].files.keys()
    (tmp_path / "boats/Modelfile").write_text("FROM ./model.gguf\n")
    tunecrate("export", model_of(for_gguf=True), output_dir=tmp_path / "boats", check=False, push_to_hub=True)
    assert hub.repositories[NAME].files["Modelfile"] == b"FROM ./model.gguf\n"
    assert "holds a GGUF export" in push(exits=2).err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"hub_model_id": "boats"}, "nothing is uploaded"),
        ({"push_to_hub": True}, "HF_HUB_OFFLINE"),
        ({"push_to_hub": True, "sweep": "learning_rate=1e-3,1e-2", "learning_rate": None}, "several runs"),
    ],
)
def test_a_hub_flag_takes_effect_or_is_refused(train, flags, message):
    assert message in train(exits=2, **flags).err
