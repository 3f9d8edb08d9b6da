"""Builds the routes of tall products for an H100, without that card.

    python -m tests.kernels.build_products_for_card

Prints one JSON line a kernel. It is a program for the reason that `build_for_card.py` is.
"""

import json
import re
import subprocess
import tempfile

import torch
import triton

from fxinject.triton_kernels import builder, linear_kernel, runner
from fxinject.triton_kernels.card import KNOWN_CARDS
from fxinject.triton_kernels.chaining import chained_launches
from fxinject.triton_kernels.linear_routes import Product, Route, persistent_routes
from fxinject.triton_kernels.plan import Slot
from fxinject.triton_kernels.tiles import Tile
from tests.kernels.build_for_card import pretend_to_have

GELU = "gelu(x0)"


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def linear(route, weights, epilogue="", operands=()):
    x, biases = empty(4096, 1024), [empty(len(each)) for each in weights]
    linear_kernel.launch(
        x, weights, biases, list(operands), epilogue, x.dtype, [], "", False, False, route=route
    )


def make_calls():
    weight, residual = empty(2048, 1024), empty(4096, 2048)
    wide, square = Tile(128, 256, 64, warps=8, stages=3), Tile(128, 128, 64, warps=8, stages=4)
    linear(Route("pointers", wide), [weight], GELU)
    linear(Route("pointers", square, splits=4), [weight], "x0 + x1", [residual])
    linear(Route("persistent", wide), [weight, weight[:256], weight[:256]])
    linear(Route("persistent", wide), [empty(1024, 2048).T], "x0 + x1", [residual])
    linear(Route("persistent", square), [weight] * 2, "silu(x0) * x1")
    linear(Route("persistent", square, splits=4), [weight], "x0 + x1", [residual])


def make_default_calls():
    """Each tile that is ever picked, with the epilogues that leave it the least shared memory."""
    x, weight, half = empty(4096, 1024), empty(2048, 1024), empty(4096, 2048)
    for operands, dtype in (([], half.dtype), ([half], half.dtype), ([half.float()] * 2, torch.float32)):
        formula = " + ".join(f"x{number}" for number in range(1 + len(operands)))
        slots = [Slot(0, tuple(each.shape), each.stride(), each.dtype) for each in (x, weight, *operands)]
        for route in persistent_routes(
            Product(slots[0], slots[1:2], [None], slots[2:], formula, dtype, "ieee")
        ):
            linear_kernel.launch(
                x, [weight], [empty(2048)], operands, formula, dtype, [], "", False, False, route=route
            )


def machine_code(built):
    with tempfile.NamedTemporaryFile() as file:
        file.write(built.asm["cubin"])
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)


if __name__ == "__main__":
    pretend_to_have(KNOWN_CARDS["H100"])
    with runner.only_building(), chained_launches():
        make_calls()
        make_default_calls()
    for build in builder._BUILDS.values():
        built = build.result()
        code, ptx = machine_code(built), built.asm["ptx"]
        names = ("HGMMA", "WARPGROUP.DEPBAR", "UTMALDG", "UTMASTG", "STL")
        facts = {
            "kernel": built.name,
            "shared": built.metadata.shared,
            "scratch": built.metadata.global_scratch_size,
            "first": re.search(r"griddepcontrol\.wait|cp\.async|ld\.global", ptx)[0],
        }
        print(json.dumps(facts | {name: code.count(name) for name in names}))
