"""Replaces each `torch.vmap` in Dynamo's graph by the plain operators that it comes to."""

import copy
from typing import Any

from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from .torch_internals import vmap_depth_change, without_layout_notes


def _regions(graph: fx.Graph) -> list[list[fx.Node]]:
    regions: list[list[fx.Node]] = []
    depth = 0
    for node in graph.nodes:
        change = vmap_depth_change(node.target)
        if change is not None and not depth:
            regions.append([])
        if change is not None or depth:
            regions[-1].append(node)
        depth += change or 0
    return regions


def _spell_out(region: list[fx.Node], root: fx.GraphModule) -> None:
    graph, inside, alone = region[0].graph, set(region), fx.Graph()
    read = (each for node in region for each in node.all_input_nodes)
    given = [each for each in dict.fromkeys(read) if each not in inside]
    results = [node for node in region if not inside.issuperset(node.users)]
    copies = {node: alone.placeholder(node.name) for node in given}
    for node in region:
        copies[node] = alone.node_copy(node, copies.__getitem__)
    alone.output([copies[node] for node in results])
    examples = [node.meta["example_value"] for node in given]
    news: Any = []
    if results:
        mode: Any = next(each for each in examples if isinstance(each, Tensor)).fake_mode  # type: ignore[attr-defined]
        with mode, without_layout_notes():
            plain = make_fx(fx.GraphModule(root, alone))(*examples).graph
        if plain.find_nodes(op="get_attr"):  # These would be lost with their module.
            return
        with graph.inserting_before(region[0]):
            news = graph.graph_copy(plain, dict(zip(plain.find_nodes(op="placeholder"), given, strict=True)))
    for old, new in zip(results, news, strict=True):
        new.meta["example_value"] = old.meta["example_value"]
        old.replace_all_uses_with(new)
    for node in reversed(region):
        graph.erase_node(node)


def without_vmaps(module: fx.GraphModule) -> fx.GraphModule:
    """As transformers builds a mask from a function of the model's. `module` itself stays as it is."""
    if not _regions(module.graph):
        return module
    graph = copy.deepcopy(module.graph)
    for region in _regions(graph):
        _spell_out(region, module)
    return fx.GraphModule(module, graph)
