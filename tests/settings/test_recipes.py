import json
import math
import shutil

import httpx2 as httpx
import pytest
import torch
import yaml
from huggingface_hub import errors
from transformers import AutoConfig

from benchmarks import tiny
from tests.support.helpers import ROOT, Run
from trainer.model.layers import fused
from trainer.model.loading import load
from trainer.model.loading.source import ModelSource
from trainer.reporting.trackers.processes import Trackers
from trainer.settings.groups.model import ModelSettings

SCRIPTS = {
    "gemma": (
        "sft",
        "gemma",
        "--model_name_or_path {model} --dataset {chats} --max_seq_length 64 --num_train_epochs 1",
    ),
    "medalpaca": (
        "int8",
        "llama",
        "--model {model} --data_path {pairs} --train_in_8bit True --use_lora True --lora_target_modules q_proj,v_proj "
        "--model_max_length 256 --per_device_batch_size 2 --global_batch_size 5 --num_epochs 1 --warmup_steps 1 "
        "--device_map auto --group_by_length False --use_wandb False --val_set_size 0.2 --eval_steps 1",
    ),
    "phi": (
        "lora",
        "phi3",
        "--model_name_or_path {model} --train_dir {folder} --model_dir {folder}/result --epochs 2 --train_batch_size 1 "
        "--eval_batch_size 2 --grad_accum_steps 2 --max_seq_length 128 --save_merged_model False",
    ),
    "qrotary": (
        "dyntrain",
        "llama",
        "--model_name_or_path {model} --dataset {pairs} --dataset_type s2s --source_max_len 16 --target_max_len 8 "
        "--train_on_source False --adam8bit --quantize --max_instant_params 0.02 --reshufle_steps 1 --churn_percent 50 "
        "--eval_dataset_size 2 --eval_steps -1 --eval_prompt red --do_train --do_eval --max_checkpoints 0 "
        "--logging_dir {folder}/logs --cache_dir {folder}/cache --flush_allocator --noresize",
    ),
    "qlora": ("lora", "qwen3", "--model {model} --data {chats} --global_batch_size 4"),
    "dpo-demo": ("dpo", "llama", "--model {model} --max_steps 4 --eval_samples 0"),
    "demo": ("sft", "llama", "--model {model} --max_steps 4 --eval_samples 0"),
}


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "family"), [("qwen3.5", "Qwen3.5"), ("gemma4", "Gemma 4"), ("gpt-oss", "gpt-oss")])
def test_the_starter_recipes_run_on_their_families(tunecrate, base_of, chats, tmp_path, recipe, family):
    tunecrate("lora", recipe=recipe, model=base_of(family), data=chats, output_dir=tmp_path)
    assert Run(tmp_path).record["attention"] == "sdpa" and Run(tmp_path).series("eval_loss")


@pytest.mark.slow
@pytest.mark.parametrize("recipe", SCRIPTS)
def test_each_recipe_runs_with_its_scripts_flags(tunecrate, model_of, chats, tmp_path, monkeypatch, recipe):
    command, architecture, flags = SCRIPTS[recipe]
    trackers = []
    monkeypatch.setattr(Trackers, "start", lambda _, names: trackers.extend(names))
    pairs = tiny.write_rows(
        tmp_path / "pairs.json", [{"instruction": "turn", "input": word, "output": word[::-1]} for word in tiny.WORDS]
    )
    for name in ("train.jsonl", "eval.jsonl"):
        shutil.copy(chats, tmp_path / name)
    model = model_of(architecture, template=None) if recipe == "gemma" else model_of(architecture)
    run = Run(tmp_path / "run")
    tunecrate(
        command,
        *flags.format(model=model, chats=chats, pairs=pairs, folder=tmp_path).split(),
        recipe=recipe,
        output_dir=run.path,
    )
    assert run.record["status"] == "finished"
    assert all(map(math.isfinite, run.losses))
    assert trackers == {"gemma": ["wandb"], "phi": ["mlflow"], "qrotary": ["tensorboard"]}.get(recipe, [])
    assert any("trainable_tokens" in name for name in run.weights) == (recipe == "gemma")
    assert (tmp_path / "result" / "adapter_config.json").exists() == (recipe == "phi")


REAL = {
    "gemma": ("gemma", (28, 3072, 24576, 16, 256000), {"head_dim": 256}, 8_537_680_896, None),
    "medalpaca": ("llama", (32, 4096, 11008, 32, 32000), {}, 6_738_415_616, 32 * 2 * 8 * 8192),
    "phi": ("phi3", (32, 3072, 8192, 32, 32064), {}, 3_821_079_552, 25_165_824),
    "qrotary": ("llama", (32, 4096, 11008, 32, 32000), {}, 6_738_415_616, 32 * (4 * 4096**2 + 3 * 4096 * 11008)),
}


def config_only(folder, recipe):
    architecture, sizes, extra, *_ = REAL[recipe]
    names = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")
    AutoConfig.for_model(
        architecture, dtype="bfloat16", **dict(zip(names, sizes, strict=True)), **extra
    ).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("recipe", REAL)
def test_a_dry_run_counts_the_real_models_from_their_configs(tunecrate, chats, tmp_path, recipe):
    *_, parameters, trainable = REAL[recipe]
    flags = {"model": config_only(tmp_path / "model", recipe), "data": chats, "output_dir": tmp_path / "run"}
    plan = tunecrate(SCRIPTS[recipe][0], recipe=recipe, dry_run=True, json=True, device_memory=48, **flags).json
    assert (plan["parameters"], plan["device"]) == (parameters, "cuda")
    assert plan["trainable_parameters"] == (trainable or 100_007_936)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_plan_recomputes_only_as_much_as_the_card_needs(tunecrate, tmp_path):
    data = tiny.write_rows(tmp_path / "text.jsonl", [{"text": f"{row}" + " red" * 2000} for row in range(8)])
    flags = {
        "model": config_only(tmp_path / "model", "medalpaca"),
        "data": data,
        "dry_run": True,
        "json": True,
        "max_steps": 1,
    }
    large, medium, small = (tunecrate("lora", device_memory=size, **flags).json for size in (80, 18, 12))
    assert large["recompute_layers"] == 0 < medium["recompute_layers"] < 32
    assert large["micro_batch_tokens"] > medium["micro_batch_tokens"]
    assert [plan["fits"] for plan in (large, medium, small)] == [True, True, False]


def test_a_gpu_recipe_without_a_gpu_says_so_before_any_download(tunecrate, chats, tmp_path):
    assert "--gpus all" in tunecrate("sft", recipe="gemma", exits=2).err
    assert "--gpus all" in tunecrate("lora", model=config_only(tmp_path, "gemma"), data=chats, exits=2).err


def test_a_gated_model_says_what_to_do(tunecrate, chats, monkeypatch):
    def refuse(*_, **__):
        raise errors.GatedRepoError(
            "401", response=httpx.Response(401, request=httpx.Request("GET", "http://127.0.0.1"))
        )

    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)
    monkeypatch.setattr("huggingface_hub.get_token", lambda: None)
    assert "Set HF_TOKEN" in tunecrate("sft", model="owner/gated", data=chats, exits=2).err


def test_a_cached_hub_model_trains_offline_and_stays_at_its_commit(train, model, model_of, tmp_path):
    repository = tmp_path / "hub" / "models--owner--tiny"
    for commit, folder in (("a" * 40, model), ("b" * 40, model_of("qwen3"))):
        shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    run = train(model="owner/tiny", cache_dir=tmp_path, stop_at_step=2, exits=75)
    (repository / "refs" / "main").write_text("b" * 40)
    run.again().assert_same_as(train())
    assert run.record["model"]["revision"] == "a" * 40


def test_a_target_that_matches_nothing_lists_the_modules(train, model_of):
    assert "gate_up_proj" in train("lora", model=model_of("phi3"), lora_target_modules="o_proj,q_proj", exits=2).err


def test_an_unwritable_folder_is_reported_first(tunecrate, chats):
    for folder, cause in ((chats / "run", "chats.jsonl is a file"), ("/proc/run", "Can't write to")):
        assert cause in tunecrate("sft", model="never/loaded", data=chats, output_dir=folder, exits=2).err


@pytest.mark.parametrize("mapped", [False, True])
def test_gemma_keeps_its_four_numeric_properties_in_bf16(tmp_path, mapped):
    folder = tiny.save_model(tmp_path, "gemma", dtype="bfloat16", hidden_size=3072, num_hidden_layers=1)
    config = json.loads((folder / "config.json").read_text()) | {"hidden_act": "gelu"}
    (folder / "config.json").write_text(json.dumps(config))
    source = ModelSource(str(folder), trust_remote_code=ModelSettings().trust_remote_code)
    network = load.mapped(source, torch.bfloat16) if mapped else load.load(source, torch.bfloat16, "cpu")
    fused.replace_layers(network)
    decoder, ids = network.model, torch.tensor([[7]])
    block, states = decoder.layers[0], torch.randn(1, 1, 3072).bfloat16()
    norm = block.input_layernorm
    norm.weight.data.normal_(std=0.01)
    with torch.autocast("cpu", torch.bfloat16):
        embedded, normed, gated = decoder.embed_tokens(ids), norm(states), block.mlp(states)
        cosines, _ = decoder.rotary_emb(states, torch.tensor([[8191]]))

    assert torch.equal(embedded, decoder.embed_tokens.weight[ids] * 55.5)  # The root of 3072, rounded as Google does.
    exact = states.double() / (states.double().square().mean() + 1e-6).sqrt() * (1 + norm.weight.double())
    assert (normed != exact.bfloat16()).float().mean() < 0.002
    angles = 8191 / 10000 ** (torch.arange(0, 8, 2, dtype=torch.float64) / 8)
    torch.testing.assert_close(cosines[0, 0, :4].double(), angles.cos(), atol=4e-3, rtol=0)
    mlp, gelu = block.mlp, torch.nn.functional.gelu
    tanh, erf = (
        mlp.down_proj(gelu(mlp.gate_proj(states), approximate=form) * mlp.up_proj(states)) for form in ("tanh", "none")
    )
    assert torch.equal(gated, tanh)
    assert not torch.equal(gated, erf)


@pytest.mark.skipif(not (ROOT / "deploy").exists(), reason="the image holds no manifests")
def test_the_job_retries_only_what_a_retry_can_fix():
    """Schema validation passes any text for these enums."""
    job = yaml.safe_load((ROOT / "deploy/job/job.yaml").read_text())["spec"]
    rules, pod = job["podFailurePolicy"]["rules"], job["template"]["spec"]
    actions = {
        code: (rule["action"], rule["onExitCodes"]["operator"])
        for rule in rules[1:]
        for code in rule["onExitCodes"]["values"]
    }
    assert actions == {75: ("Ignore", "In")} | dict.fromkeys((2, 3, 4), ("FailJob", "In"))
    assert (rules[0]["action"], rules[0]["onPodConditions"][0]["type"]) == ("Ignore", "DisruptionTarget")
    assert (job["podReplacementPolicy"], pod["restartPolicy"], pod["volumes"][-1]["emptyDir"]["medium"]) == (
        "Failed",
        "Never",
        "Memory",
    )
    indexed = yaml.safe_load((ROOT / "deploy/multi-node/indexed.yaml").read_text())["spec"]
    assert indexed["completionMode"] == "Indexed"
    assert (
        indexed["completions"]
        == indexed["parallelism"]
        == int(indexed["template"]["spec"]["containers"][0]["args"][-1])
    )
