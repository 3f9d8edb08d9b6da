"""What is measured of narrow weights."""

from argparse import Namespace
from dataclasses import replace
from typing import NamedTuple

from ..cases import OURS, Workload

CASES = {
    "narrow": "generate() on narrow weights, beside whole ones and torchao's; Llama 8B unless --models",
    "perplexity": "what each format costs a trained model, beside torchao's; needs no GPU",
}
WHOLE = "whole"
BITS = {"int8": 8, "fp8": 8, "int4": 4, "lossless": 12}
TORCHAO_FORMATS = ("int8", "fp8", "int4")
PEERS = {"torchao": "inductor-tuned", f"torchao-on-{OURS}": OURS}
PARTS = ("single", "prefill", "padded")


class Entry(NamedTuple):
    kind: str
    contender: str = OURS
    is_torchao: bool = False

    def __str__(self) -> str:
        return f"{'torchao ' * self.is_torchao}{self.kind} on {self.contender}"


class Trial(NamedTuple):
    entry: Entry
    workload: Workload
    part: str = ""
    """Set if each of `PARTS` has a process of its own."""

    @property
    def contender(self) -> str:
        return self.entry.contender

    @property
    def process(self) -> tuple[Entry, str]:
        return self.entry, self.part

    def __str__(self) -> str:
        return f"{self.entry}, {self.workload}"


def entries_of(options: Namespace) -> list[Entry]:
    """Those that take longest to compile are first."""
    peers = [contender for peer, contender in PEERS.items() if peer in options.against]
    kinds = [kind for kind in TORCHAO_FORMATS if kind in options.formats and "single" in options.workloads]
    return [Entry(kind, by, True) for kind in kinds for by in peers] + [*map(Entry, options.formats)]


def trials_of(entry: Entry, base: Workload, options: Namespace, is_split: bool = False) -> list[Trial]:
    """Batch 1 is first, since a process compiles only its first shape as a fixed one."""
    prompts = (8, 24) if options.tiny else (128, 512, 1024, 2048)
    workloads = {
        "single": [base],
        "prefill": [replace(base, prompt=prompt, tokens=1) for prompt in prompts],
        "padded": [replace(base, batch=16, is_padded=True)],
    }
    parts = [part for part in (PARTS[:1] if entry.is_torchao else PARTS) if part in options.workloads]
    return [Trial(entry, each, part * is_split) for part in parts for each in workloads[part]]
