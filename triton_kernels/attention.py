"""`fxinject::attention`: rotary embedding, the cache append and attention, on [batch, heads, length, size].

    keys   = cat([past[0], rotary(k, *k_tables)], 2)
    values = cat([past[1], v], 2)
    scores = score(rotary(q, *q_tables) @ keys.mT, *operands)
    result = softmax(cat([scores, *sinks], -1), -1)[..., : keys.shape[2]] @ values

Each key head serves a run of consecutive query heads. `causal` hides keys whose index is above the
query's. A row whose scores are all -inf gives zeros if `zero_empty_rows`, as SDPA does, and NaN if not,
as a softmax does. `past`, the tables and `sinks` may be empty; a sink broadcasts to one column of the scores.
With `cache` set to "copy" or "grow" (see `cache.py`), the operator returns `[result, keys, values]`; with
"none", `[result]`.

`spans` may hold the result of `fxinject::spans` for the mask within `score`. Then `open_score` is what
`score` comes to where that mask is zero. Both only save work.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from . import rotary
from .cache import growing_strides, make_room
from .formula import evaluate, widened
from .registry import define_operator
from .sdpa import by_sdpa
from .spans import finite_keys

LARGEST_HEAD = 512
RESULT_ORDER = (0, 2, 1, 3)
"""The result's axes in memory: heads side by side, as the projection that follows reads them."""

_MOST_SCORES_AT_ONCE = 2**25
_MOST_ROWS_AT_ONCE = 256
"""Fewer rows have fewer keys between them under a causal mask, but make for smaller products."""


def _appended(past: Tensor | None, new: Tensor, grows: bool) -> Tensor:
    cache, holds_past = make_room(past, new, grows)
    past_length = cache.shape[2] - new.shape[2]
    if past is not None and not holds_past:
        cache[:, :, :past_length] = past
    cache[:, :, past_length:] = new
    return cache


def _empty_result(q: Tensor, v: Tensor) -> Tensor:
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


def _part(x: Tensor, rows: slice, keys: slice) -> Tensor:
    """Of something that broadcasts to the scores."""
    return x[:, :, rows if x.shape[2] > 1 else slice(None), keys if x.shape[3] > 1 else slice(None)]


def reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    operands: list[Tensor],
    score: str,
    causal: bool,
    zero_empty_rows: bool,
    q_tables: list[Tensor],
    k_tables: list[Tensor],
    rotary_width: int,
    interleaved: bool,
    past: list[Tensor],
    cache: str,
    sinks: Sequence[Tensor] = (),
    spans: Sequence[Tensor] = (),
    open_score: str = "",
    *,
    is_quick: bool = False,
) -> list[Tensor]:
    """If it `is_quick`, it reads the spans on the host and leaves what it can to SDPA."""
    if q_tables:
        q = rotary.reference(q, q_tables[0], q_tables[1], rotary_width, interleaved)
    if k_tables:
        k = rotary.reference(k, k_tables[0], k_tables[1], rotary_width, interleaved)
    if cache != "none":
        k = _appended(past[0] if past else None, k, cache == "grow")
        v = _appended(past[1] if past else None, v, cache == "grow")

    (batch, heads, queries, _), length = q.shape, k.shape[2]
    result = _empty_result(q, v)
    step = max(1, min(_MOST_SCORES_AT_ONCE // max(1, batch * heads * length), _MOST_ROWS_AT_ONCE))
    for start in range(0, queries if result.numel() else 0, step):
        rows, keys = slice(start, min(start + step, queries)), slice(0, length)
        if is_quick and spans:
            keys = finite_keys(_part(spans[0], rows, slice(None)))
        hidden = None
        if causal:
            keys = slice(keys.start, max(keys.start + 1, min(keys.stop, rows.stop)) if length else 0)
            positions = torch.arange(max(rows.stop, keys.stop), device=q.device)
            hidden = positions[keys] > positions[rows, None]
        parts = [_part(each, rows, keys) for each in operands]
        given = (q[:, :, rows], k[:, :, keys], v[:, :, keys], parts, score, hidden, zero_empty_rows)
        mixed = by_sdpa(*given) if is_quick and not sinks else None
        if mixed is None:
            mixed = _by_softmax(*given, [_part(each, rows, keys) for each in sinks])
        result[:, :, rows] = mixed
    return [result] if cache == "none" else [result, k, v]


def _fake(q: Tensor, k: Tensor, v: Tensor, *settings: object) -> list[Tensor]:
    *_, past, cache, _, _, _ = settings
    assert isinstance(past, list)
    results = [_empty_result(q, v)]
    for number, new in enumerate([] if cache == "none" else [k, v]):
        length = new.shape[2] + (past[number].shape[2] if past else 0)
        shape = (*new.shape[:2], length, new.shape[3])
        grown = cache == "grow"
        results.append(
            new.new_empty_strided(shape, growing_strides(shape)) if grown else new.new_empty(shape)
        )
    return results


attention = define_operator(
    "attention(Tensor q, Tensor k, Tensor v, Tensor[] operands, str score, bool causal, bool zero_empty_rows,"
    " Tensor[] q_tables, Tensor[] k_tables, int rotary_width, bool interleaved, Tensor[] past, str cache,"
    " Tensor[] sinks, Tensor[] spans, str open_score) -> Tensor[]",
    reference,
    _fake,
    on_cpu=functools.partial(reference, is_quick=True),
)
