"""Options, warnings, gradients, and a model that changes after it was compiled."""

import copy
import gc
import pickle
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxinject
from fxinject import capture
from tests.models import assert_generates_as_eager, build, compiled, padded_batch
from tests.support import DEVICE, assert_as_accurate, operators_run


def block():
    torch.manual_seed(0)
    return (
        nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 32), nn.GELU(), nn.Dropout(0.5), nn.Linear(32, 16))
        .to(DEVICE)
        .eval()
    )


def rows(dtype=torch.float32):
    return torch.randn(3, 16, device=DEVICE, dtype=dtype)


def assert_fused_and_as_eager(fast, model, x):
    fast(x)
    with operators_run() as operators:
        torch.testing.assert_close(
            fast(x), model(x), **({"atol": 0.02, "rtol": 0.02} if x.itemsize == 2 else {})
        )
    assert operators["fxinject::linear"] == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"options": {"Inductor": True}},
            "unknown option 'Inductor'; valid options are 'disable', 'inductor'",
        ),
        ({"options": {"inductor": "no"}}, "takes True, False or None"),
        ({"options": {"disable": ["softmax"]}}, "takes any of 'attention', 'mask'"),
        ({"options": {"disable": 3}}, "takes any of"),
        ({"options": ["disable"]}, "must be an Options or a dict"),
        ({"mode": "fastest"}, "valid modes are 'default'"),
    ],
)
def test_a_bad_option_is_refused_at_once(arguments, message):
    with pytest.raises(ValueError, match=message):
        compiled(block(), **arguments)


@pytest.mark.parametrize(
    "options", [{"disable": "Norm"}, {"disable": ["norm"]}, fxinject.Options(disable={"norm"})]
)
def test_a_rule_can_be_turned_off(options):
    with fxinject.record() as reports:
        compiled(block(), options=options)(rows())
    assert [report.fused for report in reports] == [{"mlp": 1}]


@pytest.mark.parametrize(
    "arguments", [{"mode": "reduce-overhead"}, {"dynamic": True}, {"fullgraph": True}], ids=str
)
def test_the_usual_arguments_are_accepted(arguments):
    model = block()
    assert_fused_and_as_eager(compiled(model, **arguments), model, rows())


def test_dynamic_shapes_from_the_start():
    model = build("llama")
    assert_generates_as_eager(compiled(model, dynamic=True), model, **padded_batch())


def test_explain_names_a_near_miss_and_its_line():
    model = build("llama", "eager")
    report = fxinject.explain(model, **padded_batch(), output_attentions=True)
    assert (report.fused["attention"], report.fused["norm"], report.fused["mlp"]) == (0, 5, 2)
    assert [miss.rule for miss in report.missed] == ["attention"] * 2
    assert "output_attentions" in str(report) and "modeling_llama.py:" in report.missed[0].source


def test_a_model_in_which_nothing_fuses_warns_once():
    fast = compiled(nn.Sequential(nn.Conv1d(3, 3, 1), nn.ReLU()).to(DEVICE))
    with pytest.warns(UserWarning, match="fxinject fused nothing") as caught:
        fast(rows())
        fast(rows()[:, :5])
    assert sum("fused nothing" in str(each.message) for each in caught) == 1


def test_a_graph_with_nothing_to_fuse_is_no_news_if_another_has():
    def function(x):
        x = x + 1
        torch._dynamo.graph_break()
        return F.layer_norm(x, (16,))

    with warnings.catch_warnings(), fxinject.record() as reports:
        warnings.filterwarnings("error", "fxinject")
        compiled(function)(rows())
    assert [report.fused for report in reports] == [{}, {"norm": 1}]


def test_fullgraph_calls_that_overlap_in_threads_leave_later_graphs_compiled(monkeypatch):
    def with_a_break(x):
        torch._dynamo.graph_break()
        return F.layer_norm(x, (16,))

    fast, x = compiled(block(), fullgraph=True, options={"inductor": False}), rows()
    entered, may_leave = threading.Semaphore(0), [threading.Event(), threading.Event()]
    turns = iter(may_leave)

    def waiting(tensor):
        if turn := getattr(local, "turn", None):
            entered.release()
            assert turn.wait(60)
        return tensor.is_cuda

    def call():
        local.turn = next(turns)
        fast(x)

    local = threading.local()
    monkeypatch.setattr("fxinject.triton_kernels.registry.takes_kernels", waiting)
    with ThreadPoolExecutor(2) as pool:
        calls = []
        for _ in may_leave:
            calls.append(pool.submit(call))
            assert entered.acquire(timeout=60)
        for turn, each in zip(may_leave, calls, strict=True):  # The first in is the first out.
            turn.set()
            each.result()
    with fxinject.record() as reports:
        compiled(with_a_break)(x)
    assert [report.fused for report in reports] == [{"norm": 1}]


def test_a_compiled_model_runs_while_another_thread_compiles(monkeypatch):
    model, x, results = block(), rows(), []
    fast, stock = compiled(model), capture._Inference.run
    fast(x)

    def meanwhile(*args):
        with ThreadPoolExecutor(1) as pool:
            results.append(pool.submit(fast, x).result(60))
        return stock(*args)

    monkeypatch.setattr(capture._Inference, "run", meanwhile)
    compiled(nn.LayerNorm(16).to(DEVICE))(x)
    torch.testing.assert_close(results, [model(x)])


def test_a_call_outside_no_grad_is_fused_and_has_eager_gradients():
    model = build("llama")
    fast, batch = compiled(model), padded_batch(side="right")
    gradients = []
    for each in (fast, model, fast):
        with operators_run() as operators:
            loss = each(**batch, labels=batch["input_ids"]).loss
        gradients.append(torch.autograd.grad(loss, list(model.parameters())))
    assert operators["fxinject::attention"] == 2
    torch.testing.assert_close(gradients[0], gradients[1])


def test_training_with_dropout_runs_unfused_and_says_why():
    model, x = block().train(), rows()
    fast = compiled(model, options={"inductor": False})
    with pytest.warns(UserWarning, match="as dropout does in training"):
        fast(x)
    gradients = []
    for each in (fast, model):
        torch.manual_seed(0)
        gradients.append(torch.autograd.grad(each(x).square().sum(), list(model.parameters())))
    torch.testing.assert_close(*gradients)


def test_autocast():
    model, batch = build("llama"), padded_batch(side="right")
    with torch.inference_mode(), fxinject.record() as reports:
        exact = model(**batch).logits
        with torch.autocast(DEVICE, torch.bfloat16):
            assert_as_accurate(compiled(model)(**batch).logits, model(**batch).logits, exact)
    assert (reports[0].fused["attention"], reports[0].fused["mlp"], reports[0].missed) == (2, 2, [])


@pytest.mark.parametrize("outside", [False, True])
def test_an_autocast_block_inside_the_model(outside):
    def function(x, weight):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=not outside):
            inner = F.linear(F.layer_norm(x, (16,)), weight)
        return inner, F.linear(x, weight)

    inputs = rows(), rows()
    with torch.autocast(DEVICE, torch.bfloat16, enabled=outside), fxinject.record() as reports:
        torch.testing.assert_close(compiled(function)(*inputs), function(*inputs), atol=0.05, rtol=0.02)
    assert reports[0].fused == {"norm": 1}


@pytest.mark.filterwarnings("ignore:fxinject fused nothing")
@pytest.mark.parametrize("function", [lambda x: x.view(-1), lambda x: F.layer_norm(x * 2, (16,)).view(-1)])
def test_gradients_survive_writes_after_the_call(function):
    gradients, leaf = [], rows().requires_grad_()
    for call in (compiled(function), function):
        x = leaf * 2
        x += call(x).mul_(3).view(3, 16).clone()
        gradients.append(torch.autograd.grad(x.square().sum(), leaf))
    torch.testing.assert_close(*gradients)


def replace_data(model):
    model[1].weight.data = torch.randn_like(model[1].weight).t().contiguous().t()


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model[1].weight.data.mul_(2),
        lambda model: setattr(model[0], "weight", nn.Parameter(torch.randn_like(model[0].weight))),
        lambda model: setattr(model[0], "eps", 0.5),
        lambda model: model[4].register_forward_hook(lambda module, inputs, output: output * 3),
        lambda model: model.register_forward_pre_hook(lambda module, inputs: inputs[0].flip(1)),
        lambda model: model.to(torch.bfloat16),
        replace_data,
    ],
)
def test_a_change_to_the_model_takes_effect(change):
    model = block()
    fast = compiled(model)
    with torch.no_grad():
        assert_fused_and_as_eager(fast, model, rows())
        change(model)
        assert_fused_and_as_eager(fast, model, rows(model[1].weight.dtype))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda fast: pickle.loads(pickle.dumps(fast))])
def test_a_copy_is_compiled_and_has_its_own_weights(duplicate):
    model = block()
    twin = duplicate(compiled(model))
    nn.init.zeros_(model[1].weight)
    assert_fused_and_as_eager(twin, block(), rows())
    assert not hasattr(twin, "generate")


def test_a_pickle_that_holds_no_mode_loads():
    load, (model, options, flags, _) = compiled(block()).__reduce__()
    assert_fused_and_as_eager(load(model, options, flags), block(), rows())


def test_deleting_a_model_frees_its_weights():
    fast = compiled(build("llama"))
    fast.generate(**padded_batch(), max_new_tokens=3)
    weight = weakref.ref(fast.lm_head.weight)
    del fast
    gc.collect()
    assert weight() is None


def test_many_models_do_not_use_up_the_recompile_limit():
    for width in range(2, 12):
        with fxinject.record() as reports:
            compiled(nn.LayerNorm(width), options={"inductor": False})(torch.randn(2, width))
        assert reports[0].fused == {"norm": 1}


def test_a_graph_that_cannot_be_captured_stays_right():
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), [F.layer_norm(x, (16,)) + 1])

    x = rows()
    with pytest.warns(UserWarning, match="graph: "):
        torch.testing.assert_close(compiled(function, options={"inductor": False})(x), function(x))


def test_what_has_a_data_dependent_size_is_left_as_it_is():
    def function(x, count):
        return F.layer_norm(F.layer_norm(x, (16,))[x[:, 0] > 0], (16,)), F.linear(x[: count.item()], x).relu()

    inputs = torch.randn(9, 16, device=DEVICE), torch.tensor(4)
    with fxinject.record() as reports:
        torch.testing.assert_close(compiled(function, fullgraph=True)(*inputs), function(*inputs))
    assert (reports[0].fused, reports[0].missed) == ({"norm": 1}, [])
