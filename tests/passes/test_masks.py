"""Masks become part of the score's formula, and are summarised once for all layers."""

import functools
import math

import pytest
import sympy
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel

from fxinject.triton_kernels import attention, attention_kernel, registry, spans, spans_kernel
from tests.models import build, compiled, padded_batch
from tests.passes.harness import check, randn
from tests.support import DEVICE, operators_run

BATCH, HEADS, LENGTH = 2, 2, 24


@pytest.fixture
def operands_seen(monkeypatch):
    """Runs attention and the summary on their kernels, here too, and gives the shapes of their operands."""
    seen = []

    def attend(*arguments):
        seen.extend(tuple(each.shape) for each in arguments[3])
        return attention_kernel.launch(*arguments)

    for operator, launch in ((attention.attention, attend), (spans.spans, spans_kernel.launch)):
        site = functools.partial(registry.CallSite, operator.name(), launch, learns=False)
        monkeypatch.setitem(registry._NEW_SITES, operator, site)
    return seen


def positions(x):
    counted = torch.arange(x.shape[2], device=x.device)
    return counted[:, None], counted


def causal(x, padding):
    rows, columns = positions(x)
    return (columns <= rows) & padding[:, None, None, :].bool()


def window(x, padding):
    rows, columns = positions(x)
    return (rows - columns).abs() <= x.shape[2] // 4


def packed(x, padding):
    # These differ, but not in float32.
    sequence = padding.cumsum(1) // 5 + 2**40
    return (sequence[:, :, None] == sequence[:, None, :])[:, None]


def triangle(x, padding):
    above = torch.ones(x.shape[2], x.shape[2], dtype=torch.bool, device=x.device).triu(2)
    return ~torch.logical_or(above, (padding == 0)[:, None, None])


def outer_product(x, padding):
    real = padding.to(x.dtype)
    return (real[:, None, :, None] * real[:, None, None, :]).transpose(2, 3) > 0


def cut_from_a_larger_one(x, padding):
    counted = torch.arange(2 * x.shape[2], device=x.device)
    return (counted[:, None] >= counted + 1)[3 : 3 + x.shape[2], : x.shape[2]].expand(1, 1, -1, -1)


STRUCTURES = [causal, window, packed, triangle, outer_product, cut_from_a_larger_one]


def lowest(x):
    return torch.finfo(torch.float32 if x.dtype == torch.float64 else x.dtype).min


def alibi(x):
    rows, columns = positions(x)
    return (
        -torch.arange(1, HEADS + 1, device=x.device).to(x.dtype)[:, None, None] / 8 * (rows - columns).abs()
    )


USES = {
    "sdpa": lambda x, mask: F.scaled_dot_product_attention(x, x, x, mask),
    "sdpa with a bias": lambda x, mask: F.scaled_dot_product_attention(
        x, x, x, alibi(x).masked_fill(~mask, -math.inf)
    ),
    "added": lambda x, mask: (x @ x.mT / 4 + (1 - mask.to(x.dtype)) * lowest(x)).softmax(-1) @ x,
    "filled": lambda x, mask: (x @ x.mT / 4 + alibi(x)).masked_fill(mask == 0, -1e9).softmax(-1) @ x,
    "scaled and clamped": lambda x, mask: (
        ((x @ x.mT).where(mask, -math.inf) / 4).clamp(min=lowest(x)).softmax(-1) @ x
    ),
}


def inputs():
    padding = torch.ones(BATCH, LENGTH, dtype=torch.int64, device=DEVICE)
    padding[0, :11] = padding[1, 19:] = 0
    return randn(BATCH, HEADS, LENGTH, 16), padding


def check_two_layers(structure, use, seen, **settings):
    def layers(x, padding):
        mask = structure(x, padding)
        return use(use(x, mask), mask)

    sympy.core.cache.clear_cache()  # Equal functions are then no longer the same object.
    operators = check(layers, *inputs(), fused={"attention": 2}, **settings)
    runs = 3 if DEVICE == "cuda" else 2  # A dry run builds the kernels.
    return operators["fxinject::spans"], sum(shape[2:] == (LENGTH, LENGTH) for shape in seen) // runs


@pytest.mark.parametrize(
    ("structure", "use"),
    [*((each, "sdpa") for each in STRUCTURES), *((causal, each) for each in [*USES][1:])],
)
def test_no_dense_mask_is_left(structure, use, operands_seen):
    assert check_two_layers(structure, USES[use], operands_seen) == (1, 0)


@given(
    first=st.sampled_from(STRUCTURES),
    second=st.sampled_from(STRUCTURES),
    use=st.sampled_from([*USES]),
    dynamic=st.booleans(),
    join=st.sampled_from([torch.logical_and, torch.bitwise_or, torch.ne]),
)
def test_any_two_structures_combine(first, second, use, dynamic, join):
    def layer(x, padding):
        return USES[use](x, join(first(x, padding), second(x, padding)))

    assert check(layer, *inputs(), fused={"attention": 1}, dynamic=dynamic)["fxinject::spans"] == 1


def test_a_mask_without_structure_is_summarised_once(operands_seen):
    def scattered(x, padding):
        return (padding[:, :, None] * padding[:, None]).cumsum(1)[:, None] % 3 == 1

    assert check_two_layers(scattered, USES["sdpa"], operands_seen) == (1, 2)


@pytest.mark.parametrize(
    "use",
    [
        lambda x, mask: (x @ x.mT / 4).masked_fill(~mask, -1e9).tanh().softmax(-1) @ x,
        lambda x, mask: ((x @ x.mT / 4).masked_fill(~mask, -1e9) * -1.0).softmax(-1) @ x,
        lambda x, mask: (x @ x.mT / 4).masked_fill(~mask, -3.0).softmax(-1) @ x,
    ],
    ids=["capped", "negated", "mild"],
)
def test_a_fill_that_hides_nothing_skips_nothing(use, operands_seen):
    assert check_two_layers(causal, use, operands_seen) == (0, 0)


def test_integers_keep_all_their_bits(operands_seen):
    def use(x, mask):
        rows, columns = positions(x)
        far = torch.sub(rows, columns, alpha=x.shape[2]).tril(1) * 2**33 > 0
        return (x @ x.mT / 4 + (~mask | far).long() * -65536 * 65536 + rows).softmax(-1) @ x

    def layer(x, padding):
        return use(x, window(x, padding))

    check(layer, *inputs(), fused={"attention": 1}, dynamic=True)
    assert (1, 1, LENGTH, LENGTH) not in operands_seen


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_fill_replaces_whatever_the_score_was(poison):
    def layer(x, keys, padding):
        return (x @ keys.mT / 4).masked_fill(padding[:, None, None] == 0, -math.inf).softmax(-1) @ x

    x, padding = inputs()
    check(layer, x, x.masked_fill(padding[:, None, :, None] == 0, poison), padding, fused={"attention": 1})


def test_the_rule_can_be_turned_off(operands_seen):
    assert check_two_layers(causal, USES["sdpa"], operands_seen, disable="mask") == (0, 2)


@pytest.mark.parametrize(
    ("name", "implementation", "dense"),
    [
        ("mistral", "sdpa", []),
        ("falcon_alibi", "sdpa", []),
        ("bert", "eager", []),
        ("t5", "sdpa", [(1, 4, 13, 13)]),
    ],
)
@torch.no_grad()
def test_models_hold_nothing_that_grows_with_batch_and_both_lengths(
    name, implementation, dense, operands_seen
):
    model, batch = build(name, implementation), padded_batch((13, 9))
    model = model.encoder if name == "t5" else model
    fast = compiled(model, options={"inductor": False})
    with sdpa_kernel(SDPBackend.MATH):  # CUDA's other backends give a row of `finfo.min` no mean.
        expected = model(**batch)[0]
    torch.testing.assert_close(fast(**batch)[0], expected, rtol=1e-4, atol=1e-4)
    with operators_run() as operators:
        fast(**batch)
    assert operators["fxinject::spans"] == 1
    assert [*{shape for shape in operands_seen if shape[2:] == (13, 13)}] == dense
