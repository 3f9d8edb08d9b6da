"""Turns a formula into a Triton function that a kernel takes as a compile-time argument."""

import functools
import hashlib
import linecache
import math
import re
from typing import Any

import triton
import triton.language as tl

from .formula import VOCABULARY, function_source


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    series = x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720))))))
    return tl.where(tl.abs(x) < 0.25, series, tl.exp(x) - 1)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    # The second term restores what rounding took from 1 + x.
    rounded = 1 + x
    return tl.log(rounded) + tl.where(tl.abs(x) < 0.5, (x - (rounded - 1)) / rounded, 0.0)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # The exponent is never positive, so large scores cannot overflow.
    decay = expm1(-2 * tl.abs(x))
    return tl.where(x < 0, decay, -decay) / (decay + 2)


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    """The normal distribution's tail as 2 ** polynomial, at half the cost of `erf`.

    The fit is minimax, within 2e-8 of the tail times max(1, |x|), and falls for ever beyond its range.
    """
    size = tl.abs(x)
    power = -1.91704342e-4 + size * (-1.61293513e-4 + size * (3.37377507e-5 + size * -2.33494372e-6))
    power = -1.15110604 + size * (
        -0.459198281 + size * (-0.0525336139 + size * (7.12686621e-3 + size * power))
    )
    tail = tl.exp2(size * power - 1)
    return x * tl.where(x > 0, 1 - tail, tail)


@triton.jit
def gelu_by_tanh(x: tl.tensor) -> tl.tensor:
    # (1 + tanh(u)) / 2 = sigmoid(2u), and the factor is 2 * sqrt(2 / pi).
    return x * tl.sigmoid((x + x * x * x * 0.044715) * 1.5957691216057308)


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@triton.jit
def real(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32)


@triton.jit
def integer(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int64)


@triton.jit
def maximum(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.maximum(left, right, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.minimum(left, right, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def round_to_float16(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float16).to(tl.float32)


@triton.jit
def round_to_bfloat16(x: tl.tensor) -> tl.tensor:
    return x.to(tl.bfloat16).to(tl.float32)


_DEFINED_HERE = {
    "expm1": expm1,
    "log1p": log1p,
    "tanh": tanh,
    "gelu": gelu,
    "gelu_by_tanh": gelu_by_tanh,
    "silu": silu,
    "real": real,
    "integer": integer,
    "maximum": maximum,
    "minimum": minimum,
    "round_to_float16": round_to_float16,
    "round_to_bfloat16": round_to_bfloat16,
    "inf": tl.constexpr(math.inf),
}
_BUILT_INTO_TRITON = re.compile(rf"\b({'|'.join(VOCABULARY.keys() - _DEFINED_HERE.keys())})\(")


@functools.cache
def triton_function(formula: str) -> Any:
    """`formula` as a Triton function of a tuple of inputs; None for the empty formula."""
    if not formula:
        return None
    source = _BUILT_INTO_TRITON.sub(r"tl.\1(", function_source(formula))
    # Triton reads a function's source back, and tells functions apart by name.
    name = f"formula_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    source = source.replace("def formula(", f"def {name}(")
    filename = f"<fxinject {name}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace = {**_DEFINED_HERE, "tl": tl, "__name__": __name__}
    exec(compile(source, filename, "exec"), namespace)
    return triton.jit(namespace[name])
