"""Tensors past 2^31 elements, which also take far more than 65,535 programs."""

import pytest
import torch
import torch.nn.functional as F

from tests.passes.harness import run_compiled
from tests.support import DEVICE, needs_gpu

pytestmark = needs_gpu
WIDTH = 128
ROWS = 2**31 // WIDTH + 4096


@pytest.fixture
def x():
    if torch.cuda.mem_get_info()[0] < 5 * 2**32:
        pytest.skip("needs 20 GB")
    yield torch.randn(ROWS, WIDTH, device=DEVICE, dtype=torch.float16)
    torch.cuda.empty_cache()


def check_both_ends(function, x, operator):
    """`function` treats the entries of the first axis apart."""
    result, _, operators = run_compiled(function, x)
    assert operators[f"fxinject::{operator}"] == 1 and min(x.numel(), result.numel()) > 2**31
    for end in (slice(0, 300), slice(-300, None)):
        torch.testing.assert_close(result[end], function(x[end]), atol=1e-2, rtol=1e-2)


def test_norm(x):
    gain, bias = torch.randn_like(x[:2])
    check_both_ends(lambda x: F.layer_norm(x, (WIDTH,), gain, bias), x, "norm")


def test_linear(x):
    weight, bias = torch.randn_like(x[:WIDTH]) / 11, torch.randn_like(x[0])
    check_both_ends(lambda x: F.gelu(F.linear(F.rms_norm(x, (WIDTH,)), weight, bias)) + x, x, "linear")


@pytest.mark.parametrize("length", [1, 32])
def test_attention(x, length):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=True, scale=0.01)

    check_both_ends(attend, x.view(-1, 4, length, WIDTH), "attention")
