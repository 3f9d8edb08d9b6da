"""Gives each kind of operation one spelling, so that every rule is written once.

Views become reshape, permute, slice and expand; products become matmul; constants become full; and what
does nothing disappears. A respelling takes the call's arguments and returns its replacement, or None.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from ..torch_internals import arguments, real_tensors
from .builder import Builder
from .cleanup import clean_up
from .einsum import einsum_as_matmul
from .nodes import (
    EXPAND,
    FULL,
    MATMUL,
    SOFTMAX,
    VIEWS,
    aten,
    calls,
    constant,
    count,
    dtype,
    has_tag,
    inputs,
    is_pinned,
    is_random,
    is_tensor,
    packet,
    rank,
    same,
    same_shape,
    shape,
    source,
    value,
)

Respelling = Callable[..., Node | None]
_RESPELLINGS: dict[Any, Respelling] = {}


def _respells(*operators: Any) -> Callable[[Respelling], Respelling]:
    def register(function: Respelling) -> Respelling:
        _RESPELLINGS.update(dict.fromkeys(operators, function))
        return function

    return register


def canonicalise(graph: Graph) -> None:
    for node in list(graph.nodes):
        new = None
        if node.target is operator.getitem and not is_pinned(node):
            new = _piece(Builder(node), *node.args)  # type: ignore[arg-type]
        elif _is_constant_arithmetic(node):
            new = _folded(Builder(node), node)
        elif is_tensor(node) and (respell := _RESPELLINGS.get(packet(node))):
            new = respell(Builder(node), *inputs(node))
        if new is not None:
            node.replace_all_uses_with(new)
    clean_up(graph)
    _hoist_views_of_inputs(graph)


def _hoist_views_of_inputs(graph: Graph) -> None:
    """Weights are then ready wherever a fused operator comes to stand."""
    early = {node for node in graph.nodes if node.op == "placeholder" and not is_pinned(node)}
    last = max(graph.find_nodes(op="placeholder"), default=None)
    for node in list(graph.nodes):
        if last and calls(node, *VIEWS) and early.issuperset(node.all_input_nodes):
            last.append(node)
            early.add(last := node)


# What does nothing.


@_respells(aten.alias, aten.detach, aten.clone, aten.contiguous)
def _identity(b: Builder, x: Node, *_: Any) -> Node | None:
    return None if value(x).is_conj() or value(x).is_neg() else x


@_respells(aten.mul, aten.add, aten.sub)
def _neutral(b: Builder, x: Any, other: Any, *options: Any) -> Node | None:
    neutral = 1 if packet(b.anchor) in (aten.mul, aten.div) else 0
    unchanged = is_tensor(x) and dtype(x) == dtype(b.anchor) and same_shape(shape(x), shape(b.anchor))
    rounds = arguments(b.anchor).get("rounding_mode") is not None
    return x if constant(other) == neutral and unchanged and not rounds else None


# Views.


@_respells(aten.view, aten.view_as, aten.reshape, aten.reshape_as, aten._unsafe_view)
@_respells(aten.flatten, aten.unflatten, aten.squeeze, aten.unsqueeze)
def _reshape(b: Builder, x: Node, *_: Any) -> Node | None:
    return None if b.anchor.target is aten.view.dtype else b.reshape(x, shape(b.anchor))


@_respells(aten.permute)
def _permute(b: Builder, x: Node, order: list[int]) -> Node:
    return b.permute(x, order)


@_respells(aten.transpose, aten.swapaxes, aten.swapdims, aten.mT)
def _transpose(b: Builder, x: Node, *axes: int) -> Node:
    return b.transpose(x, *axes)


@_respells(aten.t, aten.numpy_T)
def _reverse_axes(b: Builder, x: Node) -> Node:
    return b.permute(x, range(rank(x))[::-1])


@_respells(aten.movedim, aten.moveaxis)
def _move_axes(b: Builder, x: Node, old: Any, new: Any) -> Node:
    with real_tensors():
        numbered = torch.empty(tuple(range(rank(x))), device="meta")
        order = numbered.movedim(old, new).shape if rank(x) else ()
    return b.permute(x, order)


@_respells(aten.expand, aten.expand_as, aten.broadcast_to)
def _expand(b: Builder, x: Node, *_: Any) -> Node:
    if calls(x, FULL):
        return b.full(shape(b.anchor), inputs(x)[1], b.anchor)
    return b.expand(source(x) if calls(x, EXPAND) else x, shape(b.anchor))


@_respells(aten.slice)
def _slice(b: Builder, x: Node, axis: int, start: Any, stop: Any, step: Any) -> Node | None:
    if same_shape(shape(x), shape(b.anchor)):
        return x
    b.anchor.args, b.anchor.kwargs = (x, axis % rank(x), 0 if start is None else start, stop, step), {}
    return None


@_respells(aten.narrow)
def _narrow(b: Builder, x: Node, axis: int, start: Any, length: Any) -> Node | None:
    if not isinstance(start, int) or isinstance(length, Node):
        return None
    start = start + shape(x)[axis] if start < 0 else start
    return b.slice(x, axis, start, start + length)


@_respells(aten.select)
def _select(b: Builder, x: Node, axis: int, index: Any) -> Node | None:
    if not isinstance(index, int):
        return None
    return b.reshape(b.slice(x, axis, index, index + 1 or None), shape(b.anchor))


@_respells(aten.index)
def _index_by_one_constant(b: Builder, x: Node, indices: list[Node | None]) -> Node | None:
    """`x[..., [i], :]` is a slice."""
    *before, last = indices
    if any(before) or not isinstance(index := constant(last), int) or isinstance(index, bool):
        return None
    in_range = isinstance(size := shape(x)[len(before)], int) and -size <= index < size
    is_single = last is not None and shape(last) == (1,)
    return b.slice(x, len(before), index, index + 1 or None) if is_single and in_range else None


def _piece(b: Builder, whole: Node, index: int) -> Node | None:
    """One result of an operator that returns several."""
    if packet(whole) is aten.unbind:
        x, axis = inputs(whole)
        return _select(b, x, axis, index)
    if packet(whole) in (aten.split, aten.split_with_sizes, aten.chunk):
        x, _, axis = inputs(whole)
        start = sum(piece.shape[axis] for piece in value(whole)[:index])
        return b.slice(x, axis, start, start + shape(b.anchor)[axis])
    if packet(whole) in (aten.var_mean, aten.std_mean) and len(given := arguments(whole)) == 4:
        x, axes, keep = given["self"], given["dim"], given["keepdim"]
        correction = given["correction"] if "correction" in given else int(given["unbiased"])
        if index == 0:
            spread = aten.var if packet(whole) is aten.var_mean else aten.std
            return b.call(spread.correction, x, axes, correction=correction, keepdim=keep)
        return b.call(aten.mean.dim, x, axes, keep)
    return None


@_respells(aten.repeat_interleave)
def _repeat_each(b: Builder, x: Node, repeats: Any, axis: Any = None, *_: Any) -> Node | None:
    if not isinstance(repeats, int) or axis is None:
        return None
    before, after = shape(x)[: axis % rank(x) + 1], shape(x)[axis % rank(x) + 1 :]
    repeated = b.expand(b.reshape(x, (*before, 1, *after)), (*before, repeats, *after))
    return b.reshape(repeated, shape(b.anchor))


@_respells(aten.cat, aten.concat, aten.concatenate)
def _cat(b: Builder, parts: list[Node], axis: int) -> Node | None:
    """A cat of one part stays: it is how a cache begins."""
    kept = [part for part in parts if rank(part) == rank(b.anchor) and not same(shape(part)[axis], 0)]
    return b.cat([b.cast(part, dtype(b.anchor)) for part in kept], axis) if kept else None


@_respells(aten.stack)
def _stack(b: Builder, parts: list[Node], axis: int) -> Node | None:
    sizes = list(shape(b.anchor))
    sizes[axis] = 1
    return _cat(b, [b.reshape(part, sizes) for part in parts], axis)


# Casts and constants.


@_respells(aten.to, aten._to_copy, aten.type_as)
def _cast(b: Builder, x: Node, *_: Any) -> Node | None:
    old, new = value(x), value(b.anchor)
    if old.layout != new.layout or arguments(b.anchor).get("pin_memory"):
        return None
    if constant(x) is not None:
        return _filled(b, constant(x))
    return b.cast(x, new.dtype) if old.device == new.device else None


def _filled(b: Builder, number: Any) -> Node | None:
    if not isinstance(number, int | float):
        return None
    with real_tensors():  # Formulas take the number as it is, so it is rounded here.
        rounded = torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else None)
        rounded_number = rounded.to(dtype(b.anchor)).item()
    return b.full(shape(b.anchor), rounded_number, b.anchor)


@_respells(aten.full, aten.full_like, aten.new_full, aten.scalar_tensor)
def _full(b: Builder, *_: Any) -> Node | None:
    given = arguments(b.anchor)
    return _filled(b, given.get("fill_value", given.get("s")))


_respells(aten.zeros, aten.zeros_like, aten.new_zeros)(lambda b, *_: _filled(b, 0))
_respells(aten.ones, aten.ones_like, aten.new_ones)(lambda b, *_: _filled(b, 1))


def _is_constant_arithmetic(node: Node) -> bool:
    """As Dynamo traces `np.sqrt(size)`."""
    if packet(node) is None or not is_tensor(node) or rank(node) or not has_tag(node, torch.Tag.pointwise):
        return False
    return not is_random(node) and all(constant(each) is not None for each in node.all_input_nodes)


def _folded(b: Builder, node: Node) -> Node | None:
    if not all(isinstance(each, Node | int | float | None) for each in inputs(node)):
        return None
    with real_tensors():
        args, kwargs = map_arg(
            (node.args, node.kwargs), lambda each: torch.tensor(constant(each), dtype=dtype(each))
        )
        number = node.target(*args, **kwargs).item()  # type: ignore[operator]
    return _filled(b, number)


@_respells(aten.lift_fresh_copy, aten.lift_fresh)
def _literal(b: Builder, attribute: Node) -> Node | None:
    """`torch.tensor(...)` with one element or none."""
    if attribute.op != "get_attr":
        return None
    literal = getattr(attribute.graph.owning_module, str(attribute.target))
    if literal.numel() > 1 or type(literal) is not torch.Tensor:
        return None
    with real_tensors():
        number = literal.item() if literal.numel() else 0
    return _filled(b, number)


# Products and softmax.


@_respells(aten.mm, aten.bmm)
def _matmul(b: Builder, left: Node, right: Node, *out_dtype: Any) -> Node | None:
    return None if out_dtype else b.call(MATMUL, left, right)


@_respells(aten.addmm, aten.baddbmm)
def _matmul_and_add(b: Builder, addend: Node, left: Node, right: Node, *factors: Any) -> Node | None:
    if len(factors) != 2:
        return None
    beta, alpha = factors
    product = b.call(MATMUL, left, right)
    if constant(alpha) != 1:
        product = b.call(aten.mul.Tensor, product, alpha)
    # With a beta of zero the addend is ignored, even if it holds NaN.
    return product if constant(beta) == 0 else b.call(aten.add.Tensor, product, addend, alpha=beta)


_respells(aten.einsum)(lambda b, equation, operands, path: einsum_as_matmul(b, equation, operands))


def _first_result_of(node: Any) -> Any:
    return source(node) if calls(node, operator.getitem) and node.args[1] == 0 else node


def _reduced_axis(node: Any, *reductions: Any) -> int | None:
    """The one axis that a reduction keeps with size 1."""
    node = _first_result_of(node)
    if (
        packet(node) not in reductions
        or not (given := arguments(node)).get("keepdim")
        or not rank(source(node))
    ):
        return None
    axes = [given["dim"]] if isinstance(given["dim"], int) else given["dim"] or ()
    return axes[0] % rank(source(node)) if len(axes) == 1 else None


def _softmax_of(b: Builder, x: Node, axis: int) -> Node:
    """softmax(x - max(x)) = softmax(x)"""
    if (
        calls(x, aten.sub.Tensor)
        and inputs(x)[2] == 1
        and _reduced_axis(inputs(x)[1], aten.amax, aten.max) == axis
    ):
        scores, peak, _ = inputs(x)
        x = scores if scores is source(_first_result_of(peak)) else x
    return b.call(SOFTMAX, b.cast(x, dtype(b.anchor)), axis)


@_respells(aten.softmax, aten._softmax, aten.special_softmax)
def _softmax(b: Builder, x: Node, axis: int, _: Any) -> Node | None:
    return _softmax_of(b, x, axis % rank(x)) if rank(x) else None


@_respells(aten.div)
def _division(b: Builder, x: Any, other: Any, *rounding: Any) -> Node | None:
    """exp(x) / sum(exp(x)) = softmax(x)"""
    axis = _reduced_axis(other, aten.sum)
    if axis is not None and packet(x) is aten.exp and source(other) is x and not any(rounding):
        return _softmax_of(b, source(x), axis)
    return _neutral(b, x, other)


@_respells(aten.prelu)
def _prelu(b: Builder, x: Node, slope: Node) -> Node:
    """Its slopes lie along the second axis."""
    slope = b.reshape(slope, (count(shape(slope)), *[1] * (rank(x) - 2)) if rank(x) > 1 else ())
    return b.call(aten.where.self, b.call(aten.gt.Scalar, x, 0), x, b.call(aten.mul.Tensor, x, slope))


@_respells(aten.view_as_real)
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

    return _stack(b, [part(aten.sub.Tensor, first, second), part(aten.add.Tensor, second, first)], -1)


@_respells(aten.max, aten.min)
def _extreme_of_two(b: Builder, *given: Any) -> Node | None:
    targets = {aten.max.other: aten.maximum.default, aten.min.other: aten.minimum.default}
    return next((b.call(new, *given) for old, new in targets.items() if b.anchor.target is old), None)


@_respells(aten.glu)
def _glu(b: Builder, x: Node, axis: int) -> Node:
    half = shape(b.anchor)[axis]
    gate = b.call(aten.sigmoid.default, b.slice(x, axis, half, None))
    return b.call(aten.mul.Tensor, b.slice(x, axis, 0, half), gate)
