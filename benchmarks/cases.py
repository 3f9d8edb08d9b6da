"""What is measured: each case is a list of trials."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from .shapes import ENCODERS, MAIN, MIXTURES, OTHERS

OURS = "fxinject"
PEERS = ("eager", "inductor", "inductor-tuned")
# transformers never compiles beam search by itself.
BEAM_PEERS = ("eager", "compiled-forward", "compiled-forward-static")
SMALL, LARGE = "llama-3.2-1b", "llama-3-8b"

CASES = {
    "generate": "eight models, at batch 1 unless --batch says otherwise",
    "padded": "a left-padded batch of 16",
    "sampling": "top-k with top-p, and a streamer, beside greedy search",
    "beams": "BART with 4 beams",
    "long": "decoding alone, after a prompt of 16,384 tokens",
    "others": "three more families, also through pipeline()",
    "experts": "mixtures of experts: batch 1, a padded batch of 16, and a prompt of 8,192 tokens alone",
    "batches": "fxinject alone at batch 4 and 64",
    "churn": "200 calls of random batch and length",
    "startup": "the first call with empty caches, and in a second process",
    "shard": "one rank of Llama 70B among 8, without its all-reduces",
    "scaling": "the same with one-shot all-reduces that reach only itself, and a projection",
    "shares": "what one rank of Llama 8B holds among 2, 3, 4 and 8; needs no GPU",
}


@dataclass(frozen=True)
class Workload:
    batch: int = 1
    prompt: int = 128
    tokens: int = 128
    beams: int = 1
    is_padded: bool = False
    manner: str = "greedy"
    """Or "sampling", "streamer" or "pipeline"."""
    discount: int = 0
    """If set, a call for this many tokens is subtracted, which takes the prefill out."""

    def __str__(self) -> str:
        manner = f"{self.beams} beams" if self.beams > 1 else self.manner
        notes = ", padded" * self.is_padded + ", decode only" * bool(self.discount)
        return f"{self.batch} x ({self.prompt} + {self.tokens}), {manner}{notes}"


class Trial(NamedTuple):
    model: str
    workload: Workload
    contender: str

    @property
    def process(self) -> tuple[str, Workload, str]:
        """Trials share a process only if their shapes are equal: a second shape makes Inductor's dynamic."""
        return self.model, replace(self.workload, manner=""), self.contender

    def __str__(self) -> str:
        return f"{self.model}, {self.workload}, {self.contender}"


def trials_of(
    case: str, base: Workload, peers: Sequence[str], chosen: Sequence[str] | None, is_tiny: bool
) -> list[Trial]:
    """`chosen` names the models of the first case, and limits those of the others."""

    def trials(models: Sequence[str], workloads: list[Workload], against: Sequence[str] = ()) -> list[Trial]:
        wanted = [model for model in models if not chosen or model in chosen]
        return [Trial(model, each, by) for model in wanted for each in workloads for by in (*against, OURS)]

    def manners(*names: str) -> list[Workload]:
        return [replace(base, manner=name) for name in names]

    match case:
        case "generate":
            return trials([name for name in chosen or MAIN if name not in ENCODERS], [base], peers)
        case "padded":
            return trials([SMALL, LARGE], [replace(base, batch=16, is_padded=True)], peers)
        case "sampling":
            return trials([SMALL], manners("greedy", "sampling", "streamer"))
        case "beams":
            return trials(["bart-large"], [replace(base, beams=4)], BEAM_PEERS if peers else ())
        case "long":
            prompt = 64 if is_tiny else 16384
            return trials([LARGE], [replace(base, prompt=prompt, tokens=base.tokens + 16, discount=16)])
        case "others":
            for_text = [name for name in OTHERS if "whisper" not in name]
            return trials(list(OTHERS), [base], peers) + trials(for_text, manners("pipeline"), peers)
        case "experts":
            mixtures, padded = list(MIXTURES), replace(base, batch=16, is_padded=True)
            long = replace(base, prompt=64 if is_tiny else 8192, tokens=1)
            eager = PEERS[:1] if peers else ()  # transformers never compiles a prompt.
            against = list(dict.fromkeys((*eager, *peers)))
            decoding = trials(mixtures, [base], against) + trials(mixtures[:1], [padded], against)
            return decoding + trials(mixtures, [long], eager)
        case "batches":
            return trials([SMALL, LARGE], [replace(base, batch=batch) for batch in (4, 64)])
    return []
