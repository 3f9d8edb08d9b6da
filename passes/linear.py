"""Recognises a linear with what follows it: a bias, any activation, a gate, a residual add."""

import operator
from typing import NamedTuple

import sympy
from sympy import Basic
from torch.fx import Graph, Node

from ..triton_kernels.linear import linear
from .builder import Builder, just_after, replace
from .chain import Chain, is_rounding, terms_of
from .elementwise import LIFTS, is_elementwise
from .nodes import (
    CAST,
    LINEAR,
    MATMUL,
    SLICE,
    NearMiss,
    aten,
    calls,
    consumers,
    dtype,
    inputs,
    is_tensor,
    keeps_rows,
    packet,
    rank,
    require_kernel_dtype,
    same_shape,
    shape,
    source,
)

PRODUCTS = sympy.symbols("product:2")


def respell(graph: Graph) -> None:
    """Makes every product with a matrix a `linear`. This waits until attention has taken its matmuls."""
    for node in list(graph.nodes):
        if calls(node, MATMUL) and rank(inputs(node)[1]) == 2:
            x, weight = inputs(node)
            b = Builder(node)
            replace(node, b.call(LINEAR, x, just_after(weight).transpose(weight)))
    for node in anchors(graph):
        _take_bias(node)
    for node in anchors(graph):
        _split_in_halves(node)


def _take_bias(node: Node) -> None:
    x, weight, bias = inputs(node)
    if bias is not None or len(node.users) != 1:
        return
    (user,) = node.users
    if calls(user, aten.add.Tensor) and inputs(user)[2] == 1:
        left, right, _ = inputs(user)
        bias = right if left is node else left
        if is_tensor(bias) and bias is not node and dtype(bias) == dtype(node) and _fits(bias, weight):
            replace(user, Builder(user).call(LINEAR, x, weight, bias))


def _fits(bias: Node, weight: Node) -> bool:
    return same_shape(shape(bias), shape(weight)[:1])


def _split_in_halves(node: Node) -> None:
    """A linear whose two halves meet again, as gate and up, is two linears on views of one weight."""
    whole = node
    while len(whole.users) == 1 and keeps_rows(next(iter(whole.users))):
        (whole,) = whole.users
    halves = list(whole.users)
    if len(halves) != 2 or not all(
        calls(half, SLICE) and inputs(half)[1] == rank(whole) - 1 for half in halves
    ):
        return
    if not same_shape(*map(shape, halves)) or not all(
        is_elementwise(user) for half in halves for user in half.users
    ):
        return
    x, weight, bias = inputs(node)
    for half in halves:
        b, bounds = Builder(half), inputs(half)[2:]
        part = b.call(LINEAR, x, b.slice(weight, 0, *bounds), bias and b.slice(bias, 0, *bounds))
        replace(half, b.reshape(part, shape(half)))


def is_plain(node: Node) -> bool:
    _, weight, bias = inputs(node)
    return rank(weight) == 2 and (bias is None or _fits(bias, weight))


def anchors(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if calls(node, LINEAR) and is_plain(node)]


def grown(products: dict[Node, Basic]) -> tuple[Chain, Node | None]:
    """The longest chain from all of `products` that nothing else looks into."""
    chain, width = Chain(products), shape(next(iter(products)))[-1:]

    def follow(node: Node) -> Basic | None:
        return chain.follow_rows(node) if is_tensor(node) and same_shape(shape(node)[-1:], width) else None

    ends = [end for end in chain.grow(follow) if chain.leading_to(end) >= products.keys()]
    return chain, ends[-1] if ends else None


def _matrix_behind(x: Node) -> Node:
    return _matrix_behind(source(x)) if keeps_rows(x) else x


def _partners(node: Node) -> list[Node]:
    """Other linears of the same input and shape."""
    x = _matrix_behind(source(node))
    return [
        other
        for other in dict.fromkeys(consumers(x))
        if other is not node and calls(other, LINEAR) and is_plain(other)
        if _matrix_behind(source(other)) is x and same_shape(shape(inputs(other)[1]), shape(inputs(node)[1]))
    ]


def _is_nonlinear(expression: Basic) -> bool:
    def is_varying(term: Basic) -> bool:
        return not terms_of(term).isdisjoint(PRODUCTS)

    return any(
        sum(map(is_varying, term.args)) > 1 if term.is_Mul else not term.is_Add and not is_rounding(term)
        for term in terms_of(expression)
        if term.args and is_varying(term)
    )


class _Match(NamedTuple):
    products: list[Node]
    chain: Chain
    end: Node

    def is_mlp(self) -> bool:
        feeds_a_linear = any(calls(each, LINEAR, linear) for each in consumers(self.end))
        return feeds_a_linear and _is_nonlinear(self.chain.values[self.end])


def _match(node: Node) -> _Match:
    for products in [*([node, partner] for partner in _partners(node)), [node]]:
        chain, end = grown(dict(zip(products, PRODUCTS, strict=False)))
        if end is not None:
            break
    return _Match(products, chain, end or node)


def _rewrite(products: list[Node], chain: Chain, end: Node) -> None:
    require_kernel_dtype(*products)
    b, expression = Builder(end), chain.values[end]
    formula, operands = chain.formula(expression, PRODUCTS[: len(products)])
    weights, biases = ([inputs(product)[position] for product in products] for position in (1, 2))
    (result,) = b.fused(
        linear,
        *(b.rows(source(products[0])), weights, biases if any(biases) else []),
        *(
            [operand.as_matrix(b) for operand in operands],
            "" if expression == PRODUCTS[0] else formula,
            dtype(end),
        ),
        *([], "", False, False, [], None),
    )
    replace(end, b.reshape(result, shape(end)))


def fuse_mlp(node: Node) -> str | None:
    """An MLP's first half: one or two linears and an activation whose result goes into another linear."""
    if not (match := _match(node)).is_mlp():
        return None
    _rewrite(*match)
    return "mlp"


def fuse(node: Node) -> None:
    if not (match := _match(node)).is_mlp():
        _rewrite(*match)


def unfused_activations(graph: Graph) -> list[Node]:
    """Elementwise nodes left between two fused linears."""
    return [
        behind
        for node in graph.find_nodes(op="call_function", target=linear)
        if is_elementwise(behind := _matrix_behind(source(node)))
    ]


def explain_unfused(activation: Node) -> None:
    """Raises the reason why an activation did not become the epilogue of the linear before it."""
    seen, pending = {activation}, [activation]
    while pending and len(seen) < 32:
        for each in map(_matrix_behind, filter(is_tensor, pending.pop().all_input_nodes)):
            if each.target is operator.getitem and calls(source(each), linear):
                unknown = [node for node in seen if packet(node) not in LIFTS and not calls(node, CAST)]
                if unknown:
                    raise NearMiss(f"no formula can hold {unknown[0].target}")
                raise NearMiss("a value inside its activation has another user, or an operand does not fit")
            if is_elementwise(each) and each not in seen:
                seen.add(each)
                pending.append(each)
