"""Products that cuBLAS computes, as a step of a plan."""

import functools

from .linear import multiply_into
from .linear_routes import Product
from .plan import Plan, Slot


def plan_cublas(plan: Plan, product: Product) -> Slot:
    """Returns the products side by side, with their biases, in the dtype of the input."""
    result, start = plan.empty(product.shape, product.x.dtype), 0
    for weight, bias in zip(product.weights, product.biases, strict=True):
        plan.call(
            functools.partial(multiply_into, start), result, product.x, weight, *([bias] if bias else [])
        )
        start += weight.shape[0]
    return result
