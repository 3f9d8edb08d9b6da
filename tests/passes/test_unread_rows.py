"""Linears and norms run only for the positions that are read."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf

from fxinject.triton_kernels import call_site
from tests.models import build, compiled, padded_batch
from tests.passes.harness import check, randn
from tests.support import DEVICE

FUSED = {"norm": 2, "mlp": 1}


@pytest.fixture
def heights(monkeypatch):
    """Of the linears that ran."""
    heights, stock = [], call_site.CallSite.call

    def noting(site, *arguments):
        heights.extend([len(arguments[0])] * (site._label == "fxinject::linear"))
        return stock(site, *arguments)

    monkeypatch.setattr(call_site.CallSite, "call", noting)
    return heights


def block(x, gates, up, down):
    inner = F.gelu(F.linear(F.rms_norm(x, (32,), eps=1e-6), up))
    return F.layer_norm(F.linear(inner, down) * gates + x, (32,)), inner


def run(finish, heights, **settings):
    inputs = randn(3, 10, 32), randn(3, 10, 1), randn(48, 32, scale=0.2), randn(32, 48, scale=0.2)
    check(lambda *given: finish(*block(*given)), *inputs, fused=FUSED, **settings)
    return heights[-2:]


@pytest.mark.parametrize(
    ("finish", "expected"),
    [
        (lambda y, inner: y[:, -1:], [3, 3]),
        (lambda y, inner: y[:, 0].tanh(), [3, 3]),
        (lambda y, inner: y[:, 1:8:3], [9, 9]),
        (lambda y, inner: (y[:, -1], inner), [30, 3]),
        (lambda y, inner: (y[:, -1], y), [30, 30]),
        (lambda y, inner: y[:, -1] + y[:, 0], [30, 30]),
        (lambda y, inner: y[:, 1:], [30, 30]),
        (lambda y, inner: y[:1], [30, 30]),
        (lambda y, inner: y[..., :4], [30, 30]),
    ],
    ids=["last", "first", "stepped", "inner read", "all read", "two cuts", "most", "batch", "columns"],
)
def test_only_rows_that_nothing_reads_are_left_out(finish, expected, heights):
    assert run(finish, heights) == expected


def test_at_any_length(heights):
    assert run(lambda y, inner: y[:, -1:], heights, dynamic=True) == [3, 3]


def test_a_result_that_is_also_a_weight_keeps_its_rows(heights):
    def function(x, weight):
        rows = F.linear(F.rms_norm(x, (32,), eps=1e-6), weight).view(8, 32)
        return F.linear(rows, rows).view(2, 4, 8)[:, :1]

    check(function, randn(2, 4, 32), randn(32, 32, scale=0.2), fused={"norm": 1})
    assert heights[-2:] == [8, 2]


@torch.no_grad()
def test_a_prompt_and_a_classifier(heights):
    llama, batch = build("llama"), padded_batch((9, 4))
    classifier = hf.BertForSequenceClassification(build("bert").config).to(DEVICE).eval()
    for model, extra, tail in ((llama, {"logits_to_keep": 1}, 4), (classifier, {}, 5)):
        fast = compiled(model, options={"inductor": False})
        result, expected = (each(**batch, **extra).logits for each in (fast, model))
        torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)
        assert heights[-tail - 1 :] == [18] + [2] * tail
