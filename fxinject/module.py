"""What `torch.compile` returns for a module. The stock wrapper would run `generate` uncompiled."""

import dataclasses
import functools
import inspect
from typing import Any

import torch

from .compiler import Compiler
from .frames import with_own_frame
from .generation import Generation
from .torch_internals import OptimizedModule, original_module


class CompiledModule(OptimizedModule):
    @classmethod
    def take_over(cls, stock: Any, compiler: Compiler, flags: dict[str, Any]) -> "CompiledModule":
        model = original_module(stock)
        stock.__class__ = _named_like(type(model).__name__)
        forward = torch.compile(with_own_frame(model), backend=compiler, **flags)
        forward.__signature__ = inspect.signature(model.forward)  # type: ignore[attr-defined]
        generation = Generation(model, dataclasses.replace(compiler, generates=True), flags)
        vars(stock).update(forward=forward, _generation=generation)
        return stock

    def __getattr__(self, name: str) -> Any:
        attribute = super().__getattr__(name)
        if name != "generate" or not callable(attribute):
            return attribute

        @functools.wraps(attribute)
        def generate(*args: Any, **kwargs: Any) -> Any:
            return self._generation(*args, **kwargs)

        return generate

    def __reduce__(self) -> Any:
        return _compile_again, (
            original_module(self),
            self._generation.compiler.options,
            self._generation.flags,
        )


@functools.cache
def _named_like(name: str) -> type[CompiledModule]:
    # A pipeline goes by the class name, and logs an error for one that it does not know.
    return type(name, (CompiledModule,), {"__module__": __name__})


def _compile_again(model: torch.nn.Module, options: Any, flags: dict[str, Any]) -> Any:
    return torch.compile(model, backend=Compiler(options), **flags)
