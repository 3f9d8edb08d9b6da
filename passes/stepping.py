"""Turns the graph of one decode step into a graph that serves every step, and so can be replayed.

The traced step takes its state at some length and returns it one position longer. Here each kind of state
is proved to change only as its role says, and then changes in place, in memory of a fixed capacity.
"""

import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import SymInt
from torch.fx import Graph, Node

from .builder import Builder, hoist, replace
from .cleanup import clean_up
from .layout import refresh
from .lengths import Lengths
from .nodes import (
    CAT,
    NearMiss,
    aten,
    calls,
    inputs,
    is_fused,
    is_pinned,
    is_tensor,
    results,
    shape,
    source,
    value,
)
from .padding import pad
from .private_writes import remove_private_writes
from .replayable import obstacle
from .sizes import inline_sizes, size_text
from .splits import Share
from .updates import append_in_place, at_start, carried, new_column, read_in_place


class Role(enum.Enum):
    TOKENS = "[batch, length + 1]: the tokens so far and a spare column, which the search fills"
    GROWING = "[..., length + 1]: as a mask is, with a spare column for the step to fill"
    SOURCE = "[batch, source, ...]: what an encoder left, which never changes"
    OWN_CACHE = "[batch, heads, length - 1, size]: keys or values, which the step appends to"
    SOURCE_CACHE = "[batch, heads, source, size]: keys or values that the step only reads"
    HISTORY = "[batch, length - 1, ...]: anything else of a layer's that the step appends to"
    RECURRENT = "[batch, ...]: what a state-space layer or a convolution carries, which the step replaces"


class Part(NamedTuple):
    """One tensor of the state. A cache's keys come directly before its values."""

    role: Role
    window: int = 0
    """How many past positions a cache keeps; 0 for all."""
    heads: Share | None = None
    """Which heads of a cache each rank holds, if it is split."""


CACHES = (Role.OWN_CACHE, Role.SOURCE_CACHE)
_CARRIED = (Role.HISTORY, Role.RECURRENT)
PLACE_WIDTH = 4
"""A cache's row in the table of places: three numbers, padded so that all rows are aligned alike."""

_LIBRARY = torch.library.Library("fxinject", "FRAGMENT")
_LIBRARY.define("step(Tensor[] before, Tensor[] after, Tensor logits) -> Tensor")
torch.library.register_fake("fxinject::step", lambda before, after, logits: logits.new_empty(0), lib=_LIBRARY)
mark_step = torch.ops.fxinject.step.default
"""Tells a trace which of its tensors are the state. It is never run."""


@dataclasses.dataclass
class Stepping:
    """The new graph takes the old one's inputs; the parts listed in `used`; the index of the newest token;
    the source's length; the table of places; and with `beams`, their origins. It returns the logits.

    Caches that a fused attention holds are not among those parts. Any other has length + 1 positions.
    """

    parts: Sequence[Part]
    beams: bool
    used: list[int] = dataclasses.field(default_factory=list)
    length: str = ""
    source_length: str = ""
    """The names of the symbols for these two, or their values if the trace has fixed them."""
    _added: list[tuple[list[str], torch.dtype, torch.device]] = dataclasses.field(default_factory=list)
    _state: list[Node] = dataclasses.field(default_factory=list)

    def expose_state(self, graph: Graph) -> None:
        """Makes the marked state inputs and outputs, before any rule runs."""
        (mark,) = graph.find_nodes(op="call_function", target=mark_step)
        before, after, logits = inputs(mark)
        self._state = [_add_input(graph, value(node)) for node in before]
        graph.output_node().args = ((logits, *after),)
        graph.erase_node(mark)
        for old, new in zip(before, self._state, strict=True):
            replace(old, new)
        inline_sizes(graph)
        remove_private_writes(graph, math.inf)  # Any write would keep the step from being replayed.

    def __call__(self, graph: Graph) -> None:
        after = list(source(graph.output_node())[1:])
        by_role = {part.role: node for part, node in zip(self.parts, self._state, strict=True)}
        tokens = value(by_role[Role.TOKENS])
        length_size = tokens.shape[1] - 1
        source_size = shape(by_role[Role.SOURCE_CACHE])[2] if Role.SOURCE_CACHE in by_role else 0
        self.length, self.source_length = size_text(length_size), size_text(source_size)
        caches = [place for place, part in enumerate(self.parts) if part.role in CACHES][::2]
        newest, source_length = (_add_input(graph, tokens.new_empty(())) for _ in range(2))
        places = _add_input(graph, tokens.new_empty((len(caches), PLACE_WIDTH)))
        origins = _add_input(graph, tokens.new_empty(tokens.shape, dtype=torch.int32)) if self.beams else None

        first, beams = at_start(graph), (origins, newest) if origins else None
        kept = [place for place, part in enumerate(self.parts) if part.role in _CARRIED]
        for row, place in enumerate(caches):
            where = first.slice(first.reshape(first.slice(places, 0, row, row + 1), [PLACE_WIDTH]), 0, 0, 3)
            held, (role, window, heads) = self._state[place : place + 2], self.parts[place]
            if role is Role.SOURCE_CACHE:
                read_in_place(held, after[place : place + 2], where, source_length, source_size)
            elif calls(after[place], CAT) and not window and not heads:
                kept += [place, place + 1]
            else:
                append_in_place(held, after[place : place + 2], where, newest, origins, window, length_size)
        updates = []
        for place, (part, old) in enumerate(zip(self.parts, self._state, strict=True)):
            if part.role is Role.GROWING:
                updates.append(new_column(old, source(graph.output_node())[1 + place], length_size))
            elif place in kept:
                updates += carried(old, part.role is not Role.RECURRENT, 1 + place, length_size, beams)
            elif part.role is Role.SOURCE and old is not after[place]:
                raise NearMiss("it replaces what the encoder left")
        graph.output_node().args = ((source(graph.output_node())[0], *(each.new for each in updates)),)
        clean_up(graph)
        _make_constants_on(graph, tokens.device)
        if reason := obstacle(graph, tokens.device):
            raise NearMiss(reason)

        length = at_start(graph).call(aten.add.Tensor, newest, 1)
        scalars: Any = ((length_size, length), (source_size, source_length))
        pad(graph, Lengths(graph, {size.node.expr: node for size, node in scalars if _is_symbolic(size)}))
        logits, *news = source(graph.output_node())
        last = Builder(graph.output_node())
        for update, new in zip(updates, news, strict=True):
            if update.axis is None:
                last.call(aten.copy_.default, update.state, new)
            else:
                position = last.reshape(last.call(aten.add.Tensor, newest, update.offset), [1])
                last.call(aten.index_copy_.default, update.state, update.axis, position, new)
        graph.output_node().args = ((logits,),)
        clean_up(graph)
        added = map(
            value, filter(None, [*self._used_state(graph, kept), newest, source_length, places, origins])
        )
        self._added = [([*map(size_text, each.shape)], each.dtype, each.device) for each in added]
        # Masks and tables move to the front, so that the fused kernels follow each other directly.
        hoist(graph, _is_leftover)

    def added_inputs(self, old_inputs: Sequence[Any]) -> list[torch.Tensor]:
        """Examples of them, for a graph that has come from the store. Needs the graph's fake mode."""
        symbols = {size_text(each): each for each in old_inputs if isinstance(each, SymInt)}
        return [
            torch.empty([eval(size, {}, symbols) for size in sizes], dtype=dtype, device=device)
            for sizes, dtype, device in self._added
        ]

    def _used_state(self, graph: Graph, kept: list[int]) -> list[Node]:
        """Drops the rest, and lets go of all of it, since nodes cannot be stored."""
        state, self._state = self._state, []
        for place, (part, node) in enumerate(zip(self.parts, state, strict=True)):
            if not node.users:
                graph.erase_node(node)
            elif part.role in CACHES and place not in kept:
                raise NearMiss("it reads a cache outside a fused attention")
            else:
                self.used.append(place)
        return [state[place] for place in self.used]


def _is_symbolic(size: Any) -> bool:
    return isinstance(size, SymInt) and size.node.expr.is_Symbol


def _add_input(graph: Graph, example: torch.Tensor) -> Node:
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        node = graph.placeholder("state")
    node.target, node.meta["val"] = node.name, example
    return node


def _make_constants_on(graph: Graph, device: torch.device) -> None:
    """Models make tables and small numbers on the CPU, which a replay would not do again."""
    for node in graph.nodes:
        is_elsewhere = any(isinstance(each, torch.Tensor) and each.device != device for each in results(node))
        if is_elsewhere and node.op == "call_function" and not is_pinned(node):
            if "device" in node.kwargs and not node.all_input_nodes:
                node.update_kwarg("device", device)
            if all(value(each).device == device for each in filter(is_tensor, node.all_input_nodes)):
                refresh(node)


def _is_leftover(node: Node) -> bool:
    stays = is_fused(node) or node.target in (aten.index_copy_.default, aten.copy_.default)
    return node.op in ("call_function", "get_attr") and not stays
