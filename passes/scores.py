"""Proves that a softmax sits between two matmuls as attention's does, and lifts the scores' formula."""

import math
from typing import NamedTuple

import sympy
import torch
from sympy import Basic
from torch.fx import Node

from .builder import Builder
from .chain import Chain, Operand, rounded
from .elementwise import LIFTS
from .nodes import (
    CAST,
    CAT,
    LINEAR,
    MATMUL,
    PERMUTE,
    RESHAPE,
    SLICE,
    NearMiss,
    Size,
    aten,
    calls,
    constant,
    count,
    dtype,
    inputs,
    is_tensor,
    packet,
    rank,
    same,
    same_shape,
    shape,
    source,
    unwidened,
)

PRODUCT = sympy.Symbol("product")
_Order = tuple[int, ...]


class Scores(Chain):
    """The chain from `queries @ keys`, through views as well.

    Each node has an order: permuted by it, the node is a plain reshape of the product. That says which
    axis holds the keys even where all sizes are equal.
    """

    def __init__(self, product: Node) -> None:
        super().__init__({product: PRODUCT})
        self.product = product
        self.orders: dict[Node, _Order] = {product: tuple(range(rank(product)))}

    def follow(self, node: Node) -> Basic | None:
        order = self.order_of(node)
        if order is None:
            return None
        self.orders[node] = order
        return self.values[source(node)] if calls(node, PERMUTE, RESHAPE) else self.lift(node)

    def arranged_alike(self, first: Node, second: Node) -> bool:
        return super().arranged_alike(first, second) and self.orders[first] == self.orders[second]

    def order_of(self, node: Node) -> _Order | None:
        if calls(node, PERMUTE):
            x, permutation = inputs(node)
            return tuple(permutation.index(axis) for axis in self.orders[x])
        if calls(node, RESHAPE):
            return tuple(range(rank(node))) if self.is_in_order(source(node)) else None
        inside = [each for each in node.all_input_nodes if each in self.orders]
        agree = is_tensor(node) and all(same_shape(shape(each), shape(node)) for each in inside)
        return self.orders[inside[0]] if agree and len({self.orders[each] for each in inside}) == 1 else None

    def is_in_order(self, node: Node) -> bool:
        axes = [axis for axis in self.orders[node] if not same(shape(node)[axis], 1)]
        return axes == sorted(axes)

    def holds_keys(self, node: Node, axis: int) -> bool:
        inner = self.orders[node][self.orders[node].index(axis) + 1 :]
        keys = shape(self.product)[-1]
        is_innermost = same(keys, 1) or all(same(shape(node)[each], 1) for each in inner)
        return is_innermost and same(shape(node)[axis], keys)

    def in_frame(self, b: Builder, operand: Operand, frame: tuple[Size, ...]) -> Node:
        """An operand, arranged to broadcast against the product reshaped to `frame`."""
        order = self.orders[operand.reader]
        ordered = b.permute(b.with_rank(operand.tensor(b), len(order)), order)
        return b.regroup(ordered, [shape(operand.reader)[axis] for axis in order], frame)


class SpelledOut(NamedTuple):
    scores: Scores
    expression: Basic
    mixing: Node
    """The matmul of the weights with the values."""
    sink: Operand | None
    zero_empty_rows: bool


def _products_behind(node: Node) -> list[Node]:
    """The matmuls that the scores may come from, nearest first. Smaller inputs are masks and biases."""
    found, pending = [], [node]
    seen: set[Node] = set()
    while pending and len(seen) < 64:
        each = pending.pop(0)
        if each in seen or not is_tensor(each) or packet(each) is None or calls(each, LINEAR):
            continue
        seen.add(each)
        if calls(each, MATMUL):
            found.append(each)
        else:
            tensors = filter(is_tensor, each.all_input_nodes)
            pending += (x for x in tensors if calls(each, CAT) or same(count(shape(x)), count(shape(each))))
    return [each for each in found if all(rank(side) > 1 for side in inputs(each))]


def match(softmax: Node) -> SpelledOut | None:
    """None if this is no attention at all, such as a softmax over classes."""
    misses = []
    for product in _products_behind(source(softmax)):
        try:
            return _match(product, softmax)
        except NearMiss as miss:
            misses.append(miss)
    if misses and _reaches_a_matmul(softmax):
        raise misses[0]
    return None


def mixings(softmax: Node) -> int:
    """How many products take a softmax's weights. Each becomes an attention of its own."""
    while len(softmax.users) == 1 and calls(user := next(iter(softmax.users)), CAST, PERMUTE, RESHAPE):
        softmax = user
    return len(softmax.users) if all(calls(user, MATMUL) for user in softmax.users) else 1


def _reaches_a_matmul(node: Node, steps: int = 6) -> bool:
    return steps > 0 and any(calls(user, MATMUL) or _reaches_a_matmul(user, steps - 1) for user in node.users)


def _without_sink(softmax: Node) -> tuple[Node, Node, Node | None]:
    """The keys' scores and weights, and the score of one more key whose weight is dropped."""
    logits, axis, _ = inputs(softmax)
    joined, weights = unwidened(logits), next(iter(softmax.users), softmax)
    while calls(weights, CAST) and dtype(weights).is_floating_point and len(weights.users) == 1:
        (weights,) = weights.users
    if (
        calls(joined, CAT)
        and len(source(joined)) == 2
        and inputs(joined)[1] == axis
        and calls(weights, SLICE)
    ):
        scores, sink = source(joined)
        is_private = all(len(each.users) == 1 for each in (joined, logits, softmax))
        _, sliced_axis, start, _, step = inputs(weights)
        keeps_keys = (sliced_axis, start, step) == (axis, 0, 1) and same_shape(shape(weights), shape(scores))
        if is_private and keeps_keys and same(shape(sink)[axis], 1):
            return scores, weights, sink
    return logits, softmax, None


def _zeroed_where_masked(logits: Node, weights: Node) -> Node | None:
    """The weights with a zero wherever the score was set to -inf, which only changes a fully masked row."""
    user = next(iter(weights.users), None)
    if (
        len(weights.users) != 1
        or packet(user) is not aten.masked_fill
        or packet(logits) is not aten.masked_fill
    ):
        return None
    assert user
    (_, mask, lowest), (_, again, zero) = inputs(logits), inputs(user)
    return user if mask is again and (constant(lowest), constant(zero)) == (-math.inf, 0) else None


def _match(product: Node, softmax: Node) -> SpelledOut:
    scores, axis, (logits, weights, sink) = Scores(product), inputs(softmax)[1], _without_sink(softmax)
    ends = scores.grow(lambda node: scores.follow(node) if node < softmax else None)
    if logits not in scores.values:
        blocker = min(user for each in scores.values for user in each.users if user not in scores.values)
        known = packet(blocker) in LIFTS or calls(blocker, RESHAPE)
        raise NearMiss(
            f"the scores pass through {blocker.target}" + (" in a way no formula can hold" * known)
        )
    if logits not in (product, *ends) or len(logits.users) > 1:
        raise NearMiss("the scores have another user")
    if not scores.holds_keys(logits, axis):
        raise NearMiss("the softmax is not over the keys")

    zeroed = _zeroed_where_masked(logits, weights)
    weights = zeroed or weights
    scores.orders[weights] = scores.orders[logits]
    while True:
        user = next(iter(weights.users))
        if all(calls(each, MATMUL) for each in weights.users):
            break
        if len(weights.users) != 1:
            raise NearMiss("the attention weights have another user, as with output_attentions")
        is_float_cast = calls(user, CAST) and dtype(user).is_floating_point
        if not (is_float_cast or calls(user, PERMUTE, RESHAPE)) or (order := scores.order_of(user)) is None:
            raise NearMiss(f"the attention weights pass through {user.target}")
        weights, scores.orders[user] = user, order
    left, values = inputs(user)
    rows_kept = scores.is_in_order(weights) and same_shape(shape(weights)[-2:], shape(product)[-2:])
    if left is not weights or values is weights or rank(values) < 2 or not rows_kept:
        raise NearMiss("the second matmul does not sum over the keys")
    if not same_shape(shape(user)[:-1], shape(weights)[:-1]):
        raise NearMiss("the values have batch axes that the weights lack")

    # Float16 holds a mask's -65504 plus a score only coarsely, which decides what a fully masked row gets.
    expression, last = scores.values[logits], logits
    while calls(last, CAST, RESHAPE, PERMUTE):
        last = source(last)
    if dtype(last) == torch.float16 and scores.used_operands(expression):
        expression = rounded(expression, torch.float16)
    return SpelledOut(
        scores,
        expression,
        user,
        scores.operands[scores.operand(sink, logits)] if sink else None,
        bool(zeroed),
    )
