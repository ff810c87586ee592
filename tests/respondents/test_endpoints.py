"""`predict`, `eval` and `compare` with a model behind an endpoint, against a stand-in that fails in every way."""

import json
import os
import random
import threading
import time
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import forked, tiny
from benchmarks.servers import free_port
from tests.support import endpoint, tickets
from tests.support.endpoint import HANG, completion, error, question
from tests.support.helpers import Run, until, words
from trainer.respondents import chat_api, connection
from trainer.respondents.reply_log import ReplyLog
from trainer.settings.commands.distill import DistillSettings

ROWS = [{"prompt": row["message"], "completion": row["team"]} for row in tickets.rows(40, 7)]
TEAMS = {row["prompt"]: row["completion"] for row in ROWS}
KEY = "a-long-made-up-key"


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(connection, "FIRST_PAUSE", 0.001)
    monkeypatch.setenv(connection.TIMEOUT, "0.5")


@pytest.fixture
def data(tmp_path):
    return tickets.write(tmp_path / "rows.csv", ROWS)


@pytest.fixture
def predict(tunecrate, data, tmp_path):
    def call(server, **flags):
        return tunecrate(
            "predict", "big", **{"endpoint": server.url, "data": data, "output": tmp_path / "out.csv"} | flags
        )

    return call


def right(body, _attempt=0):
    return TEAMS[question(body)]


def unreliable(body, attempt):
    faults = [error(429, retry_after_ms=5), error(500), HANG, "", (200, {"choices": []}, {}), error(503)]
    rng = random.Random(zlib.crc32(question(body).encode()))
    return (*rng.sample(faults, rng.randint(0, 2)), *[right(body)] * 9)[attempt - 1]


def test_every_row_is_answered_despite_faults(predict, tmp_path):
    with endpoint.serving(unreliable) as server:
        result = predict(server, concurrency=5, system_prompt="Sort it.", json=True).json
        asked = len(server.requests)
        assert "already holds" in predict(server, system_prompt="Sort it.").err
    assert [row["prediction"] for row in tickets.read(tmp_path / "out.csv")] == list(TEAMS.values())
    assert len(server.requests) == asked > len(ROWS) and server.most_in_flight <= 5
    assert result["usage"]["completion_tokens"] >= 3 * len(ROWS)
    assert {body["messages"][0]["content"] for body in server.requests} == {"Sort it."}
    assert not any("Ships" in str(body) for body in server.requests)


def test_requests_overlap_and_a_rate_limit_holds_back_all(predict):
    together, times = threading.Barrier(4, timeout=20), []

    def respond(body, attempt):
        times.append(time.monotonic())
        if len(times) <= 4:
            together.wait()
            return error(429, retry_after=0.4)
        return right(body)

    with endpoint.serving(respond) as server:
        predict(server, concurrency=4)
    assert min(times[4:]) - times[3] >= 0.4


def test_what_is_no_answer_is_marked_and_only_a_failure_is_asked_again(predict, tmp_path):
    bad = [completion("Sh", "length"), completion("", refusal="No."), "", error(400, "too long"), error(500)]
    replies = dict(zip(list(TEAMS)[20:], bad, strict=False))
    with endpoint.serving(lambda body, _: replies.get(question(body), right(body))) as server:
        assert "asks again" in predict(server).out
        errors = [row["error"] for row in tickets.read(tmp_path / "out.csv")[20:25]]
        assert all(
            word in text for word, text in zip(("cut", "refused", "empty", "too long", "500"), errors, strict=True)
        )
        replies.clear()
        server.requests.clear()
        assert predict(server, json=True).json["errors"] == 3
    assert sorted(map(question, server.requests)) == sorted(list(TEAMS)[23:25])


@pytest.mark.parametrize(
    ("reply", "code", "message"),
    [
        (error(401, f"bad key {KEY}"), 2, "401: bad key ***"),
        (error(307, location="http://127.0.0.1:1/"), 2, "307"),
        (error(400, "no such parameter"), 1, "fails on every row"),
        (error(503), 1, "can't be reached"),
        ((429, {"error": {"code": "insufficient_quota", "message": "pay"}}, {}), 1, "no more requests"),
    ],
)
def test_a_fault_of_the_server_ends_the_command(predict, monkeypatch, tmp_path, reply, code, message):
    monkeypatch.setenv("MINE", KEY)
    with endpoint.serving(lambda *_: reply) as server:
        assert message in predict(server, api_key_env="MINE", exits=code).err
    assert not (tmp_path / "out.csv").exists()


def test_a_model_that_takes_no_temperature_is_asked_without(predict):
    def respond(body, _attempt):
        return error(400, "Unsupported value: 'temperature'") if "temperature" in body else right(body)

    with endpoint.serving(respond) as server:
        assert "takes no temperature" in predict(server).err
        assert "fails on every row" in predict(server, temperature=0.5, overwrite=True, exits=1).err


def test_a_key_goes_only_where_it_belongs(predict, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "of-openai")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Mine: of-openai")
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("MINE", KEY)
    with endpoint.serving(right) as server:
        predict(server)
        predict(server, api_key_env="MINE", overwrite=True)
        assert "only to OpenAI" in predict(server, api_key_env="OPENAI_API_KEY", exits=2).err
        assert "sk-typed" not in predict(server, api_key_env="sk-typed", exits=2).err
        assert "hunter2" not in predict(server, endpoint="http://me:hunter2@127.0.0.1:1/v1", exits=2).err
    assert "of-openai" not in str(server.headers)
    assert [headers.get("authorization") for headers in server.headers] == [None] * 40 + [f"Bearer {KEY}"] * 40


@pytest.mark.parametrize(
    ("url", "variable"),
    [
        ("https://api.openai.com/v1", "OPENAI_API_KEY"),
        ("https://eu.api.openai.com/v1", "OPENAI_API_KEY"),
        ("http://api.openai.com/v1", "MINE"),
        ("https://api.openai.com.example.org/v1", "MINE"),
        ("https://example.org/api.openai.com", "MINE"),
    ],
)
def test_which_variable_has_the_key(url, variable):
    settings = DistillSettings(teacher_endpoint=url, judge_endpoint="http://127.0.0.1:1", api_key_env="MINE")
    assert settings.key_variable(url) == variable


def test_eval_and_compare_score_it_on_the_same_rows(tunecrate, sorter_of, tmp_path):
    data = tickets.write(tmp_path / "test.csv", tickets.rows(40, 7))
    replies = {ROWS[0]["prompt"]: "Sales", ROWS[1]["prompt"]: completion("Ships", "length")}
    with endpoint.serving(lambda body, _: replies.get(question(body), right(body))) as server:
        flags = {"endpoint": server.url, "data": data, "json": True, "output_dir": tmp_path / "out"}
        scores = tunecrate("eval", "big", prompt_columns="message", completion_columns="team", **flags).json
        compared = tunecrate("compare", sorter_of().path, "big", **flags).json
        assert tunecrate("eval", "big", endpoint=server.url, prompt=ROWS[2]["prompt"]).out == "Sales\n"
        assert "behind an endpoint" in tunecrate("eval", "big", compare=True, exits=2, **flags).err
    assert (scores["exact_match"], scores["unanswered"]) == (0.95, {"cut": 1})
    assert scores["usage"]["big"]["prompt_tokens"] == 400
    (of_big,) = (summary["against_first"] for summary in compared if summary["run"] == "big")
    assert (of_big["value"], of_big["rows"]) == (0.95, 40)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["predict", "eval", "distill"])
def test_killed_twice_it_repeats_only_the_requests_in_flight(model, data, tmp_path, command):
    answered = []

    def respond(body, attempt):
        time.sleep(0.05)
        reply = unreliable(body, attempt)
        answered.extend([reply] * (reply == right(body)))
        return reply

    with endpoint.serving(respond) as server:
        flags = {
            "predict": {"model": "big", "endpoint": server.url, "output": tmp_path / "out.csv"},
            "eval": {"model": "big", "endpoint": server.url, "output_dir": tmp_path / "out"},
            "distill": {
                "model": model,
                "teacher": "big",
                "teacher_endpoint": server.url,
                "output_dir": tmp_path / "out",
            },
        }[command]
        argv = words(command, data=data, concurrency=3, **flags)
        for count in (10, 25):
            process = forked.start(argv, tmp_path / "log")
            until(lambda count=count: len(answered) >= count, pause=0.001)
            os.kill(process.pid, 9)
            assert forked.wait(process) == -9
        assert forked.wait(forked.start(argv, tmp_path / "log")) == 0
    assert len(ROWS) <= len(answered) <= len(ROWS) + 2 * 3
    if command == "predict":
        assert [row["prediction"] for row in tickets.read(tmp_path / "out.csv")] == list(TEAMS.values())
    elif command == "eval":
        assert json.loads((tmp_path / "out/eval.json").read_text())["exact_match"] == 1
    else:
        assert Run(tmp_path / "out").record["data"]["counts"]["train"]["examples"] == len(ROWS)


def test_tool_calls_and_their_results_are_sent_as_openai_spells_them(predict, tmp_path):
    call = {"function": {"name": "look", "arguments": {"word": "boat"}}}
    messages = [{"role": "user", "content": "?"}, {"role": "assistant", "tool_calls": [call]}]
    data = tiny.write_rows(tmp_path / "chats.jsonl", [{"messages": [*messages, {"role": "tool", "content": "red"}]}])
    with endpoint.serving(lambda body, _: completion(None, tool_calls=body["messages"][1]["tool_calls"])) as server:
        predict(server, data=data)
    _, asking, result = server.requests[0]["messages"]
    assert asking["tool_calls"][0]["id"] == result["tool_call_id"]
    assert json.loads(tickets.read(tmp_path / "out.csv")[0]["prediction"]) == call["function"]


@given(st.lists(st.text()), st.integers(0, 200))
def test_a_log_that_was_cut_anywhere_keeps_its_whole_lines_and_grows_on(tmp_path_factory, texts, length):
    path = tmp_path_factory.mktemp("log") / "log"
    path.touch()
    for number, text in enumerate(texts):
        ReplyLog(path).add(str(number), {"text": text})
    path.write_bytes(path.read_bytes()[:length])
    whole = path.read_bytes().count(b"\n")
    ReplyLog(path).add("new", {"text": "new"})
    read = [entry["text"] for entry in ReplyLog(path).entries()]
    assert read in ([*texts[:whole], "new"], [*texts[: whole + 1], "new"])


@given(st.text(), st.sampled_from(["stop", "length", "content_filter", None]))
def test_only_a_finished_answer_with_text_is_whole(text, reason):
    reply = chat_api.reply_of(completion(text, reason), 9)
    assert reply.is_whole == (bool(text.strip()) and reason in ("stop", None))
    assert reply.is_whole != bool(reply.problem)


def test_an_aborted_answer_is_asked_again_and_a_servers_fault_lowers_no_score(tunecrate, data):
    failing = {next(iter(TEAMS))}

    def respond(body, attempt):
        return completion("Sh", "abort") if attempt == 1 or question(body) in failing else right(body)

    with endpoint.serving(respond) as server:
        assert "The server failed at" in tunecrate("eval", "big", endpoint=server.url, data=data, exits=1).err
        failing.clear()
        server.requests.clear()
        assert tunecrate("eval", "big", endpoint=server.url, data=data, json=True).json["exact_match"] == 1
    assert len(server.requests) == 1
