"""Questions that passes ask about nodes and sizes."""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..torch_internals import arguments, is_operator

aten = torch.ops.aten
Size = int | SymInt

# The canonical spellings.
RESHAPE = aten.reshape.default
PERMUTE = aten.permute.default
SLICE = aten.slice.Tensor
EXPAND = aten.expand.default
CAST = aten.to.dtype
CAT = aten.cat.default
FULL = aten.full.default
MATMUL = aten.matmul.default
LINEAR = aten.linear.default
SOFTMAX = aten.softmax.int
EMBEDDING = aten.embedding.default
VIEWS = (RESHAPE, PERMUTE, SLICE, EXPAND)

KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class NearMiss(Exception):
    """A rule could not prove its match. The message says why."""


def value(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, Node) else node


def results(node: Node) -> list[Any]:
    """Each value of a node, whether it returns one or several."""
    return list(value(node)) if isinstance(value(node), list | tuple) else [value(node)]


def is_tensor(node: object) -> bool:
    return isinstance(node, Node) and isinstance(value(node), Tensor)


def shape(node: Node) -> tuple[Any, ...]:
    return tuple(value(node).shape)


def rank(node: Node) -> int:
    return value(node).ndim


def dtype(node: Node) -> torch.dtype:
    return value(node).dtype


def inputs(node: Node) -> list[Any]:
    """An operator call's arguments in the schema's order, with defaults filled in."""
    return list(arguments(node).values())


def source(node: Node) -> Any:
    """The first argument: what a view, a cast or a reduction reads."""
    return node.args[0]


def same(left: Size, right: Size) -> bool:
    """Whether two sizes are equal for every input that the graph will see."""
    return left is right or statically_known_true(left == right)


def same_shape(left: Sequence[Size], right: Sequence[Size]) -> bool:
    return len(left) == len(right) and all(map(same, left, right))


def count(sizes: Sequence[Size]) -> Any:
    return math.prod(sizes)  # type: ignore[arg-type]


def is_pinned(node: Node) -> bool:
    """Whether an in-place write makes the node's position matter; see `mutation.py`."""
    return node.meta.get("pinned", False)


def packet(node: object) -> Any:
    """The operator that a node calls, without its overload. None if no rule may look inside the node."""
    if isinstance(node, Node) and is_operator(node.target) and not is_pinned(node):
        return node.target.overloadpacket  # type: ignore[union-attr]
    return None


def calls(node: object, *targets: Any) -> bool:
    return isinstance(node, Node) and node.target in targets and not is_pinned(node)


def calls_of(graph: Graph, target: Any) -> list[Node]:
    return list(graph.find_nodes(op="call_function", target=target))


def is_fused(node: object) -> bool:
    return isinstance(node, Node) and getattr(node.target, "namespace", None) == "fxinject"


def main_result(fused: Node) -> Node:
    """The first of the results that a fused operator returns as a list."""
    return next(user for user in fused.users if user.args[1] == 0)


def is_widening(node: Node) -> bool:
    """Whether the node is a cast that loses nothing."""
    return calls(node, CAST) and dtype(node) == torch.float32 and dtype(source(node)) in KERNEL_DTYPES


def unwidened(node: Node) -> Node:
    return source(node) if is_widening(node) else node


def uncast(node: Any) -> Any:
    """What a node holds before any casts between floating-point dtypes."""
    is_cast = calls(node, CAST) and dtype(node).is_floating_point and dtype(source(node)).is_floating_point
    return uncast(source(node)) if is_cast else node


def keeps_rows(node: Node) -> bool:
    """Whether the node is a reshape that leaves the last axis alone."""
    return calls(node, RESHAPE) and same_shape(shape(node)[-1:], shape(source(node))[-1:])


def constant(node: Any) -> Any:
    """The number that a node is filled with, or that an argument is; None if it is not one number."""
    number = inputs(node)[1] if calls(node, FULL) else node
    return number if isinstance(number, int | float) else None


def has_tag(node: Node, tag: torch.Tag) -> bool:
    return tag in getattr(node.target, "tags", ())


def is_random(node: Node) -> bool:
    if not has_tag(node, torch.Tag.nondeterministic_seeded):
        return False
    given = arguments(node)
    switches = (given.get(name, True) for name in ("train", "training", "dropout_p"))
    return all(switches) and given.get("p") != 0


def is_size_computation(node: Node) -> bool:
    numbers = torch.SymInt | torch.SymFloat | torch.SymBool | int | float
    return node.target is operator.getitem or isinstance(value(node), numbers)


def consumers(node: Node) -> Iterator[Node]:
    """The nodes that read `node`, directly or through views."""
    for user in node.users:
        if calls(user, *VIEWS):
            yield from consumers(user)
        else:
            yield user


def require_kernel_dtype(*nodes: Node) -> None:
    for node in nodes:
        if dtype(node) not in KERNEL_DTYPES:
            raise NearMiss(f"there is no kernel for {dtype(node)}")
