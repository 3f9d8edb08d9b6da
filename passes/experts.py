"""Recognises a mixture of experts: an MLP for each choice of each token, and their weighted sum.

The anchor is the MLPs' second product. `experts_pairs.py` knows how the pairs meet their experts' weights.
"""

from typing import Any, NamedTuple

from torch.fx import Graph, Node

from ..torch_internals import arguments, is_erased
from ..triton_kernels.experts import experts
from .builder import Builder, replace
from .chain import Chain
from .cleanup import erase_if_dead
from .elementwise import is_elementwise
from .experts_pairs import Product, Sorted, is_product, product_of, unreshaped
from .linear import PRODUCTS, grown
from .nodes import (
    CAST,
    KERNEL_DTYPES,
    RESHAPE,
    SLICE,
    NearMiss,
    aten,
    calls,
    calls_of,
    count,
    dtype,
    inputs,
    is_tensor,
    is_widening,
    keeps_rows,
    main_result,
    packet,
    require_kernel_dtype,
    same,
    same_shape,
    shape,
    source,
)
from .sizes import plain_size


class _Layer(NamedTuple):
    """A product with its bias, and the columns of it that are read."""

    node: Node
    product: Product
    bias: Node | None = None
    columns: tuple[Any, ...] = (0, None, 1)

    def weight(self, b: Builder) -> Node:
        weight = self.product.weight
        return b.slice(b.transpose(weight) if self.product.is_transposed else weight, 1, *self.columns)

    def width(self) -> Any:
        return count(shape(self.node)[1:])


def anchors(graph: Graph) -> list[Node]:
    return [node for node in reversed(graph.nodes) if is_product(node)]


def _bare_layer_at(node: Node) -> _Layer | None:
    product = product_of(inner := unreshaped(node))
    is_matrix = product and same_shape(shape(node), (shape(inner)[0], count(shape(inner)[1:])))
    return _Layer(inner, product) if product and is_matrix else None


def _layer_at(node: Node) -> _Layer | None:
    """For a matrix with a row for each pair."""
    if packet(node) is aten.masked_fill:
        layer = _layer_at(source(node))
        return layer if layer and layer.product.pairs.unmasked(node) is not node else None
    if (
        calls(node, aten.add.Tensor)
        and inputs(node)[2] == 1
        and all(map(is_tensor, terms := inputs(node)[:2]))
    ):
        for term, other in (terms, terms[::-1]):
            layer = _bare_layer_at(term)
            bias = layer and layer.product.pairs.table(other)
            if layer and bias and same_shape(shape(other), shape(term)) and dtype(bias) == dtype(term):
                return layer._replace(bias=bias)
    return _bare_layer_at(node)


def _first_layers(inner: Node) -> dict[Node, _Layer]:
    """The products that the activation reads, by the nodes at which it takes them."""
    found, seen, pending = {}, set(), [inner]
    while pending:
        node = pending.pop()
        if node in seen or not is_tensor(node):
            continue
        seen.add(node)
        is_part = calls(node, SLICE) and inputs(node)[1] == 1
        if layer := _layer_at(source(node) if is_part else node):
            found[node] = layer._replace(columns=tuple(inputs(node)[2:])) if is_part else layer
        elif is_elementwise(node):
            pending += node.all_input_nodes
    return dict(sorted(found.items()))


def _only_user(node: Node) -> Node:
    if len(node.users) != 1:
        raise NearMiss("an expert's result has another user")
    return next(iter(node.users))


def _shares_of(product: Node, rows: Node, sorted_pairs: Sorted | None) -> Node:
    others = [each for each in inputs(product) if is_tensor(each) and each is not rows]
    if len(others) != 1:
        raise NearMiss("the experts' results are not multiplied by their shares")
    require_kernel_dtype(product, *others)
    shares = sorted_pairs.in_given_order(*others) if sorted_pairs else others[0]
    if not shares or not same_shape(shape(*others), (*shape(rows)[:-1], 1)):
        raise NearMiss("the shares are not one number for each pair, in the pairs' order")
    return shares


def _weighted_sum(anchor: Node, product: Product) -> tuple[_Layer, Node, Node]:
    """The second layer, each pair's share, and the sum over each token's choices."""
    node, last, second, pairs = anchor, None, _Layer(anchor, product), product.pairs
    while (layer := _layer_at(node)) or node is anchor:
        last, node = (node, layer) if layer else None, _only_user(node)
    if not last and calls(node, RESHAPE) and same_shape(shape(node)[-1:], [second.width()]):
        # A column for each pair may go straight to [tokens, choices, width].
        last, node = (node, second), _only_user(node)
    if not last:
        raise NearMiss("the experts' results are not multiplied by their shares")
    width, rows, total = shape(last[0])[-1], last[0], node
    shares, unrestored = None, pairs if isinstance(pairs, Sorted) else None
    # The shares may come before or after the order is restored.
    while not calls(total, aten.sum.dim_IntList):
        if calls(total, aten.mul.Tensor) and not shares:
            shares = _shares_of(total, rows, unrestored)
        elif unrestored and unrestored.is_restored_by(total, rows):
            unrestored = None
        elif not (is_widening(total) or (keeps_rows(total) and not unrestored)):
            break
        rows, total = total, _only_user(total)
    if not shares:
        raise NearMiss("the experts' results are not multiplied by their shares")
    if unrestored:
        raise NearMiss("the sorted pairs are not put back in their order")
    sizes = shape(source(total)) if calls(total, aten.sum.dim_IntList) else ()
    if len(sizes) < 3 or [axis % len(sizes) for axis in inputs(total)[1] or ()] != [len(sizes) - 2]:
        raise NearMiss("the experts' results are not summed over each token's choices")
    if not isinstance(plain_size(sizes[-2]), int) or not same(sizes[-1], width):
        raise NearMiss("the sum does not run over a fixed number of whole rows")
    require_kernel_dtype(total)
    return last[1], shares, total


def formula_between(firsts: list[Node], inner: Node) -> tuple[str, list[Any]]:
    """The formula that gives `inner` from one or two nodes of its shape, and its operands."""
    chain = Chain(dict(zip(firsts, PRODUCTS, strict=False)))
    ends = chain.grow(lambda node: chain.lift(node) if _is_like(node, inner) else None)
    if inner not in (*ends, *firsts) or not all(_is_like(each, inner) for each in firsts):
        raise NearMiss("no formula can hold its activation, or a value inside that has another user")
    formula, operands = chain.formula(chain.values[inner], PRODUCTS[: len(firsts)])
    if not all(is_tensor(each.given) and same(count(shape(each.given)[:-1]), 1) for each in operands):
        raise NearMiss("its activation reads something that differs from pair to pair")
    return formula, [each.given for each in operands]


def _is_like(node: Node, other: Node) -> bool:
    return is_tensor(node) and same_shape(shape(node), shape(other))


def _are_interleaved(layers: list[_Layer]) -> bool:
    """Whether they are the even and the odd columns of one product, which are then read together."""
    first, last = layers[0], layers[-1]
    if (first.node, first.bias) != (last.node, last.bias) or not isinstance(width := first.width(), int):
        return False
    taken = [range(width)[slice(*each.columns)] for each in layers]
    return taken == [range(0, width, 2), range(1, width, 2)]


def _erase_unused(products: list[Node]) -> None:
    """Another library's grouped product would otherwise be kept, for its unknown effects."""
    for node in products:
        if not is_erased(node) and not node.users:
            read = node.all_input_nodes
            node.graph.erase_node(node)
            for each in read:
                erase_if_dead(each)


def fuse(anchor: Node) -> str | None:
    second = product_of(anchor)
    assert second
    inner, pairs = unreshaped(second.rows), second.pairs
    if not (firsts := _first_layers(inner)):
        _require_lone(anchor, second)
        return None
    down, shares, total = _weighted_sum(anchor, second)
    ups, choices = list(firsts.values()), plain_size(shape(source(total))[-2])
    height = shape(anchor)[0]
    if len(ups) > 2 or any(each.product.pairs != pairs for each in ups) or not same(shape(inner)[0], height):
        raise NearMiss("its first products are more than two, or are routed in another way")
    depth = count(shape(ups[0].product.rows)[1:])
    x, *others = {pairs.tokens(each.product.rows, choices, depth) for each in ups}
    sizes = (count(shape(source(total))[:-2]), choices)
    if not x or others or not same(count(shape(x)), sizes[0] * depth):
        raise NearMiss("its input is not each token once for each of its choices")
    require_kernel_dtype(x)
    if len({dtype(each) for each in (x, inner, down.node, *(up.node for up in ups))}) > 1:
        raise NearMiss("its products differ in dtype")
    if len({each.bias is None for each in ups}) > 1:
        raise NearMiss("only one of its first products has a bias")
    activation, operands = formula_between(list(firsts), inner)

    if is_interleaved := _are_interleaved(ups):
        ups = [ups[0]._replace(columns=(0, None, 1))]
    b = Builder(total)
    (result,) = b.fused(
        experts,
        *(b.reshape(x, (sizes[0], depth)), b.reshape(pairs.chosen(b), sizes), b.reshape(shares, sizes)),
        *([up.weight(b) for up in ups], [b.slice(up.bias, 1, *up.columns) for up in ups if up.bias]),
        *(operands, activation, is_interleaved, down.weight(b), down.bias, [], "", dtype(total), []),
    )
    replace(total, b.reshape(result, shape(total)))
    _erase_unused([anchor, *(up.node for up in ups)])
    _take_cast(source(result))
    return "experts"


def _require_lone(anchor: Node, product: Product) -> None:
    """A first product is no news. One that ends in a weighted sum was meant to be a second."""
    try:
        _weighted_sum(anchor, product)
    except NearMiss:
        return
    raise NearMiss("its input is not an elementwise activation of other products with the same experts")


def _rebuild(node: Node, end: Node, **changes: Any) -> None:
    b = Builder(end)
    (result,) = b.fused(experts, *(arguments(node) | changes | {"dtype": dtype(end)}).values())
    replace(end, b.reshape(result, shape(end)))


def _take_cast(node: Node) -> None:
    """At once, so that a sum across ranks can follow in the model's dtype and take the adds after it."""
    (cast, *others) = main_result(node).users
    if not others and calls(cast, CAST) and dtype(cast) in KERNEL_DTYPES:
        _rebuild(node, cast)


def calls_in(graph: Graph) -> list[Node]:
    return calls_of(graph, experts)


def take_epilogue(node: Node) -> None:
    """Such as the adds of a shared expert and of the residual. This waits until the graph is sharded."""
    chain, end = grown({main_result(node): PRODUCTS[0]})
    if end is not None and chain.values[end] != PRODUCTS[0]:
        formula, operands = chain.formula(chain.values[end], PRODUCTS[:1])
        _rebuild(node, end, operands=[each.as_matrix(Builder(end)) for each in operands], epilogue=formula)
