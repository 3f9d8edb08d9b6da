"""Worker processes. Imports nothing heavy, so that they can start while the parent still imports PyTorch."""

import contextlib
import multiprocessing
import os
import pkgutil
import time
import traceback
from collections import deque
from collections.abc import Iterable, Iterator
from multiprocessing import forkserver
from multiprocessing.connection import Connection, wait
from typing import Any
from unittest import mock

_PRELOADED = (
    "benchmarks.bench",
    "benchmarks.forward.bench",
    "benchmarks.kernels.bench",
    "benchmarks.narrow.bench",
    "transformers.modeling_utils",
    "transformers.pipelines",
    "torch._inductor.compile_fx",
    "fxinject.backend",
)


def start_fork_server() -> None:
    """It imports everything once for all workers, which it can only fork while it has not touched CUDA."""
    multiprocessing.set_forkserver_preload(list(_PRELOADED))
    with mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):
        forkserver.ensure_running()


def _serve(parent: Connection, kind: str) -> None:
    bench = pkgutil.resolve_name(kind)()
    with contextlib.suppress(EOFError):
        while True:
            method, arguments = parent.recv()
            try:
                reply = getattr(bench, method)(*arguments)
            except Exception:
                traceback.print_exc(-8)
                reply = None
            parent.send(reply)


class Worker:
    """A process that holds a `Tenant` of the named kind, and calls its methods in the order asked."""

    def __init__(self, method: str, kind: str = "benchmarks.bench:Bench", **environment: str) -> None:
        context: Any = multiprocessing.get_context(method)
        self.pipe, theirs = context.Pipe()
        self.awaited: deque[Any] = deque()
        self._process = context.Process(target=_serve, args=(theirs, kind))
        with mock.patch.dict(os.environ, environment):
            self._process.start()
        theirs.close()  # So that a worker that dies ends the wait for it.

    def ask(self, tag: Any, method: str, *arguments: Any) -> None:
        """`replies` gives the answer under this tag."""
        self.awaited.append(tag)
        with contextlib.suppress(OSError):
            self.pipe.send((method, arguments))

    def stop(self, patience: float = 0) -> None:
        self.pipe.close()
        self._process.join(patience)
        self._process.kill()
        self._process.join()


def replies(workers: Iterable[Worker], patience: float) -> Iterator[tuple[Any, Any]]:
    """Tags and answers as they come. An answer is None after a failure. Late workers are stopped."""
    workers, deadline = list(workers), time.monotonic() + patience
    while busy := [each for each in workers if each.awaited]:
        has_stopped = any(each.pipe.closed for each in busy)
        ready = [] if has_stopped else wait([each.pipe for each in busy], max(0, deadline - time.monotonic()))
        for worker in busy:
            if worker.pipe in ready or worker.pipe.closed:
                try:
                    reply = worker.pipe.recv()
                except (EOFError, OSError):
                    reply = None
                yield worker.awaited.popleft(), reply
            elif not (ready or has_stopped):
                worker.stop()
