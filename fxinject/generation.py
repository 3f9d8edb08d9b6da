"""One compiled model's `generate`: transformers prepares the call, and the decoder runs it."""

import contextlib
import dataclasses
import functools
import logging
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .compiler import Compiler
from .delegation import Detours, delegating, inner_generators, inner_networks
from .frames import with_own_frame
from .parallel.agreement import stop_together, together
from .restart import Restart
from .torch_internals import COMPILED_CALL, hook_identities
from .transformers_internals import Request, Stop, generate_through, has_stock_generate, has_stock_loops
from .triton_kernels.fallback import NoKernel

log = logging.getLogger(__name__)

_MANY_BATCH_SIZES = 3


class _Rehearsed(Exception):
    pass


@dataclasses.dataclass
class Generation:
    model: Any
    compiler: Compiler
    flags: dict[str, Any]
    _calls: dict[Callable[..., Any], Any] = dataclasses.field(default_factory=dict)
    _inner: dict[torch.nn.Module, "Generation"] = dataclasses.field(default_factory=dict)
    _lacks_a_kernel: bool = False

    def __post_init__(self) -> None:
        self.compiler = dataclasses.replace(self.compiler, generates=True)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not (team := self.compiler.team):
            return self._generate(args, kwargs)
        # Ranks stop together anyway, and one alone may stream.
        kwargs.pop("synced_gpus", None)
        defaults = {"generation_config": getattr(self.model, "generation_config", None)}
        call = {"args": args, **kwargs, "streamer": None, "the model's": defaults}
        with together(team, self.model, call):
            return self._generate(args, kwargs, functools.partial(stop_together, team))

    def _generate(self, args: tuple[Any, ...], kwargs: dict[str, Any], stop: Stop | None = None) -> Any:
        sizes = len(self._decoder.batch_sizes)
        with delegating(self._detours()):
            result = self._attempt(args, kwargs, stop)
        self.compiler.tally.warn_if_nothing_fused()
        if sizes < _MANY_BATCH_SIZES <= len(self._decoder.batch_sizes) and not hook_identities(self.model):
            self._compile_for_size_one(args, {**kwargs, "streamer": None})
        return result

    def _attempt(self, args: tuple[Any, ...], kwargs: dict[str, Any], stop: Stop | None) -> Any:
        try:
            return generate_through(self._compiled_call, self._decode, self.model, args, kwargs, stop)
        except Restart as restart:
            args, kwargs = restart.rewound(args, kwargs)
            traceback.clear_frames(restart.__traceback__)  # They hold the first attempt's caches.
        return self._attempt(args, kwargs, stop)

    def _decode(self, request: Request, stock: Callable[[], Any]) -> Any:
        if self._lacks_a_kernel:
            log.info("generate() runs in transformers' loop, because a kernel of the step cannot run here")
            return stock()
        restart = Restart(request)
        try:
            return self._decoder(request, stock)
        except NoKernel:
            self._lacks_a_kernel = True
        raise restart

    def _detours(self) -> Detours:
        if has_stock_generate(self.model):
            return {}
        self._inner = {
            each: self._inner.get(each) or Generation(each, self.compiler, self.flags)
            for each in inner_generators(self.model)
        }
        detours: dict[Any, Any] = {(each, "generate"): call for each, call in self._inner.items()}
        # transformers' own loops call the whole model.
        for each in () if has_stock_loops(self.model) else inner_networks(self.model):
            detours[each, COMPILED_CALL] = functools.partial(self._call, each)
        return detours

    def _call(self, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return self._compiled_call(module)(*args, **kwargs)

    @functools.cached_property
    def _decoder(self) -> Any:
        from .decoding.decoder import Decoder  # Imports transformers, which other models do without.

        return Decoder(self.model, self.compiler, self.flags["dynamic"])

    def _compiled_call(self, module: Callable[..., Any]) -> Callable[..., Any]:
        if module not in self._calls:
            self._calls[module] = torch.compile(with_own_frame(module), backend=self.compiler, **self.flags)
        return self._calls[module]

    def _compile_for_size_one(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Dynamo's graphs for any size exclude 1. Where sizes vary it will come, at no good time."""

        def rehearse(request: Request, stock: Callable[[], Any]) -> None:
            self._decoder.prepare(request)
            raise _Rehearsed

        shapes = {each.shape for each in (*args, *kwargs.values()) if isinstance(each, Tensor)}
        if len({shape[:1] for shape in shapes}) != 1:
            return
        cuts: list[Any] = [np.s_[:1]]
        if len(shapes) == 1 and not self.model.config.is_encoder_decoder:  # A source is never that short.
            cuts += [np.s_[:, -1:], np.s_[:1, -1:]]
        for cut in cuts:
            with contextlib.suppress(Exception):  # The caller did not ask for this call.
                cut_args = tuple(_part_of(each, cut) for each in args)
                cut_kwargs = {name: _part_of(each, cut) for name, each in kwargs.items()}
                generate_through(self._compiled_call, rehearse, self.model, cut_args, cut_kwargs)


def _part_of(argument: Any, cut: Any) -> Any:
    return (
        argument[cut].clone(memory_format=torch.contiguous_format)
        if isinstance(argument, Tensor)
        else argument
    )
