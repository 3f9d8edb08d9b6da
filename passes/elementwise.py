"""Lifts elementwise ATen operators into SymPy.

Expressions stay unevaluated. SymPy's identities hold for real numbers, but not for floats that may be
infinite, so a formula does the model's operations in the model's order.
"""

import math
from collections.abc import Callable
from typing import Any

import sympy
import torch
from sympy import Basic, Function
from torch.fx import Node

from .nodes import CAST, aten, calls, has_tag, packet

(exp, expm1, log, log1p, sqrt, rsqrt, tanh, erf, sigmoid, absolute, where, maximum, minimum) = sympy.symbols(
    "exp expm1 log log1p sqrt rsqrt tanh erf sigmoid abs where maximum minimum", cls=Function
)
lt, le, gt, ge, eq, ne, both, either, inverse = sympy.symbols(
    "lt le gt ge eq ne both either inverse", cls=Function
)
real, integer, whole = sympy.symbols("real integer whole", cls=Function)
"""An integer tensor as a float, a mask as an integer, and a number that stays an integer."""


def number(given: float) -> Basic:
    exact = math.isfinite(given) and abs(given) < 2**24 and given == int(given)
    return sympy.Integer(int(given)) if exact else sympy.Float(float(given))


def add(*terms: Any) -> Basic:
    return sympy.Add(*terms, evaluate=False)


def mul(*factors: Any) -> Basic:
    return sympy.Mul(*factors, evaluate=False)


def div(numerator: Any, denominator: Any) -> Basic:
    return mul(numerator, sympy.Pow(denominator, -1, evaluate=False))


def sub(left: Any, right: Any) -> Basic:
    return add(left, mul(-1, right))


def _scaled(x: Basic, factor: Any) -> Basic:
    return x if factor == 1 else mul(x, factor)


def _power(base: Basic, exponent: Basic) -> Basic | None:
    if base.is_Number:
        return exp(mul(exponent, math.log(base))) if base > 0 and base != 1 else None
    if not exponent.is_Number:
        return None
    if exponent < 0:
        positive = _power(base, -exponent)
        return rsqrt(base) if exponent == -0.5 else positive and div(1, positive)
    if exponent.is_Integer:
        return mul(*[base] * exponent) if 1 <= exponent <= 8 else None
    return sqrt(base) if exponent == 0.5 else exp(mul(log(base), exponent))


def _clamp(x: Basic, low: Any = None, high: Any = None) -> Basic:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def _softplus(x: Basic, beta: Any = 1, threshold: Any = 20) -> Basic:
    return where(gt(_scaled(x, beta), threshold), x, div(log1p(exp(_scaled(x, beta))), beta))


def _elu(x: Basic, alpha: Any, scale: Any, input_scale: Any) -> Basic:
    return _scaled(where(gt(x, 0), x, mul(expm1(_scaled(x, input_scale)), alpha)), scale)


def _hard_sigmoid(x: Basic) -> Basic:
    return div(_clamp(add(x, 3), 0, 6), 6)


LIFTS: dict[Any, Callable[..., Basic | None]] = {
    **{
        getattr(aten, name): Function(name)
        for name in ("abs", "ceil", "cos", "erf", "exp", "expm1", "floor", "log", "log1p", "rsqrt", "sigmoid")
    },
    **{getattr(aten, name): Function(name) for name in ("silu", "sin", "sqrt", "tanh", "maximum", "minimum")},
    **{getattr(aten, name): Function(name) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    **dict.fromkeys((aten.__and__, aten.bitwise_and), both),
    **dict.fromkeys((aten.__or__, aten.bitwise_or), either),
    **dict.fromkeys((aten.mul, aten.multiply), mul),
    **dict.fromkeys((aten.clamp, aten.clip, aten.clamp_min, aten.hardtanh), _clamp),
    **dict.fromkeys(
        (aten.div, aten.true_divide), lambda x, y, rounding=None: None if rounding else div(x, y)
    ),
    aten.add: lambda x, y, alpha: add(x, _scaled(y, alpha)),
    aten.sub: lambda x, y, alpha: sub(x, _scaled(y, alpha)),
    aten.rsub: lambda x, y, alpha: sub(y, _scaled(x, alpha)),
    aten.addcmul: lambda x, y, z, factor: add(x, _scaled(mul(y, z), factor)),
    aten.neg: lambda x: mul(-1, x),
    aten.reciprocal: lambda x: div(1, x),
    aten.square: lambda x: mul(x, x),
    aten.pow: _power,
    aten.special_erf: erf,
    aten.special_expit: sigmoid,
    aten.sign: lambda x: where(gt(x, 0), 1, where(lt(x, 0), -1, 0)),
    aten.where: where,
    aten.masked_fill: lambda x, mask, fill: where(mask, fill, x),
    aten.clamp_max: minimum,
    aten.relu: lambda x: maximum(x, 0),
    aten.relu6: lambda x: _clamp(x, 0, 6),
    aten.leaky_relu: lambda x, slope: where(gt(x, 0), x, mul(x, slope)),
    aten.threshold: lambda x, threshold, fill: where(le(x, threshold), fill, x),
    aten.hardshrink: lambda x, limit: where(le(absolute(x), limit), 0, x),
    aten.softshrink: lambda x, limit: sub(x, _clamp(x, mul(-1, limit), limit)),
    aten.gelu: lambda x, approximate: Function("gelu_by_tanh" if approximate == "tanh" else "gelu")(x),
    aten.mish: lambda x: mul(x, tanh(_softplus(x))),
    aten.softplus: _softplus,
    aten.log_sigmoid: lambda x: sub(minimum(x, 0), log1p(exp(mul(-1, absolute(x))))),
    aten.elu: _elu,
    aten.celu: lambda x, alpha: _elu(x, alpha, 1, div(1, alpha)),
    aten.selu: lambda x: _elu(x, 1.6732632423543772, 1.0507009873554805, 1),
    aten.hardsigmoid: _hard_sigmoid,
    aten.hardswish: lambda x: mul(x, _hard_sigmoid(x)),
}


def is_elementwise(node: Node) -> bool:
    is_tagged = packet(node) is not None and has_tag(node, torch.Tag.pointwise)
    return is_tagged or packet(node) in LIFTS or calls(node, CAST)
