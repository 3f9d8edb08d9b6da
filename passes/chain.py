"""A chain: the elementwise operators that follow some start nodes, as one expression."""

import heapq
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from sympy import Basic
from torch.fx import Node

from .builder import Builder
from .elementwise import LIFTS, number, real, where
from .formulas import print_formula
from .nodes import (
    CAST,
    EXPAND,
    KERNEL_DTYPES,
    aten,
    calls,
    constant,
    count,
    dtype,
    inputs,
    is_tensor,
    keeps_rows,
    packet,
    rank,
    same,
    same_shape,
    shape,
    source,
    unwidened,
    value,
)

_LONGEST_CHAIN = 96
_LOGIC = (aten.__and__, aten.__or__, aten.bitwise_and, aten.bitwise_or)
_ROUNDINGS = {
    torch.float16: sympy.Function("round_to_float16"),
    torch.bfloat16: sympy.Function("round_to_bfloat16"),
}


def rounded(expression: Basic, to: torch.dtype) -> Basic:
    return _ROUNDINGS[to](expression) if to in _ROUNDINGS else expression


def is_rounding(term: Basic) -> bool:
    return term.func in _ROUNDINGS.values()


def terms_of(expression: Basic) -> set[Basic]:
    """All subexpressions. SymPy's own walks visit a shared term once for each of its uses."""
    found, pending = set(), [expression]
    while pending:
        if (term := pending.pop()) not in found:
            found.add(term)
            pending += term.args
    return found


class Operand(NamedTuple):
    """A value that enters the chain from the side, and the chain node that it is broadcast to."""

    given: Any
    reader: Node

    def tensor(self, b: Builder) -> Node:
        if is_tensor(self.given):
            return self.given
        return b.call(
            aten.full.default, [], self.given, dtype=torch.float32, device=value(self.reader).device
        )

    def as_matrix(self, b: Builder) -> Node:
        tensor, sizes = self.tensor(b), shape(self.reader)
        return tensor if rank(tensor) < 2 else b.regroup(tensor, sizes, (count(sizes[:-1]), sizes[-1]))

    def spans_rows_evenly(self) -> bool:
        """Whether it is the same for all rows or differs for each, so that a matrix view of it exists."""
        sizes, rows = shape(self.given)[:-1] if is_tensor(self.given) else (), shape(self.reader)[:-1]
        return same(count(sizes), 1) or same(count(sizes), count(rows))


def _is_offset_weight(node: Any) -> bool:
    """Whether the node is like a gain of `1 + weight`, which is not worth a launch of its own."""
    if packet(node) is not aten.add or rank(node) != 1 or dtype(node) not in KERNEL_DTYPES:
        return False
    return all(unwidened(each).op == "placeholder" for each in node.all_input_nodes)


class Chain:
    def __init__(self, starts: dict[Node, Basic]) -> None:
        self.values = dict(starts)
        self.operands: dict[Basic, Operand] = {}
        self._spanning: set[Basic] = set()

    def operand(self, given: Any, reader: Node) -> Basic:
        while isinstance(given, Node) and (calls(given, EXPAND) or unwidened(given) is not given):
            given = source(given)
        for symbol, known in self.operands.items():
            is_same_size = (
                isinstance(given, torch.SymInt)
                and isinstance(known.given, torch.SymInt)
                and same(given, known.given)
            )
            if is_same_size or (known.given is given and self.arranged_alike(known.reader, reader)):
                return symbol
        self.operands[symbol := sympy.Symbol(f"operand{len(self.operands)}")] = Operand(given, reader)
        return symbol

    def arranged_alike(self, first: Node, second: Node) -> bool:
        return same_shape(shape(first), shape(second))

    def lift(self, node: Node) -> Basic | None:
        """The value of an elementwise node in terms of the chain so far; None if no formula can hold it."""
        if not is_tensor(node) or dtype(node) not in (*KERNEL_DTYPES, torch.bool):
            return None
        if calls(node, CAST):
            inner = self.values[source(node)]
            if dtype(source(node)) == torch.bool:
                return where(inner, 1, 0)
            return None if dtype(node) == torch.bool else rounded(inner, dtype(node))
        if packet(node) not in LIFTS or (packet(node) in _LOGIC) != self._reads_only_masks(node):
            return None
        if packet(node) in (aten.where, aten.masked_fill) and dtype(node) == torch.bool:
            return None
        return self._apply(node, reader=node)

    def _apply(self, node: Node, reader: Node) -> Basic | None:
        lifted = []
        for position, argument in enumerate(inputs(node)):
            if not self._can_read(argument, node):
                return None
            term = self._term(argument, reader)
            is_mask = is_tensor(argument) and dtype(argument) == torch.bool
            is_condition = packet(node) in _LOGIC or (packet(node), position) in (
                (aten.where, 0),
                (aten.masked_fill, 1),
            )
            if is_condition and term.is_Number:
                return None
            lifted.append(where(term, 1, 0) if is_mask and not (is_condition or term.is_Number) else term)
        return LIFTS[packet(node)](*lifted)

    def _reads_only_masks(self, node: Node) -> bool:
        return all(dtype(each) == torch.bool for each in node.all_input_nodes if is_tensor(each))

    def _can_read(self, argument: Any, reader: Node) -> bool:
        if not is_tensor(argument) or constant(argument) is not None:
            return not isinstance(argument, complex)
        # Large integers would not survive a comparison in float32.
        exact = dtype(argument) in (*KERNEL_DTYPES, torch.bool) or dtype(reader) != torch.bool
        usable = dtype(argument) != torch.float64 and not dtype(argument).is_complex
        return exact and usable and value(argument).device == value(reader).device

    def _term(self, argument: Any, reader: Node) -> Any:
        if isinstance(argument, Node) and argument in self.values:
            return self.values[argument]
        if constant(argument) is not None:
            return number(constant(argument))
        if _is_offset_weight(argument) and (offset := self._apply(argument, reader)) is not None:
            return offset
        if is_tensor(argument) and dtype(argument) != torch.bool and not dtype(argument).is_floating_point:
            return real(self.operand(argument, reader))
        return self.operand(argument, reader) if isinstance(argument, Node | torch.SymInt) else argument

    def used_operands(self, expression: Basic) -> dict[Basic, Operand]:
        used = terms_of(expression)
        return {symbol: operand for symbol, operand in self.operands.items() if symbol in used}

    def formula(self, expression: Basic, leading: Sequence[Basic]) -> tuple[str, list[Operand]]:
        """The formula over `leading` and then the operands, and those operands."""
        operands = {
            symbol: each for symbol, each in self.used_operands(expression).items() if symbol not in leading
        }
        return print_formula(expression, [*leading, *operands]), list(operands.values())

    def follow_rows(self, node: Node) -> Basic | None:
        """As `lift`, for a chain over the rows of a matrix, which may be grouped in any way on the way."""
        if keeps_rows(node):
            return self.values[source(node)]
        expression = self.lift(node)
        if expression is None or not shape(node):
            return None
        inside = [each for each in node.all_input_nodes if each in self.values]
        if not all(same(count(shape(each)[:-1]), count(shape(node)[:-1])) for each in inside):
            return None
        for symbol in self.operands.keys() - self._spanning:
            if symbol in terms_of(expression):
                if not self.operands[symbol].spans_rows_evenly():
                    return None
                self._spanning.add(symbol)
        return expression

    def grow(self, follow: Callable[[Node], Basic | None], shared: Sequence[Node] = ()) -> list[Node]:
        """Extends the chain over every node that `follow` gives a value for.

        Returns the possible ends, nearest first: the nodes through which alone the rest of the graph sees
        the chain. Only `shared` nodes may have other users besides.
        """
        frontier = sorted(user for start in self.values for user in start.users)
        ends = []
        while frontier and len(self.values) < _LONGEST_CHAIN:
            node = heapq.heappop(frontier)
            if node in self.values or (expression := follow(node)) is None:
                continue
            self.values[node] = expression
            for user in node.users:
                heapq.heappush(frontier, user)
            inner = self.leading_to(node) - {node, *shared}
            sealed = all(user is node or user in inner for each in inner for user in each.users)
            if sealed and dtype(node) in KERNEL_DTYPES:
                ends.append(node)
        return ends

    def leading_to(self, end: Node) -> set[Node]:
        """`end` and the nodes of the chain that it is computed from."""
        found, pending = {end}, [end]
        while pending:
            fresh = {each for each in pending.pop().all_input_nodes if each in self.values} - found
            found |= fresh
            pending += fresh
        return found
