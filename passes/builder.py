"""Adds nodes to a graph. Views are simplified as they are built, so each chain has one spelling."""

import operator
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from .cleanup import erase_if_dead
from .nodes import (
    CAST,
    CAT,
    EXPAND,
    FULL,
    PERMUTE,
    RESHAPE,
    SLICE,
    Size,
    calls,
    count,
    dtype,
    inputs,
    is_pinned,
    is_widening,
    rank,
    same,
    same_shape,
    shape,
    source,
    value,
)


class Builder:
    """Builds just before `anchor`, whose source line the new nodes take."""

    def __init__(self, anchor: Node) -> None:
        self.anchor = anchor

    def call(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        fake_args, fake_kwargs = map_arg((args, kwargs), value)
        result = target(*fake_args, **fake_kwargs)
        with self.anchor.graph.inserting_before(self.anchor):
            node = self.anchor.graph.call_function(target)
        # Set afterwards, since newer PyTorch warns of the plain symbolic sizes that `sizes.py` resolves.
        node.args, node.kwargs = args, kwargs
        node.meta.update(val=result, stack_trace=self.anchor.meta.get("stack_trace"))
        return node

    def fused(self, target: Any, *args: Any, **kwargs: Any) -> list[Node]:
        """Calls an operator that returns a list."""
        node = self.call(target, *args, **kwargs)
        return [self.call(operator.getitem, node, index) for index in range(len(value(node)))]

    def full(self, sizes: Sequence[Size], number: Any, like: Any) -> Node:
        return self.call(FULL, list(sizes), number, dtype=value(like).dtype, device=value(like).device)

    def reshape(self, x: Node, sizes: Sequence[Size]) -> Node:
        while calls(x, RESHAPE) and not same_shape(shape(x), sizes):
            x = source(x)
        return x if same_shape(shape(x), sizes) else self.call(RESHAPE, x, list(sizes))

    def permute(self, x: Node, order: Sequence[int]) -> Node:
        order = [axis % len(order) for axis in order]
        if calls(x, PERMUTE):
            x, inner = inputs(x)
            order = [inner[axis] for axis in order]
        return x if order == sorted(order) else self.call(PERMUTE, x, order)

    def transpose(self, x: Node, first: int = -2, second: int = -1) -> Node:
        order = list(range(rank(x)))
        if order:
            order[first], order[second] = order[second], order[first]
        return self.permute(x, order)

    def slice(self, x: Node, axis: int, start: Any, stop: Any, step: Any = 1) -> Node:
        if part := part_of_cat(x, axis, start, stop, step):
            return part
        sliced = self.call(SLICE, x, axis % rank(x), 0 if start is None else start, stop, step)
        return x if same_shape(shape(sliced), shape(x)) else sliced

    def expand(self, x: Node, sizes: Sequence[Size]) -> Node:
        x = self.with_rank(x, len(sizes))
        return x if same_shape(shape(x), sizes) else self.call(EXPAND, x, list(sizes))

    def cast(self, x: Node, to: torch.dtype) -> Node:
        x = source(x) if is_widening(x) and dtype(x) != to else x
        return x if dtype(x) == to else self.call(CAST, x, to)

    def cat(self, parts: Sequence[Node], axis: int) -> Node:
        return self.call(CAT, list(parts), axis % rank(parts[0]))

    def with_rank(self, x: Node, axes: int) -> Node:
        return self.reshape(x, (1,) * (axes - rank(x)) + shape(x))

    def rows(self, x: Node) -> Node:
        """`x` as a matrix with the same last axis."""
        return self.reshape(x, (count(shape(x)[:-1]), shape(x)[-1]))

    def regroup(self, x: Node, old: Sequence[Size], new: Sequence[Size]) -> Node:
        """Follows a reshape from `old` to `new` with an `x` that broadcasts to `old`.

        Axes that `x` repeats along stay unexpanded wherever the reshape does not merge them with others.
        """
        x = self.with_rank(x, len(old))
        expanded = list(shape(x))
        reshaped: list[Size] = []
        for before, after in matching_runs(old, new):
            if all(same(size, 1) for size in expanded[before]):
                reshaped += [1] * len(new[after])
            else:
                expanded[before] = old[before]
                reshaped += new[after]
        return self.reshape(self.expand(x, expanded), reshaped)


def just_after(*nodes: Node) -> Builder:
    """Builds as early as these nodes are all there."""
    after = max(nodes).next
    while after.op == "placeholder":
        after = after.next
    return Builder(after)


def part_of_cat(x: Node, axis: int, *bounds: Any) -> Node | None:
    """The part that a slice takes out of a cat again."""
    if not calls(x, CAT) or inputs(x)[1] != axis % rank(x):
        return None
    sizes = [shape(part)[axis] for part in source(x)]
    if not all(isinstance(each, int | None) for each in (*sizes, *bounds)):
        return None
    runs = map(range, accumulate(sizes, initial=0), accumulate(sizes))
    wanted = range(sum(sizes))[slice(*bounds)]
    return next((part for part, run in zip(source(x), runs, strict=True) if run and run == wanted), None)


def matching_runs(old: Sequence[Size], new: Sequence[Size]) -> list[tuple[slice, slice]]:
    """Cuts two shapes of one tensor into the shortest runs of axes that hold the same elements."""
    runs, old_start, new_start = [], 0, 0
    for old_end in range(1, len(old)):
        elements = count(old[old_start:old_end])
        for new_end in range(new_start, len(new) + 1):
            if same(elements, count(new[new_start:new_end])):
                runs.append((slice(old_start, old_end), slice(new_start, new_end)))
                old_start, new_start = old_end, new_end
                break
    return [*runs, (slice(old_start, None), slice(new_start, None))]


def replace(old: Node, new: Node) -> None:
    """Makes all users of `old` read `new`, and drops what only `old` needed. Views move down if they must."""
    old.replace_all_uses_with(new)
    _sink_users(new)
    erase_if_dead(old)


def _sink_users(node: Node) -> None:
    for user in list(node.users):
        if user < node:
            node.append(user)
            _sink_users(user)


def hoist(graph: Graph, may_move: Callable[[Node], bool]) -> None:
    """Moves to the front, in order, each such node that needs only inputs and other nodes that have moved."""
    placeholders = graph.find_nodes(op="placeholder")
    early, last = {node for node in placeholders if not is_pinned(node)}, max(placeholders, default=None)
    for node in list(graph.nodes):
        if last and may_move(node) and early.issuperset(node.all_input_nodes):
            last.append(node)
            early.add(last := node)
