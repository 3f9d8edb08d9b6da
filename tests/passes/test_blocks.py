"""Random transformer blocks, some with a part that only looks like the usual one, give eager's results."""

import os

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import fx
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import fxinject
from fxinject.compiler import Compiler
from fxinject.report import combined
from tests.passes import test_attention, test_linear, test_norm, test_rotary
from tests.passes.harness import randn, run_compiled, wide
from tests.support import assert_as_accurate, in_float64

EXAMPLES = int(os.environ.get("FXINJECT_BLOCKS", 40))
WITH_A_JUMP = ("step", "threshold", "hardshrink", "piecewise")  # A rounding may land on either side of it.


def written_in_parts(x, y):
    total = x.clone()
    total[..., :2] += y[..., :2]
    total[..., 2:].add_(y[..., 2:])
    return total


def to_heads(x, size):
    return x.unflatten(-1, (-1, size)).transpose(1, 2)


def from_heads(x):
    return x.transpose(1, 2).flatten(2)


def turned_by(turn):
    return lambda x, cos, sin: x * torch.cat([cos, cos], -1) + turn(x) * torch.cat([sin, sin], -1)


# Each part of a block, with its usual spellings and then its look-alikes.
PARTS = {
    "moments": (
        test_norm.MOMENTS,
        [
            lambda x, square, mean: (x, mean(square(x - mean(x)))),
            lambda x, square, mean: (x - mean(x), mean(square(x))),
            lambda x, square, mean: (x - x.mean(1, keepdim=True), mean(square(x - mean(x)))),
            lambda x, square, mean: (x - mean(x), mean(square(x - x.mean(0)))),
            lambda x, square, mean: (x, square(x).mean(1, keepdim=True)),
            lambda x, square, mean: (x, mean(x.abs())),
            lambda x, square, mean: (x, mean(square(square(x)))),
            lambda x, square, mean: (x, mean(square(x[..., 1:]))),
            lambda x, square, mean: (x.flip(-1), mean(square(x))),
            lambda x, square, mean: (x, mean(square(x)).flip(1)),
        ],
    ),
    "square": (test_norm.SQUARES, []),
    "mean": (test_norm.MEANS, []),
    "divide": (test_norm.DIVISIONS, [lambda x, spread: x * torch.rsqrt(spread + 1) + spread.tanh()]),
    "gain": (test_norm.GAINS[:3], [lambda y, x, gain, bias: (y * gain).to(x.dtype) + x]),
    "linear": (
        test_linear.LINEARS,
        [
            lambda x, weight, bias: torch.add(F.linear(x, weight), bias, alpha=-2),
            lambda x, weight, bias: bias - F.linear(x, weight),
            lambda x, weight, bias: F.linear(x, weight) + x[..., :1],
            lambda x, weight, bias: F.linear(x.transpose(0, 1), weight, bias).view(*x.shape[:2], -1),
        ],
    ),
    "heads": (
        [to_heads, lambda x, size: x.reshape(*x.shape[:2], -1, size).permute(0, 2, 1, 3)],
        [
            lambda x, size: x.reshape(len(x), -1, x.shape[1], size),
            lambda x, size: x.unflatten(-1, (size, -1)).permute(0, 3, 1, 2),
        ],
    ),
    "rotary": (
        [None, *test_rotary.ROTARIES],
        [
            turned_by(lambda x: x.roll(x.shape[-1] // 2, -1)),
            turned_by(lambda x: torch.cat([-each for each in x.chunk(2, -1)[::-1]], -1)),
            turned_by(lambda x: torch.cat([-x[..., 1::2], x[..., ::2]], -1)),
            turned_by(lambda x: torch.cat([-x.chunk(2, -1)[1], x.chunk(2, -1)[0].flip(2)], -1)),
            lambda x, cos, sin: test_rotary.halves_apart(
                torch.cat([x[..., ::2], x[..., 1::2]], -1), cos, sin
            ),
        ],
    ),
    "cache": (
        [None, lambda past, new: torch.cat([past, new], 2)],
        [lambda past, new: torch.cat([new, past], 2), lambda past, new: torch.cat([past, new], 2) * 0.5],
    ),
    "repeat": (test_attention.REPEATS[:3], test_attention.REPEATS[3:]),
    "product": (
        test_attention.PRODUCTS,
        [lambda q, k: (q @ k.mT).flip(-1) / 4, lambda q, k: q.tanh() @ (k.mT * k.mT[..., :1, :]) / 8],
    ),
    "score": (
        test_attention.SCORES,
        [
            lambda scores, mask, bias: scores * mask,
            lambda scores, mask, bias: scores - scores.amax(-2, keepdim=True),
            lambda scores, mask, bias: scores + bias.flip(1),
            lambda scores, mask, bias: scores + scores.mean(1, keepdim=True),
        ],
    ),
    "mix": (
        [
            *test_attention.MIXES[:3],
            lambda scores, v: test_attention.sink_as_a_column(scores, v[:1, :, :1, :1], v),
            lambda scores, v: test_attention.sink_as_a_share(scores, v[:1, :, :1, :1], v),
        ],
        [
            lambda scores, v: scores.clamp(min=-9).softmax(-2).to(v.dtype) @ v,
            lambda scores, v: scores.clamp(min=-9).softmax(1).to(v.dtype) @ v,
            lambda scores, v: scores.softmax(-1).flip(-1).to(v.dtype) @ v,
            lambda scores, v: scores.softmax(-1).tril().to(v.dtype) @ v,
            lambda scores, v: scores.sigmoid().to(v.dtype) @ v,
            lambda scores, v: F.pad(scores, (1, 0)).softmax(-1)[..., :-1].to(v.dtype) @ v,
            lambda scores, v: F.pad(scores, (0, 1)).softmax(-1)[..., 1:].to(v.dtype) @ v,
        ],
    ),
    "merge": ([from_heads], [lambda x: x.reshape(len(x), x.shape[2], -1), lambda x: from_heads(x.flip(1))]),
    "activation": (
        [each for name, each in test_linear.ACTIVATIONS.items() if name not in WITH_A_JUMP],
        [lambda x: x.softmax(-1)],
    ),
    "gate": (
        [lambda x: (x, None), lambda x: x.chunk(2, -1), lambda x: (x[..., ::2], x[..., 1::2])],
        [
            lambda x: (x.chunk(2, -1)[0],) * 2,
            lambda x: (x[..., :8], x[..., 4:12]),
            lambda x: (x.chunk(2, -1)[0], x.chunk(2, -1)[1].flip(1)),
            lambda x: (x[..., 1:], x[..., :1]),
        ],
    ),
    "residual": (
        [torch.add, lambda x, y: y * 0.7 + x, lambda x, y: y.clone().add_(x), written_in_parts],
        [
            torch.sub,
            lambda x, y: torch.add(x, y, alpha=0.3),
            lambda x, y: x[:, :1] + y,
            lambda x, y: x.flip(0) + y,
        ],
    ),
    "leak": ([None], ["norm", "q", "scores", "inner", "up"]),
}
# Batch, heads, key heads, queries, past, head size.
SIZES = [(2, 4, 2, 5, 3, 8), (4, 4, 4, 4, 4, 4), (1, 3, 1, 1, 8, 8), (2, 2, 2, 1, 1, 16), (8, 1, 1, 8, 8, 8)]
ARRANGEMENTS = ["before", "after", "sandwich", "parallel"]


def make_block(part, arrangement, norms_heads, uses_sdpa):
    def block(x, weights, biases, gain, cos, sin, past, mask, bias):
        seen, size = {}, past.shape[-1]

        def norm(x):
            moments = part["moments"](wide(x), part["square"], part["mean"])
            return part["gain"](part["divide"](*moments), x, *gain[:, : x.shape[-1]]).to(x.dtype)

        def linear(x, number, width):
            return part["linear"](x, weights[number][:width, : x.shape[-1]], biases[number][:width])

        def attention(x):
            widths = x.shape[-1], *[past.shape[2] * size] * 2
            q, k, v = (part["heads"](linear(x, number, widths[number]), size) for number in range(3))
            q, k = (norm(q), norm(k)) if norms_heads else (q, k)
            if part["rotary"]:
                q, k = (test_rotary.rotate(part["rotary"], each, cos, sin) for each in (q, k))
            if part["cache"]:
                k, v = seen["cache"] = part["cache"](past[0], k), part["cache"](past[1], v)
            k, v = (part["repeat"](each, q.shape[1] // k.shape[1]) for each in (k, v))
            seen["q"], masks = q, (mask[..., : k.shape[2]], bias[..., : k.shape[2]])
            if uses_sdpa:
                mixed = F.scaled_dot_product_attention(q, k, v, masks[0])
            else:
                seen["scores"] = part["score"](part["product"](q, k), *masks)
                mixed = part["mix"](seen["scores"], v)
            return linear(part["merge"](mixed), 3, x.shape[-1])

        def mlp(x):
            seen["up"] = linear(x, 4, 32)
            inner, gate = part["gate"](seen["up"])
            seen["inner"] = part["activation"](inner)
            return linear(seen["inner"] if gate is None else seen["inner"] * gate, 5, x.shape[-1])

        if arrangement == "parallel":
            seen["norm"] = norm(x)
            x = part["residual"](x, attention(seen["norm"]) + mlp(seen["norm"]))
        for branch in () if arrangement == "parallel" else (attention, mlp):
            if arrangement == "after":
                x = seen["norm"] = norm(part["residual"](x, branch(x)))
            else:
                seen["norm"] = norm(x)
                change = branch(seen["norm"])
                x = part["residual"](x, norm(change) if arrangement == "sandwich" else change)
        return [x, *seen.get("cache", ()), *([seen[part["leak"]]] if part["leak"] in seen else [])]

    return block


def block_inputs(sizes, dtype, rotated_share):
    batch, heads, key_heads, queries, past, size = sizes
    mask = randn(batch, 1, queries, past + queries) > -0.5
    mask[..., 0] = True
    angles = randn(queries, size // 2 // rotated_share)
    return (
        randn(batch, queries, heads * size, dtype=dtype) + 0.3,
        [randn(32, 32, dtype=dtype, scale=0.2) for _ in range(6)],
        [randn(32, dtype=dtype, scale=0.3) for _ in range(6)],
        randn(2, 32, dtype=dtype, scale=0.6),
        *(each.to(dtype) for each in (angles.cos(), angles.sin())),
        randn(2, batch, key_heads, past, size, dtype=dtype),
        mask,
        randn(1, heads, queries, past + queries, dtype=dtype, scale=0.5),
    )


def without_dynamo(block, *inputs):
    """The backend on a graph that just calls the block, which is several times quicker."""
    flat, structure = torch.utils._pytree.tree_flatten(inputs)
    graph = fx.Graph()
    places = tuple(graph.placeholder(f"x{number}") for number in range(len(flat)))
    graph.output(graph.call_function(lambda *flat: block(*structure.unflatten(flat)), places))
    context = TracingContext(FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True))
    with torch.no_grad(), tracing(context), fxinject.record() as reports:
        compiled = Compiler(fxinject.Options(inductor=False))(fx.GraphModule({}, graph), flat)
    return compiled(*flat), combined(reports)


@st.composite
def parts(draw):
    """Each part's spelling, and whether all are usual ones."""
    odd = draw(st.sets(st.sampled_from([name for name, (_, others) in PARTS.items() if others]), max_size=3))
    return {name: draw(st.sampled_from(spellings[name in odd])) for name, spellings in PARTS.items()}, not odd


@settings(max_examples=EXAMPLES)
@given(
    chosen=parts(),
    layout=st.tuples(
        st.sampled_from(ARRANGEMENTS), st.booleans(), st.sampled_from([False, False, False, True])
    ),
    form=st.tuples(
        st.sampled_from(SIZES),
        st.sampled_from([torch.float32] * 4 + [torch.bfloat16, torch.float16]),
        st.sampled_from([1, 1, 2]),
    ),
    seed=st.integers(0, 2**16),
)
def test_a_random_block_gives_eagers_results(chosen, layout, form, seed):
    torch.manual_seed(seed)
    (part, is_usual), inputs = chosen, block_inputs(*form)
    block = make_block(part, *layout)
    exact, eager = block(*in_float64(inputs)), block(*inputs)
    if seed % 100 == 99:
        results, report, _ = run_compiled(block, *inputs, dynamic=True)
    else:
        results, report = without_dynamo(block, *inputs)

    assert all(miss.rule != "graph" for miss in report.missed), report
    if is_usual:
        assert report.fused["attention"] == report.fused["mlp"] == 1 and report.fused["norm"], report
    for result, expected, truth in zip(results, eager, exact, strict=True):
        assert result.dtype == expected.dtype
        result, expected = result.to(form[1]), expected.to(form[1])  # Wide scores come from narrow queries.
        # A block is many operations, each of which may round or sum in another way than eager.
        assert_as_accurate(result, expected, truth, roundings=64 if form[1] == torch.float32 else 4)
