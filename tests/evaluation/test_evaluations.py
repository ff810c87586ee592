"""What `eval` generates and stores, and what `compare` and the report make of it."""

import json

import pytest
from scipy import stats

from benchmarks import tiny
from trainer.model.generation.generator import Generator
from trainer.model.generation.requests import SampledCompletion


@pytest.fixture
def says(monkeypatch):
    """Make every model give this text and then stop, as far as the limit allows."""

    def set_text(text):
        def sample(self, prompts, sampling, *_):
            ids = [*self.tokenizer.encode(text, add_special_tokens=False), self.stop_ids[0]]
            most = sampling.max_new_tokens
            return [SampledCompletion(ids[:most], len(ids) <= most) for _ in range(len(prompts) * sampling.copies)]

        monkeypatch.setattr(Generator, "_sample", sample)

    return set_text


def rows_of(path, answer, count=3):
    path.parent.mkdir(exist_ok=True)
    return tiny.write_rows(path, [{"prompt": f"boat {number}", "completion": answer} for number in range(count)])


def test_the_default_length_covers_the_longest_reference(tunecrate, model_of, says, tmp_path):
    says(answer := "7q" * 150)
    flags = {"model": model_of(max_position_embeddings=1024), "data": rows_of(tmp_path / "rows.jsonl", answer)}
    scores = tunecrate("eval", generate=True, json=True, **flags).json
    assert scores["tokens"] > 3 * 256 and scores["exact_match"] == 1
    cut = tunecrate("eval", generate=True, json=True, max_new_tokens=299, metric="regex:7q", **flags)
    assert (cut.json["rouge_l"], cut.json["regex"]) == (0, 0)
    assert "3 of 3 answers didn't end within --max_new_tokens 299" in cut.err


def test_grpo_refuses_a_default_length_that_cuts_the_right_answer(train, model_of, tmp_path):
    data, model = rows_of(tmp_path / "rows.jsonl", "7q" * 300), model_of(max_position_embeddings=1024)
    run = train("grpo", model=model, data=data, reward="exact_match", exits=2)
    assert "Give --max_completion_length 601 or more" in run.err


def test_a_thought_that_never_ends_earns_nothing(tunecrate, model, says, tmp_path):
    flags = {"data": rows_of(tmp_path / "rows.jsonl", "61"), "generate": True, "metric": "final_number", "json": True}
    for text, score in (("<think>61", 0), ("<think>6</think>61", 1)):
        says(text)
        scores = tunecrate("eval", model, **flags).json
        assert (scores["final_number"], scores["rouge_l"], scores["stop_rate"]) == (score, score, 1)


@pytest.mark.slow
def test_each_data_set_keeps_its_evaluation_and_is_named(train, tunecrate, says, tmp_path):
    run = train(val_set_size=3, max_steps=1)
    right, wrong = rows_of(tmp_path / "a/test.jsonl", "red", 25), rows_of(tmp_path / "b/test.jsonl", "old")
    says("red")
    for data in (right, None, wrong, right):
        tunecrate("eval", run.path, data=data, generate=True)
    tunecrate("eval", run.path, data=right)
    (compared,) = tunecrate("compare", run.path, json=True).json
    names = ["the held-out rows", *(f"test.jsonl in {data.parent}" for data in (right, wrong))]
    assert list(compared["evaluations"]) == names and compared["data"] == names[0]
    assert [one["scores"]["exact_match"] for one in compared["evaluations"].values()] == [0, 1, 0]
    expected = list(stats.binomtest(25, 25).proportion_ci(method="wilson"))
    assert compared["evaluations"][names[1]]["intervals"]["exact_match"] == pytest.approx(expected)
    assert compared["intervals"]["loss"] == pytest.approx(compared["eval_loss_interval"], rel=0.01)
    text = tunecrate("compare", run.path, output_dir=tmp_path / "page").out
    report = (run.path / "report.html").read_text()
    for shown in (text, report, (tmp_path / "page/compare.html").read_text()):
        assert all(f"on {name}" in shown for name in names) and "[0.867, 1.000]" in shown
    assert "20 of 25." in report


def test_an_evaluation_of_release_1_opens_and_is_kept(train, tunecrate, chats):
    run = train(max_steps=1)
    stored = {"weights_sha256": run.sha, "data": "old.csv", "rows": "f" * 32, "examples": 25, "base": None}
    stored |= {
        "scores": {"loss": 0.5, "exact_match": 1.0},
        "intervals": {"loss": [0.4, 0.6], "exact_match": [1.0, 1.0]},
    }
    stored |= {"confusions": None, "answers": [{"prompt": "p", "reference": "a", "prediction": "a"}]}
    (run.path / ".evaluation.json").write_text(json.dumps(stored))
    assert "1.0000 [0.867, 1.000]" in tunecrate("compare", run.path).out
    tunecrate("eval", run.path, data=chats)
    assert list(tunecrate("compare", run.path, json=True).json[0]["evaluations"]) == ["old.csv", "chats.jsonl"]
    assert "Evaluation on old.csv" in (run.path / "report.html").read_text()


def test_compare_calls_a_reward_a_reward(train, tunecrate, tmp_path):
    (tmp_path / "mine.py").write_text("def f(completion_ids): return [2 + sum(ids) % 7 for ids in completion_ids]")
    data = tiny.write_rows(tmp_path / "prompts.jsonl", tiny.prompts(13))
    flags = {"max_steps": 1, "num_generations": 4, "max_completion_length": 4, "val_set_size": 6}
    run = train("grpo", data=data, reward=f"{tmp_path}/mine.py:f", **flags)
    (compared,) = tunecrate("compare", run.path, json=True).json
    low, high = compared["eval_reward_interval"]
    assert low < compared["eval_reward"] == run.series("eval_reward")[-1] < high
    assert compared["eval_loss_interval"] == [-high, -low]
    text = tunecrate("compare", run.path, output_dir=tmp_path / "page").out
    for shown in (text, (tmp_path / "page/compare.html").read_text().lower()):
        assert "held-out reward" in shown and "held-out loss" not in shown


def test_a_cut_list_of_confusions_says_so(tunecrate, model, says, tmp_path):
    rows = [{"prompt": f"{word} {number}", "completion": word} for word in "abcdefg" for number in range(2)]
    says("z")
    assert (
        "and 4 more" in tunecrate("eval", model, data=tiny.write_rows(tmp_path / "rows.jsonl", rows), generate=True).out
    )


def test_a_metric_takes_rows_without_the_run_s_completion_columns(train, tunecrate, says, tmp_path):
    (tmp_path / "rows.csv").write_text("Ask,Team,Urgency\na boat,north,old\na river,south,red\n")
    (tmp_path / "new.csv").write_text("Ask\nold maps\nred maps\n")
    run = train(data=tmp_path / "rows.csv", prompt_columns="Ask", completion_columns="Team,Urgency", max_steps=1)
    says("{}")
    flags = {"data": tmp_path / "new.csv", "generate": True, "json": True}
    scores = tunecrate("eval", run.path, metric="json_valid", **flags).json
    assert (scores["json_valid"], scores["answers"]) == (1, 2)
    tunecrate("eval", run.path, exits=2, **flags)
    assert (
        "no such column"
        in tunecrate("eval", run.path, metric="json_valid", completion_columns="T", exits=2, **flags).err
    )
