"""The function through which Dynamo enters a model, and a cheaper way to call it step after step."""

import itertools
import types
from collections.abc import Callable
from typing import Any

import torch

from .torch_internals import WholeGraph, call_without_compiled_form, whole_graph_for

_FRAME_NUMBERS = itertools.count()


def with_own_frame(target: Callable[..., Any]) -> types.FunctionType:
    """A function that calls `target`, with a code object and a name of its own.

    Dynamo keeps compiled graphs per code object, and what it has seen vary per name. Many models
    enter through one shared decorator, so they would otherwise spend each other's recompile limit.
    """
    target = call_without_compiled_form(target) if isinstance(target, torch.nn.Module) else target

    def call(*args: Any, **kwargs: Any) -> Any:
        return target(*args, **kwargs)

    return _with_code(call, call.__code__.replace(co_name=f"call_{next(_FRAME_NUMBERS)}"))


def _with_code(function: Any, code: types.CodeType) -> types.FunctionType:
    return types.FunctionType(code, function.__globals__, closure=function.__closure__)


class Steps:
    """Calls of a compiled frame between which nothing else touches the model, as in one `generate`.

    Nine tenths of Dynamo's guards watch the model and its globals. Once a graph has passed them, run, and
    passed them again, running it evidently leaves them true. From then on only the arguments are checked.
    """

    def __init__(self, frame: Any, compiled: Callable[..., Any]) -> None:
        self._frame, self._compiled = frame, compiled
        self._previous: WholeGraph | None = None
        self._steady: WholeGraph | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        variables = {"args": args, "kwargs": kwargs, "target": self._frame.__closure__[0].cell_contents}
        if not (self._steady and self._steady.guards.check(variables)):
            graph = whole_graph_for(self._frame, variables)
            repeats = graph and self._previous and graph.code is self._previous.code
            self._steady = graph.without_guards_on("L['target']", "G") if graph and repeats else None
            self._previous = graph
        run = _with_code(self._frame, self._steady.code) if self._steady else self._compiled
        return run(*args, **kwargs)
