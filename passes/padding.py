"""Makes a graph that was traced for a growing length run at one fixed capacity.

The graph is evaluated with the capacity in place of the length, so tensors have *padded* axes. What each
operation must keep true is that the leading part of such an axis holds the real values; the rest may hold
anything. Where a length is used as a number, as in `arange(n, n + 1)`, it is read from the device instead.
An operation for which neither can be shown raises `NearMiss`.
"""

import functools
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import SymInt
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_aggregate

from ..torch_internals import arguments, is_erased, is_operator
from ..triton_kernels.attention_step import attention_step
from ..triton_kernels.linear import linear
from ..triton_kernels.norm import norm
from ..triton_kernels.rotary import rotary
from .builder import Builder, matching_runs, replace
from .collectives import COLLECTIVES
from .nodes import (
    CAST,
    CAT,
    EXPAND,
    FULL,
    LINEAR,
    MATMUL,
    PERMUTE,
    RESHAPE,
    SLICE,
    VIEWS,
    NearMiss,
    aten,
    calls,
    dtype,
    has_tag,
    inputs,
    is_tensor,
    packet,
    rank,
    results,
    same,
    shape,
    source,
    value,
)

_DIVISIONS = (aten.div, aten.floor_divide, aten.remainder, aten.fmod)


class Lengths:
    """The symbols that are padded, each with the device scalar that holds its real value."""

    def __init__(self, graph: Graph, scalars: dict[sympy.Symbol, Node]) -> None:
        self.scalars = scalars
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
        live = b.call(aten.lt.Tensor, _counting(b, size, x), self.on_device(b, size))
        return b.reshape(live, (size, *(1,) * (rank(x) - axis - 1)))


def _counting(b: Builder, size: Any, like: Node) -> Node:
    return b.call(aten.arange.default, size, dtype=torch.int64, device=value(like).device)


def _progression(b: Builder, lengths: Lengths, size: Any, start: Any, step: int) -> Node:
    """`start, start + step, ...` for a `start` that varies."""
    first = lengths.on_device(b, start)
    if same(size, 1):
        return b.reshape(first, (1,))
    steps = _counting(b, size, first)
    return b.call(aten.add.Tensor, steps if step == 1 else b.call(aten.mul.Tensor, steps, step), first)


def _filled(b: Builder, lengths: Lengths, x: Node, axes: list[int], number: int = 0) -> Node:
    for axis in axes:
        x = b.call(aten.where.self, lengths.is_live(b, x, axis), x, b.full((), number, x))
    return x


def _elementwise(b: Builder, lengths: Lengths, node: Node) -> Node | None:
    if packet(node) in _DIVISIONS and not dtype(node).is_floating_point and is_tensor(by := inputs(node)[1]):
        node.update_arg(1, _filled(b, lengths, by, lengths.padded_axes(by), 1))  # A zero would raise.
    if not any(map(lengths.vary, inputs(node))):
        return None
    target: Any = getattr(packet(node), "Tensor", node.target)
    args, kwargs = map_aggregate((node.args, node.kwargs), lambda each: lengths.on_device(b, each))
    return b.call(target, *args, **kwargs)


def _full(b: Builder, lengths: Lengths, node: Node) -> Node | None:
    sizes, number = inputs(node)[:2]
    return (
        b.expand(b.cast(lengths.on_device(b, number), dtype(node)), sizes) if lengths.vary(number) else None
    )


def _arange(b: Builder, lengths: Lengths, node: Node) -> Node | None:
    start, step = arguments(node).get("start", 0), arguments(node).get("step", 1)
    if not isinstance(step, int):
        raise NearMiss("it counts in steps that are not a fixed whole number")
    if lengths.vary(start):
        return b.cast(_progression(b, lengths, shape(node)[0], start, step), dtype(node))
    return None


def _reshape(b: Builder, lengths: Lengths, node: Node) -> None:
    old, new = shape(source(node)), shape(node)
    for before, after in matching_runs(old, new):
        for run in (old[before], new[after]):
            if any(map(lengths.vary, [size for size in run if not same(size, 1)][1:])):
                raise NearMiss("it merges the length into an outer axis")


def _slice(b: Builder, lengths: Lengths, node: Node) -> Node | None:
    x, axis, start, _, step = inputs(node)
    size = shape(x)[axis]
    if not statically_known_true(start >= 0):
        start = size + start
    if not (isinstance(step, int) and statically_known_true(start >= 0)):
        raise NearMiss("it takes a slice whose start depends on the length in more than one way")
    if not lengths.vary(start):
        return None
    index = _progression(b, lengths, shape(node)[axis], start, step)
    if lengths.vary(shape(node)[axis]):
        index = b.call(aten.clamp.default, index, None, size - 1)
    return b.call(aten.index_select.default, x, axis, index)


def _cat(b: Builder, lengths: Lengths, node: Node) -> None:
    parts, axis = inputs(node)
    if any(lengths.vary(shape(part)[axis]) for part in parts[:-1]):
        raise NearMiss("it appends to a growing tensor that no fused attention holds")


def _counts_up_to(index: Node, size: Any) -> bool:
    while calls(index, *VIEWS):
        index = source(index)
    return calls(index, aten.arange.default) and same(inputs(index)[0], size)


def _safe_index(b: Builder, lengths: Lengths, index: Node, size: Any, wraps: bool = False) -> Node:
    """Padding must not trip a bounds check, and a negative index counts from the real end."""
    if _counts_up_to(index, size):
        return index
    if wraps and lengths.vary(size):
        from_end = b.call(aten.add.Tensor, index, lengths.on_device(b, size))
        index = b.call(aten.where.self, b.call(aten.lt.Scalar, index, 0), from_end, index)
    return _filled(b, lengths, index, lengths.padded_axes(index))


def _index(b: Builder, lengths: Lengths, node: Node) -> None:
    x, indices = inputs(node)
    pairs = zip(indices, shape(x), strict=False)
    node.update_arg(1, [index and _safe_index(b, lengths, index, size, wraps=True) for index, size in pairs])


def _gather(b: Builder, lengths: Lengths, node: Node) -> None:
    x, axis, index = inputs(node)[:3]
    node.update_arg(2, _safe_index(b, lengths, index, shape(x)[axis]))


def _embedding(b: Builder, lengths: Lengths, node: Node) -> None:
    table, index = inputs(node)[:2]
    node.update_arg(1, _safe_index(b, lengths, index, shape(table)[0]))


def _sum(b: Builder, lengths: Lengths, node: Node) -> None:
    x = source(node)
    summed = {axis % rank(x) for axis in arguments(node).get("dim") or range(rank(x))}
    node.update_arg(0, _filled(b, lengths, x, sorted(summed.intersection(lengths.padded_axes(x)))))


def _along_rows(b: Builder, lengths: Lengths, node: Node) -> None:
    if lengths.vary(shape(source(node))[-1]) or lengths.vary(results(node)[0].shape[-1]):
        raise NearMiss("it multiplies or norms along the length outside a fused attention")


def _repeat(b: Builder, lengths: Lengths, node: Node) -> None:
    pairs = zip(reversed(shape(source(node))), reversed(inputs(node)[1]), strict=False)
    if any(lengths.vary(size) and not same(times, 1) for size, times in pairs):
        raise NearMiss("it repeats something as long as the sequence")


def _keeps_prefixes(b: Builder, lengths: Lengths, node: Node) -> None:
    pass


_RULES: dict[Any, Callable[[Builder, Lengths, Node], Node | None]] = {
    target.overloadpacket: rule
    for rule, targets in {
        _keeps_prefixes: (PERMUTE, EXPAND, CAST, aten.cumsum.default, attention_step, *COLLECTIVES),
        _repeat: (aten.repeat.default,),
        _elementwise: (
            aten.__and__.Tensor,
            aten.__or__.Tensor,
            aten.where.self,
            aten.masked_fill.Tensor,
            aten.floor_divide.default,
        ),
        _along_rows: (MATMUL, LINEAR, linear, norm, rotary),
        _full: (FULL,),
        _arange: (aten.arange.default,),
        _reshape: (RESHAPE,),
        _slice: (SLICE,),
        _cat: (CAT,),
        _index: (aten.index.Tensor,),
        _gather: (aten.gather.default, aten.index_select.default),
        _embedding: (aten.embedding.default,),
        _sum: (aten.sum.default,),
    }.items()
    for target in targets
}


def _sizes_around(node: Node) -> list[Any]:
    """The sizes of a node's inputs and results, and its plain arguments."""
    found: list[Any] = []
    map_aggregate((node.args, node.kwargs), found.append)
    values = [each for given in (node, *found) for each in results(given)]
    return [size for each in values for size in (each.shape if isinstance(each, torch.Tensor) else [each])]


def _grows_steadily(size: SymInt, lengths: Lengths) -> bool:
    """Otherwise the real size might exceed the size at capacity."""
    expression = size.node.expr
    return expression.is_polynomial(*lengths.scalars) and all(
        expression.diff(symbol).is_nonnegative for symbol in lengths.scalars
    )


def pad(graph: Graph, lengths: Lengths) -> None:
    for node in list(graph.nodes):
        if node.users and lengths.vary(value(node)):  # Whole sizes stand in arguments, not in nodes.
            raise NearMiss("it computes a fraction or a condition from the length")
        if not is_operator(node.target) or is_erased(node) or not any(map(lengths.vary, _sizes_around(node))):
            continue
        rule = (
            _elementwise if packet(node) and has_tag(node, torch.Tag.pointwise) else _RULES.get(packet(node))
        )
        if rule is None:
            raise NearMiss(f"it applies {node.target} to something as long as the sequence")
        if is_tensor(node) and not all(
            _grows_steadily(each, lengths) for each in shape(node) if lengths.vary(each)
        ):
            raise NearMiss("a tensor shrinks as the sequence grows")
        if new := rule(Builder(node), lengths, node):
            replace(node, Builder(node).cast(new, dtype(node)))
