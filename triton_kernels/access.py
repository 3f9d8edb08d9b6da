"""Loads, stores and products that all kernels share.

A view is the tuple `(pointer, stride, stride, ...)`, with `ABSENT` for the stride of a broadcast axis.
`index` holds an index or a block of indices for each axis, and `limits` the sizes of the last axes.
The indices before those are known to be in range. Pass views on, and never assign them: that would turn
`ABSENT` into a tensor, and a broadcast row would be loaded once for every row.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

ABSENT = tl.constexpr(0)
"""Stands for None inside a tuple, where Triton 3.6 cannot hold None. A missing view is `(ABSENT,)`."""


@dataclass(frozen=True)
class Constants:
    """Several constants as one argument. Triton would take a named tuple apart."""

    def __post_init__(self) -> None:
        if not INTERPRETED:  # The interpreter passes plain values.
            vars(self).update({name: tl.constexpr(value) for name, value in vars(self).items()})


@triton.constexpr_function
def is_present(item: object) -> bool:
    return not (isinstance(item, int) and item == 0)


@triton.jit
def locate(view: tl.tuple, index: tl.tuple, limits: tl.tuple) -> tl.tuple:
    pointer = view[0]
    inside = tl.full((), True, tl.int1)
    for axis in tl.static_range(len(index)):
        if is_present(view[axis + 1]):
            pointer += index[axis].to(tl.int64) * view[axis + 1]
            if axis >= len(index) - len(limits):
                inside &= index[axis] < limits[axis - len(index) + len(limits)]
    return pointer, inside


@triton.jit
def load(view: tl.tuple, index: tl.tuple, limits: tl.tuple, ONCE: tl.constexpr = False) -> tl.tensor:
    pointer, inside = locate(view, index, limits)
    return tl.load(pointer, inside, other=0, eviction_policy="evict_first" if ONCE else "")


@triton.jit
def store(view: tl.tuple, index: tl.tuple, limits: tl.tuple, value: tl.tensor) -> None:
    pointer, inside = locate(view, index, limits)
    tl.store(pointer, value, inside)


@triton.jit
def load_operands(operands: tl.tuple, index: tl.tuple, limits: tl.tuple) -> tl.tuple:
    """For `evaluate`. Loading well before that hides the latency."""
    loaded: tl.tuple = (index[0],)  # A filler, since a Triton function cannot return an empty tuple.
    for number in tl.static_range(len(operands)):
        loaded = loaded + (load(operands[number], index, limits),)  # noqa: RUF005 (no starred expressions)
    return loaded


@triton.jit
def evaluate(FORMULA: tl.constexpr, inputs: tl.tuple, loaded: tl.tuple) -> tl.tensor:
    """Evaluates a formula on `inputs` followed by the loaded operands."""
    for number in tl.static_range(1, len(loaded)):
        value = loaded[number]
        if value.dtype.is_floating():
            value = value.to(tl.float32)
        inputs = inputs + (value,)  # noqa: RUF005
    return tl.broadcast_to(FORMULA(inputs).to(tl.float32), inputs[0].shape)


@triton.jit
def apply_formula(
    FORMULA: tl.constexpr, inputs: tl.tuple, operands: tl.tuple, index: tl.tuple, limits: tl.tuple
) -> tl.tensor:
    return evaluate(FORMULA, inputs, load_operands(operands, index, limits))


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if INTERPRETED:  # Triton's interpreter multiplies bfloat16 blocks as if they were integers.
        left, right = left.to(tl.float32), right.to(tl.float32)
    if left.dtype == tl.float32 and PRECISION == "ieee":
        # One running sum over a long axis loses more than cuBLAS does. Triton would fold a plain add back in.
        return tl.fma(tl.dot(left, right, input_precision=PRECISION), 1.0, total)
    else:
        return tl.dot(left, right, total, input_precision=PRECISION)
