"""Runs the `generate()` trials of some models."""

from argparse import Namespace
from dataclasses import dataclass
from typing import Any

import torch

from .bench import Bench, Check
from .calls import Contender
from .cases import OURS, SMALL, Trial, Workload
from .models import cache_bytes_per_token, weight_bytes_per_token
from .schedule import Crew, Machine, note
from .timeline import Profile


def is_within_rounding(logit_error: float, eagers: float) -> bool:
    return logit_error <= 2 * eagers + 0.01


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
        return self.check.logit_error is None or is_within_rounding(self.check.logit_error, self.rounding)


class Round:
    def __init__(self, models: dict[str, Any], trials: list[Trial], options: Namespace) -> None:
        self._models, self._trials, self._options = models, trials, options
        self.results: dict[Trial, Result] = {}
        self.churned = True

    def run(self, machine: Machine, churns: bool) -> None:
        keys: list[Any] = [(SMALL, "churn", OURS)] * churns
        keys += [trial.process for trial in reversed(self._trials)]  # The large ones are last.
        with Crew(machine, Bench, keys) as crew:
            for key, worker in crew.workers.items():
                worker.ask(None, "take", key[2], self._models[key[0]])  # The weights are shared, not copied.
                if key[1] == "churn":
                    worker.ask("churn", "churn", 30 if self._options.tiny else 200, self._options.tiny)
                for trial in self._trials:
                    if trial.process == key:
                        worker.ask(trial, "warm", trial.workload)
            self._warm_and_time(crew)
            crew.profile(self.results, self._options)

    def _warm_and_time(self, crew: Crew) -> None:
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
        for tag, reply in crew.replies():
            if tag == "churn":
                self.churned = bool(reply)
                print(
                    f"\n## churn: {SMALL}, weights not counted\n",
                    *reply or ["failed"],
                    "",
                    sep="\n",
                    flush=True,
                )
            else:
                note(tag, f"first call {reply.first_call_s:.0f} s" if reply else "FAILED")
                checks[tag] = reply

        for trial in self._trials:
            workload = trial.workload
            if checks[trial] and (
                wall_ms := crew.answer(trial.process, "time", workload, self._options.repeats)
            ):
                read = float(weight_bytes[trial.model])
                read += cache_bytes_per_token(self._models[trial.model], workload) if workload.discount else 0
                result = Result(checks[trial], wall_ms, read, rounding[trial.model, workload.prompt])
                self.results[trial] = result
                note(trial, f"{wall_ms:.3f} ms/token" + " DISAGREES" * (not result.agrees))
