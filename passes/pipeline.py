"""The order of the passes."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable

from torch.fx import Graph, GraphModule, Node

from ..report import Miss, Report
from ..torch_internals import is_erased
from ..triton_kernels.widen import widen
from . import (
    attention,
    codes,
    experts,
    experts_dense,
    linear,
    masks,
    neighbours,
    norm,
    quantised,
    rotary,
    routing,
    unread_rows,
)
from .canonical import canonicalise
from .cleanup import clean_up
from .layout import release_results, remember_layouts, restore_layouts
from .mutation import pin_what_must_stay
from .nodes import NearMiss, calls_of
from .private_writes import remove_private_writes
from .sharding import Note, Sharding
from .sizes import compute_sizes, inline_sizes


def rewrite(
    module: GraphModule,
    report: Report,
    disabled: Collection[str],
    grow_caches: bool,
    finish: Callable[[Graph], None] | None = None,
    sharding: Sharding | None = None,
    narrow: Callable[[Graph, Note], None] | None = None,
) -> None:
    """Rewrites a captured graph in place, with `finish` as the last pass. Needs the graph's fake mode."""
    graph = module.graph

    def note(rule: str, node: Node, reason: str) -> None:
        report.missed.append(Miss(rule, reason, _source_line(node)))

    def apply(rule: str, anchors: Iterable[Node], fuse: Callable[[Node], str | None]) -> None:
        """`fuse` rewrites around an anchor and names what it fused, passes over it, or raises `NearMiss`."""
        for anchor in anchors if rule not in disabled else ():
            try:
                if not is_erased(anchor) and (fused := fuse(anchor)):
                    report.fused[fused] += 1
            except NearMiss as miss:
                note(rule, anchor, str(miss))
        clean_up(graph)

    inline_sizes(graph)
    remove_private_writes(graph)
    pin_what_must_stay(graph)
    layouts = remember_layouts(graph)
    canonicalise(graph)
    if not sharding:  # Codes that `widen` reads cannot be split.
        quantised.respell(graph)

    # Earlier rules take nodes that a later rule's chain would otherwise swallow.
    apply("rotary", rotary.anchors(graph), rotary.fuse)
    apply("attention", attention.anchors(graph), attention.fuse)
    linear.respell(graph)
    apply("experts", experts.anchors(graph), experts.fuse)
    apply("experts", experts_dense.anchors(graph), experts_dense.fuse)
    report.fused += Counter(mlp=report.fused["experts"])  # A layer's experts are its MLP.
    apply("routing", routing.anchors(graph), routing.fuse)
    if sharding:  # Heads are known by now, and what is left is still made of single operations.
        clean_up(graph)
        collectives = sharding(graph, functools.partial(note, "tensor_parallel"))
        report.fused.update(node.target.overloadpacket.__name__ for node in collectives)  # type: ignore[union-attr]
        release_results(graph, layouts, sharding.caches)
    apply("norm", norm.anchors(graph), norm.fuse)
    apply("mlp", linear.anchors(graph), linear.fuse_mlp)
    apply("experts", experts.calls_in(graph), experts.take_epilogue)
    apply("linear", linear.anchors(graph), linear.fuse)
    apply("mlp", linear.unfused_activations(graph), linear.explain_unfused)
    apply("linear", unread_rows.anchors(graph), unread_rows.fuse)

    if narrow:  # Each product's weights are known by now, and siblings have yet to merge by their formats.
        narrow(graph, functools.partial(note, "weights"))
    report.fused += Counter(weights=len(calls_of(graph, widen)))
    codes.fold(graph)

    report.fused += Counter(cache=neighbours.fold_caches(graph, grow_caches))
    neighbours.fold_rotaries(graph)
    neighbours.merge_siblings(graph)
    neighbours.fold_norms(graph)
    neighbours.fold_residuals(graph)
    neighbours.spell_out_outer_products(graph)
    apply("mask", masks.anchors(graph), masks.fuse)

    clean_up(graph)
    restore_layouts(graph, layouts)
    if finish:
        finish(graph)
    compute_sizes(graph)
    graph.lint()
    module.recompile()


def _source_line(node: Node) -> str:
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    return ":".join(frames[-1]) if frames else ""
