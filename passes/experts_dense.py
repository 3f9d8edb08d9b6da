"""Recognises experts that all run on every token, with the input zeroed for those that were not chosen.

    sum(activation((x * score[e]) @ up[e]) @ down[e] for each e)

If the activation keeps zero, only the chosen experts count, and only they are run.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from ..torch_internals import real_tensors
from ..triton_kernels.experts import experts
from ..triton_kernels.formula import evaluate
from .builder import Builder, replace
from .elementwise import is_elementwise
from .experts import formula_between
from .experts_pairs import producer, unreshaped
from .nodes import (
    MATMUL,
    PERMUTE,
    SLICE,
    NearMiss,
    aten,
    calls,
    constant,
    dtype,
    inputs,
    is_tensor,
    rank,
    require_kernel_dtype,
    same_shape,
    shape,
    source,
)


def _is_stacked_product(node: Any) -> bool:
    if not calls(node, MATMUL) or any(rank(each) != 3 for each in inputs(node)):
        return False
    return inputs(node)[1].op == "placeholder" and same_shape(*(shape(each)[:1] for each in inputs(node)))


def anchors(graph: Graph) -> list[Node]:
    sums = graph.find_nodes(op="call_function", target=aten.sum.dim_IntList)
    return [
        node
        for node in sums
        if calls(node, aten.sum.dim_IntList) and inputs(node)[1] == [0] and _is_stacked_product(source(node))
    ]


def _entries(node: Node) -> list[Node]:
    """What a run of elementwise nodes reads."""
    seen, pending = {node}, [node]
    while pending:
        if is_elementwise(each := pending.pop()):
            pending += set(each.all_input_nodes) - seen
            seen.update(each.all_input_nodes)
    return sorted(each for each in seen if not is_elementwise(each) and constant(each) is None)


def _gives_zero(formula: str, number: float) -> bool:
    with real_tensors():
        return evaluate(formula, *torch.full((2, 1), number, device="cpu")).item() == 0


def _scaled_tokens(rows: Node) -> tuple[Node, Node]:
    """`x` and `scores`, for `rows[e, t] = x[t] * scores[t, e]`."""
    scaled, (count, tokens, width) = unreshaped(rows), shape(rows)
    factors = inputs(scaled) if calls(scaled, aten.mul.Tensor) else []
    for copies, column in (factors, factors[::-1]) if factors and all(map(is_tensor, factors)) else ():
        turned = unreshaped(column)
        if calls(copies, aten.repeat.default) and calls(turned, PERMUTE):
            x, scores = source(copies), source(turned)
            expected = [(x, (tokens, width)), (scores, (tokens, count)), (column, (count * tokens, 1))]
            expected += [(copies, (count * tokens, width))]
            if all(same_shape(shape(node), sizes) for node, sizes in expected):
                return x, scores
    raise NearMiss("every expert gets every token, and not as a copy times its score")


def _chosen(scores: Node) -> tuple[list[Node], Node, Node]:
    """The steps that make the scores from a scatter of a top-k, and what that scatters: ids and values."""
    steps, spread = list[Node](), scores
    while is_elementwise(spread) and spread.all_input_nodes == [source(spread)]:
        steps.insert(0, spread)
        spread = source(spread)
    if calls(spread, aten.scatter.src):
        blank, axis, ids, values = inputs(spread)
        top, fill = producer(ids, aten.topk, 1), constant(blank)
        is_top = top and {axis, inputs(top)[2]} <= {1, -1} and same_shape(shape(source(top)), shape(spread))
        if is_top and same_shape(shape(values), shape(ids)) and fill is not None:
            formula, operands = formula_between([spread], scores)
            if not operands and _gives_zero(formula, float(fill)):
                return steps, ids, values
    raise NearMiss("every expert gets every token, and no top-k leaves the other scores zero")


def fuse(total: Node) -> str | None:
    inner, down = inputs(source(total))
    entries = _entries(inner)
    products = {source(each) if calls(each, SLICE) and inputs(each)[1] == 2 else each for each in entries}
    if len(products) != 1 or len(entries) > 2 or not _is_stacked_product(first := products.pop()):
        return None
    rows, up = inputs(first)
    x, scores = _scaled_tokens(rows)
    require_kernel_dtype(x, total)
    if len({dtype(each) for each in (x, scores, up, total)}) > 1:
        raise NearMiss("its products differ in dtype")
    steps, ids, chosen = _chosen(scores)
    activation, operands = formula_between(entries, inner)
    if operands or not _gives_zero(activation, 0.0):
        raise NearMiss("its activation does not keep zero, so experts that were not chosen count too")

    b, (tokens, choices), width = Builder(total), shape(ids), shape(x)[1]
    for step in steps:
        chosen = b.call(step.target, chosen, *step.args[1:], **step.kwargs)
    # Each pair has an input of its own, and so is a token with one choice.
    scaled = b.call(
        aten.mul.Tensor, b.reshape(x, (tokens, 1, width)), b.reshape(chosen, (tokens, choices, 1))
    )
    column, turned = (tokens * choices, 1), b.transpose(up)
    ups = [turned if each is first else b.slice(turned, 1, *inputs(each)[2:]) for each in entries]
    (parts,) = b.fused(
        experts,
        *(b.rows(scaled), b.reshape(ids, column), b.full(column, 1, x), ups, [], [], activation, False),
        *(b.transpose(down), None, [], "", dtype(total), []),
    )
    if choices > 1:
        parts = b.call(aten.sum.dim_IntList, b.reshape(parts, (tokens, choices, shape(parts)[1])), [1])
    replace(total, b.reshape(parts, shape(total)))
    return "experts"
