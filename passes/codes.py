"""Lets operators read a narrow weight's codes, in place of the matrix that `widen` makes of them."""

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from ..torch_internals import arguments
from ..triton_kernels.experts import experts
from ..triton_kernels.linear import linear
from ..triton_kernels.widen import TILE_ROWS, format_of, widen
from .builder import Builder, just_after, replace
from .cleanup import erase_if_dead
from .nodes import (
    CAST,
    EMBEDDING,
    KERNEL_DTYPES,
    PERMUTE,
    SLICE,
    VIEWS,
    aten,
    calls,
    calls_of,
    count,
    dtype,
    inputs,
    rank,
    shape,
    source,
    value,
)


class View(NamedTuple):
    """A block of a matrix or of each matrix in a stack, perhaps transposed and cast."""

    base: Node
    is_transposed: bool
    rows: range
    columns: range
    is_cast: bool = False

    def suits(self, kind: str) -> bool:
        """Whether it is a run of whole rows of codes, were those stored in its own orientation."""
        has_whole_rows = len(self.columns) == shape(self.base)[-2 if self.is_transposed else -1]
        is_aligned = kind != "int4" or self.rows.start % TILE_ROWS == 0
        return has_whole_rows and bool(self.rows) and is_aligned and not (kind == "lossless" and self.is_cast)


def view_of(node: Node) -> View | None:
    if rank(node) < 2 or not all(isinstance(size, int) for size in shape(node)):
        return None
    if not calls(node, CAST, PERMUTE, SLICE):
        return View(node, False, range(shape(node)[-2]), range(shape(node)[-1]))
    if not (view := view_of(source(node))):
        return None
    if calls(node, CAST):
        is_plain = {dtype(node), dtype(source(node))} <= {*KERNEL_DTYPES} and not view.is_cast
        return view._replace(is_cast=True) if is_plain else None
    if calls(node, PERMUTE):
        is_swap = list(inputs(node)[1]) in ([1, 0], [0, 2, 1])
        return (
            View(view.base, not view.is_transposed, view.columns, view.rows, view.is_cast)
            if is_swap
            else None
        )
    _, axis, start, stop, step = inputs(node)
    if step != 1 or axis < rank(node) - 2 or not all(isinstance(each, int | None) for each in (start, stop)):
        return None
    if axis == rank(node) - 1:
        return view._replace(columns=view.columns[start:stop])
    return view._replace(rows=view.rows[start:stop])


def products(graph: Graph) -> list[Node]:
    return [*calls_of(graph, linear), *calls_of(graph, experts)]


def weights_of(product: Node) -> list[Node]:
    given = arguments(product)
    return given["weights"] if product.target is linear else [*given["ups"], given["down"]]


def widening_behind(node: Node) -> Node | None:
    return source(node) if node.target is operator.getitem and calls(source(node), widen) else None


def layout_of(codes: Node, scales: Node) -> tuple[Any, ...]:
    """What the narrow weights of one linear must have in common."""
    return dtype(codes), shape(codes)[1:], dtype(scales), shape(scales)[:-2], shape(scales)[-1]


def _narrow_form(weight: Node) -> tuple[Node, Node, range] | None:
    """The codes and scales of which `weight` is some rows."""
    view = view_of(weight)
    if not view or view.is_transposed or not (widening := widening_behind(view.base)):
        return None
    codes, scales = inputs(widening)[:2]
    return (codes, scales, view.rows) if view.suits(format_of(value(codes), value(scales))) else None


def rows_of(codes: Node, scales: Node, rows: range, axis: int) -> tuple[Node, Node]:
    """They stand as early as views of whole weights do, so that siblings can merge."""
    b, tile = just_after(codes, scales), TILE_ROWS if format_of(value(codes), value(scales)) == "int4" else 1
    if len(rows) == shape(scales)[-2]:
        return codes, scales
    tiles = b.slice(codes, axis, rows.start // tile, -(-rows.stop // tile))
    return tiles, b.slice(scales, -2, rows.start, rows.stop)


def _fold(product: Node) -> None:
    weights = weights_of(product)
    forms = list(filter(None, map(_narrow_form, weights)))
    # The two halves of an expert differ in depth.
    kinds = {format_of(value(codes), value(scales)) for codes, scales, _ in forms}
    layouts = {layout_of(*form[:2]) for form in forms} if product.target is linear else kinds
    if len(forms) < len(weights) or len(layouts) > 1:
        return
    codes, scales = map(list, zip(*(rows_of(*form, rank(weights[0]) - 2) for form in forms), strict=True))
    if product.target is linear:
        changes: dict[str, Any] = {"weights": codes, "wide": dtype(weights[0])}
    else:
        changes = {"ups": codes[:-1], "down": codes[-1]}
    product.args = tuple((arguments(product) | changes | {"scales": scales}).values())
    for weight in weights:
        erase_if_dead(weight)


def _sink(node: Node) -> None:
    """A matrix that has to be made then lives no longer than it must."""
    for user in list(node.users):
        if calls(user, operator.getitem, CAST, *VIEWS):
            _sink(user)
    if node.users:
        min(node.users).prepend(node)


def fold(graph: Graph) -> None:
    for product in products(graph) if calls_of(graph, widen) else ():
        _fold(product)
    for widening in calls_of(graph, widen):
        _sink(widening)


def fold_lookups(graph: Graph) -> None:
    """This waits until a step is padded, whose ids could not be laid in one row before."""
    for node in calls_of(graph, EMBEDDING):
        table, ids = inputs(node)[:2]
        if not calls(node, EMBEDDING) or not (widening := widening_behind(table)):
            continue
        b, (codes, scales, _, depth, wide), height = Builder(node), inputs(widening), shape(table)[0]
        # A lookup in a table of the rows' own numbers checks the ids as eager does.
        numbers = b.call(aten.arange.default, height, dtype=torch.int64, device=value(table).device)
        checked = b.call(EMBEDDING, b.reshape(numbers, (height, 1)), ids)
        (rows,) = b.fused(widen, codes, scales, b.reshape(checked, [count(shape(ids))]), depth, wide)
        replace(node, b.reshape(rows, shape(node)))
