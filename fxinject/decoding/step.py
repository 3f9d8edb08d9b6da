"""One turn of transformers' loop, as a function to trace."""

from typing import Any

import torch
from torch import Tensor

from ..passes.stepping import Role, mark_step
from ..search import Unsupported
from ..torch_internals import call_without_compiled_form
from ..transformers_internals import advanced, layers_of
from .state import Item


def is_known_change(changed: str, attribute: str) -> bool:
    """Whether `step_function` accounts for a side effect of the step, as Dynamo describes it."""
    return changed.startswith("L['args'][0]") and (
        attribute in ("keys", "values") or changed.endswith(".is_updated")
    )


def step_function(model: Any, items: tuple[Item, ...], device: torch.device) -> Any:
    """The step, on a state of the given sizes. It is only ever traced.

    The state is made inside the trace, so that all its tensors share their symbols and need no guards.
    """
    forward = call_without_compiled_form(model)

    def step(others: dict[str, Any], batch: Tensor, length: Tensor, source: Tensor) -> Tensor:
        if not torch.compiler.is_dynamo_compiling():
            raise Unsupported("torch.compile is switched off")
        now = length.shape[0]
        sizes = {"batch": batch.shape[0], "source": source.shape[0], "past": now - 1, "room": now + 1}
        before = [
            torch.empty([sizes.get(size, size) for size in item.shape], dtype=item.dtype, device=device)  # type: ignore[arg-type]
            for item in items
        ]
        arguments = dict(others)
        fields: dict[str, dict[str, Tensor]] = {}
        cache = others[items[1].path[0]]
        layers, flags = layers_of(cache), dict(getattr(cache, "is_updated", {}))
        for place, (item, tensor) in enumerate(zip(items, before, strict=True)):
            if item.part.role is Role.GROWING:
                arguments[item.path[0]] = tensor[..., :now].contiguous()
            elif item.part.role is Role.SOURCE and len(item.path) == 1:
                arguments[item.path[0]] = tensor
            elif item.part.role is Role.SOURCE:
                fields.setdefault(item.path[0], {})[item.path[1]] = tensor
            elif place % 2:  # Keys; their values follow.
                layer = layers[item.path[1]]
                layer.keys, layer.values = tensor, before[place + 1]
        for name, given in fields.items():
            arguments[name] = others[name](**given)

        tokens = before[0][:, :now]
        inputs = model.prepare_inputs_for_generation(tokens, next_sequence_length=1, **arguments)
        outputs = forward(**inputs, return_dict=True)
        updated = advanced(model, outputs, arguments)

        growing = [item.path[0] for item in items if item.part.role is Role.GROWING]
        if any(name not in growing and each is not arguments[name] for name, each in updated.items()):
            raise Unsupported("a step replaces one of the model's arguments")
        if flags != getattr(cache, "is_updated", {}):
            raise Unsupported("a step fills the source's cache")
        after = list(before)
        for place, item in enumerate(items):
            if item.part.role is Role.GROWING:
                after[place] = updated[item.path[0]]
            elif item.part.role is not Role.SOURCE and place % 2:
                after[place], after[place + 1] = layers[item.path[1]].keys, layers[item.path[1]].values
        return mark_step(before, after, outputs.logits[:, -1])

    return step
