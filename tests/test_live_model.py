"""What people do to a model that they have compiled."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.nn.utils import parametrizations, prune

from tests.models import assert_generates_as_eager, build, compiled, generate, padded_batch
from tests.support import DEVICE, assert_as_accurate, needs_gpu, operators_run
from tests.test_backend import assert_fused_and_as_eager, block, rows


@pytest.fixture(scope="module")
def pair():
    model = build("llama")
    return compiled(model), model


@pytest.fixture
def forgetting_graph_breaks():
    """Dynamo remembers them for all models of a class."""
    yield
    torch.compiler.reset()


def other_weights(model):
    return {name: each.flip(0) for name, each in model.state_dict().items()}


def optimiser_step(model):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.SGD(model.parameters(), 0.1).step()


def replace_forward(model):
    stock = model[1].forward
    model[1].forward = lambda x: -stock(x)


CHANGES = {
    "load_state_dict": lambda model: model.load_state_dict(other_weights(model)),
    "load_state_dict by assignment": lambda model: model.load_state_dict(other_weights(model), assign=True),
    "an optimiser": optimiser_step,
    "a bias removed": lambda model: setattr(model[1], "bias", None),
    "a layer replaced": lambda model: model.__setitem__(2, nn.SiLU()),
    "a forward replaced": replace_forward,
    "weights tied": lambda model: setattr(model[4].weight, "data", model[1].weight.data.T),
    "other sizes through .data": lambda model: [
        setattr(each, "data", each.data.narrow(axis, 0, 24))
        for each, axis in ((model[1].weight, 0), (model[1].bias, 0), (model[4].weight, 1))
    ],
    "pruning": lambda model: prune.l1_unstructured(model[1], "weight", 0.5),
    "a parametrization": lambda model: parametrizations.weight_norm(
        model[4]
    ).parametrizations.weight.original0.mul_(2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect(change):
    model, x = block(), rows()
    fast = compiled(model)
    with torch.no_grad():
        fast(x)
        CHANGES[change](model)
        assert_fused_and_as_eager(fast, model, x)


def test_a_hook_on_all_modules_comes_and_goes():
    model, x = block(), rows()
    fast = compiled(model)
    with torch.no_grad():
        fast(x)
        with nn.modules.module.register_module_forward_hook(lambda layer, _, y: y + (layer is model[1])):
            assert_fused_and_as_eager(fast, model, x)
        assert_fused_and_as_eager(fast, model, x)


def test_backward_hooks_run_once():
    model, seen = block(), []
    model[1].weight.register_hook(lambda gradient: seen.append("weight") or gradient * 2)
    x, gradients = rows(), []
    for each in (compiled(model), model):
        gradients.append(torch.autograd.grad(each(x).square().sum(), model[1].weight))
    torch.testing.assert_close(*gradients)
    assert seen == ["weight"] * 2


@pytest.mark.filterwarnings("ignore:fxinject fused nothing")
@pytest.mark.parametrize("assigns", [False, True])
def test_a_model_that_uses_data_in_its_own_call(assigns):
    def function(x, weight):
        if assigns:
            weight.data = weight.data * 2
        return F.linear(F.layer_norm(x, (16,)), weight.data)

    x, weights = rows(), [copy.deepcopy(block()[1].weight) for _ in range(2)]
    fast = compiled(function, options={"inductor": False})
    with torch.no_grad(), operators_run() as operators:
        for _ in range(2):
            torch.testing.assert_close(fast(x, weights[0]), function(x, weights[1]))
    assert assigns or operators["fxinject::linear"]


def test_converting_and_resizing_take_effect_on_the_loop():
    model = build("gpt2", dtype=torch.bfloat16)
    fast = compiled(model)
    generate(fast, **padded_batch())
    assert fast and fast.to(torch.float32) is fast
    fast.resize_token_embeddings(120, mean_resizing=False)
    model.lm_head.weight.data[97:].normal_(0, 0.4)
    assert_generates_as_eager(fast, model, **padded_batch())
    assert generate(fast, **padded_batch()).max() >= 97


def test_saving_and_copying(pair, tmp_path):
    fast, model = pair
    expected = generate(fast, **padded_batch())
    fast.save_pretrained(tmp_path)
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    assert type(loaded) is type(model) and torch.equal(generate(loaded, **padded_batch()), expected)

    twin, eager = copy.deepcopy(fast), copy.deepcopy(model)
    for each in (twin, eager):
        each.lm_head.weight.data.neg_()
    assert_generates_as_eager(twin, eager, **padded_batch())
    assert torch.equal(generate(fast, **padded_batch()), expected)


def test_a_model_compiled_in_place_can_be_pickled(tmp_path):
    model = build("gpt2", n_layer=1)
    model.compile(backend="fxinject")
    expected = generate(model, **padded_batch())
    torch.save(model, tmp_path / "model")
    assert torch.equal(
        generate(torch.load(tmp_path / "model", weights_only=False), **padded_batch()), expected
    )


def real_storages():
    tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter))
    return [each.untyped_storage() for each in tensors if torch._C._has_storage(each) and not each.is_meta]


def test_deleting_a_model_that_is_compiled_in_place_frees_every_tensor():
    def use():
        model = build("bart", encoder_layers=1, decoder_layers=1)
        model.compile(backend="fxinject")
        generate(model, **padded_batch(side="right"), do_sample=True)
        model(**padded_batch(side="right"), use_cache=False).logits.sum().backward()
        return weakref.ref(model)

    before = real_storages()
    known, model = set(map(id, before)), use()
    gc.collect()
    gc.collect()  # The first lets Dynamo drop its graphs.
    assert model() is None
    assert [each.nbytes() for each in real_storages() if id(each) not in known and each.nbytes() > 64] == []


def test_training_with_dropout_and_evaluating_alternate():
    model, batch = build("gpt2", n_layer=1), padded_batch(side="right")
    fast = compiled(model, options={"inductor": False})
    for training in (False, True, False):
        results = []
        with operators_run() as operators:
            for each in (fast.train(training), model):
                torch.manual_seed(0)
                loss = each(**batch, labels=batch["input_ids"]).loss
                results.append((loss, torch.autograd.grad(loss, [*model.parameters()])))
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
        assert bool(operators["fxinject::attention"]) != training


def test_gradient_checkpointing(forgetting_graph_breaks):
    model, batch = build("llama", num_hidden_layers=1).train(), padded_batch(side="right")
    model.gradient_checkpointing_enable()
    losses = [
        each(**batch, labels=batch["input_ids"], use_cache=False).loss
        for each in (compiled(model, options={"inductor": False}), model)
    ]
    torch.testing.assert_close(*(torch.autograd.grad(loss, [*model.parameters()]) for loss in losses))


def test_gradients_under_autocast():
    model, x = block(), rows()
    exact = torch.autograd.grad(model(x).square().sum(), [*model.parameters()])
    with torch.autocast(DEVICE, torch.bfloat16), operators_run() as operators:
        losses = [each(x).float().square().sum() for each in (compiled(model), model)]
    for triple in zip(
        *(torch.autograd.grad(loss, [*model.parameters()]) for loss in losses), exact, strict=True
    ):
        assert_as_accurate(*triple, roundings=2**14)
    assert operators["fxinject::linear"]


def test_generating_under_autocast(pair):
    def first_logits(model):
        arguments = {"output_logits": True, "return_dict_in_generate": True}
        only_five = [token for token in range(97) if token != 5]
        return torch.stack(generate(model, **padded_batch(), **arguments, suppress_tokens=only_five).logits)

    exact = first_logits(pair[1])
    with torch.autocast(DEVICE, torch.bfloat16), operators_run() as operators:
        assert_as_accurate(*map(first_logits, pair), exact)
    assert operators["fxinject::attention"]


def test_inputs_embeds_and_their_gradient(pair):
    fast, model = pair
    batch = padded_batch()
    batch["inputs_embeds"] = embeds = model.get_input_embeddings()(batch.pop("input_ids")).detach()
    with operators_run() as operators:
        assert torch.equal(generate(fast, **batch), generate(model, **batch))
    assert operators["fxinject::attention"]
    embeds.requires_grad_()
    losses = [each(**batch).logits[:, -1].square().mean() for each in pair]
    torch.testing.assert_close(*(torch.autograd.grad(loss, embeds) for loss in losses))


def test_attentions_and_hidden_states_are_eagers(forgetting_graph_breaks):
    model = build("gpt2", "eager", n_layer=1)
    wanted = {"output_attentions": True, "output_hidden_states": True, "return_dict_in_generate": True}
    with operators_run() as operators:
        results = [generate(each, **padded_batch(), **wanted) for each in (compiled(model), model)]
    parts = [(each.sequences, each.attentions, each.hidden_states) for each in results]
    torch.testing.assert_close(*parts, atol=1e-4, rtol=1e-4)
    assert operators["fxinject::linear"]


def test_layers_offloaded_by_accelerate(tmp_path, forgetting_graph_breaks):
    pytest.importorskip("accelerate")
    eager = build("llama")
    eager.save_pretrained(tmp_path)
    home = 0 if DEVICE == "cuda" else "cpu"
    resident = ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head")
    places = dict.fromkeys(resident, home) | {"model.layers.1": "disk"}
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path)
    arguments = {**padded_batch(), "max_new_tokens": 2, "min_new_tokens": 2}
    with operators_run() as operators:
        ours = generate(compiled(model, options={"inductor": False}), **arguments)
    assert torch.equal(ours, generate(eager, **arguments))
    assert operators["fxinject::attention"] >= 4 and model.model.layers[1].mlp.up_proj.weight.is_meta


def packed(batch):
    positions = torch.tensor([0, 1, 2, 0, 1, 2, 3], device=DEVICE).expand(3, -1)
    return {"input_ids": batch["input_ids"], "position_ids": positions}


def four_axes(dtype):
    def make(batch):
        allowed = (torch.rand(3, 1, 7, 7, device=DEVICE) > 0.5) | torch.eye(7, device=DEVICE).bool()
        mask = allowed if dtype == torch.bool else torch.where(allowed, 0.0, -torch.inf)
        return {**batch, "attention_mask": mask}

    return make


def holed(batch):
    return {
        **batch,
        "attention_mask": (torch.rand(3, 7, device=DEVICE) > 0.4)
        .long()
        .index_fill(1, batch["input_ids"].new_zeros(1), 1),
    }


@pytest.mark.parametrize(
    "make",
    [packed, four_axes(torch.bool), four_axes(torch.float32), holed],
    ids=["packed", "4-D", "4-D float", "holes"],
)
def test_a_callers_mask_and_a_new_one_of_the_same_shape(pair, make):
    for _ in range(2):
        batch = make(padded_batch((7, 7, 7)))
        with torch.no_grad(), operators_run() as operators:
            torch.testing.assert_close(
                *(each(**batch, use_cache=False).logits for each in pair), atol=1e-4, rtol=1e-4
            )
        assert operators["fxinject::attention"] >= 2


def test_two_models_of_one_class_take_turns_with_their_own_rotary_bases(pair):
    model = build("llama", rope_parameters={"rope_type": "default", "rope_theta": 5.0})
    other = compiled(model), model
    for each in (pair, other, pair):
        assert_generates_as_eager(*each, **padded_batch())
    assert not torch.equal(generate(pair[0], **padded_batch()), generate(other[0], **padded_batch()))


def test_an_empty_batch():
    model = block()
    with torch.no_grad():
        assert_fused_and_as_eager(compiled(model), model, rows()[:0])


@needs_gpu
def test_moving_between_devices_and_deleting_leave_nothing_on_the_gpu():
    model = build("llama", vocab_size=2**16)
    fast = compiled(model, options={"inductor": False})
    weights = sum(each.nbytes for each in model.parameters())
    for device in ("cuda", "cpu", "cuda"):
        batch = {name: each.to(device) for name, each in padded_batch().items()}
        assert_generates_as_eager(fast.to(device), model, **batch)
    before = torch.cuda.memory_allocated()
    del fast, model
    gc.collect()
    assert before - torch.cuda.memory_allocated() >= weights + 3 * 4 * 2**16  # The loop's scores too.
