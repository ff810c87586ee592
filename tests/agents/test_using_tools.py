"""`eval`, `compare` and `chat` with tools, and each family's format of calls."""

import json
import re
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import tiny
from benchmarks import tiny_agent as agent
from trainer.agents.call_format import PROBE_TOOL, CallFormat, call_of
from trainer.data.templates import probes, tokenizer_setup
from trainer.data.templates.formatter import Formatter
from trainer.settings.groups.data import DataSettings

FAMILIES = [
    "qwen2_5",
    "qwen3",
    "qwen3_5_think",
    "qwen3_coder",
    "llama3_1",
    "gemma4",
    "glm4moe",
    "gptoss",
    "mistral_medium_3_5",
]
CONTROL = r"<\|\w+\|?>|<\w+\|>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call|tool_response)>|<\|\"\|>"


def format_of(name):
    template = tokenizer_setup.named_templates()[name].read_text()
    tokenizer = tiny.tokenizer(template)
    tokenizer.add_tokens(sorted(set(re.findall(CONTROL, template))), special_tokens=True)
    return CallFormat(Formatter(tokenizer, DataSettings())), tokenizer


@pytest.mark.parametrize("name", FAMILIES)
def test_a_familys_calls_are_read_and_its_results_are_the_templates(name):
    call_format, tokenizer = format_of(name)
    call_format.check()
    count = 1 if name in ("llama3_1", "gptoss") else 2
    calls = [call_of(probes.CALL_NAME, {"word": f"red {number}", "count": number}, number) for number in range(count)]
    results = [
        {"role": "tool", "name": probes.CALL_NAME, "content": "old", "tool_call_id": each["id"]} for each in calls
    ]
    chat = [{"role": "user", "content": "north"}, {"role": "assistant", "content": "", "tool_calls": calls}, *results]
    whole = tokenizer.apply_chat_template(chat, tools=[PROBE_TOOL], add_generation_prompt=True, tokenize=False)
    between = tokenizer.decode(call_format.result_ids(results))
    assert "old" in between and whole.endswith(between)
    turn = whole.removesuffix(between).rpartition("north")[2]
    turn = turn[turn.index(call_format.marker) :]
    parsed = call_format.parse(tokenizer.encode(turn, add_special_tokens=False), [PROBE_TOOL])
    assert [call["function"] for call in parsed.calls] == [call["function"] for call in calls]
    assert call_format.parse(tokenizer.encode("It is old.", add_special_tokens=False), [PROBE_TOOL]) == ("", [], False)


@pytest.fixture(scope="module")
def qwen():
    return format_of("qwen3")


PIECES = [
    "<tool_call>",
    "</tool_call>",
    '{"name": ',
    '"a"',
    ', "arguments": ',
    "{}",
    "[",
    "}",
    "1",
    "null",
    "<|im_end|>",
]


@given(st.lists(st.sampled_from(PIECES), max_size=9).map("".join))
def test_any_text_is_calls_or_an_answer_and_as_a_result_stays_text(qwen, text):
    call_format, tokenizer = qwen
    turn = call_format.parse(tokenizer.encode(text, add_special_tokens=False), None)
    assert bool(turn.calls or turn.is_malformed) == ("<tool_call>" in text)
    controls = set(tokenizer.get_added_vocab().values())
    ids, plain = (call_format.result_ids([{"role": "tool", "name": "a", "content": each}]) for each in (text, "a"))
    assert [token for token in ids if token in controls] == [token for token in plain if token in controls]
    assert text in tokenizer.decode(ids)


@pytest.mark.slow
def test_chat_runs_the_tools_and_keeps_the_environment(tunecrate, agent_of, code):
    flags = {"turns": json.dumps(["red", "old"]), "json": True}
    chat = tunecrate("chat", agent_of(), environment=f"{code}:Counter", **flags)
    assert [line["stopped"] for line in chat.lines] == [True, True]
    counts = list(map(int, re.findall(r"← (\d+)", chat.err)))
    assert len(counts) > 1 and counts == list(range(counts[0], counts[0] + len(counts)))
    assert '→ look({"word": "red"})' in chat.err


@pytest.mark.slow
def test_eval_keeps_whole_episodes_and_compare_ranks_by_the_environment(tunecrate, play, usual, code, tmp_path):
    flags = {"data": usual["data"], "json": True, "output_dir": tmp_path / "eval"}
    scores = tunecrate("eval", usual["model"], tools=code, **flags).json
    lines = list(map(json.loads, (tmp_path / "eval/predictions.jsonl").read_text().splitlines()))
    results = [each for line in lines for each in line["messages"] if each["role"] == "tool"]
    assert scores["tool_calls"] == len(results) / len(lines) > 0
    flags |= {"environment": f"{code}:Counter", "output_dir": tmp_path / "compare"}
    compared = tunecrate("compare", usual["model"], play().path, **flags).json
    assert [each["against_first"]["score"] for each in compared] == ["Counter"] * 2


def test_eval_scores_the_calls_of_supervised_rows(tunecrate, agent_of, tmp_path):
    def row(name, **arguments):
        calling = {"role": "assistant", "content": "", "tool_calls": [call_of(name, arguments)]}
        result = {"role": "tool", "content": "7"}
        return {
            "messages": [{"role": "user", "content": "red"}, calling, result, {"role": "assistant", "content": "7"}]
        }

    rows = [row("look", word="red"), row("look", word="north"), row("look", word="old"), row("wait")]
    scores = tunecrate("eval", agent_of(), data=tiny.write_rows(tmp_path / "rows.jsonl", rows), json=True).json
    assert agent.CALLS[0] == agent.call_text("look", word="red")  # What the model always says first.
    assert (scores["tool_name"], scores["tool_arguments"]) == (0.75, 0.25)


@pytest.mark.slow
def test_a_tool_may_use_threads_that_its_import_has_started(tunecrate, agent_of, code, tmp_path):
    pool = (
        "from concurrent.futures import ThreadPoolExecutor\npool = ThreadPoolExecutor(1)\npool.submit(int).result()\n"
    )
    text = code.read_text().replace('f" {word} boat"', "pool.submit(str.upper, word).result()")
    (tmp_path / "pooled.py").write_text(pool + text)
    assert "← RED" in tunecrate("chat", agent_of(), tools=tmp_path / "pooled.py", tool_timeout=5, turns='["red"]').err


SCRIPT = '''
import dataclasses, enum, sys, tunecrate

class Status(str, enum.Enum):
    OPEN = "open"
    DONE = "done"

@dataclasses.dataclass
class State:
    status: Status

class Game:
    def reset(self, **_):
        self.state = State(Status.OPEN)

    def look(self, word: str) -> str:
        """See.

        Args:
            word: It.
        """
        self.state.status = Status.DONE
        return word

def won(environments):
    return [isinstance(game, Game) and game.state == State(Status.DONE) for game in environments]

print(tunecrate.evaluate(sys.argv[1], data=[{"prompt": "red"}], environment=Game, metric=won).won)
'''


@pytest.mark.slow
def test_a_scripts_environment_and_reward_share_its_classes(agent_of, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "script.py", agent_of()], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "1.0\n", done.stderr
    assert "Warning" not in done.stderr
