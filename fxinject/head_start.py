"""Starts a replay before Dynamo checks the call's guards, which takes about as long as the replay itself.

The guards still decide. Only if they pass, and the call then asks for this very recording with these very
tensors, does it get the results. Otherwise nobody reads them.
"""

import operator
import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor, UntypedStorage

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
