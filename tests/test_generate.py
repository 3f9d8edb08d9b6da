"""Caches, and the ways in which `generate` is reached."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as hf

import fxinject
from tests.models import assert_generates_as_eager, build, compiled, generate, padded_batch, tokenizer
from tests.support import DEVICE, needs_gpu, operators_run


@pytest.fixture(scope="module")
def pair():
    model = build("llama")
    return compiled(model), model


def test_new_batch_sizes_and_lengths_stay_fused_and_stop_compiling(pair):
    for lengths in [(7, 4), (30,), (3, 2, 9), (5,), (2, 12, 4, 4), (1,), (1, 1)]:
        assert_generates_as_eager(*pair, **padded_batch(lengths))
    with fxinject.record() as reports:
        for lengths in [(41,), (6, 17, 3, 8, 8), (2,)]:
            assert_generates_as_eager(*pair, **padded_batch(lengths))
    assert not reports


def test_a_long_generation_outgrows_its_first_memory(pair):
    assert_generates_as_eager(*pair, **padded_batch((9, 5) * 8), max_new_tokens=140, min_new_tokens=140)


def test_a_returned_cache_is_the_callers(pair):
    fast, model = pair
    ours, eager = (generate(each, **padded_batch(), return_dict_in_generate=True) for each in pair)
    for mine, theirs in zip(ours.past_key_values.layers, eager.past_key_values.layers, strict=True):
        torch.testing.assert_close((mine.keys, mine.values), (theirs.keys, theirs.values), check_stride=True)

    held = ours.past_key_values.layers[0].keys
    before = held.clone()
    for dropped in (0, 5):  # Continued with several tokens, then cropped and continued with others.
        ids = torch.cat([eager.sequences[:, : 19 - dropped], eager.sequences[:, -3:]], 1)
        caches = [ours.past_key_values, copy.deepcopy(eager.past_key_values)]
        for cache in caches:
            if extra := cache.get_seq_length() - (18 - dropped):
                cache.crop(-extra)
        mask = (ids > 0).long()
        results = [
            generate(each, input_ids=ids, attention_mask=mask, past_key_values=cache)
            for each, cache in zip((fast, model), caches, strict=True)
        ]
        assert torch.equal(*results)
        assert ours.past_key_values.layers[0].keys.is_contiguous()
    assert torch.equal(held, before)


def test_prompt_lookup_crops_the_cache_as_it_goes(pair):
    fast, model = pair
    ids = torch.tensor([[5, 6, 7, 8, 5, 6, 7, 9, 5, 6]], device=DEVICE)
    with operators_run() as operators:
        ours = generate(fast, input_ids=ids, prompt_lookup_num_tokens=3, max_new_tokens=24)
    assert torch.equal(ours, generate(model, input_ids=ids, max_new_tokens=24))
    assert operators["fxinject::attention"]


def test_a_setting_put_on_the_models_configuration_is_refused_as_in_eager():
    model = build("gpt2")
    model.config.num_beams = 2
    with pytest.raises(ValueError, match="modified the pretrained model configuration"):
        generate(compiled(model), **padded_batch())


def test_a_static_cache(pair):
    fast, model = pair
    with fxinject.record() as reports:
        ours = generate(fast, **padded_batch(), cache_implementation="static")
    assert torch.equal(ours, generate(model, **padded_batch()))
    assert [report.fused["attention"] for report in reports] == [2, 2]


def test_threads_generate_at_once(pair):
    fast, model = pair
    batches = [padded_batch(lengths) for lengths in [(7, 4), (9, 5), (3, 2, 9), (6, 6)]]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda batch: generate(fast, **batch), batches))
    for batch, result in zip(batches, results, strict=True):
        assert torch.equal(result, generate(model, **batch))


def test_a_change_to_the_model_between_calls_or_between_steps_takes_effect():
    model = build("llama")
    fast, norm = compiled(model), model.model.norm

    def change_at_the_sixth_step(ids, scores):
        norm.variance_epsilon = 1e-6 if ids.shape[1] < 7 + 6 else 1e3
        return scores

    def logits(model, epsilon, **extra):
        norm.variance_epsilon = epsilon
        return generate(
            model, **padded_batch(), **extra, output_logits=True, return_dict_in_generate=True
        ).logits

    for epsilon, extra in [(1e-6, {}), (1e3, {}), (1e-6, {"logits_processor": [change_at_the_sixth_step]})]:
        torch.testing.assert_close(
            logits(fast, epsilon, **extra), logits(model, epsilon, **extra), atol=1e-4, rtol=1e-4
        )


def test_the_original_model_and_other_backends_stay_as_they_were(pair):
    fast, model = pair
    limit, attributes = torch._dynamo.config.recompile_limit, set(vars(model))
    generate(fast, **padded_batch())
    other = torch.compile(model, backend="eager")
    with operators_run() as operators:
        generate(model, **padded_batch())
        generate(other, **padded_batch())
    assert not any(name.startswith("fxinject") for name in operators)
    assert type(other) is torch._dynamo.OptimizedModule
    assert (torch._dynamo.config.recompile_limit, set(vars(model))) == (limit, attributes)


def test_compiling_in_place_reaches_the_loop_and_a_copy_or_another_backend_does_not():
    model, eager = build("gpt2"), build("gpt2")
    model.compile(backend="fxinject")
    assert_generates_as_eager(model, eager, **padded_batch())

    twin = copy.deepcopy(model)
    twin.lm_head.weight.data.neg_()
    eager.lm_head.weight.data.neg_()
    model.compile(backend="eager")
    with operators_run() as operators:
        assert torch.equal(generate(twin, **padded_batch()), generate(eager, **padded_batch()))
        generate(model, **padded_batch(), max_new_tokens=1, min_new_tokens=1)
    assert not any(name.startswith("fxinject") for name in operators)


def test_transformers_compile_config():
    model = build("llama")
    config = hf.CompileConfig(backend="fxinject")
    config._compile_all_devices = True
    with fxinject.record() as reports:
        ours = generate(model, **padded_batch(), cache_implementation="static", compile_config=config)
    assert torch.equal(ours, generate(model, **padded_batch()))
    assert reports[0].fused["attention"] == 2


def test_a_classification_pipeline_runs_fused_and_logs_no_error(caplog):
    model = hf.BertForSequenceClassification(build("bert").config).eval()
    hf.logging.enable_propagation()
    with operators_run() as operators:
        ours, eager = (
            hf.pipeline("text-classification", each, tokenizer=tokenizer())("w5 w6 w7")
            for each in (compiled(model), model)
        )
    assert ours[0]["score"] == pytest.approx(eager[0]["score"], abs=1e-5)
    assert operators["fxinject::attention"]
    assert "not supported" not in caplog.text


def test_what_is_left_goes_through_inductor():
    model = build("mistral")
    fast = compiled(model, options={"inductor": True})
    batch = {name: each.int() for name, each in padded_batch().items()}  # New tokens are int64 all the same.
    with fxinject.record() as reports:
        assert_generates_as_eager(fast, model, **batch)
    with operators_run() as operators:
        generate(fast, **batch)
    assert not operators["aten::embedding"]
    assert not any(report.missed for report in reports)


@needs_gpu
@pytest.mark.parametrize("name", ["llama", "opt", "bloom"])
def test_a_decoder_layer_takes_five_launches_a_step(name):
    def launches(layers, tokens):
        fast = compiled(
            build(
                name, dtype=torch.bfloat16, **{"n_layer" if name == "bloom" else "num_hidden_layers": layers}
            )
        )
        counts = []
        for count in (tokens, 4, tokens):
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
                generate(fast, **padded_batch((7,)), max_new_tokens=count, min_new_tokens=count)
                torch.cuda.synchronize()
            counts.append(
                sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events())
            )
        return (counts[2] - counts[1]) / (tokens - 4)

    assert launches(3, 12) - launches(2, 12) == 5


def test_compiling_again_as_a_rerun_notebook_cell_does():
    model = build("gpt2")
    assert_generates_as_eager(compiled(compiled(model)), model, **padded_batch())
    assert_generates_as_eager(compiled(torch.compile(model, backend="eager")), model, **padded_batch())
