"""Prints SymPy expressions as formulas (see `triton_kernels/formula.py`), and reads them back."""

import ast
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import sympy
from sympy import Basic, Function

from .elementwise import add, both, div, either, eq, ge, gt, inverse, le, lt, mul, ne, number, sub, whole

_INFIX = {lt: "<", le: "<=", gt: ">", ge: ">=", eq: "==", ne: "!=", both: "&", either: "|"}
_OPERATORS: dict[type, Callable[..., Basic]] = {
    **{ast.Add: add, ast.Sub: sub, ast.Mult: mul, ast.Div: div, ast.BitAnd: both, ast.BitOr: either},
    **{ast.Lt: lt, ast.LtE: le, ast.Gt: gt, ast.GtE: ge, ast.Eq: eq, ast.NotEq: ne},
}


def print_formula(expression: Basic, inputs: Sequence[Basic]) -> str:
    """The formula for `expression`, in which `inputs` are `x0`, `x1`, ... Shared terms are computed once."""
    names = {symbol: f"x{index}" for index, symbol in enumerate(inputs)}
    uses: Counter[Basic] = Counter()
    steps: list[str] = []

    def count_uses(term: Basic) -> None:
        uses[term] += 1
        if uses[term] == 1:
            for argument in term.args:
                count_uses(argument)

    def printed(term: Basic) -> str:
        if term in names:
            return names[term]
        if term.is_Number:
            return "(inf - inf)" if term is sympy.nan else repr(float(term))
        if term.func == whole:
            return repr(int(term.args[0]))
        if term.is_Add:
            text = f"({' + '.join(map(printed, term.args))})"
        elif term.is_Mul:
            factors = (
                f" / {printed(each.base)}" if each.is_Pow else f" * {printed(each)}" for each in term.args[1:]
            )
            text = f"({printed(term.args[0])}{''.join(factors)})"
        elif term.is_Pow:
            text = f"(1.0 / {printed(term.base)})"
        elif term.func in _INFIX:
            text = f"({f' {_INFIX[term.func]} '.join(map(printed, term.args))})"
        elif term.func == inverse:
            text = f"(~{printed(term.args[0])})"
        else:
            text = f"{term.name}({', '.join(map(printed, term.args))})"
        if uses[term] > 1:
            names[term] = f"t{len(steps)}"
            steps.append(f"{names[term]} = {text}")
        return names.get(term, text)

    count_uses(expression)
    result = printed(expression)
    return "; ".join([*steps, result])


def read_formula(formula: str, inputs: Sequence[Basic]) -> Basic:
    """The inverse of `print_formula` for what a chain prints, with `inputs` in place of `x0`, `x1`, ..."""
    names = {f"x{index}": term for index, term in enumerate(inputs)} | {"inf": number(math.inf)}

    def read(node: Any) -> Basic:
        match node:
            case ast.Name(name):
                return names[name]
            case ast.Constant(float(given)):
                return number(given)
            case ast.UnaryOp(ast.USub(), magnitude):  # Only numbers have a sign.
                return -read(magnitude)
            case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
                return _OPERATORS[type(operator)](read(left), read(right))
        return Function(node.func.id)(*map(read, node.args))

    statements: list[Any] = ast.parse(formula).body
    for step in statements[:-1]:
        names[step.targets[0].id] = read(step.value)
    return read(statements[-1].value)
