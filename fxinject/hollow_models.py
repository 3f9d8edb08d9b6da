"""Keeps a model safe and usable while its weights may be hollow: moving it, saving it, calling its layers."""

import functools
import weakref
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from .frames import with_own_frame
from .hollow import Held, Waiting, converted, held_by, is_hollow, is_matrix_weight, is_stack, stop_waiting
from .torch_internals import call_without_compiled_form, intercept_conversion, set_compiled_call

_MAY_WAIT = weakref.WeakKeyDictionary[Module, Callable[[Tensor], bool]]()
"""Not on the model, since nothing would ever fetch the waiting weights of a copy."""


def hollows_of(model: Module) -> list[Tensor]:
    return [each for each in model.parameters() if type(each) is Parameter and is_hollow(each)]


def _require_whole(module: Module, *ignored: Any) -> None:
    weights = hollows_of(module)
    for weight in weights:
        if (held := held_by(weight, Held)) and not isinstance(held, Waiting):
            raise RuntimeError(held.error)
    for weight in weights:
        stop_waiting(weight)


def _save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
    _require_whole(model)  # transformers writes the configuration before it looks at the weights.
    return type(model).save_pretrained(model, *args, **kwargs)


def _converted(model: Module, convert: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    if type(tensor) is not Parameter or not (is_hollow(tensor) or is_matrix_weight(tensor)):
        return convert(tensor)
    like, held = convert(tensor.new_empty(0)), held_by(tensor, Held)
    if like.is_meta:
        return like.new_empty_strided(tensor.shape, tensor.stride())
    is_unchanged = (like.device, like.dtype) == (tensor.device, tensor.dtype)
    if is_unchanged or not (held or (model in _MAY_WAIT and _MAY_WAIT[model](tensor))):
        return convert(tensor)
    return converted(tensor, held or Waiting(tensor.detach()), like)


def guard(model: Module, may_wait: Callable[[Tensor], bool]) -> None:
    """From here on nothing saves a hollow weight, and a matrix that `may_wait` moves only at its next use."""
    for module in model.modules():
        if "_guards_hollows" not in vars(module):
            vars(module)["_guards_hollows"] = True
            module.register_state_dict_pre_hook(_require_whole)
            module.register_load_state_dict_pre_hook(_require_whole)
            if hasattr(type(module), "save_pretrained"):
                vars(module)["save_pretrained"] = functools.partial(_save_pretrained, module)
    _MAY_WAIT[model] = may_wait
    intercept_conversion(model, functools.partial(_converted, model))


def release(model: Module) -> None:
    """For a model whose next graphs take ordinary weights only."""
    for module in model.modules():
        if _MAY_WAIT.pop(module, None):
            for weight in hollows_of(module):
                stop_waiting(weight)


def stacks_of(layer: Module) -> list[Tensor]:
    return list(filter(is_stack, layer.parameters(recurse=False)))


def _as_own_graph(
    layer: Module, backend: Any, lock: Any, prepare: Callable[[Module], bool]
) -> Callable[..., Any]:
    @functools.cache
    def compiled_forward() -> Any:
        return torch.compile(with_own_frame(layer.forward), backend=backend)

    @torch.compiler.disable
    def call(*args: Any, **kwargs: Any) -> Any:
        stock = call_without_compiled_form(layer)
        if not prepare(layer) and not hollows_of(layer):
            return stock(*args, **kwargs)
        # Its hooks stay outside the graph, since they may be what broke the caller's.
        with lock, mock.patch.object(layer, "forward", compiled_forward()):
            return stock(*args, **kwargs)

    return call


def compile_when_called_alone(
    model: Module, backend: Any, lock: Any, prepare: Callable[[Module], bool]
) -> None:
    """Lets a layer with hollow weights run where its caller runs in Python, as after a graph break.

    `prepare` comes before each such call, and says whether to compile it even without hollow weights: experts
    that are a Python loop may read theirs outside any graph. A trace never looks at a layer's compiled call,
    so this changes no graph.
    """
    for layer in model.modules():
        is_bare = not list(layer.children()) and any(each.ndim == 2 for each in layer.parameters())
        if layer is not model and (is_bare or stacks_of(layer)):
            set_compiled_call(layer, _as_own_graph(layer, backend, lock, prepare))
