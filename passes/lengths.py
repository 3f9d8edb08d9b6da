"""The sizes that a padded graph holds at a capacity, and their real values on the device."""

import functools
from typing import Any

import sympy
import torch
from torch import SymInt
from torch.fx import Graph, Node

from .builder import Builder
from .nodes import (
    NearMiss,
    aten,
    rank,
    same,
    shape,
    value,
)


class Lengths:
    """The symbols that are padded, each with the device scalar that holds its real value."""

    def __init__(self, graph: Graph, scalars: dict[sympy.Symbol, Node]) -> None:
        self.scalars = scalars
        self.stacked: dict[Node, list[Any]] = {}
        """The matrices whose rows are several padded sequences, with the axes that were merged for that."""
        self._sizes = {
            size.node.expr: size
            for size in map(value, graph.find_nodes(op="placeholder"))
            if isinstance(size, SymInt)
        }

    def vary(self, size: Any) -> bool:
        return hasattr(size, "node") and not self.scalars.keys().isdisjoint(size.node.expr.free_symbols)

    def padded_axes(self, node: Node) -> list[int]:
        return [axis for axis, size in enumerate(shape(node)) if self.vary(size)]

    def on_device(self, b: Builder, size: Any) -> Any:
        """The real value of a size: a node if it varies, and otherwise the size itself."""
        if not self.vary(size):
            return size
        return self._computed(b, size.node.expr)

    def _computed(self, b: Builder, expression: Any) -> Any:
        if expression.is_Integer:
            return int(expression)
        if (
            expression.is_Symbol
            and (known := self.scalars.get(expression, self._sizes.get(expression))) is not None
        ):
            return known
        if _is_clamp(expression) and not self.scalars.keys().isdisjoint(expression.free_symbols):
            clamp = aten.clamp_max if type(expression).__name__ == "Min" else aten.clamp_min
            return b.call(clamp.default, self._computed(b, expression.args[1]), int(expression.args[0]))
        if not (expression.is_Add or expression.is_Mul):
            raise NearMiss(f"it computes {type(expression).__name__} of the length")

        def combined(left: Any, right: Any) -> Any:
            left, right = (left, right) if isinstance(left, Node) else (right, left)
            if isinstance(left, Node):
                return b.call(aten.add.Tensor if expression.is_Add else aten.mul.Tensor, left, right)
            return left + right if expression.is_Add else left * right

        return functools.reduce(combined, (self._computed(b, each) for each in expression.args))

    def is_live(self, b: Builder, x: Node, axis: int) -> Node:
        """A mask of the real part of one axis, which broadcasts to `x`."""
        size = shape(x)[axis]
        live = b.call(aten.lt.Tensor, counting(b, size, x), self.on_device(b, size))
        return b.reshape(live, (size, *(1,) * (rank(x) - axis - 1)))


def _is_clamp(expression: Any) -> bool:
    """Whether it is `min(n, size)` or `max(n, size)`."""
    is_pair = type(expression).__name__ in ("Min", "Max") and len(expression.args) == 2
    return is_pair and expression.args[0].is_Integer


def counting(b: Builder, size: Any, like: Node) -> Node:
    return b.call(aten.arange.default, size, dtype=torch.int64, device=value(like).device)


def progression(b: Builder, lengths: Lengths, size: Any, start: Any, step: int) -> Node:
    """`start, start + step, ...` for a `start` that varies."""
    first = lengths.on_device(b, start)
    if same(size, 1):
        return b.reshape(first, (1,))
    steps = counting(b, size, first)
    return b.call(aten.add.Tensor, steps if step == 1 else b.call(aten.mul.Tensor, steps, step), first)


def filled(b: Builder, lengths: Lengths, x: Node, axes: list[int], number: float = 0) -> Node:
    for axis in axes:
        x = b.call(aten.where.self, lengths.is_live(b, x, axis), x, b.full((), number, x))
    return x


def grows_steadily(size: SymInt, lengths: Lengths) -> bool:
    """Otherwise the real size might exceed the size at capacity. A clamp keeps a size's direction."""
    expression, symbols = size.node.expr, list(lengths.scalars)
    clamps = [each for each in sympy.preorder_traversal(expression) if _is_clamp(each)]
    if len(clamps) == 1 and (expression + clamps[0]).is_Integer | (expression - clamps[0]).is_Integer:
        expression = expression.xreplace({clamps[0]: clamps[0].args[1]})
    return expression.is_polynomial(*symbols) and all(
        expression.diff(each).is_nonnegative for each in symbols
    )
