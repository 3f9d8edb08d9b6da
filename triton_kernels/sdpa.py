"""Attention on PyTorch's own fused kernel, for scores that are a multiple of the product plus a bias."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .formula import VOCABULARY, torch_function, widened

_ABSORBS_ANY_SCORE = -1e30


class _Line:
    """Goes through a formula in place of the product. Whatever would bend it raises a `TypeError`."""

    def __init__(self, slope: float, offset: Any) -> None:
        self.slope, self.offset = slope, offset

    def __add__(self, other: Any) -> "_Line":
        if isinstance(other, _Line):
            return NotImplemented
        return _Line(
            self.slope, self.offset + other if torch.is_tensor(self.offset) or self.offset else other
        )

    def __mul__(self, factor: Any) -> "_Line":
        if not isinstance(factor, float):
            return NotImplemented
        return _Line(self.slope * factor, self.offset * factor)

    def __truediv__(self, divisor: Any) -> "_Line":
        return self * (1 / divisor) if isinstance(divisor, float) and divisor else NotImplemented

    __radd__, __rmul__ = __add__, __mul__

    def __eq__(self, other: object) -> bool:
        raise TypeError  # Python would compare identities.

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name) if name.startswith("__") else TypeError

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.where and isinstance(args[0], Tensor):
            condition, *sides = args
            lines = [each for each in sides if isinstance(each, _Line)]
            if any(isinstance(each, float) and each <= _ABSORBS_ANY_SCORE for each in sides):
                offsets = (each.offset if each is lines[0] else each for each in sides)
                return _Line(lines[0].slope, VOCABULARY["where"](condition, *offsets))
        return NotImplemented


def by_sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    operands: list[Tensor],
    score: str,
    hidden: Tensor | None,
    zero_empty_rows: bool,
) -> Tensor | None:
    """None for any other score."""
    try:
        line = torch_function(score)([_Line(1.0, 0.0), *map(widened, operands)])
    except TypeError:
        return None
    if not (isinstance(line, _Line) and 0 < line.slope < math.inf and k.numel()):
        return None
    bias = torch.as_tensor(line.offset, dtype=torch.promote_types(q.dtype, torch.float32))
    if hidden is not None:
        bias = torch.where(hidden, -math.inf, bias)
    bias = bias.expand(*(1, 1, 1, *bias.shape[:-1])[-3:], k.shape[2])
    mask = bias if operands or hidden is not None or line.offset else None
    result = F.scaled_dot_product_attention(q, k, v, mask, scale=line.slope, enable_gqa=True)
    if mask is None or zero_empty_rows:
        return result
    return result.masked_fill_(bias.amax(-1, keepdim=True).isneginf(), math.nan)
