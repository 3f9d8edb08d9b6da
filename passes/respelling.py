"""The table of respellings.

A respelling takes a builder at the call and the call's arguments. It returns the call's replacement, or None.
"""

from collections.abc import Callable
from typing import Any

from torch.fx import Node

Respelling = Callable[..., Node | None]
RESPELLINGS: dict[Any, Respelling] = {}


def respells(*operators: Any) -> Callable[[Respelling], Respelling]:
    def register(function: Respelling) -> Respelling:
        RESPELLINGS.update(dict.fromkeys(operators, function))
        return function

    return register
