"""Sharded models as scripts use them."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers as hf

import fxinject
from fxinject.parallel.shards import part_of
from tests.models import build, generate, padded_batch, tokenizer
from tests.parallel.checks import assert_generates_as_one_process, held_share
from tests.parallel.ranks import setting_for, sharded
from tests.support import operators_run

pytestmark = pytest.mark.parametrize("ranks", [2])
ONE_LAYER = {"num_hidden_layers": 1}


def pair(ranks, name="llama", **changes):
    return sharded(build(name, **(changes or ONE_LAYER)), ranks), build(name, **(changes or ONE_LAYER))


def test_ranks_sample_alike_and_keep_their_own_seeds(ranks):
    fast, model = pair(ranks)
    settings = {"do_sample": True, "top_p": 0.9, "eos_token_id": list(range(3, 30)), "min_new_tokens": 2}
    assert_generates_as_one_process(fast, model, **padded_batch(), **settings)

    after = torch.rand(3)
    generate(model, **padded_batch(), **settings) if dist.get_rank() == 0 else torch.manual_seed(2)
    assert torch.equal(after, torch.rand(3))
    generate(fast, **padded_batch(), **settings)  # The same seed on all ranks.
    after = torch.rand(3)
    generate(model, **padded_batch(), **settings)
    assert torch.equal(after, torch.rand(3))


def test_a_pipeline_with_a_streamer_on_one_rank(ranks):
    fast, model = pair(ranks)
    settings = {"do_sample": True, "num_return_sequences": 10, "max_new_tokens": 5}
    torch.manual_seed(0)
    expected = hf.pipeline("text-generation", model, tokenizer=tokenizer())("w5 w6 w7", **settings)
    pipe = hf.pipeline("text-generation", fast, tokenizer=tokenizer())
    torch.manual_seed(dist.get_rank())
    with operators_run() as operators:
        assert pipe("w5 w6 w7", **settings) == expected
    assert operators["fxinject::decode_step"]

    streamer = hf.TextIteratorStreamer(tokenizer()) if dist.get_rank() == 0 else None
    (result,) = pipe("w5 w6 w7", streamer=streamer, do_sample=False, max_new_tokens=5, synced_gpus=True)
    assert not streamer or "".join(streamer).replace(" ", "") == result["generated_text"].replace(" ", "")


@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 3, "do_sample": True},
        {"prompt_lookup_num_tokens": 3},
        {"cache_implementation": "static"},
        {"use_cache": False},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_transformers_own_loops(settings, ranks):
    ids = torch.tensor([[5, 6, 7, 5, 6, 7, 5]])
    assert_generates_as_one_process(*pair(ranks), on_the_loop=False, input_ids=ids, **settings)


def test_ranks_stop_together_or_say_that_they_differ(ranks):
    fast, model = pair(ranks)

    def stops_on_one_rank(ids, scores):
        return torch.full((len(ids),), dist.get_rank() == 1 and ids.shape[1] == 10)

    def prefers_own_token(ids, scores):
        return scores.index_fill(1, torch.tensor([5 + dist.get_rank()]), 99)

    result = generate(fast, **padded_batch(), stopping_criteria=[stops_on_one_rank])
    assert torch.equal(result, generate(model, **padded_batch())[:, :10])
    with pytest.raises(RuntimeError, match="chose different tokens"):
        generate(fast, **padded_batch(), logits_processor=[prefers_own_token])
    with pytest.raises(RuntimeError, match="chose different tokens"):
        stock = hf.RepetitionPenaltyLogitsProcessor(0.01 + dist.get_rank())
        generate(fast, **padded_batch(), logits_processor=[stock])


def test_a_cache_comes_back_split_and_can_be_continued(ranks):
    fast, model = pair(ranks)
    ids = padded_batch((7,))["input_ids"]
    result, expected = (generate(each, input_ids=ids, return_dict_in_generate=True) for each in (fast, model))
    keys = result.past_key_values.layers[0].keys

    assert part_of(keys).shape == (1, 1, 18, 16) and "SplitCache" in repr(keys)
    torch.testing.assert_close(keys.whole(), expected.past_key_values.layers[0].keys)
    for read in (
        keys.sum,
        keys[:, :1].clone,
        keys[0].tolist,
        lambda: keys.index_select(1, torch.tensor([1, 0])),
    ):
        with pytest.raises(RuntimeError, match=r"call \.whole\(\)"):
            read()
    logits = model(expected.sequences).logits[:, -3:]
    rebuilt = hf.DynamicCache([(each.keys, each.values) for each in result.past_key_values.layers])
    for cache in (copy.deepcopy(result.past_key_values), rebuilt, expected.past_key_values):
        cache.crop(-2)
        cache.batch_select_indices([0])
        torch.testing.assert_close(fast(result.sequences[:, -3:], past_key_values=cache).logits, logits)


def test_different_calls_are_refused_on_every_rank(ranks):
    fast, model = pair(ranks)
    own = dist.get_rank()
    with pytest.raises(ValueError, match=r"same call. Rank 0 has input_ids of shape \[1, 1\] and checksum"):
        generate(fast, input_ids=torch.tensor([[5 + own]]))
    with pytest.raises(ValueError, match=r"rank 1 has args\[0\] of shape \[1, 3\]"):
        fast(torch.ones(1, 2 + own, dtype=torch.long))
    with pytest.raises(ValueError, match="max_new_tokens = 20, and rank 1 has max_new_tokens = 21"):
        generate(fast, **padded_batch(), max_new_tokens=20 + own)
    with pytest.raises(ValueError, match="temperature"):
        fast.generate(
            **padded_batch(), generation_config=hf.GenerationConfig(do_sample=True, temperature=2.0 + own)
        )
    for source, detail in ((fast, "from call"), (model, "with checksum")):
        caches = [source(torch.tensor([[5, last]])).past_key_values for last in (6, 7)]
        with pytest.raises(ValueError, match=f"past_key_values of shape .* {detail}"):
            fast(torch.tensor([[8]]), past_key_values=caches[own])
    assert_generates_as_one_process(fast, model, **padded_batch())


def test_ranks_with_different_weights_are_refused(ranks):
    model = build("llama", **ONE_LAYER)
    torch.manual_seed(dist.get_rank())
    model.resize_token_embeddings(98, mean_resizing=False)
    with pytest.raises(ValueError, match=r"model\.embed_tokens\.weight differs among the ranks"):
        sharded(model, ranks)


def test_an_input_that_wants_gradients_is_refused(ranks):
    with pytest.raises(RuntimeError, match="gives no gradients"):
        pair(ranks)[0](inputs_embeds=torch.ones(1, 2, 64, requires_grad=True))


def test_layers_run_outside_a_graph_too(ranks):
    fast, model = pair(ranks, "gpt2", n_layer=1)
    batch, seen = padded_batch(), []
    fast(**batch)
    assert torch.equal(*(each.get_input_embeddings()(batch["input_ids"]) for each in (fast, model)))

    for each in (fast, model):
        each.transformer.h[0].mlp.c_fc.register_forward_hook(lambda *given: seen.append(given[2].tolist()))
    torch.testing.assert_close(fast(**batch).logits, model(**batch).logits, rtol=1e-4, atol=2e-5)
    torch.testing.assert_close(*map(torch.tensor, seen), rtol=1e-4, atol=2e-5)
    torch._dynamo.reset()  # It would go on skipping the frames that broke.


def test_compiling_only_forward_guards_the_weights_too(ranks, tmp_path):
    model, batch = build("llama", **ONE_LAYER), padded_batch()
    expected = model(**batch).logits
    model.forward = sharded(model.forward, ranks)
    torch.testing.assert_close(model(**batch).logits, expected, rtol=1e-4, atol=2e-5)
    with pytest.raises(RuntimeError, match="belongs to a tensor-parallel model"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_reading_or_saving_on_one_rank_is_a_clear_error(ranks, tmp_path):
    model = build("llama", **ONE_LAYER)
    fast, weight = sharded(model, ranks), model.lm_head.weight
    fast(**padded_batch())
    if dist.get_rank():
        return

    assert "LlamaAttention" in str(fast) and weight.shape == (97, 64)
    assert model.num_parameters() == build("llama", **ONE_LAYER).num_parameters()
    assert torch.equal(model.model.norm.weight, build("llama", **ONE_LAYER).model.norm.weight)
    for use in (
        *(weight.sum, weight.__repr__, weight.data.zero_, fast.state_dict, model.model.state_dict),
        lambda: model.load_state_dict(build("llama", **ONE_LAYER).state_dict()),
        lambda: copy.deepcopy(model),
        lambda: pickle.dumps(model),
        lambda: torch.save(weight, io.BytesIO()),
        lambda: model.model.load_state_dict({"norm.weight": torch.zeros(64)}, strict=False),
        lambda: model.model.save_pretrained(tmp_path),
        lambda: fast.save_pretrained(tmp_path),
    ):
        with pytest.raises(RuntimeError, match="belongs to a tensor-parallel model"):
            use()
    assert not list(tmp_path.iterdir()) and model.model.norm.weight.all() and not weight.is_shared()


def test_weights_may_be_cast_and_replaced_afterwards(ranks):
    fast, model = pair(ranks)
    batch, head = padded_batch(), torch.randn(97, 64)
    fast(**batch)
    for each in (fast, model):
        each.lm_head.weight.data = head.clone()
    torch.testing.assert_close(fast(**batch).logits, model(**batch).logits, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(
        *(each.bfloat16().double()(**batch).logits for each in (fast, model)), rtol=1e-5, atol=1e-5
    )
    assert held_share(fast) < 0.51


def anonymous_bytes():
    (line,) = (
        each for each in Path("/proc/self/status").read_text().splitlines() if each.startswith("RssAnon")
    )
    return int(line.split()[1]) * 1024


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux")
def test_a_rank_copies_only_its_part_of_a_checkpoint(ranks, tmp_path):
    if dist.get_rank() == 0:
        build("llama", **ONE_LAYER, hidden_size=1024, intermediate_size=20000).half().save_pretrained(
            tmp_path
        )
    dist.barrier(setting_for(ranks).get_group())
    pair(ranks)[0](**padded_batch())  # Imports all that a first call needs.

    before = anonymous_bytes()
    fast = sharded(hf.AutoModelForCausalLM.from_pretrained(tmp_path), ranks).float()
    whole = sum(each.nbytes for each in fast.parameters())
    assert anonymous_bytes() - before < 0.1 * whole
    assert fast(**padded_batch()).logits.dtype == torch.float32
    assert anonymous_bytes() - before < (1 / ranks + 0.2) * whole


def test_a_second_process_takes_its_graphs_from_the_store(ranks, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fxinject.store.cache_folder", lambda: tmp_path)
        assert_generates_as_one_process(*pair(ranks), **padded_batch())
        patch.setattr("fxinject.compiler.rewrite", None)
        fast, model = pair(ranks)
        assert_generates_as_one_process(fast, model, **padded_batch())
    assert held_share(fast) < 0.51


def test_compiling_in_place_for_any_size(ranks):
    fast, model = build("llama", **ONE_LAYER), build("llama", **ONE_LAYER)
    fast.compile(
        backend="fxinject", dynamic=True, options=fxinject.Options(tensor_parallel=setting_for(ranks))
    )
    assert_generates_as_one_process(fast, model, **padded_batch())
    assert_generates_as_one_process(fast, model, **padded_batch((3, 9)))
    with pytest.raises(ValueError, match="same call"):
        fast(torch.tensor([[dist.get_rank()]]))


def test_inductor_compiles_the_rest_as_on_a_gpu(ranks):
    fast, model = sharded(build("llama", **ONE_LAYER), ranks, inductor=True), build("llama", **ONE_LAYER)
    ids = padded_batch((7, 7))["input_ids"]
    with torch.no_grad(), torch._inductor.config.patch(assert_indirect_indexing=False):
        cache = fast(ids[:, :6]).past_key_values
        logits = fast(ids[:, 6:], past_key_values=cache).logits
    torch.testing.assert_close(logits, model(ids).logits[:, 6:], rtol=1e-4, atol=2e-5)
