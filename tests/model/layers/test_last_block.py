"""The last block computes only the tokens whose logits are needed."""

import numpy as np
import pytest
import torch

from benchmarks import common
from tests.support.helpers import served, summed_loss
from trainer.data.store.examples import Tokens

IDS = np.random.RandomState(0).randint(6, 300, 100)
# The first has two turns. The second shares its prefix, and the third's one label comes from that prefix.
EXAMPLES = [
    Tokens(IDS[:40], np.isin(np.arange(40), [20, 21, 22, 38, 39])),
    Tokens(np.r_[IDS[:15], IDS[50:60]], np.arange(25) >= 23),
    Tokens(np.r_[IDS[:12], IDS[70]], np.arange(13) == 12),
]


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "phi3"])
def test_the_loss_and_the_gradients_are_the_whole_block_s(model_of, chats, architecture):
    flags = {"model": model_of(architecture), "data": chats, "gradient_checkpointing": architecture == "llama"}
    runner = common.learner("sft", flags, keep_memory=False).runner
    rows = set()
    runner.model.model.layers[-1].mlp.down_proj.register_forward_pre_hook(lambda _, x: rows.add(x[0].shape[1]))
    plain = served(model_of(architecture))
    loss = runner.summed_loss(EXAMPLES)
    expected = sum(summed_loss(plain, {"input_ids": row.ids.tolist(), "labels": row.labels}) for row in EXAMPLES)
    (loss + expected).backward()
    assert rows == {8}
    torch.testing.assert_close(loss, expected)
    for name, value in runner.model.named_parameters():
        torch.testing.assert_close(value.grad, plain.get_parameter(name).grad, atol=1e-4, rtol=1e-4)
