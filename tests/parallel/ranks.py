"""Real ranks for the tests: processes that stay up, and run one function after another together."""

import faulthandler
import importlib
import multiprocessing
import os
import socket
import sys
import tempfile
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

_MESHES = {}
_HANG_S = 400
_NO_CARD = {"CUDA_VISIBLE_DEVICES": ""}
_MAY_SHARE_A_CARD = {"TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1"}
# NCCL refuses two ranks on one card unless it takes them for two hosts.
_TWO_HOSTS = {"NCCL_HOSTID": "rank{rank}", "NCCL_IB_DISABLE": "1"}
ENGINES = {
    "one-shot and gloo": {"backend": "gloo", "environment": _MAY_SHARE_A_CARD},
    "one-shot and NCCL": {"backend": "nccl", "environment": _MAY_SHARE_A_CARD | _TWO_HOSTS},
    "NCCL": {"backend": "nccl", "environment": _TWO_HOSTS, "is_one_node": False},
}


def _join(rank, started, size, folder, backend, patience_s, environment, is_one_node):
    """`environment` may speak of `{rank}`."""
    os.environ.update({name: text.format(rank=rank) for name, text in environment.items()})
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    import fxinject.parallel.joining
    import fxinject.store

    fxinject.store.cache_folder = lambda: None
    if torch.cuda.is_available():
        fxinject.parallel.joining.own_gpu()
    if not is_one_node:
        socket.gethostname = lambda: f"host{rank}"
    importlib.import_module("tests.models")
    started.wait()  # On a busy machine, imports alone put ranks further apart than a short timeout.
    timeout = timedelta(seconds=patience_s)
    dist.init_process_group(backend, f"file://{folder}/store", timeout, size, rank)
    for fewer in range(2, size):
        group = dist.new_group(list(range(fewer)), timeout)
        _MESHES[fewer] = DeviceMesh.from_group(group, "cpu") if rank < fewer else None
    _MESHES[size] = True


def _call(function, arguments):
    torch.manual_seed(0)
    faulthandler.dump_traceback_later(_HANG_S, exit=True, file=sys.__stderr__)
    try:
        return function(**arguments)
    finally:
        faulthandler.cancel_dump_traceback_later()


class Ranks:
    def __init__(self, size, backend="gloo", patience_s=240, environment=_NO_CARD, is_one_node=True):
        self._folder = tempfile.TemporaryDirectory()
        context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
        context.set_forkserver_preload(["fxinject.backend", "transformers.modeling_utils"])
        settings = (
            context.Barrier(size, timeout=_HANG_S),
            size,
            self._folder.name,
            backend,
            patience_s,
            environment,
            is_one_node,
        )
        self._pools = [ProcessPoolExecutor(1, context, _join, (rank, *settings)) for rank in range(size)]
        self._ids = [each.result() for each in [pool.submit(os.getpid) for pool in self._pools]]
        self.is_closed = False

    def start(self, count, function, /, **arguments):
        return [pool.submit(_call, function, arguments) for pool in self._pools[:count]]

    def run(self, count, function, /, **arguments):
        """A failure may leave ranks waiting for each other, so it closes them all."""
        calls = self.start(count, function, **arguments)
        for call in wait(calls, return_when=FIRST_EXCEPTION).done:
            if call.exception():
                self.close()
                call.result()
        return [call.result() for call in calls]

    def close(self):
        for child in multiprocessing.active_children():
            if child.pid in self._ids:
                child.kill()
        for pool in self._pools:
            pool.shutdown()
        self.is_closed = True


def sharded(model, ranks, **options):
    """Compiles for the first so many of the ranks."""
    return torch.compile(model, backend="fxinject", options={"tensor_parallel": _MESHES[ranks], **options})


def setting_for(ranks):
    return _MESHES[ranks]
