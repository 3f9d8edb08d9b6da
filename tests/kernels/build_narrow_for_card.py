"""Builds the kernels of narrow weights for a card, without that card.

    python -m tests.kernels.build_narrow_for_card H100 bfloat16 int4 fp8

Prints one JSON line a kernel. It is a program for the reason that `build_for_card.py` is.
"""

import json
import re
import sys

import torch

from fxinject.quantising import empty_narrow
from fxinject.triton_kernels import builder, experts_kernel, linear_kernel, runner, widen_kernel
from fxinject.triton_kernels.card import KNOWN_CARDS
from fxinject.triton_kernels.chaining import chained_launches
from tests.kernels.build_for_card import NORM, pretend_to_have


def make_calls(kind, dtype):
    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    codes, scales = empty_narrow(empty(8192, 4096), kind)
    for height, count in ((1, 2), (16, 1), (16, 2), (128, 1), (512, 2)):
        rest = ("x0 * x1" * (count - 1), dtype, [empty(4096)], NORM, True, False, [scales] * count, dtype)
        linear_kernel.launch(empty(height, 4096), [codes] * count, [], [], *rest)
    widen_kernel.launch(codes, scales, empty(5, dtype=torch.int64), 4096, dtype)
    up, down = (empty_narrow(empty(8, *shape), kind) for shape in ((576, 2048), (2048, 576)))
    for tokens in (1, 16):
        routed = empty(tokens, 2048), empty(tokens, 2, dtype=torch.int64), empty(tokens, 2)
        first = [up[0]] * 2, [], [], "x0 * x1", False
        experts_kernel.launch(*routed, *first, down[0], None, [], "", dtype, [up[1], up[1], down[1]])


if __name__ == "__main__":
    pretend_to_have(KNOWN_CARDS[sys.argv[1]])
    with runner.only_building(), chained_launches():
        for kind in sys.argv[3:]:
            make_calls(kind, getattr(torch, sys.argv[2]))
    for build in builder._BUILDS.values():
        built = build.result()
        ptx = built.asm["ptx"]
        facts = {
            "kernel": built.name,
            "shared": built.metadata.shared,
            "from_registers": bool(re.search(r"wgmma\.mma_async\S* \{[^}]*\}, \{", ptx)),
            "left_running": max(map(int, re.findall(r"wgmma\.wait_group\S* (\d+)", ptx)), default=0),
            "shuffles": ptx.count("shfl.sync"),
        }
        print(json.dumps(facts))
