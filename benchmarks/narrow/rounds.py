"""Runs the trials of one model. The parent checks their logits, since a worker's weights are hollow."""

import functools
import gc
import traceback
from argparse import Namespace
from dataclasses import dataclass
from typing import Any

import torch

from ..calls import Contender
from ..cases import OURS, Workload
from ..rounds import is_within_rounding
from ..schedule import Crew, Machine, note
from ..timeline import Profile
from .bench import Bench, Warm
from .cases import Entry, Trial, entries_of
from .waves import next_wave
from .weights import by_torchao, linears_of, rounded


@dataclass
class Result:
    warm: Warm
    wall_ms: float
    rounding: float
    """Eager's own logit error on the whole weights, cached against uncached."""
    logit_error: float = float("nan")
    profile: Profile | None = None

    @property
    def agrees(self) -> bool:
        return is_within_rounding(self.logit_error, self.rounding)


class Round:
    def __init__(self, model: Any, base: Workload, options: Namespace) -> None:
        self._model, self._base, self._options = model, base, options
        self._rounding = functools.cache(self._eager_error)
        self.trials: list[Trial] = []
        self.results: dict[Trial, Result] = {}

    def run(self, machine: Machine) -> None:
        waiting = entries_of(self._options)
        if 2 * sum(each.weight.numel() for each in linears_of(self._model)) < self._model.num_parameters():
            note("torchao is left out: it takes only nn.Linear, which has less than half of these weights")
            waiting = [entry for entry in waiting if not entry.is_torchao]
        while waiting:
            trials = next_wave(self._model, waiting, self._base, self._options)
            entries = dict.fromkeys(trial.entry for trial in trials)
            waiting = [entry for entry in waiting if entry not in entries]
            note("compiling", ", ".join(map(str, entries)), f"({len(waiting)} more wait for memory)")
            self.trials += trials
            self._wave(trials, machine)
            gc.collect()
            torch.cuda.empty_cache()

    def _eager_error(self, prompt: int) -> float:
        return Contender("eager", self._model).logit_error(Workload(1, prompt, self._options.tokens))

    def _wave(self, trials: list[Trial], machine: Machine) -> None:
        quantised = functools.cache(functools.partial(by_torchao, self._model))

        def model_for(entry: Entry) -> Any:
            return quantised(entry.kind) if entry.is_torchao else self._model

        with Crew(machine, Bench, (trial.process for trial in trials)) as crew:
            # Ours are under way while torchao quantises.
            for key, worker in sorted(crew.workers.items(), key=lambda each: each[0][0].is_torchao):
                try:
                    worker.ask(None, "enter", key[0], model_for(key[0]))  # Shared, not copied.
                except Exception:
                    traceback.print_exc(-8)
                    worker.stop()
                for trial in trials:
                    if trial.process == key:
                        worker.ask(trial, "try_out", trial.workload)
            results = self._warm_and_time(trials, crew)
            self.results |= results
            if self._options.kernels:
                crew.profile(
                    {key: each for key, each in results.items() if key.contender == OURS}, self._options
                )
        for entry in dict.fromkeys(trial.entry for trial in results):
            own = {trial: result for trial, result in results.items() if trial.entry == entry}
            try:
                self._check(model_for(entry), own)
            except Exception:
                traceback.print_exc(-8)

    def _warm_and_time(self, trials: list[Trial], crew: Crew) -> dict[Trial, Result]:
        for trial in trials:  # While the workers compile.
            self._rounding(trial.workload.prompt)
        torch.cuda.empty_cache()
        warm, results = {}, {}
        for trial, reply in crew.replies():
            if reply is None:
                note(trial, "FAILED")
                continue
            warm[trial] = reply
            figures = f"{reply.resident_bytes / 1e9:.2f} GB, roughly {reply.rough_ms:.2f} ms/token"
            note(trial, f"first call {reply.first_call_s:.0f} s, {figures}")
        for trial in sorted(warm, key=lambda trial: (trial.workload != self._base, trials.index(trial))):
            repeats = self._options.repeats * (5 if trial.workload.tokens == 1 else 1)
            wall_ms = crew.answer(trial.process, "time", trial.workload, repeats)
            note(trial, f"{wall_ms:.3f} ms/token" if wall_ms else "FAILED")
            if wall_ms:
                results[trial] = Result(warm[trial], wall_ms, self._rounding(trial.workload.prompt))
        return results

    def _check(self, model: Any, results: dict[Trial, Result]) -> None:
        forms = {name: form for result in results.values() for name, form in result.warm.forms.items()}
        eager = Contender("eager", rounded(model, forms) if forms else model)
        for trial, result in results.items():
            result.logit_error = eager.error_of(result.warm.sample)
            errors = f"logit error {result.logit_error:.3f}, eager's {result.rounding:.3f}"
            note(trial, errors + " DISAGREES" * (not result.agrees))
