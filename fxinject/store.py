"""Keeps rewritten graphs on disk, beside Inductor's cache, so that a later process only traces."""

import hashlib
import io
import logging
import pickle
import pkgutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from .passes.stepping import mark_step
from .torch_internals import (
    as_fake,
    cache_folder,
    is_operator,
    size_assumptions,
    storage_key,
    torch_settings,
    write_atomically,
)

log = logging.getLogger(__name__)

_PACKAGE = Path(__file__).parent
_SOURCES = sorted([*_PACKAGE.glob("*.py"), *_PACKAGE.glob("*/*.py")])
SOURCE_HASH = hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCES))).hexdigest()


def _means_what_it_says(node: fx.Node) -> bool:
    """Whether the node's line of code, with PyTorch's version, fixes what it does."""
    if node.op != "call_function":
        return node.op in ("placeholder", "call_method", "output")
    library, _, rest = (getattr(node.target, "__module__", None) or "").partition(".")
    if rest.startswith(("_ops", "ops", "_library")):
        return node.target is mark_step or rest.endswith(".aten")
    return library in ("torch", "_operator", "math", "builtins")


def path_for(graph: fx.GraphModule, inputs: Sequence[Any], settings: str) -> Path | None:
    """Where the rewrite of Dynamo's graph is kept; None if it cannot be told apart from others."""
    if not (folder := cache_folder()) or not all(map(_means_what_it_says, graph.graph.nodes)):
        return None
    storages: dict[int, int] = {}

    def form(x: Tensor) -> tuple[Any, ...]:
        layout = (x.shape, x.stride(), x.storage_offset(), storages.setdefault(storage_key(x), len(storages)))
        return layout, x.dtype, x.device, x.requires_grad, x.is_conj(), x.is_neg()

    forms = [form(each) if isinstance(each, Tensor) else each for each in as_fake(inputs)]
    devices = {each.device for each in inputs if isinstance(each, Tensor) and each.is_cuda}
    cards = sorted(map(torch.cuda.get_device_name, devices))
    versions = (SOURCE_HASH, sys.version, torch.__version__, torch.version.git_version)
    key = (versions, cards, settings, torch_settings(), graph.code, forms, size_assumptions())
    return folder / "fxinject" / hashlib.sha256(repr(key).encode()).hexdigest()


class _Name(str):
    """Stands for a node until it has been made again."""


def _module_of(nodes: list[tuple], constants: dict[str, Any]) -> fx.GraphModule:
    graph = fx.Graph()
    made: dict[str, fx.Node] = {}
    for name, op, target, *given, form in nodes:
        args, kwargs = fx.node.map_aggregate(
            given, lambda each: made[each] if isinstance(each, _Name) else each
        )
        made[name] = graph.create_node(op, target, args, dict(kwargs), name)
        made[name].meta["form"] = form
    return fx.GraphModule(constants, graph)


class _Pickler(pickle.Pickler):
    """Writes a graph as a list of nodes that refer to each other by name, without its fake tensors."""

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, fx.Node):
            return _Name, (item.name,)
        if isinstance(item, fx.GraphModule):
            nodes = [(x.name, x.op, x.target, x.args, x.kwargs, x.meta.get("form")) for x in item.graph.nodes]
            names = (str(node.target) for node in item.graph.find_nodes(op="get_attr"))
            return _module_of, (nodes, {name: getattr(item, name) for name in names})
        return (pkgutil.resolve_name, (f"torch:ops.{item}",)) if is_operator(item) else NotImplemented


def save(path: Path, module: fx.GraphModule, facts: Any) -> None:
    try:
        _Pickler(data := io.BytesIO()).dump((module, facts))
        write_atomically(path, data.getvalue())
    except Exception:  # The cache is disposable, so a full disk must not fail the call.
        log.info("could not store a graph", exc_info=True)


def load(path: Path) -> tuple[fx.GraphModule, Any] | None:
    if not path.exists():
        return None
    try:
        return pickle.loads(path.read_bytes())
    except Exception:
        log.info("could not read a stored graph", exc_info=True)
        return None
