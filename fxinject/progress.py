"""Shows what a long compile is doing, in a terminal or a notebook."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

from tqdm import tqdm

_QUIET_SECONDS = 1.0
_TICK_SECONDS = 0.25


class _Stages(threading.local):
    def __init__(self) -> None:
        self.names: list[str] = []


_stages = _Stages()


def _is_watched() -> bool:
    return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())


def _show(names: list[str], done: threading.Event) -> None:
    started = time.monotonic()
    if done.wait(_QUIET_SECONDS):
        return
    with tqdm(bar_format="{desc}", leave=False) as line:
        while not done.is_set():
            line.set_description_str(f"fxinject: {names[-1]} [{time.monotonic() - started:.0f} s]")
            done.wait(_TICK_SECONDS)


@contextlib.contextmanager
def stage(name: str) -> Iterator[None]:
    """The outermost stage shows one line, which names the innermost and goes away at the end."""
    names, done = _stages.names, threading.Event()
    names.append(name)
    shower = threading.Thread(target=_show, args=(names, done)) if len(names) == 1 and _is_watched() else None
    try:
        if shower:
            shower.start()
        yield
    finally:
        done.set()
        if shower:
            shower.join()
        names.pop()
