"""The Triton side of `fxinject::all_gather`. It serves ranks whose columns lie side by side, as logits do."""

from itertools import accumulate

import triton
import triton.language as tl
from torch import Tensor

from .access import load, store
from .all_gather import fake, in_threes, reference
from .chaining_kernel import release_next, wait_for_previous
from .mailboxes import Post
from .mailboxes_kernel import place_in_matrix, plan_swap, swap
from .plan import Plan, Slot
from .runner import is_dry_run, run
from .team import TEAMS


@triton.jit
def fxinject_all_gather(
    x: tl.tuple,
    result: tl.tuple,
    edges: tl.tuple,
    post: tl.tuple,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    OWN_WIDTH: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    release_next(CHAINED)
    row, columns = place_in_matrix(WIDTH)
    wait_for_previous(CHAINED)
    blocks = swap(load(x, (row, columns), (OWN_WIDTH,)), post, RANK)
    for rank in tl.static_range(len(blocks)):
        store(result, (row, edges[rank] + columns), (edges[rank + 1],), blocks[rank])


def plan_all_gather(
    plan: Plan, own: list[Slot], after: list[Slot], post: Post, edges: tuple[int, ...], widest: int
) -> None:
    (x,) = own
    height, width = x.shape
    plan.results = [result := plan.empty((height, edges[-1]), x.dtype)]
    views = {"x": x.view(*x.shape), "result": result.view(*result.shape)}
    plan_swap(plan, fxinject_all_gather, post, height, widest, OWN_WIDTH=width, edges=edges, **views)


def launch(x: Tensor, pieces: list[int], widest: int, after: list[Tensor], team: str) -> list[Tensor]:
    mailboxes = TEAMS[team].mailboxes(x.device)
    side_by_side = [each[:2] for each in in_threes(pieces)] == [(rank, 0) for rank in range(TEAMS[team].size)]
    if mailboxes and side_by_side and mailboxes.can_send(x.shape[0], widest, x.dtype):
        edges = tuple(accumulate(pieces[2::3], initial=0))
        return run(plan_all_gather, ((x,), after), mailboxes.post, edges, widest)
    return [fake(x, pieces)[0].zero_()] if is_dry_run() else reference(x, pieces, widest, after, team)
