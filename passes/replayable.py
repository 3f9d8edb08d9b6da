"""What a graph must be like to run from a CUDA graph, and to have its kernels chained."""

import torch
from torch.fx import Graph, Node

from ..torch_internals import arguments
from ..triton_kernels.linear import linear
from ..triton_kernels.widen import widen
from .mutation import outside_storages, storages
from .nodes import (
    FULL,
    VIEWS,
    aten,
    calls,
    calls_of,
    has_tag,
    is_pinned,
    is_random,
    is_size_computation,
    is_tensor,
    rank,
    source,
    value,
)
from .sizes import data_dependent


def obstacle(graph: Graph, device: torch.device, results_may_alias: bool = False) -> str | None:
    """Why a replay on `device` would not do what a call does."""
    if data_dependent(graph):
        return "a size in it depends on data"
    for node in graph.nodes:
        is_fence = node.target is aten.alias.default  # See `layout.py`.
        if is_pinned(node) and not (is_fence and results_may_alias):
            return "it updates a tensor in place"
        if is_random(node):
            return "it draws random numbers"
        if has_tag(node, torch.Tag.data_dependent_output):
            return "it reads a value on the host"
        if is_tensor(node) and node.users and value(node).device != device and not _is_number(node):
            return "it uses tensors on more than one device"
    return None


def obstacle_to_a_plain_call(graph: Graph) -> str | None:
    """Such a call works on copies of its inputs, and its results are copied again."""
    tensors = [value(node) for node in graph.find_nodes(op="placeholder") if is_tensor(node)]
    results = list(filter(is_tensor, graph.output_node().all_input_nodes))
    if len({each.device for each in (*tensors, *map(value, results))}) != 1:
        return "it uses tensors on more than one device"
    if not (tensors and results):
        return "it takes or returns no tensor"
    if reason := obstacle(graph, tensors[0].device, results_may_alias=True):
        return reason
    if any(
        each.layout != torch.strided or each.is_conj() or each.is_neg()
        for each in (*tensors, *map(value, results))
    ):
        return "it takes or returns a sparse tensor, or a conjugate view"
    if outside_storages(graph) & set().union(*map(storages, results)):
        return "it returns a view of an input"
    for node in graph.nodes:
        is_known = getattr(node.target, "namespace", None) in ("aten", "fxinject")
        if node.op == "call_function" and not (is_known or is_size_computation(node)):
            return f"{node.target} may have side effects"
    return None


def _is_number(node: Node) -> bool:
    """Kernels take a number on the CPU by value."""
    by_value = all(has_tag(user, torch.Tag.pointwise) for user in node.users)
    return calls(node, FULL) and not rank(node) and value(node).is_cpu and by_value


def has_stable_weights(graph: Graph) -> bool:
    """See `chaining.py`."""

    def is_input(each: Node) -> bool:
        return is_input(source(each)) if calls(each, *VIEWS) else each.op == "placeholder"

    linears = map(arguments, calls_of(graph, linear))
    names = ("weights", "scales", "biases", "norm_operands")
    early = (each for given in linears for name in names for each in given[name])
    # Experts and routers also ask early for weights, which such a call may just have made.
    widens_a_matrix = any(arguments(node)["rows"] is None for node in calls_of(graph, widen))
    return all(map(is_input, filter(None, early))) and not widens_a_matrix
