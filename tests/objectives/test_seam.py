"""An objective is one file: nothing else asks which one is running, and a user's may train on any kind of data."""

import ast
import re

import pytest
import torch

from benchmarks import tiny, tiny_reward
from tests.support.helpers import ROOT, load, summed_loss
from trainer.objectives import registry
from trainer.settings.commands import COMMANDS
from trainer.settings.commands.sft import SftSettings

# These may name an objective: its own folder, the commands and their settings, and the upgrade of old records.
MAY_ASK = ("objectives/", "commands/", "settings/commands/", "run/upgrade.py")
OWN_COMMANDS = {command for command, objective in registry.BY_COMMAND.items() if objective.settings_groups}
OWN_SETTINGS = {name for command in OWN_COMMANDS for name in COMMANDS[command].settings.model_fields}
OWN_SETTINGS -= {*SftSettings.model_fields, *COMMANDS["eval"].settings.model_fields}
OWN_MODULE = re.compile(
    rf"trainer\.(objectives\.(sft|pairs|preference|rollouts|{'|'.join(OWN_COMMANDS)})"
    rf"|settings\.commands\.(preference|{'|'.join(OWN_COMMANDS)}))$"
)


def questions(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            modules = [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
            yield from filter(OWN_MODULE.match, modules)
        elif isinstance(node, ast.Constant) and node.value in OWN_COMMANDS:
            yield repr(node.value)
        elif isinstance(node, ast.Attribute) and node.attr in OWN_SETTINGS and "settings" in ast.unparse(node.value):
            yield ast.unparse(node)
        elif isinstance(node, ast.Subscript) and getattr(node.slice, "value", None) in OWN_SETTINGS:
            yield from [ast.unparse(node)] * ("settings" in ast.unparse(node.value))


def test_no_other_file_asks_which_objective_is_running():
    package = ROOT / "trainer"
    others = (path for path in package.rglob("*.py") if not str(path.relative_to(package)).startswith(MAY_ASK))
    assert [(path.name, question) for path in others for question in questions(path.read_text())] == []


@pytest.mark.parametrize(
    "source",
    [
        "if record['command'] == 'grpo': pass",
        "spec.settings.reward",
        "record['settings']['beta']",
        "from trainer.objectives import kto",
        "from trainer.settings.commands.dpo import DpoSettings",
    ],
)
def test_that_search_finds_each_way_of_asking(source):
    assert list(questions(source))


HINGE = """
from trainer.objectives.base import Metric
from trainer.objectives.pairs import PairObjective

class Hinge(PairObjective):
    metrics = ("wins",)
    main_metric = Metric("wins", higher_is_better=True, is_share=True)

    def loss(self, log_probs, unit):
        chosen, rejected = (logp.sum() - before for logp, before in zip(log_probs, unit.extra.reference))
        margin = self.settings.beta * (chosen - rejected)
        return (1 - margin).relu(), {"wins": (margin > 0).float()}
"""
REINFORCE = """
from trainer.objectives.rollouts import RolloutObjective

class Reinforce(RolloutObjective):
    metrics = ("mean_reward",)

    def denominator(self, units):
        return len(units)

    def loss(self, log_probs, unit):
        return -unit.extra.advantage * log_probs[0].sum(), {"mean_reward": unit.extra.reward}
"""


@pytest.fixture
def hinge(tmp_path):
    (tmp_path / "hinge.py").write_text(HINGE)
    data = tiny.write_rows(tmp_path / "pairs.jsonl", tiny.pairs(12))
    return {"objective": f"{tmp_path}/hinge.py:Hinge", "data": data}


def test_a_loss_on_pairs_equals_plain_torch(train, preview, model, hinge):
    run = train("dpo", **hinge, max_steps=2, shuffle=False, optim="sgd", max_grad_norm=0, lr_scheduler_type="constant")
    network, reference, pairs = load(model), load(model), preview(hinge["data"])

    def margin(pair):
        gains = [summed_loss(reference, pair[side]).detach() - summed_loss(network, pair[side]) for side in pair]
        return 0.1 * (gains[0] - gains[1])

    optimizer, expected = torch.optim.SGD(network.parameters(), 1e-2), []
    for batch in (pairs[:4], pairs[4:8]):
        loss = sum((1 - margin(pair)).relu() for pair in batch) / 4
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    assert run.losses == pytest.approx(expected, abs=1e-5)
    assert expected[1] != pytest.approx(1, abs=1e-4)


def test_its_main_metric_picks_the_best_and_is_shown(train, hinge):
    flags = hinge | {"val_set_size": 4, "eval_steps": 1, "load_best_model_at_end": True, "use_lora": True}
    run = train("dpo", **flags)
    wins = run.series("eval_wins")
    assert run.series("eval_loss") == [-share for share in wins]
    assert run.record["best_step"] == wins.index(max(wins)) + 1
    assert re.search(rf"Held-out wins .* -> {max(wins):.4f}", run.err)
    assert "Held-out wins" in (run.path / "report.html").read_text()
    train("dpo", **flags, stop_at_step=2, exits=75).again().assert_same_as(run)


@pytest.mark.parametrize(
    ("command", "flags", "message"),
    [("lora", {}, "Run it with `dpo`"), ("dpo", {"loss_type": "ipo"}, "--loss_type can't take effect: Hinge")],
)
def test_what_it_cannot_use_is_refused(train, hinge, command, flags, message):
    assert message in train(command, **hinge, **flags, exits=2).err


@pytest.mark.slow
def test_a_loss_on_sampled_answers_resumes_on_the_same_bits(train, tmp_path):
    (tmp_path / "reinforce.py").write_text(REINFORCE)
    flags = {"objective": f"{tmp_path}/reinforce.py:Reinforce", "reward": tiny_reward.NAME, "val_set_size": 2}
    flags |= {"data": tiny.write_rows(tmp_path / "prompts.jsonl", tiny.prompts(10)), "max_completion_length": 6}
    run = train("grpo", **flags, num_generations=3)
    assert run.series("mean_reward") == pytest.approx(run.series("reward"))
    assert all(norm > 0 for norm in run.series("grad_norm"))
    train("grpo", **flags, num_generations=3, stop_at_step=2, exits=75).again().assert_same_as(run)


@pytest.mark.parametrize(
    ("command", "source", "message"),
    [
        ("dpo", HINGE.replace('Metric("wins"', 'Metric("won"'), "Add it to `metrics`"),
        ("dpo", HINGE + "    main_metric = 'wins'", "Write Metric('wins')"),
        ("dpo", HINGE.replace("(margin > 0).float()", "margin + 5"), "Leave is_share out"),
        (
            "sft",
            HINGE.replace("(PairObjective)", "(Objective)").replace("Metric\n", "Metric, Objective\n"),
            "cross-entropy",
        ),
    ],
)
def test_a_main_metric_that_is_not_what_it_says_is_refused(train, hinge, tmp_path, command, source, message):
    (tmp_path / "other.py").write_text(source)
    assert (
        message
        in train(command, data=hinge["data"], objective=f"{tmp_path}/other.py:Hinge", val_set_size=2, exits=2).err
    )


def test_the_held_out_loss_has_the_objective_s_denominator(train, hinge, tmp_path):
    source = HINGE.replace("main_metric =", "_unused =") + "    def denominator(self, units): return 4 * len(units)"
    (tmp_path / "other.py").write_text(source)
    run = train("dpo", data=hinge["data"], objective=f"{tmp_path}/other.py:Hinge", val_set_size=3, eval_on_start=True)
    assert [run.losses[0], run.series("eval_loss")[0]] == pytest.approx([0.25, 0.25], abs=1e-5)
    assert "--loss_type" not in (run.path / "report.html").read_text()


def test_a_metric_cannot_take_a_name_that_sampling_logs(train, tmp_path):
    (tmp_path / "other.py").write_text(REINFORCE.replace("mean_reward", "entropy"))
    refused = train("grpo", objective=f"{tmp_path}/other.py:Reinforce", reward="json_valid", exits=2)
    assert "logs `entropy`" in refused.err
