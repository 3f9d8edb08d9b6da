"""The check of a result, position by position, against the same code run in float32."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

# In float32 eager is the reference, so its own error says nothing of what another order of summing does.
_LEAST_ROUNDING = 1e-4


class _Widening(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(x: Tensor) -> Tensor:
            return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x

        args, kwargs = tree_map_only(Tensor, widened, (args, kwargs or {}))
        return function(*args, **kwargs)


@contextlib.contextmanager
def in_float32() -> Iterator[None]:
    """Widens each operand as it is used, since a float32 copy of a large model would crowd the card."""
    allowed, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        with _Widening():
            yield
    finally:
        torch.backends.cudnn.allow_tf32 = allowed


class Output(NamedTuple):
    values: Tensor
    """A vector for each position, along the last axis."""
    is_real: Tensor | None = None
    """Which positions are not padding."""


class Error(NamedTuple):
    """The relative distance from float32 at the worst position.

    Padding counts apart, since SDPA's backends differ on a row that sees no key.
    """

    real: float
    padded: float

    def __str__(self) -> str:
        return f"{self.real:.1e}" + f" ({self.padded:.1e})" * (self.padded != 0)

    def is_within(self, eager: "Error", dtype: torch.dtype, counts_padding: bool) -> bool:
        rounding = max(torch.finfo(dtype).eps, _LEAST_ROUNDING)
        real, padded = (own <= 2 * theirs + rounding for own, theirs in zip(self, eager, strict=True))
        return real and (padded or not counts_padding)


def error_of(outputs: Iterable[Output], expected: Iterable[Tensor]) -> Error:
    worst = []
    for (values, is_real), truth in zip(outputs, expected, strict=True):
        if values.shape != truth.shape:
            raise ValueError(f"a result of shape {tuple(values.shape)} in place of {tuple(truth.shape)}")
        sizes = truth.norm(dim=-1)
        # A row of zeros, or nearly so, is held to the usual size.
        errors = (values.to(truth) - truth).norm(dim=-1) / sizes.clamp(min=sizes.mean())
        errors = errors.nan_to_num(torch.inf, torch.inf)
        is_real = torch.ones_like(errors, dtype=torch.bool) if is_real is None else is_real
        worst.append([errors.where(chosen, 0).max().item() for chosen in (is_real, ~is_real)])
    return Error(*map(max, zip(*worst, strict=True)))
