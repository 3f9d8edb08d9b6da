"""Recognises the usual routers in front of fused experts: scores, perhaps a bias and groups, and a top-k.

Any other router stays as it is, which costs launches but nothing else.
"""

from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from ..triton_kernels.routing import routing
from .builder import Builder, replace
from .chain import Chain
from .experts import calls_in
from .experts_pairs import producer, unreshaped
from .nodes import (
    CAST,
    EXPAND,
    KERNEL_DTYPES,
    LINEAR,
    SOFTMAX,
    aten,
    calls,
    constant,
    dtype,
    inputs,
    is_fused,
    is_tensor,
    is_widening,
    packet,
    rank,
    same_shape,
    shape,
    source,
    unwidened,
)
from .sizes import plain_size

_MOST_EXPERTS = 1024
"""One warp holds a token's scores."""
_INPUTS = sympy.symbols("chosen total")


def _top(node: Any, place: int) -> Node | None:
    """The `topk` of the largest along the last axis, of which the node is the values or the indices."""
    top = producer(node, aten.topk, place)
    if not top or not rank(source(top)):
        return None
    x, count, axis, is_largest, _ = inputs(top)
    return top if is_largest and axis % rank(x) == rank(x) - 1 and isinstance(count, int) else None


def anchors(graph: Graph) -> list[Node]:
    given = dict.fromkeys(unreshaped(inputs(node)[1]) for node in calls_in(graph))
    return [ids for ids in given if _top(ids, 1) and rank(ids) == 2]


def routers(graph: Graph) -> set[Node]:
    """The nodes that choose experts, back to the nearest linears."""
    found = set()
    pending = [inputs(node)[1] for node in calls_in(graph)]
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.all_input_nodes if not calls(node, LINEAR) and not is_fused(node) else ()
            pending += [source(node)] if calls(node, routing) and not inputs(node)[1] else ()
    return found


def _is_along_rows(node: Node, axes: Any) -> bool:
    axes = axes if isinstance(axes, list | tuple) else [axes]
    return axes in ([-1], [rank(source(node)) - 1])


def _worths(node: Node) -> tuple[Node, int] | None:
    """The grouped merits, and how many of a group's largest are summed."""
    peak = producer(node, aten.max, 0) or node
    if calls(peak, aten.max.dim, aten.amax.default) and _is_along_rows(peak, inputs(peak)[1]):
        return source(peak), 1
    is_sum = calls(node, aten.sum.dim_IntList) and _is_along_rows(node, inputs(node)[1])
    top = _top(source(node), 0) if is_sum and dtype(node) == torch.float32 else None
    return (source(top), inputs(top)[1]) if top and inputs(top)[1] in (1, 2) else None


def _ungrouped(masked: Node) -> tuple[Node, list[int], float] | None:
    """For `merits.masked_fill(~best groups, fill)`: the merits, the operator's `groups`, and the fill."""
    if packet(masked) is not aten.masked_fill:
        return None
    merits, outside, fill = inputs(masked)
    if packet(outside) not in (aten.bitwise_not, aten.logical_not) or not calls(source(outside), CAST):
        return None
    spread = unreshaped(source(source(outside)))
    marks = unreshaped(source(spread)) if calls(spread, EXPAND) else spread
    if not calls(marks, aten.scatter.value) or constant(fill) is None:
        return None
    blank, axis, best, mark = inputs(marks)
    top = _top(best, 1)
    found = top and _worths(source(top))
    if not top or not found or (constant(blank), mark) != (0, 1) or not _is_along_rows(marks, axis):
        return None
    grouped, leaders = found
    sizes = shape(grouped)
    if unreshaped(grouped) is not unreshaped(merits) or len(sizes) != 3 or not isinstance(sizes[1], int):
        return None
    expected = [(marks, (shape(merits)[0], sizes[1])), (source(top), sizes[:2]), (outside, shape(merits))]
    expected += [(spread, sizes), (source(spread), (*sizes[:2], 1))] if spread is not marks else []
    if not all(same_shape(shape(node), wanted) for node, wanted in expected):
        return None
    return merits, [sizes[1], inputs(top)[1], leaders], constant(fill)


def _unbiased(merits: Node, scores: Node) -> Node | None:
    """The bias, if the merits are the scores plus one for each expert."""
    if not calls(merits, aten.add.Tensor) or inputs(merits)[2] != 1 or dtype(merits) != torch.float32:
        return None
    others = [each for each in inputs(merits)[:2] if each is not scores]
    if len(others) != 1 or not is_tensor(bias := others[0]) or dtype(bias) not in KERNEL_DTYPES:
        return None
    width = shape(scores)[1]
    return bias if shape(bias) in ((width,), (1, width)) else None


def _scoring(scores: Node) -> tuple[Node, str]:
    """Scores in half precision tie where float32 ones would not, so those are taken as they are."""
    if dtype(scores) == torch.float32:
        if calls(scores, SOFTMAX) and inputs(scores)[1] == 1:
            return source(scores), "softmax"
        if calls(scores, aten.sigmoid.default) and dtype(source(scores)) == torch.float32:
            return source(scores), "sigmoid"
    return scores, ""


def _widened_factors(logits: Node) -> list[Any] | None:
    """The factors of a float32 product of half-precision tensors, which would be widened on every call."""
    if not calls(logits, LINEAR) or len(logits.users) != 1 or inputs(logits)[2] is not None:
        return None
    factors = inputs(logits)[:2]
    if not all(map(is_widening, factors)):
        return None
    x, weight = map(source, factors)
    # The product reads its weight early; see `chaining.py`.
    return [x, weight] if dtype(x) == dtype(weight) and weight.op == "placeholder" else None


def _shares(chosen: Node) -> tuple[Node, str]:
    """The end of the arithmetic on the chosen scores and their sum, and its formula."""
    totals = [
        user
        for user in chosen.users
        if calls(user, aten.sum.dim_IntList) and _is_along_rows(user, inputs(user)[1]) and rank(user) == 2
    ]
    chain = Chain(dict(zip([chosen, *totals], _INPUTS, strict=False)))

    def follow(node: Node) -> sympy.Basic | None:
        expression = chain.lift(node)
        return None if expression is None or chain.used_operands(expression) else expression

    ends = [end for end in chain.grow(follow) if same_shape(shape(end), shape(chosen))]
    end = ends[-1] if ends else chosen
    return end, chain.formula(chain.values[end], _INPUTS)[0]


def fuse(ids: Node) -> str | None:
    top = source(ids)
    masked, choices = inputs(top)[:2]
    merits, groups, fill = _ungrouped(masked) or (masked, [], 0.0)
    picks = [user for user in top.users if user is not ids]
    picks += [user for user in ids.users if calls(user, aten.gather.default) and inputs(user)[1] in (1, -1)]
    width = plain_size(shape(merits)[1])
    if len(picks) != 1 or dtype(merits) not in KERNEL_DTYPES or not isinstance(width, int):
        return None
    (chosen,) = picks
    is_of_merits = source(chosen) in (top, masked)
    scores = merits if is_of_merits else source(chosen)
    if not same_shape(shape(scores), shape(merits)) or width > _MOST_EXPERTS:
        return None
    bias = None if is_of_merits else _unbiased(merits, scores)
    if not (is_of_merits or bias):
        return None
    logits, scoring = _scoring(scores)
    after = next(iter(chosen.users)) if len(chosen.users) == 1 else None
    if not scoring and after and calls(after, SOFTMAX) and inputs(after)[1] == 1:
        chosen, scoring = after, "late softmax"
    end, formula = _shares(chosen)

    b = Builder(top)
    x, weight = _widened_factors(logits) or (unwidened(logits), None)
    bias = bias and b.reshape(bias, [width])
    results = b.fused(routing, x, weight, bias, scoring, groups, str(fill), choices, formula, dtype(end))
    replace(end, results[0])
    replace(ids, results[1])
    return "routing"
