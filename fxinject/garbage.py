"""A pause in Python's garbage collection."""

import contextlib
import gc
import threading
from collections.abc import Iterator

_LOCK = threading.RLock()
_WAS_ON: list[bool] = []
"""An entry for each pause in any thread. The first says how things stood before them all."""


@contextlib.contextmanager
def no_collection() -> Iterator[None]:
    with _LOCK:
        _WAS_ON.append(gc.isenabled())
        gc.disable()
    try:
        yield
    finally:
        with _LOCK:
            if _WAS_ON.pop() and not _WAS_ON:
                gc.enable()
