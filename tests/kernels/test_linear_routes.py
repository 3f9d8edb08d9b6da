"""Every way to compute a tall product, and which `linear_routes.py` picks."""

import dataclasses
import functools
import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import products
from fxinject.triton_kernels import linear, linear_kernel, linear_routes, runner
from fxinject.triton_kernels.card import KNOWN_CARDS, card_of
from fxinject.triton_kernels.chaining import chained_launches
from fxinject.triton_kernels.linear_routes import CUBLAS, POINTERS, Product, Route, linear_route
from fxinject.triton_kernels.plan import Plan, Slot
from fxinject.triton_kernels.tiles import Tile
from tests.kernels.strategies import assert_kernel_matches_reference, broadcasts, sizes, tensors
from tests.kernels.test_linear_kernel import EPILOGUES
from tests.support import DEVICE, DTYPES, needs_gpu, operators_run

CARD = card_of(0 if DEVICE == "cuda" else -1)
needs_hopper = pytest.mark.skipif(CARD.capability != 90, reason="needs sm_90")
SMALL, IN_PIECES = Tile(128, 32, 32, warps=4, stages=2), Tile(128, 128, 32, warps=4, stages=2)
PERSISTENT = Route("persistent", SMALL)
GELU, GATE = list(EPILOGUES)[2:]
NORM = "x0 * rsqrt(x2 + 1e-06)"


def check(route, x, weights, biases=(), operands=(), epilogue="", dtype=None, prologue=""):
    arguments = (x, weights, list(biases), list(operands), epilogue, dtype or x.dtype)
    kernel = SimpleNamespace(launch=functools.partial(linear_kernel.launch, route=route))
    assert_kernel_matches_reference(kernel, linear, *arguments, [], prologue, False, bool(prologue))


def random(*shape, dtype=torch.float16, scale=1.0):
    return torch.randn(shape, device=DEVICE, dtype=dtype) * scale


def draw_dtype(data, route):
    """A large tile of float32 takes long to build."""
    return data.draw(sizes(*DTYPES[route.tile == IN_PIECES :]))


def draw_rest(data, x, widths, epilogue):
    """Biases, operands, the epilogue, the result's dtype and a norm."""
    biases = [data.draw(st.none() | tensors((each,), x.dtype)) for each in widths]
    operands = [data.draw(broadcasts((len(x), widths[0]), x.dtype)) for _ in range(EPILOGUES[epilogue][1])]
    return (
        biases,
        operands,
        epilogue,
        data.draw(sizes(x.dtype, torch.float16)),
        data.draw(sizes("", "", NORM)),
    )


@pytest.mark.parametrize("epilogue", EPILOGUES)
@pytest.mark.parametrize(
    "route",
    [Route("pointers", IN_PIECES), Route("pointers", SMALL, splits=3), CUBLAS],
    ids=["in pieces", "split", "cublas"],
)
@settings(max_examples=settings().max_examples // 3)
@given(data=st.data(), height=sizes(67, 131), depth=sizes(96, 13, 150))
def test_any_layout(route, epilogue, data, height, depth):
    dtype = draw_dtype(data, route)
    count, width = EPILOGUES[epilogue][0], sizes(route.tile.columns // 2 + 5 if route.tile else 37, 1, 16)
    widths = [data.draw(width)] * count if epilogue else [data.draw(width) for _ in range(count)]
    x = data.draw(tensors((height, depth), dtype))
    weights = [data.draw(tensors((each, depth), dtype, scale=depth**-0.5)) for each in widths]
    check(route, x, weights, *draw_rest(data, x, widths, epilogue))


@st.composite
def aligned(draw, shape, dtype, scale=1.0):
    """Rows that start at multiples of 16 bytes, with NaN between them."""
    wide = torch.full((shape[0], shape[1] // 8 * 8 + 16), torch.nan, dtype=dtype, device=DEVICE)
    return wide[:, 8 : 8 + shape[1]].copy_(draw(tensors(shape, dtype, scale)))


@needs_hopper
@pytest.mark.parametrize("epilogue", EPILOGUES)
@pytest.mark.parametrize(
    "route",
    [PERSISTENT, Route("persistent", IN_PIECES), PERSISTENT._replace(splits=3)],
    ids=["whole", "in pieces", "split"],
)
@settings(max_examples=settings().max_examples // 3)
@given(data=st.data(), height=sizes(67, 131), depth=sizes(96, 13, 150))
def test_persistent(route, epilogue, data, height, depth):
    dtype = draw_dtype(data, route)
    count, columns = EPILOGUES[epilogue][0], route.tile.columns
    last = data.draw(sizes(columns + 8, 8)) if route.splits == 1 else columns
    widths = [last] * count if epilogue else [columns, 2 * columns, last]
    x, scale = data.draw(aligned((height, depth), dtype)), depth**-0.5
    if data.draw(st.booleans()):
        weights = [data.draw(aligned((depth, each), dtype, scale)).T for each in widths]
    else:
        weights = [data.draw(aligned((each, depth), dtype, scale)) for each in widths]
    *rest, prologue = draw_rest(data, x, widths, epilogue)
    with pytest.MonkeyPatch.context() as patch:  # So that a program takes several blocks.
        patch.setattr(runner, "card_of", lambda _: dataclasses.replace(CARD, processors=3))
        check(route, x, weights, *rest, prologue if depth % 8 == 0 else "")


def slot(*shape, dtype=torch.bfloat16):
    return Slot(0, shape, (shape[1], 1), dtype)


def product(height, widths, depth, dtype=torch.bfloat16):
    weights = [slot(width, depth, dtype=dtype) for width in widths]
    return Product(slot(height, depth, dtype=dtype), weights, [None] * len(widths), [], "", dtype, "ieee")


def route_on(card, given, chained=False):
    return linear_route(Plan(KNOWN_CARDS[card], [], chained), given)


def with_residual(given):
    return dataclasses.replace(given, operands=[slot(*given.shape)], epilogue="x0 + x1")


@pytest.mark.parametrize(
    ("card", "given", "kind", "splits"),
    [
        ("H100", product(2048, [4096, 1024, 1024], 4096), "persistent", 1),
        ("H100", with_residual(product(16384, [768], 3072)), "persistent", 1),
        ("H100", with_residual(product(6304, [768], 3072)), "cublas", 1),
        ("H100", with_residual(product(128, [768], 3072)), "pointers", 4),
        ("H100", product(64, [768], 3072), "pointers", 1),
        ("H100", product(2048, [50257], 4096), "pointers", 1),
        ("H100", product(2053, [1000], 1096), "cublas", 1),
        ("H100", product(2048, [4096], 4096, torch.float32), "pointers", 1),
        ("A100", product(2048, [4096], 4096, torch.float32), "cublas", 1),
        ("A100", product(2048, [4096], 4096), "pointers", 1),
        ("T4", product(16, [64], 64), "pointers", 1),
        ("T4", product(17, [64], 64), "cublas", 1),
    ],
)
def test_default_routes(card, given, kind, splits):
    route = route_on(card, given)
    assert (route.kind, route.splits) == (kind, splits)


def test_a_short_product_takes_descriptors_only_in_a_chain():
    short = product(1024, [768] * 3, 768)
    assert [route_on("H100", short, chained).kind for chained in (False, True)] == ["pointers", "persistent"]


@pytest.mark.parametrize("chained", [False, True])
@pytest.mark.parametrize(("widths", "depth"), [([384] * 3, 384), ([768], 3072), ([4096, 1024, 1024], 4096)])
def test_the_sample_heights_meet_every_route(widths, depth, chained):
    plan = Plan(KNOWN_CARDS["H100"], [], chained)

    def routes(heights):
        return {linear_route(plan, product(height, widths, depth)) for height in heights}

    assert routes(range(65, 40000, 61)) <= routes(linear_routes.sample_heights(plan, 65))


def test_descriptors_are_passed_over_where_they_cannot_serve():
    suited = product(16384, [256, 40], 64)
    assert route_on("H100", suited, chained=True).kind == "persistent"
    layouts = [{"is_aligned": False}, {"strides": (68, 1)}, {"strides": (128, 2)}, {"strides": (0, 1)}]
    for unsuited in [
        *(dataclasses.replace(suited, x=dataclasses.replace(suited.x, **each)) for each in layouts),
        dataclasses.replace(suited, weights=[slot(256, 64), slot(64, 40).transposed()]),
        product(16384, [40, 256], 64),
        product(16384, [36], 64),
        product(16384, [64], 0),
    ]:
        assert route_on("H100", unsuited, chained=True) == POINTERS


def test_an_unsuited_route_is_refused():
    with pytest.raises(linear_kernel.UnsuitedRoute):
        check(PERSISTENT, random(70, 13), [random(32, 13)])


def test_cublas_writes_parameters_products_side_by_side_under_autocast():
    x, *weights = (torch.nn.Parameter(random(rows, 32, dtype=torch.float32)) for rows in (70, 16, 24))
    with torch.autocast(DEVICE, torch.bfloat16), operators_run() as operators:
        (result,) = linear_kernel.launch(x, weights, [], [], "", x.dtype, [], "", False, False, route=CUBLAS)
    torch.testing.assert_close(result, x @ torch.cat(weights).T)
    assert (operators["aten::mm"], operators["aten::cat"], operators["aten::copy_"]) == (2, 0, 0)


@needs_hopper
def test_the_sweep_times_every_route(monkeypatch, capsys):
    shapes = ["--tiny", "--layers", "up"] if DEVICE == "cpu" else ["--layers", "bert.down", "--rows", "128"]
    monkeypatch.setattr(sys, "argv", ["products", *shapes])
    assert products.sweep(products.parse_arguments()) == 0
    assert "-" not in capsys.readouterr().out.splitlines()[-1].split()


LARGE_ROUTES = [
    Route("pointers", Tile(128, 256, 32, warps=8, stages=3)),
    Route("pointers", Tile(64, 64, 64, warps=4, stages=3), splits=4),
    CUBLAS,
    pytest.param(Route("persistent", Tile(128, 256, 32, warps=8, stages=3)), marks=needs_hopper),
    pytest.param(Route("persistent", Tile(128, 128, 64, warps=8, stages=4), splits=4), marks=needs_hopper),
]


@needs_gpu
@pytest.mark.parametrize("route", [*LARGE_ROUTES, None], ids=str)
@pytest.mark.parametrize(("height", "width", "depth"), [(4099, 3072, 776), (2053, 1024, 4096)])
def test_large_products(route, height, width, depth):
    x, residual, bias = random(height, depth), random(height, width), random(width)
    weights = list(random(3, width, depth, scale=depth**-0.5))
    check(route, x, weights, [bias, None, bias], prologue=NORM)
    check(route, x, weights[:1], [bias], [residual], "x0 + x1")
    check(route, x, [weights[0].T.contiguous().T], [bias], [], GELU)
    if route and route.tile:
        route = route._replace(tile=route.tile._replace(columns=route.tile.columns // 2))
    check(route, x, weights[:2], [], [residual], GATE)


@needs_gpu
@pytest.mark.parametrize("route", LARGE_ROUTES, ids=str)
def test_a_chained_graph_repeats_plain_launches_bit_for_bit(route):
    """Intermediates are freed and their memory reused, so a read or write before the wait shows."""
    start, weights, bias = random(1031, 1024), random(6, 1024, 1024, scale=0.02), random(1024)

    def layers():
        x = start
        for weight in weights:
            (x,) = linear_kernel.launch(
                x, [weight], [bias], [x], "x0 + x1", x.dtype, [], "", False, False, route=route
            )
        return x

    graph = torch.cuda.CUDAGraph()
    with chained_launches():
        layers()
        with torch.cuda.graph(graph):
            result = layers()
    for _ in range(10):
        start.normal_()
        graph.replay()
        assert torch.equal(result, layers())


@needs_gpu
def test_float32_is_as_exact_as_cublas_and_keeps_infinities():
    x, weight = (random(rows, 776, dtype=torch.float32) for rows in (300, 256))
    x[0, 0], x[1, 5], weight[2, 9] = torch.inf, torch.nan, -torch.inf
    (result,) = linear_kernel.launch(x, [weight], [], [], "", x.dtype, [], "", False, False)
    eager, exact = x @ weight.T, x.double() @ weight.double().T
    torch.testing.assert_close(result, eager, rtol=1e-4, atol=1e-4, equal_nan=True)
    ours, theirs = ((each - exact)[2:, 3:].norm() for each in (result, eager))
    assert ours <= 1.5 * theirs
