import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import ROOT
from trainer.errors import UsageError
from trainer.settings import arguments, recipes, request
from trainer.settings.commands import COMMANDS


def settings(*words, command="sft"):
    return request.resolve(command, arguments.split(command, list(words))).settings


def test_help_lists_every_flag_without_importing_torch():
    script = "import sys; from trainer.cli import main; main(['lora', '--help']); print('torch' in sys.modules)"
    shown = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert "--learning_rate  (default: 5e-05)" in shown
    assert shown.endswith("False\n")


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(tunecrate, command):
    assert "--json" in tunecrate(command, "--help").out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("sft --lerning_rate 1", "Did you mean --learning_rate?"),
        ("stf", "Did you mean sft?"),
        ("sft --recipe gema", "Did you mean gemma?"),
        ("sft --max_steps many", "valid integer"),
        ("sft --learning_rate nan", "finite"),
        ("sft --learning_rate", "needs a value"),
        ("sft --seed 1 --seed 2", "twice"),
        ("sft --seed 1 2", "Stray word"),
        ("sft --resume_from_checkpoint x", "resumes by itself"),
        ("sft --bf16 --fp16", "exclude each other"),
        ("sft --lora_r 16", "--lora_r can't take effect"),
        ("sft --churn_percent 50", "only `dyntrain`"),
        ("sft --eval_steps 5", "nothing is held out"),
        ("sft --wandb_watch all", "W&B is off"),
        ("sft --tf32", "no GPU"),
        ("sft --train_in_8bit", "--use_lora"),
        ("int8 --use_lora False", "always trains an adapter"),
        ("dyntrain --use_lora", "can't take effect"),
        ("sft --dataset_split train", "plain files"),
        ("sft --global_batch_size 7 --per_device_batch_size 2 --grad_accum_steps 2", "Leave one"),
    ],
)
def test_refusals_name_the_cause_and_write_nothing(tunecrate, model, chats, tmp_path, words, message):
    assert message in tunecrate(*words.split(), model=model, data=chats, output_dir=tmp_path / "run", exits=2).err
    assert not (tmp_path / "run").exists()


@given(
    st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1)
    | st.sampled_from(["2024_01", "1.10", "run#2", "None", "[a]"])
)
def test_text_stays_text_there_and_back(text):
    assert settings(*arguments.join("sft", {"run_name": text})[1:]).run_name == text


@given(
    st.lists(
        st.text("-=_ [],{}anoseed15", max_size=8)
        | st.sampled_from(["--seed", "--data", "--bf16", "--quantize", "--columns"]),
        max_size=5,
    )
)
def test_any_command_line_is_read_or_refused(words):
    try:
        read = settings(*words)
    except UsageError as error:
        assert str(error)
    else:
        assert settings(*arguments.join("sft", read.model_dump(mode="json"))[1:]).seed == read.seed


def test_values_are_read_by_their_settings_type():
    read = settings("--save-merged-model", "False", "--quantize", "--noshuffle", "--noresize", "--eval_steps", "-1")
    assert (read.save_merged_model, read.quantize, read.shuffle, read.noresize, read.eval_steps) == (
        False,
        "int8",
        False,
        True,
        -1,
    )
    assert settings("--fsdp", "full_shard auto_wrap").fsdp == "full_shard"
    for spelling in (["q,v"], ["['q', 'v']"], ["q", "v"], ["(q,v)"]):
        assert settings("--lora_target_modules", *spelling).lora_target_modules == ("q", "v")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_beat_the_recipe_which_beats_what_it_extends(tmp_path, encoding):
    recipe = tmp_path / "mine.yaml"
    recipe.write_bytes(b"".join(["extends: phi\r\nlora-r: 4\r\nrun_name: 1.10\r\nepochs: 5\r\n".encode(encoding)]))
    read = settings("--recipe", str(recipe), "--num_epochs", "7", "--warmup_steps", "3")
    assert (read.lora_r, read.run_name, read.num_train_epochs, read.learning_rate) == (4, "1.10", 7, 5e-6)
    assert (read.warmup_steps, read.warmup_ratio) == (3, 0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lora_rr: 4", "Did you mean lora_r"),
        ("seed: 1\nseed: 2", "line 2"),
        ("a: {b: 1}", "flat"),
        ("extends: bad.yaml", "No recipe"),
        ("a: [", "not valid YAML"),
    ],
)
def test_bad_recipes(tunecrate, tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    assert message in tunecrate("sft", recipe=tmp_path / "bad.yaml", exits=2).err


@pytest.mark.parametrize("name", recipes.bundled())
def test_a_printed_recipe_is_a_recipe(tunecrate, tmp_path, name):
    (tmp_path / "copy.yaml").write_text(tunecrate("recipes", name).out)
    assert settings("--recipe", str(tmp_path / "copy.yaml")) == settings("--recipe", name)
    assert name in tunecrate("recipes").out
