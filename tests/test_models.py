"""Whole models: everything fuses, and the answers are eager's."""

import pytest
import torch
import transformers as hf

import fxinject
from fxinject.report import combined
from tests.models import CONFIGS, assert_generates_as_eager, build, compiled, padded_batch
from tests.support import DEVICE, assert_as_accurate, operators_run

FAMILIES = ["opt", "llama", "bloom", "gpt_neo", "gptj", "gpt2", "bart", "t5"]
WITHOUT_SDPA = {"bloom", "gpt_neo", "gptj", "gemma2"}
STRATEGIES = [
    {"do_sample": False},
    {"do_sample": False, "num_beams": 3, "num_return_sequences": 2},
    {"do_sample": True, "top_k": 20, "temperature": 0.8},
]
# Attention, norms and MLPs in a forward call.
COUNTS = {
    **dict.fromkeys(CONFIGS, (2, 5, 2)),
    **dict.fromkeys(("bart", "t5"), (6, 12, 4)),
    **dict.fromkeys(("bloom", "bert"), (2, 6, 2)),
    **dict.fromkeys(("gptj", "falcon"), (2, 3, 2)),
    **dict.fromkeys(("qwen3", "gemma2"), (2, 9, 2)),
}


def forward_inputs(model, **batch):
    inputs = padded_batch(**batch)
    return (
        inputs | {"decoder_input_ids": inputs["input_ids"][:, -3:]}
        if model.config.is_encoder_decoder
        else inputs
    )


@pytest.mark.parametrize(
    ("name", "attention"),
    [
        (name, each)
        for name in CONFIGS
        for each in ("eager", "sdpa")
        if each == "eager" or name not in WITHOUT_SDPA
    ],
)
def test_a_forward_call_fuses_everything(name, attention):
    model = build(name, attention)
    inputs = forward_inputs(model, side="right")
    fast = compiled(model)
    with torch.no_grad(), fxinject.record() as reports:
        fast(**inputs)
        with operators_run() as operators:
            logits = fast(**inputs).logits
        torch.testing.assert_close(logits, model(**inputs).logits, atol=1e-4, rtol=1e-4)
    report = combined(reports)
    assert (tuple(report.fused[rule] for rule in ("attention", "norm", "mlp")), report.missed) == (
        COUNTS[name],
        [],
    )
    assert operators["fxinject::attention"] == COUNTS[name][0]


@pytest.mark.parametrize("name", FAMILIES)
def test_greedy_beams_and_sampling_give_eager_tokens(name):
    model = build(name)
    fast = compiled(model)
    for strategy in STRATEGIES:
        assert_generates_as_eager(fast, model, **padded_batch(), **strategy)


@pytest.mark.parametrize(
    ("name", "attention"), [("mistral", "sdpa"), ("gemma2", "eager"), ("falcon_alibi", "eager")]
)
def test_decoding_across_a_sliding_window_and_with_alibi(name, attention):
    model = build(name, attention)
    assert_generates_as_eager(compiled(model), model, **padded_batch())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", [*FAMILIES, "bert"])
def test_half_precision_is_at_most_twice_as_far_from_float32_as_eager(name, dtype):
    model = build(name, dtype=dtype)
    inputs = forward_inputs(model, lengths=(40, 23, 9), side="right")
    fast, exact = compiled(model), build(name, dtype=dtype).float()

    def logits(model):
        """Of a prompt and, where there is a cache, of one more token."""
        prompt = model(**inputs)
        if name == "bert":
            return [prompt.logits]
        token, step = torch.full_like(inputs["input_ids"][:, :1], 5), dict(inputs)
        if model.config.is_encoder_decoder:
            step["decoder_input_ids"] = token
        else:
            step = {
                "input_ids": token,
                "attention_mask": torch.cat([inputs["attention_mask"], token // 5], 1),
            }
        return [prompt.logits, model(**step, past_key_values=prompt.past_key_values).logits]

    with torch.no_grad(), fxinject.record() as reports:
        for ours, eager, truth in zip(*map(logits, (fast, model, exact)), strict=True):
            assert (ours - truth).norm() <= 2 * (eager - truth).norm()
            assert_as_accurate(ours, eager, truth, roundings=0)
    report = combined(reports)
    assert report.fused["attention"] >= COUNTS[name][0] and not report.missed


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
@pytest.mark.hub
def test_trained_models_write_eager_text(name):
    tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(
        ["The capital of France is", "Once upon a time, in a land far away,"],
        padding=True,
        return_tensors="pt",
    )
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    fast = compiled(model, dynamic=True)  # Fewer graphs, which matters with 30 layers.
    for strategy in STRATEGIES:
        assert_generates_as_eager(fast, model, **batch.to(DEVICE), **strategy)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_model_trained_on_the_spot_still_recites_its_text(dtype):
    lines = ["a fused kernel reads each weight once.", "eager launches one kernel at a time..."]
    ids = torch.tensor([[ord(letter) - 29 for letter in line] for line in lines], device=DEVICE)
    torch.manual_seed(0)
    model = hf.LlamaForCausalLM(build("llama").config).to(DEVICE)
    optimiser = torch.optim.Adam(model.parameters(), lr=5e-3)
    for _ in range(120):
        optimiser.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimiser.step()

    prompts = torch.stack([ids[0, :8], torch.nn.functional.pad(ids[1, :5], (3, 0))])
    fast = compiled(model.to(dtype).eval())
    with fxinject.record() as reports:
        written = fast.generate(prompts, attention_mask=prompts > 0, max_new_tokens=30)
    assert ["".join(chr(token + 29) for token in row if token) for row in written.tolist()] == [
        lines[0],
        lines[1][:35],
    ]
    assert reports[-1].fused["attention"] == 2
