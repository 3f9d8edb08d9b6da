"""Recognises rotary embedding by working out, lane by lane, what a tensor's last axis holds.

Each lane must come to `x[i] * cos[j] -+ x[partner of i] * sin[j]`, or to `x[i]` past the rotated part.
Which slices, negations, stacks and cats the model used to get there does not matter.
"""

import math
from collections.abc import Iterator
from itertools import permutations, product
from typing import NamedTuple

import numpy as np
import torch
from torch.fx import Graph, Node

from ..triton_kernels.rotary import rotary
from .builder import Builder, replace
from .nodes import (
    CAST,
    CAT,
    EXPAND,
    KERNEL_DTYPES,
    RESHAPE,
    SLICE,
    NearMiss,
    aten,
    calls,
    dtype,
    inputs,
    is_tensor,
    is_widening,
    packet,
    rank,
    require_kernel_dtype,
    same_shape,
    shape,
    source,
)

_MOST_LANES = 4096


class _Lane(NamedTuple):
    """One entry of a tensor that has been flattened behind the leading axes."""

    tensor: Node
    leading: int
    position: int


class _Term(NamedTuple):
    sign: int
    factors: tuple[_Lane, ...]


class _NotLanewise(Exception):
    pass


# An array with a list of terms, their sum, for each position behind the leading axes.
_Sums = np.ndarray
_negated = np.frompyfunc(lambda terms: [_Term(-term.sign, term.factors) for term in terms], 1, 1)
_multiplied = np.frompyfunc(
    lambda left, right: [_Term(a.sign * b.sign, a.factors + b.factors) for a in left for b in right], 2, 1
)


def _trailing(node: Node, leading: int) -> tuple[int, ...]:
    sizes = shape(node)[leading:]
    if (
        leading < 0
        or not sizes
        or not all(isinstance(size, int) for size in sizes)
        or not 0 < math.prod(sizes) <= _MOST_LANES
    ):
        raise _NotLanewise
    return sizes


def _lanes(node: Node, leading: int, arithmetic: bool) -> _Sums:
    """With `arithmetic`, follows sums and products; below a product or a slice, only rearrangements."""
    sizes = _trailing(node, leading)
    if (is_widening(node) or (arithmetic and calls(node, CAST))) and dtype(source(node)) in KERNEL_DTYPES:
        return _lanes(source(node), leading, arithmetic)
    if packet(node) is aten.neg or (packet(node) is aten.mul and inputs(node)[1] == -1):
        return _negated(_lanes(source(node), leading, arithmetic))
    if calls(node, CAT) and inputs(node)[1] >= leading:
        parts, axis = inputs(node)
        return np.concatenate([_lanes(part, leading, arithmetic) for part in parts], axis - leading)
    if (
        calls(node, SLICE)
        and inputs(node)[1] >= leading
        and all(isinstance(each, int | None) for each in node.args[2:])
    ):
        whole, axis, *bounds = inputs(node)
        return _lanes(whole, leading, False)[(slice(None),) * (axis - leading) + (slice(*bounds),)]
    is_rearranged = calls(node, RESHAPE, EXPAND) and rank(source(node)) > leading
    if is_rearranged and same_shape(shape(source(node))[:leading], shape(node)[:leading]):
        inner = _lanes(source(node), leading, arithmetic)
        return inner.reshape(sizes) if calls(node, RESHAPE) else np.broadcast_to(inner, sizes)
    if arithmetic and packet(node) in (aten.add, aten.sub, aten.mul) and all(map(is_tensor, node.args[:2])):
        left, right, *alpha = inputs(node)
        if alpha in ([], [1]):
            is_sum = packet(node) is not aten.mul
            a, b = (_lanes(each, rank(each) - len(sizes), is_sum) for each in (left, right))
            return _multiplied(a, b) if not is_sum else a + (b if packet(node) is aten.add else _negated(b))
    lanes = np.frompyfunc(lambda position: [_Term(1, (_Lane(node, leading, position),))], 1, 1)
    return lanes(np.arange(math.prod(sizes)).reshape(sizes))


class _Rotation(NamedTuple):
    """The first lanes of the rotated tensor and of its tables."""

    x: _Lane
    cos: _Lane
    sin: _Lane
    width: int
    interleaved: bool
    entries: int
    step: int
    """From one entry of a table to the next: 2 where cosines and sines alternate in one tensor."""
    direction: int
    regroups: bool
    """Whether pairs come in as neighbours and go out as halves."""


def _after(lane: _Lane, offset: int) -> _Lane:
    return lane._replace(position=lane.position + offset)


def _expected(rotation: _Rotation, lane: int) -> set[tuple[int, frozenset[_Lane]]]:
    x, cos, sin, width, interleaved, entries, step, direction, regroups = rotation
    if lane >= width:
        return {(1, frozenset([_after(x, lane)]))}
    half = width // 2
    partner, pair = (lane ^ 1, lane // 2) if interleaved else ((lane + half) % width, lane % half)
    entry = step * (lane if entries == width else pair)
    own, other = (2 * pair + each // half if regroups else each for each in (lane, partner))
    return {
        (1, frozenset([_after(x, own), _after(cos, entry)])),
        (-direction if lane < partner else direction, frozenset([_after(x, other), _after(sin, entry)])),
    }


def _guesses(lanes: list[list[_Term]]) -> Iterator[_Rotation]:
    """The rotations that agree with the first lane."""
    width = sum(len(terms) == 2 for terms in lanes)
    if width % 2 or [len(term.factors) for term in lanes[0]] != [2, 2]:
        return
    for straight, turned in permutations(lanes[0]):
        for (x, cos), (partner, sin) in product(permutations(straight.factors), permutations(turned.factors)):
            styles = [(False, False), (True, False), *[(False, True)] * (width == len(lanes))]
            for (interleaved, regroups), entries, step in product(styles, (width, width // 2), (1, 2)):
                if partner == _after(x, 1 if interleaved or regroups else width // 2):
                    yield _Rotation(x, cos, sin, width, interleaved, entries, step, -turned.sign, regroups)


def _match(node: Node) -> _Rotation | None:
    try:
        lanes = list(_lanes(node, rank(node) - 1, arithmetic=True))
    except _NotLanewise:
        return None
    guesses = list(_guesses(lanes))
    for rotation in guesses:
        found = ({(term.sign, frozenset(term.factors)) for term in terms} for terms in lanes)
        agrees = all(terms == _expected(rotation, lane) for lane, terms in enumerate(found))
        holds_all_rows = same_shape(shape(rotation.x.tensor)[: rotation.x.leading], shape(node)[:-1])
        if agrees and holds_all_rows and sum(map(len, lanes)) == len(lanes) + rotation.width:
            return rotation
    if guesses:
        raise NearMiss("its lanes are not paired as halves or as neighbours throughout")
    return None


def _is_product(node: object) -> bool:
    return packet(node) is aten.mul and all(map(is_tensor, inputs(node)))  # type: ignore[arg-type]


def anchors(graph: Graph) -> list[Node]:
    """Sums of two products."""
    return [
        node
        for node in graph.nodes
        if packet(node) in (aten.add, aten.sub) and all(map(_is_product, node.args[:2]))
    ]


def _assemblies(node: Node) -> Iterator[Node]:
    """The nodes that may hold the whole rotated tensor, the furthest first."""
    if len(node.users) == 1 and calls(user := next(iter(node.users)), CAT, RESHAPE, CAST):
        yield from _assemblies(user)
    yield node


def fuse(anchor: Node) -> str | None:
    misses = []
    for node in _assemblies(anchor):
        try:
            if 0 < rank(node) <= 4 and dtype(node) in KERNEL_DTYPES and (rotation := _match(node)):
                _rewrite(node, rotation)
                return "rotary"
        except NearMiss as miss:
            misses.append(miss)
    if misses:
        raise misses[0]
    return None


def _rewrite(node: Node, rotation: _Rotation) -> None:
    b = Builder(node)

    def run_from(lane: _Lane, length: int, step: int = 1) -> Node:
        sizes = shape(lane.tensor)
        flat = b.reshape(lane.tensor, (*sizes[: lane.leading], math.prod(sizes[lane.leading :])))
        return b.with_rank(b.slice(flat, -1, lane.position, lane.position + length * step, step), 4)

    for lane in rotation[:3]:
        require_kernel_dtype(lane.tensor)
    x = run_from(rotation.x, shape(node)[-1])
    if rotation.regroups:
        x = b.reshape(b.transpose(b.reshape(x, (*shape(x)[:3], rotation.width // 2, 2))), shape(x))
    x = b.cast(x, torch.promote_types(dtype(x), dtype(node)))
    cos, sin = (run_from(table, rotation.entries, rotation.step) for table in (rotation.cos, rotation.sin))
    sin = sin if rotation.direction == 1 else b.call(aten.neg.default, sin)
    rotated = b.call(rotary, x, cos, sin, rotation.width, rotation.interleaved)
    replace(node, b.reshape(b.cast(rotated, dtype(node)), shape(node)))
