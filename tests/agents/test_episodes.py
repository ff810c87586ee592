"""`grpo` with tools: its loss against TRL's, its tokens, failing tools, stops and replays."""

import importlib
import signal

import numpy as np
import pytest
import torch
from datasets import Dataset
from transformers import AutoTokenizer

import tunecrate as api
from benchmarks import forked, tiny
from benchmarks import tiny_agent as agent
from benchmarks.servers import free_port
from tests.agents.conftest import episodes_of
from tests.support.helpers import Run, load, words
from trainer.model.generation import cached_attention, draws
from trainer.objectives import episode_record


def slowly(value):
    return pytest.param(value, marks=pytest.mark.slow)


def turns_of(episode):
    """The sampled ids of each turn."""
    sample = episode["sample"]
    edges = [0, *(edge for span in sample["given"] for edge in span), len(sample["ids"])]
    return [sample["ids"][start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]


def results_of(run):
    return [each["content"] for episode in episodes_of(run) for each in episode["messages"] if each["role"] == "tool"]


@pytest.mark.parametrize("beta", [0, slowly(0.3)])
def test_given_the_same_episodes_losses_and_gradients_equal_trl(play, usual, code, tmp_path, monkeypatch, beta):
    from trl import GRPOConfig, GRPOTrainer, chat_template_utils

    run = play(shuffle=False, beta=beta, global_batch_size=4)
    played = [episodes_of(run, f"step-{step}") for step in (1, 2)]
    assert {len(turns_of(episode)) for of_step in played for episode in of_step} >= {2, 3}
    monkeypatch.syspath_prepend(code.parent)
    offered = importlib.import_module(code.stem)
    tokenizer = AutoTokenizer.from_pretrained(usual["model"])
    chat_template_utils.add_response_schema(known := tiny.tokenizer(chat_template_utils.qwen2_5_chat_template))
    tokenizer.response_template = known.response_template

    class OnOurTurns(GRPOTrainer):
        """It runs the tools, and puts their results between our turns, by itself."""

        def _generate_single_turn(self, prompt_ids, *_, **options):
            if options.get("num_generations") != 1:
                self.turn = 0
            else:
                self.turn += 1
            ours = [each for each in played[self.state.global_step] if len(turns_of(each)) > self.turn]
            for ids, episode in zip(prompt_ids, ours, strict=True):
                start = episode["sample"]["given"][self.turn - 1][1] if self.turn else 0
                assert ids == episode["prompt_ids"] + episode["sample"]["ids"][:start]
            return [turns_of(episode)[self.turn] for episode in ours], None, None

    def wait() -> int:  # TRL would put an async tool's result after the others, and out of the calls' order.
        """Wait."""
        return 7

    def reward(completions, trainer_state, **_):
        return [episode["scores"][0] for episode in played[trainer_state.global_step]]

    same = {name: usual[name] for name in ("max_steps", "learning_rate", "num_generations", "max_completion_length")}
    same |= {"logging_steps": 1, "bf16": False, "use_cpu": True, "report_to": [], "save_strategy": "no"}
    same |= {"per_device_train_batch_size": 16, "shuffle_dataset": False, "max_tool_calling_iterations": 2}
    trainer = OnOurTurns(
        load(usual["model"]),
        reward,
        GRPOConfig(tmp_path / "trl", beta=beta, **same),
        Dataset.from_list(agent.prompts(9)),
        processing_class=tokenizer,
        tools=[offered.look, wait],
    )
    trainer.train()
    history = trainer.state.log_history[:-1]
    for name in ("loss", "grad_norm"):
        assert run.series(name) == pytest.approx([line[name] for line in history], rel=1e-3, abs=1e-6), name
    assert run.series("tool_calls") == pytest.approx([line["tools/call_frequency"] for line in history])
    for name, value in trainer.model.state_dict().items():
        assert (run.weights[name] - value).abs().mean() < 1e-6, name


@pytest.mark.slow
@pytest.mark.ci_cases(2)
@pytest.mark.parametrize("architecture", ["llama", slowly("gemma3_text"), slowly("qwen3_moe"), slowly("gpt2")])
def test_each_token_is_the_plain_models_draw_after_all_before_it(play, agent_of, monkeypatch, architecture):
    monkeypatch.setattr(cached_attention, "BLOCK", 16)
    run = play(model=agent_of(architecture), shuffle=False, max_steps=1)
    network = load(agent_of(architecture))
    episodes = episodes_of(run)
    assert any(episode["sample"]["given"] for episode in episodes)
    for number, episode in enumerate(episodes):
        prompt, sample = episode["prompt_ids"], episode["sample"]
        sampled = [at for at in range(len(sample["ids"])) if not any(a <= at < b for a, b in sample["given"])]
        with torch.no_grad():
            logits = network(torch.tensor([prompt + sample["ids"]])).logits[0, len(prompt) - 1 :][sampled]
        uniforms = draws.uniforms((42, 1, number // 4, number % 4), 151)[: len(sampled)]
        tokens, _ = draws.draw(logits, 1.0, 1.0, torch.as_tensor(np.array(uniforms))[:, None])
        assert tokens.tolist() == [sample["ids"][at] for at in sampled]
    rewards = np.array([episode["scores"][0] for episode in episodes]).reshape(2, 4)
    trained = np.array(episodes)[(rewards != rewards.mean(1, keepdims=True)).flatten()]
    assert run.series("trained_tokens") == [sum(len(turn) for each in trained for turn in turns_of(each))]


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["llama", slowly("qwen3_moe")])
def test_the_order_in_which_tools_finish_changes_no_bit(play, agent_of, monkeypatch, architecture):
    monkeypatch.setattr(cached_attention, "BLOCK", 16)
    prompt = play(model=agent_of(architecture))
    monkeypatch.setenv("FAULT", "slow")
    play(model=agent_of(architecture)).assert_same_as(prompt)


@pytest.mark.slow
def test_a_waiting_tool_holds_no_other_episode_up(play, tmp_path):
    """The first call returns only when another episode has made its second, in a later turn."""
    (code := tmp_path / "meeting.py").write_text(f'''
import os, time
calls = []
def look(word: str) -> str:
    """See.

    Args:
        word: It.
    """
    try:
        os.mkdir("{tmp_path}/first")
    except FileExistsError:
        calls.append(time.monotonic())
        if calls[-1] - calls[0] > 0.003:
            os.makedirs("{tmp_path}/met", exist_ok=True)
        return " red boat"
    while not os.path.exists("{tmp_path}/met"):
        time.sleep(0.01)
    return "met"
''')
    assert "met" in results_of(play(tools=code, max_steps=1, global_batch_size=8, tool_timeout=30))


@pytest.mark.slow
def test_the_models_mistakes_come_back_as_errors(play, agent_of):
    run = play(model=agent_of(with_mistakes=True), max_steps=1, global_batch_size=8)
    results = "".join(results_of(run))
    assert all(text in results for text in ("There is no such tool", "malformed", "unexpected keyword argument 'size'"))
    (line,) = run.lines
    assert all(line[f"tool_errors/{name}"] > 0 for name in ("look", "unknown_tool", "malformed_call"))
    page = (run.path / "report.html").read_text()
    assert all(text in page for text in ("→ look(", "Turns", "unknown_tool"))


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "text"), [("raise", "lost"), ("hang", "took over 0.2"), ("crash", "look crashed")])
def test_a_failing_tool_is_an_error_for_the_model(play, monkeypatch, fault, text):
    monkeypatch.setenv("FAULT", fault)
    run = play(max_steps=1, tool_timeout=0.2)
    assert any(result.startswith("{'error'") and text in result for result in results_of(run))
    assert run.series("tool_errors/look") == run.series("tool_calls/look") != [0]


@pytest.mark.slow
def test_a_result_is_cut_and_stays_text(play, usual, monkeypatch):
    monkeypatch.setenv("FAULT", "control")
    run = play(max_steps=1, max_completion_length=1900, max_turns=2, global_batch_size=1)
    assert any(result.endswith("[2,031 more characters are left out]") for result in results_of(run))
    end = AutoTokenizer.from_pretrained(usual["model"]).eos_token_id
    episode = next(each for each in episodes_of(run) if len(each["sample"]["ids"]) > 600)
    given = episode["sample"]["ids"][slice(*episode["sample"]["given"][0])]
    assert given.count(end) == len(episode["tool_calls"])


@pytest.mark.slow
def test_an_environment_is_reset_with_the_row_and_scores_its_episode(play, code, tunecrate, tmp_path):
    flags = {"environment": f"{code}:Counter", "tools": None, "reward": f"{code}:counts", "val_set_size": 3}
    run = play(shuffle=False, **flags)
    episodes = episodes_of(run)
    assert all(episode["prompt"][-1]["content"].endswith(" north") for episode in episodes)
    assert all(episode["scores"][1] == episode["scores"][2] for episode in episodes)
    starts = [round(10 * each["scores"][2]) - sum(not failed for _, failed in each["tool_calls"]) for each in episodes]
    assert len(set(starts[:4])) == len(set(starts[4:])) == 1
    play(shuffle=False, exits=75, stop_at_step=1, **flags).again().assert_same_as(run)

    asked = {"json": True, "output_dir": tmp_path / "eval"}
    scores = tunecrate("eval", run.path, environment=flags["environment"], metric=flags["reward"], **asked).json
    for ours, theirs in (("Counter", "reward/Counter"), ("counts", "reward/counts"), ("turns", "turns")):
        assert scores[ours] == pytest.approx(run.series(f"eval_{theirs}")[-1])
    assert "was trained to call look" in tunecrate("eval", run.path, generate=True, exits=2).err


@pytest.mark.slow
def test_a_replay_calls_no_tool(play, tunecrate, monkeypatch):
    monkeypatch.setenv("FAULT", "changing")
    run = play(val_set_size=2, beta=0.1, use_lora=True)
    assert results_of(run) != results_of(play(val_set_size=2, beta=0.1, use_lora=True))
    monkeypatch.setenv("FAULT", "crash")
    assert tunecrate("verify", run.path, replay=True, json=True).json["first_different_step"] is None


@pytest.mark.slow
def test_the_record_keeps_to_its_size(play, monkeypatch):
    monkeypatch.setattr(episode_record, "BUDGET", (play().path / "episodes/step-1.jsonl.gz").stat().st_size + 10)
    run = play()
    assert [path.name for path in (run.path / "episodes").iterdir()] == ["step-1.jsonl.gz"]
    assert "From step-2 on, none is recorded" in run.err


@pytest.mark.ci_cases(2)
@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.parametrize(("first", "second"), [(1, 1), (1, 2), (2, 1)])
def test_killed_inside_a_tool_it_ends_on_the_same_bits(usual, tmp_path, number, first, second):
    flags = usual | {"max_steps": 4, "save_steps": 1, "use_lora": True, "elastic": first != second, "val_set_size": 2}
    flags |= {"sampling_batch_size": 1} if first != second else {}

    def codes(name, ranks, **environment):
        argv = words("grpo", output_dir=tmp_path / name, **flags)
        each = forked.rank_environments(ranks, free_port())
        started = [forked.start(argv, tmp_path / "log", of_rank | environment) for of_rank in each]
        (tmp_path / "pids").write_text(" ".join(str(process.pid) for process in started))
        return list(map(forked.wait, started))

    assert codes("unbroken", 1) == [0]
    fault = {
        "FAULT": number.name,
        "PIDS": str(tmp_path / "pids"),
        "WHEN": str(tmp_path / "run/episodes/step-2.jsonl.gz"),
    }
    assert codes("run", first, **fault) == [-9 if number == signal.SIGKILL else 75] * first
    assert codes("run", second) == [0] * second, (tmp_path / "log").read_text()
    assert Run(tmp_path / "run").sha == Run(tmp_path / "unbroken").sha


@pytest.mark.slow
def test_python_passes_the_objects(usual, tmp_path):
    class Fixed:
        def reset(self, **_):
            self.calls = 0

        def wait(self) -> int:
            """Wait."""
            self.calls += 1
            return 7

        def get_reward(self):
            return self.calls

    def look(word: str) -> str:
        """See.

        Args:
            word: It.
        """
        return word

    flags = usual | {"tools": [look], "environment": Fixed, "reward": None, "global_batch_size": 8}
    line = api.grpo(output_dir=tmp_path, **flags).metrics[0]
    assert line["reward"] == line["tool_calls/wait"] > 0
    assert line["tool_calls/look"] > 0


@pytest.mark.slow
def test_what_cannot_work_is_refused(play, model, code, tmp_path):
    assert "no tool calls and results" in play(model=model, exits=2).err
    (tmp_path / "bare.py").write_text("def look(word):\n    return word\n")
    assert "no tool to offer among look" in play(tools=tmp_path / "bare.py", exits=2).err
    assert "there are no --tools" in play(tools=None, exits=2).err
    (mine := tmp_path / "mine.py").write_text(agent.TOOLS)
    stopped = play(tools=mine, exits=75, stop_at_step=1)
    mine.write_text(agent.TOOLS + "# changed")
    assert "has changed" in stopped.again(exits=2).err


@pytest.mark.gpu
@pytest.mark.slow
def test_it_resumes_on_a_gpu(play, monkeypatch):
    unbroken = play(use_lora=True)
    assert "gpus" in unbroken.record["hardware"] and unbroken.series("tool_calls")[0]
    monkeypatch.setenv("FAULT", "slow")
    play(use_lora=True, exits=75, stop_at_step=1).again().assert_same_as(unbroken)
