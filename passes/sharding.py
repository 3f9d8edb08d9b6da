"""Turns a graph of whole tensors into one rank's graph, with the collectives that it needs.

Splits flow forward from the inputs. An operation runs on parts where `split_rules.py` allows it, a product or
a sum over a split axis is followed by an all-reduce, and anything else gets its inputs gathered.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from ..torch_internals import arguments
from ..triton_kernels.cache import growing_strides
from ..triton_kernels.experts import experts
from . import splits
from .builder import Builder
from .cleanup import clean_up
from .collectives import fix_order, gathered, merge_sums, selected, summed
from .elementwise import is_elementwise
from .nodes import (
    CAT,
    EMBEDDING,
    EXPAND,
    LINEAR,
    MATMUL,
    RESHAPE,
    SLICE,
    NearMiss,
    aten,
    calls,
    consumers,
    dtype,
    inputs,
    is_pinned,
    rank,
    same,
    shape,
    source,
    value,
)
from .routing import routers
from .split_plan import Planner, input_behind
from .split_rules import (
    SUMS,
    experts_needs,
    gives,
    is_attention,
    is_fixed_slice,
    is_matrix_product,
    needs,
    result_shape,
)
from .splits import Share, Split, fixed

HEADS = 1
"""The axis along which a cache is split."""

Note = Callable[[Node, str], None]
"""Reports a place where the split costs more than it should, and why."""


@dataclasses.dataclass
class Sharding:
    """The new graph takes this rank's part of each input. Only its caches come back in parts."""

    team: str
    rank: int
    ranks: int
    inputs: list[Split | None]
    """None for a weight that no graph has read yet. The pass fills those in."""
    caches: dict[int, Share] = dataclasses.field(default_factory=dict)
    """The heads of each result that is split, by its place."""

    def __call__(self, graph: Graph, note: Note) -> list[Node]:
        """Returns the collectives."""
        placeholders = list(graph.find_nodes(op="placeholder"))
        self._choose(graph, placeholders, note)
        rewriter = _Rewriter(self, note)
        first = Builder(placeholders[-1].next) if placeholders else None
        for node, split in zip(placeholders, self.inputs, strict=True):
            if first and split:
                rewriter.split_input(first, node, split)
        for node in list(graph.nodes):
            if node.op == "output":
                self.caches = rewriter.finish(node)
            else:
                rewriter.visit(node)
        clean_up(graph)
        merge_sums(graph)
        clean_up(graph)
        return fix_order(graph)

    def _choose(self, graph: Graph, placeholders: list[Node], note: Note) -> None:
        planner = Planner(graph, self.ranks)
        plan = planner.plan() if None in self.inputs else {}
        choosing = routers(graph)
        for place, node in enumerate(placeholders):
            if self.inputs[place] is None:
                self.inputs[place] = {} if is_pinned(node) else splits.normal(plan.get(node, {}), shape(node))
                if not self.inputs[place] and rank(node) > 1 and (reader := _reader(node, choosing)):
                    note(reader, f"a weight stays whole on every rank: {planner.reason_against(reader)}")

    def held_like(self, whole: Tensor, split: Split) -> Tensor:
        """This rank's part of a fake tensor: dense, unless the whole lies as a growing cache does."""
        sizes = tuple(splits.held_shape(whole.shape, split, self.rank))
        if whole.ndim == 4 and not same(whole.stride(2), whole.shape[3]):
            return whole.new_empty_strided(sizes, growing_strides(sizes))
        return whole.new_empty(sizes)


def _reader(weight: Node, choosing: set[Node]) -> Node | None:
    """What multiplies by a weight. Tables, gains, routers and single rows that stay whole are no news."""
    pending = list(weight.users)
    while pending:
        node = pending.pop()
        if input_behind(node) is weight:
            pending += node.users
        elif node in choosing or (calls(node, LINEAR) and same(shape(node)[-1], 1)):
            continue
        elif calls(node, LINEAR) or (
            rank(weight) > 2 and node.op == "call_function" and not is_elementwise(node)
        ):
            return node
    return None


def _is_cache(node: Node) -> bool:
    """Whether the node is keys or values that attention has extended or been given, or their end."""
    if calls(node, SLICE) and inputs(node)[1] == 2:
        return _is_cache(source(node))
    is_held = (calls(node, CAT) and inputs(node)[1] == 2) or calls(node, aten.alias.default)
    return is_held and any(is_attention(each) or calls(each, MATMUL) for each in consumers(node))


class _Rewriter:
    """Builds a twin on parts beside each split node. The old nodes keep their whole shapes to the end."""

    def __init__(self, sharding: Sharding, note: Note) -> None:
        self._sharding, self._note = sharding, note
        self._rank, self._ranks, self._team = sharding.rank, sharding.ranks, sharding.team
        self._held: dict[Node, Split] = {}
        self._parts: dict[Node, Node] = {}
        self._wholes: dict[Node, Node] = {}

    def split_input(self, b: Builder, node: Node, split: Split) -> None:
        if is_pinned(node):
            raise NearMiss("it writes to a weight or a cache that is split over the ranks")
        users, whole = list(node.users), b.call(aten.alias.default, node)
        for user in users:
            user.replace_input_with(node, whole)
        node.meta["val"] = self._sharding.held_like(value(node), split)
        self._held[whole], self._parts[whole] = split, node

    def _whole(self, b: Builder, x: Node) -> Node:
        if x in self._held and x not in self._wholes:
            self._wholes[x] = gathered(b, self._parts[x], self._held[x], shape(x), self._team)
        return self._wholes.get(x, x)

    def _part(self, b: Builder, x: Node, wanted: Split) -> Node:
        held, part = self._held.get(x, {}), self._parts.get(x, x)
        if not splits.contains(held, wanted):
            self._note(
                b.anchor, f"{b.anchor.target} gathers a tensor that is split in another way than it needs"
            )
            held, part = {}, self._whole(b, x)
        for axis, share in wanted.items():
            runs = share[self._rank]
            if share != held.get(axis):
                part = selected(
                    b, part, axis, splits.within(runs, held[axis][self._rank]) if axis in held else runs
                )
        return part

    def visit(self, node: Node) -> None:
        if self._held.keys().isdisjoint(node.all_input_nodes):
            return
        b = Builder(node)
        try:
            part, split = self._across_ranks(b, node) or self._on_parts(b, node)
        except NearMiss as miss:
            self._note(node, f"a tensor is gathered: {miss}")
            node.args, node.kwargs = map_arg((node.args, node.kwargs), lambda each: self._whole(b, each))
            return
        if split:
            self._held[node], self._parts[node] = split, part
        else:
            node.replace_all_uses_with(part)

    def _on_parts(self, b: Builder, node: Node) -> tuple[Node, Split]:
        split = gives(node, self._held, self._ranks)
        parts = {
            each: self._part(b, each, wanted) for each, wanted in needs(node, split, self._ranks).items()
        }
        if is_fixed_slice(node):
            return parts[source(node)], split
        if calls(node, RESHAPE, EXPAND):
            rebuild = b.reshape if calls(node, RESHAPE) else b.expand
            return rebuild(
                parts[source(node)], splits.held_shape(result_shape(node), split, self._rank)
            ), split
        args, kwargs = map_arg((node.args, node.kwargs), lambda each: parts.get(each, each))
        return b.call(node.target, *args, **kwargs), split

    def _partition(self, x: Node, axis: int) -> Share | None:
        """The share of a tensor that is split along this axis alone, with no index on two ranks."""
        split = self._held.get(x, {})
        return (
            split[axis]
            if split.keys() == {axis} and splits.is_partition(split[axis], shape(x)[axis])
            else None
        )

    def _across_ranks(self, b: Builder, node: Node) -> tuple[Node, Split] | None:
        """The operations that may reduce over a split axis."""
        if is_matrix_product(node):
            return self._linear(b, node)
        if calls(node, experts) and (share := self._partition(arguments(node)["down"], 2)):
            return self._experts(b, node, share), {}
        if calls(node, EMBEDDING) and (share := self._partition(source(node), 0)):
            return self._embedding(b, node, share), {}
        return self._sum(b, node) if calls(node, *SUMS) else None

    def _linear(self, b: Builder, node: Node) -> tuple[Node, Split]:
        x, weight, bias = inputs(node)
        last = rank(x) - 1
        if share := self._partition(weight, 1):
            partial = b.call(LINEAR, self._part(b, x, {last: share}), self._parts[weight])
            return summed(b, partial, [self._part(b, bias, {})] if bias else [], self._team), {}
        rows = {0: share} if (share := self._held.get(weight, {}).get(0)) else {}
        others = {} if rows else {axis: each for axis, each in self._held.get(x, {}).items() if axis != last}
        parts = self._part(b, x, others), self._part(b, weight, rows), bias and self._part(b, bias, rows)
        return b.call(LINEAR, *parts), {last: rows[0]} if rows else others

    def _experts(self, b: Builder, node: Node, share: Share) -> Node:
        """Every rank routes alike, so the weighted sums of their parts add up. One of them adds the bias."""
        wanted = experts_needs(node, share)
        given = arguments(node) | ({"down_bias": None} if self._rank else {})
        parts: Any = map_arg(tuple(given.values()), lambda each: self._part(b, each, wanted.get(each, {})))
        return source(summed(b, b.fused(experts, *parts)[0], [], self._team))

    def _embedding(self, b: Builder, node: Node, share: Share) -> Node:
        table, ids = inputs(node)[:2]
        if any(len(runs) != 1 for runs in share):
            raise NearMiss("a rank's rows of the table do not lie together")
        ids, (own,), rows = self._part(b, ids, {}), share[self._rank], fixed(shape(table)[0])

        def is_within(start: int, stop: int) -> Node:
            bounds = b.call(aten.ge.Scalar, ids, start), b.call(aten.lt.Scalar, ids, stop)
            return b.call(aten.logical_and.default, *bounds)

        # An id outside the whole table must fail as in eager, and on every rank.
        elsewhere = b.call(aten.where.self, is_within(0, rows), b.full((), 0, ids), b.full((), rows, ids))
        is_own = is_within(own.start, own.stop)
        index = b.call(aten.where.self, is_own, b.call(aten.sub.Tensor, ids, own.start), elsewhere)
        found = b.call(EMBEDDING, self._parts[table], index)
        is_own = b.reshape(is_own, (*shape(ids), 1))
        return summed(b, b.call(aten.where.self, is_own, found, b.full((), 0, found)), [], self._team)

    def _sum(self, b: Builder, node: Node) -> tuple[Node, Split] | None:
        """As a norm across heads takes."""
        x, given = source(node), arguments(node)
        axes = [axis % rank(x) for axis in given["dim"] or ()]
        if (
            len(axes) != 1
            or not self._partition(x, axes[0])
            or not dtype(x).is_floating_point
            or not rank(node)
        ):
            return None
        self._note(
            node, "a sum across the ranks, as in a norm over all heads, takes an all-reduce of its own"
        )
        wide = torch.promote_types(dtype(node), torch.float32)
        total = summed(b, b.call(SUMS[0], self._parts[x], axes, given["keepdim"], dtype=wide), [], self._team)
        if node.target is not SUMS[0]:
            total = b.call(aten.div.Tensor, total, shape(x)[axes[0]])
        return b.cast(total, dtype(node)), {}

    def finish(self, output: Node) -> dict[int, Share]:
        b, results = Builder(output), list(source(output))
        caches = {}
        for place, each in enumerate(results):
            if isinstance(each, Node) and (split := self._held.get(each)):
                if split.keys() == {HEADS} and rank(each) == 4 and _is_cache(each):
                    caches[place], results[place] = split[HEADS], self._parts[each]
                else:
                    results[place] = self._whole(b, each)
        output.args = (tuple(results),)
        return caches
