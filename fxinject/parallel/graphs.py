"""Runs a sharded graph on the hollow tensors that Dynamo passes and expects back."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ..passes.sharding import HEADS, Sharding
from ..passes.stepping import Stepping
from ..torch_internals import as_fake
from ..triton_kernels.team import TEAMS, Team
from .shards import SplitCache, as_cache, split_of, taken

_IN_PARTS = (torch.nn.Parameter, SplitCache)


def sharding_for(team: Team, inputs: Sequence[Any], stepping: Stepping | None) -> Sharding:
    state = [{HEADS: part.heads} if part.heads else {} for part in (stepping.parts if stepping else ())]
    return Sharding(team.name, team.rank, team.size, [*map(split_of, inputs), *state])


def parts_of(sharding: Sharding, inputs: Sequence[Any]) -> Iterator[Any]:
    """A weight is split when a graph first takes it. One by one, so that each can become narrow at once."""
    team = TEAMS[sharding.team]
    return (
        taken(each, split or {}, team) if isinstance(each, _IN_PARTS) else each
        for each, split in zip(inputs, sharding.inputs, strict=False)
    )


def example_parts(sharding: Sharding, inputs: Sequence[Any]) -> list[Any]:
    """For Inductor, which would make a real part's sizes symbolic. It needs the graph's fake mode."""
    triples = zip(inputs, as_fake(inputs), sharding.inputs, strict=False)
    return [sharding.held_like(whole, split) if split else given for given, whole, split in triples]


def keep_whole(team: Team, inputs: Sequence[Any]) -> None:
    """For a graph that cannot be sharded. If it reads a weight that is already split, that raises."""
    for each in inputs:
        if split_of(each) is None:
            taken(each, {}, team)


def with_split_caches(function: Callable[..., Any], sharding: Sharding) -> Callable[..., Any]:
    team = TEAMS[sharding.team]

    def call(*inputs: Any) -> Any:
        results = list(function(*inputs))
        for place, heads in sharding.caches.items():
            results[place] = as_cache(results[place], heads, team, team.calls)
        return results

    return call
