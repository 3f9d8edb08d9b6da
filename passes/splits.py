"""Which elements of a tensor each rank holds. Every rank works this out for all of them, so all decide alike.

A rank holds the elements whose index along each split axis is in its runs, packed densely and in order. Ranks
may overlap, as where several need one key head. Together they hold every element.
"""

import functools
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from .builder import matching_runs
from .nodes import NearMiss
from .sizes import plain_size

Runs = tuple[range, ...]
Share = tuple[Runs, ...]
"""Each rank's runs of indices along one axis."""
Split = dict[int, Share]
"""By axis. It is empty for a tensor that every rank holds whole."""


def fixed(size: Any) -> int:
    if not isinstance(size := plain_size(size), int):
        raise NearMiss("the axis to split has a size that varies")
    return size


def as_mask(share: Share, size: int) -> np.ndarray:
    """[ranks, size]"""
    mask = np.zeros((len(share), size), bool)
    for row, runs in zip(mask, share, strict=True):
        for run in runs:
            row[run.start : run.stop] = True
    return mask


def as_share(mask: np.ndarray) -> Share:
    edges = (np.flatnonzero(np.diff(row, prepend=False, append=False)).tolist() for row in mask)
    return tuple(tuple(map(range, each[::2], each[1::2])) for each in edges)


def length(runs: Runs) -> int:
    return sum(map(len, runs))


def _extent(*shares: Share) -> int:
    return max((runs[-1].stop for share in shares for runs in share if runs), default=0)


def portions(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]


def in_order(counts: Iterable[int]) -> Share:
    """Rank after rank takes so many indices."""
    return tuple((range(start, stop),) for start, stop in pairwise(accumulate(counts, initial=0)))


def stretched(share: Share, factor: int) -> Share:
    return tuple(tuple(range(run.start * factor, run.stop * factor) for run in runs) for runs in share)


def normal(split: Split, shape: Sequence[Any]) -> Split:
    """Without the axes that every rank holds whole."""
    return {
        axis: share
        for axis, share in sorted(split.items())
        if any(length(runs) != fixed(shape[axis]) for runs in share)
    }


def held_shape(shape: Sequence[Any], split: Split, rank: int) -> list[Any]:
    return [length(split[axis][rank]) if axis in split else size for axis, size in enumerate(shape)]


@functools.cache
def _combined(operation: Any, left: Share, right: Share) -> Share:
    return as_share(operation(*(as_mask(each, _extent(left, right)) for each in (left, right))))


def union(left: Split, right: Split) -> Split:
    """The least split that holds both."""
    return {axis: _combined(np.logical_or, left[axis], right[axis]) for axis in left if axis in right}


def intersection(left: Split, right: Split) -> Split:
    both = {axis: _combined(np.logical_and, left[axis], right[axis]) for axis in left if axis in right}
    return left | right | both


def contains(held: Split, wanted: Split) -> bool:
    return union(held, wanted) == held


def _product(masks: Sequence[np.ndarray]) -> np.ndarray:
    """Masks of several axes as one of their flattened elements."""
    return functools.reduce(
        lambda left, right: (left[:, :, None] & right[:, None]).reshape(len(left), -1), masks
    )


@functools.cache
def _is_complete(shares: tuple[Share, ...], sizes: tuple[int, ...]) -> bool:
    mask = _product([*map(as_mask, shares, sizes)])
    return bool(mask.any(0).all() and mask.any(1).all())


def is_complete(split: Split, shape: Sequence[Any]) -> bool:
    """Whether every element has a rank, and every rank an element."""
    return not split or _is_complete(tuple(split.values()), tuple(fixed(shape[axis]) for axis in split))


def is_partition(share: Share, size: Any) -> bool:
    """For a complete share: whether no index has two ranks."""
    return sum(map(length, share)) == fixed(size)


def completed(share: Share, size: int) -> Share:
    """Gives every rank the indices that none has."""
    mask = as_mask(share, size)
    return as_share(mask | ~mask.any(0))


@functools.cache
def _regrouped(shares: tuple[Share | None, ...], old: tuple[int, ...], new: tuple[int, ...]) -> list[Share]:
    ranks = len(next(filter(None, shares)))
    masks = [
        as_mask(share or ((range(size),),) * ranks, size) for share, size in zip(shares, old, strict=True)
    ]
    mask, axes = _product(masks).reshape(ranks, *new), set(range(1, len(new) + 1))
    return [as_share(np.logical_or.reduce(mask, tuple(axes - {axis}))) for axis in sorted(axes)]


def reshaped(split: Split, old: Sequence[Any], new: Sequence[Any]) -> Split:
    """The least split of the reshaped tensor that holds the same elements. It may hold more."""
    result: Split = {}
    for before, after in matching_runs(old, new) if split else ():
        if any(shares := tuple(map(split.get, range(len(old))[before]))):
            sizes = (tuple(map(fixed, each)) for each in (old[before], new[after]))
            result |= zip(range(len(new))[after], _regrouped(shares, *sizes), strict=True)
    return normal(result, new)


@functools.cache
def sliced(share: Share, size: int, bounds: range) -> Share:
    return as_share(as_mask(share, size)[:, bounds.start : bounds.stop : bounds.step])


@functools.cache
def unsliced(share: Share, size: int, bounds: range) -> Share:
    """Where a share of a slice lies in the whole."""
    mask = np.zeros((len(share), size), bool)
    mask[:, bounds.start : bounds.stop : bounds.step] = as_mask(share, len(bounds))
    return as_share(mask)


@functools.cache
def within(wanted: Runs, held: Runs) -> Runs:
    """Where some indices lie among those that a rank holds."""
    size = held[-1].stop
    return as_share(as_mask((wanted,), size)[:, as_mask((held,), size)[0]])[0]


@functools.cache
def sources(share: Share) -> list[int]:
    """The `pieces` of an `all_gather` that puts the axis together, each index from its first holder."""
    mask = as_mask(share, _extent(share))
    firsts = as_share(mask.argmax(0) == np.arange(len(share))[:, None])
    runs = sorted((run.start, rank, run) for rank, runs in enumerate(firsts) for run in runs)
    return [
        number for _, rank, run in runs for number in (rank, within((run,), share[rank])[0].start, len(run))
    ]
