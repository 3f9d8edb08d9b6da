"""Models that are used through methods of their own."""

import copy
import inspect
import pickle

import peft
import pytest
import torch
import transformers as hf
from sentence_transformers import CrossEncoder, SentenceTransformer
from torch.utils.checkpoint import checkpoint

import fxinject
from tests.models import build, compiled, padded_batch, tokenizer
from tests.support import DEVICE, operators_run


def texts(count, longest):
    return [
        " ".join(f"w{5 + row + word}" for word in range(max(1, longest - 3 * row))) for row in range(count)
    ]


@pytest.fixture
def folder(tmp_path):
    build("bert").save_pretrained(tmp_path)
    words = tokenizer()
    words.padding_side = "right"
    words.save_pretrained(tmp_path)
    return str(tmp_path)


@pytest.mark.parametrize("in_place", [False, True], ids=["torch.compile", "model.compile"])
def test_sentence_transformers_encode_runs_fused_at_any_length(in_place, folder):
    eager, fast = (SentenceTransformer(folder, device=DEVICE, local_files_only=True) for _ in range(2))
    if in_place:
        fast.compile(backend="fxinject")
    else:
        fast = compiled(fast)
    with fxinject.record() as reports:
        for count, longest in ((3, 9), (4, 21), (5, 80), (2, 6), (5, 80), (5, 80)):
            given = texts(count, longest)
            torch.testing.assert_close(fast.encode(given), eager.encode(given), rtol=1e-4, atol=1e-4)
    with operators_run() as operators:
        fast.encode(texts(3, 30))
    assert operators["fxinject::attention"] == 2
    assert sum(bool(report.fused["attention"]) for report in reports) == 2


def test_a_reranker_runs_fused_and_the_original_stays_eager(folder):
    model, pairs = CrossEncoder(folder, device=DEVICE, local_files_only=True), [texts(2, 9), texts(2, 5)]
    fast = compiled(model)
    fast.predict(pairs)
    with operators_run() as operators:
        torch.testing.assert_close(fast.predict(pairs), model.predict(pairs), rtol=1e-4, atol=1e-4)
    assert operators["fxinject::attention"] == 2


@torch.no_grad()
def test_a_method_that_calls_one_network_of_several():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = hf.CLIPConfig(text_config={**sizes, "vocab_size": 97}, vision_config={**sizes, "image_size": 32})
    model, batch = hf.CLIPModel(config).to(DEVICE).eval(), padded_batch(side="right")
    fast, attributes = compiled(model), [set(vars(each)) for each in model.modules()]
    fast.get_text_features(**batch)
    with operators_run() as operators:
        result = fast.get_text_features(**batch)
    torch.testing.assert_close(
        result.pooler_output, model.get_text_features(**batch).pooler_output, rtol=1e-4, atol=1e-4
    )
    assert operators["fxinject::attention"] == 2
    assert [set(vars(each)) for each in model.modules()] == attributes


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.Linear(8, 8)).to(DEVICE)

    def forward(self, x):
        return self.net(x)

    def embed(self, x, scale=2):
        return self.net(x) * scale

    def apply_to_itself(self, function):
        return function(self)


def test_a_method_that_takes_gradients_gets_eagers():
    def gradient(model):
        return torch.autograd.grad(checkpoint(model.net, x, use_reentrant=False).square().sum(), x)

    model, x = Model(), torch.randn(2, 8, device=DEVICE, requires_grad=True)
    result = compiled(model).apply_to_itself(lambda model: checkpoint(model.net, x, use_reentrant=False))
    torch.testing.assert_close(torch.autograd.grad(result.square().sum(), x), gradient(model))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "twin_of",
    [
        copy.deepcopy,
        torch.nn.Module._replicate_for_data_parallel,
        lambda net: torch.jit.trace(net, torch.ones(2, 8, device=DEVICE)),
    ],
    ids=["copy", "replica", "trace"],
)
@torch.no_grad()
def test_twins_that_a_method_makes_are_plain_modules(twin_of):
    model, x = Model(), torch.randn(2, 8, device=DEVICE)
    twin = compiled(model).apply_to_itself(lambda model: twin_of(model.net))
    assert "_compiled_call_impl" not in vars(twin) and torch.equal(twin(x), model.net(x))


@torch.no_grad()
def test_they_are_methods_still():
    model, x = Model(), torch.randn(2, 8, device=DEVICE)
    method = compiled(model).embed
    assert inspect.signature(method) == inspect.signature(model.embed)
    traced = torch.compile(lambda x: method(x), backend="eager", fullgraph=True)
    for each in (pickle.loads(pickle.dumps(method)), traced):
        torch.testing.assert_close(each(x), model.embed(x))


@torch.no_grad()
def test_behind_an_adapter():
    model = peft.get_peft_model(
        Model(), peft.LoraConfig(target_modules=["net.1"], init_lora_weights=False)
    ).eval()
    fast, x = compiled(model), torch.randn(2, 8, device=DEVICE)
    fast.embed(x)
    with operators_run() as operators:
        torch.testing.assert_close(fast.embed(x), model.embed(x))
    assert operators["fxinject::linear"]
