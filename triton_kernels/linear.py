"""`fxinject::linear`: up to three products with one input, between a norm and an epilogue.

    normed     = norm(x, norm_operands, prologue, centred)      (x itself if `prologue` is empty)
    product[i] = normed @ weights[i].T + biases[i]
    result     = epilogue(*products, *operands)                 (the products side by side if empty)

`biases` is empty or has one entry per weight. An epilogue takes one product, or two of the same width.
Returns `[result]`, or with `keep_normed` `[result, normed]`.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from . import norm
from .formula import evaluate
from .registry import define_operator

MOST_WEIGHTS = 3


def reference(
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor | None],
    operands: list[Tensor],
    epilogue: str,
    dtype: torch.dtype,
    norm_operands: list[Tensor],
    prologue: str,
    centred: bool,
    keep_normed: bool,
    *,
    is_quick: bool = False,
) -> list[Tensor]:
    if prologue:
        (x,) = (norm.on_cpu if is_quick else norm.reference)(
            x, None, norm_operands, prologue, centred, weights[0].dtype
        )
    pairs = zip(weights, biases or [None] * len(weights), strict=True)
    products = [F.linear(x, weight, bias) for weight, bias in pairs]
    if epilogue:
        result = evaluate(epilogue, *products, *operands)
    else:
        result = torch.cat(products, 1) if len(products) > 1 else products[0]
    result = result.to(dtype).contiguous()
    return [result, x] if keep_normed else [result]


def _fake(
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor | None],
    operands: list[Tensor],
    epilogue: str,
    dtype: torch.dtype,
    norm_operands: list[Tensor],
    prologue: str,
    centred: bool,
    keep_normed: bool,
) -> list[Tensor]:
    width = weights[0].shape[0] if epilogue else sum(weight.shape[0] for weight in weights)
    result = x.new_empty((x.shape[0], width), dtype=dtype)
    return [result, weights[0].new_empty(x.shape)] if keep_normed else [result]


linear = define_operator(
    "linear(Tensor x, Tensor[] weights, Tensor?[] biases, Tensor[] operands, str epilogue, ScalarType dtype,"
    " Tensor[] norm_operands, str prologue, bool centred, bool keep_normed) -> Tensor[]",
    reference,
    _fake,
    on_cpu=functools.partial(reference, is_quick=True),
)
