"""Rotary embeddings whose frequencies depend on the length: transformers' `dynamic` and `longrope` kinds.

Before each use they compare a position on the device with a limit, which would break the step's graph. While
a call stays on one side of the limit that changes nothing, so the step runs on a twin that skips it.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers.modeling_rope_utils import dynamic_rope_update

from ..search import Unsupported

_UPDATE = dynamic_rope_update(lambda: None).__code__
_NO_GRAD = torch.no_grad()(lambda: None).__code__


def _kinds(module: Any) -> dict[str | None, str]:
    """Those that update, by the type of layer if the module serves several."""
    kinds = getattr(module, "rope_type", None)
    kinds = kinds if isinstance(kinds, dict) else {None: kinds}
    return {layer: kind for layer, kind in kinds.items() if kind == "longrope" or "dynamic" in str(kind)}


@functools.cache
def _without_update(kind: Any) -> type | None:
    forward = inspect.unwrap(kind.forward, stop=lambda each: each.__code__ is not _NO_GRAD)
    if forward.__code__ is not _UPDATE:
        return None
    return type(kind.__name__, (kind,), {"forward": forward.__wrapped__, "__module__": kind.__module__})


def _settle(twin: Any, layer: str | None, prompt: int, first: int, last: int) -> bool:
    """Gives the twin the frequencies of all steps, if there are such. Another thread may have switched them.

    The three numbers are the lengths that the module sees for the prompt and the first and last steps.
    """
    if _kinds(twin)[layer] != "longrope":
        limit = getattr(twin, f"{layer}_max_seq_len_cached", twin.max_seq_len_cached)
        return last <= limit and not first < twin.original_max_seq_len < limit
    prefix, settings = (
        (f"{layer}_", twin.config.rope_parameters[layer]) if layer else ("", twin.config.rope_parameters)
    )
    is_long, *others = {each > settings["original_max_position_embeddings"] for each in (prompt, first, last)}
    table = getattr(twin, f"{prefix}{'long' if is_long else 'original'}_inv_freq", None)
    setattr(twin, f"{prefix}inv_freq", table)
    return not others and table is not None


def _copy_of(module: torch.nn.Module, kind: type) -> Any:
    """It shares all members, but has tables of its own for them."""
    twin: Any = object.__new__(kind)
    vars(twin).update(
        {name: each.copy() if type(each) in (dict, set) else each for name, each in vars(module).items()}
    )
    return twin


def _with_fixed(module: Any, path: str) -> Any:
    if not path:
        return _copy_of(module, _without_update(module.__class__) or type(module))
    name, _, rest = path.partition(".")
    twin = _copy_of(module, type(module))
    twin.add_module(name, _with_fixed(module.get_submodule(name), rest))
    return twin


def with_fixed_frequencies(model: Any) -> Callable[[torch.Tensor | None, int, int], Any]:
    """Gives the model for a call's steps, from their positions, the tokens so far and the number of steps."""
    paths = [path for path, each in model.named_modules() if _kinds(each) and _without_update(each.__class__)]

    def model_for(positions: torch.Tensor | None, length: int, steps: int) -> Any:
        prompt, first, twin = length - 1, length, model
        if paths and positions is not None:
            prompt, first = (int(each.max()) + 1 for each in (positions[..., :-1], positions[..., -1]))
        for path in paths:
            twin = _with_fixed(twin, path)
            module = twin.get_submodule(path)
            if not all(_settle(module, layer, prompt, first, first + steps - 1) for layer in _kinds(module)):
                raise Unsupported("the rotary frequencies change before the call's last token")
        return twin

    return model_for
