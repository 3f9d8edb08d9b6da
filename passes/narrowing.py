"""Chooses the weights that become narrow, and has the graph take their codes and scales.

The first graph that reads a weight decides its form. Each then stands for `widen(codes, scales)`, which is
right for any reader, and which `codes.py` folds into those that can read codes.
"""

import dataclasses
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..quantising import empty_narrow
from ..triton_kernels.widen import widen
from .builder import just_after
from .codes import products, view_of, weights_of
from .nodes import (
    CAST,
    EMBEDDING,
    KERNEL_DTYPES,
    VIEWS,
    NearMiss,
    calls,
    dtype,
    is_pinned,
    rank,
    shape,
    source,
    value,
)
from .routing import routers
from .sharding import Note

LEAST_SIDE = 32
"""Smaller matrices, as adapters have, save nothing and lose much."""
_MANY_ROWS = 16384


def format_for_tied_tables(kind: str) -> str:
    """As a head, a tied table loses the most: in int4, GPT-2's makes its perplexity twenty times as high."""
    return kind if kind == "lossless" else "int8"


@dataclasses.dataclass(frozen=True)
class Form:
    kind: str
    is_transposed: bool
    """Whether the weight is stored [depth, width]. Its codes never are."""
    is_tied: bool = dataclasses.field(default=False, compare=False)

    def described(self) -> str:
        return self.kind + " of its transpose" * self.is_transposed

    def oriented(self, weight: Tensor) -> Tensor:
        """Turns the weight as stored into the matrix that is narrowed, and back."""
        return weight.mT if self.is_transposed else weight

    def empty(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return empty_narrow(self.oriented(weight), self.kind)


Fits = Callable[[int, Form], bool]
"""Whether the values of the weight at a place can take a form."""


def _reads(node: Node) -> Iterator[tuple[Node, Node]]:
    """What reads a weight, with the view or cast of it that each takes."""
    for user in node.users:
        yield from _reads(user) if calls(user, CAST, *VIEWS) else [(user, node)]


def _base_of(weight: Node) -> Node:
    return view.base if (view := view_of(weight)) else weight


@dataclasses.dataclass
class Narrowing:
    """The new graph takes codes in each narrow weight's place. Their scales follow Dynamo's last input."""

    kind: str
    count: int
    """Of Dynamo's inputs."""
    matrices: dict[int, tuple[int, ...]]
    """The shapes of the weights that are matrices or stacks, by place, before any split over ranks."""
    read_whole: list[int]
    """Those that an earlier graph has left whole."""
    shared: list[int]
    """Those that several layers hold. One graph may read a tied table only as a table, or only as a head."""
    forms: dict[int, Form]
    """Those that are narrow. The pass adds to them."""
    written: list[int] = dataclasses.field(default_factory=list)
    """Those that the graph may write to. The pass finds them."""

    def __call__(self, graph: Graph, note: Note, fits: Fits) -> None:
        placeholders = list(graph.find_nodes(op="placeholder"))
        self._choose(graph, placeholders, note, fits)
        self.written = [place for place in self.matrices if is_pinned(placeholders[place])]
        last, first = placeholders[self.count - 1], just_after(placeholders[-1])
        for place, form in sorted(self.forms.items()):
            if is_pinned(codes := placeholders[place]):
                raise NearMiss("it writes to a narrow weight, or reads its raw memory")
            with graph.inserting_after(last):
                scales = last = graph.placeholder(f"scales_{place}")
            users, whole = list(codes.users), form.oriented(value(codes))
            codes.meta["val"], scales.meta["val"] = form.empty(value(codes))
            (matrix,) = first.fused(widen, codes, scales, None, whole.shape[-1], whole.dtype)
            matrix = first.transpose(matrix) if form.is_transposed else matrix
            for user in users:
                user.replace_input_with(codes, matrix)

    def _choose(self, graph: Graph, placeholders: list[Node], note: Note, fits: Fits) -> None:
        takers, choosing = set(products(graph)), routers(graph)
        groups = [{*map(_base_of, weights_of(each))} for each in takers]
        chosen: dict[Node, Form] = {}

        def leave(weight: Node, reason: object) -> None:
            note(next(_reads(weight), (weight,))[0], f"a weight stays whole: {reason}")

        for place in self.matrices:
            if place not in self.forms and (weight := placeholders[place]).users:
                try:
                    form = self._form_for(place, weight, takers, choosing)
                    if not fits(place, form):
                        raise NearMiss("its values span more exponents than 'lossless' has room for")
                    chosen[weight] = form
                except NearMiss as miss:
                    leave(weight, miss)
        # An operator takes codes for all of its weights or for none.
        given = {placeholders[place] for place in self.forms}
        while mixed := {
            x for group in groups if group - given - chosen.keys() for x in group & chosen.keys()
        }:
            for weight in sorted(mixed):
                del chosen[weight]
                leave(weight, "another weight of the same gate or experts does")
        self.forms |= {place: chosen[node] for place, node in enumerate(placeholders) if node in chosen}

    def _form_for(self, place: int, weight: Node, takers: set[Node], choosing: set[Node]) -> Form:
        reads = list(_reads(weight))
        others = [read for read in reads if not (calls(read[0], EMBEDDING) and source(read[0]) is weight)]
        is_tied = place in self.shared or 0 < len(others) < len(reads)
        kind = format_for_tied_tables(self.kind) if is_tied else self.kind
        if is_pinned(weight):
            raise NearMiss("the graph writes to it, or reads its raw memory")
        if any(reader in choosing for reader, _ in reads):
            raise NearMiss("it is a router, whose choices would change")
        if min(self.matrices[place][-2:]) < LEAST_SIDE:
            raise NearMiss(f"it has a side under {LEAST_SIDE}")
        if not others and self.matrices[place][0] < _MANY_ROWS:
            raise NearMiss(f"it is a table with fewer than {_MANY_ROWS:,} rows")
        if dtype(weight) not in ([torch.bfloat16] if kind == "lossless" else KERNEL_DTYPES):
            raise NearMiss(f"{kind!r} does not serve {dtype(weight)}")
        if not all(isinstance(size, int) for size in shape(weight)):
            raise NearMiss("its shape varies")
        ways = {False} if len(others) < len(reads) else set()
        for reader, taken in others:
            if reader not in takers or taken not in weights_of(reader):
                raise NearMiss(f"{reader.target} reads it, and not as the weight of a fused product")
            view = view_of(taken) if rank(taken) == rank(weight) else None
            if not (view and view.base is weight and view.suits(kind)):
                raise NearMiss("a product reads a view of it that is not a run of its rows of codes")
            ways.add(view.is_transposed)
        if len(ways) != 1:
            raise NearMiss("it is read both as it is and transposed")
        if place in self.read_whole:
            raise NearMiss("an earlier graph reads it whole")
        return Form(kind, ways.pop(), is_tied)
