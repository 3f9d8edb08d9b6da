"""Runs a compiled model's own methods, such as `encode`, which would call the uncompiled model."""

import functools
import inspect
import types
from typing import Any

import torch
from torch.nn import Module

from .compiler import Compiler
from .delegation import delegating, inner_networks
from .frames import with_own_frame
from .torch_internals import COMPILED_CALL, call_without_compiled_form


def is_own_method(name: str, attribute: Any) -> bool:
    """A wrapper such as PEFT's hands out those of the model inside it."""
    is_method = inspect.ismethod(attribute) and isinstance(attribute.__self__, Module)
    return is_method and not name.startswith("_") and getattr(attribute, "__name__", None) == name


class OwnMethods:
    def __init__(self, model: Module, forward: Any, compiler: Compiler, flags: dict[str, Any]) -> None:
        self._model, self._calls = model, {model: forward}
        # `fullgraph` was asked of the model's call, which may never reach a network.
        self._compile = functools.partial(torch.compile, backend=compiler, dynamic=flags["dynamic"])

    def bound_to(self, wrapper: Module, method: Any) -> types.MethodType:
        """A method of `wrapper`, so that it can be pickled by name."""

        @functools.wraps(method.__func__)
        def run(_: Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return method(*args, **kwargs)
            networks = (method.__self__, *inner_networks(method.__self__))
            with delegating(
                {(each, COMPILED_CALL): functools.partial(self._call, each) for each in networks}
            ):
                return method(*args, **kwargs)

        return types.MethodType(run, wrapper)

    def _call(self, network: Module, /, *args: Any, **kwargs: Any) -> Any:
        # A method may want the gradients of inner values, or have the backward pass repeat this call.
        if torch.is_grad_enabled() or torch.jit.is_tracing():
            return call_without_compiled_form(network)(*args, **kwargs)
        if not (call := self._calls.get(network)):
            present, call = set(self._model.modules()), self._compile(with_own_frame(network))
            self._calls = {each: known for each, known in [*self._calls.items()] if each in present} | {
                network: call
            }
        return call(*args, **kwargs)
