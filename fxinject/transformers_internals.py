"""Runs transformers' `generate` over compiled calls. Every use of its private names is here."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from .torch_internals import set_compiled_call
from .triton_kernels.cache import is_growing

CompiledCalls = Callable[[torch.nn.Module, bool], Callable[..., Any]]
"""Gives a module's compiled call, knowing whether the model is sure to stay as it is between steps."""


def _may_touch_the_model(argument: Any) -> bool:
    """Whether an argument brings the caller's code, such as a logits processor, in between steps."""
    if isinstance(argument, list | tuple):
        return any(map(_may_touch_the_model, argument))
    library = type(argument).__module__.partition(".")[0]
    return inspect.isroutine(argument) or library not in ("builtins", "numpy", "torch", "transformers")


def generate_through(
    compiled_call: CompiledCalls, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    undisturbed = not _may_touch_the_model([*args, *kwargs.values()])

    def stand_in_for(module: torch.nn.Module) -> Any:
        """A shallow copy whose call is compiled. The original stays eager, also for other threads."""
        stand_in = object.__new__(type(module))
        vars(stand_in).update(vars(module))
        set_compiled_call(stand_in, compiled_call(module, undisturbed))
        return stand_in

    stand_in = stand_in_for(model)
    # transformers asks for this signature several times a token.
    forward = vars(stand_in)["forward"] = functools.partial(model.forward)
    forward.__signature__ = inspect.signature(model.forward)  # type: ignore[attr-defined]
    # With a static cache, transformers would put Inductor on top by itself.
    vars(stand_in)["_valid_auto_compile_criteria"] = lambda *args, **kwargs: False
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        vars(stand_in)["get_encoder"] = lambda *args, **kwargs: stand_in_for(
            model.get_encoder(*args, **kwargs)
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
