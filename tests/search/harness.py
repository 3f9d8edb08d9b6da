"""Runs transformers' loop and a `Search` over the same scripted logits."""

import functools

import torch
import transformers as hf
from transformers.modeling_outputs import CausalLMOutput

from fxinject.search import make_search, read_rules
from tests.support import DEVICE


class Scripted(hf.PreTrainedModel, hf.GenerationMixin):
    """Looks its logits up by a hash of the whole sequence, so a misplaced token shows."""

    def __init__(self, table):
        super().__init__(hf.PreTrainedConfig(vocab_size=table.shape[1], num_hidden_layers=1))
        self.table = torch.nn.Parameter(table.to(DEVICE), requires_grad=False)

    def logits(self, tokens, length):
        places = torch.arange(tokens.shape[1], device=DEVICE)
        return self.table[(tokens * (places + 3) * (places < length)).sum(1) % len(self.table)]

    def forward(self, input_ids, attention_mask=None, **ignored):
        return CausalLMOutput(logits=self.logits(input_ids, input_ids.shape[1])[:, None])


def scripted(vocabulary=23, dtype=torch.float32, seed=0):
    table = 2 * torch.randn(101, vocabulary, generator=torch.Generator().manual_seed(seed))
    return Scripted(table.to(dtype))


def rules_of(processors, criteria, config):
    return read_rules(processors, criteria, config, config._pad_token_tensor, config._eos_token_tensor)


# Searches are kept, so every test also shows that nothing lingers from an earlier call.
kept_search = functools.cache(make_search)


def _stepper(model, search):
    def step():
        search.choose(model.logits(search.tokens, search.newest + 1))

    if DEVICE != "cuda":
        return step
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def device_loop(model, input_ids, logits_processor, stopping_criteria, generation_config, **ignored):
    """Outgrows its first search, and runs past the end as a host that is ahead of the device does."""
    rules, (rows, prompt) = rules_of(logits_processor, stopping_criteria, generation_config), input_ids.shape
    small, large = (
        kept_search(rules.kind, rows, capacity, model.config.vocab_size, DEVICE)
        for capacity in (prompt + 3, 64)
    )
    search, scores, streamed = small, [], []
    search.start(rules, input_ids)
    search.prepare()
    search.choose(model.logits(input_ids, prompt))
    step = _stepper(model, search)
    while True:
        scores.append(search.scores.cpu().clone())
        streamed.append(search.host_tokens(prompt + len(streamed)))
        if search.ended_at() is not None:
            break
        if search is small and len(scores) == 3:
            large.continue_from(small)
            search, step = large, _stepper(model, large)
        search.prepare()
        step()

    def model_inputs():
        newest = int(search.newest)
        origins = None if search.origins is None else search.origins[:, :newest].tolist()
        return newest, search.tokens[:, : newest + 1].tolist(), origins

    before = model_inputs()
    for _ in range(2):
        if DEVICE == "cuda":
            search.prepare()
        step()
    search.unprepare(2 if DEVICE == "cuda" else 0)
    assert model_inputs() == before
    result = search.result()
    assert search.ended_at() == prompt + len(scores) == before[0] + 2
    return {**result, "scores": scores, "streamed": torch.stack(streamed, 1), "search": search}


def both(model, input_ids, **settings):
    """Returns what the two loops give, each with the next random number."""
    settings = {"max_new_tokens": 10, "return_dict_in_generate": True, "output_scores": True, **settings}
    results = []
    for loop in (device_loop, None):
        torch.manual_seed(1)
        result = model.generate(input_ids.to(DEVICE), use_cache=False, custom_generate=loop, **settings)
        results.append({**result, "next_random": torch.rand(3, device=DEVICE)})
    return results


def assert_same(model, input_ids, **settings):
    ours, eager = both(model, input_ids, **settings)
    for name in {"sequences", "sequences_scores", "beam_indices", "scores", "next_random"} & set(eager):
        torch.testing.assert_close(ours[name], eager[name], check_device=False, equal_nan=True)
    return ours
