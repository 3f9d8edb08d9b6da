"""Reaches the inner models of a wrapper whose methods call them, or call their `generate`.

The wrapper may hold them in any way, so for the length of its call the models themselves get a switch. That
leads to the compiled function only inside this call; other threads get the usual one.
"""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.nn import Module

from .torch_internals import COMPILED_CALL, call_without_compiled_form, leave_out_of_replicas
from .transformers_internals import OwnGenerate

Detours = Mapping[tuple[Module, str], Callable[..., Any]]
"""By the model and the attribute that each stands in for."""

_ACTIVE: contextvars.ContextVar[Detours | None] = contextvars.ContextVar("detours", default=None)
_LOCK = threading.Lock()


def inner_generators(wrapper: Module) -> list[Module]:
    """The outermost models inside `wrapper` that can generate."""
    found = []
    for child in wrapper.children():
        found += [child] if callable(getattr(type(child), "generate", None)) else inner_generators(child)
    return found


def inner_networks(wrapper: Module) -> list[Module]:
    """Its children that are more than one layer."""
    return [child for child in wrapper.children() if any(True for _ in child.children())]


class _Switch:
    attribute, users = COMPILED_CALL, 0

    def __init__(self, model: Module) -> None:
        self.model, self.stock = model, call_without_compiled_form(model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (_ACTIVE.get() or {}).get((self.model, self.attribute), self.stock)(*args, **kwargs)


leave_out_of_replicas(_Switch)


class _GenerateSwitch(OwnGenerate, _Switch):  # type: ignore[misc]
    attribute = "generate"


@contextlib.contextmanager
def _switched(model: Module, attribute: str) -> Iterator[None]:
    """A model that has its own, as after `model.compile()`, keeps that."""
    kind = _GenerateSwitch if attribute == "generate" else _Switch
    with _LOCK:
        switch = vars(model).setdefault(attribute, kind(model))
        if isinstance(switch, _Switch):
            switch.users += 1
    try:
        yield
    finally:
        with _LOCK:
            if isinstance(switch, _Switch):
                switch.users -= 1
                if not switch.users and vars(model).get(attribute) is switch:
                    del vars(model)[attribute]


@contextlib.contextmanager
def delegating(detours: Detours) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        undo.callback(_ACTIVE.reset, _ACTIVE.set(detours))
        for place in detours:
            undo.enter_context(_switched(*place))
        yield
