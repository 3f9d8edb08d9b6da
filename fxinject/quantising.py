"""Makes narrow weights, in the formats of `triton_kernels/widen.py`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .triton_kernels.widen import RUN, TILE_ROWS

_BYTES = {"int8": (torch.int8, 127.0), "fp8": (torch.float8_e4m3fn, 448.0)}


def _group_for(depth: int) -> int:
    return next((size for size in (128, 64) if depth % size == 0), 32)


def _slots_for(depth: int) -> int:
    return max(16, 1 << (depth // 256).bit_length() - 1) if depth >= 256 else 8


def empty_narrow(weight: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """Codes and scales for a matrix or a stack, which may be fake. Only shapes and dtypes decide theirs."""
    *stack, width, depth = weight.shape
    runs = -(-depth // RUN)
    if kind in _BYTES:
        codes = weight.new_empty(weight.shape, dtype=_BYTES[kind][0])
        return codes, weight.new_empty((*stack, width, 1), dtype=torch.float32)
    if kind == "int4":
        codes = weight.new_empty((*stack, -(-width // TILE_ROWS), runs, 32, 4), dtype=torch.int32)
        return codes, weight.new_empty((*stack, runs * RUN // _group_for(depth), width, 2))
    codes = weight.new_empty((*stack, width, 3, runs * RUN // 8), dtype=torch.int32)
    return codes, weight.new_empty((*stack, width, _slots_for(depth)), dtype=torch.int32)


def _by_word(values: Tensor) -> Tensor:
    """From [rows, depth] to [rows, words, i, h]."""
    return values.unflatten(1, (-1, 4, 4, 4, 2)).movedim(-2, -4).flatten(1, 3)


def _as_bytes(rows: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    dtype, largest = _BYTES[kind]
    scales = (rows.float().abs().amax(1, keepdim=True) / largest).clamp(min=torch.finfo().tiny)
    codes = (rows.float() / scales).clamp(-largest, largest)
    return (codes.round() if kind == "int8" else codes).to(dtype), scales


def _as_int4(rows: Tensor) -> tuple[Tensor, Tensor]:
    width, depth = rows.shape
    padded = F.pad(rows.float()[None], (0, -depth % RUN, 0, -width % TILE_ROWS), "replicate")[0]
    groups = padded.unflatten(1, (-1, _group_for(depth)))
    low, high = groups.aminmax(dim=2, keepdim=True)
    scale = ((high - low) / 15).to(rows.dtype)
    zero = (low + 8 * scale.float()).to(rows.dtype)
    nibbles = ((groups - zero) / scale).nan_to_num(0).round().clamp(-8, 7).int() + 8
    shifts = 4 * torch.arange(8, dtype=torch.int32, device=rows.device).view(2, 4).T
    words = (_by_word(nibbles.flatten(1)) << shifts).sum((2, 3), dtype=torch.int32)
    codes = words.view(-1, TILE_ROWS, words.shape[1] // 16, 4, 4).transpose(1, 2).flatten(2, 3)
    return codes.contiguous(), torch.cat([scale, zero], 2)[:width].transpose(0, 1).contiguous()


def _as_lossless(rows: Tensor) -> tuple[Tensor, Tensor] | None:
    depth, slots = rows.shape[1], _slots_for(rows.shape[1])
    bits = F.pad(rows, (0, -depth % RUN)).view(torch.int16).int()
    exponents = bits >> 7 & 0xFF
    shift = (exponents.amax(1, keepdim=True) - 15).clamp(0, 127)
    is_zero = bits & 0x7FFF == 0
    is_held = (exponents > shift) & (exponents <= shift + 15)
    is_escape = ~(is_held | is_zero)
    if is_escape.sum(1).max() >= slots:
        return None
    tiny = _by_word(torch.where(is_held, bits - (shift << 7), bits * is_zero)).flatten(2).unflatten(2, (2, 4))
    low, high = (each.to(torch.uint8).contiguous().view(torch.int32)[..., 0] for each in (tiny, tiny >> 8))
    nibbles = high[..., 0] | high[..., 1] << 4 | high[..., 1] >> 28 & 15
    table = bits.new_zeros(len(rows), slots)
    table[:, :1] = shift + 7 << 23
    row, place = is_escape.nonzero(as_tuple=True)
    table[row, is_escape.cumsum(1)[row, place]] = bits[row, place] << 16 | place.int()
    return torch.stack([low[..., 0], low[..., 1], nibbles], 1), table


def narrowed(weight: Tensor, kind: str, device: torch.device | None = None) -> tuple[Tensor, Tensor] | None:
    """Codes and scales on `device`. None if a row has more escapes than slots."""
    weight = weight.detach().to(device)
    if weight.ndim == 3:
        parts = [narrowed(each, kind) for each in weight]
        return None if None in parts else tuple(map(torch.stack, zip(*parts, strict=True)))
    weight = weight.contiguous()
    return (
        _as_bytes(weight, kind)
        if kind in _BYTES
        else _as_int4(weight)
        if kind == "int4"
        else _as_lossless(weight)
    )
