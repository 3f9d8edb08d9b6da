"""Which weights become narrow, and what reads their codes."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn import Parameter

from tests.narrow import form_of, rounded, weights_read
from tests.passes.harness import randn, run_compiled
from tests.support import DEVICE


def run(function, x, *shapes, kind="int8", dtype=torch.float32, **options):
    """Checks against eager on the values that the weights then stand for. Returns how each is held (as it is,
    Transposed or whole), what the products read, and the reasons."""
    originals = [randn(*shape, scale=0.1, dtype=dtype) for shape in shapes]
    weights = [Parameter(each.clone()) for each in originals]

    def call(x):
        return function(x, *weights)

    with weights_read() as read:
        result, report, operators = run_compiled(call, x, weights=kind, **options)
    forms = [*map(form_of, weights)]
    values = [rounded(each, form) if form else each for each, form in zip(originals, forms, strict=True)]
    tolerance = 1e-4 if result.dtype == torch.float32 else 0.03
    torch.testing.assert_close(result, function(x, *values), atol=tolerance, rtol=tolerance)
    assert report.fused["weights"] == sum(map(bool, forms))
    assert operators["fxinject::linear"] == read["products"]
    held = "".join("-" if not form else "T" if form.is_transposed else "N" for form in forms)
    return held, +read, " ".join(miss.reason for miss in report.missed if miss.rule == "weights")


def gated(x, both, down):
    gate, up = F.linear(x, both).chunk(2, -1)
    return F.linear(F.silu(gate) * up, down)


def siblings(x, *weights):
    x = F.layer_norm(x, x.shape[-1:])
    return torch.cat([F.linear(x, each) for each in weights], -1)


@pytest.mark.parametrize("kind", ["int8", "fp8", "int4", "lossless"])
def test_a_fused_gate_reads_rows_of_codes(kind):
    x = randn(3, 64, dtype=torch.bfloat16)
    found = run(gated, x, (80, 64), (64, 40), kind=kind, dtype=x.dtype)
    assert found == ("NN", {"narrow": 3, "products": 2}, "")


@pytest.mark.parametrize("kind", ["fp8", "int4"])
def test_weights_that_are_stored_depth_first(kind):
    def function(x, both, last):
        return (F.silu(x @ both[:, :48]) * (x @ both[:, 48:])) @ last

    found = run(function, randn(2, 3, 64), (64, 96), (48, 35), kind=kind, dynamic=True)
    assert found == ("TT", {"narrow": 3, "products": 2}, "")


def test_autocast_needs_no_cast_of_the_weights():
    def function(x, *weights):
        with torch.autocast(DEVICE, torch.bfloat16):
            return gated(x, *weights)

    assert run(function, randn(3, 64), (80, 64), (64, 40)) == ("NN", {"narrow": 3, "products": 2}, "")


def test_siblings_merge_with_those_of_their_own_format():
    held, read, reasons = run(
        siblings, randn(3, 64), (64, 64), (8, 64), (40, 64), (8, 64), (32, 64), kind="int4"
    )
    assert (held, read) == ("N-N-N", {"narrow": 3, "whole": 2, "products": 2}) and "under 32" in reasons


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, w: F.linear(x, w) + w.sum(), "aten.sum.default reads it"),
        (lambda x, w: F.linear(x, w * 2), "aten.mul.Tensor reads it"),
        (lambda x, w: F.linear(x, w) @ w, "as it is and transposed"),
        (lambda x, w: F.linear(x[:, :32], w[:, :32]), "not a run of its rows"),
        (lambda x, w: F.linear(x, w[::2]), "not a run of its rows"),
        (lambda x, w: F.linear(x, w[4:]), "not a run of its rows"),
        (lambda x, w: F.linear(x, w.clamp_(-0.1, 0.1)), "writes to it"),
        (lambda x, w: F.embedding(x.argmax(1), w), "fewer than 16,384 rows"),
    ],
)
def test_a_weight_stays_whole_and_says_why(function, reason):
    held, read, reasons = run(function, randn(3, 64), (64, 64), kind="int4")
    assert held == "-" and "narrow" not in read and reason in reasons


def test_a_gate_stays_whole_together():
    def function(x, gate, up, down):
        return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down) + up.mean()

    held, read, reasons = run(function, randn(3, 64), (48, 64), (48, 64), (64, 48))
    assert (held, read) == ("--N", {"narrow": 1, "whole": 2, "products": 2}) and "same gate" in reasons


def test_lossless_serves_only_bfloat16():
    held, _, reasons = run(F.linear, randn(3, 64), (64, 64), kind="lossless")
    assert held == "-" and "does not serve torch.float32" in reasons


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_large_and_tied_tables_are_looked_up_in_their_codes(kind):
    def function(ids, large, tied):
        return F.linear(F.embedding(ids, large) + F.embedding(ids % 50, tied), tied)

    ids = torch.tensor([[0, 16383, 9], [7, 7, 4001]], device=DEVICE, dtype=torch.int32)
    found = run(function, ids, (16384, 32), (50, 32), kind=kind, dynamic=True)
    assert found == ("NN", {"narrow": 1, "products": 1}, "")


@pytest.mark.skipif(DEVICE != "cpu", reason="a failed check ends the process's use of the GPU")
@pytest.mark.parametrize("inductor", [False, True])
def test_an_id_out_of_range_fails_as_in_eager(inductor):
    table = Parameter(randn(16384, 32), requires_grad=False)
    options = {"weights": "int8", "inductor": inductor}
    fast = torch.compile(lambda ids: F.embedding(ids, table), backend="fxinject", options=options)
    fast(torch.tensor([1, 2]))
    assert form_of(table)
    for wrong in (-1, 16384):
        with pytest.raises(IndexError):
            fast(torch.tensor([1, wrong]))
