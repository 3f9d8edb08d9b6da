"""Proves how a step changes each part of its state, and makes the change happen in place."""

from typing import Any, NamedTuple

from torch.fx import Graph, Node

from ..torch_internals import arguments
from ..triton_kernels.attention import attention
from ..triton_kernels.attention_step import attention_step
from .builder import Builder
from .nodes import (
    CAT,
    SLICE,
    NearMiss,
    aten,
    calls,
    dtype,
    inputs,
    main_result,
    same,
    same_shape,
    shape,
    source,
    value,
)


def at_start(graph: Graph) -> Builder:
    return Builder(max(graph.find_nodes(op="placeholder")).next)


def _to_step(node: Node, new: list[Node], *whereabouts: Any, **changes: Any) -> None:
    """`whereabouts` are `attention_step`'s arguments from `place` to `most_keys`."""
    given = arguments(node) | changes
    if (
        given["causal"]
        or not same(shape(given["q"])[2], 1)
        or any(not same(shape(each)[2], 1) for each in new)
    ):
        raise NearMiss("its attention takes more than one new position")
    names = ("operands", "score", "zero_empty_rows", "q_tables", "k_tables", "rotary_width", "interleaved")
    sizes = shape(given["k"])[1], shape(given["v"])[3]
    (result,) = Builder(node).fused(
        attention_step, given["q"], new, *map(given.get, names), *whereabouts, *sizes, given["sinks"]
    )
    main_result(node).replace_all_uses_with(result)


def append_in_place(held: list[Node], after: list[Node], *whereabouts: Any) -> None:
    node = after[0].args[0] if after[0].args else None
    if not (calls(node, attention) and [each.args for each in after] == [(node, 1), (node, 2)]):
        raise NearMiss("a cache is extended outside a fused attention")
    assert isinstance(node, Node)
    if list(arguments(node)["past"]) != held:
        raise NearMiss("a cache is replaced rather than extended")
    _to_step(node, inputs(node)[1:3], *whereabouts)
    # A later layer that shares the cache writes the same position again, and so need not wait to read it.
    style = {
        name: arguments(node)[name] for name in ("rotary_width", "interleaved") if arguments(node)["k_tables"]
    }
    for sharer in _readers(after):
        if not arguments(sharer)["q_tables"] or style.items() <= arguments(sharer).items():
            _to_step(sharer, inputs(node)[1:3], *whereabouts, k_tables=arguments(node)["k_tables"], **style)


def _readers(cache: list[Node]) -> list[Node]:
    """The attentions that take these keys and values as they are."""
    given = {node: arguments(node) for node in cache[0].users if calls(node, attention)}
    plain = {"k": cache[0], "v": cache[1], "cache": "none", "k_tables": []}
    return [node for node in given if plain.items() <= given[node].items()]


def read_in_place(held: list[Node], after: list[Node], place: Node, seen: Node, most_keys: Any) -> None:
    if held != after:
        raise NearMiss("it changes the keys or values of the source")
    for node in _readers(held):
        _to_step(node, [], place, seen, None, 0, most_keys)


class Update(NamedTuple):
    """A write at the step's end: of the whole state, or at `newest + offset` along `axis`."""

    state: Node
    new: Node
    axis: int | None = None
    offset: int = 0


def carried(
    state: Node, grows: bool, result: int, length: Any, beams: tuple[Node, Node] | None
) -> list[Update]:
    """For a part of a layer's state that lies in a buffer. Under beams its rows follow their sequences."""
    b, readers, after = at_start(state.graph), list(state.users), source(state.graph.output_node())[result]
    if grows:
        if not calls(after, CAT) or len(source(after)) != 2 or source(after)[0] is not state:
            raise NearMiss("a cache is replaced rather than extended")
        (_, new), axis = inputs(after)
        if not same(shape(new)[axis], 1) or not same(shape(after)[axis], length):
            raise NearMiss("a cache grows by other than one position")
        state.meta["val"] = value(state).new_empty(
            (*shape(state)[:axis], length + 1, *shape(state)[axis + 1 :])
        )
    elif not same_shape(shape(after), shape(state)) or dtype(after) != dtype(state):
        raise NearMiss("a layer's state changes its shape")
    now = state
    if beams and same_shape(shape(state)[:1], shape(beams[0])[:1]):  # A counter has no rows.
        previous = b.reshape(b.call(aten.sub.Tensor, beams[1], 1), [1])
        previous = b.call(aten.clamp_min.default, previous, 0)  # A surplus step may follow a single token.
        parents = b.reshape(b.call(aten.index_select.default, beams[0], 1, previous), shape(beams[0])[:1])
        now = b.call(aten.index_select.default, state, 0, parents)
    seen = b.slice(now, axis, 0, length - 1) if grows else now
    for reader in readers:
        reader.replace_input_with(state, seen)
    if not grows:
        return [Update(state, source(state.graph.output_node())[result])]
    return [Update(state, now)] * bool(beams) + [Update(state, new, axis)]


def new_column(state: Node, after: Node, length: Any) -> Update:
    if calls(after, CAT) and len(source(after)) == 2 and inputs(after)[1] == len(shape(state)) - 1:
        old, new = source(after)
        is_old = calls(old, SLICE) and source(old) is state and inputs(old)[2] == 0
        if is_old and same(shape(old)[-1], length) and same(shape(new)[-1], 1):
            return Update(state, new, -1, 1)
    raise NearMiss("a mask or a list of positions changes other than by one new column")
