"""Runs transformers' `generate` over compiled calls. Every use of its private names is here."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from .torch_internals import set_compiled_call
from .triton_kernels.cache import is_growing

CompiledCalls = Callable[[torch.nn.Module], Callable[..., Any]]


def _stand_in(module: torch.nn.Module, compiled_call: CompiledCalls) -> Any:
    """A shallow copy whose call is compiled. The original stays eager, also for other threads."""
    stand_in = object.__new__(type(module))
    vars(stand_in).update(vars(module))
    set_compiled_call(stand_in, compiled_call(module))
    return stand_in


def generate_through(
    compiled_call: CompiledCalls, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    stand_in = _stand_in(model, compiled_call)
    # With a static cache, transformers would put Inductor on top by itself.
    vars(stand_in)["_valid_auto_compile_criteria"] = lambda *args, **kwargs: False
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        vars(stand_in)["get_encoder"] = lambda *args, **kwargs: _stand_in(
            model.get_encoder(*args, **kwargs), compiled_call
        )
    before, result = copy.copy(vars(stand_in)), None
    try:
        result = stand_in.generate(*args, **kwargs)
        return result
    finally:
        vars(model).update(
            {name: new for name, new in vars(stand_in).items() if before.get(name, before) is not new}
        )
        for each in (*kwargs.values(), *(result.values() if isinstance(result, dict) else ())):
            _hand_over(each)


def _hand_over(cache: Any) -> None:
    """If this is a cache, which the caller will see, gives it the memory layout that it has in eager."""
    for name in ("self_attention_cache", "cross_attention_cache"):
        if hasattr(cache, name):
            _hand_over(getattr(cache, name))
    for layer in getattr(cache, "layers", None) or ():
        for name in ("keys", "values"):
            if isinstance(tensor := getattr(layer, name, None), torch.Tensor) and is_growing(tensor):
                setattr(layer, name, tensor.clone(memory_format=torch.contiguous_format))
