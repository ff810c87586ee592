"""An adapter of every family in docs/models.md, exported and served, against peft on the checkpoint's own class."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from transformers import AutoTokenizer

from benchmarks import families, tiny
from tests.support.helpers import served
from tests.support.servers.inference import convert_in_process
from trainer.export import llama_cpp, llama_server

pytestmark = pytest.mark.service
QUESTION = [{"role": "user", "content": "the red boat sails home and a quiet river turns north"}]
LETTERS = tiny.letter_tokenizer()
GEMMA = {"vocab_size": len(LETTERS), "vocab_size_per_layer_input": len(LETTERS)}
SQUARE_STATE = {"linear_key_head_dim": 16}
WIDE_WINDOW = {"sliding_window": 128}  # Ollama's is one token wider, which in a window of 6 would show.
# The servers have some sizes and patterns of the published models built in, so the tiny ones must have them too.
AS_PUBLISHED = {
    "Llama 4": {
        "num_hidden_layers": 4,
        "no_rope_layers": [1, 1, 1, 0],
        "attention_chunk_size": 8192,
        "floor_scale": 8192,
        "num_local_experts": 16,
        "num_experts_per_tok": 1,
    },
    "Qwen3-MoE": {"norm_topk_prob": True},
    "Qwen3-Next": SQUARE_STATE,
    "Qwen3.5": SQUARE_STATE,
    "Qwen3.5-MoE": SQUARE_STATE,
    "gpt-oss": WIDE_WINDOW,
    "Gemma 3": {
        **WIDE_WINDOW,
        "vocab_size": len(LETTERS),
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
    },
    "Gemma 3n": {
        **GEMMA,
        "num_hidden_layers": 25,
        "num_kv_shared_layers": 5,
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 5,
        "activation_sparsity_pattern": [0.95] * 10 + [0.0] * 15,
        "hidden_size_per_layer_input": 256,
        "laurel_rank": 64,
        "head_dim": 16,  # With 256, this random model is 0.19 off in llama.cpp.
        "intermediate_size": 1024,
        "initializer_range": 0.02,
    },
    "Gemma 4": GEMMA,
    "Gemma 4 MoE": GEMMA | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "Granite 4": {"mamba_n_heads": 2, "position_embedding_type": "nope"},
    "Phi-4": {
        "original_max_position_embeddings": 2048,
        "max_position_embeddings": 8192,
        "rope_parameters": families.LONG_ROPE | {"original_max_position_embeddings": 2048},
    },
}


def checkpoint(folder, family):
    families.save(folder, family, **AS_PUBLISHED.get(family, {}))
    if family.startswith("Gemma"):
        LETTERS.save_pretrained(folder)
    if family.startswith("Gemma 3"):
        write_sentencepiece(folder / "tokenizer.model")
    if family == "Phi-4":
        edit(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    return folder


def write_sentencepiece(path):
    model = ModelProto()
    model.trainer_spec.model_type, model.trainer_spec.byte_fallback = model.trainer_spec.BPE, True
    for piece in LETTERS.convert_ids_to_tokens(range(LETTERS.vocab_size)):
        kind = "BYTE" if piece.startswith("<0x") else {"<unk>": "UNKNOWN"}.get(piece, "NORMAL")
        model.pieces.add(piece=piece, type=kind)
    path.write_bytes(model.SerializeToString())


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def with_gemma_3ns_wrapper(text_only, folder):
    """The published layout. Its vision tower needs timm, so the tiny checkpoint is the text model alone."""
    shutil.copytree(text_only, folder)
    text = json.loads((folder / "config.json").read_text()) | {"architectures": None}
    config = {"model_type": "gemma3n", "architectures": ["Gemma3nForConditionalGeneration"], "text_config": text}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = load_file(text_only / "model.safetensors")
    renamed = {name.replace("model.", "model.language_model.", 1): tensor for name, tensor in tensors.items()}
    save_file(renamed, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.ci_cases(7)
@pytest.mark.parametrize("family", families.FAMILIES)
def test_a_family_has_its_log_probabilities_in_the_servers(train, tunecrate, ollama, monkeypatch, tmp_path, family):
    convert_in_process(monkeypatch, pre_tokenizer="gpt-2")
    base = checkpoint(tmp_path / "base", family)
    result, network = train("lora", model=base, max_steps=1, learning_rate=1e-3).path / "model", served(base)
    network = PeftModel.from_pretrained(network, result)
    if family == "Gemma 3n":
        tunecrate("merge", result, output_dir=tmp_path / "merged", save_dtype="float32", check=False)
        result = with_gemma_3ns_wrapper(tmp_path / "merged", tmp_path / "wrapped")
    flags = {"output_dir": tmp_path / "gguf", "quantization": "f32", "check": False, "json": True}
    exported = tunecrate("export", result, **flags).json
    tokenizer = AutoTokenizer.from_pretrained(base)
    ids = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    with torch.no_grad():
        expected = network(input_ids=torch.tensor([ids])).logits[0].log_softmax(-1)
    tolerance = 0.05 if family == "Gemma 3n" else 0.02

    in_fp32 = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")
    with llama_server.serving(llama_cpp.locate().server, exported["gguf"], 0, *in_fp32) as server:  # Its own context.
        given = {at: server.next_log_probs(ids[: at + 1], 20) for at in range(len(ids) - 6, len(ids))}
    gaps = [max(abs(value - expected[at, token]) for token, value in row.items()) for at, row in given.items()]
    gap = sorted(gaps)[-2]  # At one position, a router may choose the other of two nearly equal experts.
    print(f"llama-server, {family}: {gap:.4f}")
    assert gap < tolerance

    assert (exported["modelfile"] is None) == family.startswith(("Gemma 3n", "Gemma 4", "Llama 4", "Qwen3-VL"))
    if exported["modelfile"]:
        ollama.create("family", exported["modelfile"])
        # Without a format it might write part of a character, for which it reports no log-probabilities.
        reply = ollama.chat("family", QUESTION, logprobs=True, top_logprobs=20, format="json")
        assert reply["prompt_eval_count"] == len(ids)
        values = torch.tensor([entry["logprob"] for entry in reply["logprobs"][0]["top_logprobs"]])
        gap = (values - expected[-1].topk(20).values).abs().max()
        print(f"Ollama, {family}: {gap:.4f}")
        assert gap < tolerance
