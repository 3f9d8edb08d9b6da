"""`fxinject::widen`: the matrix that a narrow weight stands for, or some of its rows.

A narrow weight of [width, depth] is `codes` and `scales`. A stack of them has one more axis in front of both.
The first three formats are torchao's, so its tensors are read where they lie.

    format    codes                                     scales                    weight
    int8      int8 [width, depth]                       float [width, 1]          code * scale
    fp8       float8_e4m3fn [width, depth]              float [width, 1]          code * scale
    int4      int32 [width / 8, depth / 128, 32, 4]     float [groups, width, 2]  (code - 8) * scale + zero
    lossless  int32 [width, 3, depth / 8]               int32 [width, slots]      code * scale + escape

Packed codes are padded to whole *runs* of 128, and int4's to 8 rows. The groups share out the padded depth.
A row's run is 16 words. Word `4 * t + j` holds the weights at `32 * j + 8 * i + 2 * t + h`, for `i` below 4
and `h` below 2, which are those that one thread gives a tensor core. int4 has them in nibble `i + 4 * h`.

A lossless code is a bfloat16 with four bits of exponent, times 2**120. Its low byte is byte `2 * (i % 2) + h`
of plane `i // 2`. The same byte of plane 2 has its high byte under the mask 0x87, after the word is rotated
right by `4 * (i // 2)`. A row's first slot is its scale's float32. The others are *escapes*: a weight that no
code holds in the high half, and its place in the low half. Its code is zero. Unused slots are zero, and last.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .registry import define_operator

RUN = 128
TILE_ROWS = 8
FORMATS = ("int8", "fp8", "int4", "lossless")


def format_of(codes: Any, scales: Any) -> str:
    if codes.dtype == torch.int32:
        return "lossless" if scales.dtype == torch.int32 else "int4"
    return {torch.int8: "int8", torch.float8_e4m3fn: "fp8"}[codes.dtype]


def group_size(codes: Any, scales: Any) -> int:
    return codes.shape[-3] * RUN // scales.shape[-3]


def _in_order(pieces: Tensor) -> Tensor:
    """From [..., words, i, h] to [..., depth]."""
    return pieces.unflatten(-3, (-1, 4, 4)).movedim(-4, -2).flatten(-5)


def _int4(codes: Tensor, scales: Tensor, rows: Tensor) -> Tensor:
    words = codes.unflatten(2, (TILE_ROWS, 4))[rows // TILE_ROWS, :, rows % TILE_ROWS].flatten(1)
    shifts = 4 * torch.arange(8, dtype=torch.int32, device=codes.device).view(2, 4).T
    nibbles = _in_order(words[..., None, None] >> shifts & 15).unflatten(1, (len(scales), -1))
    scale, zero = scales[:, rows].float().permute(2, 1, 0)[..., None]
    return ((nibbles - 8) * scale + zero).flatten(1)


def _lossless(codes: Tensor, scales: Tensor) -> Tensor:
    first, second, nibbles = codes.unbind(1)
    low = torch.stack([first, second], -1).view(torch.uint8)
    high = torch.stack([nibbles, nibbles >> 4 & 0x0FFFFFFF | nibbles << 28], -1).view(torch.uint8) & 0x87
    tiny = _in_order(torch.stack([low, high], -1).view(torch.bfloat16).view(*first.shape, 4, 2))
    weight = tiny.float() * 2.0**120 * scales[:, :1].view(torch.float32)
    rows, slots = scales[:, 1:].nonzero(as_tuple=True)
    escapes = scales[rows, 1 + slots]
    weight[rows, escapes & 0xFFFF] = (escapes & -0x10000).view(torch.float32)
    return weight


def widened(
    codes: Tensor, scales: Tensor, depth: int, dtype: torch.dtype, rows: Tensor | None = None
) -> Tensor:
    kind = format_of(codes, scales)
    if scales.ndim > 2 + (kind == "int4"):
        return torch.stack([widened(*each, depth, dtype) for each in zip(codes, scales, strict=True)])
    if kind == "int4":
        rows = torch.arange(scales.shape[1], device=codes.device) if rows is None else rows
        return _int4(codes, scales, rows)[:, :depth].to(dtype).contiguous()
    if rows is not None:
        codes, scales = codes.view(torch.uint8)[rows].view(codes.dtype), scales[rows]
    weight = _lossless(codes, scales) if kind == "lossless" else codes.float() * scales.float()
    return weight[:, :depth].to(dtype).contiguous()


def all_widened(weights: Sequence[Tensor], scales: Sequence[Tensor], depth: int, dtype: Any) -> list[Tensor]:
    """An operator's weights, which are narrow if it has `scales`."""
    return [widened(*each, depth, dtype) for each in zip(weights, scales, strict=False)] or list(weights)


def reference(
    codes: Tensor, scales: Tensor, rows: Tensor | None, depth: int, dtype: torch.dtype
) -> list[Tensor]:
    """`rows` has one axis, and must be in range. A stack takes none."""
    return [widened(codes, scales, depth, dtype, rows)]


def _fake(codes: Tensor, scales: Tensor, rows: Tensor | None, depth: int, dtype: torch.dtype) -> list[Tensor]:
    stack = scales.shape[: -3 if format_of(codes, scales) == "int4" else -2]
    return [
        codes.new_empty((*stack, scales.shape[-2] if rows is None else rows.shape[0], depth), dtype=dtype)
    ]


widen = define_operator(
    "widen(Tensor codes, Tensor scales, Tensor? rows, int depth, ScalarType dtype) -> Tensor[]",
    reference,
    _fake,
)
