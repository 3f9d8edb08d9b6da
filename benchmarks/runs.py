"""Runs the chosen cases and prints their tables. Each part returns whether all ran and agreed with eager."""

import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from .cases import BEAM_PEERS, LARGE, PEERS, SMALL, Workload, trials_of
from .ceilings import measure_ceilings
from .forward import cases as forward
from .forward.report import report as forward_report
from .forward.rounds import run_round
from .kernels import cases as kernels
from .kernels.rounds import run_kernels
from .models import DEVICE, build
from .narrow.perplexity import perplexity
from .narrow.report import report as narrow_report
from .narrow.rounds import Round as NarrowRound
from .ranks import one_rank, shares
from .report import report
from .rounds import Round
from .schedule import Machine, note, start_method
from .sharing import prepare_process
from .startup import Startup


def _show(lines: Iterable[str]) -> None:
    for line in lines:
        print(line, flush=True)


def _built(names: Iterable[str], options: Namespace) -> Iterator[dict[str, Any]]:
    """As many models at a time as may share the GPU."""
    names, dtype = list(dict.fromkeys(names)), getattr(torch, options.dtype)
    for first in range(0, len(names), options.together):
        chosen = names[first : first + options.together]
        models = {name: build(name, dtype, options.tiny, options.layers) for name in chosen}
        torch.cuda.empty_cache()
        note("built", *models)
        yield models
        models.clear()
        torch.cuda.empty_cache()


def _generate(options: Namespace, base: Workload, machine: Machine, ceiling: float) -> bool:
    peers = [peer for peer in options.against if peer in PEERS]
    cases = {case: trials_of(case, base, peers, options.models, options.tiny) for case in options.cases}
    trials = list(dict.fromkeys(trial for each in cases.values() for trial in each))
    results: dict[Any, Any] = {}
    is_good = True
    for models in _built([trial.model for trial in trials] + [SMALL] * ("churn" in cases), options):
        done = Round(models, [trial for trial in trials if trial.model in models], options)
        done.run(machine, churns="churn" in cases and SMALL in models)
        results |= done.results
        is_good &= done.churned
    for case, own in cases.items():
        if own:
            _show(report(case, own, results, ceiling))
    # Not every way of compiling beam search works, which is no fault of the run.
    needed = {trial for trial in trials if trial.contender not in BEAM_PEERS[1:]}
    return is_good and needed <= results.keys() and all(each.agrees for each in results.values())


def _forward(options: Namespace, machine: Machine) -> bool:
    cases = {case: forward.trials_of(case, options) for case in options.cases if case in forward.CASES}
    trials = [trial for each in cases.values() for trial in each]
    results: dict[Any, Any] = {}
    for models in _built((trial.model for trial in trials), options):
        results |= run_round(models, [trial for trial in trials if trial.model in models], machine, options)
    for case, own in cases.items():
        if own:
            _show(forward_report(case, own, results))
    return all(trial in results and results[trial].agrees for trial in trials)


def _narrow(options: Namespace, base: Workload, machine: Machine) -> bool:
    is_good = True
    for models in _built(options.models or [LARGE], options):
        for name in models:
            done = NarrowRound(models[name], base, options)
            done.run(machine)
            _show(narrow_report(name, models[name], done.trials, done.results))
            is_good &= all(trial in done.results and done.results[trial].agrees for trial in done.trials)
            del done  # It holds the model.
    return is_good


def run(options: Namespace, startup: Startup | None, lock: Path) -> bool:
    cases, dtype = set(options.cases), getattr(torch, options.dtype)
    if DEVICE != "cuda" and not options.tiny and (needy := cases - {"shares", "perplexity", *forward.CASES}):
        sys.exit(f"A CUDA GPU or --tiny is needed for: {', '.join(sorted(needy))}")
    prepare_process()
    ceilings, card = measure_ceilings(dtype), f"CPU, {torch.get_num_threads()} threads"
    reading, multiplying = ceilings
    if DEVICE == "cuda":
        card = f"{torch.cuda.get_device_name()}, ceilings {reading / 1e12:.3f} TB/s read"
        card += f" and {multiplying / 1e12:.0f} TFLOP/s"
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "triton", "transformers"))
    print(f"{card}; {versions}; {options.dtype}", flush=True)

    base = Workload(options.batch or 1, options.prompt or (8 if options.tiny else 128), options.tokens)
    has_workers = cases - {"shares", "shard", "scaling", "startup", "perplexity"}
    method = start_method(torch.zeros(1, device=DEVICE)) if has_workers else ""
    machine = Machine(method, str(lock), options.patience)
    is_good = _generate(options, base, machine, reading) & _forward(options, machine)
    if chosen := [case for case in kernels.CASES if case in cases]:
        is_good &= run_kernels(chosen, machine, ceilings, options)
    if "narrow" in cases:
        is_good &= _narrow(options, base, machine)
    if "perplexity" in cases:
        _show(perplexity(options))
    if "shares" in cases:
        _show(shares(dtype, options.tiny))
    for case in sorted(cases & {"shard", "scaling"}):
        _show(one_rank(case, base, dtype, reading, options))
    if startup:
        model = build(LARGE, dtype, options.tiny, options.layers)
        is_good &= startup.measure(model, base, options.overlap, options.patience)
    return is_good
