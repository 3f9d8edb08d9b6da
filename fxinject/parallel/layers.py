"""Lets a layer with hollow weights run where Dynamo has left its caller to Python, as after a graph break."""

import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from ..frames import with_own_frame
from ..torch_internals import call_without_compiled_form, set_compiled_call
from ..triton_kernels.team import Team
from .graphs import keep_whole
from .shards import is_hollow, is_stack


def _stacks(layer: torch.nn.Module) -> list[torch.Tensor]:
    return list(filter(is_stack, layer.parameters(recurse=False)))


def _as_own_graph(layer: torch.nn.Module, team: Team, backend: Any) -> Callable[..., Any]:
    @functools.cache
    def compiled_forward() -> Any:
        return torch.compile(with_own_frame(layer.forward), backend=backend)

    @torch.compiler.disable
    def call(*args: Any, **kwargs: Any) -> Any:
        stock = call_without_compiled_form(layer)
        # Experts come here if they are a Python loop, which may read its weights outside any graph.
        keep_whole(team, list(filter(is_hollow, _stacks(layer))))
        if not _stacks(layer) and not any(map(is_hollow, layer.parameters())):
            return stock(*args, **kwargs)
        # Its hooks stay outside the graph, since they may be what broke the caller's.
        with team.lock, mock.patch.object(layer, "forward", compiled_forward()):
            return stock(*args, **kwargs)

    return call


def compile_when_called_alone(model: torch.nn.Module, team: Team, backend: Any) -> None:
    """A trace never looks at a layer's compiled call, so this changes no graph."""
    for layer in model.modules():
        is_bare = not list(layer.children()) and any(each.ndim == 2 for each in layer.parameters())
        if layer is not model and (is_bare or _stacks(layer)):
            set_compiled_call(layer, _as_own_graph(layer, team, backend))
