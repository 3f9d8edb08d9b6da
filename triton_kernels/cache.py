"""Memory for the keys or values that attention appends to.

A growing cache has the usual shape, [batch, heads, length, size], but lies in memory position by
position. Its strides then depend on neither its length nor its capacity, so one compiled graph serves
every step, and a longer cache is the same memory with more behind it.

Appending still behaves like `cat`. A storage remembers where its written part ends, and only a tensor
that ends there is extended in place. Any other is copied, so no tensor's values ever change.
"""

import contextlib
import contextvars
from collections.abc import Iterator

from torch import Tensor

from ..torch_internals import restrided

_LEAST_SPARE_BYTES = 128 * 1024
_EXPECTED_POSITIONS = contextvars.ContextVar("expected_positions", default=0)


@contextlib.contextmanager
def expecting(positions: int) -> Iterator[None]:
    """Caches that begin in the block get room for this many more positions."""
    token = _EXPECTED_POSITIONS.set(positions)
    try:
        yield
    finally:
        _EXPECTED_POSITIONS.reset(token)


def growing_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    batch, heads, _, size = shape
    return heads * size, size, batch * heads * size, 1


def _with_spare(size: int) -> int:
    # A share keeps the cost of growing linear; a small one keeps memory near that of an exact fit.
    return size + max(size // 32, _LEAST_SPARE_BYTES)


def make_room(past: Tensor | None, new: Tensor, grows: bool) -> tuple[Tensor, bool]:
    """A tensor to hold `cat([past, new], 2)`, and whether `past` is in it already."""
    batch, heads, length, size = new.shape
    past_length = 0 if past is None else past.shape[2]
    shape = (batch, heads, past_length + length, size)
    if not grows:
        return new.new_empty(shape), past is None
    strides = growing_strides(shape)
    position_bytes = strides[2] * new.itemsize
    if past is not None and past.stride() == strides:
        storage, offset = past.untyped_storage(), int(past.storage_offset())
        past_end = offset * new.itemsize + past_length * position_bytes
        end = past_end + length * position_bytes
        fits = end <= storage.nbytes()
        # A sliding window leaves dead positions in front, which a copy sheds.
        if getattr(storage, "written_bytes", None) == past_end and (fits or offset == 0):
            if not fits:  # Resizing frees the old memory at once, although the caller still holds `past`.
                storage.resize_(_with_spare(end))
            storage.written_bytes = end  # type: ignore[attr-defined]
            return restrided(past, shape, strides, 0), True
    end = shape[2] * position_bytes
    size = end + _EXPECTED_POSITIONS.get() * position_bytes if _EXPECTED_POSITIONS.get() else _with_spare(end)
    cache = restrided(new.new_empty(size // new.itemsize), shape, strides, 0)
    cache.untyped_storage().written_bytes = end  # type: ignore[attr-defined]
    return cache, past is None


def is_growing(tensor: Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), "written_bytes")
