"""`fxinject::norm`: LayerNorm, RMSNorm and their relatives, over the rows of a matrix.

    total  = x + residual                     (x alone without a residual)
    result = formula(total, mean, spread, *operands)

With `centred`, `mean` and `spread` are a row's mean and variance. Without, they are zero and the mean
square. Epsilon, gain and bias are all in the formula. Returns `[result]`, or `[result, total]`.
"""

import torch
from torch import Tensor

from .formula import evaluate, widened
from .registry import define_operator


def reference(
    x: Tensor,
    residual: Tensor | None,
    operands: list[Tensor],
    formula: str,
    centred: bool,
    dtype: torch.dtype,
) -> list[Tensor]:
    total = x if residual is None else (x + residual).contiguous()
    wide = widened(total)
    mean = wide.mean(1, keepdim=True) if centred else wide.new_zeros(())
    spread = (wide - mean if centred else wide).square().mean(1, keepdim=True)
    result = evaluate(formula, wide, mean, spread, *operands).to(dtype).contiguous()
    return [result] if residual is None else [result, total]


def _fake(
    x: Tensor,
    residual: Tensor | None,
    operands: list[Tensor],
    formula: str,
    centred: bool,
    dtype: torch.dtype,
) -> list[Tensor]:
    result = x.new_empty(x.shape, dtype=dtype)
    return [result] if residual is None else [result, x.new_empty(x.shape)]


norm = define_operator(
    "norm(Tensor x, Tensor? residual, Tensor[] operands, str formula, bool centred, ScalarType dtype)"
    " -> Tensor[]",
    reference,
    _fake,
)
