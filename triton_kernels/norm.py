"""`fxinject::norm`: LayerNorm, RMSNorm and their relatives, over the rows of a matrix.

    total  = x + residual                     (x alone without a residual)
    result = formula(total, mean, spread, *operands)

With `centred`, `mean` and `spread` are a row's mean and variance. Without, they are zero and the mean
square. Epsilon, gain and bias are all in the formula. Returns `[result]`, or `[result, total]`.
"""

import re

import torch
from torch import Tensor

from .formula import evaluate, widened
from .registry import define_operator

_LAYER_NORM = re.compile(
    re.escape("((((x0 + (-1.0 * x1)) * rsqrt((x2 + EPSILON))) * x3) + x4)").replace("EPSILON", r"([\d.e-]+)")
)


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


def on_cpu(
    x: Tensor,
    residual: Tensor | None,
    operands: list[Tensor],
    formula: str,
    centred: bool,
    dtype: torch.dtype,
) -> list[Tensor]:
    """PyTorch's LayerNorm takes one pass where the formula takes seven."""
    match = centred and _LAYER_NORM.fullmatch(formula)
    if (
        not match
        or any(each.dtype != dtype or each.shape != x.shape[1:] for each in operands)
        or x.dtype != dtype
    ):
        return reference(x, residual, operands, formula, centred, dtype)
    total = x if residual is None else (x + residual).contiguous()
    result, _, _ = torch.native_layer_norm(total, x.shape[1:], operands[0], operands[1], float(match[1]))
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
    on_cpu,
)
