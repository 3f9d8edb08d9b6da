"""Starts a replay before Dynamo checks the call's guards, which takes about as long as the replay itself.

The guards still decide. Only if they pass, and the call then asks for this very recording with these very
tensors, does it get the results. Otherwise nobody reads them.
"""

import contextvars
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor, UntypedStorage, fx

from .host_tables import HostTables
from .torch_internals import input_reader, run_before_guards

if TYPE_CHECKING:
    from .replays import Replays

_OFFERED = contextvars.ContextVar[Callable[[dict[str, Any]], None] | None]("offered", default=None)
"""For the frame being compiled, whose guards do not exist yet."""

_PRICE = 16
"""In calls. A wasted start has to be earned back, so a graph that often guesses wrong seldom tries."""


class Weights:
    """Where some weights lay. It keeps none of them alive."""

    def __init__(self, tensors: Sequence[Tensor], addresses: bytes) -> None:
        storages = [each.untyped_storage() for each in tensors]
        self.addresses = addresses
        self._storages, self._starts = (
            [*map(weakref.ref, storages)],
            [*map(UntypedStorage.data_ptr, storages)],
        )

    def can_be_read(self) -> bool:
        """Memory that has been freed may have gone back to the driver."""
        storages: Any = map(operator.call, self._storages)
        try:
            return [*map(UntypedStorage.data_ptr, storages)] == self._starts
        except TypeError:  # One is gone.
            return False


class Budget:
    def __init__(self) -> None:
        self._credit = 2 * _PRICE

    def allows_start(self) -> bool:
        return self._credit >= _PRICE

    def note_start(self) -> None:
        self._credit -= _PRICE

    def note_call(self, was_started: bool) -> None:
        self._credit = min(self._credit + (_PRICE if was_started else 1), 2 * _PRICE)


def offer(replays: "Replays", source: fx.GraphModule, tables: HostTables | None) -> None:
    """For replays that take the inputs of Dynamo's graph `source`, any scales, and last the `tables`."""
    places, count = replays.brought, len(source.graph.find_nodes(op="placeholder"))
    own = [place for place in places if place < count]
    added = [place for place in places if place >= count]
    if not (read := input_reader(source, own)):
        return
    # PyTorch never frees a frame's guards.
    weak_replays, weak_tables = weakref.proxy(replays), tables and weakref.proxy(tables)

    def with_tables(variables: dict[str, Any]) -> list[Any]:
        assert weak_tables
        given = dict(zip(own, read(variables), strict=True))
        given.update(zip(added, weak_tables.kept(given), strict=True))
        return [given[place] for place in places]

    bring = with_tables if tables else read
    _OFFERED.set(lambda variables: weak_replays.start_early(lambda: bring(variables)))


def compile_with_head_start(compile_frame: Callable[[], Any]) -> Any:
    """Puts what the frame's graph offers among its guards."""
    token = _OFFERED.set(None)
    try:
        compiled = compile_frame()
        if start := _OFFERED.get():
            run_before_guards(compiled, start)
        return compiled
    finally:
        _OFFERED.reset(token)
