"""Memory in which the ranks of one node leave blocks for each other; see `mailboxes_kernel.py`.

Each rank's buffer has an equal part for every sender: a flag for each block, then two rounds of blocks.
"""

from typing import NamedTuple

import torch
from torch import Tensor

BLOCK = 1024
"""Elements that one program sends. Each has four bytes of room, so that all dtypes share one layout."""
BLOCKS = 2048
"""Of all senders together. Every rank receives every other's data, so past this NCCL's rings move less."""
BLOCK_BYTES = 4 * BLOCK
FLAG_BYTES = 16
BUFFER_BYTES = BLOCKS * (FLAG_BYTES + 2 * BLOCK_BYTES)

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def part_bytes(ranks: int) -> int:
    return BLOCKS // ranks * (FLAG_BYTES + 2 * BLOCK_BYTES)


class Post(NamedTuple):
    """All that a launch needs to know. Loading any of it would add to the latency."""

    rank: int
    buffers: tuple[int, ...]
    """Where this process sees each rank's."""
    turns: int
    """The address of each block's count of rounds."""
    patience: tuple[int, int, int]
    """Nanoseconds to wait, and the addresses of a flag for giving up, on the device and on the host."""


class Mailboxes:
    def __init__(self, buffer: Tensor, addresses: list[int], rank: int, patience_s: float) -> None:
        """This rank's `buffer` must hold zeros."""
        private = torch.zeros(BLOCKS + 2, dtype=torch.int64, device=buffer.device)
        gave_up = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=buffer.is_cuda)
        self._memory, self._gave_up = (buffer, private), gave_up.numpy()
        patience = (int(patience_s * 1e9), private[BLOCKS:].data_ptr(), gave_up.data_ptr())
        self.post = Post(rank, tuple(addresses), private.data_ptr(), patience)

    def can_send(self, rows: int, width: int, dtype: torch.dtype) -> bool:
        return dtype in _DTYPES and 0 < rows * -(-width // BLOCK) <= BLOCKS // len(self.post.buffers)

    def has_given_up(self) -> bool:
        """Whether a kernel has stopped waiting for a rank. Its result, and every later one, means nothing."""
        return bool(self._gave_up[0])
