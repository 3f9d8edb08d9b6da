"""What a kernel's benchmark consists of."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..accuracy import Output
from ..cases import OURS
from ..forward.cases import EAGER
from ..models import DEVICE

Route = Callable[..., Callable[[], Any]]
"""Takes a set of inputs, prepares what a model would prepare once, and returns the call that is timed."""


def _whole(result: Any, *inputs: Any) -> list[Output]:
    return [Output(each) for each in (result if isinstance(result, tuple) else [result])]


@dataclass
class Problem:
    inputs: Callable[[], tuple]
    """Draws a new set."""
    function: Callable[..., Any]
    """Run eagerly, it defines the result and the tolerance."""
    routes: dict[str, Route]
    bytes: float
    """The least that must be read and written."""
    operations: float = 0
    """Those of matrix products only."""
    outputs: Callable[..., list[Output]] = field(default=_whole)
    """Takes a result and its inputs."""


def random(dtype: torch.dtype, *shape: int, scale: float = 1) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=DEVICE).normal_(0, scale)


def plainly(function: Callable[..., Any]) -> Route:
    return lambda *inputs: partial(function, *inputs)


def compiled(function: Callable[..., Any], **settings: Any) -> Any:
    return torch.compile(function, dynamic=False, fullgraph=True, **settings)


def usual_routes(function: Callable[..., Any], **options: Any) -> dict[str, Route]:
    return {
        EAGER: plainly(function),
        "inductor": plainly(compiled(function, mode="max-autotune-no-cudagraphs")),
        OURS: plainly(compiled(function, backend=OURS, options=options)),
    }
