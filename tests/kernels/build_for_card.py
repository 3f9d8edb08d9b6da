"""Builds the kernels that typical and extreme calls would launch on a card, without that card.

    python -m tests.kernels.build_for_card H100 bfloat16

Prints one JSON line a kernel. It is a program because one process cannot both interpret and compile.
"""

import json
import sys
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from fxinject.triton_kernels import (
    all_gather_kernel,
    all_reduce_kernel,
    attention_kernel,
    attention_step_kernel,
    builder,
    experts_kernel,
    linear_kernel,
    norm_kernel,
    rotary_kernel,
    routing_kernel,
    runner,
    spans_kernel,
)
from fxinject.triton_kernels.card import KNOWN_CARDS
from fxinject.triton_kernels.chaining import chained_launches
from fxinject.triton_kernels.mailboxes import Post

NORM = "(x0 - x1) * rsqrt(x2 + 1e-05) * x3"


def linear(dtype, height, width, depth, gated=False, transposed=False):
    def empty(*shape):
        return torch.empty(shape, dtype=dtype, device="meta")

    weight = empty(depth, width).T if transposed else empty(width, depth)
    if gated:
        weights, operands, epilogue = [weight] * 2, [empty(height, width)], "maximum(tanh(x0), 0.0) * x1 + x2"
    else:
        weights, operands, epilogue = [weight, weight[:256], weight[:256]], [], ""
    biases = [empty(len(each)) for each in weights]
    linear_kernel.launch(
        empty(height, depth), weights, biases, operands, epilogue, dtype, [empty(depth)], NORM, True, True
    )


def attention(dtype, queries, past_length, size):
    def empty(heads, length, dtype=dtype, size=size):
        return torch.empty((1, heads, length, size), dtype=dtype, device="meta")

    length = queries + past_length
    operands = [empty(1, queries, torch.bool, length), empty(8, queries, torch.float32, length)]
    tables, past = [empty(1, queries)] * 2, [empty(2, past_length)] * 2 if past_length else []
    q, k = empty(8, queries), empty(2, queries)
    score = "where(x1, x0 * 0.125 + x2, -inf)"
    summary = [] if queries == 1 else spans_kernel.launch(operands[0], [], "where(x1, 0.0, -inf)")
    rest = (tables, tables, size, False, past, "copy", [], summary, "x0 * 0.125 + x2")
    attention_kernel.launch(q, k, k, operands, score, False, True, *rest)


def attention_step(dtype, batch, group, most_keys, size, beams=False):
    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    q, k, table = empty(batch, 8 * group, 1, size), empty(batch, 8, 1, size), empty(batch, 1, 1, size)
    mask, score = empty(batch, 1, 1, most_keys, dtype=torch.bool), "where(x1, x0 * 0.125, -inf)"
    place, seen, origins = (empty(*shape, dtype=torch.int64) for shape in ([3], [], [batch, most_keys]))
    rotation, state = ([table] * 2, [table] * 2, size, False), (place, seen, origins if beams else None)
    attention_step_kernel.launch(q, [k, k], [mask], score, True, *rotation, *state, 0, most_keys, 8, size)


def experts(dtype, tokens, interleaved=False):
    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    x, gate = empty(tokens, 2048), "x0 * sigmoid(x0) * x1"
    if interleaved:
        router = (empty(160, 2048), empty(160), "sigmoid", [8, 3, 2], "-inf", 6)
        up = ([empty(160, 2048, 1536).mT], [empty(160, 1536)], [], gate, True)
        down = (empty(160, 768, 2048).mT, empty(160, 2048))
    else:
        router = (empty(128, 2048), None, "softmax", [], "0.0", 8)
        up, down = (
            (list(empty(128, 1536, 2048).chunk(2, 1)), [], [], gate, False),
            (empty(128, 2048, 768), None),
        )
    shares, ids = routing_kernel.launch(x, *router, "x0 / x1", dtype)
    experts_kernel.launch(x, ids, shares, *up, *down, [x], "x0 + x1", dtype)


def collectives(dtype):
    x, far = torch.empty((2, 1504), dtype=dtype, device="meta"), 2**40
    post = Post(1, (far,) * 3, far, (10**9, far, far))
    runner.run(all_reduce_kernel.plan_all_reduce, ((x, x, x[0]), ()), post)
    runner.run(all_gather_kernel.plan_all_gather, ((x,), ()), post, (0, 1504, 3004, 4504), 1504)


def make_calls(half):
    x = torch.empty((1, 4, 8, 80), dtype=half, device="meta")
    with chained_launches():
        collectives(half)
        rotary_kernel.launch(x, x[..., :16], x[..., :16], 32, True)
        norm_kernel.launch(x[0, 0], x[0, 0], [x[0, 0, 0], x[0, 0, 0, 0]], NORM, True, half)
        linear(half, 1, 4096, 4096, gated=True)
        linear(half, 1, 1024, 8192)
        linear(half, 1, 768, 768, transposed=True)
        linear(half, 8, 4096, 4096, gated=True)
        linear(half, 8, 2048, 2048)
        linear(half, 8, 4096, 4096)
        linear(half, 40, 4096, 4096)
        linear(torch.float32, 8, 4096, 4096, gated=True)
        attention(half, 512, 0, 128)
        experts(half, 1)
        experts(half, 1, interleaved=True)
        experts(half, 16, interleaved=True)
        attention_step(half, 1, 4, 256, 128)
        attention_step(half, 16, 4, 256, 128)
        attention_step(half, 4, 4, 8192, 256, beams=True)
        attention_step(torch.float32, 64, 1, 256, 80)
    linear(half, 128, 4096, 4096)
    linear(half, 4096, 4096, 4096, gated=True)
    linear(torch.float32, 4096, 4096, 4096)
    x = torch.empty((128, 4096), dtype=half, device="meta")
    with chained_launches():
        linear(half, 4096, 4096, 4096)
        linear_kernel.launch(x, [x], [], [], "", half, [], "", False, False)
    experts(half, 4096)
    experts(torch.float32, 4096)
    attention(half, 1, 2047, 128)
    attention(half, 1, 127, 256)
    attention(half, 512, 0, 256)
    attention(half, 2048, 0, 256)
    attention(torch.float32, 512, 0, 128)
    attention(torch.float32, 512, 0, 256)


def pretend_to_have(card):
    target = GPUTarget("cuda", card.capability, 32)
    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: target,
            launcher_cls=lambda *_: None,
        )
    )
    runner.card_of = lambda _: card


if __name__ == "__main__":
    pretend_to_have(KNOWN_CARDS[sys.argv[1]])
    with runner.only_building():
        make_calls(getattr(torch, sys.argv[2]))
    for build in builder._BUILDS.values():
        built = build.result()
        mma, waits = (each in built.asm["ptx"] for each in ("mma", "griddepcontrol.wait"))
        print(json.dumps({"kernel": built.name, "shared": built.metadata.shared, "mma": mma, "waits": waits}))
