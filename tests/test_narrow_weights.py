"""Whole models under the option `weights`, and what becomes of their parameters."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxinject
from fxinject.frames import with_own_frame
from fxinject.hollow import held_by, is_hollow
from fxinject.narrow_weights import Narrow
from fxinject.report import combined
from tests.models import assert_generates_as_eager, build, compiled, generate, padded_batch
from tests.narrow import form_of, oracle, weights_read
from tests.support import DEVICE, needs_gpu, operators_run
from tests.test_start_up import rewrites  # noqa: F401

HOLLOW = "held only as int8"
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def narrow(model, kind="int8", **options):
    return compiled(model, options={"weights": kind, **options})


def with_twin(model):
    return model, copy.deepcopy(model)


class Stack(nn.Sequential):
    def forward(self, x):  # `model.compile()` passes over PyTorch's own.
        return super().forward(x)


def mlp(dtype=torch.float32):
    layers = nn.LayerNorm(64), nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 40)
    return Stack(*layers).to(DEVICE, dtype)


def rows(dtype=torch.float32):
    return torch.randn(5, 64, device=DEVICE, dtype=dtype)


def assert_agrees(fast, model, original, dtype=torch.float32):
    """`fast` runs `model`, whose matrices are narrow by then."""
    x = rows(dtype)
    with torch.no_grad():
        result = fast(x)
        tolerance = CLOSE if dtype == torch.float32 else {"atol": 0.02, "rtol": 0.02}
        torch.testing.assert_close(result, oracle(original, model)(x), **tolerance)
    assert all(form_of(each) for each in model.parameters() if each.ndim == 2)


# Models.


@pytest.mark.parametrize(
    ("name", "kind", "settings", "arguments", "reasons"),
    [
        ("llama", "int8", {"tie_word_embeddings": True}, {}, []),
        ("gpt2", "int4", {}, {"num_beams": 2}, ["table"]),
        ("t5", "fp8", {"num_layers": 1}, {}, ["table", "side under", "earlier graph"]),
        ("mixtral", "int4", {"num_local_experts": 32}, {}, ["table", "router"]),
    ],
)
def test_generate(name, kind, settings, arguments, reasons):
    model, original = with_twin(build(name, **settings))
    fast = narrow(model, kind, inductor=name == "llama" or None)
    with weights_read() as read, fxinject.record() as reports:
        generate(fast, **padded_batch(), **arguments)
    assert_generates_as_eager(fast, oracle(original, model), **padded_batch(), **arguments)

    left = {miss.reason for miss in combined(reports).missed if miss.rule == "weights"}
    assert len(left) == len(reasons) and all(part in " ".join(left) for part in reasons), left
    assert read["narrow"] >= 16 and read["whole"] <= 4 and not read["unstable"]
    assert all(form_of(each) for each in model.parameters() if each.ndim == 3)


@pytest.mark.parametrize(
    ("name", "settings", "stacks"),
    [("gpt_oss", {}, 2), ("llama4", {}, 2), ("qwen2_moe", {"moe_intermediate_size": 24}, 0)],
)
def test_experts_are_narrow_together_or_not_at_all(name, settings, stacks):
    """Interleaved with biases, stored depth first, and with one half too small."""
    model, original = with_twin(build(name, num_hidden_layers=1, **settings))
    with torch.no_grad(), operators_run() as operators:
        result = narrow(model, "int4")(**padded_batch()).logits
        torch.testing.assert_close(result, oracle(original, model)(**padded_batch()).logits, **CLOSE)
    assert sum(bool(form_of(each)) for each in model.parameters() if each.ndim == 3) == stacks
    assert operators["fxinject::experts"]


def test_the_original_model_still_runs_but_nothing_saves_or_changes_it(tmp_path):
    model, original = with_twin(build("llama", num_hidden_layers=1, tie_word_embeddings=True))
    weight, fast, batch = model.lm_head.weight, narrow(model), padded_batch()
    result = fast(**batch).logits
    assert model.model.embed_tokens.weight is weight and form_of(weight)
    for logits in (result, model(**batch).logits):
        torch.testing.assert_close(logits, oracle(original, model)(**batch).logits, **CLOSE)
    for use in (
        *(weight.sum, weight.data.zero_, fast.state_dict, model.model.state_dict, result.sum().backward),
        lambda: model.load_state_dict({"model.norm.weight": torch.zeros(64)}, strict=False),
        lambda: copy.deepcopy(fast),
        lambda: pickle.dumps(model),
        lambda: torch.save(model, io.BytesIO()),
        lambda: fast.save_pretrained(tmp_path),
    ):
        with pytest.raises(RuntimeError, match=HOLLOW):
            use()
    assert not list(tmp_path.iterdir()) and model.model.norm.weight.all()


@pytest.mark.parametrize("dtype", [torch.int8, "INT8"])
def test_init_inference(dtype):
    model = mlp().cpu()
    activations = torch.float16 if DEVICE == "cuda" else torch.float32
    original = copy.deepcopy(model).to(DEVICE, activations)
    engine = fxinject.init_inference(model, dtype=dtype)
    for call in (engine, engine.module):
        assert_agrees(call, model, original, activations)
    assert fxinject.init_inference(mlp(torch.bfloat16), dtype=dtype).module[1].weight.dtype == torch.bfloat16


# Options.


@pytest.mark.parametrize(
    ("family", "tied", "table"), [("llama", True, "int8"), ("llama", False, "int4"), ("t5", True, "int8")]
)
def test_a_tied_table_keeps_eight_bits(family, tied, table):
    model = build(family, vocab_size=16384, tie_word_embeddings=tied)
    generate(narrow(model, "int4"), **padded_batch())
    assert form_of(model.get_input_embeddings().weight).kind == table
    assert form_of(model.get_output_embeddings().weight).kind == table
    narrow(model, "int4")
    with pytest.raises(ValueError, match="only as int4"):
        narrow(model, "int8")


def test_a_tied_table_that_is_first_met_as_a_head_keeps_eight_bits():
    model = build("llama", tie_word_embeddings=True)
    fast, table = narrow(model, "int4"), model.get_input_embeddings()
    with torch.no_grad():
        fast(inputs_embeds=table(padded_batch()["input_ids"]))
    assert form_of(table.weight).kind == "int8"


def test_the_option():
    assert fxinject.Options(weights="FP8") == fxinject.Options(weights="fp8")
    for wrong in ("int3", torch.int8, True, ""):
        with pytest.raises(ValueError, match="'int8', 'fp8', 'int4'"):
            narrow(mlp(), wrong)
    old = fxinject.Options()
    del vars(old)["weights"]
    assert pickle.loads(pickle.dumps(old)) == fxinject.Options()


def test_compiling_again_needs_the_same_format():
    model, original = with_twin(mlp())
    whole = compiled(model)
    whole(rows())
    assert_agrees(narrow(model), model, original)
    assert_agrees(narrow(narrow(model)), model, original)
    for kind in ("int4", None):
        with pytest.raises(ValueError, match="only as int8"):
            narrow(model, kind)
    with pytest.raises(RuntimeError, match=HOLLOW):
        whole(rows())
    with pytest.raises(RuntimeError, match="held as int8"):
        narrow(with_own_frame(model), "int4")(rows())


def test_lossless_leaves_a_weight_that_it_cannot_hold(rewrites):  # noqa: F811
    def spread(weight):
        weight.data = weight.data * 2.0 ** -torch.arange(weight.shape[1], device=DEVICE).to(weight.dtype)

    models, x = [mlp(torch.bfloat16) for _ in range(2)], rows(torch.bfloat16)
    spread(models[1][1].weight)
    for model, held in zip(models, ([True, True], [False, True]), strict=True):
        with torch.no_grad(), fxinject.record() as reports:
            expected = model(x)
            model.compile(backend="fxinject", options={"weights": "lossless"})
            torch.testing.assert_close(model(x), expected, atol=0.02, rtol=0.02)
        assert [bool(form_of(layer.weight)) for layer in model[1::2]] == held
    assert "exponents" in str(reports[0])
    models[0][1].weight.data = models[1][1].weight.data
    with torch.no_grad(), pytest.raises(RuntimeError, match="meets one that does not"):
        models[0](x)
    assert models[1].float()(x.float()).isfinite().all()


# Graphs.


def test_one_graph_serves_other_models_and_new_weights(rewrites):  # noqa: F811
    shared = narrow(with_own_frame(lambda model, x: model(x)))
    for _ in range(2):
        model, original = with_twin(mlp())
        assert_agrees(lambda x, model=model: shared(model, x), model, original)
    model[1].weight.data = original[1].weight.data.neg_().clone()
    assert_agrees(lambda x: shared(model, x), model, original)
    assert len(rewrites) == 1


def test_a_stored_graph_knows_its_forms(rewrites):  # noqa: F811
    for kind in ("int8", "int4", "int8", "int4"):
        model, original = with_twin(mlp())
        assert_agrees(narrow(model, kind), model, original)
        assert form_of(model[1].weight).kind == kind
    assert len(rewrites) == 2


def test_any_later_graph_is_right_and_none_writes_in_vain():
    model, original = with_twin(mlp())
    assert_agrees(narrow(model), model, original)
    weight, values, x = model[1].weight, oracle(original, model)[1].weight, rows()
    functions = [
        lambda w, x: F.linear(x, w) @ w + w[3],
        lambda w, x: w.t(),
        lambda w, x: w.as_strided((4, 4), (1, 64)) * 2,
        lambda w, x: torch.cond(x.sum() > 0, lambda: F.linear(x, w), lambda: -F.linear(x, w)),
    ]
    with torch.no_grad():
        for function in functions:
            result = narrow(with_own_frame(function))(weight, x)
            torch.testing.assert_close(result, function(values, x), **CLOSE)
        doubled = narrow(lambda w: F.layer_norm(w.detach().mul_(2), (64,)))
        doubled(mlp()[1].weight)
        for write in (narrow(lambda w: w.mul_(2)), narrow(lambda w: w.data.mul_(2)), doubled):
            with pytest.raises(RuntimeError, match=HOLLOW):
                write(weight)
    unfused = narrow(lambda w, x: F.dropout(F.linear(x, w)))
    with pytest.raises(RuntimeError, match=HOLLOW):
        unfused(weight, x).sum().backward()


def test_a_graph_that_took_a_weight_whole_goes_on_without_it():
    model, original = with_twin(mlp())
    other = mlp()[1].weight
    sum_of = narrow(lambda weight: F.layer_norm(weight, (64,)).abs().sum())
    sum_of(other)
    assert_agrees(narrow(model), model, original)
    expected = F.layer_norm(oracle(original, model)[1].weight, (64,)).abs().sum()
    torch.testing.assert_close(sum_of(model[1].weight), expected)


@pytest.mark.filterwarnings("ignore:fxinject fused nothing")
def test_layers_that_dynamo_leaves_to_python_become_narrow_too():
    model, original = with_twin(mlp())
    model.forward = torch.compiler.disable(model.forward, recursive=False)
    model[1].register_forward_hook(lambda *_: torch._dynamo.graph_break())
    assert_agrees(narrow(model), model, original)


# Memory.


def test_the_weights_memory_goes_and_then_the_codes_do():
    model = mlp()
    whole, fast = weakref.ref(model[1].weight.untyped_storage()), narrow(model)
    with torch.no_grad():
        for _ in range(3):
            fast(rows())
    assert whole() is None
    codes = weakref.ref(held_by(model[1].weight, Narrow).codes.untyped_storage())
    del model, fast
    gc.collect()
    assert codes() is None


def test_compiling_alone_loses_nothing():
    model, original = with_twin(mlp())
    fast, x = narrow(model), rows(torch.bfloat16)
    original.bfloat16()
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin.bfloat16()(x), original(x))
    assert is_hollow(fast.bfloat16()._orig_mod[1].weight)
    torch.testing.assert_close(model.state_dict(), original.state_dict(), atol=0, rtol=0)
    assert is_hollow(model.half()[1].weight)
    assert torch.equal(model(x.half()), original.half()(x.half()))
    assert is_hollow(model.float()[1].weight)
    torch.testing.assert_close(compiled(model)(x.float()), original.float()(x.float()), **CLOSE)
    assert not is_hollow(model.half()[1].weight)


@pytest.mark.parametrize(("kind", "inductor"), [("int8", True), ("int4", None)])
def test_casts_before_and_after_the_first_call(kind, inductor):
    model, original = with_twin(mlp(torch.float16))
    fast = narrow(model, kind, inductor=inductor).float()
    assert_agrees(fast, model, original.float())
    x = rows(torch.bfloat16)
    with torch.no_grad():
        result, expected = (each.cpu().to(DEVICE, x.dtype)(x) for each in (fast, oracle(original, model)))
    torch.testing.assert_close(result, expected, atol=0.03, rtol=0.03)
    assert form_of(model[1].weight)


@needs_gpu
def test_a_matrix_reaches_the_gpu_only_in_narrow_form():
    model = nn.Sequential(*(nn.Linear(4096, 4096, dtype=torch.bfloat16) for _ in range(32)))
    whole, x = sum(each.nbytes for each in model.parameters()), torch.randn(1, 4096).bfloat16().cuda()
    gc.collect()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with torch.no_grad():
        narrow(model).to("cuda")(x)
    assert torch.cuda.memory_allocated() - before < 0.55 * whole
    assert torch.cuda.max_memory_allocated() - before < 0.9 * whole
