"""No command removes or changes a file that it didn't write."""

import itertools
import json
import os
import random
import shutil
from pathlib import Path

import pytest

from tests.support.helpers import load, snapshot, words
from trainer import cli
from trainer.model.saving import weight_files
from trainer.model.saving.model_folder import ModelFolder
from trainer.storage import files

LISTING = ".tunecrate-model.json"
FOLDERS = (
    *("run", "run/model", "run/merged", "run/masters", "run/trackers/tensorboard", "run/checkpoints"),
    *("run/checkpoints/step-1", "run/checkpoints/step-2", "copy", "copy/.git", "merged", "merged/.git", "scores"),
)
NAMES = ("notes.txt", ".env", "net.py", "mine.safetensors", "README.md", "eval-1.json", ".step-notes/a", ".lock")
OUR_NAMES = {
    "run": ("run.json", "metrics.jsonl", "report.html"),
    "scores": ("eval.json", "predictions.jsonl"),
    **dict.fromkeys(("run/model", "copy", "merged"), ("config.json", "adapter_config.json", "model.safetensors")),
}


def plant(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text('{"mine": 1}')
    return {folder / name: snapshot(folder)[folder / name] for name in names}


def survived(planted):
    return all(path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) == was for path, was in planted.items())


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("seed", range(3))
def test_no_command_removes_or_changes_a_file_that_it_didnt_write(model, chats, tmp_path, capsys, seed):
    rng, planted = random.Random(seed), {}
    training = {"model": model, "data": chats, "output_dir": tmp_path / "run", "model_dir": tmp_path / "copy"}
    training |= {"max_steps": 3, "global_batch_size": 2, "learning_rate": 1e-2, "save_steps": 1, "save_total_limit": 1}
    lora = words("lora", save_merged_model=True, **training)
    merge = words("merge", tmp_path / "run", output_dir=tmp_path / "merged", check=False)
    score = words("eval", model, data=chats, generate=True, limit=1, max_new_tokens=2, output_dir=tmp_path / "scores")
    rotate = words("dyntrain", reshuffle_steps=1, max_instant_params=0.016, **training)
    replacing = [
        [[*lora, "--overwrite", "--stop_at_step=2"], lora, [*merge, "--overwrite"]],
        [[*score, "--system_prompt=red"], [*score, "--overwrite"]],
        [[*rotate, "--overwrite"]],
        [words("sft", overwrite=True, **training)],
    ]
    rng.shuffle(replacing)

    def plant_new(*paths):
        new = plant(tmp_path, *(path for path in paths if not (tmp_path / path).exists()))
        planted.update(new)
        return new

    plant_new("copy/.git/HEAD", "merged/.git/HEAD", "run/notes.txt")
    for argv in (lora, merge, score):
        assert cli.main(argv) == 0
    for argv in itertools.chain(*replacing):
        plant_new(*(f"{folder}/{rng.choice(NAMES)}" for folder in FOLDERS if rng.random() < 0.6))
        if (card := tmp_path / rng.choice(("copy", "merged", "run/model")) / "README.md").exists():
            planted |= plant(card.parent, card.name)
        folder = rng.choice(list(OUR_NAMES))
        clashes = plant_new(f"{folder}/{rng.choice(OUR_NAMES[folder])}")
        code = cli.main(argv)
        assert survived(planted), argv
        for path in clashes:
            path.unlink()
            del planted[path]
        # A refusal keeps every file, and so proves little: each command must also get its work done.
        if code == 2 and clashes:
            code = cli.main(argv)
        assert code == (75 if "--stop_at_step=2" in argv else 0), capsys.readouterr().err
        assert survived(planted), argv


def test_a_repository_keeps_its_files_and_a_link_is_followed(train, tunecrate, tmp_path):
    planted = plant(tmp_path, "a/.git/HEAD", "a/.env", "b/.git/HEAD")
    (tmp_path / "link").symlink_to(tmp_path / "a")
    (tmp_path / "dangling").symlink_to(tmp_path / "new")
    run = train("lora", model_dir=tmp_path / "b")
    for name in ("link", "dangling"):
        tunecrate("merge", run.path, output_dir=tmp_path / name, check=False)
        assert (tmp_path / name).is_symlink()
    assert survived(planted)
    assert all((tmp_path / name).exists() for name in ("a/config.json", "new/config.json", "b/adapter_config.json"))


@pytest.mark.parametrize("version", ["1.0", "now"])
def test_new_shards_replace_the_single_file(train, tunecrate, tmp_path, monkeypatch, version):
    run, target = train("lora"), tmp_path / "merged"
    tunecrate("merge", run.path, output_dir=target, check=False)
    if version == "1.0":
        (target / LISTING).unlink()
    planted, inode = plant(target, "notes.txt", "tokenizer.model"), target.stat().st_ino
    monkeypatch.setattr(weight_files, "SHARD_BYTES", 60_000)
    tunecrate("merge", run.path, output_dir=target, check=False, overwrite=True, save_dtype="bf16")
    assert not (target / "model.safetensors").exists()
    assert load(target).dtype.itemsize == 2
    assert "README.md" in ModelFolder(target).ours()
    assert survived(planted)
    assert target.stat().st_ino == inode  # The folder itself stays, as a mount point must.
    plant(target, "generation_config.json")
    assert "has changed since" in tunecrate("merge", run.path, output_dir=target, overwrite=True, exits=2).err


@pytest.mark.parametrize("version", ["1.0", "now"])
def test_two_runs_dont_share_a_model_dir_unasked(train, tmp_path, version):
    shared = tmp_path / "shared"
    first = train(model_dir=shared)
    for folder in (shared, first.path / "model") if version == "1.0" else ():
        (folder / LISTING).unlink()
    planted = plant(shared, "notes.txt")
    assert "already finished" in first.again().err
    before = snapshot(shared)
    assert "didn't make" in train(model_dir=shared, seed=1, exits=2).err
    second = train(model_dir=shared, seed=1, overwrite=True, stop_at_step=2, exits=75)
    assert snapshot(shared) == before
    second.again(overwrite=None)
    assert (shared / "model.safetensors").read_bytes() == (second.path / "model" / "model.safetensors").read_bytes()
    assert "already finished" not in first.again(exits=2).err
    assert survived(planted)


def test_a_result_that_arrives_in_mid_run_is_not_replaced(train, tmp_path):
    slow = train(model_dir=tmp_path / "shared", overwrite=True, stop_at_step=2, exits=75)
    train(model_dir=tmp_path / "shared", seed=1)
    assert "didn't make" in slow.again(overwrite=None, exits=2).err


def test_no_model_is_put_among_the_files_of_a_run(train, tunecrate, model, tmp_path):
    first, second = train("lora"), train("lora", seed=1)
    before = snapshot(first.path)
    for place in (first.path, first.path / "model", first.path / "checkpoints" / "best"):
        assert "the run in" in train(model_dir=place, overwrite=True, exits=2).err
        assert "the run in" in tunecrate("merge", second.path, output_dir=place, overwrite=True, exits=2).err
    assert snapshot(first.path) == before
    new = tmp_path / "new"
    assert "belongs to the run" in train(output_dir=new, model_dir=new / "checkpoints", exits=2).err
    assert not new.exists()
    assert "Choose another --model_dir" in train(model_dir=model, exits=2).err


def test_overwrite_needs_a_record_of_ours(train, tmp_path):
    planted = plant(tmp_path / "project", "run.json", "model/net.py", "metrics.jsonl")
    assert "didn't write" in train(output_dir=tmp_path / "project", overwrite=True, exits=2).err
    assert snapshot(tmp_path / "project") == planted
    run = train()
    (run.path / "run.json").write_text("")
    assert "damaged" in run.again(exits=2).err
    assert len(run.again(overwrite=True, max_steps=2).losses) == 2


def test_overwrite_keeps_what_merge_wrote_and_a_linked_checkpoints_folder(train, tunecrate, tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "checkpoints").symlink_to(tmp_path / "disk")
    run = train("lora", output_dir=tmp_path / "run")
    tunecrate("merge", run.path, output_dir=run.path / "merged", check=False)
    before = snapshot(run.path / "merged")
    run.again(overwrite=True, max_steps=2)
    assert snapshot(run.path / "merged") == before
    assert [path.name for path in (tmp_path / "disk").iterdir()] == ["step-2"]


@pytest.mark.slow
def test_a_second_eval_keeps_the_first(tunecrate, model, chats, tmp_path):
    def score(limit, **flags):
        flags |= {"generate": True, "max_new_tokens": 2, "limit": limit, "output_dir": tmp_path}
        return tunecrate("eval", model, data=chats, **flags).err

    score(1)
    (tmp_path / ".tunecrate-evaluation.json").unlink()  # As version 1.0 left it.
    assert "predictions-1.jsonl" in score(2)
    score(3)
    score(3)
    score(4, overwrite=True)
    counts = {path.name: len(path.read_text().splitlines()) for path in tmp_path.glob("predictions*")}
    assert counts == {"predictions-1.jsonl": 1, "predictions-2.jsonl": 2, "predictions.jsonl": 4}
    plant(tmp_path, "eval.json")
    assert "not replaced" in score(1, overwrite=True, exits=2)


def write_model(folder, contents):
    with ModelFolder(folder).replacing() as staging:
        for name, text in contents.items():
            (staging / name).write_text(text)


def test_a_replacement_that_is_cut_short_never_mixes_two_models(tmp_path, monkeypatch):
    """The folder is copied before each file operation, as a kill at that moment would leave it."""
    old = {"config.json": "1", "model.safetensors": "1", "tokenizer.json": "1"}
    new = {"config.json": "2", "model-00001-of-00001.safetensors": "2", "tokenizer.json": "2"}
    target, moments = tmp_path / "target", itertools.count()
    write_model(target, old)
    plant(target, "notes.txt")

    def copying(operation):
        def copy_first(*arguments, **options):
            shutil.copytree(target, tmp_path / f"cut-{next(moments)}")
            return operation(*arguments, **options)

        return copy_first

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(Path, name, copying(getattr(Path, name)))
        write_model(target, new)
    assert next(moments) > 10
    for folder in tmp_path.glob("cut-*"):
        found = {name: (folder / name).read_text() for name in old | new if (folder / name).exists()}
        assert "config.json" not in found or found in (old, new)
        ModelFolder(folder).refuse_occupied()
        write_model(folder, new)
        assert sorted(os.listdir(folder)) == sorted([*new, LISTING, "notes.txt"])  # noqa: PTH208


def test_a_listing_reaches_nothing_outside_its_folder(tmp_path):
    planted = plant(tmp_path, "outside/a", "outside/b")
    write_model(tmp_path / "model", {"config.json": "1"})
    (tmp_path / "model" / "link").symlink_to(tmp_path / "outside")
    names = ("../outside/a", str(tmp_path / "outside" / "a"), "link/b", "config.json")
    (tmp_path / "model" / LISTING).write_text(json.dumps({"files": dict.fromkeys(names)}))
    write_model(tmp_path / "model", {"config.json": "2"})
    assert survived(planted)
    assert files.read_json(tmp_path / "model" / "config.json") == 2
