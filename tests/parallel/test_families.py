import pytest
import torch
import transformers as hf

import fxinject
from fxinject.parallel.shards import part_of, split_of
from fxinject.report import combined
from tests.models import CONFIGS, PARTLY_FUSED, build, generate, padded_batch
from tests.parallel.checks import EVERYTHING, against_tp_plan, assert_generates_as_one_process, held_share
from tests.parallel.ranks import sharded
from tests.zoo.checks import two_ranks

TEN_SAMPLES = {"do_sample": True, "num_return_sequences": 10}
# A model's name and changes, how it generates, and a decoder layer's all-reduces.
FAMILIES = {
    "opt": ("opt", {}, {}, 2),
    "llama": ("llama", {}, {}, 2),
    "llama with one key head": ("llama", {"num_key_value_heads": 1}, {}, 2),
    "bloom": ("bloom", {}, {}, 2),
    "bart": ("bart", {}, {"num_beams": 3}, 3),
    "gpt_neo": ("gpt_neo", {}, TEN_SAMPLES, 2),
    "gptj": ("gptj", {}, {}, 1),
    "gpt2": ("gpt2", {}, {}, 2),
    "phi3": ("phi3", {}, {}, 2),
    "t5": ("t5", {}, {}, 3),
    "gpt_neox": ("gpt_neox", {}, {}, 1),
    "falcon_grouped": ("falcon_grouped", {}, {}, 1),
    "gemma2": ("gemma2", {}, {}, 2),
}
CASES = [(family, ranks) for family in list(FAMILIES)[:10] for ranks in (2, 3, 4)]
CASES += [(family, 3) for family in list(FAMILIES)[10:]]


def with_one_layer(name):
    counts = {setting: 1 for setting in CONFIGS[name][1] if "layer" in setting}
    return counts | ({"attention_types": [[["local"], 1]]} if name == "gpt_neo" else {})


@pytest.mark.parametrize(("family", "ranks"), CASES)
def test_logits_and_tokens_equal_one_process(family, ranks):
    name, changes, search, all_reduces = FAMILIES[family]
    layers = 2 if ranks == 2 else 1
    changes = changes | ({} if layers == 2 else with_one_layer(name))
    fast = sharded(build(name, **changes), ranks)

    report, operators = assert_generates_as_one_process(
        fast, build(name, **changes), **padded_batch(), **search
    )

    assert all("every rank needs all the heads" in miss.reason for miss in report.missed), report
    encoder = 1 + 2 * layers if fast.config.is_encoder_decoder else 0
    assert operators["fxinject::all_reduce"] == encoder + 12 * (1 + all_reduces * layers)
    assert operators["fxinject::all_gather"] == 12
    assert operators["c10d::allreduce_"] == operators["fxinject::all_reduce"]


@pytest.mark.parametrize("ranks", [2])
@pytest.mark.parametrize("name", ["llama", "phi3", "qwen3", "mistral", "gemma2", "gpt_neox"])
def test_splits_agree_with_the_plans_that_transformers_ships(name, ranks):
    model, batch = build(name, **with_one_layer(name)), padded_batch()
    expected = model(**batch).logits
    torch.testing.assert_close(sharded(model, ranks)(**batch).logits, expected, rtol=1e-4, atol=2e-5)

    verdicts = against_tp_plan(model)
    assert len(verdicts) >= 5 and all(verdicts.values()), verdicts


@pytest.mark.parametrize("ranks", [3])
@pytest.mark.parametrize(
    ("name", "attention", "collectives"),
    [("bert", None, 6), ("falcon", None, 3), ("falcon_alibi", "eager", 5), ("t5", "eager", 12)],
)
def test_a_forward_call_equals_one_process(name, attention, collectives, ranks):
    batch = padded_batch(side="right") | (
        {"decoder_input_ids": torch.ones(3, 2).long()} if name == "t5" else {}
    )
    fast = sharded(build(name, attention), ranks)
    with fxinject.record() as reports:
        logits = fast(**batch).logits

    torch.testing.assert_close(logits, build(name, attention)(**batch).logits, rtol=1e-4, atol=2e-5)
    report = combined(reports)
    assert (report.fused["all_reduce"], report.fused["all_gather"]) == (collectives, 1), report


@pytest.mark.parametrize("ranks", [2])
@pytest.mark.parametrize("name", PARTLY_FUSED)
def test_experts_sinks_and_latent_attention_stay_right(name, ranks):
    fast, model = sharded(build(name), ranks), build(name)
    result, expected = (generate(each, **padded_batch(), **EVERYTHING) for each in (fast, model))
    torch.testing.assert_close(result.logits, expected.logits, rtol=1e-4, atol=2e-5)
    assert split_of(fast.model.layers[0].self_attn.o_proj.weight)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("ranks", [4])
def test_a_models_own_generate_may_take_its_cache_apart(ranks):
    assert two_ranks("whisper/speech")["share"] < 0.5


@pytest.mark.parametrize("ranks", [3])
def test_a_rank_holds_its_share_of_llama_8b(ranks):
    """With one layer of the 32, and one row of memory behind each matrix until it is split."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256, "num_hidden_layers": 1}
    with torch.device("meta"):
        config = hf.LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8)
        model = hf.LlamaForCausalLM(config).eval()
    row = torch.full((1,), 0.01, dtype=torch.bfloat16)
    model.load_state_dict(
        {name: row.expand(each.shape) for name, each in model.state_dict().items()}, assign=True
    )
    model.model.rotary_emb = type(model.model.rotary_emb)(config)

    cache = sharded(model, ranks)(torch.tensor([[1, 2]])).past_key_values

    for part in (model, model.model.layers[0]):
        assert 1 / ranks - 0.05 < held_share(part) <= 1 / ranks + 0.05
    assert part_of(cache.layers[0].keys).shape[1] in (2, 3)
