"""Recognises attention, given as SDPA or spelled out, and brings it to [batch, heads, length, size]."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import sympy
import torch
from sympy import Basic
from torch.fx import Graph, Node

from ..triton_kernels.attention import LARGEST_HEAD, attention
from . import scores
from .builder import Builder, replace
from .chain import Chain, Operand
from .elementwise import add, mul, number, where
from .nodes import (
    CAST,
    EXPAND,
    PERMUTE,
    RESHAPE,
    SOFTMAX,
    NearMiss,
    Size,
    aten,
    calls,
    constant,
    count,
    dtype,
    inputs,
    is_tensor,
    is_widening,
    packet,
    require_kernel_dtype,
    same,
    same_shape,
    shape,
    source,
    value,
)
from .scores import PRODUCT

SDPA = aten.scaled_dot_product_attention.default


class _Attention(NamedTuple):
    result: Node
    q: Node
    k: Node
    v: Node
    """Each is [..., length, size]."""
    batches: tuple[tuple[Size, ...], ...]
    """The leading axes that each of the three broadcasts to."""
    chain: Chain
    score: Basic
    in_frame: Callable[[Builder, Operand, tuple[Size, ...]], Node]
    zero_empty_rows: bool = False
    causal: bool = False
    sink: Operand | None = None


def anchors(graph: Graph) -> list[Node]:
    found = (node for node in graph.nodes if calls(node, SDPA, SOFTMAX))
    return [node for node in found for _ in range(scores.mixings(node) if calls(node, SOFTMAX) else 1)]


def _from_sdpa(node: Node) -> _Attention:
    q, k, v, mask, dropout, causal, scale, grouped = inputs(node)
    if dropout:
        raise NearMiss("it has dropout")
    chain = Chain({})
    scale = 1 / math.sqrt(int(shape(q)[-1])) if scale is None else scale
    score = mul(PRODUCT, chain.operand(scale, node) if isinstance(scale, Node) else number(scale))
    if mask is not None:
        operand = chain.operand(mask, node)
        score = where(operand, score, -sympy.oo) if dtype(mask) == torch.bool else add(score, operand)
    batch = shape(node)[:-2]
    batches = tuple((*batch[:-1], shape(each)[-3]) if grouped else batch for each in (k, v))

    def in_frame(b: Builder, operand: Operand, frame: tuple[Size, ...]) -> Node:
        return b.regroup(operand.tensor(b), (*batch, *frame[2:]), frame)

    return _Attention(node, q, k, v, (batch, *batches), chain, score, in_frame, True, bool(value(causal)))


def _from_softmax(softmax: Node) -> _Attention | None:
    if (found := scores.match(softmax)) is None:
        return None
    product, mixing = found.scores.product, found.mixing
    q, k = inputs(product)
    batches = (shape(product)[:-2], shape(product)[:-2], shape(mixing)[:-2])
    k = Builder(mixing).transpose(k)
    return _Attention(
        mixing,
        q,
        k,
        inputs(mixing)[1],
        batches,
        found.scores,
        found.expression,
        found.scores.in_frame,
        found.zero_empty_rows,
        sink=found.sink,
    )


def _batch_and_heads(found: _Attention) -> tuple[Size, Size]:
    """Splits the leading axes in two. Where they were merged for a bmm, a view nearby tells how."""
    batch = found.batches[0]
    if len(batch) > 1:
        return batch[0], count(batch[1:])
    if not same(count(found.batches[1]), count(batch)):  # Only heads can be grouped.
        return 1, count(batch)
    for node in (found.k, found.v, found.q, *found.chain.values):
        sizes = shape(source(node) if calls(node, RESHAPE) else node)
        if len(sizes) > 3 and same(count(sizes[:-2]), count(batch)):
            return sizes[0], count(sizes[1:-2])
    return count(batch), 1


def _peeled(b: Builder, x: Node, factors: list[Any] | None) -> Node:
    """`x` without widening casts and, if `factors` is there to collect them, without constant factors."""
    if calls(x, PERMUTE, RESHAPE, EXPAND):
        inner = _peeled(b, source(x), factors)
        rebuild: Any = b.permute if calls(x, PERMUTE) else b.reshape if calls(x, RESHAPE) else b.expand
        return x if inner is source(x) else rebuild(inner, inputs(x)[1])
    if is_widening(x):
        return _peeled(b, source(x), factors)
    if (
        factors is not None
        and x.target in (aten.mul.Tensor, aten.div.Tensor)
        and len(x.users) == 1
        and packet(x)
    ):
        inner, factor = inputs(x)
        if (
            constant(factor)
            and is_tensor(inner)
            and dtype(inner) == dtype(x)
            and same_shape(shape(inner), shape(x))
        ):
            factors.append(constant(factor) ** (1 if packet(x) is aten.mul else -1))
            return _peeled(b, inner, factors)
    return x


def _ungrouped(b: Builder, x: Node, axis: int = 1) -> Node:
    """`x` with each run of repeated heads along `axis` reduced to one head."""
    if calls(x, PERMUTE):
        inner, order = inputs(x)
        return b.permute(_ungrouped(b, inner, order[axis]), order)
    repeated = source(x) if calls(x, RESHAPE) else x
    if not calls(repeated, EXPAND):
        return x
    sizes, old, new = shape(x), shape(source(repeated)), shape(repeated)
    end = len(new) - (len(sizes) - axis - 1)
    if end <= axis or not same_shape((*new[:axis], *new[end:]), (*sizes[:axis], *sizes[axis + 1 :])):
        return x
    if not same(old[end - 1], 1):
        return x
    single = b.expand(source(repeated), (*new[: end - 1], 1, *new[end:]))
    return b.reshape(single, (*sizes[:axis], count(new[axis : end - 1]), *sizes[axis + 1 :]))


def _check(found: _Attention) -> None:
    require_kernel_dtype(found.q, found.k, found.v)
    if max(int(shape(found.q)[-1]), int(shape(found.v)[-1])) > LARGEST_HEAD:
        raise NearMiss(f"its heads are larger than {LARGEST_HEAD}")
    if not same(count(found.batches[1]), count(found.batches[2])):
        raise NearMiss("keys and values have different numbers of heads")


def fuse(anchor: Node) -> str | None:
    found = _from_sdpa(anchor) if calls(anchor, SDPA) else _from_softmax(anchor)
    if found is None:
        return None
    _check(found)
    b = Builder(found.result)
    batch, heads = _batch_and_heads(found)

    def in_heads(x: Node, leading: tuple[Size, ...]) -> Node:
        own_heads = heads if same(count(leading), count(found.batches[0])) else count(leading) // batch
        return b.reshape(b.expand(x, (*leading, *shape(x)[-2:])), (batch, own_heads, *shape(x)[-2:]))

    q, k, v = map(in_heads, (found.q, found.k, found.v), found.batches)
    factors: list[Any] = []
    q, k = _peeled(b, q, factors), _peeled(b, k, factors)
    # Values may only be mixed in their narrow dtype if the model rounds the result to it anyway.
    if _is_rounded_to(found.result, dtype(narrow := _peeled(b, v, None))):
        v = narrow
    single_k, single_v = _ungrouped(b, k), _ungrouped(b, v)
    if same(shape(single_k)[1], shape(single_v)[1]):
        k, v = single_k, single_v
    common = torch.promote_types(torch.promote_types(dtype(q), dtype(k)), dtype(v))

    score = found.score
    if factors:
        with sympy.evaluate(False):
            score = score.xreplace({PRODUCT: mul(PRODUCT, number(math.prod(factors)))})
    formula, operands = found.chain.formula(score, [PRODUCT])
    frame = (batch, heads, shape(q)[2], shape(k)[2])
    (result,) = b.fused(
        attention,
        *(b.cast(each, common) for each in (q, k, v)),
        *(
            [found.in_frame(b, operand, frame) for operand in operands],
            formula,
            found.causal,
            found.zero_empty_rows,
        ),
        *([], [], 0, False, [], "none", [found.in_frame(b, found.sink, frame)] if found.sink else []),
        *([], ""),
    )
    replace(found.result, b.cast(b.reshape(result, shape(found.result)), dtype(found.result)))
    return "attention"


def _is_rounded_to(node: Node, narrow: torch.dtype) -> bool:
    return dtype(node) == narrow or all(
        calls(user, CAST, PERMUTE, RESHAPE) and _is_rounded_to(user, narrow) for user in node.users
    )
