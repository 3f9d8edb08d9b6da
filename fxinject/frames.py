"""The function through which Dynamo enters a model."""

import itertools
import types
from collections.abc import Callable
from typing import Any

import torch

from .torch_internals import call_without_compiled_form

_FRAME_NUMBERS = itertools.count()


def with_own_frame(target: Callable[..., Any]) -> types.FunctionType:
    """A function that calls `target`, with a code object and a name of its own.

    Dynamo keeps compiled graphs per code object, and what it has seen vary per name. Many models
    enter through one shared decorator, so they would otherwise spend each other's recompile limit.
    """
    target = call_without_compiled_form(target) if isinstance(target, torch.nn.Module) else target

    def call(*args: Any, **kwargs: Any) -> Any:
        return target(*args, **kwargs)

    code = call.__code__.replace(co_name=f"call_{next(_FRAME_NUMBERS)}")
    return types.FunctionType(code, call.__globals__, closure=call.__closure__)


def module_behind(function: Any) -> torch.nn.Module | None:
    """The module that a function from `with_own_frame` calls, or whose method it is."""
    cells = (
        getattr(function, "__closure__", None) if getattr(function, "__module__", None) == __name__ else None
    )
    owner = getattr(cells[0].cell_contents if cells else function, "__self__", None)
    return owner if isinstance(owner, torch.nn.Module) else None
