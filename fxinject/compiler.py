"""The way of one graph: capture, rewrite, lower."""

import dataclasses
import hashlib
import logging
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from .capture import CannotCapture, capture
from .gradients import needs_gradients, with_gradients
from .options import Options
from .passes.mutation import writes_an_input
from .passes.nodes import NearMiss
from .passes.pipeline import rewrite
from .report import Miss, Report, combined, first_line, publish
from .torch_internals import (
    InductorFailure,
    autocast_disabled,
    compile_with_inductor,
    fake_tensors,
    storage_key,
)

log = logging.getLogger(__name__)

_OPERATOR_SOURCE = b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("triton_kernels/*.py"))))
_INDUCTOR_SETTINGS = {
    # Dynamo's guards have checked the inputs' sizes, and the operators take any alignment.
    "size_asserts": False,
    "alignment_asserts": False,
    # What is left is small. Tuning it would pause, and take memory to flush the L2 cache.
    "triton.autotune_pointwise": False,
    # Part of Inductor's cache key, which does not otherwise cover how the operators behave or are called.
    "unsafe_marked_cacheable_functions": {"fxinject": hashlib.sha256(_OPERATOR_SOURCE).hexdigest()},
}


class Tally:
    """The reports of one model's graphs. Some graphs have nothing to fuse; only all of them is news."""

    def __init__(self) -> None:
        self.reports: list[Report] = []
        self._settled = False

    def add(self, report: Report) -> None:
        log.info("%s", report)
        self.reports.append(report)
        publish(report)

    def after_call(self) -> None:
        if self.reports:
            self.warn_if_nothing_fused()

    def warn_if_nothing_fused(self) -> None:
        if self._settled:
            return
        self._settled = True
        if not (report := combined(self.reports)).fused:
            advice = "Results are right, but no attention, norm or MLP runs on fxinject's kernels."
            warnings.warn(f"fxinject {report}\n{advice}", stacklevel=2)


@dataclasses.dataclass(frozen=True)
class Compiler:
    """Dynamo reuses a compiled graph for any equal compiler, so all that changes the result is a field."""

    options: Options
    grows_caches: bool = False
    """Whether caches may be laid out for growth, because no caller sees them that way."""
    tally: Tally = dataclasses.field(default_factory=Tally, compare=False, repr=False)

    def __call__(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        report = Report()
        try:
            compiled = self._fuse(graph, inputs, report)
        except CannotCapture as obstacle:
            report = Report(missed=[Miss("graph", str(obstacle))])
            compiled = self._lower(graph, inputs, report)
        self.tally.add(report)
        return compiled

    def _lower(self, graph: fx.GraphModule, inputs: Sequence[Any], report: Report) -> Callable[..., Any]:
        on_cuda = any(isinstance(each, Tensor) and each.is_cuda for each in inputs)
        wanted = on_cuda if self.options.inductor is None else self.options.inductor
        return _through_inductor(graph, inputs, report) if wanted else graph.forward

    def _rewrite_and_lower(
        self,
        captured: fx.GraphModule,
        report: Report,
        inputs: Callable[[], Sequence[Any]],
        finish: Callable[[fx.Graph], None] | None = None,
    ) -> Callable[..., Any]:
        with torch.no_grad(), autocast_disabled():
            try:
                with fake_tensors():
                    rewrite(captured, report, self.options.disable, self.grows_caches, finish)
            except NearMiss as miss:
                raise CannotCapture(str(miss)) from miss
            except Exception as error:  # A fault in a pass must not cost the user their run.
                log.warning("A pass failed, so this graph runs unfused. Please report this.", exc_info=True)
                raise CannotCapture(f"a pass failed: {first_line(error)}") from error
            log.debug("rewritten graph:\n%s", captured.graph)
            return self._lower(captured, inputs(), report)

    def _fuse(self, graph: fx.GraphModule, inputs: Sequence[Any], report: Report) -> Callable[..., Any]:
        differentiable = needs_gradients(inputs)
        captured, under_autocast = capture(graph, inputs, differentiable)
        writes = writes_an_input(captured.graph)
        compiled = self._rewrite_and_lower(captured, report, lambda: inputs)
        if under_autocast:  # The graph now spells its casts out.
            compiled = _without_autocast(compiled)
        if writes:
            compiled = _unless_newly_aliased(compiled, graph, inputs)
        return with_gradients(compiled, graph, inputs) if differentiable else compiled


def _without_autocast(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*inputs: Any) -> Any:
        with autocast_disabled():
            return function(*inputs)

    return call


def _unless_newly_aliased(
    fused: Callable[..., Any], graph: fx.GraphModule, inputs: Sequence[Any]
) -> Callable[..., Any]:
    """Reads were moved past writes to other inputs. Dynamo does not guard that these stay other memory."""
    places = [place for place, each in enumerate(inputs) if type(each) is Tensor]

    def sharing(inputs: Sequence[Any]) -> list[int]:
        firsts: dict[int, int] = {}
        return [firsts.setdefault(storage_key(inputs[place]), place) for place in places]

    traced = sharing(inputs)
    return lambda *inputs: (fused if sharing(inputs) == traced else graph)(*inputs)


def _through_inductor(graph: fx.GraphModule, inputs: Sequence[Any], report: Report) -> Callable[..., Any]:
    try:
        return compile_with_inductor(graph, inputs, _INDUCTOR_SETTINGS)
    except InductorFailure as error:
        reason = f"Inductor failed, so what no rule matched runs eagerly: {first_line(error)}"
        report.missed.append(Miss("graph", reason))
        warnings.warn(f"fxinject: {reason}", stacklevel=2)
        return graph.forward
