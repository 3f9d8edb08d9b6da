"""Views become reshape, permute, slice and expand; joins become cat; copies disappear."""

from typing import Any

import torch
from torch.fx import Node

from ..torch_internals import real_tensors
from .builder import Builder
from .nodes import (
    EXPAND,
    FULL,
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
    return None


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


@respells(aten.stack)
def stack(b: Builder, parts: list[Node], axis: int) -> Node | None:
    sizes = list(shape(b.anchor))
    sizes[axis] = 1
    return _cat(b, [b.reshape(part, sizes) for part in parts], axis)
