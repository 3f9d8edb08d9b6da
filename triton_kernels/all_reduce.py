"""`fxinject::all_reduce`: the sum of a matrix over the ranks, with what is added only once.

    result = sum(x on each rank of the team) + sum(addends)

Addends, such as a bias and a residual, broadcast to `x` and are the same on all ranks. `after` is not read:
it holds the previous collective's result, so that no scheduler can put two in another order on one rank.
Every rank gets the same bits. Returns `[result]`.
"""

from torch import Tensor

from .registry import define_operator
from .team import TEAMS


def reference(x: Tensor, addends: list[Tensor], after: list[Tensor], team: str) -> list[Tensor]:
    total = TEAMS[team].summed(x)
    for addend in addends:
        total += addend
    return [total]


def _fake(x: Tensor, *others: object) -> list[Tensor]:
    return [x.new_empty(x.shape)]


all_reduce = define_operator(
    "all_reduce(Tensor x, Tensor[] addends, Tensor[] after, str team) -> Tensor[]", reference, _fake
)
