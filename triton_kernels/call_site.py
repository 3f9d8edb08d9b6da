"""How compiled code calls an operator.

The dispatcher costs more host time than a launch does, and so does finding the launch's replay (see
`runner.py`). So the code calls a `CallSite`, which remembers the replay that served that line last.
"""

import ast
import hashlib
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ..torch_internals import is_profiling, profiler_range


class _Witness(threading.local):
    replays: list[tuple[Callable[..., Any], list[Tensor], list[Tensor]]] | None = None
    """While this is a list, the runner adds each replay that it uses, with its inputs and results."""


witness = _Witness()


def _are(left: Sequence[Any], right: Sequence[Any]) -> bool:
    return len(left) == len(right) and all(map(operator.is_, left, right))


class CallSite:
    def __init__(self, label: str, function: Callable[..., Any], learns: bool = True) -> None:
        self.replay: Callable[..., Any] | None = None
        self._label, self._function, self._learns = label, function, learns

    def call(self, *args: Any) -> Any:
        with profiler_range(self._label):
            return self._learn(args) if self._learns else self._function(*args)

    def _learn(self, args: tuple[Any, ...]) -> Any:
        """Keeps the replay if it did all of the call's work: not if, say, a cache was grown around it."""
        seen: list[Any] = []
        witness.replays = seen
        try:
            results = self._function(*args)
        finally:
            witness.replays = None
        flat = (each for given in args for each in (given if isinstance(given, list) else [given]))
        tensors = [each for each in flat if isinstance(each, Tensor)]
        is_whole = len(seen) == 1 and _are(seen[0][1], tensors) and isinstance(results, list)
        # A float32 product depends on the TF32 setting of the moment.
        is_half = all(each.dtype != torch.float32 for each in tensors[:2])
        self._learns = is_whole and _are(seen[0][2], results) and is_half
        self.replay = seen[0][0] if self._learns else None
        return results

    def quick(self) -> Callable[..., Any] | None:
        """The replay to try first. A profile needs the label instead."""
        return None if is_profiling() else self.replay


def flat_call(site: CallSite, args: Sequence[Any]) -> tuple[Callable[..., Any], tuple[fx.Node, ...]]:
    """A call in a graph as a function of its nodes alone, with the nodes to pass."""
    nodes: list[fx.Node] = []
    fx.map_arg(args, nodes.append)
    gap: Any = ...
    template = fx.map_arg(args, lambda _: gap)

    def call(*given: Any) -> Any:
        if (replay := site.quick()) and (results := replay(*given)):
            return results
        take = iter(given).__next__
        return site.call(
            *[
                [take() if each is gap else each for each in argument]
                if isinstance(argument, list)
                else (take() if argument is gap else argument)
                for argument in template
            ]
        )

    return call, tuple(nodes)


def call_source(sites: str, holds_tensors: list[bool], result: str, arguments: list[str]) -> list[str]:
    """Inductor's lines for a call. `sites` is an expression for a `defaultdict` of `CallSite`s."""
    tensors, settings = [], [result]
    for argument, is_tensor in zip(arguments, holds_tensors, strict=True):
        parsed = ast.parse(argument, mode="eval").body
        items = [ast.unparse(each) for each in (parsed.elts if isinstance(parsed, ast.List) else [parsed])]
        tensors += [each for each in items if is_tensor and each != "None"]
        settings.append(str([each == "None" for each in items]) if is_tensor else argument)
    # A replay checks its tensors but not the settings, so only lines with equal settings may share a site.
    key = hashlib.sha256(repr(settings).encode()).hexdigest()[:16]
    replay = f"(replay := site.quick()) and replay({', '.join(tensors)})"
    return [f"site = {sites}[{key!r}]", f"{result} = ({replay}) or site.call({', '.join(arguments)})"]
