"""`fxinject::linear`: up to three products with one input, between a norm and an epilogue.

    normed     = norm(x, norm_operands, prologue, centred)      (x itself if `prologue` is empty)
    product[i] = normed @ weights[i].T + biases[i]
    result     = epilogue(*products, *operands)                 (the products side by side if empty)

`biases` is empty or has one entry per weight. An epilogue takes one product, or two of the same width.
With `scales`, the weights are codes of one format that stand for matrices of dtype `wide`; see `widen.py`.
Returns `[result]`, or with `keep_normed` `[result, normed]`.
"""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from . import norm
from .formula import evaluate
from .registry import define_operator
from .widen import all_widened

MOST_WEIGHTS = 3
_CACHED_BY_A_CORE = 2**17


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
    scales: Sequence[Tensor] = (),
    wide: torch.dtype | None = None,
) -> list[Tensor]:
    weights = all_widened(weights, scales, x.shape[1], wide)
    if prologue:
        (x,) = norm.reference(x, None, norm_operands, prologue, centred, weights[0].dtype)
    pairs = zip(weights, biases or [None] * len(weights), strict=True)
    products = [F.linear(x, weight, bias) for weight, bias in pairs]
    if epilogue:
        result = evaluate(epilogue, *products, *operands)
    else:
        result = torch.cat(products, 1) if len(products) > 1 else products[0]
    result = result.to(dtype).contiguous()
    return [result, x] if keep_normed else [result]


def multiply_into(start: int, result: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
    """BLAS takes a row stride, so it writes straight into some of the result's columns."""
    with torch.no_grad():  # `out` is refused otherwise, for weights that are parameters.
        section = result if result.shape[1] == len(weight) else result.narrow(1, start, len(weight))
        if bias is None:
            torch.mm(x, weight.T, out=section)
        else:
            torch.addmm(bias, x, weight.T, out=section)


def on_cpu(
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
    scales: Sequence[Tensor] = (),
    wide: torch.dtype | None = None,
) -> list[Tensor]:
    """It makes no large tensor but the products, since fresh pages cost more than a formula does."""
    weights = all_widened(weights, scales, x.shape[1], wide)
    if prologue:
        (x,) = norm.on_cpu(x, None, norm_operands, prologue, centred, weights[0].dtype)
    pairs = zip(weights, biases or [None] * len(weights), strict=True)
    if epilogue:
        result = _in_place_of_first(epilogue, [F.linear(x, *pair) for pair in pairs] + operands, dtype)
    else:
        result, start = x.new_empty((len(x), sum(map(len, weights)))), 0
        for weight, bias in pairs:
            multiply_into(start, result, x, weight, bias)
            start += len(weight)
    result = result.to(dtype).contiguous()
    return [result, x] if keep_normed else [result]


def _in_place_of_first(formula: str, inputs: list[Tensor], dtype: torch.dtype) -> Tensor:
    height, width = inputs[0].shape
    step = max(1, _CACHED_BY_A_CORE * torch.get_num_threads() // max(1, width))
    if height <= step or inputs[0].dtype != dtype:
        return evaluate(formula, *inputs)
    for rows in zip(
        *(
            each.split(step) if each.ndim == 2 and len(each) > 1 else itertools.repeat(each)
            for each in inputs
        ),
        strict=False,
    ):
        rows[0].copy_(evaluate(formula, *rows))
    return inputs[0]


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
    scales: Sequence[Tensor] = (),
    wide: torch.dtype | None = None,
) -> list[Tensor]:
    widths = [each.shape[-2] for each in scales or weights]
    result = x.new_empty((x.shape[0], widths[0] if epilogue else sum(widths)), dtype=dtype)
    return [result, x.new_empty(x.shape, dtype=wide or weights[0].dtype)] if keep_normed else [result]


linear = define_operator(
    "linear(Tensor x, Tensor[] weights, Tensor?[] biases, Tensor[] operands, str epilogue, ScalarType dtype,"
    " Tensor[] norm_operands, str prologue, bool centred, bool keep_normed, Tensor[] scales,"
    " ScalarType? wide) -> Tensor[]",
    reference,
    _fake,
    on_cpu,
)
