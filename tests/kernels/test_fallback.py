"""A kernel that cannot be built or launched gives way to its reference."""

import gc
import inspect
import os
import subprocess
import sys
import warnings

import pytest
import torch

from fxinject.decoding import loop
from fxinject.triton_kernels import attention, fallback, norm, registry
from tests.decoding.test_loop import Collector
from tests.models import build, compiled, generate, padded_batch
from tests.support import DEVICE, needs_gpu, operators_run

triton = pytest.importorskip("triton")


def fail_in_triton(*args, **kwargs):
    exec(
        "raise error", {"__name__": "triton.compiler", "error": triton.OutOfResources(9, 8, "shared memory")}
    )


@pytest.fixture
def launchers(monkeypatch):
    """Each operator's, with no memory of failures. On a CPU they stand for kernels that work."""
    found = {each._name: each for each in gc.get_objects() if type(each) is fallback.Launcher}
    monkeypatch.setattr(fallback, "_WARNED", set())
    monkeypatch.setattr(registry, "takes_kernels", lambda tensor: True)
    for each in found.values():
        monkeypatch.setattr(each, "_failures", {})
        if DEVICE == "cpu":
            monkeypatch.setattr(each, "_module", type("Module", (), {"launch": each._reference}))
    return found


def kernel_warnings(caught):
    return [str(each.message) for each in caught if "cannot run here" in str(each.message)]


def test_a_launch_that_has_grown_the_cache_gives_way_and_is_not_tried_at_each_length(monkeypatch):
    launcher, tries = fallback.Launcher("attention", attention.reference), []
    monkeypatch.setattr(fallback, "_WARNED", set())
    monkeypatch.setattr(
        "fxinject.triton_kernels.attention_kernel.run", lambda *args: tries.append(1) or fail_in_triton()
    )

    def step(function, new, past):
        return function(*new, [], "x0", False, True, [], [], 0, False, past, "grow")

    first, *later = (torch.randn(3, 2, 2, length, 16, device=DEVICE) for length in (3, 1, 1))
    ours, expected = (step(attention.reference, first, []) for _ in range(2))
    with pytest.warns(UserWarning, match="attention.*OutOfResources.*shared memory") as caught:
        for new in later:
            ours, expected = step(launcher, new, ours[1:]), step(attention.reference, new, expected[1:])
            torch.testing.assert_close(ours, expected)
    assert (len(tries), len(caught)) == (1, 1)


def test_bad_arguments_are_not_taken_for_a_failure_of_the_kernel():
    x = torch.ones(2, 4, device=DEVICE)
    with pytest.raises(ValueError, match="expected a tensor"):
        fallback.Launcher("norm", norm.reference)(x, None, [x[:, :3]], "x0 * x3", False, x.dtype)


def test_generate_ends_up_in_transformers_loop_and_no_token_is_streamed_twice(launchers, monkeypatch):
    """The step's kernel fails in mid-call, as a variant for a larger capacity may."""
    monkeypatch.setattr(loop, "_LEAST_CAPACITY", 4)
    monkeypatch.setattr(loop, "_LEAST_SPARE_POSITIONS", 3)
    step = launchers["attention_step"]
    working = step._module or pytest.importorskip("fxinject.triton_kernels.attention_step_kernel")

    def launch(*args):
        most_keys = inspect.signature(step._reference).bind(*args).arguments["most_keys"]
        return (fail_in_triton if most_keys > 16 else working.launch)(*args)

    monkeypatch.setattr(step, "_module", type("Module", (), {"launch": launch}))
    model = build("gpt2", n_layer=1)
    fast, ours, eager = compiled(model, options={"inductor": False}), Collector(), Collector()
    arguments = {**padded_batch(), "do_sample": True, "max_new_tokens": 20, "min_new_tokens": 20}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with operators_run() as first:
            result = generate(fast, **arguments, streamer=ours)
        with operators_run() as second:
            assert torch.equal(generate(fast, **arguments), result)
    assert torch.equal(result, generate(model, **arguments, streamer=eager))
    torch.testing.assert_close(ours.events, eager.events)
    assert first["fxinject::decode_step"] > 3 and len(kernel_warnings(caught)) == 1
    assert (second["fxinject::decode_step"], second["fxinject::attention"]) == (0, 20)


PROGRAM = """
import sys, warnings
{sabotage}
import torch
from tests.models import build, compiled, generate, padded_batch

model = build("gpt2", n_layer=1)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for settings in ({{}}, {{"do_sample": True}}):
        results = [generate(each, **padded_batch(), **settings) for each in (compiled(model), model)]
        assert torch.equal(*results)
    logits = [each(**padded_batch(side="right")).logits for each in (compiled(model), model)]
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)
print(*(each.message for each in caught), sep="\\n")
"""


@needs_gpu
@pytest.mark.parametrize(
    ("sabotage", "environment", "cause"),
    [
        ("sys.modules['triton'] = None", {}, "Triton is not installed"),
        ("", {"CC": "/no/such/cc"}, "/no/such/cc"),
    ],
    ids=["no Triton", "no C compiler"],
)
def test_a_broken_toolchain(sabotage, environment, cause, tmp_path, pytestconfig):
    folders = dict.fromkeys(("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"), str(tmp_path))
    output = subprocess.check_output(
        [sys.executable, "-c", PROGRAM.format(sabotage=sabotage)],
        cwd=pytestconfig.rootpath,
        env={**os.environ, **folders, **environment},
        text=True,
    )
    (warning,) = [line for line in output.splitlines() if "cannot run here" in line]
    assert cause in warning


@needs_gpu
@pytest.mark.parametrize(("stages", "cause"), [(20, "shared memory"), ("many", "Error")])
def test_a_kernel_that_does_not_fit_or_does_not_compile(stages, cause, launchers, monkeypatch):
    from fxinject.triton_kernels.plan import Plan

    def launch(plan, kernel, programs, warps, *args, **arguments):
        stock(plan, kernel, programs, warps, *args, **arguments)
        plan.launches[-1].options["num_stages"] = stages

    stock = Plan.launch
    monkeypatch.setattr(Plan, "launch", launch)
    rows = 1031 if stages == 20 else 1033  # New shapes, for which there is no replay yet.
    x, weight = (torch.randn(each, 4096, device=DEVICE, dtype=torch.float16) / 8 for each in (rows, 2048))
    with pytest.warns(UserWarning, match=f"linear.*{cause}"):
        (result,) = torch.ops.fxinject.linear(
            x, [weight], [], [], "", x.dtype, [], "", False, False, [], None
        )
    torch.testing.assert_close(result, x @ weight.T)
