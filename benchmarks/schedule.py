"""Runs the trials of some models: all compile at once, then each is timed alone on a quiet machine."""

import sys
import time
from argparse import Namespace
from dataclasses import dataclass
from typing import Any

import torch

from .bench import Check, Profile
from .calls import Contender
from .cases import OURS, SMALL, Trial, Workload
from .models import cache_bytes_per_token, weight_bytes_per_token
from .processes import Worker, replies

_BEGAN = time.monotonic()


@dataclass
class Result:
    check: Check
    wall_ms: float
    bytes_per_token: float
    rounding: float
    """Eager's own logit error, cached against uncached."""
    profile: Profile | None = None

    @property
    def agrees(self) -> bool:
        return self.check.logit_error is None or self.check.logit_error <= 2 * self.rounding + 0.01


def note(*words: Any) -> None:
    print(f"[{time.monotonic() - _BEGAN:3.0f} s]", *words, file=sys.stderr, flush=True)


def start_method(model: Any) -> str:
    """A library that touches CUDA as it is imported would leave forked workers without it."""
    probe = Worker("forkserver")
    probe.ask(None, "take", "eager", model)
    ((_, works),) = replies([probe], 300)
    probe.stop()
    if not works:
        note("forked workers cannot use the GPU, so each will import for itself")
    return "forkserver" if works else "spawn"


class Round:
    def __init__(self, models: dict[str, Any], trials: list[Trial], options: Namespace) -> None:
        self._models, self._trials, self._options = models, trials, options
        self._workers: dict[Any, Worker] = {}
        self.results: dict[Trial, Result] = {}
        self.churned = True

    def run(self, method: str, lock: str, churns: bool) -> None:
        keys: list[Any] = [(SMALL, "churn", OURS)] * churns
        keys += dict.fromkeys(trial.process for trial in reversed(self._trials))  # The large ones are last.
        try:
            for key in keys:
                self._workers[key] = Worker(method)
            for key, worker in self._workers.items():
                worker.ask(None, "take", key[2], self._models[key[0]])  # The weights are shared, not copied.
                worker.ask(None, "share_machine", lock)
                if key[1] == "churn":
                    worker.ask("churn", "churn", 30 if self._options.tiny else 200, self._options.tiny)
                for trial in self._trials:
                    if trial.process == key:
                        worker.ask(trial, "warm", trial.workload)
            self._warm_and_time()
            self._profile()
        finally:
            for worker in self._workers.values():
                worker.stop()

    def _warm_and_time(self) -> None:
        # While the workers compile.
        names = {trial.model for trial in self._trials}
        weight_bytes = {name: weight_bytes_per_token(self._models[name]) for name in names}
        rounding = {
            (name, prompt): Contender("eager", self._models[name]).logit_error(
                Workload(1, prompt, self._options.tokens)
            )
            for name, prompt in {(trial.model, trial.workload.prompt) for trial in self._trials}
        }
        torch.cuda.empty_cache()

        checks = {}
        for tag, reply in replies(self._workers.values(), self._options.patience):
            if tag == "churn":
                self.churned = bool(reply)
                print(
                    f"\n## churn: {SMALL}, weights not counted\n",
                    *reply or ["failed"],
                    "",
                    sep="\n",
                    flush=True,
                )
            elif tag:
                note(tag, f"first call {reply.first_call_s:.0f} s" if reply else "FAILED")
                checks[tag] = reply

        for trial in self._trials:
            worker, workload = self._workers[trial.process], trial.workload
            if checks[trial]:
                worker.ask(trial, "time", workload, self._options.repeats)
            for _, wall_ms in replies([worker], self._options.patience):
                if wall_ms is None:
                    continue
                read = float(weight_bytes[trial.model])
                read += cache_bytes_per_token(self._models[trial.model], workload) if workload.discount else 0
                result = Result(checks[trial], wall_ms, read, rounding[trial.model, workload.prompt])
                self.results[trial] = result
                note(trial, f"{wall_ms:.3f} ms/token" + " DISAGREES" * (not result.agrees))

    def _profile(self) -> None:
        """Comes last, since a process that has been profiled launches more slowly."""
        for trial in self.results:
            if self._options.profile == "all" or (self._options.profile == OURS == trial.contender):
                self._workers[trial.process].ask(trial, "profile", trial.workload)
        for trial, profile in replies(self._workers.values(), self._options.patience):
            self.results[trial].profile = profile
            note(trial, f"{profile.gpu_ms:.3f} GPU ms/token" if profile else "has no profile")
            if profile and self._options.kernels and trial.contender == OURS:
                print(f"\n{trial}", *profile.description, sep="\n  ", flush=True)
