"""Products that cuBLAS computes, as a step of a plan."""

import functools

import torch
from torch import Tensor

from .linear_routes import Product
from .plan import Plan, Slot


def _multiply(start: int, result: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
    """cuBLAS takes a row stride, so it writes straight into some of the result's columns."""
    with torch.no_grad():  # `out` is refused otherwise, for weights that are parameters.
        section = result if result.shape[1] == len(weight) else result.narrow(1, start, len(weight))
        if bias is None:
            torch.mm(x, weight.T, out=section)
        else:
            torch.addmm(bias, x, weight.T, out=section)


def plan_cublas(plan: Plan, product: Product) -> Slot:
    """Returns the products side by side, with their biases, in the dtype of the input."""
    result, start = plan.empty(product.shape, product.x.dtype), 0
    for weight, bias in zip(product.weights, product.biases, strict=True):
        plan.call(functools.partial(_multiply, start), result, product.x, weight, *([bias] if bias else []))
        start += weight.shape[0]
    return result
