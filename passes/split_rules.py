"""How a split passes through each operation.

`needs` says what a rank must hold of each input to compute its part of the result; a sharded graph is right
if that is. `gives` only proposes a split for the result. An operation without a rule needs its inputs whole.
"""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

from torch.fx import Node

from ..torch_internals import arguments
from ..triton_kernels.attention import attention
from ..triton_kernels.rotary import rotary
from . import splits
from .attention import SDPA
from .elementwise import is_elementwise
from .linear import is_plain
from .nodes import (
    CAT,
    EXPAND,
    LINEAR,
    MATMUL,
    PERMUTE,
    RESHAPE,
    SLICE,
    SOFTMAX,
    NearMiss,
    aten,
    calls,
    inputs,
    is_pinned,
    is_random,
    is_tensor,
    rank,
    results,
    same,
    shape,
    source,
)
from .sizes import plain_size
from .splits import Share, Split, fixed

SUMS = (aten.sum.dim_IntList, aten.mean.dim)


def result_shape(node: Node) -> tuple[Any, ...]:
    return tuple(results(node)[0].shape)


def tensor_inputs(node: Node) -> list[Node]:
    return list(filter(is_tensor, node.all_input_nodes))


def is_attention(node: Node) -> bool:
    return calls(node, attention, SDPA) and len(result_shape(node)) == 4 and not is_random(node)


def mixed_axes(node: Node) -> set[int] | None:
    """For an operation whose inputs broadcast to its result: the axes along which it mixes values."""
    if calls(node, EXPAND) or (is_tensor(node) and is_elementwise(node) and not is_random(node)):
        mixed: Iterable[int] = []
    elif calls(node, SOFTMAX, CAT):
        mixed = [inputs(node)[1]]
    elif calls(node, *SUMS, aten.amax.default, aten.var.correction) and arguments(node)["keepdim"]:
        mixed = arguments(node)["dim"] or range(rank(node))
    elif calls(node, aten.layer_norm.default):
        mixed = range(-len(inputs(node)[1]), 0)
    elif calls(node, MATMUL) and min(map(rank, inputs(node))) > 1:
        mixed = [-2, -1]
    elif calls(node, rotary):
        mixed = [-1]
    elif is_attention(node) and all(rank(each) == 4 for each in inputs(node)[:3]):
        mixed = [0, 2, 3]
    else:
        return None
    return {axis % (len(result_shape(node)) or 1) for axis in mixed}


def _is_attention_result(node: Node) -> bool:
    return calls(node, operator.getitem) and calls(source(node), attention)


def has_rule(node: Node) -> bool:
    return calls(node, RESHAPE, PERMUTE, SLICE) or _is_attention_result(node) or mixed_axes(node) is not None


def head_share(node: Node, ranks: int) -> Share:
    """Each rank's query heads: whole groups, or if there are too few of those, a part of one."""
    heads, groups = fixed(result_shape(node)[1]), fixed(shape(inputs(node)[1])[1])
    if heads < ranks:
        raise NearMiss(f"its attention has {heads} heads for {ranks} ranks")
    if groups >= ranks:
        return splits.stretched(splits.in_order(splits.portions(groups, ranks)), heads // groups)
    sharers = splits.portions(ranks, groups)
    return splits.in_order(count for each in sharers for count in splits.portions(heads // groups, each))


def _serving(share: Share, heads: int, groups: int) -> Share:
    """The key heads that these query heads read."""
    counts = splits.as_mask(share, heads).reshape(len(share), groups, -1).sum(2)
    if any(len(set(each[each > 0])) > 1 for each in counts):
        raise NearMiss("a rank's key heads would serve unequal numbers of query heads")
    return splits.as_share(counts > 0)


def _bounds(node: Node) -> range | None:
    """The indices that a slice takes, if they never vary."""
    x, axis, *bounds = inputs(node)
    size, *bounds = map(plain_size, (shape(x)[axis], *bounds))
    return (
        range(size)[slice(*bounds)] if all(isinstance(each, int | None) for each in (size, *bounds)) else None
    )


def is_fixed_slice(node: Node) -> bool:
    """Such a slice is done once its input holds just what `needs` asks for."""
    return calls(node, SLICE) and bool(_bounds(node))


def _broadcast(split: Split, axes: int, x: Node) -> Split:
    """What an input `x` must hold that broadcasts to a tensor with so many `axes`."""
    missing = axes - rank(x)
    return {
        axis - missing: share
        for axis, share in split.items()
        if axis >= missing and not same(shape(x)[axis - missing], 1)
    }


def needs(node: Node, split: Split, ranks: int) -> dict[Node, Split]:
    """For a node that `has_rule`."""
    x, sizes = source(node), result_shape(node)
    if _is_attention_result(node):
        return {x: split}
    if calls(node, RESHAPE):
        return {x: splits.reshaped(split, sizes, shape(x))}
    if calls(node, PERMUTE):
        return {x: {inputs(node)[1][axis]: share for axis, share in split.items()}}
    if calls(node, SLICE) and (bounds := _bounds(node)):
        axis = inputs(node)[1]
        share = split.get(axis, ((range(len(bounds)),),) * ranks)
        return {
            x: splits.normal(split | {axis: splits.unsliced(share, fixed(shape(x)[axis]), bounds)}, shape(x))
        }
    if split.keys() & ({inputs(node)[1]} if calls(node, SLICE) else mixed_axes(node) or ()):
        raise NearMiss(f"{node.target} mixes values along the axis to split")
    wanted = {each: _broadcast(split, len(sizes), each) for each in tensor_inputs(node)}
    for each in inputs(node)[1:3] if is_attention(node) and split else ():
        serving = _serving(split[1], fixed(sizes[1]), fixed(shape(each)[1]))
        wanted[each] = splits.normal({1: serving}, shape(each))
    return wanted


def experts_needs(node: Node, inner: Share) -> dict[Node, Split]:
    """What fused experts need of their weights and activation's operands, for a share of the inner values."""
    given = arguments(node)
    rows = splits.stretched(inner, 2) if given["interleaved"] else inner
    wanted = {each: {1: rows} for each in (*given["ups"], *given["up_biases"])}
    wanted |= {each: _broadcast({1: inner}, 2, each) for each in given["inner_operands"]}
    return wanted | {given["down"]: {2: inner}}


def _heads_read(cache: Node, ranks: int) -> Split:
    """A cache keeps no head that its attention does not read, even if the rank has computed it."""
    for user in filter(is_attention, cache.users):
        return needs(user, {1: head_share(user, ranks)}, ranks)[cache]
    return {}


def _proposal(node: Node, held: Mapping[Node, Split], ranks: int) -> Split:
    x, sizes = source(node), result_shape(node)
    if _is_attention_result(node):
        return held[x]
    if calls(node, RESHAPE):
        split = splits.reshaped(held[x], shape(x), sizes)
        if splits.reshaped(split, sizes, shape(x)) != splits.normal(held[x], shape(x)):
            raise NearMiss("a reshape scatters a rank's part")
        return split
    if calls(node, PERMUTE):
        return {inputs(node)[1].index(axis): share for axis, share in held[x].items()}
    if calls(node, SLICE):
        axis, bounds = inputs(node)[1], _bounds(node)
        if axis in held[x] and bounds:
            return held[x] | {axis: splits.sliced(held[x][axis], fixed(shape(x)[axis]), bounds)}
        return held[x]
    if is_attention(node):
        usual = {1: head_share(node, ranks)}
        return usual if splits.contains(held.get(x, {}), usual) else held[x]
    split = _heads_read(node, ranks) if calls(node, CAT) else {}
    for each in tensor_inputs(node):
        missing = len(sizes) - rank(each)
        split = splits.intersection(
            split, {axis + missing: share for axis, share in held.get(each, {}).items()}
        )
    return split


def gives(node: Node, held: Mapping[Node, Split], ranks: int) -> Split:
    """The result's split, given those of the inputs that are split."""
    if not has_rule(node):
        name = "a write in place" if is_pinned(node) else node.target
        raise NearMiss(f"{name} needs its input whole")
    split = splits.normal(_proposal(node, held, ranks), result_shape(node))
    if not splits.is_complete(split, result_shape(node)):
        raise NearMiss(f"{node.target} would leave a rank without a part")
    return split


def is_matrix_product(node: Node) -> bool:
    """Whether the node is a linear that can be split along either axis of its weight."""
    return calls(node, LINEAR) and is_plain(node)
