"""Lets the passes see plain tensors where a model has subclasses, as quantised weights are.

A *wrapper* is made of other tensors, and is opened. Any other subclass that leaves PyTorch's dispatch alone
is plain memory, and Dynamo has already written what it overrides into the graph.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, fx
from torch.nn import Parameter

from .torch_internals import (
    as_fake,
    as_plain_tensors,
    count_as_weights,
    has_own_dispatch,
    is_weight,
    wrapped_tensors,
    wrapper_maker,
)


def is_plain_memory(each: Any) -> bool:
    """Whether it is a subclass of the second kind."""
    return isinstance(each, Tensor) and type(each) not in (Tensor, Parameter) and not has_own_dispatch(each)


def plain_parts(inputs: Sequence[Any]) -> list[Any]:
    parts = []
    for each in inputs:
        inner = wrapped_tensors(each)
        parts += plain_parts(inner) if inner else [each]
    return parts


def _assembler(example: Tensor) -> Callable[[Iterator[Tensor]], Tensor]:
    """Makes a tensor like `example` from its plain parts. It holds on to none of the example's."""
    if not (inner := wrapped_tensors(example)):
        return next
    make, assemblers = wrapper_maker(example), [*map(_assembler, inner)]
    return lambda parts: make([assemble(parts) for assemble in assemblers])


def _has_fixed_shape(example: Tensor) -> bool:
    return all(type(size) is int for size in example.shape) and all(
        map(_has_fixed_shape, wrapped_tensors(example))
    )


def opened(module: fx.GraphModule, inputs: Sequence[Any]) -> tuple[fx.GraphModule, Sequence[Any]]:
    """A graph that takes `plain_parts(inputs)`, and those. A trace of it records what each wrapper does with
    its parts. Without subclasses, or with a wrapper whose shape varies, both stay as they are."""
    wrappers = [each for each in inputs if wrapped_tensors(each)]
    has_subclasses = wrappers or any(map(is_plain_memory, inputs))
    if not has_subclasses or not all(map(_has_fixed_shape, as_fake(wrappers))):
        return module, inputs
    count_as_weights(plain_parts([*filter(is_weight, wrappers)]))
    graph = copy.deepcopy(module.graph)
    nodes = graph.find_nodes(op="placeholder")
    first_call = next(node for node in graph.nodes if node.op != "placeholder")
    for node, example in zip(nodes, inputs, strict=True):
        if not wrapped_tensors(example):
            continue
        with graph.inserting_before(node):
            parts = [
                graph.placeholder(f"{node.name}_{place}") for place in range(len(plain_parts([example])))
            ]
        with graph.inserting_before(first_call):
            node.replace_all_uses_with(graph.call_function(_taking_parts(_assembler(example)), tuple(parts)))
        graph.erase_node(node)
    return fx.GraphModule(module, graph), plain_parts(inputs)


def _taking_parts(assemble: Callable[[Iterator[Tensor]], Tensor]) -> Callable[..., Tensor]:
    def assembled(*parts: Tensor) -> Tensor:
        return assemble(iter(parts))

    return assembled


@dataclasses.dataclass
class OnPlainParts:
    function: Callable[..., Any]

    def __call__(self, *inputs: Any) -> Any:
        parts = plain_parts(inputs)
        with as_plain_tensors():
            return self.function(*parts)
