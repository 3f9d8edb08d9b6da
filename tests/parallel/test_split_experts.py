import pytest
import torch

from fxinject.hollow import is_hollow
from fxinject.parallel.shards import part_of
from tests.models import build, padded_batch
from tests.parallel.checks import assert_generates_as_one_process
from tests.parallel.ranks import sharded


def stacks(model):
    return [each for each in model.parameters() if each.ndim == 3]


def assert_holds_its_share(model, ranks):
    for each in stacks(model):
        assert part_of(each).untyped_storage().nbytes() < 1.1 * each.nbytes / ranks


@pytest.mark.parametrize(
    ("name", "ranks"), [("mixtral", 3), ("qwen2_moe", 2), ("glm4_moe", 2), ("llama4", 2)]
)
def test_routed_and_shared_experts_take_one_all_reduce(name, ranks):
    fast, model = sharded(build(name, num_hidden_layers=1), ranks), build(name, num_hidden_layers=1)

    report, operators = assert_generates_as_one_process(fast, model, **padded_batch())

    assert all("every rank needs all the heads" in miss.reason for miss in report.missed), report
    assert (operators["fxinject::experts"], operators["fxinject::all_reduce"]) == (12, 12 * 3)
    assert_holds_its_share(fast, ranks)


@pytest.mark.parametrize("ranks", [2])
@pytest.mark.parametrize(("name", "spelling"), [("gpt_oss", "batched_mm"), ("mixtral", "eager")])
def test_experts_that_wait_to_be_converted(name, spelling, ranks):
    """The first has biases and an interleaved gate. The second is a Python loop, and stays whole."""
    model, twin = (build(name, dtype=torch.float16, num_hidden_layers=1) for _ in range(2))
    model.set_experts_implementation(spelling)
    fast = sharded(model, ranks).to(torch.float32)
    assert all(map(is_hollow, stacks(model)))

    with torch.no_grad():
        result, expected = (each(**padded_batch()).logits for each in (fast, twin.float()))

    torch.testing.assert_close(result, expected, rtol=1e-4, atol=2e-5)
    assert_holds_its_share(model, 1 if spelling == "eager" else ranks)
