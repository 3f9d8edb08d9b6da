"""A few of the sweep's types, others each day, and on a GPU a varied set in bfloat16."""

import datetime

import pytest
import torch

import fxinject
from fxinject.report import combined
from tests.models import compiled
from tests.support import needs_gpu, operators_run
from tests.zoo.checks import NotInEager, decoding, forward
from tests.zoo.models import NAMES, build, forward_inputs, generates, prompt

DAYS = 53
TODAYS = NAMES[datetime.datetime.now(datetime.UTC).toordinal() % DAYS :: DAYS]
CAUSAL = (
    "bamba bitnet codegen cohere2 deepseek_v3 diffllama falcon_h1 gemma3_text gemma4_text glm4 gpt_bigcode"
)
CAUSAL += (
    " granite granite_swa lfm2 mamba minicpm3 mpt nemotron olmo2 openai-gpt persimmon rwkv stablelm xglm"
)
VARIED = [f"{name}/causal" for name in CAUSAL.split()]
VARIED += [f"{name}/masked" for name in ("albert", "deberta-v2", "modernbert", "roformer")]
VARIED += [f"{name}/seq2seq" for name in ("blenderbot", "mt5", "t5gemma")]
VARIED += ["whisper/speech", "vit/base", "clip/base", "dinov2/base", "wav2vec2/base"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", TODAYS)
def test_todays_types_give_eagers_results(name):
    try:
        result = forward(name, "eager")
        assert not generates(name) or (loop := decoding(name))["loop"] or loop["reason"]
    except NotInEager as reason:
        pytest.skip(str(reason))
    assert result["fused"] or result["missed"]


def test_the_census_counts_without_the_passes():
    result = forward("mixtral/causal", "sdpa")
    assert result["there"] == {"attention": 2, "norm": 5, "experts": 2}
    assert forward("t5/seq2seq", "eager")["there"] == {"attention": 4, "norm": 9, "mlp": 3}


@needs_gpu
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", VARIED)
@torch.no_grad()
def test_bfloat16_is_at_most_twice_as_far_from_float32_as_eager(name):
    model, exact = build(name, dtype=torch.bfloat16), build(name, dtype=torch.bfloat16).float()
    fast, inputs = compiled(model), prompt(name, model) if generates(name) else forward_inputs(name, model)

    def logits(each):
        given = {key: x.to(each.dtype) if x.is_floating_point() else x for key, x in inputs.items()}
        if not generates(name):
            return each(**given)[0].float()
        # One token is all that may be chosen, so that all three decode the same text.
        settings = {
            "suppress_tokens": [*range(5), *range(6, 97)],
            "max_new_tokens": 8,
            "no_repeat_ngram_size": 0,
        }
        settings |= {"do_sample": False, "num_beams": 1, "use_cache": True, "forced_eos_token_id": None}
        return torch.stack(
            each.generate(**given, **settings, return_dict_in_generate=True, output_logits=True)["logits"]
        )

    with fxinject.record() as reports, operators_run() as operators:
        ours = logits(fast)
    eager, truth = logits(model), logits(exact)
    assert (ours - truth).norm() <= 2 * (eager - truth).norm()
    assert operators["fxinject::linear"] and combined(reports).fused["norm"]
    assert bool(operators["fxinject::decode_step"]) == generates(name), combined(reports)
