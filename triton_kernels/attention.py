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
from collections.abc import Sequence

from torch import Tensor

from . import rotary
from .cache import growing_strides, make_room
from .mixing import empty_result, mix, mix_on_cpu
from .registry import define_operator

LARGEST_HEAD = 512


def _appended(past: Tensor | None, new: Tensor, grows: bool) -> Tensor:
    cache, holds_past = make_room(past, new, grows)
    past_length = cache.shape[2] - new.shape[2]
    if past is not None and not holds_past:
        cache[:, :, :past_length] = past
    cache[:, :, past_length:] = new
    return cache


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
    if q_tables:
        q = rotary.reference(q, q_tables[0], q_tables[1], rotary_width, interleaved)
    if k_tables:
        k = rotary.reference(k, k_tables[0], k_tables[1], rotary_width, interleaved)
    if cache != "none":
        k = _appended(past[0] if past else None, k, cache == "grow")
        v = _appended(past[1] if past else None, v, cache == "grow")

    given = (q, k, v, operands, score, causal, zero_empty_rows, sinks)
    result = mix_on_cpu(*given, spans, open_score) if is_quick else mix(*given)
    return [result] if cache == "none" else [result, k, v]


def _fake(q: Tensor, k: Tensor, v: Tensor, *settings: object) -> list[Tensor]:
    *_, past, cache, _, _, _ = settings
    assert isinstance(past, list)
    results = [empty_result(q, v)]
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
