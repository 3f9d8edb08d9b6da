"""The two ways in which a graph gives each *pair* of a token and one of its choices the right expert.

Either the weights are gathered, one matrix a pair. Or the pairs are sorted by expert for a grouped product,
and put back in order afterwards. Each way answers the same questions for `experts.py`.
"""

import dataclasses
import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ..torch_internals import arguments
from .builder import Builder
from .nodes import (
    CAST,
    EXPAND,
    MATMUL,
    PERMUTE,
    RESHAPE,
    NearMiss,
    aten,
    calls,
    constant,
    dtype,
    inputs,
    packet,
    rank,
    same,
    same_shape,
    shape,
    source,
)

_GROUPED_PRODUCTS = ("aten::_grouped_mm", "transformers::grouped_mm_fallback")
_EXACT_DTYPES = (torch.int32, torch.int64, torch.float32, torch.float64)


def unreshaped(node: Any) -> Any:
    return unreshaped(source(node)) if calls(node, RESHAPE) else node


def producer(node: Any, operation: Any, place: int) -> Node | None:
    """The call of `operation` whose result number `place` the node is."""
    is_result = calls(node, operator.getitem) and node.args[1] == place and packet(source(node)) is operation
    return source(node) if is_result else None


def _rows_picked(node: Any) -> tuple[Any, Any]:
    """`table` and `index`, if the node is `table[index]` for a list of numbers."""
    if calls(node, aten.index_select.default) and inputs(node)[1] == 0:
        table, _, index = inputs(node)
    elif calls(node, aten.index.Tensor) and len(inputs(node)[1]) == 1:
        table, (index,) = inputs(node)
    else:
        return None, None
    is_list = index and rank(index) == 1 and dtype(index) in (torch.int32, torch.int64)
    return (table, index) if is_list else (None, None)


def _unclamped(ids: Node, experts: int) -> Node:
    """Without a clamp that changes no expert's number."""
    is_harmless = calls(ids, aten.clamp.default) and inputs(ids)[1] in (None, 0)
    return source(ids) if is_harmless and inputs(ids)[2] in (None, experts - 1) else ids


@dataclasses.dataclass(frozen=True)
class Gathered:
    ids: Node
    experts: int

    def table(self, node: Node) -> Node | None:
        """What the node takes a row of for each pair, by its expert."""
        table, index = _rows_picked(node)
        return table if index is self.ids and same(shape(table)[0], self.experts) else None

    def unmasked(self, node: Node) -> Node:
        return node

    def tokens(self, rows: Node, choices: int, depth: Any) -> Node | None:
        """The tensor whose rows `rows` repeats, once for each choice."""
        repeated = unreshaped(rows)
        if choices == 1:
            return repeated
        if not calls(repeated, EXPAND) or not same_shape(shape(repeated)[-2:], (choices, depth)):
            return None
        once = (*shape(repeated)[:-2], 1, shape(repeated)[-1])
        return source(repeated) if same_shape(shape(source(repeated)), once) else None

    def chosen(self, b: Builder) -> Node:
        """Each pair's expert, as `fxinject::experts` takes it."""
        given = _unclamped(self.ids, self.experts)
        top = producer(unreshaped(given), aten.topk, 1)
        if top and same(shape(source(top))[inputs(top)[2]], self.experts):
            return given
        if calls(self.ids, aten.clamp.default) and inputs(self.ids)[1] == 0:
            return self.ids
        from_end = b.call(aten.add.Tensor, self.ids, self.experts)
        return b.call(aten.where.self, b.call(aten.lt.Scalar, self.ids, 0), from_end, self.ids)


@dataclasses.dataclass(frozen=True)
class Sorted:
    """Pairs whose number is past the last expert's end up outside all groups, and count as zero."""

    sort: Node
    experts: int

    def _is_ids(self, node: Any) -> bool:
        return producer(node, aten.sort, 0) is self.sort

    def _is_order(self, node: Any) -> bool:
        return producer(node, aten.sort, 1) is self.sort

    def table(self, node: Node) -> Node | None:
        table, index = _rows_picked(node)
        is_by_expert = table and self._is_ids(_unclamped(index, self.experts))
        return table if is_by_expert and same(shape(table)[0], self.experts) else None

    def unmasked(self, node: Node) -> Node:
        """Without the zeroing of the pairs that have no expert."""
        if packet(node) is not aten.masked_fill:
            return node
        x, mask, fill = inputs(node)
        test = unreshaped(mask)
        is_by_row = rank(x) == 2 and same_shape(shape(mask), (shape(x)[0], 1))
        is_beyond = calls(test, aten.ge.Scalar) and inputs(test)[1] == self.experts
        return x if is_by_row and is_beyond and self._is_ids(source(test)) and constant(fill) == 0 else node

    def in_given_order(self, node: Node) -> Node | None:
        given, index = _rows_picked(unreshaped(node))
        return given if self._is_order(index) and same(shape(given)[0], shape(index)[0]) else None

    def is_restored_by(self, node: Node, rows: Node) -> bool:
        """Whether the node scatters `rows` by the sort's order, or picks them by its inverse."""
        if calls(node, aten.index_copy.default):
            _, axis, order, given = inputs(node)
            return (
                axis == 0 and self._is_order(order) and given is rows and same_shape(shape(node), shape(rows))
            )
        _, inverse = _rows_picked(node)
        if packet(inverse) is aten.argsort:
            return self._is_order(source(inverse)) and not arguments(inverse)["descending"]
        if not calls(inverse, aten.index_put.default):
            return False
        _, (order, *others), given, accumulates = inputs(inverse)
        numbers = unreshaped(given)
        if others or accumulates or not self._is_order(order) or not calls(numbers, aten.arange.default):
            return False
        return same_shape(shape(numbers), shape(order)) and same_shape(shape(inverse), shape(order))

    def tokens(self, rows: Node, choices: int, depth: Any) -> Node | None:
        tokens, index = _rows_picked(self.unmasked(rows))
        floors = packet(index) is aten.floor_divide or (
            packet(index) is aten.div and arguments(index).get("rounding_mode") in ("floor", "trunc")
        )
        if floors and constant(inputs(index)[1]) == choices:
            index = source(index)
        elif choices != 1:
            return None
        return tokens if self._is_order(index) else None

    def chosen(self, b: Builder) -> Node:
        return source(self.sort)


Pairs = Gathered | Sorted


def _sorted_by(offsets: Any, experts: int) -> Sorted:
    """For `offsets = cumsum(histc(sorted ids))`."""

    def uncast(node: Any) -> Any:
        return uncast(source(node)) if calls(node, CAST) and dtype(node) in _EXACT_DTYPES else node

    total = uncast(offsets)
    counts: Any = uncast(source(total)) if calls(total, aten.cumsum.default) else None
    # With one bin, `histc` would take its range from the data.
    if calls(counts, aten.histc.default) and inputs(counts)[1:] == [experts, 0, experts - 1] and experts > 1:
        sort = producer(uncast(source(counts)), aten.sort, 0)
        is_of_ids = sort and rank(source(sort)) == 1 and dtype(source(sort)) in (torch.int32, torch.int64)
        if sort and is_of_ids and not arguments(sort)["descending"]:
            return Sorted(sort, experts)
    raise NearMiss("its groups are not the counts of sorted expert numbers")


class Product(NamedTuple):
    """Each pair's row times its expert's matrix."""

    rows: Node
    """[pairs, depth], give or take an axis of size 1."""
    weight: Node
    is_transposed: bool
    """Whether the weight is [experts, depth, width], and not [experts, width, depth]."""
    pairs: Pairs


def _is_grouped(node: Node) -> bool:
    return packet(node) is not None and node.target.name() in _GROUPED_PRODUCTS  # type: ignore[union-attr]


def _gathered_product(node: Node) -> Product | None:
    if not calls(node, MATMUL) or any(rank(each) != 3 for each in inputs(node)):
        return None
    for is_right, (matrices, rows) in enumerate((inputs(node), inputs(node)[::-1])):
        is_turned = calls(matrices, PERMUTE) and inputs(matrices)[1] == [0, 2, 1]
        weight, ids = _rows_picked(source(matrices) if is_turned else matrices)
        is_one_row = same(shape(rows)[2 - is_right], 1) and same(shape(rows)[0], shape(matrices)[0])
        if weight and is_one_row and isinstance(experts := shape(weight)[0], int):
            return Product(rows, weight, bool(is_right) != is_turned, Gathered(ids, experts))
    return None


def is_product(node: Node) -> bool:
    return _is_grouped(node) or _gathered_product(node) is not None


def product_of(node: Node) -> Product | None:
    if not _is_grouped(node):
        return _gathered_product(node)
    rows, weight, offsets, *extras = inputs(node)
    if any(extras) or (rank(rows), rank(weight)) != (2, 3) or not isinstance(shape(weight)[0], int):
        raise NearMiss("its grouped product is not one of rows with a fixed stack of matrices")
    return Product(rows, weight, True, _sorted_by(offsets, shape(weight)[0]))
