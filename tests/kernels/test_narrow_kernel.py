"""Narrow weights in `widen`, `linear` and `experts`. The oracle is the plain operator on widened weights."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fxinject.quantising import narrowed
from fxinject.triton_kernels import experts, experts_kernel, linear, linear_kernel, runner, widen_kernel
from fxinject.triton_kernels.card import KNOWN_CARDS
from fxinject.triton_kernels.linear_routes import Route
from fxinject.triton_kernels.plan import Plan, Slot
from fxinject.triton_kernels.tiles import Tile
from fxinject.triton_kernels.widen import widened
from tests.kernels.strategies import sizes, tensors
from tests.kernels.test_experts_kernel import gated
from tests.kernels.test_linear_kernel import EPILOGUES, PROLOGUES
from tests.support import DEVICE, DTYPES, assert_as_accurate, in_float64, needs_gpu

KINDS = [(kind, dtype) for kind in ("int8", "fp8", "int4") for dtype in DTYPES] + [
    ("lossless", torch.bfloat16)
]
each_kind = pytest.mark.parametrize(("kind", "dtype"), KINDS, ids=str)
in_bfloat16 = pytest.mark.parametrize("kind", ["int8", "fp8", "int4", "lossless"])


def matrix(*shape, dtype=torch.bfloat16):
    """Rows differ in size, and each has an outlier, which lossless packing needs an escape for."""
    weight = torch.randn(shape, device=DEVICE) * (0.5 + torch.rand(*shape[:-1], 1, device=DEVICE))
    weight *= shape[-1] ** -0.5
    places = torch.randint(shape[-1], (*shape[:-1], 2), device=DEVICE)
    return weight.scatter(-1, places, weight.gather(-1, places) * torch.tensor([8, 1e-9], device=DEVICE)).to(
        dtype
    )


def assert_agrees(launch, reference, arguments):
    """`arguments` are the reference's."""
    exact = [torch.float64 if isinstance(each, torch.dtype) else each for each in in_float64(arguments)]
    expected = reference(*arguments), reference(*exact)
    for _ in range(2 if DEVICE == "cuda" else 1):
        for triple in zip(launch(), *expected, strict=True):
            assert_as_accurate(*triple)


def check_linear(kind, x, weights, *rest, route=None):
    codes, scales = zip(*(narrowed(each, kind) for each in weights), strict=True)
    check_narrow_linear(x, codes, scales, *rest, route=route)


def check_narrow_linear(x, codes, scales, *rest, route=None):
    rest = rest or ([], [], "", x.dtype, [], "", False, False)
    wide = [widened(*each, x.shape[1], x.dtype) for each in zip(codes, scales, strict=True)]
    assert_agrees(
        lambda: linear_kernel.launch(x, list(codes), *rest, list(scales), x.dtype, route=route),
        linear.reference,
        (x, wide, *rest),
    )


@each_kind
@pytest.mark.parametrize("shape", [(13, 96), (8, 1088), (2, 9, 256), (3, 13)], ids=str)
def test_widening_is_exact(kind, dtype, shape):
    weight = narrowed(matrix(*shape, dtype=dtype), kind)
    for rows in (None, torch.tensor([2, 0, 2], device=DEVICE))[: 4 - len(shape)]:
        (result,) = widen_kernel.launch(*weight, rows, shape[-1], dtype)
        # The interpreter rounds to bfloat16 in a way of its own.
        is_exact = kind == "lossless" or (DEVICE == "cuda" and kind != "int4")
        tolerance = 0 if is_exact else torch.finfo(dtype).eps
        expected = widened(*weight, shape[-1], dtype, rows)
        # The reference rounds int4's product before it adds the zero. A multiply-add does not.
        product = torch.finfo(torch.float32).eps * expected.abs().max().item() * (kind == "int4")
        torch.testing.assert_close(result, expected, rtol=tolerance, atol=max(tolerance / 16, product))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", [torch.int8, torch.float8_e4m3fn], ids=str)
def test_every_byte_has_its_value_on_every_path(kind, dtype):
    every = torch.arange(256, device=DEVICE).to(torch.uint8)
    every = every.masked_fill(every.view(kind).float().isnan(), 0)
    codes, ones = torch.stack([every.roll(n) for n in range(4)]).view(kind), torch.ones(4, 1, device=DEVICE)
    expected, x = codes.float().to(dtype), torch.eye(256, device=DEVICE, dtype=dtype)
    assert torch.equal(widen_kernel.launch(codes, ones, None, 256, dtype)[0], expected)
    for rows in x.split(256) + (x.split(1) + x.split(16) if DEVICE == "cuda" else (x[:1], x[:16])):
        (result,) = linear_kernel.launch(
            rows, [codes], [], [], "", dtype, [], "", False, False, [ones], dtype
        )
        assert torch.equal(result, expected.T[rows.argmax(1)])


@each_kind
@pytest.mark.parametrize("heights", [(1,), (5, 16, 0, 17, 131)], ids=["one row", "more"])
@settings(max_examples=6)
@given(data=st.data(), depth=sizes(128, 13, 96, 576), epilogue=sizes(*EPILOGUES), prologue=sizes(*PROLOGUES))
def test_linear_matches_reference(kind, dtype, heights, data, depth, epilogue, prologue):
    height, (count, operand_count) = data.draw(sizes(*heights)), EPILOGUES[epilogue]
    width = sizes(16, 7, 37)
    widths = (
        [data.draw(width)] * count if epilogue else data.draw(st.lists(width, min_size=1, max_size=count))
    )
    x, weights = (
        data.draw(tensors((height, depth), dtype)),
        [matrix(each, depth, dtype=dtype) for each in widths],
    )
    biases = [data.draw(st.none() | tensors((each,), dtype)) for each in widths]
    operands = [data.draw(tensors((height, widths[0]), dtype)) for _ in range(operand_count)]
    gains = [data.draw(tensors((depth,), dtype, scale=0.1, offset=1.0))] if prologue else []
    keep = bool(prologue) and data.draw(st.booleans())
    check_linear(
        kind, x, weights, biases, operands, epilogue, dtype, gains, prologue, PROLOGUES[prologue], keep
    )


@in_bfloat16
@pytest.mark.parametrize(
    "route",
    [
        Route("pointers", Tile(1, 2, 1024, warps=1)),
        Route("pointers", Tile(1, 16, 2048, warps=2)),
        Route("pointers", Tile(16, 16, 1024, warps=4, stages=3, slices=4)),
        Route("pointers", Tile(16, 32, 512, warps=4, stages=3, slices=4), splits=2),
        Route("pointers", Tile(32, 128, 256, warps=4, stages=3), splits=4),
    ],
    ids=str,
)
def test_several_steps_and_splits(kind, route):
    tile, depth = route.tile, 2208 if route.tile.columns == 32 else 2176
    if tile.rows == 1 and kind in ("int8", "fp8"):
        route = route._replace(tile=tile._replace(step=tile.step // 2))
    x = torch.randn(min(tile.rows, 20), depth, device=DEVICE, dtype=torch.bfloat16)
    check_linear(kind, x, [matrix(20, depth), matrix(9, depth)], route=route)


@pytest.mark.parametrize("height", [1, 5])
def test_bytes_of_any_layout_with_one_scale(height):
    x = torch.randn(height, 80, device=DEVICE, dtype=torch.float16)
    codes = torch.randint(-128, 128, (90, 90), device=DEVICE, dtype=torch.int8)
    scales = torch.full((1, 1), 0.01, device=DEVICE, dtype=torch.float16).expand(9, 1)
    for each in (codes.T[:9, :80], codes[1:10, 1:81]):
        check_narrow_linear(x, [each], [scales])


def planned(x, codes, wide, prologue=""):
    slots = [
        Slot(place, tuple(each.shape), each.stride(), each.dtype) for place, each in enumerate((x, *codes))
    ]
    plan = Plan(KNOWN_CARDS["H100"], slots, chained=True)
    settings = (), "", wide, prologue, False, False, wide, "ieee", None
    linear_kernel.plan_linear(plan, slots[:1], slots[1:2], [], [], [], slots[2:], *settings)
    return dict(zip(plan.launches[-1].kernel.arg_names, plan.launches[-1].arguments, strict=True))


def test_no_product_loads_weights_early_that_its_own_chain_widens():
    arguments = planned(torch.empty(1, 1022), narrowed(matrix(64, 1022), "int8"), torch.float32)
    assert (arguments["scales"], arguments["ROWS"], arguments["IN_REGISTERS"]) == ([], 16, False)


@pytest.mark.parametrize(("depth", "is_described"), [(100, False), (104, True)])
def test_a_descriptor_must_suit_the_normed_rows(depth, is_described):
    codes = narrowed(matrix(64, depth), "int8")
    arguments = planned(torch.empty(256, depth), codes, torch.bfloat16, "x0 * rsqrt(x2 + 1e-06)")
    assert bool(arguments["x_blocks"]) == is_described


@each_kind
@pytest.mark.parametrize("shape", [(1, 3, 2, 40, 16), (5, 3, 2, 64, 136), (70, 2, 2, 32, 32)], ids=str)
def test_experts_match_reference(kind, dtype, shape):
    check_experts(kind, dtype, shape)


@needs_gpu
@in_bfloat16
@pytest.mark.parametrize("tokens", [1, 16, 300])
def test_experts_of_full_size(kind, tokens):
    check_experts(kind, torch.bfloat16, (tokens, 8, 2, 2048, 768))


def check_experts(kind, dtype, shape):
    arguments = list(gated(*shape, dtype, transposed=shape[0] == 5))
    arguments[1] = (
        arguments[1].index_fill(1, torch.tensor([0], device=DEVICE), 9) if shape[0] == 5 else arguments[1]
    )
    stacks = [*arguments[3], arguments[8]]
    codes, scales = zip(*(narrowed(each, kind) for each in stacks), strict=True)
    wide = [widened(*pair, each.shape[2], dtype) for *pair, each in zip(codes, scales, stacks, strict=True)]

    def given(weights):
        return *arguments[:3], list(weights[:-1]), *arguments[4:8], weights[-1], *arguments[9:]

    assert_agrees(lambda: experts_kernel.launch(*given(codes), list(scales)), experts.reference, given(wide))


@needs_gpu
@in_bfloat16
@pytest.mark.parametrize("height", [1, 3, 40, 128, 300, 512, 1100])
@pytest.mark.parametrize(("width", "depth"), [(4096, 14336), (14336, 4096), (50257, 768)])
def test_full_sizes(kind, height, width, depth, monkeypatch):
    """Only full cards show a race between a product and the next step's weights."""
    monkeypatch.setattr(runner, "start_family_builds", lambda *_: [])
    x, count = torch.randn(height, depth, device=DEVICE, dtype=torch.bfloat16), 1 + (width == 14336)
    weights = [matrix(width, depth) for _ in range(count)]
    check_linear(kind, x, weights, [], [], "x0 * x1" * (count - 1), x.dtype, [], "", False, False)


@needs_gpu
@pytest.mark.parametrize("group", [32, 64, 128, 256])
@pytest.mark.parametrize("height", [1, 7, 100])
def test_int4_is_pytorchs_own_format(group, height):
    packed = torch.randint(256, (40, 512), device=DEVICE, dtype=torch.uint8)
    codes = torch.ops.aten._convert_weight_to_int4pack(packed, 8)
    scales, x = (
        torch.randn(each, device=DEVICE).bfloat16() for each in ((1024 // group, 40, 2), (height, 1024))
    )
    identity = torch.eye(1024, device=DEVICE, dtype=torch.bfloat16)
    theirs = torch.ops.aten._weight_int4pack_mm(identity, codes, group, scales).T
    torch.testing.assert_close(widened(codes, scales, 1024, x.dtype), theirs)
    check_narrow_linear(x, [codes], [scales])
    check_narrow_linear(x[:, :576].contiguous(), [codes], [scales[:, :37]])
