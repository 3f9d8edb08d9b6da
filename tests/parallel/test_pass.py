"""The sharding pass on small modules: every layout of heads, and what it must not split."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

import fxinject
from fxinject.parallel.joining import team_for
from fxinject.parallel.shards import part_of, split_of
from tests.parallel.ranks import setting_for, sharded

WIDTH = 12
LAYOUTS = ("apart", "one after another", "by group")


class Block(nn.Module):
    def __init__(self, groups, per_group, size, inner, layout, interleaves_gate):
        super().__init__()
        self.sizes, self.layout, self.interleaves_gate = (groups, per_group, size), layout, interleaves_gate
        heads = groups * per_group
        self.widths = [heads * size, groups * size, groups * size]
        self.qkv = nn.ModuleList(
            nn.Linear(WIDTH, n) for n in (self.widths if layout == "apart" else [sum(self.widths)])
        )
        self.out, self.up, self.down = (
            nn.Linear(heads * size, WIDTH),
            nn.Linear(WIDTH, 2 * inner),
            nn.Linear(inner, WIDTH),
        )
        self.slopes = nn.Parameter(torch.randn(heads))

    def forward(self, x):
        groups, per_group, size = self.sizes
        if self.layout == "apart":
            parts = [each(x) for each in self.qkv]
        elif self.layout == "by group":
            parts = self.qkv[0](x).unflatten(-1, (groups, -1, size)).split([per_group, 1, 1], 3)
        else:
            parts = self.qkv[0](x).split(self.widths, -1)
        q, k, v = (each.reshape(*x.shape[:2], -1, size).transpose(1, 2) for each in parts)
        bias = self.slopes[:, None, None] * torch.arange(x.shape[1])
        mixed = F.scaled_dot_product_attention(q, k, v, bias[None], enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        both = self.up(x)
        gate, up = (both[..., ::2], both[..., 1::2]) if self.interleaves_gate else both.chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


def run_sharded(module, ranks, *inputs):
    expected = module(*inputs)
    with fxinject.record() as reports:
        torch.testing.assert_close(sharded(module, ranks)(*inputs), expected, rtol=1e-4, atol=1e-5)
    return reports[0]


def check_block(count, settings):
    block = Block(*settings)
    report = run_sharded(block, count, torch.randn(2, 3, WIDTH))
    splits_heads, splits_mlp = settings[0] * settings[1] >= count, settings[3] >= count
    assert report.fused["all_reduce"] == splits_heads + splits_mlp, report
    assert report.fused["all_gather"] == 0 or not splits_mlp, report
    assert (report.fused["attention"], report.fused["mlp"]) == (1, 1), report
    assert splits_heads or any(f"heads for {count} ranks" in miss.reason for miss in report.missed)
    return [part_of(each.weight).shape[1] for each in (block.out, block.down)]


@given(
    count=st.integers(2, 4),
    settings=st.tuples(
        *(st.integers(1, 5), st.integers(1, 4), st.sampled_from([2, 5, 8])),
        *(st.integers(2, 40) | st.integers(500, 600), st.sampled_from(LAYOUTS), st.booleans()),
    ),
)
@example(count=3, settings=(2, 4, 8, 517, "by group", True))
@example(count=4, settings=(3, 1, 5, 3, "apart", False))
def test_any_heads_widths_and_ranks(four_ranks, count, settings):
    groups, per_group, size, inner, *_ = settings
    outs, downs = zip(*four_ranks().run(count, check_block, count=count, settings=settings), strict=True)
    assert sum(outs) == groups * per_group * size * (1 if groups * per_group >= count else count)
    assert sum(downs) == inner * (1 if inner >= count else count)


class Formula(nn.Module):
    """A function of five linears."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.q, self.k, self.v, self.up = (nn.Linear(WIDTH, 16) for _ in range(4))
        self.down = nn.Linear(16, WIDTH)

    def forward(self, x):
        return self.function(self, x)


def attend(m, x, q, spelled_out=False):
    q, k, v = (each.unflatten(-1, (4, 4)).transpose(1, 2) for each in (q, m.k(x), m.v(x)))
    weights = (q @ k.mT).softmax(-1)
    result = m.down((weights @ v).transpose(1, 2).flatten(2))
    return (result, weights) if spelled_out else result


def rms(x):
    return x * x.square().mean(-1, keepdim=True).rsqrt()


# A function; its all-reduces and gathers; whether the last linear is split; and what the report says.
FORMULAS = {
    "a norm in each head": (
        lambda m, x: attend(m, x, rms(m.q(x).unflatten(-1, (4, 4))).flatten(2)),
        1,
        0,
        True,
        "",
    ),
    "a norm across heads": (lambda m, x: attend(m, x, rms(m.q(x))), 2, 0, True, "all-reduce of its own"),
    "a layer norm across heads": (
        lambda m, x: attend(m, x, F.layer_norm(m.q(x), [16])),
        1,
        0,
        True,
        "layer_norm",
    ),
    "heads in another order": (lambda m, x: attend(m, x, m.q(x).roll(4, -1)), 1, 0, True, "roll"),
    "lanes dealt out to heads": (
        lambda m, x: attend(m, x, m.q(x).unflatten(-1, (4, 4)).mT.flatten(2)),
        1,
        0,
        True,
        "",
    ),
    "weights returned": (lambda m, x: attend(m, x, m.q(x), True), 1, 1, True, ""),
    "a norm inside an MLP": (lambda m, x: m.down(rms(m.up(x).relu())), 0, 0, False, "inner values whole"),
    "a softmax inside an MLP": (lambda m, x: m.down(m.up(x).softmax(-1)), 0, 0, False, "softmax"),
    "inner values returned": (lambda m, x: (m.down(h := m.up(x).relu()), h), 0, 0, False, "the caller"),
    "a weight also summed": (
        lambda m, x: m.down(m.up(x).relu()) * m.down.weight.sum(),
        0,
        1,
        False,
        "another way",
    ),
}


@pytest.mark.parametrize("ranks", [2])
@pytest.mark.parametrize("name", FORMULAS)
def test_what_mixes_parts_gets_a_collective_or_stays_whole(name, ranks):
    function, all_reduces, gathers, is_split, reason = FORMULAS[name]
    module = Formula(function)
    report = run_sharded(module, ranks, torch.randn(2, 3, WIDTH))

    assert (report.fused["all_reduce"], report.fused["all_gather"]) == (all_reduces, gathers), report
    assert bool(split_of(module.down.weight)) == is_split
    reasons = [miss.reason for miss in report.missed if miss.rule == "tensor_parallel"]
    assert any(reason in each for each in reasons) if reason else not reasons, report


@pytest.mark.parametrize("ranks", [3])
def test_a_later_graph_may_read_a_split_weight_in_any_way(ranks):
    module, x = Formula(lambda m, x: m.down(m.up(x).relu())), torch.randn(2, WIDTH)

    def other(m, x):
        return m.up.weight.T.flip(0), x @ m.down.weight, m.up(x).cumsum(-1), m.up.weight[1::3, :5] * 2

    expected = other(module, x)
    fast = sharded(module, ranks)
    fast(x)
    module.function = other
    torch.testing.assert_close(fast(x), expected)
    assert split_of(module.up.weight)


@pytest.mark.parametrize("ranks", [3])
def test_collectives_take_any_strides(ranks):
    team = team_for(setting_for(ranks))
    wide = torch.arange(24.0).view(4, 6)
    for own in (wide.T, wide[:, 1:4], wide[:1].expand(5, 6)):
        (total,) = torch.ops.fxinject.all_reduce(own, [own[0]], [], team.name)
        pieces = [number for rank in range(ranks) for number in (rank, 0, own.shape[1])]
        (joined,) = torch.ops.fxinject.all_gather(own, pieces, own.shape[1], [], team.name)
        assert torch.equal(total, ranks * own + own[0]) and torch.equal(joined, own.repeat(1, ranks))


@pytest.mark.parametrize("ranks", [2])
@pytest.mark.parametrize("token", [-1, 20])
def test_a_token_outside_the_table_fails_on_every_rank(token, ranks):
    fast = sharded(nn.Sequential(nn.Embedding(20, 4), nn.LayerNorm(4)), ranks)
    assert fast(torch.tensor([0, 19])).shape == (2, 4) and split_of(fast._orig_mod[0].weight)
    with pytest.raises(IndexError):
        fast(torch.tensor([0, token]))
