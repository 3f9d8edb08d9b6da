"""Retraces Dynamo's graph at pre-dispatch ATen level, where `linear`, `softmax` and SDPA are still whole."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import preserve_node_meta

from .memory import raise_if_out_of_memory
from .parallel.shards import SplitCache
from .passes.autocast import spell_out_casts
from .passes.mutation import aliased_results, writes_an_input
from .passes.nodes import aten, is_random, is_size_computation
from .passes.respell_native import SPELLED_OUT
from .report import first_line
from .subclasses import is_plain_memory
from .torch_internals import (
    ENTER_AUTOCAST,
    ENTER_INFERENCE_MODE,
    EXIT_AUTOCAST,
    GET_DATA,
    SET_GRAD_ENABLED,
    as_fake,
    autocast_disabled,
    fake_tensors,
    is_fake,
    is_operator,
    without_layout_notes,
    wrapped_tensors,
)
from .vmapped import without_vmaps


class CannotCapture(Exception):
    """The graph does something that the passes cannot account for."""


def require_plain_tensors(inputs: Sequence[Any], will_split: bool) -> None:
    for each in inputs:
        is_plain = type(each) in (Tensor, torch.nn.Parameter, SplitCache)
        is_plain = is_plain or (not will_split and is_plain_memory(each))
        if isinstance(each, Tensor) and not (
            is_plain and each.layout == torch.strided and not each.is_nested
        ):
            raise CannotCapture(f"an input is not a plain dense tensor ({type(each).__name__})")


def capture(
    graph: fx.GraphModule, inputs: Sequence[Any], differentiable: bool
) -> tuple[fx.GraphModule, bool]:
    """An inference graph with the same inputs and outputs, and whether the caller has autocast on."""
    tensors = [each for each in inputs if isinstance(each, Tensor)]
    _check_gradient_modes(graph)
    if any(node.target in ("set_", Tensor.set_) for node in graph.graph.nodes if node.op.startswith("call")):
        raise CannotCapture("it gives a tensor other memory, as an assignment to `.data` does")
    fakes = as_fake(inputs)
    try:
        with torch.no_grad():
            graph = without_vmaps(graph)
        with torch.no_grad(), fake_tensors(), preserve_node_meta(), without_layout_notes():
            captured = make_fx(
                lambda *args: _Inference(graph).run(*args), _DECOMPOSITIONS, pre_dispatch=True
            )(*fakes)
    except Exception as error:  # Whatever stops the trace, the original graph still runs.
        raise_if_out_of_memory(error)
        raise CannotCapture(f"retracing failed: {first_line(error)}") from error

    _require_complete(captured)
    autocast = {tensor.device.type for tensor in tensors if _autocasts(tensor.device.type)}
    with fake_tensors(), autocast_disabled():
        spell_out_casts(captured.graph, autocast)
    for node in list(captured.graph.nodes):
        if node.target is SET_GRAD_ENABLED:
            captured.graph.erase_node(node)
        elif node.op == "call_function" and not (is_operator(node.target) or is_size_computation(node)):
            raise CannotCapture(f"it calls {getattr(node.target, '__name__', node.target)}")
    # Gradients come from running the original graph again, which must repeat the first run exactly.
    if differentiable and any(map(is_random, captured.graph.nodes)):
        raise CannotCapture("it needs gradients and draws random numbers, as dropout does in training")
    if differentiable and writes_an_input(captured.graph):
        raise CannotCapture("it needs gradients and updates an input in place")
    if differentiable and aliased_results(captured.graph):
        raise CannotCapture("it needs gradients and returns a view of an input or of another result")
    return captured, bool(autocast)


def _require_complete(captured: fx.GraphModule) -> None:
    """A tensor that came about behind the tracer's back has become a constant, without values."""
    constants = [getattr(captured, str(node.target)) for node in captured.graph.find_nodes(op="get_attr")]
    for each in (*constants, *(node.meta.get("val") for node in captured.graph.nodes)):
        if wrapped_tensors(each):
            raise CannotCapture(f"an operator takes or returns a tensor subclass ({type(each).__name__})")
    if any(map(is_fake, constants)):
        raise CannotCapture("it makes a tensor in a way that cannot be traced")


def _autocasts(device_type: str) -> bool:
    return torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)


def _check_gradient_modes(graph: fx.GraphModule) -> None:
    """`no_grad` blocks may be dropped from an inference graph; other changes of mode may not."""
    calls = [node for node in graph.graph.nodes if node.op == "call_function"]
    modes = [node.args[0] for node in calls if node.target is SET_GRAD_ENABLED]
    if modes and (modes[-1] != torch.is_grad_enabled() or (any(modes) and not torch.is_grad_enabled())):
        raise CannotCapture("it turns gradients on, or leaves them switched")
    if any(node.target is ENTER_INFERENCE_MODE and not node.args[0] for node in calls):
        raise CannotCapture("it turns gradients on, by leaving inference mode")
    targets = [node.target for node in calls]
    if targets.count(ENTER_AUTOCAST) != targets.count(EXIT_AUTOCAST):
        raise CannotCapture("it leaves autocast switched")


def _dropout_that_is_off(x: Tensor, probability: float, training: bool) -> Tensor:
    """Eager returns the input itself, so a later write reaches both. A trace would record a copy."""
    return NotImplemented if training and probability else x


_DROPOUTS = (aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout)
_DECOMPOSITIONS: dict[Any, Any] = {each.default: _dropout_that_is_off for each in _DROPOUTS}


class _Inference(fx.Interpreter):
    """Runs a graph without its changes of gradient mode, and with its changes of autocast mode."""

    def __init__(self, graph: fx.GraphModule) -> None:
        super().__init__(graph)
        self.extra_traceback = False
        self._regions: list[torch.autocast] = []

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        # The tracer records the public context manager. Only some releases also obey the graph's own calls.
        if target is ENTER_AUTOCAST:
            self._regions.append(torch.autocast(*args).__enter__())
        elif target is EXIT_AUTOCAST:
            self._leave_region()
        elif target is GET_DATA:  # The tracer would not see it.
            return args[0].detach()
        elif target in SPELLED_OUT and (result := SPELLED_OUT[target](*args, **kwargs)) is not NotImplemented:
            return result
        elif target is not SET_GRAD_ENABLED:
            return super().call_function(target, args, kwargs)
        return None

    def _leave_region(self) -> None:
        self._regions.pop().__exit__(None, None, None)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().run(*args, **kwargs)
        finally:
            while self._regions:
                self._leave_region()
