"""Builds kernels for sizes that are multiples of 16 bytes and no more, and counts their scalar loads."""

import json

import torch

from fxinject.triton_kernels import builder, linear_kernel, rotary_kernel, runner
from fxinject.triton_kernels.card import KNOWN_CARDS
from tests.kernels.build_for_card import pretend_to_have


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


if __name__ == "__main__":
    pretend_to_have(KNOWN_CARDS["H100"])
    with runner.only_building():
        for height, widths in ((1, [1003]), (1001, [1003, 256])):
            weights = [empty(width, 520) for width in widths]
            linear_kernel.launch(
                empty(height, 520), weights, [], [], "", torch.bfloat16, [], "", False, False
            )
        for size, width in ((80, 80), (128, 64)):
            table = empty(1, 1, 99, width)
            rotary_kernel.launch(empty(2, 4, 99, size), table, table, width, False)
    for build in builder._BUILDS.values():
        lines = build.result().asm["ptx"].splitlines()
        print(json.dumps(sum("ld.global" in line and ".b16" in line for line in lines)))
