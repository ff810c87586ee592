"""`distill`: its losses against plain ones and TRL's, its teachers, and its stops."""

import json
import shutil

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from PIL import Image
from transformers import AutoTokenizer

import tunecrate as api
from benchmarks import gcs, servers, tiny
from tests.support import endpoint, tickets
from tests.support.helpers import Run, load, plain_loop
from trainer.inference.local_model import LocalRespondent
from trainer.model import head
from trainer.model.generation.generator import Generator
from trainer.training import trainer

ROWS = tickets.rows(24, seed=5)
LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}


@pytest.fixture(scope="session")
def prompts(tmp_path_factory):
    rows = [{"prompt": row["message"]} for row in ROWS]
    return tiny.write_rows(tmp_path_factory.mktemp("distill") / "prompts.jsonl", rows)


@pytest.fixture
def distill(train, sorter_of, prompts):
    return lambda **flags: train("distill", **{"data": prompts, "teacher": sorter_of().path} | flags)


def lines_of(run, name="answers"):
    return list(map(json.loads, (run.path / "teacher" / f"{name}.jsonl").read_text().splitlines()))


def prompt_ids(tokenizer, question, system=None):
    messages = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def log_probs(network, prompt, answer):
    return network(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)


def coarse_kl(teacher, student, count, reverse=False):
    ids = teacher.topk(count).indices
    p, q = (side.exp().double().gather(1, ids) for side in (teacher, student))
    p, q = (torch.cat([side, 1 - side.sum(1, keepdim=True)], 1) for side in (p, q))
    p, q = (q, p) if reverse else (p, q)
    return (p * (p / q).log()).sum()


def greedy(network, tokenizer, prompt):
    stop = tokenizer.convert_tokens_to_ids("<|end|>")
    ids = network.generate(torch.tensor([prompt]), max_new_tokens=40, do_sample=False, eos_token_id=stop)
    return ids[0, len(prompt) :].tolist()


def student_of(model, use_lora):
    torch.manual_seed(42)
    return get_peft_model(load(model), LoraConfig(**LORA)) if use_lora else load(model)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(("use_lora", "top_k"), [(False, 20), (True, 20), (True, 3), (True, 0)])
def test_losses_and_gradients_equal_a_plain_implementations(distill, model, sorter_of, monkeypatch, use_lora, top_k):
    monkeypatch.setattr(head, "rows_at_once", lambda *_: 7)
    system = "old maps " * 4
    run = distill(use_lora=use_lora, teacher_top_k=top_k, teacher_system_prompt=system, shuffle=False, max_steps=3)
    teacher, tokenizer = load(sorter_of().path / "model"), AutoTokenizer.from_pretrained(model)
    examples = []
    for line in lines_of(run)[:12]:
        question, answer = (message["content"] for message in line["messages"])
        asked = prompt_ids(tokenizer, question, system)
        ids = greedy(teacher, tokenizer, asked)
        assert tokenizer.decode(ids[:-1]).strip() == answer
        examples.append((prompt_ids(tokenizer, question), ids, log_probs(teacher, asked, ids).detach()))

    def loss_of(student, batch):
        total = 0
        for prompt, ids, of_teacher in batch:
            of_student = log_probs(student, prompt, ids)
            total += coarse_kl(of_teacher, of_student, top_k) if top_k else -of_student[range(len(ids)), ids].sum()
        return total / sum(len(ids) for _, ids, _ in batch)

    losses, norms = plain_loop(student_of(model, use_lora), examples, 3, loss_of=loss_of)
    assert run.losses == pytest.approx(losses, rel=2e-4)
    assert run.series("grad_norm") == pytest.approx(norms, rel=2e-3)


@pytest.mark.parametrize("use_lora", [False, True])
def test_on_policy_over_the_whole_vocabulary_equals_trl(distill, model, model_of, monkeypatch, tmp_path, use_lora):
    from trl import DistillationConfig, DistillationTrainer

    model = shutil.copytree(model, tmp_path / "one_stop_token")
    AutoTokenizer.from_pretrained(model, eos_token="<|end|>").save_pretrained(model)
    sample, sampled = Generator.sample, []
    monkeypatch.setattr(Generator, "sample", lambda *arguments: sampled.append(sample(*arguments)) or sampled[-1])
    teacher, same = model_of(hidden_size=48), {"max_steps": 3, "learning_rate": 1e-3, "max_completion_length": 6}
    flags = {"on_policy": True, "teacher_top_k": 999, "use_lora": use_lora, "shuffle": False}
    run = distill(model=model, teacher=teacher, **flags, **same)
    steps = iter(sampled)

    class OnOurSamples(DistillationTrainer):
        def _generate_single_turn(self, *_, **__):
            return [completion.ids for completion in next(steps)]

    usual = {"logging_steps": 1, "bf16": False, "use_cpu": True, "report_to": [], "save_strategy": "no"}
    config = DistillationConfig(tmp_path / "trl", per_device_train_batch_size=4, shuffle_dataset=False, **usual | same)
    rows = Dataset.from_list([{"prompt": [{"role": "user", "content": row["message"]}]} for row in ROWS])
    tokenizer = AutoTokenizer.from_pretrained(model)
    theirs = OnOurSamples(student_of(model, use_lora), load(teacher), config, rows, processing_class=tokenizer)
    theirs.train()
    for name in ("loss", "grad_norm"):
        assert run.series(name) == pytest.approx([line[name] for line in theirs.state.log_history[:3]], rel=2e-3)


def test_a_prompt_moves_into_an_adapter_without_a_second_model(distill, model, monkeypatch):
    sample, sampled = Generator.sample, []
    monkeypatch.setattr(Generator, "sample", lambda *arguments: sampled.append(sample(*arguments)) or sampled[-1])
    monkeypatch.setattr(LocalRespondent, "_generator", None)
    system = "seven old maps " * 10
    flags = {"teacher": None, "teacher_system_prompt": system, "on_policy": True, "max_completion_length": 5}
    run = distill(use_lora=True, shuffle=False, max_steps=2, **flags)
    base, tokenizer = load(model), AutoTokenizer.from_pretrained(model)
    answers = [completion.ids for completion in sampled[0]]
    end, eos = tokenizer.convert_tokens_to_ids(["<|end|>", "</s>"])

    def with_one_stop(row, ids, given):
        values = log_probs(base, prompt_ids(tokenizer, row["message"], given), ids).detach()
        values[:, end] = values[:, end].logaddexp(values[:, eos])
        values[:, eos] = -torch.inf
        return values

    total = sum(
        coarse_kl(with_one_stop(row, ids, system), with_one_stop(row, ids, None), 20, reverse=True)
        for row, ids in zip(ROWS, answers, strict=False)
    )
    assert run.losses[0] == pytest.approx(total.item() / sum(map(len, answers)), rel=1e-3)
    assert "maps" not in (run.path / "model" / "chat_template.jinja").read_text()


WAYS = {
    "top-k": {},
    "text": {"teacher_top_k": 0, "use_lora": True},
    "nf4": {"use_lora": True, "quantize": "nf4"},
    "on-policy": {"on_policy": True, "max_completion_length": 20, "use_lora": True},
}


@pytest.mark.quick_cases(1)
@pytest.mark.ci_cases(2)
@pytest.mark.parametrize("on", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("way", WAYS)
def test_it_resumes_to_the_same_bits_on_an_empty_cache(distill, tunecrate, tmp_path, way, on):
    flags = WAYS[way] | {"val_set_size": 4, "cache_dir": tmp_path / "cache", "nproc": 1}
    unbroken = distill(**flags)
    stopped = distill(stop_at_step=2, exits=75, **flags)
    shutil.rmtree(tmp_path / "cache")
    stopped.again().assert_same_as(unbroken)
    assert "already finished" in stopped.again().err
    tunecrate("verify", stopped.path)


@pytest.mark.slow
def test_the_student_comes_to_agree_and_every_command_says_the_same(distill, tunecrate, tmp_path):
    data = tiny.write_rows(tmp_path / "many.jsonl", [{"prompt": row["message"]} for row in tickets.rows(100, 3)])
    run = distill(data=data, val_set_size=12, max_steps=90, global_batch_size=8)
    last = run.lines[-1]
    assert run.record["base_losses"]["eval_agreement"] == 0 and last["eval_agreement"] > 0.8
    assert f"0% -> {last['eval_agreement']:.0%} of the held-out answers" in run.err
    scores = tunecrate("eval", run.path, generate=True, json=True, output_dir=tmp_path / "eval").json
    assert scores["exact_match"] == pytest.approx(last["eval_agreement"])
    assert scores["loss"] == pytest.approx(last["eval_cross_entropy"], rel=1e-4)
    assert scores["accuracy"] == run.record["class_scores"]["accuracy"]
    tunecrate("predict", run.path, data=data, output=tmp_path / "out.csv")
    assert {row["prediction"] for row in tickets.read(tmp_path / "out.csv")} == set(tickets.TEAMS.values())
    assert (
        len(tunecrate("preview", model=run.path, data=run.path / "teacher/answers.jsonl", json=True, limit=0).lines)
        == 100
    )
    (run.path / "teacher/answers.jsonl").write_text("{}")
    assert "teacher/answers.jsonl is missing or has changed" in tunecrate("verify", run.path, exits=4).err


def test_the_teacher_is_gone_before_the_student_loads_and_is_asked_once(distill, monkeypatch, tmp_path):
    build, sample, asked = trainer.build, LocalRespondent.sample, []

    def checked_build(*arguments):
        assert not any("_generator" in vars(teacher) for teacher in asked)
        return build(*arguments)

    monkeypatch.setattr(trainer, "build", checked_build)
    monkeypatch.setattr(LocalRespondent, "sample", lambda self, *rest: asked.append(self) or sample(self, *rest))
    for seed in (1, 2):
        distill(seed=seed, val_set_size=4, cache_dir=tmp_path / "cache")
    assert len(asked) == 1


@pytest.mark.slow
def test_another_vocabulary_gives_text_and_another_template_its_own_stop(distill, model_of, tunecrate):
    letters = model_of(for_gguf=True)
    run = distill(model=letters)
    assert "its text, since its vocabulary is not the student's" in run.err
    assert run.record["main_metric"]["name"] == "loss"
    assert "vocabulary" in distill(model=letters, on_policy=True, exits=2).err
    run = distill(model=model_of(template=tiny.TEMPLATE.replace("<|end|>", "</s>")), val_set_size=4)
    kept = json.loads((run.path / "held_out.rows").read_text().splitlines()[0])
    assert run.record["main_metric"]["name"] == "kl" and kept["sequences"][0]["input_ids"][-1] == 1


def test_bad_answers_are_counted_and_never_trained(distill, tmp_path):
    bad = [
        endpoint.completion("Sh", "length"),
        endpoint.completion(None, refusal="I can't."),
        "",
        endpoint.error(400, "too long"),
        "no team",
    ]
    replies = dict(zip((row["message"] for row in ROWS[3:]), bad, strict=False))
    with endpoint.serving(lambda body, _: replies.get(endpoint.question(body), "Ships")) as server:
        run = distill(
            teacher="big", teacher_endpoint=server.url, reward="regex:Ships", max_steps=None, num_train_epochs=1
        )
        assert "no answer to learn from" in run.again(reward="regex:x", overwrite=True, exits=2).err
    counts = run.record["data"]["counts"]["train"]
    assert [counts[f"teacher_{why}"] for why in ("cut", "refused", "empty", "failed", "unrewarded")] == [1] * 5
    assert (counts["examples"], len(lines_of(run)), len(lines_of(run, "left_out"))) == (19, 19, 5)
    assert sum(run.series("trained_tokens")) == counts["trained_tokens"] == 19 * run.lines[0]["trained_tokens"] / 4
    assert len(server.requests) == 24 + 3 + 1  # The empty one is tried again, and so is the error by the second run.
    assert "23 answers, 260 prompt and 78 answer tokens" in run.err


@pytest.mark.slow
def test_only_the_first_attempt_asks_an_endpoint(distill, tunecrate, prompts, tmp_path):
    data = shutil.copy(prompts, tmp_path)
    with endpoint.serving(lambda body, _: endpoint.question(body)[::-1]) as server:
        flags = {"teacher": "big", "teacher_endpoint": server.url, "data": data}
        distill(dry_run=True, **flags)
        assert not server.requests
        run = distill(stop_at_step=2, exits=75, **flags)
        (run.path / ".replies").unlink()
        tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": "other"}] * 9)
        assert "other prompts" in run.again(exits=2).err
        shutil.copy(prompts, tmp_path)
        run.again()
        assert len(server.requests) == len(ROWS)


@pytest.mark.slow
def test_a_sweep_asks_once_and_a_replay_never(tunecrate, model, prompts, tmp_path):
    with endpoint.serving(lambda body, _: endpoint.question(body)[::-1]) as server:
        flags = {"model": model, "data": prompts, "teacher": "big", "teacher_endpoint": server.url, "max_steps": 2}
        runs = api.distill(sweep={"seed": [1, 2]}, val_set_size=4, output_dir=tmp_path / "sweep", **flags)
        (tmp_path / "sweep/.replies").unlink()
        tunecrate("verify", tmp_path / "sweep" / runs[0]["run"], replay=True)
    assert len(server.requests) == len(ROWS)


@pytest.mark.ci_cases(1)
@pytest.mark.slow
@pytest.mark.parametrize("way", ["top-k", "on-policy"])
def test_an_elastic_run_moves_to_two_workers_and_another_disk(distill, monkeypatch, tmp_path, way):
    flags = WAYS[way] | {"elastic": True, "val_set_size": 4, "micro_batch_tokens": 40}
    unbroken = distill(**flags)
    assert distill(nproc=2, cache_dir=tmp_path / "cold", **flags).sha == unbroken.sha
    with gcs.running(write_interval=0.05) as bucket:
        for name, value in gcs.environment(bucket.port).items():
            monkeypatch.setenv(name, value)
        flags["output_dir"] = f"gs://{servers.BUCKET}/run"
        distill(stop_at_step=2, exits=75, cache_dir=tmp_path / "one", **flags)
        moved = distill(nproc=2, cache_dir=tmp_path / "two", **flags)
        assert json.loads(bucket.objects["run/run.json"].content)["weights_sha256"] == unbroken.sha
        assert "answers" not in moved.err.partition("Data:")[0]


@pytest.mark.slow
def test_train_chooses_it_and_the_plan_counts_the_teacher(tunecrate, model, model_of, sorter_of, prompts, tmp_path):
    outcome = tunecrate("train", model=model, data=prompts, teacher=sorter_of().path, output_dir=tmp_path / "run")
    assert "tunecrate distill" in outcome.err and Run(tmp_path / "run").record["settings"]["use_lora"]
    flags = {"model": model, "data": prompts, "teacher": model_of(hidden_size=48), "dry_run": True, "json": True}
    weights = 4 * load(flags["teacher"]).num_parameters()
    assert weights < tunecrate("distill", on_policy=True, **flags).json["memory"]["teacher"] < 1.2 * weights


@pytest.mark.slow
def test_images_reach_the_teacher(distill, sighted, tmp_path):
    for name in ("red", "blue"):
        Image.new("RGB", (40, 30), name).save(tmp_path / f"{name}.png")
    rows = [{"image": f"{name}.png", "prompt": word} for name in ("red", "blue") for word in tiny.WORDS[:2]]
    flags = {"model": sighted(), "data": tiny.write_rows(tmp_path / "rows.jsonl", rows), "max_steps": 1}
    assert "takes only text" in distill(exits=2, **flags).err
    with endpoint.serving(lambda *_: "a colour") as server:
        distill(teacher="big", teacher_endpoint=server.url, **flags)
    assert len({endpoint.question(body)[0]["image_url"]["url"] for body in server.requests}) == 2
    flags |= {"teacher": None, "teacher_system_prompt": "red", "on_policy": True, "max_completion_length": 4}
    assert distill(use_lora=True, **flags).losses[0] > 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"teacher": None}, "--teacher is missing"),
        ({"teacher": "m", "model": "m"}, "nothing to learn"),
        ({"teacher_endpoint": "http://127.0.0.1:1/v1", "on_policy": True}, "needs a local teacher"),
        ({"on_policy": True, "reward": "json_valid"}, "--reward can't take effect"),
        ({"temperature": 0.5}, "--temperature can't take effect"),
        ({"concurrency": 2}, "there is no endpoint"),
        ({"max_completion_length": 1}, "Raise --max_completion_length"),
    ],
)
def test_what_cannot_work_is_refused(distill, flags, message):
    assert message in distill(exits=2, **flags).err


def test_the_counts_have_the_answers_and_a_folder_of_data_gives_none_of_them(distill, preview, tmp_path):
    run = distill(max_steps=1, output_dir=tmp_path / "project/run")
    examples = preview(run.path / "teacher/answers.jsonl", model=run.path)
    ends = [max(place for place, label in enumerate(each["labels"], 1) if label != -100) for each in examples]
    assert run.record["data"]["counts"]["train"]["tokens"] == sum(ends)
    tiny.write_rows(tmp_path / "project/mine.jsonl", tiny.chats(2))
    assert len(preview(tmp_path / "project")) == 2
