"""What the tests of narrow weights share."""

import contextlib
import copy
from collections import Counter
from unittest import mock

import torch

from fxinject import compiler
from fxinject.hollow import held_by
from fxinject.narrow_weights import Narrow
from fxinject.parallel.shards import part_of, split_of
from fxinject.passes.codes import products, weights_of
from fxinject.quantising import narrowed
from fxinject.torch_internals import arguments
from fxinject.triton_kernels.widen import widened


def form_of(weight):
    return (narrow := held_by(weight, Narrow)) and narrow.form


def rounded(weight, form):
    matrix = form.oriented(weight.detach())
    return form.oriented(widened(*narrowed(matrix, form.kind), matrix.shape[-1], matrix.dtype))


def oracle(original, model):
    """A copy of `original` with the values that the narrow weights of its twin `model` stand for."""
    twin = copy.deepcopy(original)
    with torch.no_grad():
        for own, weight in zip(twin.parameters(), model.parameters(), strict=True):
            if form := form_of(weight):
                own.copy_(rounded(own, form))
    return twin


def oracle_of_parts(original, model):
    """Each rank's part has scales of its own."""
    with torch.no_grad():
        for own, weight in zip(original.parameters(), model.parameters(), strict=True):
            if not (form := form_of(part_of(weight))):
                continue
            ((axis, share),) = (split_of(weight) or {0: [[range(len(own))]]}).items()
            whole = own.clone()
            for runs in share:
                index = torch.tensor([place for run in runs for place in run], device=own.device)
                own.index_copy_(axis, index, rounded(whole.index_select(axis, index), form))
    return original


@contextlib.contextmanager
def weights_read():
    """Counts the fused "products" of the block's new graphs, their "narrow" and "whole" weights, and the
    "unstable" graphs, whose launches cannot be chained."""
    counts, stock = Counter(), compiler.has_stable_weights

    def spy(graph):
        for product in products(graph):
            counts["narrow" if arguments(product)["scales"] else "whole"] += len(weights_of(product))
        counts["products"] += len(products(graph))
        counts["unstable"] += not stock(graph)
        return stock(graph)

    with mock.patch.object(compiler, "has_stable_weights", spy):
        yield counts
