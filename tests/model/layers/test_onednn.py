"""Matmuls through oneDNN equal torch's own, in every layout."""

import itertools

import pytest
import torch

from trainer.model.layers import onednn

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


def layouts(rows, columns):
    return torch.randn(rows, columns), torch.randn(columns, rows).T, torch.randn(rows, 2 * columns)[:, :columns]


@pytest.mark.parametrize("shape", [(300, 200, 100), (100, 200, 300), (3, 4, 5)])
def test_each_routed_operator_equals_fp64(shape, monkeypatch):
    calls = []
    linear = onednn.linear
    monkeypatch.setattr(onednn, "linear", lambda *given: calls.append(1) or linear(*given))
    rows, inner, columns = shape
    for left, right in itertools.product(layouts(rows, inner), layouts(inner, columns)):
        total = torch.randn(rows, columns)
        with onednn.matmuls():
            results = [
                left @ right,
                torch.addmm(total[0], left, right) - total[0],
                (total.clone().addmm_(left, right, alpha=2) - total) / 2,
                torch.full_like(total, torch.nan).addmm_(left, right, beta=0, alpha=0.5) * 2,
            ]
        for result in (*results, left @ right):
            torch.testing.assert_close(result.double(), left.double() @ right.double(), atol=1e-4, rtol=0)
    assert len(calls) == (9 * 4 if rows > 3 else 0)


@pytest.mark.slow
def test_a_run_trains_as_it_does_without(train, monkeypatch):
    monkeypatch.setattr(onednn, "FEWEST_PRODUCTS", 1)
    losses = []
    for is_faster in (True, False):
        monkeypatch.setattr(onednn, "is_faster", lambda is_faster=is_faster: is_faster)
        losses.append(train("lora").losses + train("sft").losses)
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)
