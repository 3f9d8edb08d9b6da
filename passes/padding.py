"""Makes a graph that was traced for a growing length run at one fixed capacity.

The graph is evaluated with the capacity in place of the length, so tensors have *padded* axes. What each
operation must keep true is that the leading part of such an axis holds the real values; the rest may hold
anything. Where a length is used as a number, as in `arange(n, n + 1)`, it is read from the device instead.
An operation for which neither can be shown raises `NearMiss`.
"""

import math
import operator
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, cast

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_aggregate

from ..torch_internals import arguments, is_erased, is_operator
from ..triton_kernels.attention import attention
from ..triton_kernels.attention_step import attention_step
from ..triton_kernels.linear import linear
from ..triton_kernels.norm import norm
from ..triton_kernels.rotary import rotary
from .builder import Builder, matching_runs, replace
from .collectives import COLLECTIVES
from .elementwise import is_elementwise
from .lengths import Lengths, counting, filled, grows_steadily, progression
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
    SOFTMAX,
    VIEWS,
    NearMiss,
    aten,
    calls,
    count,
    dtype,
    has_tag,
    inputs,
    is_tensor,
    packet,
    rank,
    results,
    same,
    same_shape,
    shape,
    source,
    value,
)

_DIVISIONS = (aten.div, aten.floor_divide, aten.remainder, aten.fmod)


def _elementwise(b: Builder, lengths: Lengths, node: Node) -> Node | None:
    if packet(node) in _DIVISIONS and not dtype(node).is_floating_point and is_tensor(by := inputs(node)[1]):
        node.update_arg(1, filled(b, lengths, by, lengths.padded_axes(by), 1))  # A zero would raise.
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
        return b.cast(progression(b, lengths, shape(node)[0], start, step), dtype(node))
    return None


def _reshape(b: Builder, lengths: Lengths, node: Node) -> None:
    old, new = shape(source(node)), shape(node)
    if rows := lengths.stacked.get(source(node)):
        old = (*rows, old[-1])
    runs = (run for before, after in matching_runs(old, new) for run in (old[before], new[after]))
    if any(lengths.vary(size) for run in runs for size in _without_ones(run)[1:]):
        inner = next(axis for axis in range(len(old), -1, -1) if lengths.vary(count(old[max(0, axis - 1) :])))
        if (
            len(new) != 2
            or lengths.vary(new[1])
            or not statically_known_true(count(old[inner:]) % new[1] == 0)
        ):
            raise NearMiss("it merges the length into an outer axis")
        lengths.stacked[node] = _without_ones((*old[:inner], count(old[inner:]) // new[1]))


def _without_ones(sizes: Sequence[Any]) -> list[Any]:
    return [size for size in sizes if not same(size, 1)]


def _keep_stacking(lengths: Lengths, node: Node) -> None:
    """The padding of stacked rows lies between real ones, which suits only what treats each row by itself."""
    padded = [
        each
        for each in node.all_input_nodes
        if each in lengths.stacked or any(map(lengths.vary, _sizes_of(each)))
    ]
    rows = [lengths.stacked.get(each, []) for each in padded]
    is_slice_of_columns = calls(node, SLICE) and inputs(node)[1] == 1
    is_by_row = is_elementwise(node) or calls(node, operator.getitem, linear, norm, *COLLECTIVES)
    if not (is_by_row or is_slice_of_columns) or results(node)[0].ndim != 2:
        raise NearMiss(f"it applies {node.target} to the positions of all sequences at once")
    if not all(same_shape(each, rows[0]) for each in rows):
        raise NearMiss("it merges the length into an outer axis")
    lengths.stacked[node] = rows[0]


def _slice(b: Builder, lengths: Lengths, node: Node) -> Node | None:
    x, axis, start, _, step = inputs(node)
    size = shape(x)[axis]
    if not statically_known_true(start >= 0):
        start = size + start
    if not (isinstance(step, int) and statically_known_true(start >= 0)):
        raise NearMiss("it takes a slice whose start depends on the length in more than one way")
    if not lengths.vary(start):
        return None
    index = progression(b, lengths, shape(node)[axis], start, step)
    if lengths.vary(shape(node)[axis]):
        index = b.call(aten.clamp.default, index, None, size - 1)
    return b.call(aten.index_select.default, x, axis, index)


def _cat(b: Builder, lengths: Lengths, node: Node) -> Node | None:
    """Each part must follow the real end of the one before, so indices past that skip its padding."""
    parts, axis = inputs(node)
    sizes, total = [shape(part)[axis] for part in parts], shape(node)[axis]
    if not any(map(lengths.vary, sizes[:-1])):
        return None
    index = counted = counting(b, total, node)
    for size, end in zip(sizes[:-1], accumulate(sizes), strict=False):
        if lengths.vary(size):
            padding = b.call(aten.rsub.Scalar, lengths.on_device(b, size), size)
            is_past = b.call(aten.ge.Tensor, counted, lengths.on_device(b, end))
            index = b.call(aten.add.Tensor, index, b.call(aten.mul.Tensor, is_past, padding))
    index = b.call(aten.clamp.default, index, None, total - 1)
    return b.call(aten.index_select.default, b.cat(parts, axis), axis, index)


def _attention(b: Builder, lengths: Lengths, node: Node) -> None:
    """For keys that are computed from a cache, as in latent attention."""
    given = arguments(node)
    if given["cache"] != "none" or any(lengths.padded_axes(given[name]) not in ([], [2]) for name in "qkv"):
        raise NearMiss("a cache is read outside the attention that extends it")
    if lengths.padded_axes(keys := given["k"]):
        live = b.reshape(lengths.is_live(b, keys, 2), (1, 1, 1, shape(keys)[2]))
        *steps, score = given["score"].split("; ")
        given["operands"] = [*given["operands"], live]
        given["score"] = "; ".join([*steps, f"where(x{len(given['operands'])}, {score}, -inf)"])
        given["v"] = filled(b, lengths, given["v"], [2])  # A weight of zero would not undo a NaN.
        node.args = tuple(given.values())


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
    return filled(b, lengths, index, lengths.padded_axes(index))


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
    node.update_arg(0, filled(b, lengths, x, sorted(summed.intersection(lengths.padded_axes(x)))))


def _along_rows(b: Builder, lengths: Lengths, node: Node) -> None:
    if lengths.vary(shape(source(node))[-1]) or lengths.vary(results(node)[0].shape[-1]):
        raise NearMiss("it multiplies or norms along the length outside a fused attention")


def _matmul(b: Builder, lengths: Lengths, node: Node) -> None:
    left, right = inputs(node)
    if lengths.vary(shape(left)[-1]):
        node.args = (
            filled(b, lengths, left, [rank(left) - 1]),
            filled(b, lengths, right, [max(0, rank(right) - 2)]),
        )


def _lowest_in_padding(b: Builder, lengths: Lengths, x: Node, axis: int) -> Node:
    if not dtype(x).is_floating_point:
        raise NearMiss("it ranks whole numbers along the length")
    return filled(b, lengths, x, [axis % rank(x)] if lengths.vary(shape(x)[axis]) else [], -math.inf)


def _softmax(b: Builder, lengths: Lengths, node: Node) -> None:
    node.update_arg(0, _lowest_in_padding(b, lengths, *inputs(node)[:2]))


def _topk(b: Builder, lengths: Lengths, node: Node) -> None:
    """A stable sort keeps real values of -inf ahead of the padding."""
    x, most, axis, largest, _ = inputs(node)
    if not largest:
        raise NearMiss("it takes the smallest values of something as long as the sequence")
    pair = b.fused(
        aten.sort.stable, _lowest_in_padding(b, lengths, x, axis), stable=True, dim=axis, descending=True
    )
    for user in list(node.users):
        replace(user, b.slice(pair[cast(int, user.args[1])], axis, 0, most))


def _scatter(b: Builder, lengths: Lengths, node: Node) -> None:
    """Of one number. The index's padding repeats its first entry, and so writes nothing new."""
    if node.target is not aten.scatter.value or lengths.vary(inputs(node)[3]):
        raise NearMiss("it scatters a tensor along the length")
    axis, index = inputs(node)[1] % rank(node), inputs(node)[2]
    if lengths.vary(shape(index)[axis]):
        index = b.call(aten.where.self, lengths.is_live(b, index, axis), index, b.slice(index, axis, 0, 1))
    node.update_arg(
        2, filled(b, lengths, index, [each for each in lengths.padded_axes(index) if each != axis])
    )


def _repeat(b: Builder, lengths: Lengths, node: Node) -> None:
    pairs = zip(reversed(shape(source(node))), reversed(inputs(node)[1]), strict=False)
    if any(lengths.vary(size) and not same(times, 1) for size, times in pairs):
        raise NearMiss("it repeats something as long as the sequence")


def _keeps_prefixes(b: Builder, lengths: Lengths, node: Node) -> None:
    pass


_RULES: dict[Any, Callable[[Builder, Lengths, Node], Node | None]] = {
    target.overloadpacket: rule
    for rule, targets in {
        _keeps_prefixes: (
            PERMUTE,
            EXPAND,
            CAST,
            aten.empty.memory_format,
            aten.cumsum.default,
            attention_step,
            *COLLECTIVES,
        ),
        _repeat: (aten.repeat.default,),
        _elementwise: (
            aten.__and__.Tensor,
            aten.__or__.Tensor,
            aten.where.self,
            aten.masked_fill.Tensor,
            aten.floor_divide.default,
        ),
        _along_rows: (LINEAR, linear, norm, rotary),
        _matmul: (MATMUL,),
        _softmax: (SOFTMAX,),
        _topk: (aten.topk.default,),
        _scatter: (aten.scatter.value,),
        _full: (FULL,),
        _arange: (aten.arange.default,),
        _reshape: (RESHAPE,),
        _slice: (SLICE,),
        _cat: (CAT,),
        _attention: (attention,),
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
    return [size for each in (node, *found) for size in _sizes_of(each)]


def _sizes_of(given: Any) -> list[Any]:
    return [
        size for each in results(given) for size in (each.shape if isinstance(each, torch.Tensor) else [each])
    ]


def pad(graph: Graph, lengths: Lengths) -> None:
    for node in list(graph.nodes):
        if node.users and lengths.vary(value(node)):  # Whole sizes stand in arguments, not in nodes.
            raise NearMiss("it computes a fraction or a condition from the length")
        if not calls(node, RESHAPE) and not lengths.stacked.keys().isdisjoint(node.all_input_nodes):
            _keep_stacking(lengths, node)
            if any(map(lengths.vary, node.args)):
                raise NearMiss("it merges the length into an outer axis")
            continue
        if not is_operator(node.target) or is_erased(node) or not any(map(lengths.vary, _sizes_around(node))):
            continue
        rule = (
            _elementwise if packet(node) and has_tag(node, torch.Tag.pointwise) else _RULES.get(packet(node))
        )
        if rule is None:
            raise NearMiss(f"it applies {node.target} to something as long as the sequence")
        if is_tensor(node) and not all(
            grows_steadily(each, lengths) for each in shape(node) if lengths.vary(each)
        ):
            raise NearMiss("a tensor shrinks as the sequence grows")
        if new := rule(Builder(node), lengths, node):
            replace(node, Builder(node).cast(new, dtype(node)))
