"""Packed examples with images, against each family's own forward pass on one example at a time."""

import numpy as np
import pytest
import torch
from peft import PeftModel

from benchmarks import common, vision_families
from tests.support import pictures
from trainer.data.batching import prefix_tree
from trainer.model.generation.generator import Generator
from trainer.model.generation.padded_decoder import ConversationDecoder
from trainer.model.generation.requests import Prompt, SamplingParams
from trainer.model.vision import tower

FAMILIES = list(vision_families.FAMILIES)


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return pictures.mixed_rows(tmp_path_factory.mktemp("pictures"))


def learner_of(command, model, data, **flags):
    return common.learner(command, {"model": model, "data": data, "max_steps": 1} | flags, keep_memory=False)


def sorted_examples(learner):
    examples = list(map(learner.spec.dataset.train.__getitem__, range(len(learner.spec.dataset.train))))
    (order,) = learner.batcher.split(examples)[0]
    return [examples[index] for index in order], order


def plain_losses(network, model, rows, examples, order):
    data, chats = rows
    losses = []
    for example, index in zip(examples, order, strict=True):
        inputs = pictures.plain_inputs(model, chats[index], data.parent)
        ids = inputs["input_ids"][0, : len(example.ids)]
        assert ids.tolist() == np.where(example.ids < 0, network.config.image_token_id, example.ids).tolist()
        log_probs = network(**inputs).logits[0].float().log_softmax(-1)
        trained = np.flatnonzero(example.trained)
        losses.append(-log_probs[trained - 1, ids[trained]].sum())
    return torch.stack(losses)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("flags", [{}, {"train_vision": True}, {"attn_implementation": "padded"}], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients_are_the_models_own(sighted, rows, family, flags):
    model = sighted(family)
    learner = learner_of("sft", model, rows[0], micro_batch_tokens=4000, **flags)
    is_padded = "attn_implementation" in flags
    assert (learner.runner.forward_path.backend == "padded") == is_padded
    if is_padded:
        order = range(len(rows[1]))
        examples = [learner.spec.dataset.train[index] for index in order]
    else:
        examples, order = sorted_examples(learner)
    losses = -torch.stack([log_probs.sum() for log_probs in learner.runner.log_probs(examples)])
    losses.sum().backward()

    network = pictures.plain_model(model)
    expected = plain_losses(network, model, rows, examples, order)
    expected.sum().backward()
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=1e-4)
    gradients = {name: parameter.grad for name, parameter in network.named_parameters() if parameter.grad is not None}
    trained = learner.method.parameters
    assert (gradients.keys() <= trained.keys()) == ("train_vision" in flags)
    for name in gradients.keys() & trained.keys():
        error = (trained[name].grad - gradients[name]).norm()
        assert error <= 1e-3 * gradients[name].norm() + 1e-4, name


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("family", FAMILIES)
def test_changing_one_rows_image_changes_no_other_rows_loss(sighted, tmp_path, family):
    data, _ = pictures.mixed_rows(tmp_path)
    pictures.save(tmp_path / "2.png", pictures.noise(7, pictures.SIZES[0]))  # Its row now has row 0's tokens.

    def losses():
        learner = learner_of("lora", sighted(family), data, micro_batch_tokens=4000)
        examples, order = sorted_examples(learner)
        with torch.no_grad():
            return learner.runner.example_scores(examples)[np.argsort(order), 0]

    before = losses()
    pictures.save(tmp_path / "2.png", pictures.noise(8, pictures.SIZES[0]))
    change = (losses() - before).abs()
    assert change[2] > 1e-3
    assert change[np.arange(len(change)) != 2].max() < 1e-4


@pytest.mark.parametrize("train_vision", [False, True])
def test_an_image_is_computed_once_in_the_tower_and_in_the_tree(sighted, rows, monkeypatch, tmp_path, train_vision):
    computed = []
    compute = tower._compute
    monkeypatch.setattr(tower, "_compute", lambda *arguments: computed.append(1) or compute(*arguments))
    flags = {"cache_dir": tmp_path, "train_vision": train_vision, "max_steps": 2, "micro_batch_tokens": 4000}
    learner = learner_of("lora", sighted(), rows[0], **flags)
    for step in (1, 2):
        learner.train_step(step, None, lambda: None)
    assert len(computed) == len(pictures.SIZES) * (2 if train_vision else 1)
    first, second = (learner.spec.dataset.train[index] for index in (0, 1))
    assert (prefix_tree.pack([first, second], share=True).ids < 0).sum() == (first.ids < 0).sum()


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_answers_are_the_models_own(sighted, rows, family):
    model = sighted(family)
    data, chats = rows
    learner = learner_of("lora", model, data)
    train = learner.spec.dataset.train
    prompts = [Prompt(train[index].ids[:start].tolist()) for index, start in enumerate(train.index["completion_start"])]
    generator = Generator(learner.runner, learner.spec.tokenizer, stop_ids=[])
    batched = generator.sample(prompts, SamplingParams(6, copies=2), slots=6)
    in_chat = Generator(learner.runner, learner.spec.tokenizer, [], decoder=ConversationDecoder(learner.runner))

    network = pictures.plain_model(model)
    for index, chat in enumerate(chats):
        inputs = pictures.plain_inputs(model, chat[:-1], data.parent, as_prompt=True)
        assert inputs["input_ids"].shape[1] == len(prompts[index].ids)
        generated = network.generate(**inputs, max_new_tokens=6, do_sample=False, eos_token_id=None)
        expected = generated[0, -6:].tolist()
        assert batched[2 * index].ids == batched[2 * index + 1].ids == expected
        assert in_chat.sample([prompts[index]], SamplingParams(6))[0].ids == expected


@pytest.mark.slow
@pytest.mark.ci_cases(4)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_tower_with_an_adapter_is_scored_merged_and_loaded_by_peft(train, tunecrate, sighted, rows, tmp_path, family):
    model = sighted(family)
    data = rows[0]
    run = train("lora", model=model, data=data, eval_data=data, train_vision=True, max_steps=3)
    reported = run.series("eval_loss")[-1]
    assert tunecrate("eval", model=run.path, json=True).json["loss"] == pytest.approx(reported, abs=1e-4)
    tunecrate("merge", run.path, output_dir=tmp_path / "merged", save_dtype="float32")

    examples = learner_of("lora", model, data).spec.dataset.train
    order = range(len(examples))
    with_adapter = PeftModel.from_pretrained(pictures.plain_model(model), run.path / "model")
    base, merged = map(pictures.plain_model, (model, tmp_path / "merged"))
    for network in (with_adapter, merged):
        with torch.no_grad():
            total = plain_losses(network, model, rows, [examples[index] for index in order], order).sum()
        assert float(total) / examples.trained_tokens.sum() == pytest.approx(reported, abs=1e-3)
    changed = [name for name, weight in base.named_parameters() if not torch.equal(weight, merged.get_parameter(name))]
    for part in ("vis", "connector|projector|merger|embed_vision"):
        assert any(word in name for name in changed for word in part.split("|"))
