"""A score is set beside another only if both measure the same thing."""

import json
import re

import pytest
from scipy import stats

from benchmarks import tiny

REWARD = """import os
def moves(completions, **_):
    os.chdir("/")
    return [0] * len(completions)
def letters(completions, trainer_state, **_):
    assert os.getcwd() != "/"
    assert trainer_state.global_step != {fails_at}
    return [{scale} * (1 + len(one[0]["content"])) for one in completions]
"""


@pytest.fixture
def grpo(train, tmp_path):
    code, data = tmp_path / "reward.py", tiny.write_rows(tmp_path / "prompts.jsonl", tiny.prompts(8))

    def start(scale, fails_at=None, **flags):
        code.write_text(REWARD.format(scale=scale, fails_at=fails_at))
        usual = {"data": data, "reward": f"{code}:moves,{code}:letters", "max_completion_length": 4, "val_set_size": 2}
        return train("grpo", num_generations=2, use_lora=True, json=True, **usual | flags)

    return start


@pytest.mark.slow
def test_a_fixed_reward_scores_the_start_and_picks_the_best_anew(grpo, tmp_path):
    flags = {"eval_steps": 1, "eval_on_start": True, "load_best_model_at_end": True, "output_dir": tmp_path / "fixed"}
    grpo(1000, fails_at=2, exits=2, **flags)
    fixed, fresh = grpo(10, **flags), grpo(10, max_steps=1)
    assert fixed.outcome.json["base_eval_loss"] == fresh.outcome.json["base_eval_loss"]
    assert fixed.record["best_step"] >= 2 and -1000 < fixed.outcome.json["eval_loss"] < 0


@pytest.mark.slow
def test_compare_tells_rewards_apart_by_their_code(grpo, tunecrate):
    first, patient, scaled = grpo(1, max_steps=1), grpo(1, max_steps=1, reward_timeout=20), grpo(10, max_steps=1)
    assert "different losses" not in tunecrate("compare", first.path, patient.path).err
    assert "different losses" in tunecrate("compare", first.path, scaled.path).err


def test_the_score_of_an_edited_result_is_not_the_runs(train, tunecrate):
    run = train("lora", val_set_size=3)
    config = run.path / "model/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 999}))
    assert "adapter_config.json changed after the run" in tunecrate("eval", run.path).err
    assert not (run.path / ".evaluation.json").exists()


OBJECTIVES = """
from trainer.objectives.base import Metric, Objective
from trainer.objectives.pairs import PairObjective

class Negative(PairObjective):
    metrics = ("wins", "gap")

    def loss(self, log_probs, unit):
        gap = log_probs[0].sum() - log_probs[1].sum()
        return -1000 - gap, {"wins": (gap > 0).float(), "gap": gap}

class Wins(Negative):
    main_metric = Metric("wins", higher_is_better=True, is_share=True)

class Gap(Negative):
    main_metric = Metric("gap", higher_is_better=True)

class Halved(Objective):
    def loss(self, log_probs, unit):
        return -log_probs[0].sum() / 2, {}
"""


@pytest.fixture
def objectives(tmp_path):
    (tmp_path / "mine.py").write_text(OBJECTIVES)
    return tmp_path / "mine.py"


@pytest.fixture
def on_pairs(train, objectives, tmp_path):
    data = tiny.write_rows(tmp_path / "pairs.jsonl", tiny.pairs(16))

    def start(name, **flags):
        return train("dpo", data=data, objective=f"{objectives}:{name}", val_set_size=8, max_steps=2, **flags)

    return start


def chart_titles(page):
    return re.findall("<figcaption>(.*)</figcaption>", page.read_text())


def test_a_user_s_main_metric_is_shown_by_its_name_and_with_its_sign(on_pairs, tunecrate, tmp_path):
    run = on_pairs("Wins")
    wins = run.series("eval_wins")[-1]
    assert 0 < wins < 1
    (summary,) = tunecrate("compare", run.path, json=True).json
    low, high = stats.binomtest(round(8 * wins), 8).proportion_ci(method="wilson")
    assert (summary["eval_wins"], summary["eval_loss"]) == (wins, -wins)
    assert summary["eval_wins_interval"] == pytest.approx([low, high])
    assert summary["eval_loss_interval"] == pytest.approx([-high, -low])

    table = tunecrate("compare", run.path, output_dir=tmp_path / "page").out
    page = tmp_path / "page/compare.html"
    for text in (table, page.read_text()):
        assert "held-out wins" in text and "held-out loss" not in text
        assert f"{wins:.4f}" in text and f"-{wins:.4f}" not in text
    expected = ["Wins", "Held-out wins", "Gap", "Gap, held out", "Loss", "Learning rate", "Gradient norm"]
    assert chart_titles(run.path / "report.html") == [*expected, "Tokens per second"]
    assert sorted(chart_titles(page)) == sorted(expected)


def test_the_highest_value_of_a_user_s_main_metric_comes_first(on_pairs, tunecrate, tmp_path):
    runs = [on_pairs("Gap", learning_rate=learning_rate) for learning_rate in (1e-4, 1e-2)]
    outcome = tunecrate("compare", *(run.path for run in runs), output_dir=tmp_path / "page", json=True)
    gaps = sorted((run.series("eval_gap")[-1] for run in runs), reverse=True)
    assert [summary["eval_gap"] for summary in outcome.json] == pytest.approx(gaps)
    assert "different losses" not in outcome.err
    assert "The best is first" in (tmp_path / "page/compare.html").read_text()


@pytest.mark.slow
def test_runs_with_different_objectives_are_not_called_comparable(on_pairs, train, objectives, tunecrate, tmp_path):
    supervised = [train(val_set_size=3, max_steps=1, objective=name) for name in (None, f"{objectives}:Halved")]
    for runs in (supervised, [on_pairs("Wins"), on_pairs("Gap")]):
        outcome = tunecrate("compare", *(run.path for run in runs), output_dir=tmp_path / "page")
        assert "different losses" in outcome.err
        assert "The best is first" not in (tmp_path / "page/compare.html").read_text()


def test_a_user_s_negative_loss_lies_inside_its_interval(on_pairs, tunecrate):
    (summary,) = tunecrate("compare", on_pairs("Negative").path, json=True).json
    low, high = summary["eval_loss_interval"]
    assert low < summary["eval_loss"] < high < 0
