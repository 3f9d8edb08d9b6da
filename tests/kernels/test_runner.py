"""Replays, which a CPU never makes, against a stand-in for the compiled kernel."""

from collections import defaultdict
from concurrent.futures import Future
from types import SimpleNamespace

import pytest
import torch

from fxinject.triton_kernels import runner
from fxinject.triton_kernels.call_site import CallSite, call_source
from fxinject.triton_kernels.chaining import chained_launches


@pytest.fixture
def scale(monkeypatch):
    """A call that plans one launch, and the log of what happened."""
    log = []

    def start_builds(plan, device):
        log.append("planned")
        build = Future()
        build.set_result(
            SimpleNamespace(
                function="function", packed_metadata="metadata", run=lambda *args: log.append(args)
            )
        )
        return [build]

    def planner(plan, inputs, factor):
        x, y = inputs
        plan.results = [result := plan.empty(x.shape, x.dtype)]
        kernel = SimpleNamespace(arg_names=["x", "others", "FACTOR"])
        others = [y.view(*x.shape), result.view(*x.shape)]
        plan.launch(kernel, 7, 4, x=x.view(*x.shape), others=others, FACTOR=factor)

    monkeypatch.setattr(runner, "INTERPRETED", False)
    monkeypatch.setattr(runner, "start_builds", start_builds)
    monkeypatch.setattr(
        runner, "driver", SimpleNamespace(active=SimpleNamespace(get_current_stream=lambda _: 5))
    )
    return lambda x, y, factor=2: runner.run(planner, [(x, y)], factor)[0], log


def test_a_replay_launches_with_the_new_addresses(scale):
    call, log = scale
    call(torch.ones(2, 4), torch.ones(2, 4))
    x, y = torch.ones(2, 4), torch.ones(2, 4)
    result = call(x, y)
    views = [(each.data_ptr(), 4, 1) for each in (x, y, result)]
    assert log.count("planned") == 1
    assert log[-1] == (7, 1, 1, 5, "function", "metadata", None, None, None, views[0], tuple(views[1:]), 2)


def test_a_remembered_replay_repeats_calls_and_fills_descriptors_anew(scale):
    _, log = scale

    def planner(plan, inputs):
        (x,) = inputs
        plan.results = [result := plan.empty(x.shape, x.dtype)]
        plan.call(torch.Tensor.copy_, result, x)
        plan.launch(SimpleNamespace(arg_names=["blocks"]), 1, 4, blocks=result.descriptor(16, 32))

    site = CallSite("label", lambda x: runner.run(planner, [(x,)]))
    first, second = torch.randn(2, 3, 8, dtype=torch.float16)
    site.call(first)
    (result,), blocks = site.replay(second), log[-1][-1]
    assert torch.equal(result, second) and blocks.base is result
    assert (blocks.shape, blocks.strides, blocks.block_shape) == ([3, 8], [8, 1], [16, 32])


def test_each_layout_is_planned_once(scale):
    call, log = scale
    x = torch.ones(2, 4)
    others = [x, x.clone(), x.half(), torch.ones(4, 2).T, torch.ones(9)[1:].view(2, 4)]
    for _ in range(3):
        for y in others:
            call(x, y)
        call(x, x, factor=3)
    assert log.count("planned") == len(others) + 1
    assert len(log) == 4 * (len(others) + 1)


def test_tensors_on_two_devices_are_refused(scale):
    call, _ = scale
    other = torch.ones(2, device="cuda" if torch.cuda.is_available() else "meta")
    with pytest.raises(RuntimeError, match="same device"):
        call(torch.ones(2), other)


@pytest.mark.parametrize(
    ("dtype", "prepare", "searches"),
    [(torch.float16, lambda y: y, 2), (torch.float16, torch.clone, 5), (torch.float32, lambda y: y, 5)],
    ids=["all work in the plan", "work outside the plan", "float32"],
)
def test_a_call_site_goes_straight_to_its_replay_only_if_that_is_the_whole_call(
    scale, dtype, prepare, searches
):
    (call, log), searched = scale, []

    def operator(x, others, factor):
        searched.append(factor)
        return [call(x, prepare(others[1]), factor)]

    sites = defaultdict(lambda: CallSite("label", operator))
    source = "\n".join(call_source("sites", [True, True, False], "out", ["x", "[None, y]", "3"]))
    for rows in (2, 2, 2, 5, 5):
        variables = {
            "x": torch.ones(rows, 4, dtype=dtype),
            "y": torch.ones(rows, 4, dtype=dtype),
            "sites": sites,
        }
        exec(source, {"torch": torch}, variables)
        assert variables["out"][0].shape == (rows, 4)
    assert (len(searched), len(log) - log.count("planned")) == (searches, 5)


def test_a_dry_run_launches_nothing_and_leaves_call_sites_able_to_learn(scale):
    call, log = scale
    site = CallSite("label", lambda x, y: [call(x, y)])
    x, y = torch.ones(2, 2, 4, dtype=torch.float16)
    for launches in (0, 2):
        with runner.only_building():
            assert not (site.replay and site.replay(x, y))
            assert not site.call(x, y)[0].any()
        assert len(log) - log.count("planned") == launches
        site.call(x, y)
        assert site.replay(x, y)


def test_a_replay_serves_only_the_chaining_mode_that_it_was_planned_in(scale):
    call, log = scale
    site = CallSite("label", lambda x, y: [call(x, y)])
    x, y = torch.ones(2, 2, 4, dtype=torch.float16)
    site.call(x, y)
    with chained_launches():
        assert site.replay(x, y) is None
        call(x, y)
    call(x, y)
    assert log.count("planned") == 2
