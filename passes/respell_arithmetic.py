"""Products become matmul, softmax gets one spelling, and arithmetic that does nothing disappears."""

import operator
from typing import Any

from torch.fx import Node

from ..torch_internals import arguments
from .builder import Builder
from .einsum import einsum_as_matmul
from .nodes import (
    MATMUL,
    RESHAPE,
    SOFTMAX,
    aten,
    calls,
    constant,
    count,
    dtype,
    inputs,
    is_tensor,
    packet,
    rank,
    same_shape,
    shape,
    source,
    uncast,
    unwidened,
    value,
)
from .respell_views import stack
from .respelling import respells


@respells(aten.add, aten.sub)
def _neutral(b: Builder, x: Any, other: Any, *options: Any) -> Node | None:
    neutral = 1 if packet(b.anchor) in (aten.mul, aten.div) else 0
    unchanged = is_tensor(x) and dtype(x) == dtype(b.anchor) and same_shape(shape(x), shape(b.anchor))
    rounds = arguments(b.anchor).get("rounding_mode") is not None
    return x if constant(other) == neutral and unchanged and not rounds else None


@respells(aten.mm, aten.bmm)
def _matmul(b: Builder, left: Node, right: Node, *out_dtype: Any) -> Node | None:
    return None if out_dtype else b.call(MATMUL, left, right)


@respells(aten.addmm, aten.baddbmm)
def _matmul_and_add(b: Builder, addend: Node, left: Node, right: Node, *factors: Any) -> Node | None:
    if len(factors) != 2:
        return None
    beta, alpha = factors
    product = b.call(MATMUL, left, right)
    if constant(alpha) != 1:
        product = b.call(aten.mul.Tensor, product, alpha)
    # With a beta of zero the addend is ignored, even if it holds NaN.
    return product if constant(beta) == 0 else b.call(aten.add.Tensor, product, addend, alpha=beta)


respells(aten.einsum)(lambda b, equation, operands, path: einsum_as_matmul(b, equation, operands))


def _first_result_of(node: Any) -> Any:
    return source(node) if calls(node, operator.getitem) and not any(node.args[1:]) else node


def _reduced_axis(node: Any, *reductions: Any) -> int | None:
    """The one axis that a reduction keeps with size 1."""
    node = _first_result_of(node)
    given = arguments(node) if packet(node) in reductions else {}
    if not given.get("keepdim") or not rank(source(node)):
        return None
    axes = [given["dim"]] if isinstance(given["dim"], int) else given["dim"] or []
    return axes[0] % rank(source(node)) if len(axes) == 1 else None


def _softmax_of(b: Builder, x: Node, axis: int) -> Node:
    """softmax(x - max(x)) = softmax(x)"""
    if (
        calls(shifted := unwidened(x), aten.sub.Tensor)
        and inputs(shifted)[2] == 1
        and _reduced_axis(inputs(shifted)[1], aten.amax, aten.max) == axis
    ):
        scores, peak, _ = inputs(shifted)
        x = scores if scores is source(_first_result_of(peak)) else x
    return b.call(SOFTMAX, b.cast(x, dtype(b.anchor)), axis)


@respells(aten.softmax, aten._softmax, aten.special_softmax)
def _softmax(b: Builder, x: Node, axis: int, _: Any) -> Node | None:
    return _softmax_of(b, x, axis % rank(x)) if rank(x) else None


@respells(aten.div)
def _division(b: Builder, x: Any, other: Any, *rounding: Any) -> Node | None:
    """exp(x) / sum(exp(x)) = softmax(x)"""
    axis = _reduced_axis(other, aten.sum)
    if axis is not None and packet(x) is aten.exp and source(other) is x and not any(rounding):
        return _softmax_of(b, source(x), axis)
    return _neutral(b, x, other)


def _with_sink(b: Builder, mixed: Any, share: Any) -> Node | None:
    """softmax(x) * sigmoid(logsumexp(x) - s) = softmax(cat([x, s]))[..., :-1]"""
    if not (calls(mixed, MATMUL) and is_tensor(share) and same_shape(shape(share), (*shape(mixed)[:-1], 1))):
        return None
    (weights, values), share = inputs(mixed), uncast(share)
    share = uncast(source(share)) if calls(share, RESHAPE) else share
    if packet(share) is not aten.sigmoid:
        return None
    softmax, gap = uncast(weights), uncast(source(share))
    if not (calls(softmax, SOFTMAX) and calls(gap, aten.sub.Tensor) and inputs(gap)[2] == 1):
        return None
    (total, sink, _), scores, last = inputs(gap), uncast(source(softmax)), rank(softmax) - 1
    if not (calls(total, aten.logsumexp.default) and uncast(source(total)) is scores and is_tensor(sink)):
        return None
    axes, rows = {axis % rank(scores) for axis in (*inputs(total)[1], inputs(softmax)[1])}, shape(scores)[:-1]
    fits = same_shape(shape(gap), shape(total)) and same_shape(rows, shape(mixed)[:-1])
    if axes != {last} or not fits or dtype(b.anchor) != dtype(mixed):
        return None
    sink = b.cast(b.regroup(sink, shape(gap), (*rows, 1)), dtype(softmax))
    joined = b.cat([source(softmax), b.expand(sink, (*rows, 1))], last)
    return b.call(MATMUL, b.cast(b.slice(b.call(SOFTMAX, joined, last), last, 0, -1), dtype(weights)), values)


@respells(aten.mul)
def _product(b: Builder, x: Any, other: Any) -> Node | None:
    return _neutral(b, x, other) or _with_sink(b, x, other) or _with_sink(b, other, x)


@respells(aten.prelu)
def _prelu(b: Builder, x: Node, slope: Node) -> Node:
    """Its slopes lie along the second axis."""
    slope = b.reshape(slope, [count(shape(slope))] + [1] * (rank(x) - 2) if rank(x) > 1 else [])
    return b.call(aten.where.self, b.call(aten.gt.Scalar, x, 0), x, b.call(aten.mul.Tensor, x, slope))


@respells(aten.view_as_real)
def _complex_product(b: Builder, product: Node) -> Node | None:
    """(a + ib)(c + id) = (ac - bd) + i(bc + ad)"""
    if not calls(product, aten.mul.Tensor):
        return None
    pairs, factor = sorted(inputs(product), key=lambda each: packet(each) is not aten.view_as_complex)
    if packet(pairs) is not aten.view_as_complex or not is_tensor(factor):
        return None
    if dtype(factor) != dtype(pairs) or value(factor).is_conj():
        return None
    first, second = (b.reshape(b.slice(source(pairs), -1, side, side + 1), shape(pairs)) for side in (0, 1))
    cos, sin = b.call(aten.real.default, factor), b.call(aten.imag.default, factor)

    def part(combine: Any, straight: Node, turned: Node) -> Node:
        return b.call(combine, b.call(aten.mul.Tensor, straight, cos), b.call(aten.mul.Tensor, turned, sin))

    return stack(b, [part(aten.sub.Tensor, first, second), part(aten.add.Tensor, second, first)], -1)


@respells(aten.max, aten.min)
def _extreme_of_two(b: Builder, *given: Any) -> Node | None:
    targets = {aten.max.other: aten.maximum.default, aten.min.other: aten.minimum.default}
    return next((b.call(new, *given) for old, new in targets.items() if b.anchor.target is old), None)


@respells(aten.glu)
def _glu(b: Builder, x: Node, axis: int) -> Node:
    half = shape(b.anchor)[axis]
    gate = b.call(aten.sigmoid.default, b.slice(x, axis, half, None))
    return b.call(aten.mul.Tensor, b.slice(x, axis, 0, half), gate)


def moment_of_pair(b: Builder, whole: Node, index: int) -> Node | None:
    if packet(whole) in (aten.var_mean, aten.std_mean) and len(given := arguments(whole)) == 4:
        x, axes, keep = given["self"], given["dim"], given["keepdim"]
        correction = given["correction"] if "correction" in given else int(given["unbiased"])
        if index == 0:
            spread = aten.var if packet(whole) is aten.var_mean else aten.std
            return b.call(spread.correction, x, axes, correction=correction, keepdim=keep)
        return b.call(aten.mean.dim, x, axes, keep)
    return None


@respells(aten.conv2d)
def _patches(
    build: Builder, x: Node, weight: Node, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> Node | None:
    """An image cut into patches that do not overlap is a linear. cuDNN is slow with so few channels."""
    width, channels, *patch = shape(weight)
    is_plain = groups == 1 and set(padding) == {0} and set(dilation) == {1} and value(weight).is_contiguous()
    if not (is_plain and rank(x) == 4 and all(isinstance(each, int) for each in (channels, *patch))):
        return None
    (batch, _, high, wide), (down, across) = shape(x), patch
    is_tiled = [*stride, *stride][:2] == patch and same_shape((high % down, wide % across), (0, 0))
    if not is_tiled or channels > 4 or down * across < 16:
        return None
    grid = (batch, high // down, wide // across)
    cut = build.reshape(x, (batch, channels, grid[1], down, grid[2], across))
    rows = build.reshape(build.permute(cut, (0, 2, 4, 1, 3, 5)), (*grid, channels * down * across))
    product = build.call(MATMUL, rows, build.transpose(build.reshape(weight, (width, shape(rows)[-1]))))
    return build.permute(build.call(aten.add.Tensor, product, bias) if bias else product, (0, 3, 1, 2))
