"""One compiled model's `generate`: transformers prepares the call, and the decoder runs it."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .compiler import Compiler
from .frames import with_own_frame
from .torch_internals import hook_identities
from .transformers_internals import Request, generate_through

_MANY_BATCH_SIZES = 3


class _Rehearsed(Exception):
    pass


@dataclasses.dataclass
class Generation:
    model: torch.nn.Module
    compiler: Compiler
    flags: dict[str, Any]
    _calls: dict[torch.nn.Module, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.compiler = dataclasses.replace(self.compiler, generates=True)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        sizes = len(self._decoder.batch_sizes)
        result = generate_through(self._compiled_call, self._decoder, self.model, args, kwargs)
        self.compiler.tally.warn_if_nothing_fused()
        if sizes < _MANY_BATCH_SIZES <= len(self._decoder.batch_sizes) and not hook_identities(self.model):
            self._compile_for_one_row(args, {**kwargs, "streamer": None})
        return result

    @functools.cached_property
    def _decoder(self) -> Any:
        from .decoding.decoder import Decoder  # Imports transformers, which other models do without.

        return Decoder(self.model, self.compiler, self.flags["dynamic"])

    def _compiled_call(self, module: torch.nn.Module) -> Callable[..., Any]:
        if module not in self._calls:
            self._calls[module] = torch.compile(with_own_frame(module), backend=self.compiler, **self.flags)
        return self._calls[module]

    def _compile_for_one_row(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Dynamo's graphs for any batch size exclude 1. Where sizes vary it will come, at no good time."""

        def rehearse(request: Request, stock: Callable[[], Any]) -> None:
            self._decoder.prepare(request)
            raise _Rehearsed

        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        if len({each.shape[:1] for each in tensors}) == 1 and tensors[0].ndim:
            with contextlib.suppress(Exception):  # The caller did not ask for this call.
                args = tuple(map(_first_row, args))
                kwargs = {name: _first_row(each) for name, each in kwargs.items()}
                generate_through(self._compiled_call, rehearse, self.model, args, kwargs)


def _first_row(argument: Any) -> Any:
    return argument[:1].clone() if isinstance(argument, Tensor) else argument
