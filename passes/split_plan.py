"""Chooses how to split the weights. A poor choice costs collectives, but never a wrong result.

A *region* ends in a linear whose input can be computed part by part from other linears: by heads if attention
lies between, and otherwise by columns. What each rank needs for its part is followed back to their rows.
"""

import contextlib
import heapq
from collections import deque
from collections.abc import Collection, Iterator

from torch.fx import Graph, Node

from ..torch_internals import arguments
from ..triton_kernels.experts import experts
from . import splits
from .builder import matching_runs
from .nodes import CAST, EMBEDDING, RESHAPE, VIEWS, NearMiss, calls, inputs, rank, same, shape, source
from .split_rules import (
    experts_needs,
    has_rule,
    head_share,
    is_attention,
    is_matrix_product,
    needs,
    result_shape,
)
from .splits import Share, Split, fixed

_ALIGNMENT = 16
"""Kernels load whole vectors only from rows of such a multiple."""
_MANY_ROWS = 8192
"""A smaller table that no input indexes is one of positions."""


def _even_share(size: int, ranks: int) -> Share:
    if size < ranks:
        raise NearMiss(f"it is {size} wide, for {ranks} ranks")
    unit = _ALIGNMENT if size >= 8 * _ALIGNMENT * ranks else 1
    *counts, last = (unit * count for count in splits.portions(size // unit, ranks))
    return splits.in_order([*counts, last + size % unit])


def input_behind(node: Node) -> Node:
    return input_behind(source(node)) if calls(node, *VIEWS, CAST) else node


def _merged_outer_size(node: Node) -> int | None:
    """The number of heads, if the node lays heads side by side."""
    if not calls(node, RESHAPE):
        return None
    old = shape(source(node))
    before, after = matching_runs(old, shape(node))[-1]
    merged = [size for size in old[before] if not same(size, 1)]
    return fixed(merged[0]) if len(merged) > 1 and len(shape(node)[after]) == 1 else None


def _ahead(linear: Node) -> set[Node]:
    """What a linear's result reaches through operations that can run on parts, up to an attention."""
    seen, pending = set(), list(linear.users)
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += node.users if has_rule(node) and not is_attention(node) else ()
    return seen


class Planner:
    def __init__(self, graph: Graph, ranks: int) -> None:
        self._graph, self._ranks = graph, ranks
        self._order = {node: number for number, node in enumerate(graph.nodes)}
        self._linears = list(filter(is_matrix_product, graph.nodes))
        self._firsts: dict[Node, Share] = {}
        """The linears that begin a region, with their results' shares."""
        self._lasts: dict[Node, Share] = {}
        """Those that end one, with their inputs' shares."""
        self._experts: dict[Node, Share] = {}
        """Fused experts, with the shares of their inner values."""
        self._reasons: dict[Node, str] = {}

    def _behind(self, last: Node) -> Iterator[Node]:
        """What a linear's input is computed from, nearest first, back to other linears."""
        seen, pending = {source(last)}, deque([source(last)])
        while pending:
            yield (node := pending.popleft())
            for each in node.all_input_nodes if has_rule(node) else ():
                if each not in seen:
                    seen.add(each)
                    pending.append(each)

    def _inner_share(self, last: Node) -> tuple[Share, bool] | None:
        """The share for a linear's input, and whether it goes by heads. None if no region can end here."""
        width, heads = fixed(shape(source(last))[-1]), None
        for node in self._behind(last):
            if node in self._lasts:  # It reads the residual stream.
                return None
            if is_attention(node) and same(result_shape(node)[1] * result_shape(node)[3], width):
                return splits.stretched(head_share(node, self._ranks), fixed(result_shape(node)[3])), True
            with contextlib.suppress(NearMiss):
                heads = heads or _merged_outer_size(node)
        if heads and width % heads == 0:
            return splits.stretched(_even_share(heads, self._ranks), width // heads), True
        return _even_share(width, self._ranks), False

    def _wanted(self, seeds: dict[Node, Split]) -> tuple[dict[Node, Split], dict[Node, NearMiss]]:
        """What the ranks need of each node to get `seeds`, and where they must have whole inputs instead."""
        wanted, pending = dict(seeds), [(-self._order[node], node) for node in seeds]
        obstacles = {}
        heapq.heapify(pending)
        while pending:
            _, node = heapq.heappop(pending)
            try:
                needed = needs(node, wanted[node], self._ranks) if wanted[node] and has_rule(node) else {}
            except NearMiss as miss:
                obstacles[node] = miss
                continue
            for each, split in needed.items():
                if each not in wanted:
                    heapq.heappush(pending, (-self._order[each], each))
                wanted[each] = splits.normal(splits.union(wanted.get(each, split), split), result_shape(each))
        return {node: split for node, split in wanted.items() if split}, obstacles

    def _require_private(self, region: Collection[Node], firsts: Collection[Node], last: Node) -> None:
        """A gather of an MLP's inner values would cost more than its all-reduce."""
        inner = set(firsts)
        for node in sorted(region):
            if node in inner or not inner.isdisjoint(node.all_input_nodes):
                inner.add(node)
                for user in node.users:
                    if user is not last and user not in region:
                        reader = "the caller" if user.op == "output" else user.target
                        raise NearMiss(f"{reader} needs its inner values whole")

    def _add_region(self, last: Node) -> None:
        try:
            found = self._inner_share(last)
        except NearMiss as miss:
            self._reasons |= dict.fromkeys((last, *filter(is_matrix_product, self._behind(last))), str(miss))
            return
        try:
            firsts = self._firsts_for(last, *found) if found else {}
        except NearMiss as miss:  # Most often, `last` ends no region but begins the next.
            for node in (last, *filter(is_matrix_product, self._behind(last))):
                self._reasons.setdefault(node, str(miss))
            return
        if found and firsts:
            self._lasts[last] = found[0]
            self._firsts |= firsts

    def _firsts_for(self, last: Node, share: Share, has_heads: bool) -> dict[Node, Share]:
        wanted, obstacles = self._wanted({source(last): {rank(source(last)) - 1: share}})
        firsts = {
            node: splits.completed(split[rank(node) - 1], fixed(shape(node)[-1]))
            for node, split in wanted.items()
            if is_matrix_product(node) and rank(node) - 1 in split
        }
        if not firsts.keys().isdisjoint(self._lasts):
            return {}
        if obstacles and not firsts and any(map(is_matrix_product, self._behind(last))):
            raise next(iter(obstacles.values()))
        if not has_heads:
            self._require_private(wanted, firsts, last)
        for node, miss in obstacles.items():
            self._reasons |= dict.fromkeys(filter(is_matrix_product, self._behind(node)), str(miss))
        return firsts

    def _add_heads(self) -> None:
        """A last linear that widens, as onto a vocabulary, is worth the gather of its result."""
        inner: set[Node] = set()
        for node in reversed(self._graph.nodes):
            if node in inner or is_matrix_product(node) or is_attention(node) or calls(node, experts):
                inner.update(node.all_input_nodes)
        for node in self._linears:
            with contextlib.suppress(NearMiss):
                width, depth = map(fixed, shape(inputs(node)[1]))
                if node not in inner and node not in self._lasts and width > depth:
                    self._firsts[node] = _even_share(width, self._ranks)

    def _add_experts(self) -> None:
        """Fused experts are a region by themselves. Each rank takes the same columns of every expert."""
        for node in self._graph.find_nodes(op="call_function", target=experts):
            try:
                self._experts[node] = _even_share(fixed(shape(arguments(node)["down"])[2]), self._ranks)
            except NearMiss as miss:
                self._reasons[node] = str(miss)

    def _demands(self) -> Iterator[tuple[Node, Node, Split]]:
        """Each reader of a weight, the view that it reads, and what it needs of that."""
        for node, share in self._lasts.items():
            yield node, inputs(node)[1], {1: share}
        for node, share in self._firsts.items():
            yield from ((node, each, {0: share}) for each in inputs(node)[1:] if each)
        for node, share in self._experts.items():
            yield from ((node, *each) for each in experts_needs(node, share).items())
        heads = {input_behind(inputs(node)[1]) for node in self._firsts}
        lookups = [node for node in self._graph.nodes if calls(node, EMBEDDING)]
        with contextlib.suppress(NearMiss):
            rows = {node: fixed(shape(source(node))[0]) for node in lookups}
            # Each table costs an all-reduce, so only the tokens' is split: the largest that an input indexes.
            direct = [node for node in lookups if input_behind(inputs(node)[1]).op == "placeholder"]
            most = max(map(rows.__getitem__, direct)) if direct else max([_MANY_ROWS, *rows.values()])
            for node in lookups:
                if rows[node] == most or input_behind(source(node)) in heads:
                    yield node, source(node), {0: _even_share(rows[node], self._ranks)}

    def plan(self) -> dict[Node, Split]:
        """A split for each input that all its readers can take in parts."""
        for node in self._linears:
            self._add_region(node)
        self._add_experts()
        self._add_heads()
        seeds: dict[Node, Split] = {}
        readers = set()
        for reader, view, split in self._demands():
            if input_behind(view).op == "placeholder":
                seeds[view] = splits.normal(splits.union(seeds.get(view, split), split), shape(view))
                readers.add((reader, view))
        wanted, _ = self._wanted(seeds)

        def is_read_in_parts(node: Node) -> bool:
            return all(
                (user, node) in readers or (user in wanted and is_read_in_parts(user)) for user in node.users
            )

        return {
            node: {axis: splits.completed(share, fixed(shape(node)[axis])) for axis, share in split.items()}
            for node, split in wanted.items()
            if node.op == "placeholder" and len(split) == 1 and is_read_in_parts(node)
        }

    def reason_against(self, reader: Node) -> str:
        """Why a weight that this node reads has stayed whole."""
        if reader in self._firsts | self._lasts | self._experts:
            return "it is computed, is also read in another way, or was kept whole by an earlier graph"
        if reader in self._reasons:
            return self._reasons[reader]
        if not is_matrix_product(reader):
            return f"there is no rule to split the weights of {reader.target}"
        ends = sorted(_ahead(reader))
        if any(map(is_attention, ends)):
            return "every rank needs all the heads that it computes"
        for node in ends:
            if not (has_rule(node) or is_matrix_product(node) or node.op == "output"):
                return f"{node.target} needs its result whole"
        return "it is part of neither an attention nor an MLP"
