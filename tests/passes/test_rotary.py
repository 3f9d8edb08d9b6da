import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.passes.harness import check, randn, wide
from tests.support import DTYPES


def halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * torch.cat([cos, cos], -1) + torch.cat([-second, first], -1) * torch.cat([sin, sin], -1)


def halves_apart(x, cos, sin):
    first, second = x.split(x.shape[-1] // 2, -1)
    return torch.cat([first * cos - sin * second, cos * second + first * sin], -1)


def halves_backwards(x, cos, sin):
    return halves_apart(x, cos, -sin)


def neighbours(x, cos, sin):
    turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    return turned * sin.repeat_interleave(2, -1) + x * cos.repeat_interleave(2, -1)


def neighbours_apart(x, cos, sin):
    first, second = wide(x).unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([first * cos - second * sin, second * cos + first * sin], -1).flatten(-2).type_as(x)


def one_table(x, cos, sin):
    table, pairs = torch.stack([cos, sin], -1).tanh(), x.unflatten(-1, (-1, 2))
    real = pairs[..., 0] * table[..., 0] + -1 * pairs[..., 1] * table[..., 1]
    return torch.stack([real, pairs[..., 1] * table[..., 0] + pairs[..., 0] * table[..., 1]], -1).flatten(-2)


def complex_product(x, cos, sin):
    pairs = torch.view_as_complex(wide(x).reshape(*x.shape[:-1], -1, 2).contiguous())
    return torch.view_as_real(pairs * torch.complex(wide(cos), wide(sin))).flatten(-2).type_as(x)


ROTARIES = [halves, halves_apart, halves_backwards, neighbours, neighbours_apart, one_table, complex_product]


def rotate(spelling, x, cos, sin):
    width = 2 * cos.shape[-1]
    return torch.cat([spelling(x[..., :width], cos, sin), x[..., width:]], -1)


@pytest.mark.parametrize("spelling", ROTARIES)
@given(
    shapes=st.sampled_from([((2, 3, 5), (5,)), ((2, 3, 5), (2, 1, 5)), ((2, 5, 3), (5, 1)), ((4, 4), (4,))]),
    width=st.sampled_from([16, 4]),
    dtype=st.sampled_from(DTYPES),
)
def test_every_spelling_fuses(spelling, shapes, width, dtype):
    x, (cos, sin) = randn(*shapes[0], 16, dtype=dtype), randn(2, *shapes[1], width // 2, dtype=dtype)
    assert (
        check(lambda *inputs: rotate(spelling, *inputs), x, cos, sin, fused={"rotary": 1})["fxinject::rotary"]
        == 1
    )


def test_neighbours_that_come_out_as_halves():
    def turn(x, cos, sin):
        return torch.cat([x[..., ::2] * cos - x[..., 1::2] * sin, x[..., 1::2] * cos + x[..., ::2] * sin], -1)

    check(turn, randn(2, 3, 5, 16), *randn(2, 5, 8), fused={"rotary": 1})


@pytest.mark.parametrize(
    ("turn", "reason"),
    [
        (lambda x: torch.cat([x[..., 4:], x[..., :4]], -1), "paired"),
        (lambda x: torch.cat([-x[..., 4:], x[..., 2:4], x[..., :2]], -1), "paired"),
        (lambda x: torch.cat([-x[..., 3:], x[..., :3]], -1), None),
        (lambda x: torch.cat([-x[:, 4:], x[:, :4]], 1), None),
    ],
)
def test_near_misses_keep_their_meaning(turn, reason):
    check(lambda x, cos, sin: x * cos + turn(x) * sin, *randn(3, 8, 8, 8), fused={}, missed=reason)
