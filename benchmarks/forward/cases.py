"""The cases that time plain calls of a model."""

from argparse import Namespace
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..cases import LARGE, OURS, SMALL

EAGER = "eager"
MODES = ("reduce-overhead", "max-autotune")
CASES = {
    "encoders": "BERT-base and the T5-base encoder at 1 x 128, 8 x 128 and 32 x 512",
    "stream": "batches of random length through MiniLM, directly and through sentence-transformers",
    "prefill": "Llama 8B up to its first token, at 1 x 128, 1 x 2,048 and 8 x 2,048",
    "media": "ViT-B/16 and the Whisper encoder at batch 1 and 32",
    "untuned": "ModernBERT and MPNet, on which no kernel was tuned, at 8 x 128 and 32 x 512",
    "memory": "the peak of Llama 1B's padded prefill from 2k to 20k tokens, beside eager's",
}


@dataclass(frozen=True)
class Forward:
    batch: int
    length: int = 0
    """The longest, in a stream. Images and sounds have the model's own."""
    manner: str = "call"
    """Or "prefill", or "encode" for sentence-transformers."""
    batches: int = 1
    """More make a stream, in which each has a random length."""
    may_share_process: bool = False
    """With other lengths, so that the compiled graph is dynamic."""

    def __str__(self) -> str:
        if self.batches > 1:
            return f"{self.batches} of {self.batch} x up to {self.length}, {self.manner}"
        return f"{self.batch} x {self.length}" if self.length else f"batch {self.batch}"


class Trial(NamedTuple):
    model: str
    workload: Forward
    contender: str

    @property
    def process(self) -> "Trial":
        """A second shape would make a compiled graph dynamic, so each has a process of its own."""
        is_shared = self.workload.may_share_process or (
            self.contender == EAGER and self.workload.batches == 1
        )
        return self._replace(workload=Forward(0)) if is_shared else self

    def __str__(self) -> str:
        return f"{self.model}, {self.workload}, {self.contender}"


def _plan(case: str, batches: int) -> tuple[list[str], list[Forward]]:
    match case:
        case "encoders":
            return ["bert-base", "t5-base-encoder"], [Forward(1, 128), Forward(8, 128), Forward(32, 512)]
        case "stream":
            return ["minilm-l6"], [Forward(32, 256, manner, batches) for manner in ("call", "encode")]
        case "prefill":
            return [LARGE], [Forward(*size, "prefill") for size in ((1, 128), (1, 2048), (8, 2048))]
        case "media":
            return ["vit-b/16", "whisper-small-encoder"], [Forward(1), Forward(32)]
        case "untuned":
            return ["modernbert-base", "mpnet-base"], [Forward(8, 128), Forward(32, 512)]
    return [SMALL], [Forward(2, 1024 * n, "prefill", may_share_process=True) for n in (2, 4, 8, 12, 16, 20)]


def trials_of(case: str, options: Namespace) -> list[Trial]:
    """Eager always runs, since its error sets the tolerance."""

    def cut(workload: Forward) -> Forward:
        batch, length = workload.batch, workload.length
        if options.tiny:
            batch, length = min(batch, 3), length // (512 if case == "memory" else 16)
        return replace(
            workload, batch=min(batch, options.batch or batch), length=min(length, options.prompt or length)
        )

    models, workloads = _plan(case, options.batches)
    modes = [mode for mode in MODES if mode in options.against and case != "memory"]
    return [
        Trial(model, workload, contender)
        for model in models
        if not options.models or model in options.models
        for workload in dict.fromkeys(map(cut, workloads))
        for contender in (EAGER, *modes, OURS)
    ]
