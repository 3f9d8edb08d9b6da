"""The way of one graph: capture, rewrite, lower."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from . import cuda_graphs, head_start, store
from .capture import CannotCapture, capture, require_plain_tensors
from .gradients import needs_gradients, with_gradients
from .hollow import is_hollow, is_matrix_weight
from .host_tables import HostTables
from .indices import check_lookups, with_deferred_check
from .lowering import building_first, directly, inductor_pays_in_generate, runs_on_cuda, through_inductor
from .memory import raise_if_out_of_memory
from .narrow_weights import can_take, narrow_examples, narrow_inputs, narrowing_for, on_whole_weights
from .options import Options
from .parallel.graphs import example_parts, keep_whole, parts_of, sharding_for, with_split_caches
from .parallel.joining import team_for
from .parallel.shards import part_of, taken
from .passes.cleanup import has_effect
from .passes.codes import fold_lookups
from .passes.direct import collapse_views, note_call_forms
from .passes.host_part import HostPart, cut_host_part
from .passes.lookups import defer_checks
from .passes.mutation import writes_an_input
from .passes.narrowing import Form, Narrowing
from .passes.nodes import NearMiss, is_fused
from .passes.pipeline import rewrite
from .passes.replayable import has_stable_weights, obstacle_to_a_plain_call
from .passes.sharding import Sharding
from .passes.stepping import Stepping
from .progress import stage
from .replays import Replays
from .report import Miss, Report, combined, first_line
from .stock import as_stock, has_no_transformer, may_attend
from .subclasses import OnPlainParts, opened
from .tally import Tally
from .torch_internals import (
    as_fake,
    autocast_disabled,
    drop_guards_on_idle_hooks,
    ends_in_a_break,
    fake_tensors,
    real_tensors,
    size_assumptions,
    storage_key,
)
from .triton_kernels.fallback import has_triton
from .triton_kernels.team import Team

log = logging.getLogger(__name__)


@dataclasses.dataclass
class Facts:
    """What the passes found out about a graph. It is stored with the graph."""

    report: Report
    under_autocast: bool
    writes_an_input: bool
    stepping: Stepping | None
    sharding: Sharding | None
    narrowing: Narrowing | None
    can_run_twice: bool = False
    for_inductor: bool = False
    against_replay: str | None = None
    has_stable_weights: bool = False
    deferred_checks: int | None = None
    """See `passes/lookups.py`."""
    host_part: HostPart | None = None

    def taken(self, inputs: Sequence[Any]) -> list[Any]:
        """What the graph takes in place of hollow inputs."""
        parts = parts_of(self.sharding, inputs) if self.sharding else inputs
        return narrow_inputs(self.narrowing, parts) if self.narrowing else list(parts)

    def examples(self, inputs: Sequence[Any]) -> list[Any]:
        """The same without touching a weight, and so with some fake tensors."""
        with fake_tensors():
            parts = example_parts(self.sharding, inputs) if self.sharding else inputs
            return narrow_examples(self.narrowing, parts) if self.narrowing else list(parts)


@dataclasses.dataclass(frozen=True)
class Compiler:
    """Dynamo reuses a compiled graph for any equal compiler, so all that changes the result is a field."""

    options: Options
    generates: bool = False
    """Whether it serves `generate`. Caches are then laid out for growth, as no caller sees them that way."""
    tally: Tally = dataclasses.field(default_factory=Tally, compare=False, repr=False)
    mode: str | None = dataclasses.field(default=None, kw_only=True, repr=False)
    """Inductor's, for a graph that goes to it whole. No stored graph depends on it."""
    team: Team | None = dataclasses.field(init=False)
    _identity: object = dataclasses.field(init=False, repr=False)
    """Keeps it unequal to all others if its graphs depend on the weights' values."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "_identity", object() if self.options.weights == "lossless" else None)
        object.__setattr__(self, "team", team_for(self.options.tensor_parallel))

    def __call__(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        try:
            plain, parts = self._opened(graph, inputs)
            module, facts = self._stored_or_rewritten(plain, parts, None)
        except CannotCapture as obstacle:
            return self._unfused(graph, inputs, Report(missed=[Miss("graph", str(obstacle))]))
        if self._is_for_stock(graph, facts.report):
            report = Report(missed=[Miss("graph", "it holds no attention, so Inductor compiles all of it")])
            if compiled := as_stock(graph, inputs, self.mode, facts.report):
                self.tally.add(report)
                is_plain = self.mode in (None, "default") and plain is graph and not needs_gradients(inputs)
                source = None if facts.deferred_checks else graph
                may_replay = is_plain and not facts.host_part  # Inductor's graph still holds that part.
                return self._replaying(compiled, None, inputs, facts, source) if may_replay else compiled
        compiled = self._lowered(module, parts, facts, graph if plain is graph else None)
        self.tally.add(facts.report)
        if facts.sharding or facts.narrowing:
            compiled = _on_hollow_inputs(compiled, facts)
        if facts.under_autocast:  # The graph now spells its casts out.
            compiled = _without_autocast(compiled)
        if facts.writes_an_input:
            compiled = _unless_newly_aliased(compiled, self._as_it_is(plain, parts), parts)
        if plain is not graph:
            compiled = OnPlainParts(compiled)
        return with_gradients(compiled, graph, inputs) if needs_gradients(inputs) else compiled

    def _is_for_stock(self, graph: fx.GraphModule, report: Report) -> bool:
        options = self.options
        if options.inductor is False or options.disable or options.weights or self.generates or self.team:
            return False
        is_whole = len(self.tally.frames) <= 1 and not ends_in_a_break(graph)
        return has_no_transformer(graph, combined([*self.tally.reports, report]), is_whole)

    def _unfused(self, graph: fx.GraphModule, inputs: Sequence[Any], report: Report) -> Callable[..., Any]:
        if self.team:
            keep_whole(self.team, inputs)
        is_for_stock = not may_attend(graph) and self._is_for_stock(graph, report)
        compiled = as_stock(graph, inputs, self.mode, report) if is_for_stock else None
        if not compiled and self._allows_inductor(inputs):
            check_lookups(graph, runs_on_cuda(inputs))
            compiled = through_inductor(graph, _without_hollows(inputs), report)
        self.tally.add(report)
        return self._as_it_is(compiled or graph.forward, inputs)

    def _as_it_is(self, function: Callable[..., Any], inputs: Sequence[Any]) -> Callable[..., Any]:
        return on_whole_weights(function, inputs) if self.options.weights else function

    def fuse(
        self, graph: fx.GraphModule, inputs: Sequence[Any], stepping: Stepping | None = None
    ) -> tuple[Callable[..., Any], Facts]:
        plain, parts = self._opened(graph, inputs)
        module, facts = self._stored_or_rewritten(plain, parts, stepping)
        compiled = self._lowered(module, parts, facts)
        return compiled if plain is graph else OnPlainParts(compiled), facts

    def _opened(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> tuple[fx.GraphModule, Sequence[Any]]:
        plain, parts = (graph, inputs) if self.team else opened(graph, inputs)
        if needs_gradients(inputs) and not needs_gradients(parts):
            raise CannotCapture("it needs the gradient of a tensor subclass")
        return plain, parts

    def _stored_or_rewritten(
        self, graph: fx.GraphModule, inputs: Sequence[Any], stepping: Stepping | None
    ) -> tuple[fx.GraphModule, Facts]:
        require_plain_tensors(inputs, bool(self.team))
        sharding = sharding_for(self.team, inputs, stepping) if self.team else None
        has_matrices = (kind := self.options.weights) and any(map(is_matrix_weight, inputs))
        narrowing = narrowing_for(kind, inputs, part_of) if kind and has_matrices else None
        path = None if self._identity else store.path_for(graph, inputs, repr((self, sharding, narrowing)))
        if not (rewritten := path and store.load(path)):
            assumed = size_assumptions()
            rewritten = self._rewritten(graph, inputs, stepping, sharding, narrowing)
            if path and size_assumptions() == assumed:  # A later process would lack any new guards.
                with real_tensors():
                    store.save(path, *rewritten)
        drop_guards_on_idle_hooks()
        return rewritten

    def _lowered(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        facts: Facts,
        source: fx.GraphModule | None = None,
    ) -> Callable[..., Any]:
        inputs = facts.examples(inputs)
        tables = facts.host_part and HostTables(facts.host_part, inputs)
        inputs = [*inputs, *(tables.examples if tables else ())]
        if facts.for_inductor:
            with fake_tensors():
                examples = _without_hollows(inputs)
                examples += facts.stepping.added_inputs(inputs) if facts.stepping else ()
            check_lookups(module, runs_on_cuda(inputs))
            with stage("compiling the rest with Inductor"), torch.no_grad(), autocast_disabled():
                compiled = through_inductor(module, examples, facts.report, bool(facts.stepping))
        else:
            compiled = directly(module)
        builds_first = facts.can_run_twice and has_triton()
        # Chained kernels are other builds.
        plain, chained = (building_first(compiled, inputs) if builds_first else compiled for _ in range(2))
        compiled = self._replaying(
            plain, chained if facts.has_stable_weights else None, inputs, facts, source, tables
        )
        compiled = tables.supplying(compiled) if tables else compiled
        return with_deferred_check(compiled) if facts.deferred_checks else compiled

    def _may_replay(self, inputs: Sequence[Any]) -> bool:
        return self.options.replay and not (self.generates or self.team) and cuda_graphs.can_record(inputs)

    def _replaying(
        self,
        plain: Callable[..., Any],
        chained: Callable[..., Any] | None,
        inputs: Sequence[Any],
        facts: Facts,
        source: fx.GraphModule | None,
        tables: HostTables | None = None,
    ) -> Callable[..., Any]:
        """A replay may have a head start if it takes the inputs of Dynamo's graph `source`, then `tables`."""
        if facts.stepping or not self._may_replay(inputs):
            return plain
        if facts.against_replay:
            log.info("No call of this graph is replayed, because %s.", facts.against_replay)
            return plain
        replays = Replays(plain, chained, inputs)
        if source and facts.deferred_checks is not None:
            head_start.offer(replays, source, tables)
        return replays

    def _allows_inductor(self, inputs: Sequence[Any]) -> bool:
        return runs_on_cuda(inputs) if self.options.inductor is None else self.options.inductor

    def _rewritten(
        self,
        graph: fx.GraphModule,
        inputs: Sequence[Any],
        stepping: Stepping | None,
        sharding: Sharding | None,
        narrowing: Narrowing | None,
    ) -> tuple[fx.GraphModule, Facts]:
        with stage("reading the graph"):
            module, under_autocast = capture(graph, inputs, needs_gradients(inputs))
        facts = Facts(Report(), under_autocast, writes_an_input(module.graph), stepping, sharding, narrowing)

        def fits(place: int, form: Form) -> bool:
            if form.kind != "lossless":
                return True
            split = sharding and sharding.inputs[place]
            return can_take(
                taken(inputs[place], split, self.team) if split and self.team else inputs[place], form
            )

        def finish(graph: fx.Graph) -> None:
            calls = [node for node in graph.nodes if node.op == "call_function"]
            facts.can_run_twice = any(map(is_fused, calls)) and not any(map(has_effect, calls))
            if stepping:
                stepping(graph)
            fold_lookups(graph)
            if not stepping:
                facts.host_part = cut_host_part(graph) if self._may_replay(inputs) else None
                facts.against_replay = obstacle_to_a_plain_call(graph)
                if self._may_replay(inputs) and not facts.against_replay:
                    facts.deferred_checks = defer_checks(graph)
            facts.has_stable_weights = has_stable_weights(graph)
            may_skip = self.generates and not self.options.inductor
            pays = not may_skip or inductor_pays_in_generate(graph)
            facts.for_inductor = self._allows_inductor(inputs) and pays
            if not facts.for_inductor:
                note_call_forms(graph)
                collapse_views(graph)

        try:
            with stage("fusing"), torch.no_grad(), autocast_disabled(), fake_tensors():
                if stepping:
                    stepping.expose_state(module.graph)
                # A step's masks have one row, or are evaluated at a capacity that only `padding.py` knows.
                disabled = (*self.options.disable, *["mask"] * bool(stepping))
                narrow = functools.partial(narrowing, fits=fits) if narrowing else None
                rewrite(module, facts.report, disabled, self.generates, finish, sharding, narrow)
        except NearMiss as miss:
            raise CannotCapture(str(miss)) from miss
        except Exception as error:  # A fault in a pass must not cost the user their run.
            raise_if_out_of_memory(error)
            log.warning("A pass failed, so this graph runs unfused. Please report this.", exc_info=True)
            raise CannotCapture(f"a pass failed: {first_line(error)}") from error
        log.debug("rewritten graph:\n%s", module.graph)
        return module, facts


def _without_hollows(inputs: Sequence[Any]) -> list[Any]:
    """For Inductor, which may ask where its examples lie."""
    return [as_fake([each])[0] if is_matrix_weight(each) and is_hollow(each) else each for each in inputs]


def _on_hollow_inputs(function: Callable[..., Any], facts: Facts) -> Callable[..., Any]:
    function = with_split_caches(function, facts.sharding) if facts.sharding else function
    return lambda *inputs: function(*facts.taken(inputs))


def _without_autocast(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*inputs: Any) -> Any:
        with autocast_disabled():
            return function(*inputs)

    return call


def _unless_newly_aliased(
    fused: Callable[..., Any], unfused: Callable[..., Any], inputs: Sequence[Any]
) -> Callable[..., Any]:
    """Reads were moved past writes to other inputs. Dynamo does not guard that these stay other memory."""
    places = [place for place, each in enumerate(inputs) if type(each) is Tensor]

    def sharing(inputs: Sequence[Any]) -> list[int]:
        firsts: dict[int, int] = {}
        return [firsts.setdefault(storage_key(inputs[place]), place) for place in places]

    traced = sharing(inputs)
    return lambda *inputs: (fused if sharing(inputs) == traced else unfused)(*inputs)
