"""Removes the writes to memory that the graph itself has made, so that rules can look through them.

A write becomes its out-of-place twin. If it went through views, the whole tensor is rebuilt around the new
part, and later readers take their views from that.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from ..torch_internals import parameter_types, written_arguments
from .builder import Builder
from .mutation import aliased_results, outside_storages, reads_raw_memory, storages, written_storages
from .nodes import (
    CAST,
    PERMUTE,
    RESHAPE,
    aten,
    has_tag,
    inputs,
    is_random,
    is_tensor,
    packet,
    shape,
    source,
    value,
)
from .sizes import data_dependent

_MOST_PARTIAL_WRITES = 8
"""Each costs a copy of the whole tensor."""


def _out_of_place(node: Node) -> Any:
    name = node.target.__name__.partition(".")[0]  # type: ignore[union-attr]
    if is_random(node) or has_tag(node, torch.Tag.inplace_view) or not name.endswith("_"):
        return None
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    overloads = getattr(aten, name, None) if node.target.namespace == "aten" else None  # type: ignore[union-attr]
    twins = (getattr(overloads, each) for each in overloads.overloads()) if overloads else ()
    return next((twin for twin in twins if parameter_types(twin) == parameter_types(node.target)), None)


def _reshaped_back(b: Builder, new: Node, whole: Node, *_: Any) -> Node:
    return b.call(RESHAPE, new, list(shape(whole)))


def _permuted_back(b: Builder, new: Node, whole: Node, order: list[int]) -> Node:
    return b.call(PERMUTE, new, sorted(range(len(order)), key=lambda axis: order[axis] % len(order)))


_PARTIAL: dict[Any, Callable[..., Node]] = {
    aten.slice: lambda b, new, whole, *bounds: b.call(aten.slice_scatter.default, whole, new, *bounds),
    aten.select: lambda b, new, whole, *place: b.call(aten.select_scatter.default, whole, new, *place),
}
_RESHAPES = "view view_as reshape reshape_as _unsafe_view flatten unflatten squeeze unsqueeze"
_RESHAPES += " alias detach contiguous to type_as"
_WAYS_BACK: dict[Any, Callable[..., Node]] = {
    aten.permute: _permuted_back,
    aten.transpose: lambda b, new, whole, *axes: b.call(aten.transpose.int, new, *axes),
    aten.mT: lambda b, new, *_: b.call(aten.mT.default, new),
}
"""Each takes a view's new value and the view's arguments, and gives the viewed tensor's new value."""
_WAYS_BACK |= _PARTIAL | {getattr(aten, name): _reshaped_back for name in _RESHAPES.split()}


class _Memory:
    """One storage, with the nodes that hold it, write it or read it, in the graph's order."""

    def __init__(self, key: int, nodes: list[Node]) -> None:
        self._nodes = nodes
        self._holders = {node for node in nodes if key in storages(node)}
        self._writes = {node for node in nodes if key in written_storages(node)}
        self._base = min(filter(is_tensor, self._holders), default=nodes[0])
        self._now = {self._base: self._base}
        """For some holders, a node with their present value."""

    def _views_behind(self, node: Node) -> list[Node]:
        """From `node` to the base, outermost first. A write's result is the tensor that it wrote."""
        if node is self._base:
            return []
        return [node] * (node not in self._writes) + self._views_behind(source(node))

    def can_do_without_writes(self, most_partial: float) -> bool:
        derived = (node for node in self._holders if node > self._base)
        if any(map(reads_raw_memory, self._nodes)):
            return False
        if not all(
            node.args and source(node) in self._holders and source(node) >= self._base for node in derived
        ):
            return False
        if not all(
            written_arguments(node) == [source(node)] and _out_of_place(node) for node in self._writes
        ):
            return False
        views = [packet(view) for node in self._writes for view in self._views_behind(node)]
        return _WAYS_BACK.keys() >= set(views) and sum(map(_PARTIAL.__contains__, views)) <= most_partial

    def _present(self, holder: Node, reader: Node) -> Node:
        if holder not in self._holders or holder < self._base:
            return holder
        if holder in self._writes:
            return self._present(source(holder), reader)
        if holder not in self._now:
            args, kwargs = self._arguments(holder, reader)
            self._now[holder] = Builder(reader).call(holder.target, *args, **kwargs)
        return self._now[holder]

    def _arguments(self, node: Node, reader: Node) -> Any:
        return map_arg((node.args, node.kwargs), lambda each: self._present(each, reader))

    def _write(self, node: Node, args: Any, kwargs: Any) -> None:
        b, now = Builder(node), {}
        new = b.call(_out_of_place(node), *args, **kwargs)
        if value(new).dtype != value(node).dtype:
            new = b.call(CAST, new, value(node).dtype)
        for view in (*self._views_behind(node), self._base):
            # Its readers were traced with these strides, which `layout.py` restores where they matter.
            new = b.call(aten.alias.default, new)
            now[view], new.meta["val"] = new, value(view)
            if view is not self._base:
                new = _WAYS_BACK[packet(view)](b, new, self._present(source(view), node), *inputs(view)[1:])
        self._now = now

    def remove_writes(self) -> None:
        readers = [node for node in self._nodes if node > self._base]
        for node in readers:
            if node in self._holders and node not in self._writes:
                continue
            args, kwargs = self._arguments(node, node)
            if node in self._writes:
                self._write(node, args, kwargs)
            else:
                node.args, node.kwargs = args, kwargs
        for node in reversed(readers):
            if node in self._holders:
                node.graph.erase_node(node)


def _reached(first: Node, key: int) -> list[Node]:
    found, pending = {first}, [first]
    while pending:
        fresh = pending.pop().users.keys() - found
        found |= fresh
        pending += (node for node in fresh if key in storages(node))
    return sorted(found)


def remove_private_writes(graph: Graph, most_partial: float = _MOST_PARTIAL_WRITES) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.detach_.default):
        node.target = aten.detach.default
    written = dict.fromkeys(key for node in graph.nodes for key in written_storages(node))
    if not written:
        return
    observed = outside_storages(graph) | aliased_results(graph)
    observed = observed.union(*map(storages, data_dependent(graph)))
    makers = {key: node for node in reversed(graph.nodes) for key in storages(node)}
    for key in written:
        if key not in observed and (memory := _Memory(key, _reached(makers[key], key))).can_do_without_writes(
            most_partial
        ):
            memory.remove_writes()
