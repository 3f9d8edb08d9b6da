"""A graph that runs at a capacity gives, in the leading part of its result, what it gives at the length."""

import pytest
import torch
import torch.nn.functional as F

from fxinject.capture import capture
from fxinject.frames import with_own_frame
from fxinject.passes.lengths import Lengths
from fxinject.passes.nodes import NearMiss, value
from fxinject.passes.padding import pad
from fxinject.passes.pipeline import rewrite
from fxinject.report import Report
from fxinject.torch_internals import fake_tensors

CAPACITY = 16
TABLE = torch.randn(40, 40)


def padded(function):
    """`function` of a [2, length] tensor of indices, as a function of a wider one and the length."""

    def backend(graph, inputs):
        module, _ = capture(graph, inputs, False)

        def finish(graph):
            given = [(node, value(node)) for node in graph.find_nodes(op="placeholder")]
            scalar = next(node for node, each in given if getattr(each, "ndim", None) == 0)
            symbol = next(each.node.expr for _, each in given if isinstance(each, torch.SymInt))
            pad(graph, Lengths(graph, {symbol: scalar}))

        with fake_tensors():
            rewrite(module, Report(), (), False, finish)
        return module

    frame = with_own_frame(lambda x, length: (function(x), length + 0.5))
    compiled = torch.compile(frame, backend=backend, fullgraph=True)

    def call(x, length):
        torch._dynamo.mark_dynamic(x, 1)
        return compiled(x, torch.tensor(length))[0]

    return call


KEEPS_ITS_MEANING = {
    "the last column": lambda x: x[:, -1],
    "the last two": lambda x: x[:, -2:] * 2,
    "all but the last": lambda x: x[:, :-1] + x[:, 1:],
    "a running sum": lambda x: (x.cumsum(-1) - 1) * x,
    "a sum": lambda x: x.sum(1) + x.sum(),
    "the length as a number": lambda x: (x + x.shape[1] < 3 * x.shape[1] - 4) * (x[:, :1] / x.shape[1]),
    "a tensor filled with it": lambda x: torch.full((3,), x.shape[1] - 1),
    "a range from it": lambda x: torch.arange(x.shape[1], x.shape[1] + 4, 2),
    "a range up to zero": lambda x: torch.arange(1 - x.shape[1], 1, dtype=torch.float32),
    "a row of a table": lambda x: TABLE[x.shape[1] - 1 : x.shape[1], : x.shape[1]],
    "a moving run of a table": lambda x: TABLE[0, x.shape[1] : 2 * x.shape[1]],
    "the end of a table": lambda x: TABLE[0, max(0, 40 - x.shape[1]) :],
    "an embedding": lambda x: F.embedding(x, TABLE),
    "a whole division": lambda x: 100 // (10**6 - x),
    "a gather": lambda x: TABLE[:2].gather(1, x),
    "indices from the end": lambda x: x[0][torch.arange(-2, 1)],
    "a prefix put in front": lambda x: torch.cat([x[:, :1], x], 1),
    "appends": lambda x: torch.cat([x, x[:, :1], x + 1, x[:, -1:]], 1),
    "a padding": lambda x: F.pad(x, (1, 2, 0, 1), value=3),
    "a softmax": lambda x: x.float().softmax(1),
    "a product": lambda x: x.float()[None] @ x.float().T[None],
    "an MLP over all positions": lambda x: F.linear(
        F.linear(F.embedding(x, TABLE), TABLE).relu(), TABLE[:4] / 99
    ),
    "the largest few": lambda x: torch.zeros_like(x).scatter(
        1, (x * 0.0 + TABLE[:2, : x.shape[1]]).topk(min(5, x.shape[1])).indices, 1
    ),
    "attention": lambda x: F.scaled_dot_product_attention(
        *[(x / (10**6 - x)).view(2, 1, -1, 1) * TABLE[0]] * 3
    ),
}
DOES_NOT = {
    "a flip": (lambda x: x.flip(1), "flip"),
    "a maximum": (lambda x: x.amax(1), "amax"),
    "a linear": (lambda x: F.linear(x.float(), x.float()), "along the length"),
    "a sum over stacked rows": (lambda x: F.embedding(x, TABLE).flatten(0, 1).cumsum(0), "all sequences"),
    "stacked rows read by column": (lambda x: F.embedding(x, TABLE).flatten(0, 1).view(-1, 2, 40), "merges"),
    "a flattening": (lambda x: x.flatten(), "merges"),
    "a repeat": (lambda x: x.repeat(1, 2), "repeats"),
    "a shrinking range": (lambda x: torch.arange(30 - x.shape[1]), "shrinks"),
    "a root of the length": (lambda x: x * x.shape[1] ** 0.5, "fraction"),
    "a remainder of it": (lambda x: x + x.shape[1] % 4, "Mod"),
}


@pytest.mark.parametrize("function", KEEPS_ITS_MEANING.values(), ids=KEEPS_ITS_MEANING)
def test_the_leading_part_is_right_whatever_the_rest_holds(function):
    at_capacity = padded(function)
    for length in (3, 9, CAPACITY):
        x = torch.randint(0, 30, (2, length))
        expected = function(x)
        result = at_capacity(F.pad(x, (0, CAPACITY - length), value=10**6), length)
        torch.testing.assert_close(result[tuple(map(slice, expected.shape))], expected)


@pytest.mark.parametrize(("function", "reason"), DOES_NOT.values(), ids=DOES_NOT)
def test_what_would_read_the_rest_is_refused(function, reason):
    with pytest.raises(Exception, match=f"{NearMiss.__name__}: .*{reason}"):
        padded(function)(torch.zeros((2, CAPACITY), dtype=torch.int64), 3)
