"""Makes a rewritten graph callable: through Inductor, or as it stands."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx

from .passes.direct import leftover_launches
from .passes.nodes import is_fused
from .progress import stage
from .report import Miss, Report, first_line
from .store import SOURCE_HASH
from .torch_internals import InductorFailure, arguments, compile_with_inductor
from .triton_kernels.attention import attention
from .triton_kernels.attention_step import attention_step
from .triton_kernels.call_site import CallSite, flat_call
from .triton_kernels.registry import new_site

INDUCTOR_SETTINGS = {
    # Dynamo's guards have checked the inputs' sizes, and the operators take any alignment.
    "size_asserts": False,
    "alignment_asserts": False,
    # What is left is small. Tuning it would pause, and take memory to flush the L2 cache.
    "triton.autotune_pointwise": False,
    # Part of Inductor's cache key, which does not otherwise cover how the operators behave or are called.
    "unsafe_marked_cacheable_functions": {"fxinject": SOURCE_HASH},
}
STEP_SETTINGS = {
    # A step's leftovers are tiny and each interrupts the chain of launches, so any two are better as one.
    "aggressive_fusion": True,
    "score_fusion_memory_threshold": 0,
    "reorder_for_locality": False,
    "reorder_for_peak_memory": False,
}
_FEW_LAUNCHES = 48


def runs_on_cuda(inputs: Sequence[Any]) -> bool:
    return any(isinstance(each, Tensor) and each.is_cuda for each in inputs)


def inductor_pays_in_generate(graph: fx.Graph) -> bool:
    """It lengthens the first call, and a prompt often leaves it only a mask and some tables to fuse."""
    runs_once_a_token = graph.find_nodes(op="call_function", target=attention_step) or any(
        arguments(each)["past"] for each in graph.find_nodes(op="call_function", target=attention)
    )
    return bool(runs_once_a_token) or leftover_launches(graph) > _FEW_LAUNCHES


def through_inductor(
    graph: fx.GraphModule, inputs: Sequence[Any], report: Report, is_step: bool = False
) -> Callable[..., Any]:
    try:
        return compile_with_inductor(graph, inputs, INDUCTOR_SETTINGS | (STEP_SETTINGS if is_step else {}))
    except InductorFailure as error:
        reason = f"Inductor failed, so what no rule matched runs eagerly: {first_line(error)}"
        report.missed.append(Miss("graph", reason))
        warnings.warn(f"fxinject: {reason}", stacklevel=2)
        return graph.forward


def directly(module: fx.GraphModule) -> Callable[..., Any]:
    """For a graph that `passes/direct.py` has prepared. Its fused operators skip the dispatcher."""
    sites: dict[str, CallSite] = {}
    for node in filter(is_fused, module.graph.nodes):
        site = sites.get(node.meta["form"]) or sites.setdefault(node.meta["form"], new_site(node.target))
        node.target, node.args = flat_call(site, node.args)
    module.recompile()
    return module.forward


def building_first(function: Callable[..., Any], inputs: Sequence[Any]) -> Callable[..., Any]:
    """Precedes the first call with a dry run, which builds all of its kernels at once.

    A step takes its state after Dynamo's `inputs`, and writes to it, so the dry run gets a copy.
    """
    if not runs_on_cuda(inputs):
        return function
    is_built, first_of_state = False, len(inputs)

    def call(*inputs: Any) -> Any:
        nonlocal is_built
        if not is_built:
            from .triton_kernels.runner import only_building

            with stage("building kernels"), only_building():
                function(*inputs[:first_of_state], *map(Tensor.clone, inputs[first_of_state:]))
            is_built = True
        return function(*inputs)

    return call
