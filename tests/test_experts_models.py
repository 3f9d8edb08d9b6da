import pytest
import torch

import fxinject
from fxinject.report import combined
from tests.models import MIXTURES, assert_generates_as_eager, build, compiled, generate, padded_batch
from tests.support import operators_run

# On a GPU, transformers itself gathers the weights for a decode step.
CASES = [(name, None) for name in MIXTURES] + [("mixtral", "batched_mm"), ("qwen2_moe", "batched_mm")]


@pytest.mark.parametrize(("name", "spelling"), CASES)
def test_experts_generate_as_eager_on_the_loop(name, spelling):
    model = build(name)
    if spelling:
        model.set_experts_implementation(spelling)
    fast = compiled(model)
    with fxinject.record() as reports:
        assert_generates_as_eager(fast, model, **padded_batch())

    assert [report.fused["experts"] for report in reports] == [2, 2]
    assert not combined(reports).missed
    with operators_run() as operators:
        generate(fast, **padded_batch())
    assert operators["fxinject::experts"] and bool(operators["fxinject::routing"]) == (name != "phimoe")


@pytest.mark.parametrize("spelling", ["grouped_mm", "batched_mm"])
def test_biases_and_an_interleaved_gate_at_any_size(spelling):
    model = build("gpt_oss", dtype=torch.bfloat16, num_hidden_layers=1, num_experts_per_tok=2)
    model.set_experts_implementation(spelling)
    block = model.model.layers[0].mlp
    fast = compiled(block, dynamic=True)
    with torch.no_grad(), fxinject.record() as reports:
        for tokens in (3, 9):
            x = torch.randn(2, tokens, 64, device=model.device, dtype=model.dtype)
            with operators_run() as operators:
                torch.testing.assert_close(fast(x), block(x), rtol=0.03, atol=0.1)
            assert operators["fxinject::experts"]
    assert [report.fused for report in reports] == [{"experts": 1, "mlp": 1, "routing": 1}]


def test_a_python_loop_over_experts_stays_right():
    model = build("mixtral", num_hidden_layers=1)
    model.set_experts_implementation("eager")
    assert torch.equal(generate(compiled(model), **padded_batch()), generate(model, **padded_batch()))
