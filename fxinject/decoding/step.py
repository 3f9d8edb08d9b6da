"""One turn of transformers' loop, as a function to trace."""

import re
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ..passes.stepping import Role, mark_step
from ..search import Unsupported
from ..torch_internals import call_without_compiled_form
from ..transformers_internals import advanced
from .state import Item, read_at, write_at


def is_known_change(fields: Collection[str], changed: str, attribute: str) -> bool:
    """Whether `step_function` accounts for a side effect of the step, as Dynamo describes it."""
    field = attribute or re.findall(r"[A-Za-z_]\w*", changed)[-1]
    return changed.startswith("L['args'][0]") and (field in fields or field == "is_updated")


def fields_of(items: tuple[Item, ...]) -> tuple[str, ...]:
    """The names under which the cache holds its tensors, or lists and dicts of them."""
    names = ([key for key in item.path if isinstance(key, str)][-1] for item in items if item.is_in_cache)
    return tuple(sorted(set(names)))


def _entries(others: dict[str, Any], items: tuple[Item, ...]) -> list[int]:
    holders = [read_at(others, item.path[:-1]) for item in items if item.is_in_cache]
    return [len(each) for each in holders if isinstance(each, (list, dict))]


def step_function(items: tuple[Item, ...], cache_name: str, device: torch.device) -> Any:
    """The step, on a state of the given sizes. It is only ever traced.

    The state is made inside the trace, so that all its tensors share their symbols and need no guards.
    """

    def step(others: dict[str, Any], model: Any, batch: Tensor, length: Tensor, source: Tensor) -> Tensor:
        if not torch.compiler.is_dynamo_compiling():
            raise Unsupported("torch.compile is switched off")
        now = length.shape[0]
        before = []
        for item in items:
            room = now - 1 if item.is_in_cache else now + 1
            sizes: dict[Any, Any] = {"batch": batch.shape[0], "source": source.shape[0], "room": room}
            before.append(
                torch.empty([sizes.get(size, size) for size in item.shape], dtype=item.dtype, device=device)
            )
        arguments = dict(others)
        fields: dict[str, dict[str, Tensor]] = {}
        cache = others[cache_name]
        entries, flags = _entries(others, items), dict(getattr(cache, "is_updated", {}))
        for item, tensor in zip(items, before, strict=True):
            if item.part.role is Role.GROWING:
                arguments[item.path[0]] = tensor[..., :now].contiguous()
            elif item.part.role is Role.SOURCE and len(item.path) == 1:
                arguments[item.path[0]] = tensor
            elif item.part.role is Role.SOURCE:
                fields.setdefault(item.path[0], {})[item.path[1]] = tensor
            elif item.is_in_cache:  # Writes to a copy are private, so the passes can remove them.
                write_at(others, item.path, tensor.clone() if item.part.role is Role.RECURRENT else tensor)
        for name, given in fields.items():
            arguments[name] = others[name](**given)

        tokens = before[0][:, :now]
        inputs = model.prepare_inputs_for_generation(tokens, next_sequence_length=1, **arguments)
        outputs = call_without_compiled_form(model)(**inputs, return_dict=True)
        updated = advanced(model, outputs, arguments)

        growing = [item.path[0] for item in items if item.part.role is Role.GROWING]
        if any(name not in growing and each is not arguments[name] for name, each in updated.items()):
            raise Unsupported("a step replaces one of the model's arguments")
        if flags != getattr(cache, "is_updated", {}):
            raise Unsupported("a step fills the source's cache")
        if entries != _entries(others, items):
            raise Unsupported("a step adds to a list in the cache")
        after = list(before)
        for place, item in enumerate(items):
            if item.part.role is Role.GROWING:
                after[place] = updated[item.path[0]]
            elif item.is_in_cache:
                after[place] = read_at(others, item.path)
        return mark_step(before, after, outputs.logits[:, -1])

    return step
