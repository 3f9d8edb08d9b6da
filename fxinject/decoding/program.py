"""Compiles the decode step, and lets Dynamo's guards pick the right one once for each `generate`."""

import bisect
import dataclasses
import functools
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import SymInt, fx

from ..capture import CannotCapture
from ..compiler import Compiler, Facts
from ..frames import with_own_frame
from ..passes.sizes import size_text
from ..passes.stepping import Part, Stepping
from ..report import Miss, Report, first_line
from ..search import Unsupported
from ..subclasses import OnPlainParts, plain_parts
from ..torch_internals import (
    DynamoFailure,
    as_function,
    conditions_on,
    hook_identities,
    is_weight,
    python_side_effects,
    size_carrier,
)
from ..triton_kernels.team import TEAMS, Team
from .frequencies import with_fixed_frequencies
from .state import Item, State
from .step import fields_of, is_known_change, step_function

log = logging.getLogger(__name__)


@dataclasses.dataclass(eq=False)
class Program:
    """A step that runs at any capacity."""

    run: Callable[..., Any]
    stepping: Stepping
    weight_bytes: int
    symbols: dict[int, str]
    """The names of the inputs that are sizes, by their place."""
    bounds: Callable[[dict[str, int]], bool]
    others: Callable[[dict[str, int]], bool] | None
    """What the trace assumed about the length and the source: linear inequalities, and all else."""
    facts: Facts
    failed_recordings: int = 0

    @property
    def team(self) -> Team | None:
        return TEAMS[self.facts.sharding.team] if self.facts.sharding else None


def _opened_for(run: Callable[..., Any], inputs: Sequence[Any]) -> Sequence[Any]:
    """A recording is lent for its inputs' addresses, and a wrapper's says nothing about its parts'."""
    return plain_parts(inputs) if isinstance(run, OnPlainParts) else inputs


class Step(NamedTuple):
    """A program with the weights and sizes that one call gives it."""

    program: Program
    inputs: Sequence[Any]

    def _sizes(self, length: int, source: int) -> dict[str, int]:
        given = {name: self.inputs[place] for place, name in self.program.symbols.items()}
        return given | {self.program.stepping.length: length, self.program.stepping.source_length: source}

    def inputs_at(self, length: int, source: int) -> list[Any]:
        inputs, sizes = list(self.inputs), self._sizes(length, source)
        for place, name in self.program.symbols.items():
            inputs[place] = sizes[name]
        return inputs

    def longest(self, lengths: range, source: int) -> int:
        """The last of `lengths` up to which the program is right; less than the first if there is none."""
        program = self.program

        def holds(conditions: Callable[[dict[str, int]], bool], length: int) -> bool:
            traced = ((program.stepping.length, length), (program.stepping.source_length, source))
            is_as_traced = all(int(name) == size for name, size in traced if name.isdigit())
            return is_as_traced and conditions(self._sizes(length, source))

        if not holds(program.bounds, lengths.start):
            return lengths.start - 1
        lengths = lengths[
            : bisect.bisect(lengths, False, key=lambda length: not holds(program.bounds, length))
        ]
        failures = (
            (length for length in lengths if not holds(program.others, length)) if program.others else ()
        )
        return next(iter(failures), lengths.stop) - 1


class _Found(Exception):
    """Leaves the frame once its guards have passed, so that none of the trace's side effects happen."""


def _leave_with(outcome: Program | str, *inputs: Any) -> None:
    raise _Found(outcome, inputs)


def _place_of(error: Exception) -> str:
    frames = getattr(error, "real_stack", None)
    return f"{frames[-1].filename}:{frames[-1].lineno}" if frames else "an unknown place"


def _is_linear_bound(condition: Any) -> bool:
    if not isinstance(condition, sympy.Le | sympy.Lt | sympy.Ge | sympy.Gt):
        return False
    difference = condition.lhs - condition.rhs
    return bool(difference.is_polynomial()) and sympy.total_degree(difference) <= 1


@dataclasses.dataclass(frozen=True)
class _StepCompiler(Compiler):
    parts: tuple[Part, ...] = ()
    beams: bool = False
    fields: tuple[str, ...] = ()

    def __call__(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        try:
            outcome: Program | str = self._program(graph, inputs)
        except CannotCapture as obstacle:
            outcome = f"the decode step cannot be replayed: {obstacle}"
            self.tally.add(Report(missed=[Miss("loop", str(outcome))]))
        return functools.partial(_leave_with, outcome)

    def _program(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Program:
        for changed, attribute in python_side_effects():
            if not is_known_change(self.fields, changed, attribute):
                raise CannotCapture(
                    f"it changes a Python object, as a hook might: {changed} {attribute}".strip()
                )
        run, facts = self.fuse(graph, inputs, Stepping(self.parts, self.beams))
        stepping, inputs = facts.stepping, _opened_for(run, inputs)
        assert stepping
        sizes = {place: each for place, each in enumerate(inputs) if isinstance(each, SymInt)}
        symbols = {place: size_text(each) for place, each in sizes.items()}
        padded = {name for name in (stepping.length, stepping.source_length) if not name.isdigit()}
        conditions = conditions_on([each.node.expr for each in sizes.values() if size_text(each) in padded])
        needed = padded.union(str(name) for each in conditions for name in each.free_symbols)
        if not needed.issubset(symbols.values()):
            raise CannotCapture("it ties the length to another size")
        bounds = [each for each in conditions if _is_linear_bound(each)]
        others = [each for each in conditions if each not in bounds]
        self.tally.add(Report(facts.report.fused + Counter(loop=1), facts.report.missed))
        checks = as_function(bounds), as_function(others) if others else None
        # The same on all ranks, since it decides how many steps are queued.
        held = inputs if self.team else facts.examples(inputs)
        weights = filter(is_weight, held)
        weight_bytes = sum(each.nbytes for each in weights) // (self.team.size if self.team else 1)
        return Program(run, stepping, weight_bytes, symbols, *checks, facts)


class Programs:
    """One model's compiled steps."""

    def __init__(self, model: Any, compiler: Compiler) -> None:
        self._model, self._compiler = model, compiler
        self._model_for = with_fixed_frequencies(model)
        self._frames: dict[Any, Callable[..., Any]] = {}
        self._failures: dict[Any, str] = {}

    def _frame(
        self, items: tuple[Item, ...], cache_name: str, device: torch.device, beams: bool
    ) -> Callable[..., Any]:
        parts, base = tuple(item.part for item in items), self._compiler
        compiler = _StepCompiler(base.options, True, base.tally, parts, beams, fields_of(items))
        frame = with_own_frame(step_function(items, cache_name, device))
        return torch.compile(frame, backend=compiler, fullgraph=True)

    def find(self, state: State, steps: int, beams: bool, batch_varies: bool) -> Step:
        model = self._model_for(state.positions, state.length, steps)
        key = (tuple(state.items), state.cache_name, state.device, beams)
        if beams and not state.has_stock_cache:
            raise Unsupported("beams would have to reorder a cache of the model's own")
        # Such a cache may grow in a way that no role describes, and each size would then be traced in vain.
        kind = key if state.has_stock_cache else type(state.cache)
        # Dynamo keeps no guards for a trace that failed. Hooks are what usually comes and goes.
        if self._failures and (reason := self._failures.get((kind, hook_identities(self._model)))):
            raise Unsupported(reason)
        frame = self._frames.get(key) or self._frames.setdefault(key, self._frame(*key))
        batch = size_carrier(state.batch, batch_varies)
        try:
            frame(
                state.others, model, batch, size_carrier(state.length, True), size_carrier(state.source, True)
            )
        except _Found as found:
            outcome, inputs = found.args
            if isinstance(outcome, str) and not state.has_stock_cache:
                self._failures[kind, hook_identities(self._model)] = outcome
        except DynamoFailure as error:
            log.debug("tracing the decode step failed", exc_info=True)
            outcome = (
                f"the decode step is not one graph: Dynamo stops at {_place_of(error)}: {first_line(error)}"
            )
            self._failures[kind, hook_identities(self._model)] = outcome
        if isinstance(outcome, str):
            raise Unsupported(outcome)
        return Step(outcome, outcome.facts.taken(_opened_for(outcome.run, inputs)))
