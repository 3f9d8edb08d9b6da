"""Views become reshape, permute, slice and expand; joins become cat; copies disappear."""

from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..torch_internals import real_tensors
from .builder import Builder, part_of_cat
from .nodes import (
    EXPAND,
    FULL,
    RESHAPE,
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
    value,
)
from .respell_constants import rounded_to
from .respelling import respells


@respells(aten.alias, aten.detach, aten.clone, aten.contiguous)
def _identity(b: Builder, x: Node, *_: Any) -> Node | None:
    return None if value(x).is_conj() or value(x).is_neg() else x


@respells(aten.view, aten.view_as, aten.reshape, aten.reshape_as, aten._unsafe_view)
@respells(aten.flatten, aten.unflatten, aten.squeeze, aten.unsqueeze)
def _reshape(b: Builder, x: Node, *_: Any) -> Node | None:
    return None if b.anchor.target is aten.view.dtype else b.reshape(x, shape(b.anchor))


@respells(aten.permute)
def _permute(b: Builder, x: Node, order: list[int]) -> Node:
    return b.permute(x, order)


@respells(aten.transpose, aten.swapaxes, aten.swapdims, aten.mT)
def _transpose(b: Builder, x: Node, *axes: int) -> Node:
    return b.transpose(x, *axes)


@respells(aten.t, aten.numpy_T)
def _reverse_axes(b: Builder, x: Node) -> Node:
    return b.permute(x, range(rank(x))[::-1])


@respells(aten.movedim, aten.moveaxis)
def _move_axes(b: Builder, x: Node, old: Any, new: Any) -> Node:
    with real_tensors():
        numbered = torch.empty(tuple(range(rank(x))), device="meta")
        order = numbered.movedim(old, new).shape if rank(x) else ()
    return b.permute(x, order)


@respells(aten.expand, aten.expand_as, aten.broadcast_to)
def _expand(b: Builder, x: Node, *_: Any) -> Node:
    if calls(x, FULL):
        return b.full(shape(b.anchor), inputs(x)[1], b.anchor)
    return b.expand(source(x) if calls(x, EXPAND) else x, shape(b.anchor))


@respells(aten.slice)
def _slice(b: Builder, x: Node, axis: int, start: Any, stop: Any, step: Any) -> Node | None:
    if same_shape(shape(x), shape(b.anchor)):
        return x
    b.anchor.args, b.anchor.kwargs = (x, axis % rank(x), 0 if start is None else start, stop, step), {}
    return part_of_cat(x, axis, start, stop, step)


@respells(aten.copy)
def _copy(b: Builder, old: Node, new: Node, *_: Any) -> Node | None:
    if value(old).device != value(new).device or rank(new) > rank(old):
        return None
    return b.expand(b.cast(new, dtype(old)), shape(old))


@respells(aten.slice_scatter)
def _with_new_slice(b: Builder, x: Node, new: Node, axis: int, *bounds: Any) -> Node | None:
    if same_shape(shape(new), shape(x)):
        return b.cast(new, dtype(x))
    if not all(isinstance(each, int | None) for each in (shape(x)[axis], *bounds)) or bounds[2] != 1:
        return None
    run = range(shape(x)[axis])[slice(*bounds)]
    return (
        _cat(b, [b.slice(x, axis, 0, run.start), new, b.slice(x, axis, run.stop, None)], axis) if run else x
    )


@respells(aten.narrow)
def _narrow(b: Builder, x: Node, axis: int, start: Any, length: Any) -> Node | None:
    if not isinstance(start, int) or isinstance(length, Node):
        return None
    start = start + shape(x)[axis] if start < 0 else start
    return b.slice(x, axis, start, start + length)


@respells(aten.select)
def _select(b: Builder, x: Node, axis: int, index: Any) -> Node | None:
    if not isinstance(index, int):
        return None
    if calls(x, RESHAPE) and rank(x) > 1 and axis % rank(x) == rank(x) - 2:
        pieces, width = shape(x)[-2:]
        if same_shape(shape(source(x))[-1:], [pieces * width]):  # As a chunk of the last axis is spelt.
            start = (index + pieces if index < 0 else index) * width
            return b.slice(b.reshape(x, (*shape(x)[:-2], pieces * width)), -1, start, start + width)
    return b.reshape(b.slice(x, axis, index, index + 1 or None), shape(b.anchor))


@respells(aten.index)
def _index_by_one_constant(b: Builder, x: Node, indices: list[Node | None]) -> Node | None:
    """`x[..., [i], :]` is a slice."""
    *before, last = indices
    if any(before) or not isinstance(index := constant(last), int) or isinstance(index, bool):
        return None
    in_range = isinstance(size := shape(x)[len(before)], int) and -size <= index < size
    is_single = last is not None and shape(last) == (1,)
    return b.slice(x, len(before), index, index + 1 or None) if is_single and in_range else None


def piece_of_split(b: Builder, whole: Node, index: int) -> Node | None:
    if packet(whole) is aten.unbind:
        x, axis = inputs(whole)
        return _select(b, x, axis, index)
    if packet(whole) in (aten.split, aten.split_with_sizes, aten.chunk):
        x, _, axis = inputs(whole)
        start = sum(piece.shape[axis] for piece in value(whole)[:index])
        return b.slice(x, axis, start, start + shape(b.anchor)[axis])
    return None


@respells(aten.repeat_interleave)
def _repeat_each(b: Builder, x: Node, repeats: Any, axis: Any = None, *_: Any) -> Node | None:
    if not isinstance(repeats, int) or axis is None:
        return None
    before, after = shape(x)[: axis % rank(x) + 1], shape(x)[axis % rank(x) + 1 :]
    repeated = b.expand(b.reshape(x, (*before, 1, *after)), (*before, repeats, *after))
    return b.reshape(repeated, shape(b.anchor))


@respells(aten.cat, aten.concat, aten.concatenate)
def _cat(b: Builder, parts: list[Node], axis: int) -> Node | None:
    """A cat of one part stays: it is how a cache begins."""
    kept = [part for part in parts if rank(part) == rank(b.anchor) and not same(shape(part)[axis], 0)]
    return b.cat([b.cast(part, dtype(b.anchor)) for part in kept], axis) if kept else None


@respells(aten.pad)
def _pad(b: Builder, x: Node, widths: list[Any], mode: str, number: Any) -> Node | None:
    if (
        mode != "constant"
        or b.anchor.all_input_nodes != [x]
        or not all(statically_known_true(w >= 0) for w in widths)
    ):
        return None
    for place, width in enumerate(widths):
        if not same(width, 0):
            axis = rank(x) - 1 - place // 2
            margin = b.full(
                (*shape(x)[:axis], width, *shape(x)[axis + 1 :]), rounded_to(number or 0, dtype(x)), x
            )
            x = b.cat([x, margin] if place % 2 else [margin, x], axis)
    return x


@respells(aten.stack)
def stack(b: Builder, parts: list[Node], axis: int) -> Node | None:
    sizes = list(shape(b.anchor))
    sizes[axis] = 1
    return _cat(b, [b.reshape(part, sizes) for part in parts], axis)
