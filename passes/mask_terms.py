"""Spells a dense operand of attention as an expression over the smaller tensors that it is built from.

A causal, window, padding or packed mask compares a column of numbers with a row of them, and ALiBi or T5's
bias is joined with one. Within the score's formula, none of these is ever held in memory.
"""

import functools
from collections.abc import Callable
from typing import Any

import sympy
import torch
from sympy import Basic
from torch.fx import Node

from .builder import Builder
from .chain import rounded, terms_of
from .elementwise import (
    LIFTS,
    absolute,
    add,
    both,
    either,
    ge,
    integer,
    inverse,
    le,
    mul,
    ne,
    number,
    real,
    where,
    whole,
)
from .nodes import (
    CAST,
    EXPAND,
    KERNEL_DTYPES,
    PERMUTE,
    RESHAPE,
    SLICE,
    aten,
    calls,
    constant,
    dtype,
    inputs,
    is_tensor,
    packet,
    rank,
    same,
    shape,
    source,
    value,
)
from .respell_constants import rounded_to

_Arrange = Callable[[Node], Node]
"""Takes what broadcasts to some node to what broadcasts to the scores."""

_MOST_NODES = 64
_COMPARISONS = (aten.lt, aten.le, aten.gt, aten.ge, aten.eq, aten.ne)
_LOGIC = {
    **dict.fromkeys((aten.__and__, aten.bitwise_and, aten.logical_and, aten.mul), both),
    **dict.fromkeys((aten.__or__, aten.bitwise_or, aten.logical_or), either),
    **dict.fromkeys((aten.bitwise_not, aten.logical_not), inverse),
}
_COUNTING: dict[Any, Callable[..., Basic]] = {
    aten.add: lambda x, y, alpha: add(x, y if alpha == whole(1) else mul(alpha, y)),
    aten.sub: lambda x, y, alpha: add(x, mul(whole(-1), y if alpha == whole(1) else mul(alpha, y))),
    aten.neg: lambda x: mul(whole(-1), x),
    aten.mul: mul,
    aten.abs: absolute,
}


class _Opaque(Exception):
    """No formula holds the node exactly."""


def is_dense(x: Node) -> bool:
    return not any(same(size, 1) for size in shape(x)[2:])


class Terms:
    """The operands of one attention. Each is four-dimensional, and broadcasts to the scores."""

    def __init__(self, b: Builder) -> None:
        self._b, self._visits = b, 0
        self.operands: dict[Basic, Node] = {}

    def of(self, operand: Node) -> Basic:
        """`operand` itself, unless all that it is built from is smaller."""
        self._visits = 0
        term = self._term(operand, lambda x: self._b.with_rank(x, 4))
        parts = self.used_by(term).values()
        is_smaller = parts and all(any(map(_is_repeated, shape(part), shape(operand))) for part in parts)
        return term if is_smaller else self._symbol(operand)

    def used_by(self, term: Basic) -> dict[Basic, Node]:
        used = terms_of(term)
        return {symbol: node for symbol, node in self.operands.items() if symbol in used}

    def _symbol(self, x: Node) -> Basic:
        def is_alike(first: Node, second: Node) -> bool:
            """Also for two views that have been built one by one."""
            if first is second or not (calls(first, RESHAPE, PERMUTE) and first.target is second.target):
                return first is second
            return str(first.args[1]) == str(second.args[1]) and is_alike(source(first), source(second))

        fresh = sympy.Symbol(f"operand{len(self.operands)}")
        symbol = next((symbol for symbol, known in self.operands.items() if is_alike(known, x)), fresh)
        self.operands.setdefault(symbol, x)
        return symbol

    def _term(self, node: Node, arrange: _Arrange) -> Basic:
        self._visits += 1
        if calls(node, EXPAND):
            return self._term(source(node), arrange)
        arranged = arrange(node)
        if is_dense(arranged) and packet(node) and self._visits < _MOST_NODES:
            try:
                return self._lifted(node, arrange)
            except _Opaque:
                pass
        return self._symbol(arranged)

    def _lifted(self, node: Node, arrange: _Arrange) -> Basic:
        if calls(node, RESHAPE, PERMUTE, SLICE):
            return self._term(source(node), lambda x: arrange(self._viewed_like(node, x)))
        given, kind, operator = inputs(node), dtype(node), packet(node)
        if any(value(each).device != value(node).device for each in filter(is_tensor, node.all_input_nodes)):
            raise _Opaque

        def read(argument: Any, to: torch.dtype = kind) -> Basic:
            return self._read(argument, to, arrange)

        if calls(node, CAST):
            term = read(given[0])
        elif operator in (aten.tril, aten.triu):
            kept, x = self._triangle(node, arrange), read(given[0])
            if kind == torch.bool:
                term = _joined(both, kept, x)
            else:
                term = mul(integer(kept), x) if kind == torch.int64 else where(kept, x, 0)
        elif operator in _COMPARISONS:
            common = torch.result_type(*map(value, given))
            if any(
                constant(each) is not None and rounded_to(constant(each), common) != constant(each)
                for each in given
            ):
                raise _Opaque
            term = LIFTS[operator](
                *(read(each, torch.float32 if common == torch.bool else common) for each in given)
            )
        elif kind == torch.bool and operator in _LOGIC:
            term = _joined(_LOGIC[operator], *map(read, given))
        elif kind == torch.int64 and operator in _COUNTING:
            term = _COUNTING[operator](*map(read, given))
        elif kind in KERNEL_DTYPES and operator in (aten.where, aten.masked_fill):
            condition, *sides = given if operator is aten.where else (given[1], given[2], given[0])
            term = where(_varying(read(condition, torch.bool)), *map(read, sides))
        elif kind in KERNEL_DTYPES and operator in LIFTS:
            # Eager takes a plain number at the precision that it computes in.
            lifted = (
                read(x) if is_tensor(x) else x if x is None or isinstance(x, str) else read(x, torch.float32)
                for x in given
            )
            term = rounded(_varying(LIFTS[operator](*lifted)), kind)
        else:
            raise _Opaque
        return _varying(term)

    def _read(self, argument: Any, to: torch.dtype, arrange: _Arrange) -> Basic:
        """An argument, converted as eager converts it."""
        if to not in (torch.bool, torch.int64, *KERNEL_DTYPES):
            raise _Opaque
        if constant(argument) is not None:
            converted = rounded_to(constant(argument), to)
            return (sympy.sympify if to == torch.bool else whole if to == torch.int64 else number)(converted)
        if isinstance(argument, torch.SymInt):
            argument = self._b.call(aten.full.default, [], argument, dtype=torch.int64, device=self._device)
        if not is_tensor(argument) or dtype(argument) not in (torch.bool, torch.int64, *KERNEL_DTYPES):
            raise _Opaque
        term, old = self._term(argument, arrange), dtype(argument)
        if old == to or (old in KERNEL_DTYPES and to == torch.float32):
            return term
        if old == torch.bool:
            return integer(term) if to == torch.int64 else where(term, 1, 0)
        if to == torch.bool:
            return ne(term, 0)
        if to == torch.int64:
            raise _Opaque
        return rounded(real(term) if old == torch.int64 else term, to)

    @property
    def _device(self) -> torch.device:
        return value(source(self._b.anchor)).device

    def _viewed_like(self, view: Node, x: Node) -> Node:
        """Follows a view with an `x` that broadcasts to what is viewed."""
        b, viewed = self._b, source(view)
        if calls(view, RESHAPE):
            return b.regroup(x, shape(viewed), shape(view))
        x = b.with_rank(x, rank(viewed))
        if calls(view, PERMUTE):
            return b.permute(x, inputs(view)[1])
        return x if same(shape(x)[inputs(view)[1]], 1) else b.slice(x, *inputs(view)[1:])

    def _triangle(self, node: Node, arrange: _Arrange) -> Basic:
        b, (height, width), diagonal = self._b, shape(node)[-2:], inputs(node)[1]
        if isinstance(diagonal, Node):
            raise _Opaque
        rows, columns = (
            b.call(aten.arange.start, start, start + size, device=self._device)
            for start, size in ((diagonal, height), (0, width))
        )
        sides = (self._symbol(arrange(each)) for each in (columns, b.reshape(rows, (height, 1))))
        return (le if packet(node) is aten.tril else ge)(*sides)


def _is_repeated(own: Any, size: Any) -> bool:
    return same(own, 1) and not same(size, 1)


def _varying(term: Basic | None) -> Basic:
    """Formulas cannot apply every function to a plain number."""
    if term is None or not any(each.is_Symbol for each in terms_of(term)):
        raise _Opaque
    return term


def _joined(logic: Any, *terms: Basic) -> Basic:
    neutral = sympy.true if logic is both else sympy.false if logic is either else None
    others = [_varying(each) for each in terms if each is not neutral]
    if not others:
        raise _Opaque
    return inverse(*others) if logic is inverse else functools.reduce(logic, others)
