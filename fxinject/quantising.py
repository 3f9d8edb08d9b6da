"""Makes narrow weights, in the formats of `triton_kernels/widen.py`."""

import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from .exponent_windows import to_windows
from .rounding import to_bytes, to_nibbles
from .triton_kernels.widen import RUN, TILE_ROWS

_BYTES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
# Weights at a time, each with up to 16 bytes of temporaries. A CPU is fastest within its cache.
_CHUNK, _CPU_CHUNK = 1 << 24, 1 << 19


def _group_for(depth: int) -> int:
    return next((size for size in (128, 64) if depth % size == 0), 32)


def _slots_for(depth: int) -> int:
    """In trained models about one weight in 10,000 is an escape, but rows with heavy tails have more."""
    return 8 if depth < 1024 else max(16, 1 << (depth // 256).bit_length() - 1)


def empty_narrow(weight: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """Codes and scales for a matrix or a stack, which may be fake. Only shapes and dtypes decide theirs."""
    *stack, width, depth = weight.shape
    runs = -(-depth // RUN)
    if kind in _BYTES:
        codes = weight.new_empty(weight.shape, dtype=_BYTES[kind])
        return codes, weight.new_empty((*stack, width, 1), dtype=torch.float32)
    if kind == "int4":
        codes = weight.new_empty((*stack, -(-width // TILE_ROWS), runs, 32, 4), dtype=torch.int32)
        return codes, weight.new_empty((*stack, runs * RUN // _group_for(depth), width, 2))
    codes = weight.new_empty((*stack, width, 3, runs * RUN // 8), dtype=torch.int32)
    return codes, weight.new_empty((*stack, width, _slots_for(depth)), dtype=torch.int32)


def _padded(values: Tensor, rows: int = 1) -> Tensor:
    """With zeros, to whole runs and a multiple of `rows`."""
    more = (0, -values.shape[-1] % RUN, 0, -values.shape[-2] % rows)
    return F.pad(values, more) if any(more) else values


def _by_word(values: Tensor) -> Tensor:
    """From [..., depth] to [..., run, t, j, i, h]."""
    return values.unflatten(-1, (-1, 4, 4, 4, 2)).movedim(-2, -4)


def _words(pairs: Tensor) -> Tensor:
    """From bytes of [..., 2, 2]."""
    return pairs.contiguous().flatten(-2).view(torch.int32)[..., 0]


def _as_int4(rows: Tensor) -> tuple[Tensor, Tensor]:
    depth = rows.shape[-1]
    group = _group_for(depth)
    if rest := depth % group:  # Zeros would stretch the last group's range, so it repeats itself.
        rows = torch.cat([rows, rows[..., depth - rest :].tile(group // rest)[..., : group - rest]], -1)
    nibbles, scales = to_nibbles(rows.unflatten(-1, (-1, group)))
    nibbles = _by_word(_padded(nibbles.flatten(-2), TILE_ROWS))
    words = _words((nibbles[..., ::2, :] | nibbles[..., 1::2, :] << 4).mT)
    codes = words.unflatten(1, (-1, TILE_ROWS)).transpose(2, 3).flatten(3, 4)
    return codes, F.pad(scales, (0, 0, 0, -depth % RUN // group)).transpose(1, 2)


def _as_lossless(rows: Tensor) -> tuple[Tensor, Tensor] | None:
    if not (found := to_windows(rows.flatten(0, 1), _slots_for(rows.shape[-1]))):
        return None
    bits, table = (each.unflatten(0, rows.shape[:2]) for each in found)
    low_and_high = _padded(bits)[..., None].view(torch.uint8).unbind(-1)
    halves = [half for each in low_and_high for half in _by_word(each).split(2, -2)]
    first, second, plain, turned = (_words(half).flatten(2) for half in halves)
    return torch.stack([first, second, plain | turned << 4 | turned >> 28 & 15], 2), table


def _chunks(shape: torch.Size, limit: int) -> Iterator[tuple[slice, slice]]:
    """Of a stack: several whole matrices, or whole tiles of one's rows."""
    count, width, depth = shape
    rows = max(1, limit // (TILE_ROWS * max(depth, RUN))) * TILE_ROWS
    matrices = max(1, rows // max(width, 1))
    for matrix, row in itertools.product(range(0, count, matrices), range(0, width, rows)):
        yield slice(matrix, matrix + matrices), slice(row, row + rows)


def narrowed(weight: Tensor, kind: str, device: torch.device | None = None) -> tuple[Tensor, Tensor] | None:
    """Codes and scales on `device`. None if the lossless format cannot hold the weight."""
    weight = weight.detach()
    result = empty_narrow(weight.new_empty((), device=device).expand(weight.shape), kind)
    stack, codes, scales = (each if weight.ndim == 3 else each[None] for each in (weight, *result))
    for matrices, rows in _chunks(stack.shape, _CPU_CHUNK if codes.is_cpu else _CHUNK):
        chunk = stack[matrices, rows].to(codes.device).contiguous()
        if kind == "int4":
            tiles = slice(rows.start // TILE_ROWS, rows.stop // TILE_ROWS)
            codes[matrices, tiles], scales[matrices, :, rows] = _as_int4(chunk)
        elif parts := to_bytes(chunk, codes.dtype) if kind in _BYTES else _as_lossless(chunk):
            codes[matrices, rows], scales[matrices, rows] = parts
        else:
            return None
    return result
