"""`import tunecrate`. Each call starts a process, so these tests make few of them."""

import json
import os
import pydoc
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from datasets import Dataset, DatasetDict

import tunecrate as api
from benchmarks import tiny
from scripts import flag_types
from tests.support.helpers import Run
from trainer.runtime.signals import STOP_SIGNALS
from trainer.settings import arguments, request
from trainer.settings.commands import COMMANDS
from tunecrate import _values

SHORT = {"global_batch_size": 4, "learning_rate": 1e-2, "warmup_ratio": 0}


def state():
    settings = torch.are_deterministic_algorithms_enabled(), torch.get_num_threads(), torch.get_rng_state().tolist()
    return dict(os.environ), list(map(signal.getsignal, STOP_SIGNALS)), settings, sys.stdout, sys.stderr


def settings_of(command, **flags):
    return request.resolve(command, arguments.split(command, _values.as_words(command, flags))).settings


@pytest.mark.slow
def test_a_signal_stops_the_call_and_rows_resume_to_the_command_line_s_bits(train, model, tmp_path, capsys):
    flags = {"model": model, "data": tiny.chats(13), "output_dir": tmp_path / "run", "max_steps": 40} | SHORT
    run = Run(tmp_path / "run")
    before = state()
    threading.Thread(target=lambda: (run.wait_for_step(1), os.kill(os.getpid(), signal.SIGINT))).start()
    with pytest.raises(api.Stopped, match="Stopped by SIGINT at step") as stopped:
        api.lora(**flags)
    assert stopped.value.signal == "SIGINT"
    result = api.lora(**flags)
    said = capsys.readouterr()
    assert state() == before
    assert (said.out, "Resuming from step" in said.err) == ("", True)
    run.assert_same_as(train("lora", max_steps=40))
    assert (result.weights_sha256, result.metrics, result.model_dir) == (run.sha, run.lines, run.path / "model")
    assert (result.loss, result.eval_loss, Path(result)) == (run.losses[-1], None, run.path)


@pytest.mark.slow
def test_two_workers_from_a_thread(model, tmp_path):
    flags = {"model": model, "data": pandas.DataFrame(tiny.chats(13)), "output_dir": tmp_path, "nproc": 2} | SHORT
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(api.sft, max_steps=2, **flags).result()
    assert (result.step, Run(tmp_path).record["hardware"]["ranks"]) == (2, 2)


@pytest.mark.slow
def test_errors_are_exceptions_with_the_command_s_message(tmp_path, capsys):
    with pytest.raises(api.UsageError, match="Did you mean --learning_rate"):
        api.lora(learning_rat=1)
    with pytest.raises(api.UsageError, match=r"^--lora_r can't be '0'"):
        api.lora(model="m", data="d", lora_r=0)
    with pytest.raises(api.UsageError, match="not a run folder"):
        api.verify(tmp_path)
    assert capsys.readouterr() == ("", "")
    assert api.recipes("demo")["lora_r"] == 16


def test_help_describes_a_training_function():
    text = pydoc.plain(pydoc.render_doc(api.lora))
    assert all(part in text for part in ("function lora in module tunecrate", "QLoRA", "tunecrate lora --help", "Plan"))


def test_every_command_has_a_function_and_the_keyword_types_are_current():
    assert all(callable(getattr(api, {"eval": "evaluate"}.get(name, name))) for name in COMMANDS)
    assert flag_types.TARGET.read_text() == flag_types.text(), "Run python -m scripts.flag_types"


def test_values_keep_their_meaning():
    given = {"system_prompt": "--no, [1]", "lora_target_modules": ("a,b", "c"), "shuffle": False, "seed": np.int64(3)}
    given |= {"chat_template_kwargs": {"think": False}, "template_date": date(2020, 1, 2), "quantize": True}
    settings = settings_of("lora", columns={"prompt": "a: b"}, model=Path("m"), max_length=None, **given)
    changed = {
        "chat_template_kwargs": '{"think": false}',
        "quantize": "int8",
        "columns": ("prompt=a: b",),
        "model": "m",
    }
    assert settings.model_dump(exclude_defaults=True) == given | changed


def test_rows_of_any_kind_become_the_same_file():
    rows = [{"prompt": "007", "completion": "é\n", "n": 1.5}, {"prompt": "N/A", "completion": "", "n": None}]
    kinds = (rows, iter(rows), Dataset.from_list(rows), pandas.DataFrame(rows))
    ((path,),) = {settings_of("sft", data=data).data for data in kinds}
    assert [json.loads(line) for line in Path(path).read_text().splitlines()] == rows


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "has no rows"),
        ([{"text": "a"}, "b"], "Row 2 of `data` is a str"),
        ([{"text": {"a"}}], "Row 1 of `data` can't be stored: a set"),
        (DatasetDict(train=Dataset.from_list([{"text": "a"}])), "Pick one split"),
        (pandas.DataFrame([["a", "b"]], columns=["text", "text"]), "different names"),
        (3, "is of type int"),
    ],
)
def test_what_is_not_rows_is_refused(data, message):
    with pytest.raises(api.UsageError, match=message):
        api.sft(model="m", data=data)


def test_a_missing_cell_does_not_turn_a_column_of_integers_into_floats():
    (path,) = settings_of("sft", data=pandas.DataFrame({"whole": [7, None], "real": [7.0, 8.0]})).data
    assert Path(path).read_text() == '{"whole": 7, "real": 7.0}\n{"whole": null, "real": 8.0}\n'


def test_a_run_stands_for_its_folder():
    run = api.Run(output_dir="/out", model="/out/model")
    assert [settings_of(command, model=run).model for command in ("lora", "eval")] == ["/out", "/out"]


@pytest.mark.parametrize(
    ("command", "stored_as"),
    [("lora", "adapter_base"), ("merge", "model"), ("eval", "base_model"), ("chat", "base_model")],
)
def test_an_adapter_s_base_has_one_name_and_keeps_its_former_one(command, stored_as):
    assert settings_of(command, base="m") == settings_of(command, **{stored_as: "m"}) != settings_of(command)


def test_json_gives_the_final_losses(train):
    run = train(val_set_size=3, eval_on_start=True, json=True)
    result = run.outcome.json
    held_out = run.series("eval_loss")
    assert (result["loss"], result["base_eval_loss"]) == (run.losses[-1], held_out[0])
    assert result["eval_loss"] == held_out[-1]
    assert run.again().outcome.json == result
