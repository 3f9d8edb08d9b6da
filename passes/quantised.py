"""Gives a product with a weight that came quantised one spelling: `linear(x, widen(codes, scales))`.

Every rule then sees an ordinary linear, and `codes.py` has it read the codes where they lie. Any other format
stays the operators that it was.
"""

import torch
from torch.fx import Graph, Node

from ..triton_kernels.widen import RUN, widen
from .builder import Builder, just_after, replace
from .cleanup import clean_up
from .codes import rows_of
from .nodes import (
    CAST,
    CAT,
    KERNEL_DTYPES,
    LINEAR,
    MATMUL,
    PERMUTE,
    RESHAPE,
    SLICE,
    aten,
    calls,
    constant,
    dtype,
    inputs,
    is_pinned,
    is_tensor,
    keeps_rows,
    rank,
    same_shape,
    shape,
    source,
    uncast,
    value,
)

_BYTES = (torch.int8, torch.float8_e4m3fn)
_INT4_PRODUCT = aten._weight_int4pack_mm.default


def _is_fixed_input(node: Node) -> bool:
    is_input = is_tensor(node) and node.op == "placeholder" and not is_pinned(node)
    return is_input and all(isinstance(size, int) for size in (*shape(node), *value(node).stride()))


def _only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _byte_codes(node: Node, is_transposed: bool) -> Node | None:
    """The input that a matrix is, or is the transpose of, apart from casts that keep every code."""
    if calls(node, CAST) and dtype(node) in KERNEL_DTYPES:
        return _byte_codes(source(node), is_transposed)
    if calls(node, PERMUTE) and rank(node) == 2:
        return _byte_codes(source(node), not is_transposed)
    is_codes = _is_fixed_input(node) and dtype(node) in _BYTES and rank(node) == 2
    return node if is_codes and not is_transposed and value(node).stride(1) == 1 else None


def _row_scales(node: Node, codes: Node, axis: int) -> Node | None:
    """The input behind a factor with one number for all rows of `codes`, or one for each along `axis`."""
    if not is_tensor(node) or not all(isinstance(size, int) for size in shape(node)):
        return None
    sizes = {place: size for place, size in enumerate(shape(node), -rank(node)) if size != 1}
    while calls(node, RESHAPE, PERMUTE) or uncast(node) is not node:
        node = source(node)
    if (
        not _is_fixed_input(node)
        or dtype(node) not in KERNEL_DTYPES
        or value(node).device != value(codes).device
    ):
        return None
    is_one_row = [size for size in shape(node) if size != 1] == [*sizes.values()]
    return node if is_one_row and sizes in ({}, {axis: shape(codes)[0]}) else None


def _scaled_before(weight: Node, is_transposed: bool) -> tuple[Node, Node] | None:
    """x @ (codes * scales).T"""
    if calls(weight := uncast(weight), PERMUTE):
        return _scaled_before(source(weight), not is_transposed)
    if calls(weight, aten.mul.Tensor) and all(map(is_tensor, factors := inputs(weight))):
        for matrix, factor in (factors, factors[::-1]):
            codes = _byte_codes(matrix, is_transposed)
            if codes and (scales := _row_scales(factor, codes, -1 if is_transposed else -2)):
                return codes, scales
    return None


def _scaled_after(product: Node, weight: Node, is_transposed: bool) -> tuple[Node, Node, Node] | None:
    """(x @ codes.T) * scales"""
    codes, end = _byte_codes(weight, is_transposed), _only_user(product)
    if not (codes and end and calls(end, aten.mul.Tensor)):
        return None
    left, right = inputs(end)
    scales = _row_scales(right if left is product else left, codes, -1)
    is_alike = dtype(end) == dtype(product) and same_shape(shape(end), shape(product))
    return (codes, scales, end) if scales and is_alike else None


def _rewrite(end: Node, x: Node, codes: Node, scales: Node, bias: Node | None = None) -> None:
    """It takes the shape that its rows go on in, so that a bias which follows can join it."""
    depth = shape(x)[-1]
    (weight,) = just_after(codes, scales).fused(widen, codes, scales, None, depth, dtype(x))
    if (user := _only_user(end)) and keeps_rows(user):
        end = user
    b = Builder(end)
    replace(end, b.call(LINEAR, b.reshape(x, (*shape(end)[:-1], depth)), weight, bias))


def _respell_bytes(product: Node) -> None:
    x, weight, bias, *_ = *inputs(product), None
    is_transposed = calls(product, MATMUL)
    if rank(weight) != 2 or dtype(x) not in KERNEL_DTYPES or not isinstance(shape(x)[-1], int):
        return
    if before := _scaled_before(weight, is_transposed):
        codes, scales, end = *before, product
    elif bias is None and (after := _scaled_after(product, weight, is_transposed)):
        codes, scales, end = after
    else:
        return
    b = just_after(scales)
    column = b.expand(b.reshape(scales, (value(scales).numel(), 1)), (shape(codes)[0], 1))
    _rewrite(end, x, codes, column, bias)


def has_our_tiles(device: torch.device) -> bool:
    """The operator's codes lie in another order on each kind of device."""
    return device.type == "cuda" and not torch.version.hip


def _respell_int4(product: Node) -> None:
    x, codes, group, scales = inputs(product)
    if not (_is_fixed_input(codes) and _is_fixed_input(scales) and has_our_tiles(value(codes).device)):
        return
    if shape(codes)[2:] != (32, 4) or not value(codes).is_contiguous() or dtype(x) not in KERNEL_DTYPES:
        return
    if shape(scales) != (shape(codes)[1] * RUN // group, shape(product)[1], 2):
        return
    if calls(x, CAT) and inputs(x)[1] == 1 and len(source(x)) == 2 and constant(source(x)[1]) == 0:
        x = source(x)[0]  # Zeros pad it to the codes' depth.
    if not isinstance(shape(x)[1], int):
        return
    end, user = product, _only_user(product)
    if user and calls(user, SLICE) and inputs(user)[1:3] == [1, 0] and inputs(user)[4] == 1:
        end = user if isinstance(shape(user)[1], int) and shape(user)[1] else product
    _rewrite(end, x, *rows_of(codes, scales, range(shape(end)[1]), 0))


def respell(graph: Graph) -> None:
    kinds = {dtype(node) for node in graph.find_nodes(op="placeholder") if is_tensor(node)}
    if kinds.isdisjoint((*_BYTES, torch.int32)):
        return
    for node in list(graph.nodes):
        if calls(node, MATMUL, LINEAR):
            _respell_bytes(node)
        elif calls(node, _INT4_PRODUCT):
            _respell_int4(node)
    clean_up(graph)
