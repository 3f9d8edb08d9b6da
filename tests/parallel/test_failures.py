import contextlib
import os
from concurrent.futures.process import BrokenProcessPool

import pytest
import torch
import torch.distributed as dist

from tests.models import build, compiled, generate, padded_batch
from tests.parallel.ranks import ENGINES, Ranks, sharded
from tests.support import needs_gpu


def test_a_missing_process_group_is_named_at_once():
    with pytest.raises(RuntimeError, match="init_process_group"):
        compiled(build("llama"), options={"tensor_parallel": True})
    with pytest.raises(ValueError, match="True, False or a DeviceMesh"):
        compiled(build("llama"), options={"tensor_parallel": 2})


class Dying:
    """A streamer that ends the second rank in the middle of a call."""

    tokens = 0

    def put(self, tokens):
        self.tokens += 1
        if self.tokens == 4 and dist.get_rank() == 1:
            os._exit(1)


def lose_a_rank():
    fast = sharded(build("llama", num_hidden_layers=1), 2)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="rank 0 has lost another rank"):
            generate(fast, **padded_batch(), streamer=Dying())


def call_alone():
    fast = sharded(torch.nn.Linear(2, 2), 2)
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="timeout of 10 s"):
            fast(torch.ones(2))


def raise_alone():
    fast = sharded(build("llama", num_hidden_layers=1), 2)

    def fails_on_one_rank(ids, scores):
        assert dist.get_rank() == 1
        return scores

    with pytest.raises(RuntimeError if dist.get_rank() else AssertionError):
        generate(fast, **padded_batch(), logits_processor=[fails_on_one_rank])
    with pytest.raises(RuntimeError, match="has left a call with an exception"):
        generate(fast, **padded_batch())


@pytest.mark.parametrize(
    ("scenario", "settings"),
    [
        (lose_a_rank, {}),
        (raise_alone, {}),
        (call_alone, {"patience_s": 10}),
        *(
            pytest.param(lose_a_rank, ENGINES[engine] | {"patience_s": 30}, marks=needs_gpu, id=engine)
            for engine in ("one-shot and gloo", "NCCL")
        ),
    ],
)
def test_a_missing_rank_ends_in_a_clear_error(scenario, settings):
    with contextlib.closing(Ranks(2, **settings)) as ranks:
        survivor, other = ranks.start(2, scenario)
        survivor.result()
        assert (
            isinstance(other.exception(), BrokenProcessPool)
            if scenario is lose_a_rank
            else not other.exception()
        )
