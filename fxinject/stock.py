"""Hands a graph with no transformer in it to Inductor, as PyTorch's own backend would."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from .indices import check_lookups
from .lowering import runs_on_cuda
from .memory import raise_if_out_of_memory
from .progress import stage
from .report import Miss, Report, first_line
from .torch_internals import compile_as_stock, storage_key

_SIGNS_OF_ATTENTION = ("softmax", "attention", "transformer")
_WITHOUT_REPLAY = {"reduce-overhead": None, "max-autotune": "max-autotune-no-cudagraphs"}


def _operator_names(graph: fx.GraphModule) -> set[str]:
    calls = (node for node in graph.graph.nodes if node.op in ("call_function", "call_method"))
    return {getattr(node.target, "__name__", str(node.target)) for node in calls}


def may_attend(graph: fx.GraphModule) -> bool:
    """A guess, for a graph that the rules could not look at. It only picks who compiles the graph."""
    return any(sign in name for name in _operator_names(graph) for sign in _SIGNS_OF_ATTENTION)


def has_no_transformer(graph: fx.GraphModule, model: Report, is_whole: bool) -> bool:
    """`model` covers this graph and the model's earlier ones. Unless the graph `is_whole`, a transformer
    may yet follow.

    Inductor picks one memory layout for a whole network of convolutions, which fused norms would cut up.
    """
    if model.fused["attention"] or any(miss.rule == "attention" for miss in model.missed):
        return False
    return (is_whole and not model.fused) or "conv2d" in _operator_names(graph)


def _results_share_memory(graph: fx.GraphModule) -> bool:
    ends = {*graph.graph.find_nodes(op="placeholder"), *graph.graph.output_node().all_input_nodes}
    results = set(graph.graph.output_node().all_input_nodes)
    keys = {
        node: storage_key(example)
        for node in ends
        if isinstance(example := node.meta.get("example_value"), Tensor) and example.layout == torch.strided
    }
    return any([*keys.values()].count(keys[node]) > 1 for node in results & keys.keys())


def as_stock(
    graph: fx.GraphModule, inputs: Sequence[Any], mode: str | None, report: Report
) -> Callable[..., Any] | None:
    """None if Inductor fails, as it does without a C++ compiler."""
    replays = mode in _WITHOUT_REPLAY and runs_on_cuda(inputs)
    if replays and _results_share_memory(graph):  # Copies would not.
        replays, mode = False, _WITHOUT_REPLAY[str(mode)]
    check_lookups(graph, runs_on_cuda(inputs))
    try:
        with stage("compiling with Inductor"):
            compiled = compile_as_stock(graph, inputs, mode)
    except Exception as error:
        raise_if_out_of_memory(error)
        report.missed.append(Miss("graph", f"Inductor failed: {first_line(error)}"))
        return None
    if not replays:
        return compiled
    # The next replay overwrites the results of this one.
    return lambda *inputs: [each.clone() if isinstance(each, Tensor) else each for each in compiled(*inputs)]
