"""Tensors in the layouts that callers really have."""

import torch
from hypothesis import strategies as st

from tests.support import DEVICE, assert_as_accurate, in_float64

# The dtype of each operand; None for that of the queries.
SCORES = {
    "where(x1, x0 * 0.125, -inf)": [torch.bool],
    "x0 * 0.125": [],
    "tanh(x0 / 3.0) * 3.0 + x1": [None],
    "where(x1, x0 * 0.1 + x2, -3.4028234663852886e+38)": [torch.bool, torch.float32],
}


def sizes(*interesting):
    return st.sampled_from(interesting)


@st.composite
def tensors(draw, shape, dtype, scale=1.0, offset=0.0):
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))
    values = torch.randn(shape, generator=generator)
    values = values > -0.5 if dtype == torch.bool else (values * scale + offset).to(dtype)
    layout = draw(st.sampled_from(["dense", "dense", "permuted", "chunk", "stepped", "unaligned"]))
    if layout == "dense" or not shape:
        return values.to(DEVICE)
    # What lies between the elements is NaN, so that a read outside the tensor shows.
    filler = {"fill_value": True if dtype == torch.bool else torch.nan, "dtype": dtype, "device": DEVICE}
    if layout == "permuted":
        view = torch.empty_permuted(
            shape, draw(st.permutations(range(len(shape)))), dtype=dtype, device=DEVICE
        )
    elif layout == "unaligned":
        view = torch.full((values.numel() + 2,), **filler)[1:-1].view(shape)
    else:
        wide = torch.full((*shape[:-1], 3 * shape[-1]), **filler)
        view = wide[..., shape[-1] : 2 * shape[-1]] if layout == "chunk" else wide[..., ::3]
    return view.copy_(values)


@st.composite
def broadcasts(draw, shape, dtype, keep_last=False, **distribution):
    """A tensor that broadcasts to `shape`, sometimes already expanded."""
    kept = [draw(st.booleans()) or (keep_last and axis == len(shape) - 1) for axis in range(len(shape))]
    tensor = draw(
        tensors([size if keep else 1 for size, keep in zip(shape, kept, strict=True)], dtype, **distribution)
    )
    return tensor.expand(shape) if draw(st.booleans()) else tensor


@st.composite
def rotations(draw, size):
    """The rotated width, whether pairs are neighbours, and the length of a table."""
    width = draw(st.sampled_from([size // 2 * 2, 4]))
    return width, draw(st.booleans()), draw(st.sampled_from([width, width // 2]))


def tables(shape, entries, dtype):
    return st.lists(
        broadcasts((*shape[:3], entries), dtype, keep_last=True, scale=0.7), min_size=2, max_size=2
    )


def assert_kernel_matches_reference(kernel, operator, *arguments):
    exact_arguments = [
        torch.float64 if isinstance(each, torch.dtype) else each for each in in_float64(arguments)
    ]
    expected, exact = operator.reference(*arguments), operator.reference(*exact_arguments)
    for _ in range(2 if DEVICE == "cuda" else 1):  # On a GPU, later calls replay the first one's plan.
        results = kernel.launch(*arguments)
        triples = (
            [(results, expected, exact)]
            if torch.is_tensor(results)
            else zip(results, expected, exact, strict=True)
        )
        for result, eager, truth in triples:
            assert_as_accurate(result, eager, truth)
