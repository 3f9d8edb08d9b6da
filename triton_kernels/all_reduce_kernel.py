"""The Triton side of `fxinject::all_reduce`."""

import triton
import triton.language as tl
from torch import Tensor

from .access import load, load_operands, store
from .all_reduce import reference
from .chaining_kernel import release_next, wait_for_previous
from .mailboxes import Post
from .mailboxes_kernel import place_in_matrix, plan_swap, swap
from .plan import Plan, Slot
from .runner import is_dry_run, run
from .team import TEAMS


@triton.jit
def fxinject_all_reduce(
    x: tl.tuple,
    addends: tl.tuple,
    result: tl.tuple,
    post: tl.tuple,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    release_next(CHAINED)
    index = place_in_matrix(WIDTH)
    wait_for_previous(CHAINED)
    own = load(x, index, (WIDTH,))
    loaded = load_operands(addends, index, (WIDTH,))
    blocks = swap(own, post, RANK)
    total = blocks[0].to(tl.float32)
    for rank in tl.static_range(1, len(blocks)):
        total += blocks[rank].to(tl.float32)
    for number in tl.static_range(1, len(loaded)):
        total += loaded[number].to(tl.float32)
    store(result, index, (WIDTH,), total)


def plan_all_reduce(plan: Plan, terms: list[Slot], after: list[Slot], post: Post) -> None:
    x, *addends = terms
    plan.results = [result := plan.empty(x.shape, x.dtype)]
    height, width = x.shape
    views = {"x": x.view(height, width), "result": result.view(height, width)}
    spread = [each.broadcast(height, width) for each in addends]
    plan_swap(plan, fxinject_all_reduce, post, height, width, addends=spread, **views)


def launch(x: Tensor, addends: list[Tensor], after: list[Tensor], team: str) -> list[Tensor]:
    mailboxes = TEAMS[team].mailboxes(x.device)
    if mailboxes and mailboxes.can_send(x.shape[0], x.shape[1], x.dtype):
        return run(plan_all_reduce, ((x, *addends), after), mailboxes.post)
    return [x.new_zeros(x.shape)] if is_dry_run() else reference(x, addends, after, team)
