"""What the tests of several ranks assert."""

import re

import torch
import torch.distributed as dist
from transformers.pytorch_utils import Conv1D

import fxinject
from fxinject.parallel.shards import part_of, split_of
from fxinject.report import combined
from tests.models import generate
from tests.support import operators_run

EVERYTHING = {"return_dict_in_generate": True, "output_logits": True}


def generate_with_own_seed(fast, **arguments):
    """Only the first rank has the seed that `generate` gives one process."""
    torch.manual_seed(1 + dist.get_rank())
    return fast.generate(**{"max_new_tokens": 12, "min_new_tokens": 12, **arguments})


def assert_generates_as_one_process(fast, model, on_the_loop=True, **arguments):
    """Returns the reports, and the operators of a second call."""
    expected = generate(model, **arguments, **EVERYTHING)
    with fxinject.record() as reports:
        result = generate_with_own_seed(fast, **arguments, **EVERYTHING)
    assert torch.equal(result.sequences, expected.sequences)
    torch.testing.assert_close(result.logits, expected.logits, rtol=1e-4, atol=2e-5)
    with operators_run() as operators:
        assert torch.equal(generate_with_own_seed(fast, **arguments), expected.sequences)
    assert operators["fxinject::attention"] and operators["fxinject::all_reduce"]
    assert bool(operators["fxinject::decode_step"]) == on_the_loop
    return combined(reports), operators


def held_share(model):
    held = sum(part_of(each).untyped_storage().nbytes() for each in model.parameters())
    return held / sum(each.nbytes for each in model.parameters())


def against_tp_plan(model):
    """For each layer that transformers' plan splits: whether ours has that axis, or None if it is whole."""
    plan = {
        pattern: style
        for pattern, style in (model.tp_plan or {}).items()
        if re.search("colwise|rowwise", style)
    }
    verdicts = {}
    for name, layer in model.named_modules():
        style = plan.get(re.sub(r"\.\d+", ".*", name))
        if style and hasattr(layer, "weight") and (split := split_of(layer.weight)) is not None:
            outputs_last = isinstance(layer, Conv1D | torch.nn.Embedding)
            verdicts[name] = list(split) == [int(("colwise" in style) == outputs_last)] if split else None
    return verdicts
