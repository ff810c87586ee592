"""The sampler, against transformers' `generate` and the model's own distribution."""

import copy

import numpy as np
import pytest
import torch
from scipy import stats

from benchmarks import common, families
from tests.support.helpers import served
from trainer.model.generation import draws, packed_decoder
from trainer.model.generation.generator import Generator
from trainer.model.generation.kv_cache import CacheShape, KeyValueCache
from trainer.model.generation.requests import Prompt, SamplingParams
from trainer.model.layers.packed_layout import Options

RANDOM = np.random.RandomState(0)
START = RANDOM.randint(10, 250, 40).tolist()
PROMPTS = [START + RANDOM.randint(10, 250, length).tolist() for length in (1, 9, 4)]


def seeded(prompts, first=0):
    return [Prompt(prompt, (1, index)) for index, prompt in enumerate(prompts, first)]


def generator_of(folder, chats, stops=(), command="lora", **flags):
    learner = common.learner(command, {"model": folder, "data": chats} | flags, keep_memory=False)
    return Generator(learner.runner, learner.spec.tokenizer, list(stops))


def check_against_plain_passes(generator, network, prompts, copies=3, slots=None, tolerance=1e-4):
    """Every token must be the one that its own random number picks, from a plain pass over the whole sequence."""
    samples = generator.sample(seeded(prompts), SamplingParams(36, 0.9, copies=copies), slots)
    assert len({len(sample.ids) for sample in samples}) > 2
    for index, sample in enumerate(samples):
        prompt = prompts[index // copies]
        logits = network(input_ids=torch.tensor([prompt + sample.ids])).logits[0, len(prompt) - 1 : -1].detach()
        probs = (logits.double() / 0.9).softmax(-1).numpy()
        uniforms = draws.uniforms((1, *divmod(index, copies)), len(probs))
        positions = np.arange(len(probs))
        ends = probs.cumsum(1)[positions, sample.ids]
        assert (ends - probs[positions, sample.ids] - tolerance <= uniforms).all()
        assert (uniforms <= ends + tolerance).all()
        assert sample.entropy == pytest.approx(stats.entropy(probs, axis=1).sum(), rel=tolerance)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("architecture", ["llama", "gemma2", "mistral", "gpt2", "deepseek_v3", "bloom", "mamba"])
def test_sampled_tokens_follow_plain_forward_passes(model_of, chats, architecture):
    folder = model_of(architecture)
    generator = generator_of(folder, chats, range(100, 115))
    check_against_plain_passes(generator, served(folder), PROMPTS)
    check_against_plain_passes(generator, served(folder), [prompt[38:] for prompt in PROMPTS])


@pytest.mark.ci_cases(10)
@pytest.mark.slow
@pytest.mark.parametrize("family", families.FAMILIES)
def test_every_family_samples(base_of, chats, family):
    folder = base_of(family)
    prompts = [START[:10] + prompt for prompt in PROMPTS]  # Past LongRoPE's switch.
    check_against_plain_passes(generator_of(folder, chats, range(100, 115)), served(folder), prompts)


MANY = [START + RANDOM.randint(10, 250, length).tolist() for length in RANDOM.randint(1, 12, 9)]


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(("tokens_per_wait", "copies", "slots"), [(1, 1, 3), (1, 2, 5), (16, 1, 3), (16, 3, 6)])
def test_waiting_prompts_take_the_slots_of_finished_ones(model_of, chats, monkeypatch, tokens_per_wait, copies, slots):
    monkeypatch.setitem(packed_decoder.TOKENS_PER_WAIT, "cpu", tokens_per_wait)
    folder = model_of("gemma3_text")
    check_against_plain_passes(generator_of(folder, chats, range(100, 115)), served(folder), MANY, copies, slots)


def test_the_batch_stays_full_and_the_prefix_is_computed_once(model, chats, monkeypatch):
    rows = []
    step = packed_decoder.PackedDecoder.step
    monkeypatch.setattr(packed_decoder.PackedDecoder, "step", lambda *given: rows.append(len(given[1])) or step(*given))
    generator = generator_of(model, chats, range(100, 115))
    samples = generator.sample(seeded(MANY), SamplingParams(36, 0.9), slots=3)
    generated = sum(len(sample.ids) - 1 for sample in samples)
    assert generator.runner.sampled_tokens == len(START) + sum(len(ids) - len(START) for ids in MANY) + generated
    assert max(rows) == 3
    assert len(rows) <= (generated + len(MANY)) / 3 + 36


def adapt(generator, network):
    """Give the adapter random values, and `network` the weights that peft's own merge makes of them."""
    torch.manual_seed(0)
    for name, layer in generator.runner.model.named_modules():
        if hasattr(layer, "lora_B"):
            layer.lora_B["default"].weight.data.normal_(std=0.05)
            twin = copy.deepcopy(layer).to("cpu", torch.float32)
            twin.merge()
            network.get_submodule(name).weight.data = twin.base_layer.weight.data


@pytest.mark.parametrize(("architecture", "flags"), [("qwen2", {}), ("qwen3", {"use_dora": True}), ("phi3", {})])
def test_a_folded_adapter_samples_as_the_merged_model(model_of, chats, architecture, flags):
    generator = generator_of(model_of(architecture), chats, range(100, 115), **flags)
    network = served(model_of(architecture))
    adapt(generator, network)
    check_against_plain_passes(generator, network, PROMPTS)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("architecture", "flags"),
    [("qwen3", {"use_lora": True, "lora_r": 3}), ("qwen2", {}), ("gemma2", {"use_lora": True})],
)
def test_a_gpu_samples_as_plain_passes_do_and_leaves_the_weights_alone(model_of, chats, architecture, flags):
    flags |= {"reward": "json_valid", "bf16": False}
    generator = generator_of(model_of(architecture), chats, range(100, 115), "grpo", **flags)
    assert generator.runner.forward_path.fused_decoding
    network = served(model_of(architecture))
    adapt(generator, network)
    before = {name: value.clone() for name, value in generator.runner.state_dict().items()}
    check_against_plain_passes(generator, network, MANY[:4], copies=2, slots=4)
    for name, value in generator.runner.state_dict().items():
        assert torch.equal(value, before[name])
        assert value.untyped_storage().nbytes() == value.nbytes


def test_padding_does_not_move_llama_4s_positions(base_of, chats):
    folder = base_of("Llama 4")
    check_against_plain_passes(generator_of(folder, chats, range(100, 115)), served(folder), [START[:3], START[:30]])


def test_an_answer_that_crosses_longropes_switch(base_of, chats):
    folder = base_of("Phi-4")
    ids = list(PROMPTS[0])
    for _ in range(16):
        ids.append(int(served(folder)(torch.tensor([ids])).logits[0, -1].argmax()))
    assert generator_of(folder, chats).sample_by_length(seeded(PROMPTS), SamplingParams(16))[0].ids == ids[-16:]


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "bloom"])
def test_greedy_answers_equal_generate(model_of, chats, architecture):
    folder = model_of(architecture)
    stops = list(range(100, 130))
    samples = generator_of(folder, chats, stops).sample_by_length(seeded(PROMPTS), SamplingParams(20), slots=2)
    for prompt, sample in zip(PROMPTS, samples, strict=True):
        options = {"max_new_tokens": 20, "do_sample": False, "eos_token_id": stops}
        assert sample.ids == served(folder).generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()


@pytest.mark.parametrize("top_p", [1, 0.6])
def test_frequencies_match_the_distribution(model, chats, top_p):
    from transformers import TopPLogitsWarper

    samples = generator_of(model, chats).sample([Prompt(PROMPTS[0], (0,))], SamplingParams(1, 0.5, top_p, copies=4000))
    logits = served(model)(torch.tensor(PROMPTS[:1])).logits[:, -1].detach().double() / 0.5
    expected = 4000 * TopPLogitsWarper(top_p)(None, logits).softmax(-1)[0].numpy()
    counts = np.bincount([sample.ids[0] for sample in samples], minlength=len(expected))
    assert not counts[expected == 0].any()
    bins = np.where(expected >= 5, np.arange(len(expected)), expected.argmax())
    observed, expected = (np.bincount(bins, values)[np.unique(bins)] for values in (counts, expected))
    assert stats.chisquare(observed, expected).pvalue > 0.01


def test_attention_scores_are_in_fp32_under_autocast():
    """Keys with a large common part, as Qwen2.5's have, give scores that 16 bits can't tell apart."""
    generator = torch.Generator().manual_seed(0)
    query, keys, values = (torch.randn(size, 2, 16, generator=generator) for size in (1, 41, 41))
    query = (8 * query).bfloat16()
    keys = (keys + 50).bfloat16()
    values = values.bfloat16()
    cache = KeyValueCache(CacheShape(1, 1, 0, 0, 40, 1), query.device, fused=False)
    cache.storing_prompts([np.arange(40)], [0])(keys[:40], values[:40])
    cache.begin_token()
    with torch.autocast("cpu", torch.bfloat16):
        output = cache.attend(query, keys[40:], values[40:], Options(None, None, None, 0.0, None), None)
    exact = torch.nn.functional.scaled_dot_product_attention(
        *(x.double().transpose(0, 1) for x in (query, keys, values))
    )
    torch.testing.assert_close(output.double(), exact.transpose(0, 1), atol=0.02, rtol=0)


def test_the_ends_of_the_unit_interval_pick_possible_tokens():
    logits = torch.full((2, 600), -torch.inf)
    logits[:, [300, 520]] = 0
    assert draws.draw(logits, 1, 1, torch.tensor([[0.0], [1 - 2**-53]], dtype=torch.float64))[0].tolist() == [300, 520]


@pytest.mark.parametrize(("architecture", "prompts"), [("llama", 40 + 1 + 9 + 4), ("bloom", 3 * 49)])
def test_a_prompt_is_computed_once_and_a_finished_answer_not_at_all(model_of, chats, architecture, prompts):
    generator = generator_of(model_of(architecture), chats, range(100, 130))
    samples = generator.sample(seeded(PROMPTS), SamplingParams(30, 1, copies=4))
    assert generator.runner.sampled_tokens == prompts + sum(len(sample.ids) - 1 for sample in samples)


def test_an_answer_does_not_depend_on_its_batch(model, chats):
    generator = generator_of(model, chats, [100])
    sampling = SamplingParams(12, 1, copies=2)
    together = generator.sample(seeded(PROMPTS), sampling)
    alone = generator.sample(seeded(PROMPTS[2:], first=2), sampling)
    assert [sample.ids for sample in alone] == [sample.ids for sample in together[4:]]
