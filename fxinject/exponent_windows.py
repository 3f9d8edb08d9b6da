"""Lossless codes: a row of bfloat16 is divided by 2**shift, which leaves nearly all exponents below 16."""

import torch
from torch import Tensor

_MOST_SHIFT = 254 - 15
"""Infinities and NaN stay outside every window."""
_MOST_DEPTH = 1 << 16


def _best_shift(first: Tensor, last: Tensor, slots: int) -> Tensor:
    """The one with the fewest escapes, where each weight has a code for shifts from `first` to `last`.

    If a row fits its slots, only that many of its extremes can be escapes.
    """
    count = min(slots, first.shape[1])
    firsts, lasts = first.topk(count).values, last.topk(count, largest=False).values
    shifts = firsts.clamp(0, _MOST_SHIFT)
    above = count - torch.searchsorted(firsts.flip(1), shifts, right=True)
    return shifts.gather(1, (above + torch.searchsorted(lasts, shifts)).argmin(1, keepdim=True))


def to_windows(rows: Tensor, slots: int) -> tuple[Tensor, Tensor] | None:
    """The bits of each code, and each row's slots. None if the escapes do not fit them."""
    if rows.dtype != torch.bfloat16 or rows.shape[1] > _MOST_DEPTH:
        return None
    bits = rows.view(torch.int16)
    # A magnitude is `significand * 2**(exponent - 133)`, subnormal or not.
    exponent = (bits >> 7 & 0xFF).sub_(1).clamp_(min=0)
    significand = (bits & 0x7FFF).sub_(exponent, alpha=128)
    # A subnormal code may drop trailing zeros. The lowest set bit's float has their count as its exponent.
    spare = ((significand & -significand).bfloat16().view(torch.int16) >> 7).sub_(127)
    first, last = exponent - 14, spare.add_(exponent).masked_fill_(significand == 0, _MOST_SHIFT)
    shift = _best_shift(first, last, slots)
    is_escape = (first > shift) | (last < shift)
    del first, last, spare
    if is_escape.sum(1, dtype=torch.int32).max() >= slots:
        return None
    exponent -= shift
    significand >>= (-exponent).clamp_(0, 8)
    codes = significand.add_(exponent.clamp_(min=0), alpha=128) | bits & -0x8000
    table = bits.new_zeros((len(rows), slots), dtype=torch.int32)
    table[:, :1] = shift.int() + 127 - 120 << 23
    row, place = (each.contiguous() for each in is_escape.nonzero(as_tuple=True))
    slot = 1 + torch.arange(len(row), device=row.device) - torch.searchsorted(row, row)
    table[row, slot] = bits[row, place].int() << 16 | place.int()
    return codes.masked_fill_(is_escape, 0), table
