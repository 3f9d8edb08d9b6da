"""The heart of `fxinject::attention` in PyTorch: scores, softmax and the sum over values."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..torch_internals import flash_attention_on_cpu
from .formula import evaluate, widened
from .sdpa import by_sdpa, scale_of, suits_sdpa
from .spans import finite_keys, is_causal

RESULT_ORDER = (0, 2, 1, 3)
"""The result's axes in memory: heads side by side, as the projection that follows reads them."""

_MOST_SCORES_AT_ONCE = 2**24
_ROWS_UNDER_A_MASK = 768
"""Fewer rows have fewer keys between them, but SDPA on a CPU takes slower tiles for fewer than these."""
_FEW_KEYS = 64
_WORTH_A_CALL = 2**25
"""Multiplications for one sequence's scores."""


def empty_result(q: Tensor, v: Tensor) -> Tensor:
    shape = (*q.shape[:3], v.shape[3])
    return torch.empty_permuted(shape, RESULT_ORDER, dtype=q.dtype, device=q.device)


def _by_softmax(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    operands: list[Tensor],
    score: str,
    hidden: Tensor | None,
    zero_empty_rows: bool,
    sinks: list[Tensor],
) -> Tensor:
    (batch, heads, queries, size), (key_heads, length) = q.shape, k.shape[1:3]
    grouped = (batch, key_heads, heads // key_heads * queries)
    products = widened(q).reshape(*grouped, size) @ widened(k).mT
    scores = evaluate(score, products.view(batch, heads, queries, length), *operands)
    if hidden is not None:
        scores = scores.masked_fill(hidden, -math.inf)
    if sinks:
        scores = torch.cat([scores, sinks[0].expand(batch, heads, queries, 1)], -1)
    weights = scores.softmax(-1)[..., :length]
    if zero_empty_rows:
        weights = weights.masked_fill(scores.isneginf().all(-1, keepdim=True), 0)
    return (weights.reshape(*grouped, length) @ widened(v)).view(batch, heads, queries, v.shape[3])


def _cut(x: Tensor, axis: int, run: slice) -> Tensor:
    """An axis that broadcasts stays whole."""
    size = run.stop - run.start
    return x if x.shape[axis] in (1, size) else x.narrow(axis, run.start, size)


def _part(x: Tensor, rows: slice, keys: slice) -> Tensor:
    return _cut(_cut(x, 2, rows), 3, keys)


def mix(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    operands: list[Tensor],
    score: str,
    causal: bool,
    zero_empty_rows: bool,
    sinks: Sequence[Tensor],
    summary: Tensor | None = None,
    is_flash: bool = False,
) -> Tensor:
    """Some rows at a time, so that memory grows with the length and not its square."""
    queries, length, result = q.shape[2], k.shape[2], empty_result(q, v)
    held = [(1, 1), *(each.shape for each in operands)] if is_flash else [q.shape]
    per_row = max(each[0] for each in held) * max(each[1] for each in held) * length
    step = max(1, _MOST_SCORES_AT_ONCE // max(1, per_row))
    step = min(step, _ROWS_UNDER_A_MASK) if summary is not None or causal else step
    for start in range(0, queries if result.numel() else 0, step):
        rows, keys = slice(start, min(start + step, queries)), slice(0, length)
        if summary is not None:
            keys = finite_keys(_cut(summary, 2, rows))
        hidden = None
        if causal:
            keys = slice(keys.start, min(keys.stop, max(keys.start + 1, rows.stop)))
            positions = torch.arange(max(rows.stop, keys.stop), device=q.device)
            hidden = positions[keys] > positions[rows, None]
        parts = [_part(each, rows, keys) for each in operands]
        given = (_cut(q, 2, rows), _cut(k, 2, keys), _cut(v, 2, keys), parts, score, hidden, zero_empty_rows)
        mixed = by_sdpa(*given) if is_flash else _by_softmax(*given, [_part(x, rows, keys) for x in sinks])
        if mixed.shape == result.shape and mixed.stride() == result.stride() and mixed.dtype == result.dtype:
            result = mixed
        else:
            result[:, :, rows] = mixed
    return result


def mix_on_cpu(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    operands: list[Tensor],
    score: str,
    causal: bool,
    zero_empty_rows: bool,
    sinks: Sequence[Tensor],
    spans: Sequence[Tensor],
    open_score: str,
) -> Tensor:
    """As `mix`, but it reads the spans on the host, and leaves what it can to SDPA's flash kernel."""
    is_flash = not sinks and bool(q.numel() and k.numel()) and q.shape[3] == v.shape[3]
    is_flash = is_flash and q.stride(3) == k.stride(3) == v.stride(3) == 1
    is_flash = is_flash and suits_sdpa(score, *(each.dtype for each in operands))
    summary = spans[0] if spans and k.shape[2] > _FEW_KEYS and q.numel() else None
    if summary is not None and summary.shape[2] > 1 and is_causal(summary) and scale_of(open_score):
        operands, score, causal, summary = [], open_score, True, None
    given = (q, k, v, operands, score, causal, zero_empty_rows, sinks, summary)
    if not is_flash:
        return mix(*given)
    if causal and (scale := scale_of(score)):
        result = empty_result(q, v).copy_(flash_attention_on_cpu(q, k, v, is_causal=True, scale=scale)[0])
    elif summary is not None and len(summary) > 1 and q[0].numel() * k.shape[2] >= _WORTH_A_CALL:
        result = empty_result(q, v)
        for place in (slice(each, each + 1) for each in range(len(q))):  # Each skips its own padding.
            parts = [_cut(each, 0, place) for each in operands]
            own = (parts, score, causal, zero_empty_rows, sinks, summary[place])
            result[place] = mix(q[place], k[place], v[place], *own, is_flash=True)
    else:
        result = mix(*given, is_flash=True)
    # A formula may replace a score that is not finite, where SDPA only adds to it.
    return mix(*given) if math.isnan(result.sum()) else result
