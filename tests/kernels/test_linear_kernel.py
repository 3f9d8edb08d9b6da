from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fxinject.triton_kernels import linear, linear_kernel
from tests.kernels.strategies import assert_kernel_matches_reference, broadcasts, sizes, tensors
from tests.support import DEVICE, DTYPES, needs_gpu

# The number of weights and operands that each takes.
EPILOGUES = {
    "": (3, 0),
    "x0 + x1": (1, 1),
    "x0 * 0.5 * (1.0 + erf(x0 * 0.7071067811865476))": (1, 0),
    "t0 = x0 * sigmoid(x0); t0 * x1 + x2": (2, 1),
}
PROLOGUES = {
    "": False,
    "(x0 - x1) * rsqrt(x2 + 1e-05) * x3 + 0.25": True,
    "x0 * rsqrt(x2 + 1e-06) / x3": False,
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "heights", [(1,), (5, 2, 16, 0), (17, 131)], ids=["one row", "few rows", "many rows"]
)
@given(data=st.data(), depth=sizes(64, 13, 96, 521), epilogue=sizes(*EPILOGUES), prologue=sizes(*PROLOGUES))
def test_linear_matches_reference(dtype, heights, data, depth, epilogue, prologue):
    height, (count, operand_count) = data.draw(sizes(*heights)), EPILOGUES[epilogue]
    width = sizes(16, 1, 7, 37)
    widths = (
        [data.draw(width)] * count if epilogue else data.draw(st.lists(width, min_size=1, max_size=count))
    )
    x = data.draw(tensors((height, depth), dtype))
    weights = [data.draw(tensors((each, depth), dtype, scale=depth**-0.5)) for each in widths]
    biases = [data.draw(st.none() | tensors((each,), dtype)) for each in widths]
    operands = [data.draw(broadcasts((height, widths[0]), dtype)) for _ in range(operand_count)]
    gains = [data.draw(tensors((depth,), dtype, scale=0.1, offset=1.0))] if prologue else []
    keep = bool(prologue) and data.draw(st.booleans())
    arguments = (x, weights, biases, operands, epilogue, dtype, gains, prologue, PROLOGUES[prologue], keep)
    assert_kernel_matches_reference(linear_kernel, linear, *arguments)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("height", [1, 5, 131])
def test_rows_that_are_multiples_of_16_bytes_and_no_more(height, dtype):
    depth = 64 + 16 // dtype.itemsize
    x, first, wider = (
        torch.randn(shape, device=DEVICE, dtype=dtype) / 3
        for shape in ((height, depth), (37, depth), (16, 96))
    )
    for second in (first[:16], wider[:, :depth]):
        arguments = (x, [first, second], [], [], "", dtype, [], "", False, False)
        assert_kernel_matches_reference(linear_kernel, linear, *arguments)


def plain(x, weight):
    return x, [weight], [], [], "", x.dtype, [], "", False, False


@pytest.mark.parametrize("depth", [0, 1152, 3584, 4099, 18944])
def test_one_row_of_any_length(depth):
    x, weight = torch.randn(1, depth, device=DEVICE), torch.randn(5, depth, device=DEVICE)
    assert_kernel_matches_reference(linear_kernel, linear, *plain(x, weight))


@pytest.mark.parametrize(("width", "depth"), [(2048, 2500), (2050, 2060)], ids=["in registers", "in slices"])
def test_few_rows_of_a_long_product(width, depth, monkeypatch):
    """A narrow weight gets the tile of a wide one, which the interpreter would take long over."""
    x, weight = (torch.randn(rows, depth, device=DEVICE, dtype=torch.float16) for rows in (5, 19))
    choose = linear_kernel.linear_tile
    monkeypatch.setattr(
        linear_kernel, "linear_tile", lambda card, height, _, *rest: choose(card, height, width, *rest)
    )
    assert_kernel_matches_reference(linear_kernel, linear, *plain(x, weight))


@needs_gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "shape",
    [
        (1, 300_007, 64),
        (1, 4096, 14336),
        (1, 1280, 8192),
        (1, 8192, 1024),
        (1, 8192, 3584),
        (9, 4099, 4096),
        (16, 2048, 8192),
        (40, 2053, 4096),
        (2053, 4099, 1024),
    ],
    ids=str,
)
def test_large_shapes(dtype, shape):
    height, width, depth = shape
    x, weight = (torch.randn(rows, depth, device=DEVICE, dtype=dtype) for rows in (height, width))
    arguments = (x, [weight, weight.flip(0)], [], [], "x0 * sigmoid(x0) * x1 * 0.001", dtype)
    norm = ([], "x0 * rsqrt(x2) * 0.1", False, True)
    assert_kernel_matches_reference(linear_kernel, linear, *arguments, *norm)
    assert_kernel_matches_reference(linear_kernel, linear, x, [weight], [], [], "", dtype, *norm)
    assert_kernel_matches_reference(linear_kernel, linear, *plain(x, weight))


@needs_gpu
@pytest.mark.parametrize("height", [1, 40])
def test_offsets_past_two_to_the_31(height):
    weight = torch.empty(2**31 + 2**21, device=DEVICE, dtype=torch.float16).as_strided((33, 64), (2**26, 1))
    x = torch.randn(height, 64, device=DEVICE, dtype=torch.float16)
    (result,) = linear_kernel.launch(*plain(x, weight.normal_()))
    torch.testing.assert_close(result, x @ weight.contiguous().T, atol=2e-2, rtol=2e-3)


@needs_gpu
def test_tf32_follows_the_pytorch_setting():
    x, weight = torch.randn(64, 512, device=DEVICE), torch.randn(64, 512, device=DEVICE)
    errors = {}
    for precision in ("high", "highest"):
        torch.set_float32_matmul_precision(precision)
        errors[precision] = (
            (linear_kernel.launch(*plain(x, weight))[0] - x.double() @ weight.double().T).abs().max()
        )
    assert errors["highest"] < 2e-4 < 5e-3 < errors["high"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("count", "epilogue"), [(3, ""), (1, "gelu(x0) * x2 + x1"), (2, "silu(x0) * x1 + x2 * x3")]
)
def test_the_cpu_form_matches_the_reference(dtype, count, epilogue, monkeypatch):
    monkeypatch.setattr(linear, "_CACHED_BY_A_CORE", 100)
    x, weights, biases = (torch.randn(shape).to(dtype) for shape in ((301, 16), (count, 24, 16), (count, 24)))
    operands = [torch.randn(301, 24), torch.randn(24)] if epilogue else []
    layer_norm = ([x[0], x[1]], "((((x0 + (-1.0 * x1)) * rsqrt((x2 + 1e-05))) * x3) + x4)", True, True)
    arguments = (x, [*weights], [None, *biases[1:]], operands, epilogue, dtype, *layer_norm)
    assert_kernel_matches_reference(SimpleNamespace(launch=linear.linear), linear, *arguments, [], None)
