"""Times each route and tile of `fxinject::linear` on tall products, against cuBLAS.

    python -m benchmarks.products
    python -m benchmarks.products --layers 'llama*' --rows 512 2048 --all

Times are microseconds a call inside a CUDA graph, with weights taken in turn from more copies than L2 holds.
"""

import argparse
import contextlib
import fnmatch
import functools
import importlib
import math
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

if "--tiny" in sys.argv:
    os.environ["TRITON_INTERPRET"] = "1"  # Read when Triton is first imported.

from fxinject.triton_kernels import linear_kernel
from fxinject.triton_kernels.card import Card, card_of, dot_precision
from fxinject.triton_kernels.chaining import chained_launches
from fxinject.triton_kernels.linear_routes import CUBLAS, POINTERS, Route
from fxinject.triton_kernels.runner import only_building
from fxinject.triton_kernels.tiles import Tile, ceil_div

# Each as a formula, and as PyTorch's own kernels.
EPILOGUES: dict[str, tuple[str, Callable[..., Tensor]]] = {
    "residual": ("x0 + x1", torch.add),
    "gelu": ("gelu(x0)", F.gelu),
    "relu": ("maximum(x0, 0.0)", F.relu),
    "gate": ("silu(x0) * x1", lambda gate, up: F.silu(gate) * up),
}


class Layer(NamedTuple):
    name: str
    heights: tuple[int, ...]
    widths: tuple[int, ...]
    depth: int
    epilogue: str = ""
    biased: bool = True
    transposed: bool = False
    dtype: torch.dtype = torch.bfloat16


def _encoder(name: str, width: int, heights: tuple[int, ...]) -> list[Layer]:
    return [
        Layer(f"{name}.qkv", heights, (width,) * 3, width),
        Layer(f"{name}.out", heights, (width,), width, "residual"),
        Layer(f"{name}.up", heights, (4 * width,), width, "gelu"),
        Layer(f"{name}.down", heights, (width,), 4 * width, "residual"),
    ]


_PROMPTS = (128, 512, 2048, 16384)
# The layers of a group are built together. ViT-B and Whisper-small have BERT's: 32 images are 6,304 rows,
# and 32 clips 48,000.
GROUPS = [
    _encoder("bert", 768, (128, 1024, 6304, 16384, 48000)),
    [
        Layer("llama.qkv", _PROMPTS, (4096, 1024, 1024), 4096, biased=False),
        Layer("llama.out", _PROMPTS, (4096,), 4096, "residual", biased=False),
        Layer("llama.up", _PROMPTS, (14336, 14336), 4096, "gate", biased=False),
        Layer("llama.down", _PROMPTS, (4096,), 14336, "residual", biased=False),
    ],
    _encoder("minilm", 384, (128, 1024, 8192)),
    [
        Layer("t5.qkv", (1024, 16384), (768,) * 3, 768, biased=False),
        Layer("t5.up", (1024, 16384), (3072,), 768, "relu", biased=False),
        Layer("gpt2.up", (4096,), (3072,), 768, "gelu", transposed=True),
        Layer("gpt2.head", (2048,), (50257,), 768, biased=False),
        Layer("odd", (197, 2053), (1000,), 1096, "residual"),
    ],
    [
        Layer("fp16.up", (16384,), (3072,), 768, "gelu", dtype=torch.float16),
        Layer("fp32.up", (1024, 16384), (3072,), 768, "gelu", dtype=torch.float32),
        Layer("fp32.down", (128, 16384), (768,), 3072, "residual", dtype=torch.float32),
    ],
]
TINY = [
    Layer("qkv", (70,), (64, 64, 64), 64, dtype=torch.float16),
    Layer("up", (70,), (64, 64), 96, "gate", transposed=True, dtype=torch.float16),
    Layer("down", (70,), (64,), 128, "residual", dtype=torch.float32),
]


def _routes(kind: Any, *tiles: tuple[int, int, int, int, int], residents: int = 1) -> list[Route]:
    return [Route(kind, Tile(*tile), residents=residents) for tile in tiles]


# Rows, columns, step, warps, stages.
WHOLE = {
    2: [
        *_routes("pointers", (64, 64, 64, 4, 4), (128, 128, 64, 8, 3), (128, 256, 64, 8, 4)),
        *_routes("persistent", (64, 32, 128, 4, 6), (64, 64, 128, 4, 5), (128, 64, 64, 4, 6)),
        *_routes("persistent", (128, 128, 64, 8, 5), (128, 256, 64, 8, 3), (128, 256, 64, 8, 4)),
        *_routes("persistent", (128, 128, 64, 4, 3), (128, 128, 32, 4, 4), residents=2),
    ],
    4: [
        *_routes("pointers", (64, 64, 32, 4, 3), (128, 128, 32, 8, 3)),
        *_routes("persistent", (128, 128, 32, 8, 3)),
    ],
}
TO_SPLIT = {
    2: [
        *_routes("pointers", (64, 64, 64, 4, 4)),
        *_routes("persistent", (64, 64, 128, 4, 4), (128, 128, 64, 8, 5)),
    ],
    4: _routes("pointers", (64, 64, 32, 4, 4)),
}
KINDS = ("pointers", "persistent", "split", "cublas")


def kind_of(route: Route) -> str:
    return "split" if route.splits > 1 else route.kind


def candidates(card: Card, layer: Layer, height: int) -> Iterator[Route]:
    """Each costs a build, so those that would leave the card idle or are far too small are left out."""

    def waves(tile: Tile) -> float:
        return tile.blocks(height, layer.widths) / card.processors

    for route in WHOLE[layer.dtype.itemsize]:
        tile = route.tile
        assert tile
        area = tile.rows * tile.columns
        if (waves(tile) < 0.3 and area > 64 * 32) or (waves(tile) > 5 and area < 128 * 128):
            continue
        if layer.epilogue == "residual" and route.kind == "persistent" and (area, tile.stages) == (2**15, 4):
            continue  # The operand passes through shared memory too, which this tile fills.
        yield (
            route._replace(tile=tile._replace(columns=tile.columns // 2))
            if layer.epilogue == "gate"
            else route
        )
    for route in TO_SPLIT[layer.dtype.itemsize]:
        assert route.tile
        for splits in (2, 4, 8):
            is_deep = layer.depth >= splits * 256
            if is_deep and 0.3 < splits * waves(route.tile) <= (1 if route.kind == "persistent" else 2):
                yield route._replace(splits=splits)


def tiny_candidates(card: Card, layer: Layer, height: int) -> Iterator[Route]:
    for route in _routes("pointers", (64, 64, 32, 4, 2)) + _routes("persistent", (64, 64, 32, 4, 2)):
        yield from (route, route._replace(splits=2))


class Case:
    """The tensors of one shape, and the ways to compute its result from one copy of the weights."""

    def __init__(self, layer: Layer, height: int, device: str, least_bytes: int = 0) -> None:
        random = functools.partial(torch.randn, device=device, dtype=layer.dtype)
        self.layer, self.x = layer, random(height, layer.depth)
        self.biases = [random(width) if layer.biased else None for width in layer.widths]
        self.operands = [random(height, layer.widths[0])] if layer.epilogue == "residual" else []
        weights = [
            (random(layer.depth, width).T if layer.transposed else random(width, layer.depth))
            / layer.depth**0.5
            for width in layer.widths
        ]
        copies = ceil_div(least_bytes, sum(each.nbytes for each in weights))
        self.copies = [weights, *([each.clone() for each in weights] for _ in range(1, copies))]

    def fused(self, route: Route | None, weights: list[Tensor]) -> list[Tensor]:
        formula = self.layer.epilogue and EPILOGUES[self.layer.epilogue][0]
        arguments = (self.x, weights, self.biases, self.operands, formula, self.layer.dtype)
        return linear_kernel.launch(*arguments, [], "", False, False, route=route)

    def alone(self, weights: list[Tensor]) -> list[Tensor]:
        pairs = zip(weights, self.biases, strict=True)
        dtype = weights[0].dtype
        return [
            F.linear(self.x.to(dtype), each, bias if bias is None else bias.to(dtype)) for each, bias in pairs
        ]

    def separate(self, weights: list[Tensor]) -> list[Tensor]:
        products = self.alone(weights)
        return (
            [EPILOGUES[self.layer.epilogue][1](*products, *self.operands)]
            if self.layer.epilogue
            else products
        )

    @functools.cached_property
    def expected(self) -> Tensor:
        return torch.cat(self.separate([each.float() for each in self.copies[0]]), 1)

    def check(self, results: list[Tensor]) -> None:
        """By the worst element, which one bad block among thousands still decides."""
        error = ((results[0] - self.expected).abs_().max() / self.expected.abs().max()).item()
        is_tf32 = dot_precision(self.layer.dtype) == "tf32"
        if not error <= max(2 * torch.finfo(self.layer.dtype).eps, 4e-3 if is_tf32 else 2e-5):
            raise ValueError(f"wrong by {error:.2g} of the largest element")

    def time(self, call: Callable[[list[Tensor]], list[Tensor]], checked: bool = False) -> float:
        start = time.perf_counter()
        results = call(self.copies[0])
        if not self.x.is_cuda:
            if checked:
                self.check(results)
            return 1e6 * (time.perf_counter() - start)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for weights in self.copies:
                del results  # So that every call writes the same memory.
                results = call(weights)
        results[0].fill_(math.nan)
        # Replays are queued back to back, and the first is not timed, so that none waits for the host.
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(6)]
        for mark in marks:
            graph.replay()
            mark.record()
        torch.cuda.synchronize()
        if checked:
            self.check(results)
        return (
            1e3 * statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:])) / len(self.copies)
        )


@functools.cache
def ceiling(dtype: torch.dtype, device: str) -> float:
    """Operations a microsecond, in a large product by cuBLAS."""
    size = 8192 if device == "cuda" else 128
    case = Case(Layer("", (), (size,), size, biased=False, dtype=dtype), size, device)
    return 2 * size**3 / case.time(case.alone)


def spelled(route: Route) -> str:
    if route.tile is None:
        return route.kind.upper()
    others = {"splits": route.splits, "residents": route.residents}
    named = "".join(f", {name}={value}" for name, value in others.items() if value != 1)
    return f'Route("{route.kind}", Tile{route.tile[:5]}{named})'


def _row(label: str, shape: str, *cells: object) -> None:
    print(f"{label:12}{shape:>17}", *(f"{cell:>7}" for cell in cells), flush=True)


def measure(case: Case, routes: list[Route], show_all: bool) -> int:
    """Prints the shape's row, and returns how many candidates failed."""
    layer, height, times, failures = case.layer, len(case.x), {}, 0
    for route in routes:
        try:
            times[route] = case.time(functools.partial(case.fused, route), checked=True)
        except linear_kernel.UnsuitedRoute:
            continue
        except Exception as error:
            failures += 1
            print(f"  FAILED {layer.name}, {height} rows, {spelled(route)}: {error!r:.200}", flush=True)
            if case.x.is_cuda:
                torch.cuda.synchronize()  # Raises if the fault has taken the device with it.
    best = [min((us for each, us in times.items() if kind_of(each) == kind), default=None) for kind in KINDS]
    picked, alone = case.time(functools.partial(case.fused, None), checked=True), case.time(case.alone)
    cells = [picked, *best, alone, case.time(case.separate) if layer.epilogue else alone]
    ranked, verdict = sorted(times, key=times.__getitem__), []
    if ranked:
        rate = 2 * height * sum(layer.widths) * layer.depth / times[ranked[0]]
        verdict = [f"{rate / ceiling(layer.dtype, case.x.device.type):.0%}", spelled(ranked[0])]
    shape = f"{height}x{sum(layer.widths)}x{layer.depth}"
    _row(layer.name, shape, *("-" if us is None else f"{us:.1f}" for us in cells), *verdict)
    for route in ranked if show_all else []:
        _row("", "", f"{times[route]:.1f}", spelled(route))
    return failures


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--layers", nargs="+", default=["*"], help="patterns, such as 'bert.*' or '*.down'")
    parser.add_argument("--rows", nargs="+", type=int, help="in place of each layer's own heights")
    parser.add_argument("--routes", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], help="for every layer")
    parser.add_argument("--tf32", action="store_true", help="multiply float32 as TF32")
    parser.add_argument("--chained", action="store_true", help="use programmatic dependent launch")
    parser.add_argument("--all", action="store_true", help="also print each candidate's time")
    parser.add_argument("--seconds", type=float, default=230, help="start no further shape after so long")
    parser.add_argument("--tiny", action="store_true", help="try it out on the CPU, in Triton's interpreter")
    arguments = parser.parse_args()
    if not (arguments.tiny or torch.cuda.is_available()):
        parser.error("there is no GPU; --tiny runs without one")
    return arguments


def chosen_shapes(group: list[Layer], arguments: argparse.Namespace) -> list[tuple[Layer, int]]:
    return [
        (layer._replace(dtype=getattr(torch, arguments.dtype)) if arguments.dtype else layer, height)
        for layer in group
        if any(fnmatch.fnmatch(layer.name, pattern) for pattern in arguments.layers)
        for height in arguments.rows or layer.heights
    ]


def sweep(arguments: argparse.Namespace) -> int:
    device, card = ("cpu", card_of(-1)) if arguments.tiny else ("cuda", card_of(torch.cuda.current_device()))
    least_bytes = 0 if arguments.tiny else 3 * torch.cuda.get_device_properties().L2_cache_size
    deadline, failures = time.monotonic() + arguments.seconds, 0

    def routes_for(layer: Layer, height: int) -> list[Route]:
        others = (tiny_candidates if arguments.tiny else candidates)(card, layer, height)
        routes = dict.fromkeys([POINTERS, CUBLAS, *others])
        return [route for route in routes if kind_of(route) in arguments.routes]

    print("The interpreter, whose times mean nothing" if arguments.tiny else torch.cuda.get_device_name())
    print("picked: what fxinject does. cublas: with our epilogue launch. alone: cuBLAS, no epilogue.")
    print("+torch: cuBLAS and PyTorch's kernels. ceiling: the winner's share of cuBLAS's top rate.")
    _row(
        "layer",
        "rows x n x k",
        "picked",
        *(kind[:7] for kind in KINDS),
        "alone",
        "+torch",
        "ceiling",
        "winner",
    )
    for group in [TINY] if arguments.tiny else GROUPS:
        shapes = chosen_shapes(group, arguments)
        with only_building():
            for layer, height in shapes if time.monotonic() < deadline else []:
                case = Case(layer, 128, device)  # A kernel serves every height.
                for route in routes_for(layer, height):
                    with contextlib.suppress(linear_kernel.UnsuitedRoute):
                        case.fused(route, case.copies[0])
        for layer, height in shapes:
            if time.monotonic() > deadline:
                print(f"{layer.name}, {height} rows: out of time")
                continue
            case = Case(layer, height, device, least_bytes)
            failures += measure(case, routes_for(layer, height), arguments.all)
    return failures


def mend_interpreter() -> None:
    """Triton 3.6's interpreter cannot loop over run-time bounds under NumPy 2.4."""
    interpreter: Any = importlib.import_module("triton.runtime.interpreter")
    stock = interpreter._patch_lang_tensor

    def patch(tensor: Any, scope: Any) -> None:
        stock(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch


def main() -> None:
    arguments = parse_arguments()
    if arguments.tiny:
        mend_interpreter()
    torch.backends.cuda.matmul.fp32_precision = "tf32" if arguments.tf32 else "ieee"
    with chained_launches(arguments.chained):
        failures = sweep(arguments)
    sys.exit(f"{failures} candidates failed" if failures else 0)


if __name__ == "__main__":
    main()
