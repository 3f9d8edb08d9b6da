"""What `torch.compile` does for `tensor_parallel`, before any graph exists."""

import functools
import itertools
from typing import Any

import torch
import torch.distributed as dist

from ..hollow import is_hollow
from ..hollow_models import compile_when_called_alone, guard, stacks_of
from ..torch_internals import group_timeout
from ..triton_kernels.team import TEAMS, Team
from .agreement import require_process_group, require_same_weights
from .graphs import keep_whole
from .shards import split_of


def _group(setting: Any) -> Any:
    require_process_group()
    return dist.group.WORLD if setting is True else setting.get_group()


def team_for(setting: Any) -> Team | None:
    """None if there is nobody to share with."""
    if setting is False or (group := _group(setting)).size() == 1:
        return None
    return next((team for team in TEAMS.values() if team.group is group), None) or Team(
        group, group_timeout(group)
    )


def own_gpu() -> torch.device:
    """The current GPU. Unless the script has chosen one, that becomes this process's among the node's."""
    if torch.cuda.current_device() == 0:
        torch.cuda.set_device(dist.get_node_local_rank(fallback_rank=0) % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def _prepare(team: Team, layer: torch.nn.Module) -> bool:
    keep_whole(team, list(filter(is_hollow, stacks_of(layer))))
    return bool(stacks_of(layer))


def place(model: torch.nn.Module, setting: Any, backend: Any) -> None:
    """Moves a model that is on the CPU to the ranks' GPUs, if that is where they communicate."""
    group = _group(setting)
    tensors = list(itertools.chain(model.parameters(), model.buffers()))
    if any(each.is_meta for each in tensors) or len({each.device for each in tensors}) > 1:
        raise ValueError(
            "fxinject: 'tensor_parallel' needs a model whose weights are loaded, all on the CPU or all on"
            " this rank's GPU. Load it without a device_map."
        )
    if team := team_for(setting):
        require_same_weights(team, model)
        guard(model, lambda weight: split_of(weight) is None)
        compile_when_called_alone(model, backend, team.lock, functools.partial(_prepare, team))
    on_gpus = "nccl" in dist.get_backend_config(group) if setting is True else setting.device_type == "cuda"
    if on_gpus and tensors and tensors[0].is_cpu:
        model.to(own_gpu())
