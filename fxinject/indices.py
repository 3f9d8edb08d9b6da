"""Makes a lookup out of range fail under Inductor as it does in eager.

Inductor counts a negative index from the end, so a token id of -100 would read a row without complaint. On a
CPU its own check may also fail inside a parallel region, which ends the process.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from .passes.nodes import aten

_PAST_ANY_TABLE = 2**31 - 1
_LOOKUPS: dict[Any, tuple[int, int]] = {
    F.embedding: (1, 0),
    **dict.fromkeys((torch.embedding, aten.embedding.default), (0, 1)),
    **dict.fromkeys((torch.index_select, "index_select", aten.index_select.default), (0, 2)),
}
"""Where the table and the indices stand among the arguments. An axis, if any, stands between them."""


def _checked(indices: Tensor, table: Tensor, axis: int) -> Tensor:
    if ((indices < 0) | (indices >= (table.shape[axis] if table.ndim else 1))).any():
        raise IndexError("index out of range in self")
    return indices.clone()


_LIBRARY = torch.library.Library("fxinject", "FRAGMENT")
_LIBRARY.define("checked(Tensor indices, Tensor table, int axis) -> Tensor")
_LIBRARY.impl("checked", _checked, "CompositeExplicitAutograd")
_LIBRARY.impl("checked", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake("fxinject::checked", lambda indices, *_: indices.clone(), lib=_LIBRARY)


def check_lookups(module: fx.GraphModule, on_cuda: bool) -> None:
    graph = module.graph
    for node in list(graph.nodes):
        places = _LOOKUPS.get(node.target) if node.op in ("call_function", "call_method") else None
        if not places or len(node.args) <= max(places):
            continue
        table, indices = (node.args[place] for place in places)
        with graph.inserting_before(node):
            if on_cuda:  # Fuses with the lookup, whose own assertion then fails.
                negative = graph.call_function(aten.lt.Scalar, (indices, 0))
                new = graph.call_function(aten.masked_fill.Scalar, (indices, negative, _PAST_ANY_TABLE))
            else:
                axis = node.args[1] if places[1] == 2 else 0
                new = graph.call_function(torch.ops.fxinject.checked.default, (indices, table, axis))
        node.update_arg(places[1], new)
    module.recompile()


def with_deferred_check(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a graph whose last result is the one that `passes/lookups.py` adds."""

    def call(*inputs: Any) -> Any:
        *results, were_in_range = function(*inputs)
        aten._assert_async.msg(were_in_range, "index out of bounds")
        return results

    return call
