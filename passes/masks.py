"""Finds the mask within an attention's scores, so that the kernel can pass over the keys that it hides."""

from collections.abc import Callable
from typing import NamedTuple

import sympy
import torch
from sympy import Basic
from torch.fx import Graph, Node

from ..torch_internals import arguments
from ..triton_kernels.attention import attention
from ..triton_kernels.spans import HIDDEN, spans
from .builder import Builder
from .chain import is_rounding, terms_of
from .elementwise import add, maximum, mul, where
from .formulas import print_formula, read_formula
from .mask_terms import Terms, is_dense
from .nodes import aten, calls_of, same, shape, source, value
from .scores import PRODUCT

_ZERO = sympy.Integer(0)


class _Parts(NamedTuple):
    """A score is `opened` where `mask` is zero, and elsewhere it is lowered by `mask`, or set to it."""

    opened: Basic
    mask: Basic = _ZERO


def anchors(graph: Graph) -> list[Node]:
    """One query's mask is no larger than its summary would be."""
    found = calls_of(graph, attention)
    return [node for node in found if arguments(node)["operands"] and not same(shape(source(node))[2], 1)]


def _sum(terms: list[Basic]) -> Basic:
    terms = [term for term in terms if term != _ZERO]
    return add(*terms) if len(terms) > 1 else next(iter(terms), _ZERO)


def _hides(term: Basic) -> bool:
    return bool(term.is_Number and term is not sympy.nan and term <= HIDDEN)


def _is_positive_number(term: Basic) -> bool:
    number = term.base if term.is_Pow else term
    return bool(number.is_Number and number.is_finite and number > 0)


def _split(score: Basic, is_shared: Callable[[Basic], bool]) -> _Parts:
    """Whatever is added to the scores of all heads alike counts as a mask; a bias has its own for each."""
    if score.is_Add:
        parts = [_split(term, is_shared) for term in score.args]
        return _Parts(*(_sum(list(terms)) for terms in zip(*parts, strict=True)))
    if is_shared(score):
        return _Parts(_ZERO, score)
    if score.func == where and PRODUCT not in terms_of(score.args[0]):
        condition, if_true, if_false = score.args
        if _hides(if_false):
            opened, mask = _split(if_true, is_shared)
            return _Parts(opened, where(condition, mask, if_false))
        if _hides(if_true):
            opened, mask = _split(if_false, is_shared)
            return _Parts(opened, where(condition, if_true, mask))
    is_scaled = score.is_Mul and all(map(_is_positive_number, score.args[1:]))
    is_clamped = score.func == maximum and _hides(score.args[1])
    if is_scaled or is_clamped or is_rounding(score):
        (opened, mask), rest = _split(score.args[0], is_shared), score.args[1:]
        if _ZERO not in (opened, mask) and opened.free_symbols:
            again = mul if is_scaled else score.func
            return _Parts(again(opened, *rest), again(mask, *rest) if rest else mask)
    return _Parts(score)


def _keys_side_by_side(b: Builder, x: Node) -> Node:
    """A bias that is looked up, as T5's is, lies head by head. Every layer would read it with gaps."""
    if not is_dense(x) or same(value(x).stride(3), 1) or same(value(x).stride(3), 0):
        return x
    return b.call(aten.clone.default, x, memory_format=torch.contiguous_format)


def fuse(node: Node) -> None:
    b, given = Builder(node), arguments(node)
    terms = Terms(b)
    score = read_formula(given["score"], [PRODUCT, *map(terms.of, given["operands"])])

    def is_shared(term: Basic) -> bool:
        used = terms.used_by(term).values()
        return bool(used) and PRODUCT not in terms_of(term) and all(same(shape(x)[1], 1) for x in used)

    operands = {symbol: _keys_side_by_side(b, x) for symbol, x in terms.used_by(score).items()}
    given.update(operands=list(operands.values()), score=print_formula(score, [PRODUCT, *operands]))
    opened, mask = _split(score, is_shared)
    read = {symbol: operands[symbol] for symbol in terms.used_by(mask)}
    if PRODUCT in terms_of(opened) and not all(same(shape(x)[3], 1) for x in read.values()):
        first, *others = read.values()
        summary = b.fused(spans, first, others, print_formula(mask, [PRODUCT, *read]))
        given.update(spans=summary, open_score=print_formula(opened, [PRODUCT, *operands]))
    node.args = tuple(given.values())
