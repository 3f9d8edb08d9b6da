"""`fxinject::spans`: which keys a mask leaves to each query, found once a call for all layers.

`mask` is a formula over the operands, which begin at `x1` and broadcast to [batch, heads, queries, keys]. It
gives what a score is lowered by. For each row the result holds three ranges, as first key and end:

    finite: outside it, the mask is -inf
    live:   outside it, the mask is at most `HIDDEN`
    open:   inside it, the mask is zero; it is empty unless those keys form one run

An empty range is (keys, 0). Returns `[result]`, of shape [batch, heads, queries, 6].
"""

import math

import torch
from torch import Tensor

from .formula import evaluate
from .registry import define_operator

HIDDEN = -60000.0
"""Just above the lowest float16, the mildest fill with which transformers masks a key."""
SPAN_WIDTH = 6

_MOST_KEYS_AT_ONCE = 2**22


def finite_keys(spans: Tensor) -> slice:
    """Those of all these rows. It reads them on the host, and keeps one key so that empty rows stay rows."""
    start, stop = int(spans[..., 0].min()), int(spans[..., 1].max())
    return slice(start, stop) if start < stop else slice(0, 1)


def is_causal(spans: Tensor) -> bool:
    """Whether each row sees just the keys up to its own number. It reads them on the host."""
    ends = torch.arange(1, spans.shape[2] + 1, device=spans.device)[:, None]
    return not spans[..., 0::2].any() and bool((spans[..., 1::2] == ends).all())


def _range_of(chosen: Tensor) -> Tensor:
    (found, first), last = chosen.max(-1), chosen.flip(-1).max(-1).indices
    return torch.stack([first.where(found, chosen.shape[-1]), (chosen.shape[-1] - last) * found], -1)


def _fake(first: Tensor, others: list[Tensor], mask: str) -> list[Tensor]:
    shape = torch.broadcast_shapes(*(each.shape for each in (first, *others)))
    return [first.new_empty((*shape[:3], SPAN_WIDTH), dtype=torch.int32)]


def reference(first: Tensor, others: list[Tensor], mask: str) -> list[Tensor]:
    operands, (result,) = [first, *others], _fake(first, others, mask)
    (batch, heads, queries, _), keys = result.shape, max(each.shape[3] for each in operands)
    if not all(each.numel() for each in operands):
        return [result.zero_()]
    step = max(1, _MOST_KEYS_AT_ONCE // (batch * heads * keys))
    for start in range(0, queries, step):
        rows = result[:, :, start : start + step]
        parts = [each[:, :, start : start + step] if each.shape[2] > 1 else each for each in operands]
        values = evaluate(
            mask, first.new_zeros((), dtype=torch.float32).expand(*rows.shape[:3], keys), *parts
        )
        run = _range_of(is_open := values == 0)
        has_gaps = run[..., 1] - run[..., 0] != is_open.sum(-1)
        rows[..., 0:2], rows[..., 2:4] = _range_of(values != -math.inf), _range_of(~(values <= HIDDEN))
        rows[..., 4], rows[..., 5] = (
            run[..., 0].masked_fill(has_gaps, keys),
            run[..., 1].masked_fill(has_gaps, 0),
        )
    return [result]


spans = define_operator("spans(Tensor first, Tensor[] others, str mask) -> Tensor[]", reference, _fake)
