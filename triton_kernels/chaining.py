"""Lets a kernel start, and ask for its weights, while the one before it is still running."""

import contextlib
import threading
from collections.abc import Iterator


class _Mode(threading.local):
    chained = False


mode = _Mode()


@contextlib.contextmanager
def chained_launches(enabled: bool = True) -> Iterator[None]:
    """Launches in the block use programmatic dependent launch where the card has it.

    The caller promises that nothing writes what kernels read early until all of them have finished: the
    weights, biases and norm operands of `linear`, and the `place`, `seen`, `origins` and earlier positions
    of `attention_step`. That holds within one decode step whose weights are the model's own tensors.
    """
    before, mode.chained = mode.chained, enabled
    try:
        yield
    finally:
        mode.chained = before
