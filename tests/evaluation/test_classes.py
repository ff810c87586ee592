import json
import math
import random

import numpy as np
import pytest
import torch
from scipy import optimize, special
from transformers import AutoTokenizer

from benchmarks import tiny
from tests.support import tickets
from tests.support.helpers import load
from trainer.data.answer_format import AnswerSurvey
from trainer.data.formats.examples import PromptCompletion
from trainer.inference import calibration

COLUMNS = {"prompt_columns": "message", "completion_columns": "team"}


def surveyed(answers):
    survey = AnswerSurvey()
    for answer in answers:
        survey.add(PromptCompletion("?", "", answer), "", "")
    return survey.result()


def test_what_counts_as_classes():
    assert surveyed(["a", "b", "a"] * 3)["classes"] == {"": {"a": 6, "b": 3}}
    assert surveyed([str(number % 5) for number in range(50)])
    assert not surveyed([str(number % 20) for number in range(200)])
    assert not surveyed(["yes"] * 60 + [f"No, because of {number}." for number in range(10)])
    objects = surveyed([json.dumps({"team": "ab"[number % 2], "name": f"N{number}"}) for number in range(20)])
    assert (list(objects["classes"]), list(objects["fields"])) == (["team"], ["team", "name"])


def test_train_shows_the_counts_holds_out_every_class_and_saves_the_list(train, tmp_path):
    rare = [{"id": "x", "message": f"rare {number}", "team": "Rare"} for number in range(3)]
    run = train("train", data=tickets.write(tmp_path / "rows.csv", tickets.rows(48) + rare), **COLUMNS)
    assert "5 classes" in run.err
    assert all(scores["support"] for scores in run.record["class_scores"]["classes"].values())
    answers = json.loads((run.path / "model/tunecrate.json").read_text())["answers"]
    assert answers["classes"][""].keys() == run.record["class_scores"]["classes"].keys()
    assert "calibration" in answers


def test_labels_that_differ_in_case_or_spacing_need_a_flag(train, tmp_path):
    rows = tickets.rows(40)
    rows[2]["team"] = "sales "
    flags = {"data": tickets.write(tmp_path / "rows.csv", rows), "require_gain": False, "max_steps": 1, **COLUMNS}
    message = train("train", exits=2, **flags).err
    assert all(part in message for part in ("'sales", "line 4", "--similar_labels merge"))
    assert "4 classes" in train("train", similar_labels="merge", **flags).err
    assert "5 classes" in train("train", similar_labels="keep", **flags).err


def classes_of(run):
    answers = json.loads((run.path / "model/tunecrate.json").read_text())["answers"]
    return answers and set(answers["classes"][""])


@pytest.mark.parametrize("teams", [["New", "Newer"] * 4, ["New"] * 4, ["Sales", "Other"]])
def test_a_continued_run_keeps_its_parents_classes(train, sorter_of, tmp_path, teams):
    rows = [{"message": f"message {number}", "team": team} for number, team in enumerate(teams)]
    run = train(model=sorter_of().path, data=tickets.write(tmp_path / "more.csv", rows), max_steps=1)
    assert classes_of(run) == {*teams, *tickets.TEAMS.values()}


def test_a_few_general_rows_in_a_mix_are_no_classes(train, sorter_of, tmp_path):
    general = tiny.write_rows(
        tmp_path / "general.jsonl", [{"prompt": word, "completion": f"A {word}."} for word in "abc"]
    )
    data = json.dumps([str(tickets.write(tmp_path / "rows.csv", tickets.rows(80))), str(general)])
    run = train(model=sorter_of().path, data=data, max_steps=1)
    assert not classes_of(run)
    assert "writes freely" in run.err


def likeliest(folder, message, labels):
    """Every class is scored, with the model's own forward pass, among the tokens that some class has there."""
    tokenizer, network = AutoTokenizer.from_pretrained(folder), load(folder)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": message}], add_generation_prompt=True, return_dict=False
    )
    paths = [tokenizer.encode(f"{label}<|end|>", add_special_tokens=False) for label in labels]
    probabilities = {}
    for label, path in zip(labels, paths, strict=True):
        logits = network(torch.tensor([prompt + path])).logits[0, len(prompt) - 1 :].detach()
        rivals = [list({other[at] for other in paths if other[:at] == path[:at]}) for at in range(len(path))]
        probabilities[label] = math.exp(
            sum(logits[at, path[at]] - logits[at, rivals[at]].logsumexp(0) for at in range(len(path)))
        )
    return max(probabilities.items(), key=lambda item: item[1])


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "mamba"])
def test_the_search_finds_what_scoring_every_class_does(train, tunecrate, model_of, tmp_path, architecture):
    rng = random.Random(0)
    labels = sorted({"".join(rng.choices("XYZ", k=rng.randint(1, 3))) for _ in range(12)})
    rows = [{"message": row["message"], "team": labels[at % len(labels)]} for at, row in enumerate(tickets.rows(48))]
    run = train(model=model_of(architecture), data=tickets.write(tmp_path / "rows.csv", rows), max_steps=1, **COLUMNS)
    new = tickets.write(tmp_path / "new.csv", [{"message": tiny.sentence(rng)} for _ in range(4)])
    tunecrate("predict", run.path, data=new, output=tmp_path / "out.csv")
    for row in tickets.read(tmp_path / "out.csv"):
        label, probability = likeliest(run.path / "model", row["message"], labels)
        assert (row["prediction"], float(row["confidence"])) == (label, pytest.approx(probability, abs=1e-4))


def test_calibration_is_the_fit_that_scipy_finds_and_mends_overconfidence():
    rng = np.random.default_rng(0)
    logits = rng.normal(3, 3, 2000).clip(-10, 10)
    is_right = rng.random(2000) < special.expit(0.5 * logits - 0.5)

    def loss(scaling):
        signed = np.where(is_right, 1, -1) * (scaling[0] * logits + scaling[1])
        return -special.log_expit(signed).sum() + (scaling[0] - 1) ** 2 + scaling[1] ** 2

    scaling = calibration.fit(special.expit(logits), is_right)
    assert scaling == pytest.approx(optimize.minimize(loss, [1, 0]).x, abs=1e-3)
    calibrated = np.array([calibration.confidence(value, scaling) for value in special.expit(logits)])
    assert (
        calibration.expected_error(calibrated, is_right)
        < 0.03
        < calibration.expected_error(special.expit(logits), is_right)
    )


def test_eval_scores_what_predict_writes(tunecrate, sorter_of, tmp_path):
    rows = tickets.rows(120)[40:80]
    rows[0]["team"] = rows[4]["team"] = "Sales"
    data = tickets.write(tmp_path / "test.csv", rows)
    scores = tunecrate("eval", sorter_of().path, data=data, json=True).json
    tunecrate("predict", sorter_of().path, data=data, output=tmp_path / "out.csv")
    written = tickets.read(tmp_path / "out.csv")
    assert scores["accuracy"] == np.mean([row["prediction"] == row["team"] for row in written]) == 38 / 40
    assert scores["classes"]["Ships"] == pytest.approx({"precision": 0.8, "recall": 1, "f1": 16 / 18, "support": 8})
    assert scores["macro_f1"] == pytest.approx((16 / 18 + 20 / 22 + 2) / 4)
    assert {"expected": "Sales", "predicted": "Ships", "count": 2} in scores["confusion_matrix"]
    automated = [row for row in written if float(row["confidence"]) >= (scores["threshold_at_99"] or 2)]
    assert len(automated) / 40 == scores["automated_at_99"]
    assert all(row["prediction"] == row["team"] for row in automated)
    text = tunecrate("eval", sorter_of().path, data=data, generate=True).out
    assert text.startswith("accuracy") and "json_valid" not in text


@pytest.mark.slow
def test_compare_pairs_the_rows(tunecrate, sorter_of, tmp_path):
    data = tickets.write(tmp_path / "test.csv", tickets.rows(40, 3))
    runs = [sorter_of(steps=2).path, sorter_of().path]
    right = []
    for number, run in enumerate(runs):
        tunecrate("predict", run, data=data, output=tmp_path / f"{number}.csv")
        right.append(np.array([row["prediction"] == row["team"] for row in tickets.read(tmp_path / f"{number}.csv")]))
    best, _ = tunecrate("compare", *runs, data=data, output_dir=tmp_path / "compare", json=True).json
    against = best["against_first"]
    assert (against["fixed"], against["broken"]) == ((right[1] > right[0]).sum(), (right[1] < right[0]).sum())
    assert 0 < against["interval"][0] < against["difference"] == pytest.approx(right[1].mean() - right[0].mean())
    assert "is better than" in against["verdict"]
    first_fixed = tickets.read(data)[int(np.argmax(right[1] > right[0]))]
    assert first_fixed["message"] in (tmp_path / "compare/compare.html").read_text()


@pytest.mark.slow
def test_forgetting_lists_what_the_parent_could_answer(train, tunecrate, tmp_path, monkeypatch):
    questions = tmp_path / "questions.json"
    questions.write_text(json.dumps({"the red boat": ["north"], "old maps": ["seven"]}))
    monkeypatch.setattr("trainer.evaluation.forgetting.QUESTIONS", questions)
    teach = lambda answer: tickets.write(tmp_path / f"{answer}.csv", [{"prompt": "the red boat", "completion": answer}])  # noqa: E731
    parent = train(data=teach("north"), max_steps=20)
    child = train(model=parent.path, data=teach("home"), max_steps=20)
    result = tunecrate("eval", child.path, data=teach("home"), forgetting=True, json=True).json["forgetting"]
    assert (result["before"], result["after"]) == (0.5, 0)
    assert result["lost"] == [{"question": "the red boat", "before": "north", "after": "home"}]


def test_the_report_opens_with_a_verdict_and_shows_the_users_cells(sorter_of):
    page = (sorter_of().path / "report.html").read_text()
    assert page.index("Better than its start") < page.index("<svg")
    assert "tickets.csv, line" in page
    assert "Ships and water → Ships and water" in page


def test_values_that_go_on_past_the_list_are_text(train, tmp_path):
    def classes_of(prompt, held_out=()):
        def rows(names):
            answers = [{"name": name, "team": "ab"[number % 2]} for number, name in enumerate(names)]
            return [{"prompt": prompt.format(**answer), "completion": json.dumps(answer)} for answer in answers]

        flags = {"data": tiny.write_rows(tmp_path / "rows.jsonl", rows(["Ada", "Ben", "Mei"] * 4))}
        if held_out:
            flags["eval_data"] = tiny.write_rows(tmp_path / "other.jsonl", rows(held_out))
        result = train(max_steps=1, **flags).path / "model/tunecrate.json"
        return sorted(json.loads(result.read_text())["answers"]["classes"])

    assert classes_of("{name} is here") == ["team"]
    assert classes_of("Ada, Ben or Mei? {name}") == ["name", "team"]
    assert classes_of("{name}s", ["Ada", "Ben", "Mei", "Zoe"]) == ["name", "team"]
    assert classes_of("{name}s", ["Ada", "Ivo", "Uma", "Zoe"]) == ["team"]
