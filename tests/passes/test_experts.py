import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from transformers.integrations import moe  # noqa: F401 (registers the grouped product that takes any dtype)

from tests.passes.harness import check, randn, wide
from tests.support import DTYPES

EXPERTS, WIDTH, INNER = 6, 16, 24
UNROUTED = {"experts": 1, "mlp": 1}
ROUTED = {**UNROUTED, "routing": 1}


def halves(h):
    gate, up = h.chunk(2, -1)
    return F.silu(gate) * up


def interleaved(h):
    gate, up = h[..., ::2].clamp(max=1.0), h[..., 1::2].clamp(-1.0, 1.0)
    return (up + 1) * gate * torch.sigmoid(1.702 * gate)


def ungated(h):
    return F.relu(h).square()


def gathered(x, ids, shares, layers, activation, by_columns=False, by_token=False):
    def product(rows, weight, bias):
        if by_columns:
            result = torch.bmm(weight[flat], rows[..., None])[..., 0]
        else:
            result = torch.bmm(rows[:, None], weight[flat].mT).squeeze(1)
        return result if bias is None else result.add_(bias[flat])

    flat = ids.reshape(-1).clamp(0, EXPERTS - 1)
    parts = product(activation(product(x.repeat_interleave(ids.shape[1], 0), *layers[0])), *layers[1])
    if by_token:
        return (parts.view(*ids.shape, -1) * shares[..., None]).sum(1).to(x.dtype)
    return (parts * shares.reshape(-1, 1)).view(*ids.shape, -1).sum(1).to(x.dtype)


def gathered_by_columns(*arguments):
    return gathered(*arguments, by_columns=True)


def gathered_by_token(*arguments):
    return gathered(*arguments, by_columns=True, by_token=True)


def grouped(x, ids, shares, layers, activation, fault=None):
    def product(rows, weight, bias):
        result = torch.ops.transformers.grouped_mm_fallback(rows, weight.mT, offsets)
        result = result if bias is None else result + bias[in_order.clamp(max=EXPERTS - 1)]
        return result.masked_fill((in_order >= EXPERTS)[:, None], 0.0)

    in_order, order = ids.reshape(-1).sort(descending=fault == "descending")
    offsets = torch.histc(in_order.float(), EXPERTS, 0, EXPERTS - 1).cumsum(0, dtype=torch.int32)
    rows = x[order % len(x) if fault == "other tokens" else order // ids.shape[1]]
    parts = product(activation(product(rows, *layers[0])), *layers[1])
    if fault == "none, but restored first":
        parts = torch.empty_like(parts).index_copy_(0, order, parts).view(*ids.shape, -1)
        return (parts * shares[..., None]).sum(1).to(x.dtype)
    parts = parts * (shares.reshape(-1) if fault == "unsorted shares" else shares.reshape(-1)[order])[:, None]
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(len(order), device=x.device)
    return parts[order if fault == "not restored" else inverse].view(*ids.shape, -1).sum(1).to(x.dtype)


def grouped_and_scattered(*arguments):
    return grouped(*arguments, fault="none, but restored first")


def layers_for(activation, dtype=torch.float32, biased=False, transposed=False):
    def layer(width, depth):
        weight = randn(EXPERTS, width, depth, dtype=dtype, scale=depth**-0.5)
        bias = randn(EXPERTS, width, dtype=dtype) if biased else None
        return weight.mT.contiguous().mT if transposed else weight, bias

    return layer(INNER if activation is ungated else 2 * INNER, WIDTH), layer(WIDTH, INNER)


def routed_tokens(tokens=5, choices=2, dtype=torch.float32):
    shares, ids = randn(tokens, EXPERTS).topk(choices)
    return randn(tokens, WIDTH, dtype=dtype), ids, shares


@pytest.mark.parametrize(
    "spelling", [gathered, gathered_by_columns, gathered_by_token, grouped, grouped_and_scattered]
)
@given(
    activation=st.sampled_from([halves, interleaved, ungated]),
    dtype=st.sampled_from(DTYPES),
    sizes=st.sampled_from([(5, 2), (1, 3), (4, 1), (1, 1)]),
    flags=st.tuples(st.booleans(), st.booleans()),
)
def test_spellings_fuse_with_the_residual(spelling, activation, dtype, sizes, flags):
    def block(x, ids, shares, layers):
        return x + spelling(x, ids, shares, layers, activation)

    inputs = (*routed_tokens(*sizes, dtype), layers_for(activation, dtype, *flags))
    operators = check(block, *inputs, fused=UNROUTED)
    assert operators["fxinject::experts"] == 1
    assert not any(
        operators[name] for name in ("aten::bmm", "aten::sort", "transformers::grouped_mm_fallback")
    )


@pytest.mark.parametrize(("spelling", "strays"), [(gathered, [-3, 99]), (grouped, [EXPERTS, 99])])
def test_numbers_of_no_expert_do_as_in_eager(spelling, strays):
    x, ids, shares = routed_tokens()
    ids[:2, 0] = torch.tensor(strays)
    layers = layers_for(halves, biased=True)
    assert check(lambda *given: spelling(*given, halves), x, ids, shares, layers, fused=UNROUTED)[
        "fxinject::experts"
    ]


def test_separate_gate_and_up_weights_and_negative_numbers():
    def block(x, ids, shares, gate, up, down, slope):
        rows, ids = x[:, None].expand(-1, 2, -1).reshape(-1, 1, WIDTH), ids.flatten()
        inner = torch.tanh((rows @ gate[ids]).squeeze(1) * slope) * (rows @ up[ids]).squeeze(1)
        return (shares.reshape(-1, 1) * (inner[:, None] @ down[ids]).squeeze(1)).view(-1, 2, WIDTH).sum(1)

    x, ids, shares = routed_tokens()
    weights = randn(EXPERTS, WIDTH, INNER), randn(EXPERTS, WIDTH, INNER), randn(EXPERTS, INNER, WIDTH)
    assert check(block, x, ids - 3, shares, *weights, randn(INNER), fused=UNROUTED)["fxinject::experts"]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("descending", "counts of sorted expert numbers"),
        ("other tokens", "each token once"),
        ("unsorted shares", "in the pairs' order"),
        ("not restored", "not put back"),
    ],
)
def test_a_sort_that_does_something_else_is_left(fault, reason):
    check(
        lambda *given: grouped(*given, halves, fault),
        *routed_tokens(),
        layers_for(halves),
        fused={},
        missed=reason,
    )


@pytest.mark.parametrize(
    ("activation", "reason"),
    [(lambda h: h.cumsum(-1), "not an elementwise activation"), (torch.atan, "no formula can hold")],
)
def test_other_activations_are_left(activation, reason):
    check(
        lambda *given: gathered(*given, activation),
        *routed_tokens(),
        layers_for(ungated),
        fused={},
        missed=reason,
    )


def renormalised(logits, bias):
    shares, ids = wide(logits).softmax(-1).topk(2)
    shares /= shares.sum(-1, keepdim=True)
    return ids, shares.to(logits.dtype)


def late_softmax(logits, bias):
    best, ids = logits.topk(3)
    return ids, best.softmax(1)


def outside_best_groups(worths):
    marks = torch.zeros_like(worths).scatter_(1, worths.topk(1)[1], 1)
    return ~marks[..., None].expand(-1, 2, 3).reshape(-1, EXPERTS).bool()


def biased_groups(logits, bias):
    scores = wide(logits).sigmoid()
    merits = scores + bias
    outside = outside_best_groups(merits.view(-1, 2, 3).topk(2)[0].sum(-1))
    ids = merits.masked_fill(outside, -torch.inf).topk(2, sorted=False)[1]
    shares = scores.gather(1, ids)
    return ids, shares / (shares.sum(-1, keepdim=True) + 1e-20) * 2.5


def limited_groups(logits, bias):
    scores = wide(logits).softmax(-1)
    shares, ids = scores.masked_fill(outside_best_groups(scores.view(-1, 2, 3).max(-1).values), 0.0).topk(2)
    return ids, shares * 16


def smallest(logits, bias):
    shares, ids = logits.topk(2, largest=False)
    return ids, shares


def shares_of_other_scores(logits, bias):
    ids = (logits + bias).topk(2)[1]
    return ids, logits.tanh().gather(1, ids)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "router", [renormalised, late_softmax, biased_groups, limited_groups, smallest, shares_of_other_scores]
)
def test_routers(router, dtype):
    def block(x, logits, bias, layers):
        return grouped(x, *router(logits, bias), layers, halves)

    is_usual = router not in (smallest, shares_of_other_scores)
    inputs = randn(5, WIDTH, dtype=dtype), randn(5, EXPERTS, dtype=dtype), randn(EXPERTS, scale=0.2)
    operators = check(block, *inputs, layers_for(halves, dtype), fused=ROUTED if is_usual else UNROUTED)
    assert (operators["fxinject::routing"], operators["fxinject::experts"]) == (is_usual, 1)


def test_a_float32_router_reads_its_half_precision_weight_as_it_is():
    def block(x, weight, layers):
        return gathered(x, *renormalised(F.linear(wide(x), wide(weight)), None), layers, halves)

    x, weight = (randn(rows, WIDTH, dtype=torch.bfloat16) for rows in (5, EXPERTS))
    operators = check(block, x, weight, layers_for(halves, torch.bfloat16), fused=ROUTED)
    assert operators["fxinject::routing"] and not operators["fxinject::linear"]


@pytest.mark.parametrize(
    ("choices", "fill", "activation", "reason"),
    [
        (1, -torch.inf, halves, None),
        (2, -torch.inf, ungated, None),
        (2, -3.0, halves, "leaves the other scores zero"),
        (2, -torch.inf, lambda h: halves(h) + 1, "does not keep zero"),
    ],
)
def test_experts_that_all_run_on_zeroed_tokens(choices, fill, activation, reason):
    def block(x, logits, up, down):
        best, ids = logits.topk(choices, 1)
        scores = torch.full_like(logits, fill).scatter_(1, ids, best).sigmoid()
        rows = x.repeat(EXPERTS, 1) * scores.T.reshape(-1, 1)
        return (activation(rows.view(EXPERTS, -1, WIDTH) @ up) @ down).sum(0)

    weights = (weight.mT for weight, _ in layers_for(activation))
    inputs = randn(5, WIDTH), randn(5, EXPERTS), *weights
    operators = check(block, *inputs, fused={} if reason else ROUTED, missed=reason)
    assert operators["fxinject::experts"] == (not reason)
