"""`fxinject::experts`: each token goes through the MLPs that were chosen for it, and their results are mixed.

With `e = ids[t, k]`, for the pair of token `t` and its `k`-th choice:

    product[i] = x[t] @ ups[i][e].T + up_biases[i][e]
    inner      = activation(*products, *inner_operands)
    part[t, k] = inner @ down[e].T + down_bias[e]        (zero if there is no expert `e`)
    result[t]  = epilogue(sum(part[t, k] * shares[t, k] for each k), *operands)      (the sum if empty)

There is one up weight, or two under a gate. If `interleaved`, the even and the odd columns of one product
stand for two. `up_biases` is empty or has one entry per weight. With `scales`, one for each of `ups` and
then for `down`, all these are codes of one format for stacks of `x`'s dtype; see `widen.py`.
Returns `[result]`.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .formula import evaluate, widened
from .registry import define_operator
from .widen import all_widened


def reference(
    x: Tensor,
    ids: Tensor,
    shares: Tensor,
    ups: list[Tensor],
    up_biases: list[Tensor],
    inner_operands: list[Tensor],
    activation: str,
    interleaved: bool,
    down: Tensor,
    down_bias: Tensor | None,
    operands: list[Tensor],
    epilogue: str,
    dtype: torch.dtype,
    scales: Sequence[Tensor] = (),
) -> list[Tensor]:
    parts = x.new_zeros((*ids.shape, (scales[-1] if scales else down).shape[-2]))
    for expert in set(ids.flatten().tolist()).intersection(range(len(down))):
        pairs = torch.where(ids == expert)
        biases: list[Any] = [bias[expert] for bias in up_biases] or [None] * len(ups)
        weights, own = ([each[expert] for each in stacks] for stacks in ([*ups, down], scales))
        firsts = all_widened(weights[:-1], own[:-1], x.shape[1], x.dtype)
        products = [F.linear(x[pairs[0]], up, bias) for up, bias in zip(firsts, biases, strict=True)]
        if interleaved:
            products = [products[0][:, ::2], products[0][:, 1::2]]
        inner = evaluate(activation, *products, *inner_operands).to(x.dtype)
        (last,) = all_widened(weights[-1:], own[-1:], inner.shape[1], x.dtype)
        parts[pairs] = F.linear(inner, last, None if down_bias is None else down_bias[expert])
    total = (widened(parts) * widened(shares)[..., None]).sum(1)
    return [(evaluate(epilogue, total, *operands) if epilogue else total).to(dtype).contiguous()]


def _fake(x: Tensor, *others: Any) -> list[Tensor]:
    *_, down, _, _, _, dtype, scales = others
    return [x.new_empty((x.shape[0], (scales[-1] if scales else down).shape[-2]), dtype=dtype)]


experts = define_operator(
    "experts(Tensor x, Tensor ids, Tensor shares, Tensor[] ups, Tensor[] up_biases, Tensor[] inner_operands,"
    " str activation, bool interleaved, Tensor down, Tensor? down_bias, Tensor[] operands, str epilogue,"
    " ScalarType dtype, Tensor[] scales) -> Tensor[]",
    reference,
    _fake,
)
