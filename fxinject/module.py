"""What compiling does to a module, beyond its call. PyTorch alone would leave `generate` as it is."""

import functools
import inspect
from typing import Any

import torch

from .compiler import Compiler
from .delegation import delegating, inner_networks
from .frames import with_own_frame
from .generation import Generation
from .torch_internals import COMPILED_CALL, OptimizedModule, compiled_call_of, original_module
from .transformers_internals import OwnGenerate, inherits_generate


class _OwnMethods:
    """Runs a method such as `encode`, which would otherwise call the uncompiled model or its networks."""

    def __init__(
        self, model: torch.nn.Module, forward: Any, compiler: Compiler, flags: dict[str, Any]
    ) -> None:
        self._model, self._calls = model, {model: forward}
        self._compile = functools.partial(torch.compile, backend=compiler, **flags)

    def run(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        networks = (self._model, *inner_networks(self._model))
        with delegating({(each, COMPILED_CALL): functools.partial(self._call, each) for each in networks}):
            return method(*args, **kwargs)

    def _call(self, network: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if network not in self._calls:
            self._calls[network] = self._compile(with_own_frame(network))
        return self._calls[network](*args, **kwargs)


class CompiledModule(OptimizedModule):
    @classmethod
    def take_over(cls, stock: Any, compiler: Compiler, flags: dict[str, Any]) -> "CompiledModule":
        model = original_module(stock)
        stock.__class__ = _named_like(type(model).__name__)
        forward = torch.compile(with_own_frame(model), backend=compiler, **flags)
        forward.__signature__ = inspect.signature(model.forward)  # type: ignore[attr-defined]
        generation = Generation(model, compiler, flags)
        vars(stock).update(
            forward=forward, _generation=generation, _own_methods=_OwnMethods(model, forward, compiler, flags)
        )
        return stock

    def __getattr__(self, name: str) -> Any:
        attribute = super().__getattr__(name)
        if name == "generate" and callable(attribute):
            run = self._generation
        elif inspect.ismethod(attribute) and attribute.__self__ is original_module(self) and name[0] != "_":
            run = functools.partial(self._own_methods.run, attribute)
        else:
            return attribute
        return functools.wraps(attribute)(lambda *args, **kwargs: run(*args, **kwargs))

    def __bool__(self) -> bool:
        """PyTorch's wrapper would ask for the model's length, and raise."""
        return bool(original_module(self))

    def __reduce__(self) -> Any:
        compiler, flags = self._generation.compiler, self._generation.flags
        return _compile_again, (original_module(self), compiler.options, flags, compiler.mode)


@functools.cache
def _named_like(name: str) -> type[CompiledModule]:
    # A pipeline goes by the class name, and logs an error for one that it does not know.
    return type(name, (CompiledModule,), {"__module__": __name__})


def _compile_again(
    model: torch.nn.Module, options: Any, flags: dict[str, Any], mode: str | None = None
) -> Any:
    # Stored pickles call this by name and position: a new argument goes last, with a default.
    return torch.compile(model, backend=Compiler(options, mode=mode), **flags)


class _GenerateInPlace(OwnGenerate):
    def __init__(self, call: Any, generation: Generation) -> None:
        super().__init__(generation.model)
        self._call, self._generation = call, generation

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_current = compiled_call_of(self.model) is self._call
        return (self._generation if is_current else self.stock)(*args, **kwargs)


def take_over_generate(model: Any, call: Any, compiler: Compiler, flags: dict[str, Any]) -> None:
    if inherits_generate(model):
        vars(model)["generate"] = _GenerateInPlace(call, Generation(model, compiler, flags))
