"""A replay starts before the guards are checked, and is only ever used if they pass."""

import gc
import signal

import pytest
import torch
import torch.nn.functional as F

from fxinject import recorded_calls, replays
from tests.models import build, compiled, padded_batch
from tests.narrow import form_of, rounded
from tests.support import DEVICE
from tests.test_replays import Block, assert_agrees, counts, rows  # noqa: F401


@pytest.fixture
def starts(monkeypatch):
    """For each launch of a recording, whether it came before the guards."""
    starts, early, start = [], [], recorded_calls.RecordedCall.start
    start_early = replays.Replays.start_early

    def noting(*arguments):
        early.append(True)
        try:
            start_early(*arguments)
        finally:
            early.clear()

    monkeypatch.setattr(replays.Replays, "start_early", noting)
    monkeypatch.setattr(
        recorded_calls.RecordedCall, "start", lambda *each: (starts.append(bool(early)), start(*each))
    )
    return starts


def warmed(model, starts, **settings):
    fast = compiled(model, **settings)
    assert_agrees(fast, model, times=4)
    assert starts == [False, True]
    starts.clear()
    return fast


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", ["bert", "llama", "gpt2", "t5"])
def test_a_model_starts_early_and_only_once(name, dynamic, starts):
    model = build(name).get_encoder() if name == "t5" else build(name)
    fast = compiled(model, dynamic=dynamic)
    for length in range(2, 8):
        batch = padded_batch((9, length, 5))
        torch.testing.assert_close(fast(**batch)[0], model(**batch)[0], rtol=1e-4, atol=1e-4)
    assert starts == [False, True, True, True]


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.linear.register_forward_hook(lambda module, inputs, result: result * 2),
        lambda model: model.norm.register_forward_pre_hook(
            lambda _, x, named: ((-x[0],), named), with_kwargs=True
        ),
        lambda model: setattr(model.norm, "eps", 3.0),
        lambda model: setattr(model.linear.weight, "data", model.linear.weight.data.T),
    ],
    ids=["hook", "hook with keywords", "attribute", "layout"],
)
def test_a_start_that_the_guards_refuse_is_not_used(change, starts):
    fast = warmed(model := Block(), starts)
    change(model)
    assert_agrees(fast, model, times=5)
    assert starts[0]


def test_a_refused_start_is_not_used_by_a_later_call_with_the_same_tensor(starts):
    fast, x = warmed(model := Block(), starts), rows()
    for eps in (3.0, 1e-5) * 20:
        model.norm.eps = eps
        torch.testing.assert_close(fast(x.normal_()), model(x))
    assert sum(starts) < 10


@pytest.mark.parametrize("emptied", [False, True], ids=["replaced", "emptied"])
def test_nothing_starts_on_memory_that_was_freed(emptied, starts):
    fast = warmed(model := Block(), starts)
    old = model.linear.weight.untyped_storage()
    model.linear.weight.data = model.linear.weight.data + 1
    if emptied:
        old.resize_(0)
    else:
        del old
        gc.collect()
    assert_agrees(fast, model, times=4)
    assert starts == [False, True]


def test_nothing_starts_on_another_dtype_or_on_no_tensor(starts):
    model = Block()
    model.register_forward_pre_hook(lambda _, x: torch.as_tensor(x[0], device=DEVICE).float())
    fast = warmed(model, starts)
    assert_agrees(fast, model, rows().double(), rows().tolist())
    assert not starts


class Lookup(Block):
    def __init__(self, find):
        super().__init__()
        self.table, self.find, self.shift = torch.nn.Parameter(rows(7)), find, 0

    def forward(self, ids):
        return super().forward(self.find(self.table, ids - self.shift))


LOOKUPS = {
    "embedding": lambda table, ids: F.embedding(ids, table),
    "index": lambda table, ids: table[ids - 7],
    "second axis": lambda table, ids: table[None][:, ids],
    "index_select": lambda table, ids: table.index_select(0, ids),
    "gather": lambda table, ids: table.gather(0, ids[:, None].expand(-1, 32)),
}


@pytest.mark.parametrize("find", LOOKUPS)
def test_a_refused_start_may_have_indices_out_of_range(find, starts):
    fast, ids = compiled(model := Lookup(LOOKUPS[find])), torch.tensor([0, 6, 3], device=DEVICE)
    assert_agrees(fast, model, *[ids] * 4)
    model.shift = 1000
    assert_agrees(fast, model, ids + 1000)
    assert starts[:3] == [False, True, True]


@pytest.mark.skipif(DEVICE != "cpu", reason="it would end the process's use of the GPU")
@pytest.mark.parametrize("find", LOOKUPS)
@pytest.mark.parametrize("calls", [0, 4])
def test_an_index_out_of_range_still_fails(find, calls):
    fast, ids = compiled(Lookup(LOOKUPS[find])), torch.tensor([0, 6, 3])
    for _ in range(calls):
        fast(ids)
    for wrong in (ids + 100, ids - 100):
        with pytest.raises(RuntimeError, match="index out of bounds"):
            fast(wrong)


@pytest.mark.parametrize(
    "find",
    [
        lambda table, ids: table.take_along_dim(ids[:, None], 0),
        lambda table, ids: F.one_hot(ids, 7).float() @ table,
        lambda table, ids: table.index_fill(0, ids, 1.0),
        lambda table, ids: table[:3].masked_scatter((ids > 0)[:, None], table),
        lambda table, ids: table * F.binary_cross_entropy(ids / 7, ids / 7),
    ],
    ids=["take_along_dim", "one_hot", "index_fill", "masked_scatter", "loss"],
)
def test_other_operators_that_check_values_wait_for_the_guards(find, starts):
    fast, ids = compiled(model := Lookup(find)), torch.tensor([0, 6, 3], device=DEVICE)
    assert_agrees(fast, model, *[ids] * 4)
    assert not any(starts)


def test_a_backward_hook_is_noticed_once_gradients_are_on():
    fast, seen = compiled(model := Block()), []
    fast(rows())
    with torch.enable_grad():
        fast(rows())
        model.linear.register_full_backward_hook(lambda *_: seen.append(True))
        fast(rows()).sum().backward()
    assert seen


def test_results_that_share_memory_are_no_obstacle(starts):
    warmed(Block(lambda x, y: (y, y[0])), starts)


def test_a_hook_that_comes_back_with_keywords_is_noticed():
    def hook(*arguments):
        return arguments[-1] * len(arguments)

    fast = compiled(model := Block())
    for with_kwargs in (False, True):
        with model.linear.register_forward_hook(hook, with_kwargs=with_kwargs):
            assert_agrees(fast, model)


@pytest.mark.filterwarnings("ignore:fxinject fused nothing")
@pytest.mark.parametrize(
    "mode", [torch.enable_grad, lambda: torch.inference_mode(False)], ids=["on", "inference off"]
)
def test_a_model_may_turn_gradients_on_itself(mode):
    class Differentiable(Block):
        def forward(self, x):
            with mode():
                return super().forward(x)

    fast, seen = compiled(model := Differentiable(), options={"inductor": False}), []
    assert fast(rows()).requires_grad
    model.linear.register_full_backward_hook(lambda *_: seen.append(True))
    fast(rows()).backward(rows())
    assert seen


def test_ctrl_c_during_a_head_start_ends_the_call(starts, monkeypatch):
    def press(*_):  # Not the signal itself, which a shell's background jobs ignore.
        signal.default_int_handler(signal.SIGINT, None)

    fast = warmed(model := Block(), starts)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(recorded_calls.RecordedCall, "takes", press)
        fast(rows())
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_agrees(fast, model)


def test_the_guards_keep_no_recording_alive():
    def tables():
        torch._dynamo.reset()
        gc.collect()
        gc.collect()
        return len(replays._TABLES)

    model, before = Block(), tables()
    assert_agrees(compiled(model), model, times=4)
    assert tables() == before


def test_narrow_weights_are_replayed_early_and_new_ones_take_effect(starts):
    model, twin = Block(), Block()
    fast = compiled(model, options={"weights": "int8"})
    for sign in (1, -1):
        model.norm, model.linear.bias = twin.norm, twin.linear.bias
        model.linear.weight.data = values = sign * twin.linear.weight.data
        fast(rows())
        twin.linear.weight.data = rounded(values, form_of(model.linear.weight))
        assert_agrees(fast, twin, times=4)
    assert starts[:3] == [False, True, True]
