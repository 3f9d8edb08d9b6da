"""Runs the forward trials of some models. The contenders take turns, so that noise hits them alike."""

import itertools
import statistics
from argparse import Namespace
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..accuracy import Error
from ..cases import OURS
from ..models import DEVICE
from ..schedule import Crew, Machine, note
from ..tables import speed_up
from ..timeline import Profile
from .bench import ForwardBench, Warmth
from .calls import expected_of
from .cases import EAGER, Trial


@dataclass
class Result:
    warmth: Warmth
    wall_ms: float
    error: Error
    agrees: bool
    profile: Profile | None = None


def _wall_ms(crew: Crew, rivals: list[Trial], options: Namespace) -> dict[Trial, float]:
    times: dict[Trial, list[float]] = {trial: [] for trial in rivals}
    for turn in range(options.repeats):
        for trial in list(times)[:: -1 if turn % 2 else 1]:  # So that a drift favours none.
            own = crew.answer(trial.process, "turn", trial.workload, turn, options.repeats, options.turn)
            if own is None:
                del times[trial]
            else:
                times[trial] += own
    # A stream's calls differ in size, and a pause in one of them is part of its cost.
    return {
        trial: 1e3 * (statistics.mean if trial.workload.batches > 1 else statistics.median)(own)
        for trial, own in times.items()
    }


def _compare(
    crew: Crew, rivals: dict[Trial, Warmth], expected: list[list[Tensor]], options: Namespace
) -> dict[Trial, Result]:
    times = _wall_ms(crew, list(rivals), options)
    errors = {trial: crew.answer(trial.process, "check", trial.workload, expected) for trial in times}
    results, dtype = {}, getattr(torch, options.dtype)
    for trial, error in errors.items():
        if error:
            eager = errors.get(trial._replace(contender=EAGER))
            agrees = bool(eager) and error.is_within(eager, dtype, counts_padding=trial.contender == OURS)
            results[trial] = Result(rivals[trial], times[trial], error, agrees)
            ratio = f", {each:.2f}x" if (each := speed_up(trial, times)) else ""
            note(trial, f"{times[trial]:.3f} ms{ratio}, error {error}" + " DISAGREES" * (not agrees))
    return results


def run_round(
    models: dict[str, Any], trials: list[Trial], machine: Machine, options: Namespace
) -> dict[Trial, Result]:
    results: dict[Trial, Result] = {}
    with Crew(machine, ForwardBench, (trial.process for trial in trials)) as crew:
        for process, worker in crew.workers.items():
            worker.ask(None, "take", process.contender, models[process.model])
        for trial in trials:
            crew.workers[trial.process].ask(trial, "warm", trial.workload)
        warm = {}
        for trial, warmth in crew.replies():
            note(
                trial,
                f"first pass {warmth.first_pass_s:.0f} s, peak {warmth.peak_bytes / 1e9:.2f} GB"
                if warmth
                else "FAILED",
            )
            warm[trial] = warmth
        for (model, workload), group in itertools.groupby(trials, lambda trial: trial[:2]):
            try:  # Only now, when nothing compiles, is the card likely to have room for float32.
                expected = expected_of(models[model], workload)
            except torch.OutOfMemoryError:
                note(f"{model}, {workload}: FAILED, with no room for the reference")
                continue
            finally:
                torch.get_device_module(DEVICE).synchronize()  # Or the first turns would share the card.
                torch.cuda.empty_cache()
            results |= _compare(crew, {each: warm[each] for each in group if warm[each]}, expected, options)
        crew.profile(results, options)
    return results
