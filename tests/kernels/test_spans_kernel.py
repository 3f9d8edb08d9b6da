"""The summary of a mask, and attention that skips by it."""

import math
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fxinject.triton_kernels import attention, attention_kernel, spans, spans_kernel
from tests.kernels.strategies import sizes, tensors
from tests.support import DEVICE, assert_as_accurate, in_float64, needs_gpu, operators_run

LOWEST = "-3.4028234663852886e+38"
# Over a column of positions, a row of them, the padding, and the sequence of each row and each key.
CONDITIONS = [
    "(x2 <= x1) & x3",
    "x3",
    "(x2 <= x1) & (x2 > x1 + -40) & x3",
    "(abs(x1 + -1 * x2) <= 35) | (x2 < 3)",
    "(x4 == x5) & (x2 <= x1)",
]
FILLS = ["-inf", LOWEST, "-65504.0", "-10000.0"]


def structure(queries, length, padding):
    """`padding` has the start and the end of each sequence's real keys."""
    columns = torch.arange(length, device=DEVICE).view(1, 1, 1, -1)
    rows = torch.arange(length - queries, length, device=DEVICE).view(1, 1, -1, 1)
    is_real = torch.cat([(columns >= start) & (columns < end) for start, end in padding])
    return [rows, columns, is_real, rows // 75 + 2**40, columns // 75 + 2**40]


@pytest.mark.parametrize("launch", [spans_kernel.launch, spans.reference], ids=["kernel", "reference"])
def test_the_three_ranges(launch):
    low, out = -1e5, -math.inf
    rows = [
        ([out, low, -1, 0, 0, low, out], [1, 6, 2, 5, 3, 5]),
        ([0, 0, low, 0, out, out, out], [0, 4, 0, 4, 7, 0]),
        ([low] * 7, [0, 7, 7, 0, 7, 0]),
        ([out] * 7, [7, 0, 7, 0, 7, 0]),
        ([out, out, out, out, out, out, math.nan], [6, 7, 6, 7, 7, 0]),
    ]
    mask = torch.tensor([each for each, _ in rows], device=DEVICE)[None, None]
    assert launch(mask, [], "x1")[0][0, 0].tolist() == [each for _, each in rows]


@given(
    data=st.data(),
    dtype=sizes(torch.float32, torch.bfloat16),
    lengths=sizes((150, 150), (70, 200), (3, 600), (128, 128)),
    condition=sizes(*CONDITIONS),
    fill=sizes(*FILLS),
    group=sizes(1, 3),
)
def test_skipping_changes_no_position(dtype, data, lengths, condition, fill, group):
    queries, length = lengths
    padding = [data.draw(sizes((0, length), (0, 37), (length - 50, length), (64, 128), (0, 0)))]
    bias = data.draw(tensors((1, group, 1, length), dtype))
    operands = [*structure(queries, length, padding), bias]
    mask = f"where({condition}, 0.0, {fill})"
    summary = spans_kernel.launch(operands[0], operands[1:5], mask)
    assert torch.equal(summary[0], spans.reference(operands[0], operands[1:5], mask)[0])

    q, k, v = (data.draw(tensors((1, *shape, 16), dtype)) for shape in ((group, queries), *[(1, length)] * 2))
    score, opened = f"where({condition}, x0 * 0.25 + x6, {fill})", "x0 * 0.25 + x6"
    causal, zero_empty_rows = data.draw(st.booleans()), data.draw(st.booleans())
    sinks = data.draw(st.lists(tensors((1, group, 1, 1), dtype), max_size=1))
    plain = (q, k, v, operands, score, causal, zero_empty_rows, [], [], 0, False, [], "none", sinks)
    expected, exact = (attention.reference(*each)[0] for each in (plain, in_float64(plain)))
    assert_as_accurate(attention_kernel.launch(*plain, summary, opened)[0], expected, exact)
    if DEVICE == "cpu":
        assert_as_accurate(attention.reference(*plain, summary, opened, is_quick=True)[0], expected, exact)


@pytest.mark.parametrize(
    ("score", "opened", "uses_sdpa"),
    [
        ("where(MASK, x0 * 0.25, -inf)", "x0 * 0.25", True),
        (f"(x0 + where(MASK, real(x2), {LOWEST})) / 4.0", "(x0 + real(x2)) / 4.0", True),
        ("where(MASK, x0 * 0.25, -70000.0)", "x0 * 0.25", False),
        ("where(MASK, tanh(x0), -inf)", "tanh(x0)", False),
        ("where(MASK, x0 * real(x2 + 1) * 0.001, -inf)", "x0 * real(x2 + 1) * 0.001", False),
        ("where(MASK, round_to_float16(x0), -inf)", "round_to_float16(x0)", False),
    ],
)
@pytest.mark.parametrize("padding", [[(0, 800)] * 2, [(790, 800), (0, 300)]], ids=["causal", "padded"])
def test_the_cpu_leaves_straight_scores_to_sdpa(score, opened, uses_sdpa, padding):
    q, (k, v) = torch.randn(2, 2, 800, 32), torch.randn(2, 2, 1, 800, 32)
    operands, score = (
        [each.cpu() for each in structure(800, 800, padding)],
        score.replace("MASK", CONDITIONS[0]),
    )
    fill = re.search(r"-inf|-[\d.]+(e\+38)?", score)[0]
    summary = spans.reference(operands[0], operands[1:], f"where({CONDITIONS[0]}, 0.0, {fill})")
    plain = (q, k, v, operands, score, False, False, [], [], 0, False, [], "none", [])
    with operators_run() as operators:
        (result,) = attention.attention(*plain, summary, opened)
    assert_as_accurate(result, *(attention.reference(*each)[0] for each in (plain, in_float64(plain))))
    assert bool(operators["aten::_scaled_dot_product_flash_attention_for_cpu"]) == uses_sdpa


def attend(q, k, v, operands, mask, bias="0.0"):
    summary = spans_kernel.launch(operands[0], operands[1:5], mask)
    plain = (q, k, v, operands, f"x0 * 0.1 + {bias} + {mask}", False, True, [], [], 0, False, [], "none", [])
    return attention_kernel.launch(*plain, summary, f"x0 * 0.1 + {bias}")[0], plain


@pytest.mark.parametrize("fill", FILLS[:3])
def test_hidden_blocks_are_never_read(fill):
    q, k, v = torch.randn(3, 1, 1, 256, 16, device=DEVICE)
    operands, mask = structure(256, 256, [(64, 128)]), f"where(x3, 0.0, {fill})"
    expected, _ = attend(q, k, v, operands, mask)
    v[:, :, :64] = v[:, :, 128:] = math.nan
    assert torch.equal(attend(q, k, v, operands, mask)[0], expected)


def test_a_bias_that_hides_the_rest_brings_masked_keys_back():
    q, k, v = torch.randn(3, 1, 1, 128, 16, device=DEVICE)
    operands = structure(128, 128, [(0, 32)])
    operands.append(torch.where(operands[2], float(LOWEST), 0.0))
    result, _ = attend(q, k, v, operands, f"where(x3, 0.0, {LOWEST})", "x6")
    torch.testing.assert_close(result, v.mean(2, keepdim=True).expand_as(v))


@needs_gpu
@pytest.mark.parametrize("condition", CONDITIONS)
@pytest.mark.parametrize(
    ("length", "size", "fill"), [(2048, 128, "-inf"), (1031, 64, LOWEST), (515, 256, "-inf")]
)
def test_large_shapes(condition, length, size, fill):
    q = torch.randn(3, 8, length, size, device=DEVICE, dtype=torch.bfloat16)
    k, v = torch.randn(2, 3, 2, length, size, device=DEVICE, dtype=torch.bfloat16)
    operands = structure(length, length, [(0, length), (300, length), (0, 411)])
    result, plain = attend(q, k, v, operands, f"where({condition}, 0.0, {fill})")
    assert_as_accurate(result, *(attention.reference(*each)[0] for each in (plain, in_float64(plain))))
