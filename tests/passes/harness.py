"""Tests a rule three ways: exact counts, the operators that ran, and agreement with eager."""

import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import fxinject
from fxinject.frames import with_own_frame
from fxinject.report import combined
from tests.support import DEVICE, assert_as_accurate, in_float64, operators_run

_OPERATORS = {
    "attention": ["attention"],
    "norm": ["norm", "linear"],
    "experts": ["experts"],
    "mlp": ["linear", "experts"],
    "rotary": ["rotary", "attention"],
}


def randn(*shape, dtype=torch.float32, scale=1.0):
    return (torch.randn(shape, device=DEVICE) * scale).to(dtype)


def run_compiled(function, *inputs, dynamic=None, **options):
    """The result, the report, and the operators that ran."""
    options = {"inductor": False, **options}
    compiled = torch.compile(
        with_own_frame(function), backend="fxinject", fullgraph=True, dynamic=dynamic, options=options
    )
    with torch.no_grad(), warnings.catch_warnings(), fxinject.record() as reports:
        warnings.filterwarnings("ignore", "fxinject fused nothing")
        compiled(*tree_map_only(torch.Tensor, torch.clone, inputs))
        with operators_run() as operators:
            result = compiled(*inputs)
    return result, combined(reports), operators


def check(function, *inputs, fused, missed=None, dynamic=None, **options):
    """`missed` is part of the reason of an expected near miss. Returns the operators that ran."""
    eager_inputs = tree_map_only(torch.Tensor, torch.clone, inputs)
    exact = function(*in_float64(tree_map_only(torch.Tensor, torch.clone, inputs)))
    eager = function(*eager_inputs)
    result, report, operators = run_compiled(function, *inputs, dynamic=dynamic, **options)

    assert report.fused == fused, report
    assert any(missed in miss.reason for miss in report.missed) if missed else not report.missed, report
    for rule in fused.keys() & _OPERATORS.keys():
        assert any(operators[f"fxinject::{name}"] for name in _OPERATORS[rule])
    for triple in zip(*map(tree_leaves, (result, eager, exact)), strict=True):
        assert_as_accurate(*triple)
    torch.testing.assert_close(inputs, eager_inputs, equal_nan=True)
    return operators


def wide(x):
    """`x.float()`, except in the float64 run that stands for the truth."""
    return x if x.dtype == torch.float64 else x.float()
