"""What tests of every kind share."""

import contextlib
from collections import Counter

import pytest
import torch
from torch.profiler import ProfilerActivity
from torch.utils._pytree import tree_map_only

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
needs_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")


def in_float64(values):
    return tree_map_only(
        torch.Tensor, lambda each: each.double() if each.is_floating_point() else each, values
    )


def assert_as_accurate(result, eager, exact, roundings=4):
    """`result` is at most twice as far from `exact` as `eager` is, plus a few roundings."""
    assert (result.shape, result.dtype) == (eager.shape, eager.dtype)
    finite = exact.isfinite() & eager.isfinite()
    torch.testing.assert_close(result[~finite], eager[~finite], equal_nan=True)
    if finite.any():
        result_error, eager_error = ((each.double() - exact)[finite].abs().max() for each in (result, eager))
        # Float32 sums run in another order, and Triton's exp and division are good to a few units only.
        unit = max(torch.finfo(result.dtype).eps, 2**-21)
        assert result_error <= 2 * eager_error + roundings * unit * exact[finite].abs().max().clamp(min=1e-3)


@contextlib.contextmanager
def operators_run(activity=ProfilerActivity.CPU):
    """Counts the operators that run in the block, or for CUDA the kernels, by their names in the profiler."""
    counts = Counter()
    with torch.profiler.profile(activities=[activity]) as profile:
        yield counts
    counts.update(event.name() for event in profile.profiler.kineto_results.events())
