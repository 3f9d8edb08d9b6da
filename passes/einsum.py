"""Spells an einsum of two operands as a matmul between views."""

from torch.fx import Node

from .builder import Builder
from .nodes import CAST, MATMUL, SOFTMAX, calls, count, dtype, rank, same, shape, source


def _letters(equation: str, operands: list[Node], result: Node) -> list[str]:
    """The letters of each operand and of the result, with digits standing in for an ellipsis."""
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    if not arrow:
        wanted = "..." + "".join(sorted(each for each in given if each.isalpha() and given.count(each) == 1))
    spelled = []
    for term, node in zip([*given.split(","), wanted], [*operands, result], strict=True):
        hidden = rank(node) - len(term.replace("...", ""))
        spelled.append(term.replace("...", "9876543210"[10 - hidden :]))
    return spelled


def einsum_as_matmul(b: Builder, equation: str, operands: list[Node]) -> Node | None:
    if len(operands) != 2 or dtype(operands[0]) != dtype(operands[1]):
        return None
    *terms, wanted = _letters(equation, operands, b.anchor)
    if wanted[-1:] not in terms[1]:  # The result's last axis should be the matmul's columns.
        terms, operands = terms[::-1], operands[::-1]
    (left, right), (x, y) = terms, operands
    has_diagonal = any(len(set(term)) != len(term) for term in terms)
    if has_diagonal or not (set(left) ^ set(right)) <= set(wanted):
        return None
    x_sizes, y_sizes = dict(zip(left, shape(x), strict=True)), dict(zip(right, shape(y), strict=True))
    summed = [letter for letter in left if letter not in wanted]
    columns = [letter for letter in wanted if letter not in left]
    # Any order is right. Following the scores' order gives both products of an attention the same one.
    mixes_values = calls(source(x) if calls(x, CAST) else x, SOFTMAX)
    kept = [letter for letter in (left if mixes_values else wanted) if letter in left and letter in wanted]
    rows = [letter for letter in kept if letter not in right][-1:]
    batch = [letter for letter in kept if letter not in rows]
    if not summed or not all(same(x_sizes[letter], y_sizes[letter]) for letter in summed):
        return None

    def arranged(node: Node, sizes: dict[str, int], groups: list[list[str]]) -> Node:
        order = [list(sizes).index(letter) for group in groups for letter in group if letter in sizes]
        return b.reshape(
            b.permute(node, order), [count([sizes.get(each, 1) for each in group]) for group in groups]
        )

    singles = [[letter] for letter in batch]
    x = arranged(x, x_sizes, [*singles, rows, summed])
    y = arranged(y, y_sizes, [*(singles if set(batch) & set(right) else []), summed, columns])
    sizes, order = dict(zip(wanted, shape(b.anchor), strict=True)), [*batch, *rows, *columns]
    product = b.reshape(b.call(MATMUL, x, y), [sizes[letter] for letter in order])
    return b.permute(product, [order.index(letter) for letter in wanted])
