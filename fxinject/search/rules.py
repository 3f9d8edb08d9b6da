"""Reads transformers' logits processors and stopping criteria into plain numbers."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import generation as hf

from ..triton_kernels.search_state import Mark, State
from .source_grams import Grams

Ids = tuple[int, ...]


class Unsupported(Exception):
    """The call needs transformers' own loop. The message says why."""


class Kind(NamedTuple):
    """All that decides which kernels a step launches."""

    samples: bool
    sieve: str
    beams: int
    candidates: int
    """How many continuations beam search looks at: enough to go on if every beam ends in every way."""
    keeps_scores: bool
    source_grams: tuple[int, int] | None
    """Room for how many banned n-grams a row, and their size."""


@dataclass(frozen=True)
class Rules:
    kind: Kind
    state: State
    marked: dict[Mark, Ids]
    unpenalised: int | Ids
    """How many leading tokens the repetition penalty ignores, in all rows or in each."""
    source_grams: Grams
    # The rest is for beam search.
    returned: int
    filler: int
    hopes_until: int
    """The length that a running beam is assumed to reach, or 0 for the length that it has."""

    @property
    def max_length(self) -> int:
        return self.state.max_length


class _Reading(NamedTuple):
    stage: int
    """Processors must come in the order of their stages. Those of one stage commute."""
    fields: Callable[[Any], dict[str, Any]]
    mark: Mark | None = None
    ids: str = ""


_FILTERS = 5
_READINGS = {
    hf.RepetitionPenaltyLogitsProcessor: _Reading(0, lambda it: {"penalty": it.penalty}),
    hf.NoRepeatNGramLogitsProcessor: _Reading(0, lambda it: {"ngram": it.ngram_size}),
    hf.EncoderNoRepeatNGramLogitsProcessor: _Reading(0, lambda it: {}),
    hf.MinLengthLogitsProcessor: _Reading(
        0, lambda it: {"min_length": it.min_length}, Mark.BELOW_MIN_LENGTH, "eos_token_id"
    ),
    hf.MinNewTokensLengthLogitsProcessor: _Reading(
        0,
        lambda it: {"min_new_length": it.prompt_length_to_skip + it.min_new_tokens},
        Mark.BELOW_MIN_NEW,
        "eos_token_id",
    ),
    hf.ForcedBOSTokenLogitsProcessor: _Reading(
        1, lambda it: {"force_first_at": 1}, Mark.FORCED_FIRST, "bos_token_id"
    ),
    hf.ForcedEOSTokenLogitsProcessor: _Reading(
        2, lambda it: {"force_last_at": _whole(it.max_length) - 1}, Mark.FORCED_LAST, "eos_token_id"
    ),
    hf.SuppressTokensLogitsProcessor: _Reading(3, lambda it: {}, Mark.SUPPRESSED, "suppress_tokens"),
    hf.SuppressTokensAtBeginLogitsProcessor: _Reading(
        3, lambda it: {"suppress_at": it.begin_index}, Mark.SUPPRESSED_ONCE, "begin_suppress_tokens"
    ),
    hf.TemperatureLogitsWarper: _Reading(4, lambda it: {"temperature": it.temperature}),
    hf.TopKLogitsWarper: _Reading(_FILTERS, lambda it: {"top_k": min(it.top_k, 2**31 - 1)}),
    hf.TopPLogitsWarper: _Reading(_FILTERS + 1, lambda it: {"top_p": it.top_p}),
    hf.MinPLogitsWarper: _Reading(_FILTERS + 2, lambda it: {"min_p": it.min_p}),
}


def _check_filter(processor: Any, samples: bool) -> None:
    name = type(processor).__name__
    if not samples:
        raise Unsupported(f"{name} is used without sampling")
    if processor.filter_value != -math.inf:
        raise Unsupported(f"{name} has a finite filter_value")
    # Top-k has already folded this into its k.
    if processor.min_tokens_to_keep > 1 and not hasattr(processor, "top_k"):
        raise Unsupported(f"{name} has min_tokens_to_keep above 1")
    if getattr(processor, "top_p", 0) >= 1:
        raise Unsupported(f"{name} has a top_p of 1")


def _whole(length: Any) -> int:
    """transformers only compares lengths, so callers get away with tensors, floats and infinity."""
    if not (number := min(float(length), 2.0**31 - 1)).is_integer():
        raise Unsupported(f"the length {number} is not a whole number")
    return int(number)


def read_rules(
    processors: Sequence[Any],
    criteria: Sequence[Any],
    config: Any,
    pad_token: Tensor | None,
    eos_tokens: Tensor | None,
) -> Rules:
    """Raises `Unsupported` unless a search can do exactly what these do. Reads ids back from the device."""
    samples, beams = bool(config.do_sample), config.num_beams or 1
    if beams > 1 and (samples or config.low_memory):
        raise Unsupported("beam search is combined with sampling or low_memory")

    @functools.cache  # Most processors share one tensor, and each read waits for the device.
    def read(tensor: Tensor) -> Ids:
        return tuple(map(int, tensor.flatten().tolist()))

    def ids(given: Any) -> Ids:
        return () if given is None else read(torch.as_tensor(given))

    fields: dict[str, Any] = {}
    marked: dict[Mark, Ids] = {}
    unpenalised: Any = 0
    grams: Grams = ()
    gram_room = None
    stage, kinds = 0, [type(each) for each in processors]
    for processor in processors:
        name, reading = type(processor).__name__, _READINGS.get(type(processor))
        if reading is None:
            raise Unsupported(f"the logits processor {name} has no device version")
        if reading.stage < stage or kinds.count(type(processor)) > 1:
            raise Unsupported(f"{name} comes twice, or out of the usual order")
        if (stage := reading.stage) >= _FILTERS:
            _check_filter(processor, samples)
        fields |= reading.fields(processor)
        if reading.mark:
            marked[reading.mark] = ids(getattr(processor, reading.ids))
        if type(processor) is hf.EncoderNoRepeatNGramLogitsProcessor:
            grams = tuple(
                tuple((*start, end) for start, ends in source.items() for end in ends)
                for source in processor.generated_ngrams
            )
            gram_room = max(256, 1 << max(map(len, grams)).bit_length()), processor.ngram_size
        if (ignored := getattr(processor, "prompt_ignore_length", None)) is not None:
            unpenalised = ignored if isinstance(ignored, int) else ids(ignored)

    limits = []
    for criterion in criteria:
        if type(criterion) is hf.MaxLengthCriteria:
            limits.append(criterion.max_length)
        elif type(criterion) is hf.EosTokenCriteria:
            marked[Mark.STOPS] = marked.get(Mark.STOPS, ()) + ids(criterion.eos_token_id)
        else:
            raise Unsupported(f"the stopping criterion {type(criterion).__name__} has no device version")
    if not limits or (beams > 1 and min(limits) > config.max_length):
        raise Unsupported("nothing stops the search at max_length")
    if Mark.STOPS in marked and pad_token is None:
        raise Unsupported("there is no token to pad finished rows with")

    pad, eos = (*ids(pad_token), 0)[0], ids(eos_tokens)
    if beams > 1:
        fields |= {"length_penalty": config.length_penalty, "stops_when_full": config.early_stopping is True}
    sieve = next((name for name in ("top_k", "top_p") if name in fields), "")
    candidates = beams * max(2, 1 + len(eos)) if beams > 1 else 0
    keeps_scores = bool(config.return_dict_in_generate and config.output_scores)
    is_patient = beams > 1 and config.early_stopping == "never" and config.length_penalty > 0
    return Rules(
        Kind(samples, sieve, beams, candidates, keeps_scores, gram_room),
        State(max_length=_whole(min(limits)), pad=pad, **fields),
        marked,
        unpenalised,
        grams,
        returned=config.num_return_sequences or 1,
        filler=(pad or eos[0]) if eos else -1,
        hopes_until=_whole(config.max_length) if is_patient else 0,
    )
