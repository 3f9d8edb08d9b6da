"""Wrappers whose `generate` calls an inner model's, and PEFT's adapters in particular."""

import copy
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter

import pytest
import torch
from torch import nn

from tests.models import assert_generates_as_eager, build, compiled, generate, padded_batch
from tests.support import DEVICE, operators_run
from tests.test_backend import block


class Wrapper(nn.Module):
    def __init__(self, model, meanwhile=lambda: None):
        super().__init__()
        self.parts, self.meanwhile = nn.ModuleList([model]), meanwhile

    def generate(self, **arguments):
        self.meanwhile()
        return self.parts[0].generate(**arguments).flip(0)


def test_any_wrapper_reaches_the_loop_and_its_inner_model_stays_eager_for_others():
    inner = build("gpt2")
    wrapper, attributes = Wrapper(Wrapper(inner)), set(vars(inner))
    fast = compiled(wrapper)
    assert_generates_as_eager(fast, wrapper, **padded_batch())

    def eager_in_another_thread():
        with operators_run() as operators:
            generate(inner, **padded_batch())
        assert operators["aten::layer_norm"] and not operators["fxinject::attention"]
        raise KeyboardInterrupt

    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
        wrapper.parts[0].meanwhile = lambda: pool.submit(eager_in_another_thread).result()
        generate(fast, **padded_batch())
    assert set(vars(inner)) == attributes


class OwnLoop(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.embedding, self.net, self.way = nn.Embedding(16, 16), block(), way

    def forward(self, x):
        return self.net(x)

    @torch.no_grad()
    def generate(self, tokens):
        for _ in range(3):
            tokens = self.way(self)(self.embedding(tokens)).argmax(-1)
        return tokens


@pytest.mark.parametrize(
    "way", [lambda model: model, attrgetter("forward"), attrgetter("net")], ids=["self", "forward", "child"]
)
def test_a_hand_written_generate_runs_fused(way):
    model, tokens = OwnLoop(way).to(DEVICE), torch.arange(16, device=DEVICE)
    fast = compiled(model)
    fast.generate(tokens)
    with operators_run() as operators:
        assert torch.equal(fast.generate(tokens), model.generate(tokens))
    assert (operators["fxinject::linear"], operators["aten::layer_norm"]) == (6, 3)


def lora(task="CAUSAL_LM", **settings):
    peft = pytest.importorskip("peft")
    return peft.LoraConfig(task_type=task, r=4, init_lora_weights=False, **settings)


def adapted(model, config):
    return pytest.importorskip("peft").get_peft_model(model, config).eval()


def test_switching_disabling_and_merging_an_adapter_take_effect():
    model = adapted(build("llama"), lora(target_modules=["q_proj", "v_proj"]))
    model.add_adapter("other", lora(target_modules=["down_proj"], lora_dropout=0.5))
    fast, texts = compiled(model.eval()), []

    def check():
        assert_generates_as_eager(fast, model, **padded_batch())
        texts.append(generate(fast, **padded_batch()).tolist())

    check()
    fast.set_adapter("other")
    check()
    with fast.disable_adapter():
        check()
    fast.merge_adapter()
    check()
    fast.unmerge_adapter()
    check()
    first, other, disabled, merged, unmerged = texts
    assert first != other != disabled != first and other == merged == unmerged


def test_an_adapter_on_an_encoder_decoder_that_is_compiled_in_place():
    model = adapted(build("t5", num_layers=1), lora("SEQ_2_SEQ_LM"))
    eager = copy.deepcopy(model)
    model.compile(backend="fxinject")
    assert_generates_as_eager(model, eager, **padded_batch(side="right"))


def test_a_learned_prompt_runs_fused_in_transformers_loop():
    config = pytest.importorskip("peft").PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = adapted(build("llama"), config)
    assert_generates_as_eager(compiled(model), model, on_the_loop=False, **padded_batch())


def test_an_adapter_trains_as_in_eager():
    model = adapted(build("llama", num_hidden_layers=1), lora(target_modules=["q_proj", "up_proj"])).train()
    batch, trained = padded_batch(side="right"), [each for each in model.parameters() if each.requires_grad]
    with operators_run() as operators:
        losses = [each(**batch, labels=batch["input_ids"]).loss for each in (compiled(model), model)]
    torch.testing.assert_close(*(torch.autograd.grad(loss, trained) for loss in losses))
    assert operators["fxinject::attention"]
