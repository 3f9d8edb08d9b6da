"""What compiling does to a module, beyond its call. PyTorch alone would leave `generate` as it is."""

import functools
import inspect
from typing import Any

import torch

from .compiler import Compiler
from .frames import with_own_frame
from .generation import Generation
from .methods import OwnMethods, is_own_method
from .torch_internals import OptimizedModule, compiled_call_of, original_module
from .transformers_internals import OwnGenerate, inherits_generate


class CompiledModule(OptimizedModule):
    @classmethod
    def take_over(cls, stock: Any, compiler: Compiler, flags: dict[str, Any]) -> "CompiledModule":
        model = original_module(stock)
        stock.__class__ = _named_like(type(model).__name__)
        forward = torch.compile(with_own_frame(model), backend=compiler, **flags)
        forward.__signature__ = inspect.signature(model.forward)  # type: ignore[attr-defined]
        generation = Generation(model, compiler, flags)
        vars(stock).update(
            forward=forward, _generation=generation, _own_methods=OwnMethods(model, forward, compiler, flags)
        )
        return stock

    def __getattr__(self, name: str) -> Any:
        attribute = super().__getattr__(name)
        if name != "generate" or not callable(attribute):
            return (
                self._own_methods.bound_to(self, attribute) if is_own_method(name, attribute) else attribute
            )

        @functools.wraps(attribute)
        def generate(*args: Any, **kwargs: Any) -> Any:
            return self._generation(*args, **kwargs)

        return generate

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
