"""`fxinject::attention_step`: attention for one new position, with all that changes kept on the device.

A CUDA graph fixes every argument of a launch. So this operator reads from `seen` how many positions came
before, and from `place` where their keys and values lie. One recording then serves every step and cache.

    place = [address of the keys, address of the values, slots]            (int64)

Keys lie densely as [slots, batch, key_heads, size], values likewise, both 16-byte aligned and of `q`'s
dtype. Position `p` lies in slot `p % slots`. `new` is `[k, v]` for position `seen`, which the operator
rotates, writes and attends to, or is empty, as in cross-attention. The live keys are those from
`first = max(0, seen - window)` on; a `window` of 0 keeps them all. No position reaches `most_keys`, and
column `p` of an operand belongs to position `p`. Other slots and columns may hold anything.

With `origins`, as beam search gives, sequence `b` finds an earlier position `p` in row `origins[b, p]`.
The other arguments mean what they do in `attention.py`. Returns `[result]`.
"""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from . import attention, rotary
from .mixing import RESULT_ORDER
from .registry import define_operator


def _cache_at(address: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    memory = (ctypes.c_byte * (torch.Size(shape).numel() * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def reference(
    q: Tensor,
    new: list[Tensor],
    operands: list[Tensor],
    score: str,
    zero_empty_rows: bool,
    q_tables: list[Tensor],
    k_tables: list[Tensor],
    rotary_width: int,
    interleaved: bool,
    place: Tensor,
    seen: Tensor,
    origins: Tensor | None,
    window: int,
    most_keys: int,
    key_heads: int,
    value_size: int,
    sinks: Sequence[Tensor] = (),
) -> list[Tensor]:
    """For CPU tensors only."""
    (*addresses, slots), past, batch = place.tolist(), int(seen), q.shape[0]
    keys, values = (
        _cache_at(address, (slots, batch, key_heads, size), q.dtype)
        for address, size in zip(addresses, (q.shape[3], value_size), strict=True)
    )
    if new:
        k = (
            rotary.reference(new[0], k_tables[0], k_tables[1], rotary_width, interleaved)
            if k_tables
            else new[0]
        )
        keys[past % slots], values[past % slots] = k[:, :, 0], new[1][:, :, 0]
    first, stop = max(0, past - window) if window else 0, past + bool(new)
    if origins is None and stop <= slots:
        keys, values = keys[first:stop], values[first:stop]
    else:
        rows = torch.arange(batch).repeat(stop - first, 1)
        if origins is not None:
            rows[: past - first] = origins[:, first:past].T
        live = (torch.arange(first, stop)[:, None] % slots, rows)
        keys, values = keys[live], values[live]
    keys, values = keys.permute(1, 2, 0, 3), values.permute(1, 2, 0, 3)
    operands = [operand if operand.shape[3] == 1 else operand[..., first:stop] for operand in operands]
    return attention.reference(
        q,
        keys,
        values,
        operands,
        score,
        False,
        zero_empty_rows,
        q_tables,
        [],
        rotary_width,
        interleaved,
        [],
        "none",
        sinks,
    )


def _fake(q: Tensor, *settings: object) -> list[Tensor]:
    shape = (*q.shape[:3], settings[-2])
    return [torch.empty_permuted(shape, RESULT_ORDER, dtype=q.dtype, device=q.device)]  # type: ignore[arg-type]


attention_step = define_operator(
    "attention_step(Tensor q, Tensor[] new, Tensor[] operands, str score, bool zero_empty_rows,"
    " Tensor[] q_tables, Tensor[] k_tables, int rotary_width, bool interleaved, Tensor place, Tensor seen,"
    " Tensor? origins, int window, SymInt most_keys, int key_heads, int value_size, Tensor[] sinks)"
    " -> Tensor[]",
    reference,
    _fake,
)
