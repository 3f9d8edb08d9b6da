import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fxinject.triton_kernels import experts, experts_kernel, routing, routing_kernel
from tests.kernels.strategies import assert_kernel_matches_reference, broadcasts, sizes, tensors
from tests.support import DEVICE, DTYPES, assert_as_accurate, in_float64, needs_gpu

SWIGLU = "x0 * sigmoid(x0) * x1"
# The formula, the number of weights and operands, and whether the weight is interleaved.
ACTIVATIONS = [(SWIGLU, 2, 0, False), (SWIGLU, 1, 0, True), ("maximum(x0, 0.0) + x1", 1, 1, False)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("counts", [(1,), (5, 2, 0, 37)], ids=["one token", "more"])
@given(data=st.data(), width=sizes(16, 5), inner=sizes(8, 1, 13), activation=sizes(*ACTIVATIONS))
def test_experts_match_reference(dtype, counts, data, width, inner, activation):
    """Some ids name no expert, and a token may choose one twice."""
    formula, weights, operand_count, interleaved = activation
    tokens, count, choices = data.draw(sizes(*counts)), data.draw(sizes(3, 1, 4)), data.draw(sizes(2, 1, 3))
    rows, has_bias, epilogue = (
        inner * (1 + interleaved),
        data.draw(st.booleans()),
        data.draw(sizes("", "x0 + x1")),
    )
    seeded = torch.Generator().manual_seed(data.draw(st.integers(0, 99)))
    ids = torch.randint(-1, count + 1, (choices, tokens), generator=seeded).to(DEVICE).T
    arguments = (
        data.draw(tensors((tokens, width), dtype)),
        ids.masked_fill(ids == count, 2**40),
        data.draw(tensors((tokens, choices), data.draw(sizes(dtype, torch.float32)))),
        [data.draw(tensors((count, rows, width), dtype, scale=width**-0.5)) for _ in range(weights)],
        [data.draw(tensors((count, rows), dtype)) for _ in range(weights * has_bias)],
        [data.draw(broadcasts((inner,), dtype)) for _ in range(operand_count)],
        formula,
        interleaved,
        data.draw(tensors((count, width, inner), dtype, scale=inner**-0.5)),
        data.draw(st.none() | tensors((count, width), dtype)),
        [data.draw(broadcasts((tokens, width), dtype))] if epilogue else [],
        epilogue,
        dtype,
    )
    assert_kernel_matches_reference(experts_kernel, experts, *arguments)


def gated(tokens, count, choices, width, inner, dtype, transposed=False):
    def weight(rows, depth):
        given = torch.randn(count, rows, depth, device=DEVICE, dtype=dtype) * depth**-0.5
        return given.mT.contiguous().mT if transposed else given

    shares, ids = torch.rand(tokens, count, device=DEVICE).topk(choices)
    x, up = torch.randn(tokens, width, device=DEVICE, dtype=dtype), weight(2 * inner, width)
    ups = [up] if transposed else list(up.chunk(2, 1))
    return x, ids, shares, ups, [], [], SWIGLU, transposed, weight(width, inner), None, [x], "x0 + x1", dtype


@pytest.mark.parametrize(
    "shape", [(1, 3, 2, 1030, 3), (4, 3, 2, 70, 140), (130, 40, 4, 4, 4), (140, 2, 2, 4, 4)], ids=str
)
def test_several_steps_and_blocks(shape, monkeypatch):
    tiles = experts_kernel.one_token_tiles

    def wider(*arguments):
        """The interpreter would take long over a program for each column."""
        return [tile._replace(columns=256) for tile in tiles(*arguments)]

    if DEVICE == "cpu":
        monkeypatch.setattr(experts_kernel, "one_token_tiles", wider)
    assert_kernel_matches_reference(experts_kernel, experts, *gated(*shape, torch.float16))


@needs_gpu
@pytest.mark.parametrize("tokens", [1, 16, 700, 3000])
@pytest.mark.parametrize("shape", [(128, 8, 2048, 768, False), (32, 4, 2880, 1440, True)], ids=str)
def test_large_experts(tokens, shape):
    arguments = gated(tokens, *shape[:-1], torch.bfloat16, shape[-1])
    assert_kernel_matches_reference(experts_kernel, experts, *arguments)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@given(
    data=st.data(),
    scoring=sizes("softmax", "sigmoid", "late softmax", ""),
    groups=sizes([], [3, 2, 2], [4, 2, 1]),
    formula=sizes("x0", "x0 / (x1 * x1 + 1.0) * 2.5"),
)
def test_routing_matches_reference(dtype, data, scoring, groups, formula):
    tokens, count, choices = data.draw(sizes(3, 1, 0)), data.draw(sizes(12, 60)), data.draw(sizes(2, 1, 5))
    weight = data.draw(st.none() | tensors((count, 24), dtype, scale=0.2))
    if weight is None:  # Equal merits may be chosen in any order.
        x = (torch.rand(tokens, count, device=DEVICE).argsort() / 16).square().sub(2).to(dtype)
        groups = groups and [*groups[:2], 1]
    else:
        x = data.draw(tensors((tokens, 24), dtype))
    bias = data.draw(st.none() | tensors((count,), torch.float32, scale=0.1))
    arguments = (x, weight, bias, scoring, groups, "-inf", choices, formula)

    shares, ids = routing_kernel.launch(*arguments, dtype)

    eager, expected = routing.reference(*arguments, dtype)
    assert torch.equal(ids, expected)
    assert_as_accurate(shares, eager, routing.reference(*in_float64(arguments), torch.float64)[0])


def test_ties_and_nan_still_choose_distinct_experts():
    nan, inf = torch.nan, torch.inf
    logits = torch.tensor([[1, 2, 2, 0, 2], [-inf] * 5, [0, nan, inf, -nan, 1], [-0.0, 0, -1, 0, -2]])
    _, ids = routing_kernel.launch(logits.to(DEVICE), None, None, "", [], "0", 3, "x0", torch.float32)
    assert ids.tolist() == [[1, 2, 4], [0, 1, 2], [1, 3, 2], [0, 1, 3]]
