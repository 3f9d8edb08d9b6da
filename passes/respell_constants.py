"""Casts get one spelling, and every tensor that holds a single number becomes a `full`."""

from typing import Any

import torch
from torch.fx import Node, map_arg

from ..torch_internals import arguments, real_tensors
from .builder import Builder
from .nodes import aten, constant, dtype, has_tag, inputs, is_random, is_tensor, packet, rank, shape, value
from .respelling import respells


@respells(aten.to, aten._to_copy, aten.type_as)
def _cast(b: Builder, x: Node, *_: Any) -> Node | None:
    old, new = value(x), value(b.anchor)
    if old.layout != new.layout or arguments(b.anchor).get("pin_memory"):
        return None
    if constant(x) is not None:
        return _filled(b, constant(x))
    if old.device == new.device:
        return b.cast(x, new.dtype)
    is_like_another = b.anchor.target is aten.type_as.default
    return b.call(aten.to.device, x, new.device, new.dtype) if is_like_another else None


def rounded_to(number: float, to: torch.dtype) -> Any:
    """For a `full`, whose number formulas take as it is."""
    with real_tensors():
        return torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else None).to(to).item()


def _filled(b: Builder, number: Any) -> Node | None:
    if not isinstance(number, int | float):
        return None
    return b.full(shape(b.anchor), rounded_to(number, dtype(b.anchor)), b.anchor)


@respells(aten.full, aten.full_like, aten.new_full, aten.scalar_tensor, aten.fill)
def _full(b: Builder, *_: Any) -> Node | None:
    given = arguments(b.anchor)
    return _filled(b, constant(given.get("fill_value", given.get("s", given.get("value")))))


respells(aten.zero, aten.zeros, aten.zeros_like, aten.new_zeros)(lambda b, *_: _filled(b, 0))
respells(aten.empty_like, aten.new_empty)(
    lambda b, *_: b.call(
        aten.empty.memory_format, list(shape(b.anchor)), dtype=dtype(b.anchor), device=value(b.anchor).device
    )
)
respells(aten.ones, aten.ones_like, aten.new_ones)(lambda b, *_: _filled(b, 1))


def is_constant_arithmetic(node: Node) -> bool:
    """As Dynamo traces `np.sqrt(size)`."""
    if packet(node) is None or not is_tensor(node) or rank(node) or not has_tag(node, torch.Tag.pointwise):
        return False
    return not is_random(node) and all(constant(each) is not None for each in node.all_input_nodes)


def folded(b: Builder, node: Node) -> Node | None:
    if not all(isinstance(each, Node | int | float | None) for each in inputs(node)):
        return None
    with real_tensors():
        args, kwargs = map_arg(
            (node.args, node.kwargs), lambda each: torch.tensor(constant(each), dtype=dtype(each))
        )
        number = node.target(*args, **kwargs).item()  # type: ignore[operator]
    return _filled(b, number)


@respells(aten.lift_fresh_copy, aten.lift_fresh)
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
