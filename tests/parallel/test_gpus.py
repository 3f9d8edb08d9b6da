"""Two ranks on real kernels. They have a GPU each if there are two, and otherwise take turns on one."""

import contextlib

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from torch.profiler import ProfilerActivity

import fxinject
from fxinject.parallel.joining import own_gpu, team_for
from tests.models import build, generate, padded_batch
from tests.narrow import oracle_of_parts, weights_read
from tests.parallel.checks import EVERYTHING, generate_with_own_seed
from tests.parallel.ranks import ENGINES, Ranks, sharded
from tests.support import DTYPES, assert_as_accurate, needs_gpu, operators_run

pytestmark = needs_gpu


def on_two_ranks(engine, function, **arguments):
    with contextlib.closing(Ranks(2, **ENGINES[engine])) as ranks:
        return ranks.run(2, function, **arguments)


def swap_many_sizes():
    device, team = own_gpu(), team_for(True)
    for dtype, (rows, width) in zip(
        DTYPES * 2, [(1, 4096), (3, 1030), (16, 8192), (2, 7), (1024, 8), (1, 1)], strict=True
    ):
        parts = torch.randn(2, width, rows, dtype=dtype).to(device).mT
        residual, bias = (torch.randn(count, width, dtype=dtype).to(device) for count in (rows, 1))
        with operators_run(ProfilerActivity.CUDA) as activity:
            for _ in range(5):
                (total,) = torch.ops.fxinject.all_reduce(parts[team.rank], [bias, residual], [], team.name)
                pieces = [0, 0, width, 1, 0, width]
                (joined,) = torch.ops.fxinject.all_gather(parts[team.rank], pieces, width, [], team.name)
                team.finish(device)
                assert torch.equal(total, (parts[0].float() + parts[1] + bias + residual).to(dtype))
                assert torch.equal(joined, torch.cat([*parts], 1))
                parts = parts + 1
        assert activity["fxinject_all_reduce"] == activity["fxinject_all_gather"] == 5


def test_the_one_shot_kernels_sum_in_float32_and_in_order():
    on_two_ranks("one-shot and gloo", swap_many_sizes)


def generate_as_one_rank(name, search):
    fast, model = sharded(build(name), 2), build(name)
    arguments = padded_batch() | search | EVERYTHING
    expected = generate(model, **arguments)
    for _ in range(2):
        with operators_run(ProfilerActivity.CUDA) as activity:
            result = generate_with_own_seed(fast, **arguments)
        assert torch.equal(result.sequences, expected.sequences)
        torch.testing.assert_close(result.logits, expected.logits, rtol=1e-4, atol=1e-4)
    dist.destroy_process_group()  # As scripts end. NCCL would wait for any CUDA graph that uses it.
    return activity


@pytest.mark.parametrize(
    ("engine", "name", "search"),
    [
        ("one-shot and gloo", "llama", {"do_sample": True, "top_p": 0.9}),
        ("one-shot and gloo", "bart", {"num_beams": 3}),
        ("one-shot and NCCL", "gptj", {}),
        ("NCCL", "llama", {}),
    ],
)
def test_generating_equals_one_rank(engine, name, search):
    for activity in on_two_ranks(engine, generate_as_one_rank, name=name, search=search):
        all_reduces = sum(count for kernel, count in activity.items() if "AllReduce" in kernel)
        assert (all_reduces if engine == "NCCL" else activity["fxinject_all_reduce"]) >= 12 * 3
        assert activity["cudaGraphLaunch"] >= 10


def load_and_call(folder):
    device = own_gpu()
    engine = fxinject.init_inference(hf.AutoModelForCausalLM.from_pretrained(folder), mp_size=2, dtype="bf16")
    whole, batch = sum(each.nbytes for each in engine.parameters()), padded_batch()
    with torch.no_grad():
        logits = engine(**batch).logits
        assert logits.device == device and torch.cuda.max_memory_allocated() < 0.7 * whole
        model = hf.AutoModelForCausalLM.from_pretrained(folder).to(device)
        exact = model(**batch).logits
        assert_as_accurate(logits, model.bfloat16()(**batch).logits, exact)


def test_only_a_ranks_part_ever_reaches_its_gpu(tmp_path):
    config = hf.LlamaConfig(
        vocab_size=97, hidden_size=1024, intermediate_size=8192, num_hidden_layers=6, num_attention_heads=8
    )
    hf.LlamaForCausalLM(config).save_pretrained(tmp_path)
    on_two_ranks("one-shot and gloo", load_and_call, folder=tmp_path)


def generate_on_narrow_parts():
    model, original = build("llama"), build("llama")
    fast = torch.compile(model, backend="fxinject", options={"tensor_parallel": True, "weights": "int4"})
    with weights_read() as read:
        result = generate(fast, **padded_batch(), **EVERYTHING)
    expected = generate(oracle_of_parts(original, model), **padded_batch(), **EVERYTHING)
    torch.testing.assert_close(result.logits, expected.logits, rtol=1e-4, atol=1e-4)
    dist.destroy_process_group()
    return read["narrow"], read["whole"]


def test_ranks_narrow_their_parts():
    for narrow, whole in on_two_ranks("one-shot and gloo", generate_on_narrow_parts):
        assert narrow >= 30 and not whole
