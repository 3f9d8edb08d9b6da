"""Models that are used through methods of their own."""

import copy

import pytest
import torch
import transformers as hf
from sentence_transformers import CrossEncoder, SentenceTransformer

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


@torch.no_grad()
def test_a_copy_made_by_a_method_is_eager_and_has_its_own_weights():
    class Model(torch.nn.Sequential):
        def twin(self):
            return copy.deepcopy(self)

    model = Model(torch.nn.Sequential(torch.nn.LayerNorm(8))).to(DEVICE)
    twin = compiled(model).twin()
    twin[0][0].weight.zero_()
    assert not twin(torch.randn(2, 8, device=DEVICE)).any() and model[0][0].weight.all()
