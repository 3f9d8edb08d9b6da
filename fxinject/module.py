"""What `torch.compile` returns for a module. The stock wrapper would run `generate` uncompiled."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from .compiler import Compiler
from .frames import with_own_frame
from .torch_internals import OptimizedModule, original_module
from .transformers_internals import Request, generate_through


@dataclasses.dataclass
class _Generation:
    """The compiled calls behind one model's `generate`."""

    model: torch.nn.Module
    compiler: Compiler
    flags: dict[str, Any]
    calls: dict[torch.nn.Module, Any] = dataclasses.field(default_factory=dict)
    decoder: Any = None

    def compiled_call(self, module: torch.nn.Module) -> Callable[..., Any]:
        if module not in self.calls:
            self.calls[module] = torch.compile(with_own_frame(module), backend=self.compiler, **self.flags)
        return self.calls[module]

    def decode(self, request: Request, stock: Callable[[], Any]) -> Any:
        from .decoding.decoder import Decoder  # Imports transformers, which other models do without.

        self.decoder = self.decoder or Decoder(self.model, self.compiler, self.flags["dynamic"])
        return self.decoder(request, stock)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = generate_through(self.compiled_call, self.decode, self.model, args, kwargs)
        self.compiler.tally.warn_if_nothing_fused()
        return result


class CompiledModule(OptimizedModule):
    @classmethod
    def take_over(cls, stock: Any, compiler: Compiler, flags: dict[str, Any]) -> "CompiledModule":
        model = original_module(stock)
        stock.__class__ = _named_like(type(model).__name__)
        forward = torch.compile(with_own_frame(model), backend=compiler, **flags)
        forward.__signature__ = inspect.signature(model.forward)  # type: ignore[attr-defined]
        generation = _Generation(model, dataclasses.replace(compiler, generates=True), flags)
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
