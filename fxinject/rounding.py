"""Chooses scales, and rounds weights to them. Each search is by least squares, and needs no data.

Weights lie along the last axis. One that is not finite gives its row or group a scale that is not.
"""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

# The codes that a row's extreme may get. Those of fp8 span an octave, after which its errors repeat.
_EXTREMES = {
    torch.int8: (128, 127.49, 126, 125),
    torch.float8_e4m3fn: (448, 416, 384, 352, 320, 288, 256, 240),
}
# How many of its 15 steps int4 may cut from each end of a group's range.
_CUTS = (0.0, 0.35, 0.7)


def _least(candidates: Iterator[tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
    """Each candidate starts with its errors. The first wins ties, and wherever its error is NaN."""
    best = next(candidates)
    for other in candidates:
        is_better = other[0] < best[0]
        best = tuple(torch.where(is_better, new, old) for new, old in zip(other, best, strict=True))
    return best[1:]


def to_bytes(rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Codes, and a float32 scale a row. The extreme gets a negative code, of which int8 has one more."""
    tops = _EXTREMES[dtype]
    low, high = (each.float() for each in rows.aminmax(dim=-1, keepdim=True))
    size = torch.maximum(high, -low).clamp(min=tops[0] * torch.finfo(torch.float32).tiny)
    unit = torch.where(high > -low, -size, size)
    units = (rows / unit).nan_to_num_(0)

    def codes(top: float | Tensor) -> Tensor:
        exact = units * top
        if dtype == torch.int8:
            return exact.round_().clamp_(max=127)
        # To three bits of mantissa. A CPU's casts to fp8 and back would take most of the search's time.
        return exact.view(torch.int32).add_(1 << 19).bitwise_and_(-1 << 20).view(torch.float32)

    def tried(top: float) -> tuple[Tensor, Tensor]:
        error = codes(top).sub_(units, alpha=top).norm(dim=-1, keepdim=True) / top
        return error, torch.full_like(error, top)

    (top,) = _least(map(tried, tops))
    return codes(top).to(dtype), unit / top


def _shares(steps: Tensor) -> Tensor:
    """How much each weight's error counts: three quarters evenly, the rest by its deviation to the fourth.

    A plain fit clips outliers, on which a model depends most. On SmolLM2 its KL divergence is a tenth higher.
    """
    outlying = (steps - steps.mean(-1, keepdim=True)).square_().square_().add_(1e-12)
    return outlying.div_(4 * outlying.sum(-1, keepdim=True)).add_(0.75 / steps.shape[-1])


def _best_line(steps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For groups from -7.5 to 7.5, the terms of `steps = scale * (code - mean_code) + mean`."""
    roots = _shares(steps)
    mean = (roots * steps).sum(-1, keepdim=True)
    roots.sqrt_()

    def fitted(scale: Tensor, zero: Tensor) -> tuple[Tensor, ...]:
        """Rounds to this grid, and fits the line to those codes. Its error lacks the variance of `steps`."""
        terms = torch.addcmul(-zero / scale, steps, 1 / scale).round_().clamp_(-8, 7).mul_(roots)
        mean_square = terms.norm(dim=-1, keepdim=True).square()
        mean_code = terms.mul_(roots).sum(-1, keepdim=True)
        covariance = terms.mul_(steps).sum(-1, keepdim=True) - mean_code * mean
        variance = mean_square - mean_code.square()
        # Where all codes are equal, any scale fits. One code apart from the rest gives at least 0.005.
        scale = torch.where(variance > 1e-3, covariance / variance, scale)
        return -scale * covariance, scale, mean_code

    def tried(below: float, above: float) -> tuple[Tensor, ...]:
        scale = 1 - (below + above) / 15
        return fitted(mean.new_full((), scale), mean.new_full((), below - 7.5 + 8 * scale))

    scale, mean_code = _least(itertools.starmap(tried, itertools.product(_CUTS, _CUTS)))
    _, scale, mean_code = fitted(scale, mean - scale * mean_code)
    return scale, mean_code, mean


def to_nibbles(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Codes from 0 to 15, and each group's scale and zero in the weights' dtype."""
    dtype, limits = groups.dtype, torch.finfo(groups.dtype)
    low, high = (each.float() / 2 for each in groups.aminmax(dim=-1, keepdim=True))  # Halves cannot overflow.
    middle, step = high + low, (high - low) / 7.5
    scale, mean_code, mean = _best_line(
        (groups - middle).div_(step.clamp(min=torch.finfo(torch.float32).tiny))
    )
    # A subnormal scale is rounded up, or the grid could miss much of the range.
    scale = (scale * step + limits.tiny * limits.eps / 2).to(dtype).float()
    zero = (middle + mean * step).sub_(scale * mean_code).clamp_(limits.min, limits.max).to(dtype).float()
    # No weight may widen to infinity, even where float32 rounds up on the way.
    room = limits.max * (1 - 2**-20)
    least = ((-room - zero.clamp(max=0)) / scale).ceil_().clamp_(-8, 0)
    most = ((room - zero.clamp(min=0)) / scale).floor_().clamp_(0, 7)
    codes = (groups - zero).div_(scale).round_().clamp_(least, most).nan_to_num_(0)
    return codes.to(torch.int8).add_(8).view(torch.uint8), torch.cat([scale, zero], -1).to(dtype)
