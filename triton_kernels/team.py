"""The ranks that share a model, and the ways in which they reach each other."""

import atexit
import contextlib
import logging
import socket
import threading
import time
import zlib
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..torch_internals import symmetric_buffer, symmetric_peers
from .mailboxes import BUFFER_BYTES, Mailboxes

log = logging.getLogger(__name__)

TEAMS: dict[str, "Team"] = {}
"""A graph holds only text, so its collectives find their team by name."""


class Team:
    """All ranks of the group must make it at the same point."""

    def __init__(self, group: Any, timeout: timedelta) -> None:
        self.group, self.rank, self.size = group, group.rank(), group.size()
        self.name = f"team{len(TEAMS)}"
        self.lock = threading.RLock()
        self.uses_nccl = "nccl" in dist.get_backend_config(group)
        self.recorded_messages = 0
        """How many NCCL calls CUDA graphs have taken in."""
        self.calls, self.is_in_call, self._is_broken = 0, False, False
        self.at_end_of_call = contextlib.ExitStack()
        self._timeout = timeout
        self._mailboxes: dict[torch.device, Mailboxes | None] = {}
        TEAMS[self.name] = self
        with self._reaching_others():
            self._hosts = self._connect_hosts()
        atexit.register(self._let_go)

    def __repr__(self) -> str:
        return f"{self.name}, rank {self.rank} of {self.size}"

    def _connect_hosts(self) -> Any:
        """A channel of its own never pairs with a graph's collective, and notices a dead rank at once."""
        store = dist.PrefixStore("fxinject", self.group.get_group_store())
        return dist.ProcessGroupGloo(store, self.rank, self.size, self._timeout)

    def _let_go(self) -> None:
        """Ends gloo's threads. One that frees its last message while Python shuts down aborts the process."""
        del self._hosts, self.group

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        """Surrounds a call of the model. Threads take turns, or their collectives would mix."""
        with self.lock, self.at_end_of_call:
            self.at_end_of_call.callback(setattr, self, "is_in_call", self.is_in_call)
            self.calls, self.is_in_call = self.calls + 1, True
            yield

    def _lost(self) -> RuntimeError:
        self._is_broken = True
        return RuntimeError(
            f"fxinject: rank {self.rank} has lost another rank, which has died, has left a call with an"
            " exception, or has not made the same call within the process group's timeout of"
            f" {self._timeout.total_seconds():.0f} s"
        )

    @contextlib.contextmanager
    def _reaching_others(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise self._lost() from error

    def _from_all_hosts(self, message: Tensor) -> list[Tensor]:
        messages = [torch.empty_like(message) for _ in range(self.size)]
        with self._reaching_others():
            self._hosts.allgather([messages], [message]).wait()
        return messages

    def exchange(self, message: Tensor) -> list[Tensor]:
        """Each rank's `message`, a CPU tensor of one size on all of them."""
        # gloo would abort the process over a message of another size, as one from another call has.
        header = torch.tensor([self.calls, message.nbytes], device="cpu")
        if self._is_broken or not all(map(header.equal, self._from_all_hosts(header))):
            raise self._lost()
        return self._from_all_hosts(message)

    def all_say(self, number: int) -> bool:
        return all(int(each) == number for each in self.exchange(torch.tensor([number], device="cpu")))

    def _note_recording(self, x: Tensor) -> None:
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            if not self.uses_nccl:
                raise RuntimeError("the one-shot kernels cannot take a message, and gloo cannot be recorded")
            self.recorded_messages += 1

    def summed(self, x: Tensor) -> Tensor:
        self._note_recording(x)
        total = x.clone(memory_format=torch.contiguous_format)
        with self._reaching_others():
            dist.all_reduce(total, group=self.group)
        return total

    def stacked(self, x: Tensor) -> Tensor:
        """Each rank's matrix `x`, as [ranks, rows, columns]."""
        self._note_recording(x)
        result = x.new_empty((self.size, *x.shape))
        with self._reaching_others():
            dist.all_gather(list(result), x.contiguous(), group=self.group)
        return result

    def mailboxes(self, device: torch.device) -> Mailboxes | None:
        """None unless all ranks can write to each other's GPU. They set it up at their first collective."""
        if device not in self._mailboxes:
            self._mailboxes[device] = self._shared_mailboxes(device)
        return self._mailboxes[device]

    def _attempt(self, step: Any) -> Any:
        """The result of `step` if it works on all ranks, so that none waits for one that has given up."""
        try:
            result = step()
        except RuntimeError as error:
            log.info("no symmetric memory, so torch.distributed serves all messages: %s", error)
            result = None
        return result if self.all_say(result is not None) else None

    def _shared_mailboxes(self, device: torch.device) -> Mailboxes | None:
        if not self.all_say(zlib.crc32(socket.gethostname().encode())):
            return None
        buffer = self._attempt(lambda: symmetric_buffer(BUFFER_BYTES, device).zero_())
        torch.cuda.synchronize(device)  # No peer may write before that.
        peers = None if buffer is None else self._attempt(lambda: symmetric_peers(buffer, self.group))
        return peers and Mailboxes(buffer, peers, self.rank, self._timeout.total_seconds())

    def finish(self, device: torch.device | None) -> None:
        """Waits for all that this thread has queued, so that no caller gets a result that lacks a rank."""
        if device is not None and device.type == "cuda":
            self.wait_for(torch.cuda.current_stream(device).record_event())

    def wait_for(self, event: torch.cuda.Event) -> None:
        """As `synchronize`, but it raises if a collective before the event has lacked a rank."""
        deadline = time.monotonic() + self._timeout.total_seconds()
        while not event.query():
            if time.monotonic() > deadline:
                # NCCL's watchdog does not look into CUDA graphs, and its abort waits until they are deleted.
                threading.Thread(target=self.group.abort, daemon=True).start()
                raise self._lost()
            time.sleep(0)
        if any(each and each.has_given_up() for each in self._mailboxes.values()):
            raise self._lost()
