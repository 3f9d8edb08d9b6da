"""Merges fused operators with their neighbours, until a decoder layer is five launches."""

import operator
from collections import defaultdict
from itertools import accumulate, pairwise
from typing import Any, cast

from torch.fx import Graph, Node

from ..torch_internals import arguments
from ..triton_kernels.attention import attention
from ..triton_kernels.linear import MOST_WEIGHTS, linear
from ..triton_kernels.norm import norm
from ..triton_kernels.rotary import rotary
from .builder import Builder, replace
from .codes import layout_of
from .nodes import (
    CAT,
    MATMUL,
    PERMUTE,
    VIEWS,
    aten,
    calls,
    calls_of,
    consumers,
    dtype,
    inputs,
    is_tensor,
    keeps_rows,
    main_result,
    rank,
    same,
    same_shape,
    shape,
    source,
)


def _rebuilt(b: Builder, node: Node, **changes: Any) -> list[Node]:
    return b.fused(node.target, *(arguments(node) | changes).values())


def _can_be_produced_by(value: Node, producer: Node) -> bool:
    """Whether `value` may come out of the operator that now reads it: once, and before anything else does."""
    readers = list(consumers(value))
    return readers.count(producer) == 1 and all(reader >= producer for reader in readers)


def _reads_once(node: Node, argument: Node) -> bool:
    flat = [each for given in inputs(node) for each in (given if isinstance(given, list) else [given])]
    return sum(each is argument for each in flat) == 1


def fold_caches(graph: Graph, grow: bool) -> int:
    """Moves the cats that extend keys and values into attention, which then returns the longer cache."""
    folded = 0
    for node in calls_of(graph, attention):
        caches = inputs(node)[1:3]
        if not all(
            calls(cache, CAT) and inputs(cache)[1] == 2 and _reads_once(node, cache) for cache in caches
        ):
            continue
        keys, values = (source(cache) for cache in caches)
        if (
            len(keys) != len(values)
            or len(keys) > 2
            or not same_shape(shape(keys[-1])[:3], shape(values[-1])[:3])
        ):
            continue
        if not all(_can_be_produced_by(cache, node) for cache in caches):
            continue
        # Inductor reuses the memory of what it does not return, and a grown cache shares its past's.
        grows = grow and all(any(user.op == "output" for user in consumers(cache)) for cache in caches)
        past, mode = [*keys[:-1], *values[:-1]], "grow" if grows else "copy"
        result, *extended = _rebuilt(Builder(node), node, k=keys[-1], v=values[-1], past=past, cache=mode)
        for old, new in zip(caches, extended, strict=True):
            replace(old, new)
        replace(main_result(node), result)
        folded += 1
    return folded


def _rotation(b: Builder, node: Node) -> list[Any] | None:
    """The arguments of the rotary that gives `node`, in `node`'s order of axes."""
    if len(node.users) != 1:
        return None
    if calls(node, PERMUTE) and (order := inputs(node)[1])[-1] == 3 and (inner := _rotation(b, source(node))):
        return [*(b.permute(each, order) for each in inner[:3]), *inner[3:]]
    return inputs(node) if calls(node, rotary) else None


def fold_rotaries(graph: Graph) -> None:
    for node in calls_of(graph, attention):
        b, changes = Builder(node), dict[str, Any]()
        for name in ("q", "k"):
            if rotation := _rotation(b, arguments(node)[name]):
                x, cos, sin, width, interleaved = rotation
                style = {"rotary_width": width, "interleaved": interleaved}
                if not changes or style.items() <= changes.items():
                    changes |= {name: x, f"{name}_tables": [cos, sin], **style}
        if changes:
            results = _rebuilt(b, node, **changes)
            for user in list(node.users):
                replace(user, results[cast(int, user.args[1])])


def merge_siblings(graph: Graph) -> None:
    """Linears of one input, such as Q, K and V, share a launch. Their weights stay where they are."""
    families = defaultdict(list)
    for node in calls_of(graph, linear):
        if not (given := arguments(node))["epilogue"]:
            narrow = [*map(layout_of, given["weights"], given["scales"])]
            families[given["x"], given["dtype"], *narrow].append(node)
    for family in families.values():
        for start in range(0, len(family) - 1, MOST_WEIGHTS):
            first, *others = family[start : start + MOST_WEIGHTS]
            ready = [node for node in others if all(each < first for each in node.all_input_nodes)]
            if ready:
                _merge([first, *ready])


def _merge(siblings: list[Node]) -> None:
    b = Builder(siblings[0])
    weights = [arguments(node)["weights"][0] for node in siblings]
    biases = [(arguments(node)["biases"] or [None])[0] for node in siblings]
    scales = [each for node in siblings for each in arguments(node)["scales"]]
    (merged,) = _rebuilt(b, siblings[0], weights=weights, biases=biases if any(biases) else [], scales=scales)
    edges = list(accumulate((shape(each)[-2] for each in scales or weights), initial=0))
    sections = [b.slice(merged, 1, start, stop) for start, stop in pairwise(edges)]
    for node, section in zip(siblings, sections, strict=True):
        replace(main_result(node), section)


def fold_norms(graph: Graph) -> None:
    """A norm becomes the prologue of the linear that reads it first, which hands it on to other readers."""
    for node in calls_of(graph, linear):
        normed = source(node)
        if normed.target is not operator.getitem or not calls(source(normed), norm):
            continue
        if not _reads_once(node, normed) or not _can_be_produced_by(normed, node):
            continue
        x, _, operands, formula, centred, _ = inputs(source(normed))
        keep = len(normed.users) > 1
        prologue = {"norm_operands": operands, "prologue": formula, "centred": centred, "keep_normed": keep}
        result, *kept = _rebuilt(Builder(node), node, x=x, **prologue)
        replace(main_result(node), result)
        if keep:
            replace(normed, kept[0])


def fold_residuals(graph: Graph) -> None:
    """A norm takes over the add before it, where no linear has."""
    for node in calls_of(graph, norm):
        total = source(node)
        while keeps_rows(total):
            total = source(total)
        if not calls(total, aten.add.Tensor) or inputs(total)[2] != 1:
            continue
        terms = inputs(total)[:2]
        alike = all(
            is_tensor(each) and dtype(each) == dtype(total) and same_shape(shape(each), shape(total))
            for each in terms
        )
        if alike and _reads_once(node, source(node)) and _can_be_produced_by(total, node):
            b = Builder(node)
            result, new_total = _rebuilt(b, node, x=b.rows(terms[0]), residual=b.rows(terms[1]))
            replace(total, b.reshape(new_total, shape(total)))
            replace(main_result(node), result)


def spell_out_outer_products(graph: Graph) -> None:
    """A product over one term, as rotary tables have, can then fuse with what follows and needs no cuBLAS."""
    for node in calls_of(graph, MATMUL):
        left, right = inputs(node)
        if calls(node, MATMUL) and min(rank(left), rank(right)) > 1 and same(shape(left)[-1], 1):
            replace(node, Builder(node).call(aten.mul.Tensor, left, right))


def is_growing_cache(node: Node) -> bool:
    if calls(node, *VIEWS):
        return is_growing_cache(source(node))
    is_cache = node.target is operator.getitem and bool(node.args[1]) and calls(source(node), attention)
    return is_cache and arguments(source(node))["cache"] == "grow"
