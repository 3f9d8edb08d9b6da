"""Compiles the decode step, and lets Dynamo's guards pick the right one once for each `generate`."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import SymInt, Tensor, fx

from ..capture import CannotCapture, capture
from ..compiler import Compiler
from ..frames import with_own_frame
from ..passes.nodes import value
from ..passes.stepping import Part, Stepping
from ..report import Miss, Report, first_line
from ..search import Unsupported
from ..torch_internals import (
    DynamoFailure,
    as_function,
    conditions_on,
    hook_identities,
    python_side_effects,
    size_carrier,
)
from .state import CHANGED_BY_A_STEP, Item, State, step_function

log = logging.getLogger(__name__)


@dataclasses.dataclass(eq=False)
class Program:
    """A step that runs at any capacity. `stepping.py` lists its inputs."""

    run: Callable[..., Any]
    used: list[int]
    has_stable_weights: bool
    weight_bytes: int
    symbols: dict[int, str]
    """The names of the inputs that are sizes, by their place."""
    length: str | int
    source: str | int
    """The symbols that stand for these two, or their values if the trace fixed them."""
    holds: Callable[[dict[str, int]], bool] | None
    """Whether what the trace assumed about the two is true of some sizes."""


class Step(NamedTuple):
    """A program with the weights and sizes that one call gives it."""

    program: Program
    inputs: tuple[Any, ...]

    def inputs_at(self, length: int, source: int) -> list[Any]:
        changed = {self.program.length: length, self.program.source: source}
        return [
            changed.get(self.program.symbols.get(place, ""), each) for place, each in enumerate(self.inputs)
        ]

    def longest(self, lengths: range, source: int) -> int:
        """The last of `lengths` up to which the program is right; less than the first if there is none."""
        program = self.program
        if isinstance(program.source, int) and program.source != source:
            return 0
        if isinstance(program.length, int):
            lengths = lengths[: lengths.start == program.length]
        if program.holds:
            sizes = {name: self.inputs[place] for place, name in program.symbols.items()}
            for length in lengths:
                if not program.holds({**sizes, str(program.length): length, str(program.source): source}):
                    return length - 1
        return lengths.stop - 1


class _Found(Exception):
    """Leaves the frame once its guards have passed, so that none of the trace's side effects happen."""


def _leave_with(outcome: Program | str, *inputs: Any) -> None:
    raise _Found(outcome, inputs)


def _name(size: Any) -> str | int:
    expression = size.node.expr if isinstance(size, SymInt) else size
    return str(expression) if getattr(expression, "free_symbols", None) else int(expression)


@dataclasses.dataclass(frozen=True)
class _StepCompiler(Compiler):
    parts: tuple[Part, ...] = ()
    beams: bool = False

    def __call__(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        report = Report()
        try:
            outcome: Program | str = self._program(graph, inputs, report)
        except CannotCapture as obstacle:
            outcome = f"the decode step cannot be replayed: {obstacle}"
            report = Report(missed=[Miss("loop", outcome)])
        self.tally.add(report)
        return functools.partial(_leave_with, outcome)

    def _program(self, graph: fx.GraphModule, inputs: Sequence[Any], report: Report) -> Program:
        for changed, attribute in python_side_effects():
            if not (changed.startswith("L['args'][0]") and attribute in CHANGED_BY_A_STEP):
                raise CannotCapture(
                    f"it changes a Python object, as a hook might: {changed} {attribute}".strip()
                )
        captured, _ = capture(graph, inputs, differentiable=False)
        stepping = Stepping(self.parts, self.beams)
        stepping.expose_state(captured.graph)

        def examples() -> list[Any]:
            added = captured.graph.find_nodes(op="placeholder")[len(inputs) :]
            return [*inputs, *map(value, added)]

        run = self._rewrite_and_lower(captured, report, examples, stepping)
        symbols = {place: str(_name(each)) for place, each in enumerate(inputs) if isinstance(each, SymInt)}
        sizes = [size for size in (stepping.length, stepping.source_length) if isinstance(_name(size), str)]
        conditions = conditions_on([size.node.expr for size in sizes])
        needed = {str(symbol) for each in conditions for symbol in each.free_symbols} | set(map(_name, sizes))
        if not needed <= set(symbols.values()):
            raise CannotCapture("it ties the length to another size")
        report.fused["loop"] += 1
        return Program(
            run,
            stepping.used,
            stepping.has_stable_weights,
            sum(each.nbytes for each in inputs if isinstance(each, Tensor)),
            symbols,
            _name(stepping.length),
            _name(stepping.source_length),
            as_function(conditions) if conditions else None,
        )


class Programs:
    """One model's compiled steps."""

    def __init__(self, model: Any, compiler: Compiler, dynamic: bool | None) -> None:
        self._model, self._compiler, self._dynamic = model, compiler, dynamic
        self._frames: dict[Any, Callable[..., Any]] = {}
        self._failures: dict[Any, str] = {}

    def _frame(self, items: tuple[Item, ...], device: torch.device, beams: bool) -> Callable[..., Any]:
        parts, base = tuple(item.part for item in items), self._compiler
        compiler = _StepCompiler(base.options, True, base.tally, parts, beams)
        frame = with_own_frame(step_function(self._model, items, device))
        return torch.compile(frame, backend=compiler, fullgraph=True)

    def find(self, state: State, beams: bool) -> Step:
        key = (tuple(state.items), state.device, beams)
        frame = self._frames.get(key) or self._frames.setdefault(key, self._frame(*key))
        # Dynamo keeps no guards for a trace that failed. Hooks are what usually comes and goes.
        if self._failures and (reason := self._failures.get((key, hook_identities(self._model)))):
            raise Unsupported(reason)
        batch = size_carrier(state.batch, varies=bool(self._dynamic))
        try:
            frame(state.others, batch, size_carrier(state.length, True), size_carrier(state.source, True))
        except _Found as found:
            outcome, inputs = found.args
        except DynamoFailure as error:
            log.debug("tracing the decode step failed", exc_info=True)
            outcome = f"the decode step is not one graph: {first_line(error)}"
            self._failures[key, hook_identities(self._model)] = outcome
        if isinstance(outcome, str):
            raise Unsupported(outcome)
        return Step(outcome, inputs)
