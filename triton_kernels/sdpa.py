"""Attention on PyTorch's fused CPU kernel, for scores that are a multiple of the product plus a bias."""

import functools
import math
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..torch_internals import flash_attention_on_cpu
from .formula import VOCABULARY, torch_function, widened

_ABSORBS_ANY_SCORE = -1e30


class _Line:
    """Goes through a formula in place of the product. Whatever would bend it raises a `TypeError`."""

    def __init__(self, slope: float = 1.0, offset: Any = 0.0) -> None:
        self.slope, self.offset = slope, offset

    def __add__(self, other: Any) -> "_Line":
        if isinstance(other, _Line):
            return NotImplemented
        return _Line(
            self.slope, self.offset + other if torch.is_tensor(self.offset) or self.offset else other
        )

    def __mul__(self, factor: Any) -> "_Line":
        if not (isinstance(factor, float) and 0 < factor < math.inf):
            return NotImplemented
        return _Line(self.slope * factor, self.offset * factor)

    def __truediv__(self, divisor: Any) -> "_Line":
        return self * (1 / divisor) if isinstance(divisor, float) and divisor else NotImplemented

    __radd__, __rmul__ = __add__, __mul__

    def __eq__(self, other: object) -> bool:
        raise TypeError  # Python would compare identities.

    def to(self, dtype: torch.dtype) -> "_Line":
        raise TypeError


def _where(condition: Tensor, *sides: Any) -> Any:
    line = next((each for each in sides if isinstance(each, _Line)), None)
    if line is None:
        return VOCABULARY["where"](condition, *sides)
    if not any(isinstance(each, float) and each <= _ABSORBS_ANY_SCORE for each in sides):
        raise TypeError
    return _Line(line.slope, _where(condition, *(line.offset if x is line else x for x in sides)))


def _line_of(score: str, operands: Iterable[Tensor]) -> Any:
    return torch_function(score, where=_where)([_Line(), *map(widened, operands)])


@functools.cache
def suits_sdpa(score: str, *dtypes: torch.dtype) -> bool:
    """`dtypes` are the operands'."""
    operands = (torch.ones(1, dtype=each, device="cpu") for each in dtypes)
    try:
        return isinstance(_line_of(score, operands), _Line)
    except TypeError:
        return False


@functools.cache
def scale_of(score: str) -> float | None:
    """If the score is a multiple of the product and no more."""
    line = not re.search("x[1-9]", score) and suits_sdpa(score) and _line_of(score, [])
    return line.slope if line and not line.offset else None


def by_sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    operands: list[Tensor],
    score: str,
    hidden: Tensor | None,
    zero_empty_rows: bool,
) -> Tensor:
    line = _line_of(score, operands)
    bias = None
    if torch.is_tensor(line.offset) or line.offset or hidden is not None:
        bias = torch.as_tensor(
            line.offset, dtype=torch.promote_types(q.dtype, torch.float32), device=q.device
        )
        bias = bias if hidden is None else torch.where(hidden, -math.inf, bias)
        bias = bias.expand(*(1, 1, 1, *bias.shape[:-1])[-3:], k.shape[2])
    result = flash_attention_on_cpu(q, k, v, attn_mask=bias, scale=line.slope)[0]
    if bias is None or zero_empty_rows:
        return result
    return result.masked_fill_(bias.amax(-1, keepdim=True).isneginf(), math.nan)
