import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from tests.passes.harness import check, randn, wide
from tests.passes.test_rotary import ROTARIES, rotate
from tests.support import DEVICE, DTYPES, operators_run


def softmax_by_hand(scores):
    weights = torch.exp(scores - scores.max(-1, keepdim=True).values)
    return weights / weights.sum(-1, keepdim=True)


PRODUCTS = [
    lambda q, k: q @ k.mT / np.sqrt(16),
    lambda q, k: q @ k.transpose(-1, -2) * 0.3,
    lambda q, k: torch.matmul(wide(q) * 0.5, wide(k).permute(0, 1, 3, 2) / 2),
    lambda q, k: torch.einsum("bhqd,bhkd->bhqk", q, k).div_(4),
    lambda q, k: (
        torch.einsum("nshd,nthd->nhts", k.transpose(1, 2), q.transpose(1, 2)) / math.sqrt(q.shape[-1])
    ),
    lambda q, k: torch.baddbmm(
        q.new_zeros(()), q.flatten(0, 1), k.flatten(0, 1).mT, beta=0, alpha=0.3
    ).unflatten(0, q.shape[:2]),
]
SCORES = [
    lambda scores, mask, bias: scores,
    lambda scores, mask, bias: torch.max(scores + bias, scores.new_full((), -1.0)),
    lambda scores, mask, bias: scores.masked_fill(~mask, -math.inf),
    lambda scores, mask, bias: torch.where(mask, scores + bias, torch.finfo(scores.dtype).min),
    lambda scores, mask, bias: torch.tanh(scores / 2) * 2 + torch.where(mask, 0, -1e4).to(scores.dtype),
    lambda scores, mask, bias: scores * bias[..., :1, :1].exp() + bias[0, :, :1],
]
MIXES = [
    lambda scores, v: (scores - scores.amax(-1, keepdim=True)).softmax(-1).to(v.dtype) @ v,
    lambda scores, v: softmax_by_hand(scores).to(v.dtype) @ v,
    lambda scores, v: scores.softmax(-1).to(v.dtype) @ v,
    lambda scores, v: torch.einsum("bhqk,bhkd->bqhd", F.softmax(wide(scores), dim=3).type_as(v), v),
    lambda scores, v: torch.bmm(
        F.dropout(scores.flatten(0, 1).softmax(-1), 0.1, False).to(v.dtype), v.flatten(0, 1)
    ),
]
REPEATS = [
    lambda x, times: x.repeat_interleave(times, 1),
    lambda x, times: x[:, :, None].expand(-1, -1, times, -1, -1).flatten(1, 2),
    lambda x, times: x.transpose(1, 2).repeat_interleave(times, dim=2).transpose(1, 2),
    lambda x, times: x.repeat(1, times, 1, 1),  # Another order of heads, which must not be taken for groups.
]
# Batch, heads, key heads, queries, keys, head size.
SIZES = st.sampled_from([(2, 4, 2, 5, 7, 16), (4, 4, 4, 4, 4, 4), (1, 3, 1, 1, 9, 8), (2, 2, 1, 1, 1, 16)])


def attention_inputs(sizes, dtype):
    batch, heads, key_heads, queries, keys, size = sizes
    mask = randn(batch, 1, queries, keys) > -0.5
    mask[..., 0] = True
    q, (k, v) = (
        randn(batch, heads, queries, size, dtype=dtype),
        randn(2, batch, key_heads, keys, size, dtype=dtype),
    )
    return q, k, v, mask, randn(1, heads, queries, keys, dtype=dtype, scale=0.5)


@pytest.mark.parametrize("product", PRODUCTS)
@given(
    spelling=st.tuples(*map(st.sampled_from, (SCORES, MIXES, REPEATS))),
    sizes=SIZES,
    dtype=st.sampled_from(DTYPES),
    dynamic=st.sampled_from([False, False, False, True]),
)
def test_every_spelling_fuses(product, spelling, sizes, dtype, dynamic):
    score, mix, repeat = spelling

    def attend(q, k, v, mask, bias):
        k, v = (repeat(each, q.shape[1] // k.shape[1]) for each in (k, v))
        return mix(score(product(q, k), mask, bias), v)

    check(attend, *attention_inputs(sizes, dtype), fused={"attention": 1}, dynamic=dynamic)


@pytest.mark.parametrize(
    "attend",
    [
        lambda q, k, v, mask, bias: F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True),
        lambda q, k, v, mask, bias: F.scaled_dot_product_attention(
            q, k, v, is_causal=True, scale=1.5, enable_gqa=True
        ),
        lambda q, k, v, mask, bias: F.scaled_dot_product_attention(q, k[:, :1], v[:, :1, :, :5], bias),
        lambda q, k, v, mask, bias: F.scaled_dot_product_attention(q[:, 0], k[:, 0], v[:, 0], mask[0, 0]),
        lambda q, k, v, mask, bias: F.scaled_dot_product_attention(q[0], k[0], v[0], enable_gqa=True),
        lambda q, k, v, mask, bias: (
            ((q @ q.mT + (square := bias[..., :5].exp())).mT + square).mT.softmax(-1) @ q
        ),
        lambda q, k, v, mask, bias: (q[0, 0] @ k[0, 0].T + bias[0, 0]).softmax(1) @ v[0, 0],
        lambda q, k, v, mask, bias: (
            (q.unflatten(1, (2, 2)) @ k[:, :, None].mT + mask[:, None]).softmax(-1) @ v[:, :, None]
        ),
        lambda q, k, v, mask, bias: torch.einsum(
            "bngqk,bnkd->bqngd", torch.einsum("bngqd,bnkd->bngqk", q.unflatten(1, (2, 2)), k).softmax(-1), v
        ),
        lambda q, k, v, mask, bias: torch.einsum(
            "bqhk,bkd->bqhd",
            (torch.einsum("bhqd,bkd->bqhk", q, k[:, 0]) + bias.transpose(1, 2)).softmax(-1),
            v[:, 0],
        ),
    ],
)
def test_other_arrangements_of_axes(attend):
    check(attend, *attention_inputs((2, 4, 2, 5, 7, 16), torch.float32), fused={"attention": 1})


def test_weights_that_mix_two_sets_of_values_are_two_attentions():
    def attend(q, k, v):
        weights = (q @ k.mT).softmax(-1)
        return weights @ v - weights @ k

    check(attend, *randn(3, 2, 2, 5, 8), fused={"attention": 2})


@pytest.mark.parametrize(("other", "fused"), [(False, {"attention": 1}), (True, {})])
def test_weights_zeroed_under_the_mask(other, fused):
    def attend(q, k, v, hidden):
        weights = (q @ k.mT).masked_fill(hidden, -math.inf).softmax(-1)
        return weights.masked_fill(hidden.mT if other else hidden, 0) @ v

    hidden = randn(5, 5) > 0.5
    hidden[1] = True
    check(attend, *randn(3, 2, 2, 5, 8), hidden, fused=fused, missed="pass through" if other else None)


def test_a_mask_made_by_vmap():
    def attend(q, k, v, lengths):
        sees = torch.vmap(torch.vmap(lambda row, key: key < lengths[row % 2], (None, 0)), (0, None))
        places = torch.arange(q.shape[2], device=q.device)
        return F.scaled_dot_product_attention(q, k, v, sees(places, places))

    check(
        attend,
        *randn(3, 2, 2, 5, 8),
        torch.tensor([2, 4], device=DEVICE),
        fused={"attention": 1},
        dynamic=True,
    )


def sink_as_a_column(scores, sink, v):
    joined = torch.cat([scores, sink.expand(*scores.shape[:-1], 1)], -1)
    return wide(joined - joined.max(-1, keepdim=True).values).softmax(-1)[..., :-1].to(v.dtype) @ v


def sink_as_a_share(scores, sink, v):
    share = wide(scores.logsumexp(-1) - sink[..., 0]).sigmoid()
    return wide(scores).softmax(-1).to(v.dtype) @ v * share.unsqueeze(-1).to(v.dtype)


@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float32, True), (torch.bfloat16, False)])
@pytest.mark.parametrize("mix", [sink_as_a_column, sink_as_a_share])
def test_a_sink_joins_attention(mix, dtype, dynamic):
    def attend(q, k, v, mask, bias):
        return mix((q @ k.mT * 0.25).masked_fill(~mask, -1e9), 3 * bias[:1, :, :1, :1], v)

    check(attend, *attention_inputs((2, 4, 4, 5, 7, 16), dtype), fused={"attention": 1}, dynamic=dynamic)


QKV_LAYOUTS = [
    lambda qkv: qkv.unflatten(-1, (3, 4, 16)).permute(2, 0, 3, 1, 4).unbind(0),
    lambda qkv: [qkv.unflatten(-1, (4, 3, 16))[..., index, :].transpose(1, 2) for index in range(3)],
    lambda qkv: qkv.unflatten(-1, (4, 48)).transpose(1, 2).chunk(3, -1),
    lambda qkv: [each.unflatten(-1, (4, 16)).transpose(1, 2) for each in qkv.split(64, -1)],
]


@given(
    layout=st.sampled_from(QKV_LAYOUTS),
    rotary=st.sampled_from(ROTARIES),
    lengths=st.sampled_from([(1, 6), (5, 0), (3, 4)]),
    width=st.sampled_from([16, 8]),
)
def test_rotary_and_the_cache_append_join_attention(layout, rotary, lengths, width):
    def attend(x, weight, cos, sin, past_keys, past_values):
        q, k, v = layout(F.linear(x, weight))
        q, k = (rotate(rotary, each, cos, sin) for each in (q, k))
        keys, values = torch.cat([past_keys, k], -2), torch.cat([past_values, v], dim=2)
        return F.scaled_dot_product_attention(q, keys, values), keys, values[:, :, -3:]

    new, past = lengths
    inputs = (
        randn(2, new, 24),
        randn(192, 24, scale=0.2),
        *randn(2, new, width // 2),
        *randn(2, 2, 4, past, 16),
    )
    operators = check(attend, *inputs, fused={"attention": 1, "rotary": 2, "cache": 1})
    assert (operators["fxinject::attention"], operators["fxinject::rotary"]) == (1, 0)


@pytest.mark.parametrize(
    ("attend", "reason"),
    [
        (lambda q, k, v: (q @ k.mT).softmax(-2) @ v, "not over the keys"),
        (lambda q, k, v: (q @ k.mT).softmax(1) @ v, "not over the keys"),
        (lambda q, k, v: (q @ k.mT).mT.softmax(-1) @ v, "not over the keys"),
        (lambda q, k, v: (q @ k.mT).softmax(-1).mT @ v, "does not sum over the keys"),
        (lambda q, k, v: (q @ k.mT).transpose(0, 1).softmax(-1) @ v, "does not sum over the keys"),
        (lambda q, k, v: v @ (q @ k.mT).softmax(-1), "does not sum over the keys"),
        (lambda q, k, v: ((scores := q @ k.mT) + scores.mT).softmax(-1) @ v, "pass through"),
        (lambda q, k, v: torch.cat([q @ k.mT, q[..., :1]], -1).softmax(-1)[..., 1:] @ v, "aten.cat"),
        (lambda q, k, v: torch.cat([q @ k.mT, q[..., :2]], -1).softmax(-1)[..., :-2] @ v, "aten.cat"),
        (
            lambda q, k, v: (
                (s := q @ k.mT).softmax(-1) @ v * (s.logsumexp(-2) - q[..., 0]).sigmoid()[..., None]
            ),
            "another user",
        ),
        # In floats, the weights of a row that is masked throughout would not sum to one.
        (lambda q, k, v: ((s := q @ k.mT) - s.logsumexp(-1, keepdim=True)).exp() @ v, None),
        (lambda q, k, v: (q @ k.mT).cumsum(-1).softmax(-1) @ v, "aten.cumsum"),
        (lambda q, k, v: (q @ k.mT).softmax(-1).square() @ v, "weights pass through"),
        (lambda q, k, v: ((weights := (q @ k.mT).softmax(-1)) @ v, weights), "output_attentions"),
        (lambda q, k, v: ((scores := q @ k.mT).softmax(-1) @ v, scores), "scores have another user"),
        (lambda q, k, v: F.scaled_dot_product_attention(q.double(), k.double(), v.double()), "float64"),
        (lambda q, k, v: F.scaled_dot_product_attention(q, k, v.repeat(1, 1, 1, 129)), "larger than 512"),
        (lambda q, k, v: (q @ k.mT).softmax(-1), None),
    ],
)
def test_near_misses_keep_their_meaning_when_all_sizes_are_equal(attend, reason):
    check(attend, *randn(3, 4, 4, 4, 4), fused={}, missed=reason)


def test_a_fully_masked_row_in_float16_is_as_in_eager():
    def attend(q, k, v, mask):
        return (q @ k.mT + mask).softmax(-1) @ v

    q, k, v = randn(3, 1, 2, 6, 16, dtype=torch.float16, scale=0.7)
    mask = torch.full_like(q[..., :6], torch.finfo(torch.float16).min)
    compiled = torch.compile(attend, backend="fxinject", options={"inductor": False})
    with operators_run() as operators:
        torch.testing.assert_close(compiled(q, k, v, mask), attend(q, k, v, mask), atol=2e-3, rtol=2e-3)
    assert operators["fxinject::attention"]
