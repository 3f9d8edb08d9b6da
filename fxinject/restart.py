"""Starts a `generate` call again so that its caller cannot tell, after the device loop has had to give up."""

from typing import Any

import torch
from torch import Tensor

from .search import GENERATOR_LOCK
from .transformers_internals import Request


class _Streamer:
    """Passes on only what lies beyond the furthest point that an earlier attempt reached."""

    def __init__(self, streamer: Any) -> None:
        self.inner = streamer
        self.position = self._furthest = 1  # transformers has sent the prompt.

    def put(self, tokens: Tensor) -> None:
        self.position += 1
        if self.position > self._furthest:
            self._furthest = self.position
            self.inner.put(tokens)

    def end(self) -> None:
        self.inner.end()


class Restart(Exception):
    """Made before decoding starts, and raised to ask for a second attempt."""

    def __init__(self, request: Request) -> None:
        device = request.prompt.device
        self._streamer = None
        if request.streamer is not None:
            request.streamer = self._streamer = _Streamer(request.streamer)
        on_gpu = device.type == "cuda"
        self._generator = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
        with GENERATOR_LOCK:
            self._state = self._generator.get_state() if request.config.do_sample else None

    def rewound(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Takes back the random numbers drawn, and returns the arguments for the second attempt."""
        if self._state is not None:
            with GENERATOR_LOCK:
                self._generator.set_state(self._state)
        if not (streamer := self._streamer):
            return args, kwargs
        streamer.position = 0

        def wrapped(each: Any) -> Any:
            return streamer if each is streamer.inner else each

        return tuple(map(wrapped, args)), {name: wrapped(each) for name, each in kwargs.items()}
