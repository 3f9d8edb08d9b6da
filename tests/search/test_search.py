import math

import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st

from fxinject.search import Unsupported, make_search, read_rules
from tests.search.harness import Scripted, assert_same, device_loop, scripted
from tests.support import DEVICE, DTYPES

pytestmark = pytest.mark.filterwarnings("ignore:Unfeasible length", "ignore:Using the model-agnostic")

PROMPT = torch.tensor([[3, 4, 5], [6, 6, 7]])
many = settings(max_examples=max(40, settings().max_examples))
ids = st.lists(st.integers(0, 22), min_size=1, max_size=3, unique=True)


def some_of(**choices):
    return st.fixed_dictionaries({}, optional=choices)


@st.composite
def calls(draw):
    rows, prompt = draw(st.sampled_from([(2, 3), (1, 1), (3, 6), (2, 1)]))
    generator = torch.Generator().manual_seed(seed := draw(st.integers(0, 99)))
    input_ids = torch.randint(23, (rows, prompt), generator=generator)
    mask = torch.arange(prompt) >= torch.randint(prompt, (rows, 1), generator=generator)
    arguments = draw(
        some_of(
            max_new_tokens=st.integers(1, 20),
            eos_token_id=ids.map(lambda each: [*each, 50]) | ids,
            pad_token_id=st.integers(0, 2),
            repetition_penalty=st.sampled_from([1.7, 0.6]),
            no_repeat_ngram_size=st.integers(2, 3),
            forced_bos_token_id=st.just(21),
            forced_eos_token_id=st.sampled_from([22, [20, 22]]),
            suppress_tokens=st.just([5, 11, 99]),
            begin_suppress_tokens=st.just([1, 2, 3, 4, 99]),
            output_scores=st.just(False),
        )
    )
    arguments |= draw(some_of(min_length=st.integers(1, 8)) | some_of(min_new_tokens=st.integers(1, 5)))
    model = scripted(dtype=draw(st.sampled_from(DTYPES)), seed=seed)
    return model, input_ids, {"attention_mask": mask.long().to(DEVICE), **arguments}


@many
@given(calls())
def test_greedy_search_is_transformers(call):
    model, input_ids, arguments = call
    ours = assert_same(model, input_ids, **arguments)
    assert torch.equal(ours["streamed"], ours["sequences"][:, input_ids.shape[1] :].cpu())


@many
@given(
    calls(),
    some_of(
        temperature=st.sampled_from([0.7, 2.5, 0.02]),
        top_k=st.sampled_from([0, 1, 4, 22]),
        top_p=st.sampled_from([0.9, 0.37, 0.0]),
        min_p=st.sampled_from([0.1, 0.0, 1.0]),
        num_return_sequences=st.just(2),
    ),
)
def test_sampling_is_transformers_for_the_same_seed(call, sampling):
    model, input_ids, arguments = call
    if DEVICE == "cuda":  # There PyTorch's sort of up to 32 numbers is not stable.
        model = scripted(vocabulary=41, dtype=model.dtype)
    assert_same(model, input_ids, do_sample=True, **arguments, **sampling)


@many
@given(
    calls(),
    st.integers(2, 4),
    some_of(
        length_penalty=st.sampled_from([2.0, 0.0, -1.0, 0.6]),
        early_stopping=st.sampled_from([True, "never"]),
        num_return_sequences=st.just(2),
    ),
)
def test_beam_search_is_transformers(call, beams, more):
    model, input_ids, arguments = call
    assert_same(model, input_ids, num_beams=beams, **{"eos_token_id": [7, 8, 9], **arguments, **more})


def test_origins_find_the_keys_of_a_reordered_cache():
    config = hf.GPT2Config(vocab_size=23, n_embd=16, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=2)
    model = hf.GPT2LMHeadModel(config).to(DEVICE).eval()
    written = []  # Each step's keys, by the row that computed them.
    model.transformer.h[0].attn.c_attn.register_forward_hook(
        lambda *args: written.append(args[2][..., 16:32])
    )
    arguments = {"num_beams": 3, "max_new_tokens": 6, "pad_token_id": 0}
    eager = model.generate(PROMPT.to(DEVICE), return_dict_in_generate=True, output_logits=True, **arguments)

    def loop(model, input_ids, logits_processor, stopping_criteria, generation_config, **ignored):
        special = torch.tensor(0), torch.tensor([2])
        rules = read_rules(logits_processor, stopping_criteria, generation_config, *special)
        search = make_search(rules.kind, 6, 16, 23, DEVICE)
        search.start(rules, input_ids)
        for logits in (*eager.logits, eager.logits[0]):
            search.choose(logits)
        search.newest.item()
        return search.final_origins()

    origins = model.generate(PROMPT.to(DEVICE), custom_generate=loop, **arguments)
    keys = torch.cat(written, 1)[origins, torch.arange(origins.shape[1])]
    cache = next(each for each in eager.values() if isinstance(each, hf.Cache))
    assert torch.equal(keys, cache.layers[0].keys.transpose(1, 2).flatten(2))


@pytest.mark.parametrize(
    "sampling", [{}, {"do_sample": True, "top_k": 3}, {"do_sample": True, "top_p": 0.61}]
)
def test_ties_fall_as_in_transformers(sampling):
    assert_same(Scripted(scripted(41).table.round().clamp(max=2)), PROMPT, **sampling)


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_logits_that_are_not_finite(poison):
    model = scripted()
    model.table[:, slice(None) if poison < 0 else slice(7, 9)] = poison
    assert_same(model, PROMPT)
    for filters in ({"top_k": 0}, {"top_k": 3, "top_p": 0.5}, {"top_k": 0, "top_p": 0.5, "min_p": 0.1}):
        with pytest.raises(RuntimeError, match="cannot sample"):
            model.generate(PROMPT.to(DEVICE), do_sample=True, custom_generate=device_loop, **filters)


def test_a_step_that_cannot_sample_ends_the_search_and_yields_no_token():
    rules = read_rules([], [hf.MaxLengthCriteria(9)], hf.GenerationConfig(do_sample=True), None, None)
    search = make_search(rules.kind, 2, 16, 23, DEVICE)
    search.start(rules, PROMPT.to(DEVICE))
    for logit in (0.0, math.nan):
        search.prepare()
        search.choose(torch.full((2, 23), logit, device=DEVICE))
    assert (search.tokens[:, 3].tolist(), search.ended_at()) == (search.host_tokens(3).tolist(), 5)
    for read in (search.result, lambda: search.host_tokens(4)):
        with pytest.raises(RuntimeError, match="cannot sample"):
            read()


def test_prompt_ids_beyond_the_vocabulary_are_not_penalised():
    model, prompt = scripted(), torch.tensor([[3, 1000, 3]], device=DEVICE)
    arguments = {"repetition_penalty": 2.0, "no_repeat_ngram_size": 2, "max_new_tokens": 1}
    (scores,) = model.generate(prompt, custom_generate=device_loop, **arguments)["scores"]
    assert (scores != model.logits(prompt, 3).cpu()).nonzero().tolist() == [[0, 3]]


def test_processors_that_the_caller_made_are_read_too():
    processors = [
        hf.RepetitionPenaltyLogitsProcessor(3.0, prompt_ignore_length=2),
        hf.NoRepeatNGramLogitsProcessor(1),
        hf.SuppressTokensAtBeginLogitsProcessor(range(9), 4, device=DEVICE),
        hf.SuppressTokensLogitsProcessor([12], device=DEVICE),
        hf.TopKLogitsWarper(1, min_tokens_to_keep=3),
    ]
    for chosen in (processors, processors[:1]):
        assert_same(scripted(), PROMPT, logits_processor=chosen, do_sample=True, top_k=0)


class Hotter(hf.TemperatureLogitsWarper):
    pass


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"logits_processor": [Hotter(2.0)]}, "Hotter"),
        ({"bad_words_ids": [[3]]}, "NoBadWords"),
        ({"max_time": 5.0}, "MaxTime"),
        ({"num_beams": 2, "do_sample": True}, "beam search"),
        ({"logits_processor": [hf.TopKLogitsWarper(2)]}, "without sampling"),
        ({"logits_processor": [hf.TopPLogitsWarper(0.5)], "do_sample": True, "top_k": 4}, "order"),
        ({"logits_processor": [hf.TopKLogitsWarper(2)], "do_sample": True, "top_k": 4}, "twice"),
        ({"logits_processor": [hf.TopKLogitsWarper(2, -9.0)], "do_sample": True, "top_k": 0}, "filter_value"),
        (
            {"logits_processor": [hf.MinPLogitsWarper(0.5, min_tokens_to_keep=2)], "do_sample": True},
            "min_tokens_to_keep",
        ),
    ],
)
def test_what_a_search_cannot_do_is_refused_with_the_reason(arguments, reason):
    with pytest.raises(Unsupported, match=reason):
        scripted().generate(PROMPT.to(DEVICE), max_new_tokens=2, custom_generate=device_loop, **arguments)
