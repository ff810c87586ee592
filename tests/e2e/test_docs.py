"""The manual's commands, run as they are written, with a tiny model in place of the real one."""

import os
import re
import shlex
import shutil
import subprocess

import pytest

from benchmarks import gcs
from benchmarks.servers import BUCKET
from benchmarks.tiny_reward import NAME as REWARD
from tests.support.helpers import ROOT, Run
from trainer.settings import arguments

DOCS = ROOT / "docs"
BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def follow(tunecrate, model, tmp_path, monkeypatch):
    """Does what a page says, in an empty clone. Returns each tunecrate command's words and outcome."""

    def page(name):
        monkeypatch.chdir(tmp_path)
        monkeypatch.delenv("TUNECRATE_OUTPUTS")
        shutil.copytree(ROOT / "recipes", "recipes")
        done = []
        for language, title, text in BLOCK.findall((DOCS / name).read_text().replace(MODEL, str(model))):
            if title:
                (tmp_path / title).write_text(text)
            elif language == "python":
                exec(text, {})
            for program, *words in map(shlex.split, text.replace("\\\n", " ").splitlines()) if language == "sh" else ():
                if program == "tunecrate":
                    done.append((words, tunecrate(*words)))
                else:
                    subprocess.run([program, *words], check=True)
        return done

    return page


@pytest.mark.slow
def test_the_tutorial(follow, tmp_path):
    done = follow("tutorial.md")
    commands = ["preview", "train", "eval", "audit", "train", "compare", "predict", "train", "merge"]
    assert [words[0] for words, _ in done] == commands
    assert "accuracy/team" in done[2][1].out and done[5][1].out.count("fixed and") == 2
    assert "60 of 60" in done[6][1].out
    assert Run(tmp_path / "outputs/both").series("eval_loss/tickets")
    for path in ("tickets/report.html", "compare/compare.html", "merged/model.safetensors"):
        assert (tmp_path / "outputs" / path).exists()
    row = next(text for language, _, text in BLOCK.findall((DOCS / "tutorial.md").read_text()) if language == "csv")
    assert row in (tmp_path / "tickets.csv").read_text()


@pytest.mark.slow
def test_the_python_page(follow, tmp_path, capsys):
    follow("python.md")
    run, (first, second) = Run(tmp_path / "outputs/sums"), capsys.readouterr().out.splitlines()
    assert first.split() == [str(run.path / "model"), run.sha, str(run.losses[0]), str(run.series("eval_loss")[-1])]
    assert second.startswith("The model missed its threshold")
    assert float(second.split()[-1]) == pytest.approx(run.series("eval_loss")[-1], abs=1e-4)


@pytest.mark.slow
def test_the_examples_of_extending_train_and_resume_exactly(follow, tunecrate, tmp_path):
    done = follow("extending.md")
    assert len(done) == 5
    for (*words, folder), _ in done:
        tunecrate(*words, f"{folder}-stopped", stop_at_step=1, exits=75)
        tunecrate(*words, f"{folder}-stopped")
        Run(tmp_path / f"{folder}-stopped").assert_same_as(Run(tmp_path / folder))
    assert len(Run(tmp_path / "outputs/per-example").series("token_probability")) == 4
    assert (tmp_path / "outputs/announce/scores.txt").read_text().startswith("4 ")


# The first three are run whole above, and the others open with `make` or `docker`, as CI does.
RUN_ELSEWHERE = ("tutorial", "python", "extending", "development", "benchmarks", "containers")


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted(path.stem for path in DOCS.glob("*.md") if path.stem not in RUN_ELSEWHERE))
def test_a_page_opens_with_a_command_that_works(tunecrate, sorter_of, sighted, model, tmp_path, monkeypatch, page):
    """Without a clone, with tiny models in place of the real ones, and two steps."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TUNECRATE_OUTPUTS")
    monkeypatch.setattr("sys.stdin", open(os.devnull))  # noqa: SIM115, PTH123
    block = BLOCK.search((DOCS / f"{page}.md").read_text())
    assert block.start() < 400
    line = block[3].replace("\\\n", " ").splitlines()[0].replace(MODEL, str(model))
    line = line.replace(MODEL.replace("135", "360"), str(sorter_of().path)).replace("s3://my-bucket", f"gs://{BUCKET}")
    program, command, *words = shlex.split(line, comments=True)
    assert program == "tunecrate"
    if "outputs/demo" in words:
        tunecrate("sft", recipe="demo", model=model, max_steps=2, eval_samples=0)
    if "--recipe" in words:
        words += ["--model", sighted() if page == "images" else model]
    if page == "rewards":  # One that a random model can earn.
        words += ["--reward", f"{REWARD},length_limit:4"]
    if command in ("sft", "lora", "dyntrain", "dpo", "grpo") and "--max_steps" not in words:
        words += ["--max_steps", 3 if page == "runs" else 2]
    with gcs.running(write_interval=0) as bucket:
        for name, value in gcs.environment(bucket.port).items():
            monkeypatch.setenv(name, value)
        outcome = tunecrate(command, *words, exits={"runs": 75, "agents": 3}.get(page, 0))
    assert page != "agents" or "got the same reward" in outcome.err  # A random model calls no tool.


def test_the_table_of_other_tools_keys_names_our_flags():
    text, flags = (DOCS / "migrating.md").read_text(), arguments.known_flags("sft")[0]
    ours = [re.match(r" `(\w+)", row.split("|")[3]) for row in re.findall(r"^\|.*", text, re.MULTILINE)[2:]]
    named = {match[1] for match in ours if match} | set(re.findall(r"`(\w+)`", text.split("in all three")[1]))
    assert len(named) > 30
    assert named <= flags.keys()


@pytest.mark.parametrize(
    ("tool", "config"),
    [
        ("Axolotl", "base_model: m\ndatasets:\n  - path: d\n    type: alpaca\nsequence_len: 2048\n"),
        ("LLaMA-Factory", "model_name_or_path: m\nstage: sft\nfinetuning_type: lora\ncutoff_len: 2048\n"),
    ],
)
def test_another_tool_s_config_is_pointed_to_that_table(tunecrate, tmp_path, tool, config):
    (tmp_path / "config.yaml").write_text(config)
    message = tunecrate("sft", recipe=tmp_path / "config.yaml", exits=2).err
    assert all(part in message for part in (tool, "docs/migrating.md", "Use max_length"))


def test_links_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    for page in [ROOT / "README.md", *DOCS.glob("*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {path}#{anchor}"
