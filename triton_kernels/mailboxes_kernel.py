"""The one-shot exchange: a program writes its block to every rank, then waits for every rank's block.

Pushing costs one trip over the link, where pulling would cost a signal and a round trip. Rounds are counted
on the device, so a CUDA graph can replay them. Two sets of blocks suffice: a rank can start round n + 2 only
with every other's flag for n + 1, which each raises after it has read round n.
"""

from typing import Any

import triton
import triton.language as tl

from . import mailboxes
from .access import INTERPRETED
from .plan import Plan
from .tiles import ceil_div

BLOCK = tl.constexpr(mailboxes.BLOCK)
_BLOCKS = tl.constexpr(mailboxes.BLOCKS)
_BLOCK_BYTES = tl.constexpr(mailboxes.BLOCK_BYTES)
_FLAG_BYTES = tl.constexpr(mailboxes.FLAG_BYTES)
_part_bytes = triton.constexpr_function(mailboxes.part_bytes)

# In PTX, since threads read the clock at different times and so must be free to leave the loop apart.
_SPIN = tl.constexpr(
    """{
    .reg .pred p; .reg .s64 word, deadline;
    mov.u64 deadline, %globaltimer; add.s64 deadline, deadline, $4; mov.b32 $0, 0;
    AGAIN: ld.acquire.sys.global.s64 word, [$1]; setp.ge.s64 p, word, $2; @p bra DONE;
    mov.u64 word, %globaltimer; setp.lt.s64 p, word, deadline;
    ld.volatile.global.s64 word, [$3]; setp.eq.and.s64 p, word, 0, p; @p bra AGAIN;
    mov.b32 $0, 1;
    DONE:
    }"""
)


@triton.jit
def _as_pointer(address: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return address.to(tl.int64).to(tl.pointer_type(DTYPE))


@triton.jit
def _block_at(address: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    pointers = _as_pointer(address, DTYPE) + tl.arange(0, BLOCK)
    return tl.multiple_of(pointers, 16)


@triton.jit
def _await_flags(flags: tl.tensor, turn: tl.tensor, patience: tl.tuple) -> None:
    if INTERPRETED:  # Nothing runs beside an interpreted kernel.
        gave_up = tl.load(_as_pointer(flags, tl.int64)) < turn
    else:
        given = [flags, turn, patience[1].to(tl.int64), patience[0].to(tl.int64)]
        gave_up = tl.inline_asm_elementwise(_SPIN, "=&r,l,l,l,l", given, tl.int32, False, 1) != 0
    for number in tl.static_range(1, 3):
        tl.store(_as_pointer(patience[number], tl.int64) + tl.zeros(flags.shape, tl.int32), 1, gave_up)


@triton.jit
def place_in_matrix(WIDTH: tl.constexpr) -> tl.tuple:
    """The row and the columns of this program's block."""
    pieces: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    return tl.program_id(0) // pieces, tl.program_id(0) % pieces * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def swap(block: tl.tensor, post: tl.tuple, RANK: tl.constexpr) -> tl.tuple:
    """Every rank's `block`, in the order of the ranks."""
    buffers, turns, patience = post
    RANKS: tl.constexpr = len(buffers)
    PART: tl.constexpr = _part_bytes(RANKS)
    program = tl.program_id(0).to(tl.int64)
    counter = _as_pointer(turns, tl.int64) + program
    turn = tl.load(counter) + 1
    offset = _BLOCKS // RANKS * _FLAG_BYTES + (2 * program + turn % 2) * _BLOCK_BYTES
    ranks = tl.minimum(tl.arange(0, triton.next_power_of_2(RANKS)), RANKS - 1).to(tl.int64)
    theirs = tl.zeros(ranks.shape, tl.int64)
    for rank in tl.static_range(RANKS):
        tl.store(_block_at(buffers[rank] + RANK * PART + offset, block.dtype), block)
        theirs = tl.where(ranks == rank, buffers[rank], theirs)

    tl.debug_barrier()  # A flag vouches for all threads' stores.
    flags = _as_pointer(theirs + RANK * PART + program * _FLAG_BYTES, tl.int64)
    tl.atomic_xchg(flags, turn, sem="release", scope="sys")
    _await_flags(buffers[RANK] + ranks * PART + program * _FLAG_BYTES, turn, patience)
    tl.debug_barrier()
    tl.store(counter, turn)

    received: tl.tuple = ()
    for rank in tl.static_range(RANKS):
        inbox = _block_at(buffers[RANK] + rank * PART + offset, block.dtype)
        received = received + (tl.load(inbox, cache_modifier=".cg"),)  # noqa: RUF005 (no starred expressions)
    return received


def plan_swap(
    plan: Plan, kernel: Any, post: mailboxes.Post, height: int, width: int, **arguments: Any
) -> None:
    programs = height * ceil_div(width, mailboxes.BLOCK)
    plan.launch(kernel, programs, 4, post=post[1:], RANK=post.rank, WIDTH=width, **arguments)
