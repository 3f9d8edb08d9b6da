import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from tests.passes.harness import check, randn
from tests.support import DTYPES

ACTIVATIONS = {
    **{
        name: getattr(F, name)
        for name in "relu relu6 gelu silu mish elu selu celu softplus softsign hardswish hardsigmoid".split()  # noqa: SIM905
    },
    **{
        name: getattr(F, name)
        for name in ("hardtanh", "logsigmoid", "tanhshrink", "softshrink", "hardshrink")
    },
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "gelu_spelled": lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "gelu_erf": lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))),
    "in_place": lambda x: F.leaky_relu(x * 2, 0.3, inplace=True).clamp_(max=1.5),
    "numpy_constant": lambda x: x * torch.special.expit(np.sqrt(2 / np.pi) * x),
    "prelu": lambda x: F.prelu(x, x.new_full((1,), 0.25)),
    "constant_mask": lambda x: torch.ones_like(x, dtype=torch.bool) * (x + 1).pow_(2),
    "relu_squared": lambda x: torch.square(F.relu(x)),
    "step": lambda x: x * (x > 0.25) + (x < -1).to(x.dtype),
    "piecewise": lambda x: torch.where(
        (x > 0) & (x < 1), x.abs() ** 1.5, torch.expm1(x.clamp(max=0)) - torch.sign(x)
    ),
    "snake": lambda x: x + torch.sin(x) ** 2 - 2 ** torch.cos(x) / (1 + x * x).log1p().add(1),
    "threshold": lambda x: F.threshold(x, 0.2, -0.5).masked_fill(x > 2, 0),
}
LINEARS = [
    F.linear,
    lambda x, weight, bias: x @ weight.T + bias,
    lambda x, weight, bias: torch.addmm(bias, x.reshape(-1, x.shape[-1]), weight.t()).view(*x.shape[:-1], -1),
    lambda x, weight, bias: bias + torch.einsum("...d,fd->...f", x, weight),
]


def weights(dtype=torch.float32, inner=40):
    return (
        randn(inner, 24, dtype=dtype, scale=0.3),
        randn(inner, dtype=dtype),
        randn(24, 40, dtype=dtype, scale=0.2),
    )


@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_any_activation_becomes_an_epilogue(activation):
    def mlp(x, up, bias, down):
        return x + F.linear(activation(F.linear(x, up, bias)), down)

    torch.manual_seed(0)
    assert check(mlp, randn(2, 5, 24), *weights(), fused={"mlp": 1})["fxinject::linear"] == 2


GATES = [
    lambda linear, x, weight, bias: (linear(x, weight[:40], bias[:40]), linear(x, weight[40:], bias[40:])),
    lambda linear, x, weight, bias: linear(x, weight, bias).chunk(2, dim=-1),
    lambda linear, x, weight, bias: linear(x, weight, bias).split(40, dim=-1)[::-1],
    lambda linear, x, weight, bias: ((both := linear(x, weight, bias))[..., ::2], both[..., 1::2]),
    lambda linear, x, weight, bias: linear(x, weight, bias).unflatten(-1, (2, 40)).unbind(-2),
]


@pytest.mark.parametrize("gate", GATES)
@given(
    linear=st.sampled_from(LINEARS),
    activation=st.sampled_from([F.silu, F.gelu, torch.sigmoid, lambda x: x]),
    rows=st.sampled_from([(2, 5), (1, 1), (19,)]),
    dtype=st.sampled_from(DTYPES),
    dynamic=st.sampled_from([False, False, True]),
)
def test_gated_mlps_take_two_launches(gate, linear, activation, rows, dtype, dynamic):
    def mlp(x, up, bias, down):
        first, second = gate(linear, F.layer_norm(x, (24,)), up, bias)
        return F.dropout(linear(activation(first) * second, down, bias[:24]), training=False) * 0.5 + x

    inputs = (randn(*rows, 24, dtype=dtype), *weights(dtype, 80))
    operators = check(mlp, *inputs, fused={"mlp": 1, "norm": 1}, dynamic=dynamic)
    assert (operators["fxinject::linear"], operators["fxinject::norm"]) == (2, 0)


def test_glu():
    check(
        lambda x, up, bias, down: F.glu(F.linear(x, up, bias)) @ down.T,
        randn(3, 24),
        *weights(inner=80),
        fused={"mlp": 1},
    )


def test_linears_of_one_input_share_a_launch():
    def project(x, weight, bias, other):
        return F.linear(x, weight, bias), F.linear(x, other.T), F.linear(x, weight[:7])

    assert check(project, randn(3, 24), *weights(), fused={})["fxinject::linear"] == 1


def test_a_deliberate_rounding_stays():
    def mlp(x, up, bias, down):
        return F.linear(F.relu(F.linear(x, up, bias)).half().to(x.dtype), down)

    x, (up, bias, down) = torch.ones_like(randn(1, 24)), weights()
    check(mlp, x, (up * 64).round() / 64, bias, down, fused={"mlp": 1})


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        (lambda hidden: (torch.atan(hidden), ()), "aten.atan"),
        (lambda hidden: (F.relu(hidden), hidden), "another user"),
        (lambda hidden: (hidden.softmax(-1), ()), None),
    ],
)
def test_near_misses_keep_their_meaning(middle, reason):
    def mlp(x, up, bias, down):
        hidden, extra = middle(F.linear(x, up, bias))
        return F.linear(hidden, down), extra

    check(mlp, randn(2, 5, 24), *weights(), fused={}, missed=reason)


@pytest.mark.parametrize("shape", [(4, 1, 4), (4, 4, 1), (1, 4, 4), (4,), (), (4, 4, 4, 4)])
def test_operands_broadcast_as_in_eager_when_all_sizes_are_equal(shape):
    check(
        lambda x, weight, other: F.linear(x, weight) * other,
        randn(4, 4, 4),
        randn(4, 4),
        randn(*shape),
        fused={},
    )


@pytest.mark.parametrize(
    ("shape", "settings", "is_linear"),
    [
        ((2, 3, 8, 24), {"stride": (4, 8)}, True),
        ((2, 3, 9, 24), {"stride": (4, 8)}, False),
        ((2, 3, 8, 24), {"stride": 4}, False),
        ((2, 3, 8, 24), {"stride": (4, 8), "padding": 1}, False),
        ((2, 3, 8, 24), {"stride": (4, 8), "dilation": 2}, False),
        ((2, 6, 8, 24), {"stride": (4, 8), "groups": 2}, False),
        ((3, 8, 24), {"stride": (4, 8)}, False),
    ],
)
def test_patches_that_do_not_overlap_are_a_linear(shape, settings, is_linear, monkeypatch):
    def embed(x, weight, bias):
        patches = F.conv2d(x, weight, bias, **settings)
        return patches, F.layer_norm(patches.flatten(-2).mT, (16,))

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    operators = check(embed, randn(*shape), randn(16, 3, 4, 8, scale=0.1), randn(16), fused={"norm": 1})
    assert (operators["fxinject::linear"], operators["aten::conv2d"]) == (is_linear, not is_linear)
