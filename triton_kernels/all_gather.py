"""`fxinject::all_gather`: a whole matrix from the columns that the ranks hold.

`pieces` lists, from left to right, where the result's columns come from. A piece is three numbers: a rank,
the first column in that rank's `x`, and a count. `widest` is the most columns that any rank's `x` has. For
`after`, see `all_reduce.py`. Returns `[result]`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .registry import define_operator
from .team import TEAMS


def in_threes(pieces: list[int]) -> tuple[tuple[int, int, int], ...]:
    return tuple(zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True))


def reference(x: Tensor, pieces: list[int], widest: int, after: list[Tensor], team: str) -> list[Tensor]:
    padded = x if x.shape[1] == widest else F.pad(x, (0, widest - x.shape[1]))
    held = TEAMS[team].stacked(padded)
    return [torch.cat([held[rank].narrow(1, first, count) for rank, first, count in in_threes(pieces)], 1)]


def fake(x: Tensor, pieces: list[int], *others: object) -> list[Tensor]:
    return [x.new_empty((x.shape[0], sum(pieces[2::3])))]


all_gather = define_operator(
    "all_gather(Tensor x, int[] pieces, int widest, Tensor[] after, str team) -> Tensor[]", reference, fake
)
