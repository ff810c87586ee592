import re
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.helpers import ROOT
from trainer.errors import UsageError, nearest
from trainer.settings import arguments, manual, recipes, remarks, request, rules, unknown
from trainer.settings.commands import COMMANDS
from trainer.settings.fields import choices, flag_name, has_kind
from trainer.settings.shorthands import REFUSED
from trainer.storage import paths


def settings(*words, command="sft"):
    return request.resolve(command, arguments.split(command, list(words))).settings


def test_help_imports_no_torch():
    script = "import sys; from trainer.cli import main; main(['lora', '--help']); print('torch' in sys.modules)"
    shown = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert "Default: 16" in shown
    assert shown.endswith("False\n")


@pytest.mark.parametrize("command", COMMANDS)
def test_help_is_short_with_an_example_and_all_lists_each_flag_once(tunecrate, command):
    brief, whole = (tunecrate(command, "--help", *more).out for more in ((), ("all",)))
    example = next(line for line in brief.splitlines() if line.startswith(f"  tunecrate {command}"))
    assert settings(*example.split()[2:], command=command)
    assert "--json" in brief
    assert len(re.findall("^  --", brief, re.MULTILINE)) <= 25
    of_other_commands = COMMANDS[command].parsed_as.model_fields.keys() - COMMANDS[command].settings.model_fields.keys()
    hidden = {"legacy", "dataset_commits", "tile_above", "tool_schemas", *of_other_commands}
    flags = {flag_name(name, field) for name, field in arguments.known_flags(command)[0].items() if name not in hidden}
    assert sorted(re.findall(r"^  --(\w+)", whole, re.MULTILINE)) == sorted(flags)


@pytest.mark.parametrize(
    ("command", "name", "default"),
    [
        ("sft", "num_train_epochs", "3"),
        ("dpo", "num_train_epochs", "1"),
        ("train", "num_train_epochs", "chosen for you"),
        ("train", "use_lora", "chosen for you"),
        ("lora", "use_lora", "true"),
        ("int8", "quantize", "int8"),
        ("kto", "beta", "0.1"),
        ("grpo", "beta", "0"),
    ],
)
def test_help_states_the_command_s_own_default(command, name, default):
    assert re.search(rf"^  --{name} .* Default: {default}\.$", manual.command_help(command, brief=True), re.MULTILINE)
    assert f"  --{name}  (default: {default})\n" in manual.command_help(command)


def test_help_lists_what_a_command_trains_before_the_machine_and_the_output():
    titles = re.findall(r"^(\w.*):$", manual.command_help("dpo"), re.MULTILINE)
    start = titles.index("Optimizer") + 1
    assert titles[start : start + 3] == ["Adapter", "Reference model", "Preference pairs"]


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
        ("sft --seed 1 2", "Stray word '2' after --seed"),
        ("sft --resume_from_checkpoint x", "resumes by itself"),
        ("sft lr=1", "Write it as --lr."),
        ("sft \u2014seed 1", "Write it as --seed."),
        ("sft --max_runtime 1:30", "such as 90m"),
        ("sft --max_runtime 0h", "greater than 0"),
        ("lora --load_in_4bit --load_in_8bit", "exclude each other"),
        ("lora --load_in_4bit --quantize int8", "contradict"),
        ("sft --save_strategy epoch --save_steps 5", "contradict"),
        ("sft --logging_dir logs --report_to none", "TensorBoard is off"),
        ("sft --bf16 --fp16", "exclude each other"),
        ("sft --lora_r 16", "--lora_r can't take effect"),
        ("sft --churn_percent 50", "belongs to `dyntrain`"),
        ("sft --eval_steps 5", "nothing is held out"),
        ("sft --wandb_watch all", "W&B is off"),
        ("sft --tf32", "no GPU"),
        ("sft --train_in_8bit", "--use_lora"),
        ("int8 --use_lora False", "always trains an adapter"),
        ("dyntrain --use_lora", "can't take effect"),
        ("dyntrain --non_linear_lr_scale 0.1", "it needs --train_non_linear_layers"),
        ("sft --dataset_split sft", "plain files"),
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
        assert settings(*arguments.join("sft", read.model_dump(mode="json"))[1:]) == read


@pytest.mark.parametrize("command", ["sft", "dyntrain", "dpo", "kto", "grpo", "distill"])
def test_every_setting_survives_the_way_back_to_a_command_line(command):
    special = {"encoding": "gbk", "chat_template_kwargs": '{"a": false}', "template_date": "2020-01-02"}
    special |= {
        "churn_percent": "50",
        "max_length": "9",
        "legacy": "first_reader",
        "data": "a b,c",
        "peer_timeout": "9",
    }
    special |= {"reward_weights": "0.5,2"}
    special |= dict.fromkeys(("judge_endpoint", "sampler_endpoint", "teacher_endpoint"), "http://127.0.0.1:1/v1")
    for name, field in COMMANDS[command].settings.model_fields.items():
        options = [option for option in choices(field.annotation) if option != field.default]
        other = {bool: str(not field.default), int: "7", float: "0.25"}
        kinds = [text for kind, text in other.items() if has_kind(field, kind)]
        read = settings(f"--{name}={special.get(name) or [*options, *kinds, 'a b'][0]}", command=command)
        assert getattr(read, name) != field.default
        assert settings(*arguments.join(command, read.model_dump(mode="json"))[1:], command=command) == read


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
    assert (read.warmup_steps, read.warmup_ratio) == (3, None)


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
    copy = settings("--recipe", str(tmp_path / "copy.yaml"), command="preview")
    assert copy == settings("--recipe", name, command="preview")
    assert name in tunecrate("recipes").out


@pytest.mark.parametrize("command", ["sft", "dyntrain"])
def test_use_lora_false_turns_off_a_recipe_s_adapter(capsys, tmp_path, command):
    (tmp_path / "mine.yaml").write_text("model: m\ndata: d\nuse_lora: true\nlora_r: 4\n")
    flags = {"recipe": str(tmp_path / "mine.yaml"), "use_lora": "false"}
    assert not rules.check_training(request.resolve(command, flags)).settings.adapter.use_lora
    assert "Ignored from the recipe" in capsys.readouterr().err


def refusal(*words, command="sft"):
    with pytest.raises(UsageError) as caught:
        settings(*words, command=command)
    return str(caught.value)


@pytest.mark.parametrize(
    ("command", "name", "advice"),
    [
        ("lora", "adapter", "--use_lora trains a new adapter"),
        ("eval", "adapter", "as --model"),
        ("eval", "load_in_4bit", "Use --quantize nf4."),
        ("eval", "lr", "It belongs to `sft`, `lora`"),
        ("sft", "special_tokens", "--tokenizer"),
        ("sft", "target_modules", "Use --lora_target_modules."),
        ("sft", "torch_dtype", "--bf16"),
        ("merge", "torch_dtype", "Use --save_dtype."),
        ("eval", "top_k", "not supported"),
        *(("sft", name, "") for name in ("min_length", "use_tpu", "fp8", "load_in_2bit", "adam_beta3")),
        *(("sft", name, "") for name in ("use_vera", "lora_bias", "do_predict", "min_lr", "eval_delay", "log_level")),
    ],
)
def test_another_name_is_not_taken_for_a_typo(command, name, advice):
    message = refusal(f"--{name}", "1", command=command)
    assert advice in message
    assert "Did you mean" not in message


def test_no_flag_of_transformers_or_trl_is_taken_for_a_typo():
    from peft import LoraConfig
    from transformers import GenerationConfig
    from trl import ModelConfig, SFTConfig

    theirs = {name for config in (SFTConfig, ModelConfig, LoraConfig) for name in config.__dataclass_fields__}
    theirs |= GenerationConfig().to_dict().keys()
    for command in ("sft", "eval", "merge"):
        known = arguments.known_flags(command)[1]
        assert not [name for name in theirs - known.keys() if "Did you mean" in unknown.explain(name, known)]


def test_advice_names_only_flags_that_exist():
    ours = {name for command in COMMANDS for name in arguments.known_flags(command)[1]}
    assert {advice.split()[0] for advice in unknown.OTHER_NAMES} <= ours
    assert not REFUSED.keys() & ours


@given(st.sampled_from([name for name in COMMANDS["sft"].settings.model_fields if len(name) > 3]), st.data())
def test_a_dropped_doubled_or_swapped_letter_is_recognised(name, data):
    index = data.draw(st.sampled_from([index for index in range(len(name) - 1) if name[index : index + 2].isalpha()]))
    first, second = name[index : index + 2]
    typos = [name[:index] + letters + name[index + 2 :] for letters in (second, first + first + second, second + first)]
    for typo in (*typos, name.upper()):
        assert nearest(typo, [name, "unrelated"]) == f" Did you mean {name}?"


def test_all_unknown_names_come_at_once(tmp_path):
    assert all(name in refusal("--one", "1", "--seed", "2", "--lerning_rate") for name in ("--one", "--learning_rate"))
    (tmp_path / "base.yaml").write_text("first: 1\n")
    (tmp_path / "top.yaml").write_text("extends: base\nsecond: {a: 1}\nseed: 1\nsequence_len: 9\n")
    message = refusal("--recipe", str(tmp_path / "top.yaml"))
    assert all(part in message for part in ("`first`", "`second`", "`sequence_len`. Use max_length."))


def test_a_stray_word_that_may_be_a_key_is_not_shown():
    assert "s3cret" not in refusal("--wandb_api_key=", "s3cret") + refusal("wandb_api_key=s3cret")


@pytest.mark.parametrize(
    ("words", "name", "value"),
    [
        ("--load_in_4bit", "quantize", "nf4"),
        ("--load_in_4bit True --load_in_8bit False", "quantize", "nf4"),
        ("--load_in_4bit False --load_in_8bit True", "quantize", "int8"),
        ("--recipe qlora --load_in_4bit false", "quantize", None),
        ("--recipe medalpaca --load_in_4bit false", "quantize", "int8"),
        ("--recipe phi --save_strategy epoch", "save_steps", -1),
        ("--logging_dir logs", "report_to", ("tensorboard",)),
        ("--recipe phi --logging_dir logs", "report_to", ("mlflow", "tensorboard")),
        ("--report_to wandb --logging_dir logs", "report_to", ("wandb", "tensorboard")),
        ("--max_runtime 4h", "max_runtime", 14400),
        ("--max_runtime 1.5H", "max_runtime", 5400),
        ("--max_runtime 1d2h3min4s", "max_runtime", 93784),
        ("--max_runtime 1-02:03:04", "max_runtime", 93784),
        ("--max_runtime 1e3", "max_runtime", 1000),
    ],
)
def test_other_tools_spellings(words, name, value):
    assert getattr(settings(*words.split()), name) == value


@pytest.mark.parametrize(
    ("words", "note"),
    [
        ("sft --batch_size 4 --val_set_size 2", "--batch_size is the evaluation batch"),
        ("sft --master_port 1234", "--master_port is not needed"),
        ("sft --node_rank 0", "--node_rank has no effect"),
        ("sft --eval_data e.jsonl --do_eval false", "--eval_data has no effect"),
        ("sft --eval_data e.jsonl --eval_strategy no", "--eval_data has no effect"),
        ("sft --val_set_size 2 --do_eval false", "not trained or scored"),
        ("sft --run_name x", "no tracker is on"),
        ("sft --optim sgd --adam_beta1 0.9", "--adam_beta1 has no effect"),
        ("sft --max_steps 4 --save_steps 5", "--save_steps has no effect"),
        ("sft --max_steps 4 --stop_at_step 4", "--stop_at_step has no effect"),
        ("sft --max_steps 4 --warmup_steps 100", "never reaches its learning_rate"),
        ("sft --lr 0", "change no weight"),
        ("sft --lr 2e4", "Did you mean 2e-4?"),
        ("sft --lr 1e30", "likely to ruin"),
        ("sft --lr 2e-40", "hardly change"),
        ("sft --adam_epsilon 1e8", "Did you mean 1e-8?"),
        ("eval --seed 1", "nothing is sampled"),
        ("eval --overwrite", "nothing is written"),
        ("eval --prompt hi --generate", "--generate has no effect"),
        ("eval --batch_size 4 --generate --overwrite --temperature 1 --seed 1", ""),
        ("sft --lr 1e-2 --master_port 1234 --nnodes 2 --node_rank 0 --max_steps 4 --save_steps 4", ""),
        ("sft --lr 0.5 --optim sgd", ""),
    ],
)
def test_notes(capsys, words, note):
    command, *words = f"{words} --model m --data d".split()
    asked = request.resolve(command, arguments.split(command, words))
    if command == "sft":
        remarks.on_length(rules.check_training(asked), asked.settings.max_steps or 100)
    said = capsys.readouterr().err
    assert note in said
    assert said.count("note: ") == bool(note)


PATH_FLAGS = [
    (command, name)
    for command in ("sft", "eval", "merge", "verify")
    for name, field in arguments.known_flags(command)[0].items()
    if name.endswith(("_dir", "_path", "data", "_template"))
    or name in ("model", "base_model", "tokenizer", "adapter", "run")
]


def test_every_path_flag_expands_home_and_refuses_a_url(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for command, name in PATH_FLAGS:
        read = getattr(settings(f"--{name}=~/x", command=command), "data" if name == "train_dir" else name)
        assert (read[0] if isinstance(read, tuple) else read).startswith(f"{tmp_path}/x")
        for url in ("s3://key:secret@bucket/x", "gs:/bucket"):
            message = refusal(f"--{name}={url}", command=command)
            assert re.match(f"--{name} (can't be a URL|can't hold credentials|is not a well-formed URL)", message)
            assert "secret" not in message


def test_paths_in_lists_recipes_and_variables(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert settings("--data=~/a.csv,~/*.json").data == (f"{tmp_path}/a.csv", f"{tmp_path}/*.json")
    assert settings("--output_dir=./~").output_dir == "./~"
    assert "no home folder ~no-such-user" in refusal("--model_dir=~no-such-user/x")
    text = settings("--chat_template=~{{ messages }}", "--system_prompt=s3://x")
    assert (text.chat_template, text.system_prompt) == ("~{{ messages }}", "s3://x")
    (tmp_path / "mine.yaml").write_text("model_dir: ~/pub")
    assert settings("--recipe=~/mine.yaml").model_dir == f"{tmp_path}/pub"
    (tmp_path / "mine.yaml").write_text("model_dir: az://x")
    assert "mine.yaml: `model_dir` can't be a URL" in refusal("--recipe=~/mine.yaml")
    monkeypatch.setenv("TUNECRATE_OUTPUTS", "~/runs")
    assert paths.outputs() == tmp_path / "runs"
    monkeypatch.setenv("TUNECRATE_CACHE", "s3://bucket")
    with pytest.raises(UsageError, match="TUNECRATE_CACHE"):
        paths.cache()


@pytest.mark.parametrize("names", [["Last, first"], ["(notes)"], ["a "], ["a", "\U0001f44d"]])
def test_lists_stay_the_same_there_and_back(names):
    assert settings(*arguments.join("sft", {"ignore_columns": names})[1:]).ignore_columns == tuple(names)


@pytest.mark.parametrize("mapping", [" {think: false, tone: dry}", "\n  think: false\n  tone: dry"])
def test_a_recipe_gives_template_variables_as_a_mapping(tmp_path, mapping):
    (tmp_path / "mine.yaml").write_text(f"chat_template_kwargs:{mapping}\nseed: 1\n")
    assert settings("--recipe", str(tmp_path / "mine.yaml")).chat_template_kwargs == '{"think": false, "tone": "dry"}'


def test_save_strategy_epoch_saves_after_each_epoch(train):
    run = train(save_strategy="epoch", save_total_limit=0, max_steps=5, global_batch_size=7)
    assert run.checkpoints == [2, 4, 5]
