"""One rank of a tensor-parallel Llama, alone in its process. Its tokens mean nothing; its work is real."""

import argparse
import contextlib
import statistics
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import transformers as hf
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from fxinject.parallel.shards import part_of
from fxinject.triton_kernels.mailboxes import BUFFER_BYTES, Mailboxes, part_bytes
from fxinject.triton_kernels.team import Team

from . import timeline
from .calls import seconds
from .cases import LARGE, OURS, Workload
from .models import DEVICE, config_for, inputs_for

_RANKS = 8
_LINK_US = (3, 10)
"""Assumed, since one card cannot measure it."""
_PROMPT_ONLY = 16
"""A call for so many tokens is subtracted, which takes the prefill out."""


class _Alone(Team):
    """Every other rank echoes this one. The one-shot kernels do all their work, but on this card's memory."""

    def _connect_hosts(self) -> None:
        return None

    def exchange(self, message: Tensor) -> list[Tensor]:
        return [message] * self.size

    def summed(self, x: Tensor) -> Tensor:
        return x.clone()

    def stacked(self, x: Tensor) -> Tensor:
        return x.expand(self.size, *x.shape)

    def _shared_mailboxes(self, device: torch.device) -> Mailboxes:
        buffer = torch.zeros(BUFFER_BYTES, dtype=torch.uint8, device=device)
        echoes = [buffer.data_ptr() + (rank - self.rank) * part_bytes(self.size) for rank in range(self.size)]
        return Mailboxes(buffer, echoes, self.rank, 10)


@contextlib.contextmanager
def _first_of(ranks: int, config: Any, dtype: torch.dtype) -> Iterator[Any]:
    """All weights begin as views of one random tensor, so the whole model never exists."""
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    _Alone(dist.group.WORLD, timedelta(minutes=1))
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(config).eval()
    numbers = torch.empty(max(map(Tensor.numel, model.parameters())), device=DEVICE).normal_(0, 0.02)
    views = {name: numbers[: each.numel()].view(each.shape) for name, each in model.state_dict().items()}
    model.load_state_dict(views, assign=True)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(DEVICE)
    del numbers, views
    try:
        fast: Any = torch.compile(model, backend=OURS, options={"tensor_parallel": True})
        yield fast.to(dtype)
    finally:
        dist.destroy_process_group()
        torch.compiler.reset()


def _held_bytes(module: torch.nn.Module) -> int:
    return sum(part_of(each).untyped_storage().nbytes() for each in module.parameters())


def shares(dtype: torch.dtype, is_tiny: bool) -> Iterator[str]:
    yield f"\n## shares: {LARGE}, the first rank, which holds the most\n"
    yield "| Ranks | Parameter GB | Of the model | Over 1 / ranks |\n|---|---|---|---|"
    for ranks in (2, 3, 4, 8):
        with _first_of(ranks, config_for(LARGE, is_tiny), dtype) as model:
            model(**inputs_for(model, Workload(prompt=2)))
            held = _held_bytes(model)
            share = held / sum(each.nbytes for each in model.parameters())
            yield f"| {ranks} | {held / 1e9:.3f} | {share:.2%} | {share - 1 / ranks:+.2%} |"
        del model


def _projection(decode: float, reading: float, collectives: int) -> Iterator[str]:
    """Reading shrinks with the ranks, the rest of a step does not, and each collective crosses the link."""
    rest = decode - reading
    alone = _RANKS * reading + rest
    yield f"\nA projection, not a measurement: ms a token and speed-up, with {collectives} collectives\n"
    yield f"| Ranks | {' | '.join(f'{each} us a collective' for each in _LINK_US)} |"
    yield "|---" * (1 + len(_LINK_US)) + "|"
    for ranks in (2, 4, _RANKS):
        times = [_RANKS / ranks * reading + rest + collectives * each * 1e-6 for each in _LINK_US]
        yield f"| {ranks} | {' | '.join(f'{time * 1e3:.1f}, {alone / time:.1f}x' for time in times)} |"


def _median_seconds(generate: Callable[[int], None], counts: Sequence[int], repeats: int) -> list[float]:
    return [statistics.median(seconds(partial(generate, each)) for _ in range(repeats)) for each in counts]


def _without_sums() -> contextlib.ExitStack:
    """Leaves the all-reduces out of the graph, so that a product takes the residual add. None is stored."""
    stack = contextlib.ExitStack()
    stack.enter_context(mock.patch("fxinject.passes.sharding.summed", lambda builder, x, *others: x))
    stack.enter_context(mock.patch("fxinject.store.cache_folder", lambda: None))
    return stack


def one_rank(
    case: str, base: Workload, dtype: torch.dtype, ceiling: float, options: argparse.Namespace
) -> Iterator[str]:
    config = config_for("llama-3-70b", options.tiny)
    with (
        _first_of(_RANKS, config, dtype) as model,
        _without_sums() if case == "shard" else contextlib.nullcontext(),
    ):
        inputs = inputs_for(model, base)

        def generate(tokens: int) -> None:
            model.generate(**inputs, min_new_tokens=tokens, max_new_tokens=tokens, pad_token_id=0)

        counts = (base.tokens, base.tokens + _PROMPT_ONLY, _PROMPT_ONLY)
        for tokens in counts:
            generate(tokens)
        whole, longer, shorter = _median_seconds(generate, counts, options.repeats)
        decode, held = (longer - shorter) / base.tokens, _held_bytes(model)
        reading = (held - _held_bytes(model.get_input_embeddings())) / ceiling
        yield f"\n## {case}: llama-3-70b, one rank of {_RANKS}, {base}; it holds {held / 1e9:.2f} GB\n"
        yield "| Timed | ms a token | Of read ceiling |\n|---|---|---|"
        for name, time in (("Decode", decode), ("Whole call", whole / base.tokens)):
            yield f"| {name} | {time * 1e3:.3f} | {reading / time:.1%} |"
        if case == "scaling":
            yield from _projection(decode, reading, 2 * config.num_hidden_layers + 2)
        if options.kernels:
            events = timeline.trace(lambda: generate(base.tokens), contextlib.nullcontext())
            yield from timeline.describe(events, base.tokens)
