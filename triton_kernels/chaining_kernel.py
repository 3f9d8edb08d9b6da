"""The kernels' side of `chaining.py`.

A kernel takes part by having a `CHAINED: tl.constexpr` parameter, which `Plan.launch` fills in. It calls
`release_next`, usually first. It may read what `chained_launches` allows, and calls `wait_for_previous`
before it reads anything else or writes at all.

Every program must wait, even an idle one, since the next kernel waits only for this one. A kernel without
the parameter is launched in the ordinary way, and may stand anywhere in a chain.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .access import locate


@triton.jit
def release_next(CHAINED: tl.constexpr) -> None:
    if CHAINED:
        gdc_launch_dependents()


@triton.jit
def wait_for_previous(CHAINED: tl.constexpr) -> None:
    """Keep this out of loops: Triton's pipeliner would move loads above it."""
    if CHAINED:
        gdc_wait()


@triton.jit
def prefetch(view: tl.tuple, index: tl.tuple, limits: tl.tuple) -> None:
    """Asks L2 for the lines that hold these elements. L2 is coherent, so this is safe on any tensor."""
    pointer, inside = locate(view, index, limits)
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }",
        "=r,l,r",
        [pointer.to(tl.int64), inside.to(tl.int32)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )
