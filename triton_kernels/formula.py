"""Formulas: elementwise arithmetic as text, which both a kernel and its reference evaluate.

A formula is Python syntax over the inputs `x0`, `x1`, ...: assignments to `t0`, `t1`, ..., then the
result, as in `t0 = x0 + x2; t0 * sigmoid(t0) * x1`. Each operator says what its inputs are.

Floats compute in float32. Integers stay exact, `real` makes floats of them, and `integer` makes
them of masks.
"""

import ast
import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _accepting_numbers(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Any, Any], Tensor]:
    def call(left: Any, right: Any) -> Tensor:
        dtype = torch.result_type(left, right)
        return function(torch.as_tensor(left, dtype=dtype), torch.as_tensor(right, dtype=dtype))

    return call


def _where(condition: Tensor, if_true: Any, if_false: Any) -> Tensor:
    if isinstance(if_true, float) and isinstance(if_false, float):  # They would take the default dtype.
        if_true = condition.new_full((), if_true, dtype=torch.float32)
    return torch.where(condition, if_true, if_false)


_AS_IN_TORCH = "abs ceil cos erf exp expm1 floor log log1p rsqrt sigmoid sin sqrt tanh"
VOCABULARY: dict[str, Any] = {
    **{name: getattr(torch, name) for name in _AS_IN_TORCH.split()},
    "where": _where,
    "maximum": _accepting_numbers(torch.maximum),
    "minimum": _accepting_numbers(torch.minimum),
    "gelu": F.gelu,
    "gelu_by_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "real": Tensor.float,
    "integer": Tensor.long,
    "round_to_float16": lambda x: x.to(torch.float16).to(x.dtype),
    "round_to_bfloat16": lambda x: x.to(torch.bfloat16).to(x.dtype),
    "inf": math.inf,
}

_SYNTAX = (
    *(ast.Module, ast.Assign, ast.Expr, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Call),
    *(ast.operator, ast.unaryop, ast.cmpop, ast.expr_context),
)


def _is_allowed(node: ast.AST) -> bool:
    if isinstance(node, ast.Name):
        return node.id in VOCABULARY or re.fullmatch(r"[xt]\d+", node.id) is not None
    if isinstance(node, ast.Constant):
        return isinstance(node.value, int | float)
    return isinstance(node, _SYNTAX)


def function_source(formula: str) -> str:
    """The source of `def formula(inputs)`. It gets executed, so anything but arithmetic is refused."""
    tree = ast.parse(formula)
    if not (tree.body and isinstance(tree.body[-1], ast.Expr) and all(map(_is_allowed, ast.walk(tree)))):
        raise ValueError(f"not a formula: {formula!r}")
    inputs = sorted({int(index) for index in re.findall(r"\bx(\d+)\b", formula)})
    *steps, result = map(ast.unparse, tree.body)
    lines = [*(f"x{index} = inputs[{index}]" for index in inputs), *steps, f"return {result}"]
    return "def formula(inputs):\n" + "".join(f"    {line}\n" for line in lines)


@functools.cache
def torch_function(formula: str, **other_meanings: Callable[..., Any]) -> Callable[[Sequence[Any]], Any]:
    namespace = VOCABULARY | other_meanings
    exec(function_source(formula), namespace)
    return namespace["formula"]


def widened(tensor: Tensor) -> Tensor:
    """`tensor` in the precision that formulas compute in. Masks and integers stay as they are."""
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor


def evaluate(formula: str, *inputs: Tensor) -> Tensor:
    """The result has the shape of the first input."""
    result = torch_function(formula)([widened(tensor) for tensor in inputs])
    return result if result.shape == inputs[0].shape else result.expand(inputs[0].shape)
