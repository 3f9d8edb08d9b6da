"""Runs transformers' `generate` over compiled calls. Every use of its private names is here."""

import contextlib
import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from .torch_internals import set_compiled_call
from .triton_kernels.cache import is_growing

_STOCK_MODULE = "transformers.generation.utils"

Stop = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""Takes the sequences and which of them the criteria would end, and says which do."""


@dataclasses.dataclass
class Request:
    """What `generate` has prepared by the time it starts to decode."""

    model: Any
    prompt: torch.Tensor
    processors: Any
    criteria: Any
    config: Any
    streamer: Any
    arguments: dict[str, Any]
    """The model's, apart from the tokens."""
    is_customised: bool

    @property
    def special_tokens(self) -> tuple[Any, Any]:
        return self.config._pad_token_tensor, self.config._eos_token_tensor

    @property
    def has_callers_cache(self) -> bool:
        return self.config.is_assistant or any(
            getattr(each, "_is_user_defined", False) for each in self.arguments.values()
        )

    def prefill(self) -> Any:
        """Runs the prompt. If transformers' loop follows, it gets this result and does not run it again."""
        outputs = [self.model._prefill(self.prompt, self.config, self.arguments)]
        vars(self.model)["_prefill"] = lambda *args, **kwargs: outputs.pop()
        return outputs[0]

    def decoding(self) -> contextlib.AbstractContextManager[None]:
        """Some versions of transformers switch how experts run."""
        return getattr(self.model, "_optimize_model_for_decode", contextlib.nullcontext)()


def advanced(model: Any, outputs: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """The model's arguments for the step after `outputs`."""
    return model._update_model_kwargs_for_generation(
        outputs, dict(arguments), is_encoder_decoder=model.config.is_encoder_decoder
    )


def _deferring(stock: Callable[..., Any]) -> Callable[..., Any]:
    """One of transformers' loops, which first offers the work to the stand-in's decoder."""

    @functools.wraps(stock)
    def loop(model: Any, input_ids: torch.Tensor, **given: Any) -> Any:
        arguments = dict(given)
        names = ("logits_processor", "stopping_criteria", "generation_config", "streamer", "synced_gpus")
        processors, criteria, config, streamer, synced = (arguments.pop(name, None) for name in names)
        has_own_beams = config.num_beams > 1 and hasattr(model, "_reorder_cache")
        is_customised = synced or has_own_beams or stock.__module__ != _STOCK_MODULE
        request = Request(model, input_ids, processors, criteria, config, streamer, arguments, is_customised)
        try:
            return model._decode(request, lambda: stock(model, input_ids, **given))
        finally:
            vars(model).pop("_prefill", None)

    return loop


class _CheckedConfig:
    """A model's configuration, known to hold no settings for generation."""

    _get_generation_parameters = dict

    def __init__(self, config: Any) -> None:
        self._config = config

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)


def _without_needless_check(stock: Callable[..., Any]) -> Callable[..., Any]:
    """transformers builds a whole default configuration at each call, to see which stray settings are new.

    That is about a tenth of a call's host time, and most configurations have no such setting at all.
    """

    @functools.wraps(stock)
    def prepare(model: Any, *args: Any, **kwargs: Any) -> Any:
        config, names = model.config, model.generation_config._get_default_generation_params()
        if all(name == "use_cache" or getattr(config, name, None) is None for name in names):
            vars(model)["config"] = _CheckedConfig(config)
        try:
            return stock(model, *args, **kwargs)
        finally:
            vars(model)["config"] = config

    return prepare


_WRAPPERS = {
    "_sample": _deferring,
    "_beam_search": _deferring,
    "_prepare_generation_config": _without_needless_check,
}


@functools.cache
def _with_deferring_loops(kind: type) -> type:
    """`generate` looks its loops up on the class."""
    methods = {name: wrap(getattr(kind, name)) for name, wrap in _WRAPPERS.items() if hasattr(kind, name)}
    return type(kind.__name__, (kind,), {**methods, "__module__": kind.__module__}) if methods else kind


def _with_last_word(stock: Callable[..., Any], stop: Stop) -> Callable[..., Any]:
    """Makes lists of stopping criteria whose verdict passes through `stop`."""
    from transformers import StoppingCriteriaList

    class Criteria(StoppingCriteriaList):
        def __call__(self, input_ids: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            return stop(input_ids, super().__call__(input_ids, *args, **kwargs))

    return lambda *args, **kwargs: Criteria(stock(*args, **kwargs))


class OwnGenerate:
    """A `generate` that fxinject has put in a model's `__dict__`, in front of its class's."""

    def __init__(self, model: Any) -> None:
        self.model, self.stock = model, functools.partial(type(model).generate, model)
        self.__signature__, self.__doc__ = inspect.signature(self.stock), self.stock.func.__doc__

    def __reduce__(self) -> Any:
        """A copy of the model is not compiled."""
        return functools.partial, (self.stock.func, self.model)


def inherits_generate(model: Any) -> bool:
    """Whether the model has its class's `generate`, perhaps behind ours or a copy of ours."""
    stock, own = getattr(type(model), "generate", None), vars(model).get("generate")
    return callable(stock) and (
        own is None or isinstance(own, OwnGenerate) or getattr(own, "func", None) is stock
    )


def has_stock_generate(model: Any) -> bool:
    """Whether `generate` is transformers' general one, which calls no inner model's."""
    home = getattr(getattr(type(model), "generate", None), "__module__", None)
    return home == _STOCK_MODULE and inherits_generate(model)


def has_stock_loops(model: Any) -> bool:
    return hasattr(type(model), "_sample")


def generate_through(
    compiled_call: Callable[[Callable[..., Any]], Callable[..., Any]],
    decode: Callable[[Request, Callable[[], Any]], Any],
    model: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    stop: Stop | None = None,
) -> Any:
    def stand_in_for(module: torch.nn.Module, kind: type | None = None) -> Any:
        """A shallow copy whose call is compiled. The original stays eager, also for other threads."""
        stand_in: Any = object.__new__(kind or type(module))
        vars(stand_in).update(vars(module))
        set_compiled_call(stand_in, compiled_call(module))
        return stand_in

    stand_in = stand_in_for(model, _with_deferring_loops(model.__class__))
    vars(stand_in)["_decode"] = decode
    if inherits_generate(model):
        vars(stand_in).pop("generate", None)
    # transformers asks for this signature several times a token.
    forward = vars(stand_in)["forward"] = lambda *args, **kwargs: compiled_call(model.forward)(
        *args, **kwargs
    )
    forward.__signature__ = inspect.signature(model.forward)  # type: ignore[attr-defined]
    # With a static cache, transformers would put Inductor on top by itself.
    vars(stand_in)["_valid_auto_compile_criteria"] = lambda *args, **kwargs: False
    if stop and hasattr(model, "_get_stopping_criteria"):
        vars(stand_in)["_get_stopping_criteria"] = _with_last_word(model._get_stopping_criteria, stop)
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


def layers_of(cache: Any) -> list[Any]:
    """Those of both halves, for an encoder-decoder's cache. What is no cache has none."""
    halves = (getattr(cache, name, None) for name in ("self_attention_cache", "cross_attention_cache"))
    found = (getattr(each, "layers", None) for each in (cache, *halves))
    return [layer for layers in found if isinstance(layers, list) for layer in layers]


def _hand_over(cache: Any) -> None:
    """If this is a cache, which the caller will see, gives it the memory layout that it has in eager."""
    for layer in layers_of(cache):
        for name in ("keys", "values"):
            if isinstance(tensor := getattr(layer, name, None), torch.Tensor) and is_growing(tensor):
                setattr(layer, name, tensor.clone(memory_format=torch.contiguous_format))
