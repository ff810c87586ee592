"""Bases that are stored quantized."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import save_file
from transformers import BitsAndBytesConfig

from tests.model.test_families import logits
from tests.support.helpers import load, mean_loss, served, tensors_in

FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
BITSANDBYTES = {
    "nf4": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True),
    "int8": BitsAndBytesConfig(load_in_8bit=True),
}


def rewritten(base, folder, tensors, scheme=None):
    shutil.copytree(base, folder)
    save_file({name: value.contiguous() for name, value in tensors.items()}, folder / "model.safetensors")
    config = json.loads((base / "config.json").read_text()) | ({"quantization_config": scheme} if scheme else {})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "kind"), [("llama", "nf4"), ("llama", "int8"), ("gpt2", "nf4")])
def test_an_adapter_trains_over_bitsandbytes_codes_as_they_are(
    train, tunecrate, model_of, tmp_path, architecture, kind
):
    base = model_of(architecture)
    stored = tmp_path / "stored"
    shutil.copytree(base, stored)
    load(base, quantization_config=BITSANDBYTES[kind], device_map="cpu").save_pretrained(stored)
    run = train("lora", model=stored)
    assert run.sha == train("lora", model=base, quantize=kind).sha
    assert "dequantized" not in run.err
    tunecrate("merge", run.path, output_dir=tmp_path / "merged")
    assert tensors_in(tmp_path / "merged").keys() == tensors_in(base).keys()
    reference = load(stored, device_map="cpu")
    for layer in reference.modules():
        layer.support_avx512bf16_for_cpu = False  # That path takes only wider layers.
    expected = logits(PeftModel.from_pretrained(reference, run.path / "model"))
    torch.testing.assert_close(
        logits(load(tmp_path / "merged")), expected, atol=0.1 if kind == "int8" else 1e-3, rtol=0
    )
    whole = train("sft", model=stored)
    assert "dequantized" in whole.err and whole.losses[0] == pytest.approx(run.losses[0], abs=0.01)


def in_mxfp4(tensors):
    encoded = dict(tensors)
    decoded = dict(tensors)
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = encoded.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        exponents = torch.randint(-6, -3, codes.shape[:3])
        encoded[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        encoded[f"{name}_scales"] = (exponents + 127).to(torch.uint8)
        decoded[name] = (FP4_VALUES[codes] * 2.0 ** exponents[..., None]).flatten(2).mT.bfloat16()
    return encoded, decoded, {"quant_method": "mxfp4"}


def in_fp8(tensors, block):
    """The blocks don't divide the matrices evenly. Without blocks, a tensor has one scale, as in Ministral 3."""
    encoded = dict(tensors)
    decoded = dict(tensors)
    for name in [name for name in tensors if name.endswith("_proj.weight") and "vision" not in name]:
        rows, columns = (torch.arange(size) // (block or size) for size in tensors[name].shape)
        scales = 2.0 ** torch.randint(-9, -6, (rows[-1] + 1, columns[-1] + 1))
        encoded[name] = (tensors[name] / scales[rows][:, columns]).to(torch.float8_e4m3fn)
        encoded[f"{name}_scale_inv"] = scales if block else scales[0, 0]
        encoded[name.replace("weight", "activation_scale")] = torch.tensor(1.0)
        decoded[name] = (encoded[name].float() * scales[rows][:, columns]).bfloat16()
    return encoded, decoded, {"quant_method": "fp8", "weight_block_size": block and [block, block]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "encode"),
    [
        ("gpt-oss", in_mxfp4),
        ("Qwen3-MoE", lambda tensors: in_fp8(tensors, 24)),
        ("Ministral 3", lambda tensors: in_fp8(tensors, None)),
    ],
)
def test_mxfp4_and_fp8_train_like_their_dequantized_twins(train, base_of, preview, chats, tmp_path, family, encode):
    torch.manual_seed(0)
    encoded, decoded, scheme = encode(tensors_in(base_of(family)))
    stored = rewritten(base_of(family), tmp_path / "stored", encoded, scheme)
    twin = rewritten(base_of(family), tmp_path / "twin", decoded)
    for command, flags in (("lora", {"quantize": "nf4", "save_merged_model": True}), ("dyntrain", {})):
        run, reference = (train(command, model=base, max_steps=1, shuffle=False, **flags) for base in (stored, twin))
        assert run.sha == reference.sha
        result, expected = (trained.path / ("merged" if flags else "model") for trained in (run, reference))
        torch.testing.assert_close(tensors_in(result), tensors_in(expected), atol=0, rtol=0)
        assert "quantization_config" not in json.loads((result / "config.json").read_text())
    assert run.losses[0] == pytest.approx(mean_loss(served(twin), preview(chats, model=twin)[:4]).item(), abs=2e-5)


@pytest.mark.parametrize(
    ("card", "named"),
    [("---\nbase_model:\n- maker/boat-7b\n---\n", "original, maker/boat-7b"), ("", "probably Boat-7B,")],
)
def test_other_formats_name_the_original(train, model, tmp_path, card, named):
    base = rewritten(model, tmp_path / "Boat-7B-GPTQ-Int4", tensors_in(model), {"quant_method": "gptq", "bits": 4})
    (base / "README.md").write_text(card)
    message = train("lora", model=base, exits=2).err
    assert "in gptq" in message and named in message
