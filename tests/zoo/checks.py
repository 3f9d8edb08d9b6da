"""What the sweep finds out about one model type. A wrong result raises."""

import contextlib
import logging
import re
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

import fxinject
from fxinject.compiler import Compiler
from fxinject.parallel.shards import part_of, split_of
from fxinject.report import combined
from tests.models import compiled
from tests.parallel.checks import against_tp_plan
from tests.support import operators_run
from tests.zoo.census import census
from tests.zoo.models import build, forward_inputs, generates, prompt

_GREEDY = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "num_beams": 1, "use_cache": True}
_EVERYTHING = {"return_dict_in_generate": True, "output_logits": True}


class NotInEager(Exception):
    """The type cannot be built small, or transformers itself does not run it this way."""


@contextlib.contextmanager
def _in_eager():
    try:
        yield
    except Exception as error:
        raise NotInEager(f"{type(error).__name__}: {str(error).strip().splitlines()[0]}") from error


@contextlib.contextmanager
def _fused_in_all_runs():
    """After a graph break one graph may serve every layer, while its report counts once."""
    counts, stock = Counter(), Compiler.__call__

    def counting(compiler, graph, inputs):
        run, fused = stock(compiler, graph, inputs), compiler.tally.reports[-1].fused
        return lambda *inputs: counts.update(fused) or run(*inputs)

    with mock.patch.object(Compiler, "__call__", counting):
        yield counts


def _assert_close(result, expected):
    scale = float(expected[expected.abs() < 1e30].abs().max())
    torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4 * scale, equal_nan=True)


def _misses(reports):
    misses = combined(reports).missed
    return sorted({(each.rule, each.reason, Path(each.source).name) for each in misses})


def _seeded(call, **inputs):
    torch.manual_seed(0)
    return call(**inputs)


@torch.no_grad()
def forward(name, attention):
    with _in_eager():
        model = build(name, attention)
        inputs = forward_inputs(name, model)
        with census(model) as there:
            expected = _seeded(model, **inputs)[0]
    with _fused_in_all_runs() as fused, fxinject.record() as reports:
        result = _seeded(compiled(model), **inputs)[0]
    found = {"there": +there, "fused": fused, "missed": _misses(reports), "graphs": len(reports)}
    try:
        _assert_close(result, expected)
    except AssertionError:
        # While it is compiled, transformers builds a mask that some models wrongly leave out under SDPA.
        _assert_close(result, _seeded(build(name, "eager"), **inputs)[0])
        return found | {"disagrees_with_itself": True}
    return found


def _generated(fast, inputs, expected):
    reasons = []
    handler = logging.Handler()
    handler.emit = lambda record: reasons.append(record.getMessage().partition("because ")[2])
    log = logging.getLogger("fxinject.decoding.decoder")
    log.setLevel(logging.INFO)
    with mock.patch.object(log, "handlers", [handler]), fxinject.record() as reports:
        result = _seeded(fast.generate, **inputs)
    assert torch.equal(result["sequences"], expected["sequences"])
    _assert_close(torch.stack(result["logits"]), torch.stack(expected["logits"]))
    return reports, reasons


def _expected_generation(name):
    with _in_eager():
        model = build(name)
        inputs = prompt(name, model) | _GREEDY | _EVERYTHING
        return model, inputs, _seeded(model.generate, **inputs)


def decoding(name):
    model, inputs, expected = _expected_generation(name)
    fast = compiled(model)
    reports, reasons = _generated(fast, inputs, expected)
    if not combined(reports).fused["loop"]:
        return {"loop": False, "reason": next(iter(reasons), "the model decodes in a way of its own")}
    with operators_run() as operators:
        _, reasons = _generated(fast, inputs, expected)
    return {"loop": operators["fxinject::decode_step"] >= 5, "reason": next(iter(reasons), "")}


def _share_of_layers(model):
    """Of the matrices in the model's layers that a graph has read."""
    stacks = (each for each in model.modules() if isinstance(each, torch.nn.ModuleList))
    read = {
        each
        for stack in stacks
        for each in stack.parameters()
        if each.ndim > 1 and split_of(each) is not None
    }
    held = torch.tensor([sum(part_of(each).numel() for each in read) / max(1, sum(map(torch.numel, read)))])
    dist.all_reduce(held)
    return float(held) / dist.get_world_size() if read else 1.0


def _how_sharded(model, reports):
    routes = any(re.search("Router|Experts", type(each).__name__) for each in model.modules())
    plan = against_tp_plan(model)
    return {"share": _share_of_layers(model), "routes": routes, "plan": plan, "missed": _misses(reports)}


@torch.no_grad()
def two_ranks(name):
    """Runs on each of them."""
    options = {"tensor_parallel": True}
    with contextlib.suppress(NotInEager):
        if generates(name):
            model, inputs, expected = _expected_generation(name)
            reports, _ = _generated(compiled(model, options=options), inputs, expected)
            return _how_sharded(model, reports)
    with _in_eager():
        model = build(name)
        inputs = forward_inputs(name, model)
        expected = _seeded(model, **inputs)[0]
    with fxinject.record() as reports:
        _assert_close(_seeded(compiled(model, options=options), **inputs)[0], expected)
    return _how_sharded(model, reports)


CHECKS = {
    "sdpa": lambda name: forward(name, "sdpa"),
    "eager": lambda name: forward(name, "eager"),
    "decoding": decoding,
    "ranks": two_ranks,
}


def checks_for(name):
    return [check for check in CHECKS if check != "decoding" or generates(name)]
