"""Answers depend on the weights and the flags, never on the model's generation config."""

import json
import shutil

import pytest
import torch
from transformers import AutoTokenizer

from benchmarks import tiny
from tests.support.helpers import load

BIASED = {
    "no_repeat_ngram_size": 1,
    "repetition_penalty": 3.0,
    "do_sample": True,
    "num_beams": 2,
    "num_return_sequences": 2,
    "min_p": 0.9,
    "typical_p": 0.2,
    "suppress_tokens": list(range(5, 150)),
    "forced_eos_token_id": 1,
    "return_dict_in_generate": True,
}


@pytest.fixture(scope="module", params=["generation_config.json", "config.json"])
def biased(model, tmp_path_factory, request):
    """Older models keep these options in config.json."""
    folder = shutil.copytree(model, tmp_path_factory.mktemp("biased") / "model")
    options = json.loads((folder / request.param).read_text()) | BIASED
    (folder / "generation_config.json").unlink()
    (folder / request.param).write_text(json.dumps(options))
    return folder


def test_greedy_answers_are_the_likeliest_tokens(tunecrate, biased, model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    network = load(model)
    chat = [{"role": "user", "content": "red boat"}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    for _ in range(12):
        ids.append(int(network(torch.tensor([ids])).logits[0, -1].argmax()))
    answer = tunecrate("eval", biased, prompt="red boat", max_new_tokens=12, json=True).json["answer"]
    assert answer == tokenizer.decode(ids[-12:]).strip()


def test_sampled_answers_ignore_it(tunecrate, biased, model):
    flags = {"prompt": "red", "max_new_tokens": 12, "temperature": 1}
    assert tunecrate("eval", biased, **flags).out == tunecrate("eval", model, **flags).out


@pytest.mark.slow
@pytest.mark.parametrize("biased", ["generation_config.json"], indirect=True)
def test_a_runs_samples_ignore_it_and_its_result_keeps_it(train, biased):
    flags = {"max_steps": 1, "val_set_size": 2, "eval_samples": 1}
    run = train(model=biased, **flags)
    assert run.record["samples"] == train(**flags).record["samples"]
    assert json.loads((run.path / "model" / "generation_config.json").read_text())["no_repeat_ngram_size"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("biased", ["generation_config.json"], indirect=True)
def test_the_harness_ignores_it(tunecrate, biased, model, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(model)
    network = load(model)
    ids = tokenizer("red boat")["input_ids"]
    for _ in range(6):
        ids.append(int(network(torch.tensor([ids])).logits[0, -1].argmax()))
    answer = tokenizer.decode(ids[-6:], skip_special_tokens=True)
    data = tiny.write_rows(tmp_path / "task.jsonl", [{"q": "red boat", "a": answer}])
    task = {
        "task": "mine",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "q",
        "doc_to_target": "a",
        "generation_kwargs": {"until": ["never"], "max_gen_toks": 6},
        "metric_list": [{"metric": "exact_match"}],
    }
    tiny.write_rows(tmp_path / "mine.yaml", [task])
    assert tunecrate("eval", biased, tasks="mine", include_path=tmp_path, json=True).json["mine/exact_match"] == 1
