"""Prints how many kernels have been built after each of many generations of random size.

    python -m tests.kernels.count_builds

Nothing is really compiled. It is a program for the reason that `build_for_card.py` is.
"""

import random

import torch

from fxinject.triton_kernels import (
    attention_kernel,
    attention_step_kernel,
    builder,
    linear_kernel,
    runner,
    spans_kernel,
)
from fxinject.triton_kernels.card import KNOWN_CARDS
from fxinject.triton_kernels.chaining import chained_launches
from tests.kernels.build_for_card import NORM, pretend_to_have

HALF, SCORE = torch.bfloat16, "where(x1, x0 * 0.125, -inf)"
CAUSAL = "(x2 <= x1) & x3"


def empty(*shape, dtype=HALF):
    return torch.empty(shape, dtype=dtype, device="meta")


def layer(batch, length, keys, decoding):
    x, weights = empty(batch * length, 2048), [empty(width, 2048) for width in (2048, 512, 512)]
    (qkv,) = linear_kernel.launch(x, weights, [], [], "", HALF, [empty(2048)], NORM, False, False)
    q, k, v = qkv.view(batch, length, 48, 64).transpose(1, 2).split([32, 8, 8], 1)
    masks, tables = [empty(batch, 1, length, keys, dtype=torch.bool)], [empty(batch, 1, length, 64)] * 2
    rotation = (tables, tables, 64, False)
    if decoding:
        state = (empty(3, dtype=torch.int64), empty(dtype=torch.int64), None, 0, keys)
        attention_step_kernel.launch(q, [k, v], masks, SCORE, True, *rotation, *state, 8, 64)
    else:
        rows, columns = (empty(1, 1, *shape, dtype=torch.int64) for shape in ((length, 1), (1, keys)))
        masks = [rows, columns, empty(batch, 1, 1, keys, dtype=torch.bool)]
        summary = spans_kernel.launch(masks[0], masks[1:], f"where({CAUSAL}, 0.0, -inf)")
        score, rest = f"where({CAUSAL}, x0 * 0.125, -inf)", ([], "grow", [], summary, "x0 * 0.125")
        attention_kernel.launch(q, k, v, masks, score, False, True, *rotation, *rest)
    for rows in (x, x[:batch]):  # The last layer takes only the last positions.
        linear_kernel.launch(rows, weights[:1], [], [rows], "x0 + x1", HALF, [], "", False, False)


if __name__ == "__main__":
    pretend_to_have(KNOWN_CARDS["H100"])
    builder._build = lambda *_: None
    random.seed(0)
    for _ in range(200):
        batch, length = round(2 ** random.uniform(0, 6)), round(2 ** random.uniform(1, 12))
        with runner.only_building():
            layer(batch, length, length, decoding=False)
            with chained_launches():
                layer(batch, 1, max(256, 1 << length.bit_length()), decoding=True)
        print(len(builder._BUILDS))
