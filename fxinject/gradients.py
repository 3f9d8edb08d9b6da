"""Lets a call outside `no_grad` run fused. Only if `backward()` follows does the original graph run too."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx


def _requires_grad(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def needs_gradients(inputs: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(map(_requires_grad, inputs))


def with_gradients(
    fused: Callable[..., Any], graph: fx.GraphModule, inputs: Sequence[Any]
) -> Callable[..., Any]:
    """`fused`, with the gradients of `graph`."""
    results: Any = graph.graph.output_node().args[0]
    tracked = [
        isinstance(node, fx.Node) and _requires_grad(node.meta.get("example_value")) for node in results
    ]
    devices = {each.device.type for each in inputs if isinstance(each, Tensor)} & {"cpu", "cuda"}
    autocast = [
        (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)) for device in devices
    ]

    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, originals: Sequence[Any], *inputs: Any) -> Any:
            context.set_materialize_grads(False)
            context.save_for_backward(*(each if isinstance(each, Tensor) else None for each in inputs))
            context.sizes = [None if isinstance(each, Tensor) else each for each in inputs]
            # Detached, or autograd would refuse in-place updates of the results that are views.
            outputs = [each.detach() if isinstance(each, Tensor) else each for each in fused(*originals)]
            untracked = (each for each, needed in zip(outputs, tracked, strict=True) if not needed)
            context.mark_non_differentiable(*(each for each in untracked if isinstance(each, Tensor)))
            return tuple(outputs)

        @staticmethod
        def backward(context: Any, *gradients: Tensor | None) -> Any:
            twice = torch.is_grad_enabled()
            with torch.enable_grad(), contextlib.ExitStack() as modes:
                for mode in autocast:
                    modes.enter_context(torch.autocast(*mode))
                # Views, so that gradients stop here even if one input was computed from another.
                saved = zip(context.saved_tensors, context.sizes, strict=True)
                inputs = [size if tensor is None else tensor.view_as(tensor) for tensor, size in saved]
                outputs = graph(*inputs)
            used = [pair for pair in zip(outputs, gradients, strict=True) if pair[1] is not None]
            wanted = [
                each for each, needed in zip(inputs, context.needs_input_grad[1:], strict=True) if needed
            ]
            ends, seeds = [end for end, _ in used], [seed for _, seed in used]
            found = iter(torch.autograd.grad(ends, wanted, seeds, allow_unused=True, create_graph=twice))
            return None, *(next(found) if needed else None for needed in context.needs_input_grad[1:])

    def call(*inputs: Any) -> Any:
        # The caller may overwrite an activation that eager's backward pass would not have needed.
        return Fused.apply(inputs, *(each.clone() if type(each) is Tensor else each for each in inputs))

    return call
