"""Recognises norms: any elementwise function of a row, its mean and its spread.

Only the reductions are proved. Where epsilon stands and how the gain is applied is left to the formula.
"""

from typing import Any

import sympy
from sympy import Basic
from torch.fx import Graph, Node

from ..torch_internals import arguments
from ..triton_kernels.norm import norm
from .builder import Builder, replace
from .chain import Chain, terms_of
from .elementwise import add, div, maximum, mul, number, rsqrt, sqrt, sub
from .nodes import (
    CAST,
    EXPAND,
    RESHAPE,
    NearMiss,
    aten,
    calls,
    constant,
    dtype,
    inputs,
    is_tensor,
    packet,
    rank,
    require_kernel_dtype,
    same,
    same_shape,
    shape,
    source,
    uncast,
    unwidened,
)

X, MEAN, SPREAD = sympy.symbols("x mean spread")
_WHOLE = (aten.layer_norm, aten.rms_norm)
_AVERAGES = (aten.mean, aten.sum)
_DEVIATIONS = (aten.var, aten.std)
_LENGTHS = (aten.linalg_vector_norm, aten.norm, aten.linalg_norm)


def anchors(graph: Graph) -> list[Node]:
    """The nodes that measure a spread."""
    return [
        node
        for node in graph.nodes
        if packet(node) in (*_WHOLE, *_DEVIATIONS, *_LENGTHS)
        or (packet(node) in _AVERAGES and _squared(node))
    ]


def _squared(average: Node) -> Node | None:
    """What a mean or a sum adds up the squares of."""
    node = uncast(source(average))
    if packet(node) not in (aten.square, aten.pow, aten.mul):
        return None
    base, *other = inputs(node)
    wanted = 2 if packet(node) is aten.pow else base
    is_square = not other or other[0] is wanted or constant(other[0]) == wanted
    return base if is_tensor(base) and is_square else None


def _uncentred(node: Node) -> Node | None:
    """The `x` of `x - mean(x)`, as a guess that `_Moments` goes on to prove."""
    if packet(node) is not aten.sub or not all(map(is_tensor, node.args)):
        return None
    x, mean = inputs(node)[:2]
    while calls(mean, CAST, RESHAPE) or packet(mean) in (aten.div, aten.mul):
        mean = source(mean)
    is_mean = packet(mean) in _AVERAGES and _over_last_axis(mean) and unwidened(source(mean)) is unwidened(x)
    return unwidened(x) if is_mean else None


def _over_last_axis(node: Node) -> bool:
    given = arguments(node)
    if packet(node) in _WHOLE:
        return len(given["normalized_shape"]) == 1
    if rank(source(node)) == 0:
        return False
    axes = given.get("dim")
    return isinstance(axes, list | tuple) and [axis % rank(source(node)) for axis in axes] == [
        rank(source(node)) - 1
    ]


class _Moments(Chain):
    """A chain from `x` that also follows reductions along its rows."""

    def __init__(self, x: Node, centred: bool) -> None:
        super().__init__({x: X})
        self.x, self.centred = x, centred

    def follow(self, node: Node) -> Basic | None:
        if not is_tensor(node):
            return None
        if packet(node) in (*_WHOLE, *_AVERAGES, *_DEVIATIONS, *_LENGTHS):
            reads_rows = source(node) in self.values and same_shape(shape(source(node)), shape(self.x))
            return self._reduce(node) if reads_rows and _over_last_axis(node) else None
        rows = shape(self.x)[:-1]
        if calls(node, RESHAPE) and same_shape(shape(source(node)), rows):
            return self.values[source(node)] if same_shape(shape(node), (*rows, 1)) else None
        inside = [shape(each) for each in node.all_input_nodes if each in self.values]
        if any(len(each) != rank(self.x) for each in inside):
            # Without its last axis, a statistic would broadcast along the wrong one.
            expression = self.lift(node) if all(same_shape(each, shape(node)) for each in inside) else None
            operands = self.used_operands(expression).values() if expression is not None else ()
            return None if any(is_tensor(each.given) for each in operands) else expression
        if calls(node, EXPAND):
            return self.values[source(node)] if same_shape(shape(node), shape(self.x)) else None
        if calls(node, RESHAPE) or not same_shape(shape(node)[:-1], rows):
            return None
        fits = same(shape(node)[-1], 1) or same(shape(node)[-1], shape(self.x)[-1])
        return self.follow_rows(node) if fits else None

    def _reduce(self, node: Node) -> Basic | None:
        given, summand = arguments(node), self.values[source(node)]
        if not dtype(node).is_floating_point or len(terms_of(summand)) > 24:
            return None
        if packet(node) in _WHOLE:
            return self._whole(node, given) if summand == X else None
        if packet(node) is aten.mean:
            return self._average(summand)
        size = shape(self.x)[-1]
        width = number(size) if isinstance(size, int) else self.operand(size, node)
        if packet(node) is aten.sum:
            mean = self._average(summand)
            return None if mean is None else mul(mean, width)
        if packet(node) in _LENGTHS:
            is_euclidean = given.get("ord", given.get("p")) in (2, None)
            power = self._average(mul(summand, summand))
            return sqrt(mul(power, width)) if is_euclidean and power is not None else None
        correction = given.get("correction", given.get("unbiased"))
        if not self.centred or summand.doit() not in (X, X - MEAN):
            return None
        freedom = maximum(sub(width, number(1 if correction is None else correction)), 0)
        variance = SPREAD if correction == 0 else mul(SPREAD, div(width, freedom))
        return variance if packet(node) is aten.var else sqrt(variance)

    def _average(self, summand: Basic) -> Basic | None:
        expanded = sympy.expand(summand.doit())
        known = {X: MEAN, X**2: add(SPREAD, mul(MEAN, MEAN)), sympy.expand((X - MEAN) ** 2): SPREAD}
        return (known if self.centred else {X**2: SPREAD}).get(expanded)

    def _whole(self, node: Node, given: dict[str, Any]) -> Basic | None:
        if (packet(node) is aten.layer_norm) != self.centred or any(
            each in self.values for each in node.all_input_nodes[1:]
        ):
            return None
        # PyTorch's default for rms_norm is the epsilon of the dtype that it computes in.
        epsilon = 2.0**-23 if given["eps"] is None else given["eps"]
        epsilon = self.operand(epsilon, node) if isinstance(epsilon, Node) else number(epsilon)
        result = mul(sub(X, MEAN) if self.centred else X, rsqrt(add(SPREAD, epsilon)))
        for name, combine in (("weight", mul), ("bias", add)):
            if given.get(name) is not None:
                result = combine(result, self.operand(given[name], node))
        return result


def fuse(anchor: Node) -> str | None:
    if not _over_last_axis(anchor):
        if packet(anchor) in _WHOLE or anchor.target in (aten.mean.dim, aten.var.dim, aten.var.correction):
            raise NearMiss("it does not reduce over the last axis alone")
        return None
    measured = unwidened(
        _squared(anchor) or source(anchor) if packet(anchor) in _AVERAGES else source(anchor)
    )
    x = (None if packet(anchor) in _WHOLE else _uncentred(measured)) or measured
    require_kernel_dtype(x)
    averages = (user for each in _widenings(x) for user in each.users if packet(user) in _AVERAGES)
    takes_mean = any(map(_over_last_axis, averages))
    centred = packet(anchor) in (aten.layer_norm, *_DEVIATIONS) or (
        takes_mean and packet(anchor) is not aten.rms_norm
    )

    chain = _Moments(x, centred)
    sealed = chain.grow(chain.follow, shared=_widenings(x))
    scaled = {
        node
        for node in chain.values
        if same_shape(shape(node), shape(x)) and anchor in chain.leading_to(node)
    }
    if not scaled:  # Only a statistic.
        return None
    if not (ends := [node for node in sealed if node in scaled]):
        raise NearMiss("its statistics or an intermediate value have another user")
    end = ends[-1]
    formula, operands = chain.formula(chain.values[end], [X, MEAN, SPREAD])
    b = Builder(end)
    (result,) = b.fused(
        norm, b.rows(x), None, [each.as_matrix(b) for each in operands], formula, centred, dtype(end)
    )
    replace(end, b.reshape(result, shape(end)))
    return "norm"


def _widenings(x: Node) -> list[Node]:
    return [x, *(user for user in x.users if unwidened(user) is x and user is not x)]
