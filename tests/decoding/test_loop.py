"""The decode loop gives what transformers' own loop gives."""

import gc
import logging
import random
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers as hf

import fxinject
from fxinject import cuda_graphs
from fxinject.decoding import loop, program, recording
from fxinject.transformers_internals import layers_of
from tests.models import assert_generates_as_eager, build, compiled, generate, padded_batch
from tests.support import DEVICE, needs_gpu, operators_run
from tests.zoo import models as zoo

EVERYTHING = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
ENDS_EARLY = {"min_new_tokens": 0, "max_new_tokens": 40, "eos_token_id": list(range(2, 97, 6))}
STEP = "fxinject::decode_step"


def pair_of(name, **changes):
    model = build(name, **changes)
    return compiled(model), model


@pytest.fixture(scope="module")
def llama():
    return pair_of("llama")


@pytest.fixture(scope="module")
def bart():
    return pair_of("bart")


@pytest.fixture(scope="module")
def gemma():
    """Has a full layer and one with a window of 8."""
    return pair_of("gemma2", attention="eager")


@pytest.fixture
def small_capacities(monkeypatch):
    monkeypatch.setattr(loop, "_LEAST_CAPACITY", 4)
    monkeypatch.setattr(loop, "_LEAST_SPARE_POSITIONS", 3)


def cache_contents(cache):
    fields = ("keys", "values", "cumulative_length", "indexer_keys", "conv_states", "recurrent_states")
    return [[getattr(layer, name, None) for name in fields] for layer in layers_of(cache)]


def contents(output):
    return {
        name: cache_contents(each) if isinstance(each, hf.Cache) else each for name, each in output.items()
    }


def assert_same_output(pair, **arguments):
    """Everything that is returned, and where the random generator is left."""
    with operators_run() as operators:
        ours, our_next = generate(pair[0], **EVERYTHING, **arguments), torch.rand(3, device=DEVICE)
    eager, eager_next = generate(pair[1], **EVERYTHING, **arguments), torch.rand(3, device=DEVICE)
    assert type(ours) is type(eager)
    torch.testing.assert_close(contents(ours), contents(eager), atol=1e-4, rtol=1e-4)
    assert torch.equal(our_next, eager_next)
    assert operators[STEP] >= len(eager.logits) - 1 > 0
    return ours


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"repetition_penalty": 1.4, "no_repeat_ngram_size": 2},
        {"do_sample": True, "temperature": 0.7, "top_k": 12, "top_p": 0.8},
        {"do_sample": True, "top_k": 0, "min_p": 0.1, "num_return_sequences": 2},
        ENDS_EARLY,
        {**ENDS_EARLY, "do_sample": True, "min_new_tokens": 5},
        {"num_beams": 3, "num_return_sequences": 2},
        {**ENDS_EARLY, "num_beams": 3, "early_stopping": True, "length_penalty": 2.0},
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["llama", "bart"])
def test_tokens_scores_logits_and_caches_are_eagers(name, settings, request):
    batch = padded_batch(side="right" if name == "bart" else "left")
    assert_same_output(request.getfixturevalue(name), **batch, **settings)


@pytest.mark.parametrize("settings", [{"do_sample": True}, {"num_beams": 2}], ids=str)
@pytest.mark.parametrize("name", ["llama", "bart", "gemma"])
def test_buffers_and_caches_grow_as_often_as_needed(name, settings, request, small_capacities):
    assert_same_output(
        request.getfixturevalue(name),
        **padded_batch((3, 2)),
        **settings,
        max_new_tokens=35,
        min_new_tokens=35,
    )


@pytest.mark.parametrize(("size", "beams"), [(1, 1), (2, 1), (3, 2)])
def test_the_sources_ngrams_are_banned(bart, size, beams, small_capacities):
    source = generate(bart[1], **padded_batch(side="right"))
    arguments = {"input_ids": source, "attention_mask": torch.ones_like(source), "num_beams": beams}
    scores = assert_same_output(bart, **arguments, encoder_no_repeat_ngram_size=size, min_new_tokens=0).scores
    assert any(each.isneginf().any() for each in scores[:-1])


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic"},
        {
            "rope_type": "longrope",
            "short_factor": [1.1] * 8,
            "long_factor": [3.0] * 8,
            "original_max_position_embeddings": 20,
        },
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_frequencies_that_depend_on_the_length(rope, monkeypatch):
    settings = {"rope_parameters": {"rope_theta": 1e2, "factor": 4.0, **rope}, "num_hidden_layers": 1}
    model, twin = (build("llama", **settings, max_position_embeddings=20) for _ in range(2))
    fast = compiled(twin, dynamic=True)
    for lengths, is_on_the_loop in [
        ((8, 3), True),
        ((12, 5), False),
        ((22, 9), "long_factor" in rope),
        ((7, 3), True),
    ]:
        with operators_run() as operators:
            ours = generate(fast, **padded_batch(lengths), **EVERYTHING)
        expected = generate(model, **padded_batch(lengths), **EVERYTHING)
        torch.testing.assert_close(contents(ours), contents(expected), atol=1e-4, rtol=1e-4)
        assert bool(operators[STEP]) == is_on_the_loop and operators["fxinject::attention"]
    if "long_factor" in rope:  # As another thread might, between this call's prompt and its steps.
        find = program.Programs.find
        monkeypatch.setattr(
            program.Programs, "find", lambda *given: twin(**padded_batch((22,))) and find(*given)
        )
    with fxinject.record() as reports:
        assert_same_output((fast, model), **padded_batch((7, 3)))
    assert not reports


OTHER_STATES = {
    "hybrid": ("falcon_h1", 3),
    "state space": ("mamba", 1),
    "latent": ("minicpm3", 3),
    "sparse": ("deepseek_v32", 1),
    "shared cache": ("gemma3n_text", 1),
    "sinks": ("granite_swa", 1),
}


@pytest.mark.parametrize(("name", "beams"), OTHER_STATES.values(), ids=OTHER_STATES)
def test_other_kinds_of_state_grow_follow_beams_and_come_back(name, beams, small_capacities, monkeypatch):
    if name == "deepseek_v32" and not hasattr(hf.cache_utils, "DynamicIndexedLayer"):
        pytest.skip("this transformers keeps sparse attention in a kind of cache that stays in its own loop")
    monkeypatch.setattr(loop, "_STEPS_AHEAD_ON_CPU", 2)
    model = zoo.build(f"{name}/causal")
    pair, arguments = (compiled(model), model), {**padded_batch((9, 6)), "num_beams": beams}
    tokens = assert_same_output(pair, **arguments).sequences
    assert_same_output(pair, **arguments, eos_token_id=tokens[:, 12].tolist(), min_new_tokens=2)


def test_beams_over_a_recurrent_state_may_end_after_a_single_token(monkeypatch):
    monkeypatch.setattr(loop, "_STEPS_AHEAD_ON_CPU", 3)
    model, ids = zoo.build("mamba/causal"), torch.tensor([[5]], device=DEVICE)
    ends = {"eos_token_id": model(ids).logits[0, 0].topk(2).indices.tolist(), "early_stopping": True}
    with operators_run() as operators:
        ours, eager = (
            generate(each, inputs=ids, num_beams=2, min_new_tokens=0, **ends)
            for each in (compiled(model), model)
        )
    assert torch.equal(ours, eager) and operators[STEP]


def test_a_large_state_does_not_outlive_its_call(monkeypatch):
    fast, idle = compiled(zoo.build("lfm2/causal")), []
    monkeypatch.setattr(recording.Recordings, "give_back", lambda self, key, each: idle.append(each))
    generate(fast, **padded_batch())
    monkeypatch.setattr(loop, "_MOST_STATE_BYTES_KEPT", 100)
    generate(fast, **padded_batch())
    assert len(idle) == 1


@pytest.mark.parametrize("prompt", [6, 7, 8, 21])
def test_a_window_keeps_only_its_last_positions(gemma, prompt, monkeypatch):
    slots, places = [], loop.Caches.places
    monkeypatch.setattr(loop.Caches, "places", lambda self: slots.append(places(self)) or places(self))
    assert_same_output(gemma, **padded_batch((prompt, 3)))
    assert slots[-1][:, 2].tolist() == [8, prompt + 11]


@pytest.mark.parametrize("name", ["bloom", "gpt_neo", "t5"])
def test_a_shorter_call_sees_nothing_of_a_longer_one(name):
    fast, model = pair_of(name)
    for lengths, width in [((30, 21), 30), ((4, 2), 9)]:
        assert_same_output((fast, model), **padded_batch(lengths, width))


def test_generating_up_to_the_last_learned_position_reads_none_beyond():
    pair = pair_of("gpt_neo", max_position_embeddings=19)
    assert_same_output(pair, **padded_batch(), max_new_tokens=13, min_new_tokens=13)


@pytest.mark.parametrize("beams", [1, 2])
def test_steps_queued_past_the_end_change_nothing(gemma, beams, monkeypatch):
    monkeypatch.setattr(loop, "_STEPS_AHEAD_ON_CPU", 3)
    batch = padded_batch((12, 12, 12))
    tokens = generate(gemma[1], **batch)
    for stop in (12, 15):
        arguments = {
            **batch,
            "eos_token_id": tokens[:, stop].tolist(),
            "min_new_tokens": 0,
            "num_beams": beams,
        }
        ours, eager = (generate(each, **arguments, **EVERYTHING) for each in gemma)
        torch.testing.assert_close(contents(ours), contents(eager), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("budget", [np.int64(8), torch.tensor(8), 8.0, 7.5, sys.maxsize], ids=repr)
def test_a_budget_may_be_any_number(llama, budget):
    arguments = {**padded_batch(), **ENDS_EARLY, "max_new_tokens": budget}
    assert torch.equal(*(generate(each, **arguments) for each in llama))


@pytest.mark.filterwarnings("ignore:fxinject fused nothing")
def test_a_forced_backend_is_obeyed():
    fast, model = pair_of("gpt2", n_layer=1)
    with torch.compiler.set_stance(force_backend="eager"):
        assert torch.equal(
            *(generate(each, **padded_batch(), min_new_tokens=2, max_new_tokens=2) for each in (fast, model))
        )


def test_what_a_call_returns_is_not_touched_by_the_next(llama):
    first = generate(llama[0], **padded_batch(), **EVERYTHING)
    kept = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, contents(first))
    generate(llama[0], **padded_batch((6, 7, 2)), **EVERYTHING, repetition_penalty=2.0)
    torch.testing.assert_close(contents(first), kept, atol=0, rtol=0)


class Collector:
    def __init__(self, fails_at=None):
        self.events, self.fails_at = [], fails_at

    def put(self, tokens):
        if len(self.events) == self.fails_at:
            raise KeyboardInterrupt
        self.events.append(tokens)

    def end(self):
        self.events.append(None)


@pytest.mark.parametrize("settings", [{}, ENDS_EARLY], ids=["to the limit", "to a stop"])
def test_a_streamer_gets_each_token_and_none_past_the_stop(llama, settings):
    ours, eager = Collector(), Collector()
    with operators_run() as operators:
        generate(llama[0], **padded_batch(), **settings, streamer=ours)
    generate(llama[1], **padded_batch(), **settings, streamer=eager)
    torch.testing.assert_close(ours.events, eager.events)
    assert operators[STEP] and len(eager.events) < 40


def test_the_call_after_an_interruption_works(llama):
    with pytest.raises(KeyboardInterrupt):
        generate(llama[0], **padded_batch(), streamer=Collector(fails_at=4))
    assert_same_output(llama, **padded_batch())


def test_inference_mode_and_no_grad_alternate(llama):
    for mode in (True, False, True):
        with torch.inference_mode(mode):
            assert_generates_as_eager(*llama, **padded_batch((7, 4, 5, 5, 1)), do_sample=True)


def test_threads_decode_at_once_while_others_sample(llama):
    fast, model = llama

    def work(number):
        batch = padded_batch((4 + number % 3,) * (2 + number % 4))
        with torch.cuda.stream(torch.cuda.Stream() if DEVICE == "cuda" and number % 2 else None):
            if DEVICE == "cuda":
                torch.cuda.current_stream().wait_stream(torch.cuda.default_stream())
            fast.generate(**batch, do_sample=True, max_new_tokens=9)
            return batch, fast.generate(**batch, max_new_tokens=9).tolist()

    work(1)
    with ThreadPoolExecutor(4) as pool:
        for batch, tokens in pool.map(work, range(12)):
            assert tokens == model.generate(**batch, max_new_tokens=9).tolist()


class StopsAtTen(hf.StoppingCriteria):
    def __call__(self, ids, scores, **_):
        return ids.new_full((len(ids),), ids.shape[1] >= 10, dtype=torch.bool)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (lambda model: {"logits_processor": [lambda ids, scores: -scores]}, "function"),
        (lambda model: {"stopping_criteria": [StopsAtTen()]}, "StopsAtTen"),
        (lambda model: {"do_sample": True, "typical_p": 0.5}, "TypicalLogitsWarper"),
        (lambda model: {"max_new_tokens": 1, "min_new_tokens": 1}, "no step"),
        (lambda model: {"past_key_values": hf.DynamicCache()}, "the caller's"),
    ],
)
def test_anything_else_runs_fused_in_transformers_loop(llama, arguments, reason, caplog):
    fast, model = llama
    generate(fast, **padded_batch(), **arguments(model))
    with caplog.at_level(logging.INFO, "fxinject.decoding"), operators_run() as operators:
        ours = generate(fast, **padded_batch(), **arguments(model))
    assert torch.equal(ours, generate(model, **padded_batch(), **arguments(model)))
    assert operators["fxinject::attention"] == 2 * (ours.shape[1] - 7) and not operators[STEP]
    assert reason in caplog.text


def test_a_hook_runs_once_a_token_and_the_loop_returns_when_it_goes():
    fast, model = pair_of("gpt2", n_layer=1)
    seen = []

    def steps_with(hook, block=model.lm_head):
        handle = hook and block.register_forward_hook(hook)
        ours, calls = generate(fast, **padded_batch()), len(seen)
        with operators_run() as operators:
            generate(fast, **padded_batch())
        assert torch.equal(ours, generate(model, **padded_batch()))
        seen.clear()
        if handle:
            handle.remove()
        return operators[STEP], calls

    def breaks_the_graph(module, args, output):
        torch._dynamo.graph_break()

    assert steps_with(lambda module, args, output: seen.append(1)) == (0, 12)
    assert steps_with(breaks_the_graph, model) == (0, 0)
    assert steps_with(lambda module, args, output: output * 2) == (11, 0)
    assert steps_with(lambda module, args, output: output * random.uniform(1, 1)) == (0, 0)
    assert steps_with(None) == (11, 0)


def test_weights_changed_in_place_or_replaced_take_effect():
    _, model = pair = pair_of("opt", num_hidden_layers=1)
    layer = model.model.decoder.layers[0]
    for change in (
        lambda: None,
        lambda: layer.fc1.weight.data.mul_(-1),
        lambda: setattr(layer.fc2.weight, "data", layer.fc2.weight.flip(0)),
        lambda: setattr(layer.fc1, "bias", torch.nn.Parameter(-layer.fc1.bias.detach())),
    ):
        with torch.no_grad():
            change()
        assert_same_output(pair, **padded_batch())


def test_a_recording_is_reused_and_their_number_is_bounded(llama, monkeypatch):
    made, make = [], recording.Recording

    def counted(*args):
        made.append(weakref.ref(new := make(*args)))
        return new

    monkeypatch.setattr(loop, "Recording", counted)
    monkeypatch.setattr(recording, "_MOST_KEPT", 2)
    for rows, prompt, temperature in [(9, 5, 0.5), (9, 30, 0.9), (10, 5, 1.1), (11, 5, 1.1), (12, 5, 1.1)]:
        generate(llama[0], **padded_batch((prompt,) * rows), do_sample=True, temperature=temperature)
    assert [each() is not None for each in made] == [False, False, True, True]


def test_deleting_the_model_frees_its_weights():
    fast, model = pair_of("gpt2", n_layer=1)
    generate(fast, **padded_batch())
    weight = weakref.ref(model.lm_head.weight)
    del fast, model
    gc.collect()
    assert weight() is None


def test_random_batches_and_lengths_soon_stop_compiling():
    fast, model = pair_of("gpt2")
    for lengths in [(5, 5), (9, 2, 4), (7, 6, 7, 7)]:
        generate(fast, **padded_batch(lengths, max(lengths) + 1))
    with fxinject.record() as reports:
        for lengths, tokens in [((13,), 5), ((2, 1) * 4, 300), ((300, 2), 3)]:
            arguments = {
                **padded_batch(lengths, max(lengths) + 1),
                "max_new_tokens": tokens,
                "min_new_tokens": tokens,
            }
            assert torch.equal(generate(fast, **arguments), generate(model, **arguments))
        for lengths in [(1,), (1,) * 6]:
            assert_generates_as_eager(fast, model, **padded_batch(lengths))
    assert not reports


@needs_gpu
def test_steps_replay_from_a_graph_and_no_cache_stays_behind(llama):
    arguments = {**padded_batch((200,) * 8), "max_new_tokens": 50, "min_new_tokens": 50}
    generate(llama[0], **padded_batch((3,) * 8))
    llama[1](**padded_batch())  # A long prompt may go to cuBLAS, whose workspace then stays.
    before = torch.cuda.memory_allocated()
    with torch.profiler.profile() as profile:
        generate(llama[0], **arguments)
    names = [event.name for event in profile.events()]
    assert names.count("cudaGraphLaunch") == 49
    assert sum(name.startswith("fxinject_attention_step") for name in names) >= 2 * 49
    assert torch.cuda.memory_allocated() - before < 2**16


@needs_gpu
def test_a_capture_that_fails_leaves_later_ones_working(llama):
    generate(llama[0], **padded_batch())
    x = torch.zeros(1, device=DEVICE)
    with pytest.raises(RuntimeError):
        cuda_graphs.record(lambda: (x + 1).item(), x.device)
    cuda_graphs.record(lambda: x.copy_(x + 1), x.device).replay()
    assert x.item() == 1
    assert_same_output(llama, **padded_batch((4,) * 6), do_sample=True)
