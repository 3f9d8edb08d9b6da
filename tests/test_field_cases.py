"""Cases in which injecting kernels by class and attribute name crashes or writes garbage."""

import pytest
import torch
import transformers as hf

from tests.models import assert_generates_as_eager, build, compiled, generate, padded_batch, tokenizer
from tests.passes.harness import check, randn
from tests.support import DEVICE, operators_run


def assert_pipeline_as_eager(model, **arguments):
    def texts(model):
        torch.manual_seed(0)
        pipeline = hf.pipeline("text-generation", model=model, tokenizer=tokenizer(), device=DEVICE)
        return pipeline(
            ["w5 w9 w11 w40", "w7 w8"], batch_size=2, max_new_tokens=8, min_new_tokens=8, **arguments
        )

    fast, expected = compiled(model), texts(model)
    assert texts(fast) == expected
    with operators_run() as operators:
        texts(fast)
    assert (operators["fxinject::attention"], operators["fxinject::decode_step"]) == (2, 7)


def assert_logits_near_eager(fast, model, **arguments):
    """Half precision may flip a near tie, so steps are compared for as long as the tokens agree."""
    ours, eager = (
        generate(each, **arguments, output_logits=True, return_dict_in_generate=True)
        for each in (fast, model)
    )
    agreeing = (ours.sequences == eager.sequences)[:, -13:-1].cumprod(1).bool()
    assert agreeing.sum() >= agreeing.numel() / 2
    logits = [torch.stack(each.logits, 1)[agreeing] for each in (ours, eager)]
    torch.testing.assert_close(*logits, atol=0.03, rtol=0.01)
    with operators_run() as operators:
        generate(fast, **arguments)
    assert (operators["fxinject::attention"], operators["fxinject::decode_step"]) == (2, 11)


@pytest.mark.parametrize(
    "variant", [{}, {"do_layer_norm_before": False, "word_embed_proj_dim": 32}], ids=["1.3b", "350m"]
)
def test_opt_needs_no_policy(variant):
    model = build("opt", **variant)
    assert_generates_as_eager(compiled(model), model, **padded_batch((7,)))


def test_grouped_query_llama_samples_from_a_batch_padded_to_96_in_float16():
    model = build("llama", dtype=torch.float16)
    assert_logits_near_eager(compiled(model), model, **padded_batch((9, 3, 20), width=96), do_sample=True)


def test_bloom_generates_without_a_cache():
    model = build("bloom")
    fast = compiled(model)
    for do_sample in (False, True):
        assert_generates_as_eager(
            fast, model, on_the_loop=False, **padded_batch(), use_cache=False, do_sample=do_sample
        )


def test_bart_returns_ten_sequences_from_beams_and_its_encoder_is_fused():
    model = build("bart")
    fast, arguments = (
        compiled(model),
        {**padded_batch(side="right"), "num_beams": 10, "num_return_sequences": 10},
    )
    assert_generates_as_eager(fast, model, **arguments)
    with operators_run() as operators:
        generate(fast, **arguments)
    assert (operators["fxinject::attention"], operators["fxinject::decode_step"]) == (2 + 4, 11)


def test_gpt_neo_samples_ten_sequences_in_a_pipeline():
    assert_pipeline_as_eager(build("gpt_neo"), do_sample=True, num_return_sequences=10)


def test_gptj_runs_in_float16_with_transposed_weights_and_in_a_pipeline():
    model = build("gptj")
    for parameter in model.transformer.h.parameters():
        parameter.data = parameter.data.t().contiguous().t()
    assert_pipeline_as_eager(model, do_sample=False)
    assert_logits_near_eager(compiled(model.half()), model, **padded_batch())


def test_t5_clamps_an_overflow_in_float16_as_in_eager():
    model = build("t5", dtype=torch.float16, num_layers=1).get_encoder()
    mlp = model.block[0].layer[-1].DenseReluDense
    mlp.wi.weight.data.mul_(100)
    mlp.wo.weight.data.mul_(3000)
    overflows, batch = [], padded_batch(side="right")
    with torch.no_grad(), mlp.register_forward_hook(lambda *args: overflows.append(args[2].isinf().any())):
        expected = model(**batch).last_hidden_state
    with torch.no_grad(), operators_run() as operators:
        ours = compiled(model)(**batch).last_hidden_state
    assert overflows[0] and operators["fxinject::linear"]
    torch.testing.assert_close(ours, expected, atol=0.05, rtol=0.02)


def test_a_soft_cap_on_huge_scores():
    def attend(q, k, v):
        return ((q @ k.mT / 2).tanh() * 2).softmax(-1) @ v

    q, k, v = randn(3, 2, 2, 9, 16)
    check(attend, q * 1e4, k, v, fused={"attention": 1})


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_model_on_a_gpu_that_is_not_current():
    model = build("llama").to("cuda:1")
    batch = {name: each.to("cuda:1") for name, each in padded_batch().items()}
    assert_generates_as_eager(compiled(model), model, **batch, do_sample=True)
