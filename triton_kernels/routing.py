"""`fxinject::routing`: chooses each token's experts, and the share that each has in its result.

    logits = float32(x) @ float32(weight).T              (x itself without a weight)
    scores = softmax(logits), sigmoid(logits) or logits, as `scoring` says
    merits = scores + bias
    ids    = the places of a row's `choices` largest merits
    chosen = scores[ids] with a bias, and otherwise merits[ids]
    shares = formula(chosen, sum(chosen))

The scoring "late softmax" takes the softmax of `chosen`. `groups` is empty or `[count, kept, leaders]`: the
experts then form `count` groups, each worth the sum of its one or two `leaders`' merits, and outside the best
`kept` groups all merits are `fill`. Returns `[shares, ids]`.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .formula import evaluate, widened
from .registry import define_operator


def reference(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    scoring: str,
    groups: list[int],
    fill: str,
    choices: int,
    formula: str,
    dtype: torch.dtype,
) -> list[Tensor]:
    scores = widened(x) if weight is None else F.linear(widened(x), widened(weight))
    if scoring in ("softmax", "sigmoid"):
        scores = scores.softmax(1) if scoring == "softmax" else scores.sigmoid()
    merits = scores if bias is None else scores + bias
    if groups:
        count, kept, leaders = groups
        grouped = merits.unflatten(1, (count, -1))
        worths = grouped.topk(leaders).values.sum(2)
        is_out = torch.ones_like(worths, dtype=torch.bool).scatter(1, worths.topk(kept).indices, False)
        merits = grouped.masked_fill(is_out[..., None], float(fill)).flatten(1)
    ids = merits.topk(choices).indices.contiguous()
    chosen = (merits if bias is None else scores).gather(1, ids)
    chosen = chosen.softmax(1) if scoring == "late softmax" else chosen
    return [evaluate(formula, chosen, chosen.sum(1, keepdim=True)).to(dtype).contiguous(), ids]


def _fake(x: Tensor, *others: Any) -> list[Tensor]:
    *_, choices, _, dtype = others
    return [x.new_empty((x.shape[0], choices), dtype=each) for each in (dtype, torch.int64)]


# `fill` is text, since generated code cannot spell an infinite float.
routing = define_operator(
    "routing(Tensor x, Tensor? weight, Tensor? bias, str scoring, int[] groups, str fill, int choices,"
    " str formula, ScalarType dtype) -> Tensor[]",
    reference,
    _fake,
)
