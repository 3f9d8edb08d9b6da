import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import fxinject
from tests.passes.harness import check, randn, wide
from tests.support import DTYPES

SQUARES = [lambda x: x.pow(2), lambda x: x * x, torch.square, lambda x: x**2.0]
MEANS = [
    lambda x: x.mean(-1, keepdim=True),
    lambda x: x.mean(dim=x.ndim - 1).unsqueeze(-1),
    lambda x: x.sum(-1, keepdim=True) / x.shape[-1],
]
DIVISIONS = [
    lambda x, spread: x * torch.rsqrt(spread + 1e-3),
    lambda x, spread: x / torch.sqrt(1e-3 + spread),
    lambda x, spread: (spread + 1e-3) ** -0.5 * x,
    lambda x, spread: x / (spread.sqrt() + 1e-3),
]
GAINS = [
    lambda y, x, gain, bias: gain * y.to(x.dtype),
    lambda y, x, gain, bias: (y * (1 + wide(gain))).type_as(x),
    lambda y, x, gain, bias: y.to(x.dtype) * gain + bias,
    lambda y, x, gain, bias: y.to(x.dtype),
]
# Each takes x, and ways to square and to average; and gives the numerator and the spread.
MOMENTS = [
    lambda x, square, mean: (x, mean(square(x))),
    lambda x, square, mean: (x - mean(x), mean(square(x - mean(x)))),
    lambda x, square, mean: (x - mean(x), mean(square(x)) - square(mean(x))),
    lambda x, square, mean: (x - mean(x), x.var(-1, keepdim=True, unbiased=False)),
    lambda x, square, mean: (x - mean(x), square(x.std(-1, keepdim=True))),
    lambda x, square, mean: (
        x - torch.var_mean(x, -1, keepdim=True)[1],
        torch.var_mean(x, -1, keepdim=True)[0],
    ),
    lambda x, square, mean: (x - mean(x), square(torch.std_mean(x, -1, keepdim=True)[0])),
    lambda x, square, mean: (x, square(x.norm(2, dim=-1, keepdim=True)) / x.shape[-1]),
]


@pytest.mark.parametrize("moments", MOMENTS)
@given(
    spelling=st.tuples(*map(st.sampled_from, (SQUARES, MEANS, DIVISIONS, GAINS))),
    shape=st.sampled_from([(2, 5, 24), (7, 7), (24,), (2, 1, 3, 16)]),
    dtypes=st.tuples(st.sampled_from(DTYPES), st.booleans()),
)
def test_every_spelling_fuses(moments, spelling, shape, dtypes):
    square, mean, divide, finish = spelling
    dtype, gain_is_wide = dtypes

    def norm(x, gain, bias):
        return finish(divide(*moments(wide(x), square, mean)), x, gain, bias)

    gain, bias = randn(2, shape[-1], dtype=torch.float32 if gain_is_wide else dtype)
    operators = check(norm, randn(*shape, dtype=dtype) + 0.5, gain, bias, fused={"norm": 1})
    assert operators["fxinject::norm"] == 1


WHOLE = [
    lambda x, gain, bias: F.layer_norm(x, (24,), gain, bias, 1e-2),
    lambda x, gain, bias: F.layer_norm(x, (24,), None, bias),
    lambda x, gain, bias: F.layer_norm(wide(x), (24,), wide(gain)).to(x.dtype),
    lambda x, gain, bias: F.rms_norm(x, (24,), gain, 1e-2),
    lambda x, gain, bias: F.rms_norm(x * 1e-4, (24,)),
    lambda x, gain, bias: F.normalize(x, dim=-1) * 24**0.5 * gain,
]


@pytest.mark.parametrize("norm", WHOLE)
def test_library_norms_fuse(norm):
    check(norm, randn(3, 5, 24, dtype=torch.bfloat16), *randn(2, 24, dtype=torch.bfloat16), fused={"norm": 1})


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_residual_add_joins_the_norm(dynamic):
    def block(x, residual, gain):
        total = x + residual
        return F.rms_norm(total, gain.shape, gain, 1e-6), total

    operators = check(
        block, *randn(2, 3, 5, 24), randn(24), fused={"norm": 1}, dynamic=dynamic, inductor=False
    )
    assert operators["fxinject::norm"] == 1


def test_a_norm_becomes_the_prologue_of_its_first_linear():
    def block(x, q, k, v):
        normed = F.layer_norm(x, (24,))
        return F.linear(normed, q).relu(), F.linear(normed, k), F.linear(normed, v).cumsum(1), normed

    operators = check(block, randn(2, 5, 24), randn(8, 24), randn(16, 24), randn(4, 24), fused={"norm": 1})
    assert operators["fxinject::norm"] == 0


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-6), "last axis"),
        (lambda x: F.layer_norm(x, (6, 6)), "last axis"),
        # Without keepdim the statistic broadcasts along the other axis, which equal sizes allow.
        (lambda x: x * torch.rsqrt(x.pow(2).mean(-1) + 1e-6), None),
        (lambda x: (x * (scale := torch.rsqrt(x.pow(2).mean(-1, keepdim=True))), scale), "another user"),
        (lambda x: x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True)), None),
        (lambda x: F.layer_norm(x.double(), (6,)), "float64"),
    ],
)
def test_near_misses_keep_their_meaning(function, reason):
    check(function, randn(6, 6, 6), fused={}, missed=reason)


def test_a_mean_over_another_axis_is_not_taken_for_the_rows():
    def norm(x):
        centred = x - x.mean(0, keepdim=True)
        return centred * torch.rsqrt(centred.pow(2).mean(-1, keepdim=True))

    check(norm, randn(6, 6), fused={"norm": 1})


def test_statistics_that_are_results_or_fill_a_row():
    def function(x):
        filled = torch.cat([x, x.std(-1, keepdim=True).expand_as(x)], -1)
        return filled, x.exp().norm(dim=-1), x.sin().pow(2).sum(-1).topk(2).values, x[0, 0].pow(2).sum(-1)

    check(function, randn(4, 8), fused={"norm": 1})


def test_a_width_that_varies():
    def norm(x):
        centred = x - x.sum(-1, keepdim=True) / x.shape[-1]
        return centred / centred.std(-1, keepdim=True)

    compiled = torch.compile(norm, backend="fxinject", options={"inductor": False})
    with fxinject.record() as reports:
        for x in (randn(4, 9), randn(4, 21)):
            torch._dynamo.mark_dynamic(x, 1)
            torch.testing.assert_close(compiled(x), norm(x))
    assert [report.fused for report in reports] == [{"norm": 1}]
