"""Bad input fails as it does in eager, and after any failure the next call works."""

import gc
import itertools
import pkgutil
import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from tests.models import VOCABULARY, assert_generates_as_eager, build, compiled, generate, padded_batch
from tests.support import DEVICE, needs_gpu, operators_run

on_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="on a GPU the assertion ends the process, as in eager")


@pytest.fixture(scope="module")
def pair():
    model = build("gpt2", n_positions=20)
    return compiled(model), model


def ids():
    return padded_batch()["input_ids"]


def ones(*shape):
    return torch.ones(shape, device=DEVICE)


BAD_INDICES = {
    "a token too large": lambda model: model(ids() + VOCABULARY),
    "a negative token": lambda model: generate(model, input_ids=ids() - 100),
    "a position too large": lambda model: model(ids(), position_ids=ids()),
    "a position in mid-call": lambda model: generate(
        model, **padded_batch(), max_new_tokens=30, min_new_tokens=30
    ),
}
BAD_FORMS = {
    "a mask too narrow": lambda model: model(ids(), attention_mask=ones(3, 1, 7, 5)),
    "a mask for another batch": lambda model: generate(model, input_ids=ids(), attention_mask=ones(2, 7)),
    "another device": lambda model: model(
        inputs_embeds=ones(3, 7, 64).to("meta" if DEVICE == "cpu" else "cpu")
    ),
    "another width": lambda model: model(inputs_embeds=ones(3, 7, 65)),
    "an empty batch": lambda model: model(ids()[:0]),
}


@pytest.mark.parametrize("name", [*(pytest.param(name, marks=on_cpu) for name in BAD_INDICES), *BAD_FORMS])
def test_bad_input_raises_eagers_error(pair, name):
    fast, model = pair
    call = (BAD_INDICES | BAD_FORMS)[name]
    with pytest.raises((IndexError, RuntimeError)) as eager:
        call(model)
    with pytest.raises(eager.type, match=re.escape(str(eager.value))) as ours:
        call(fast)
    assert ours.type is eager.type
    assert_generates_as_eager(fast, model, **padded_batch())


@on_cpu
@pytest.mark.parametrize(
    ("look_up", "then"),
    [
        (F.embedding, lambda x: F.layer_norm(x, (4,))),
        (lambda ids, table: table.index_select(0, ids), torch.neg),
    ],
    ids=["around fused operators", "whole"],
)
@pytest.mark.filterwarnings("ignore:fxinject fused nothing")
def test_inductor_does_not_count_a_negative_token_from_the_end(look_up, then):
    fast = compiled(lambda ids, table: then(look_up(ids, table)), options={"inductor": True})
    table = torch.randn(5, 4)
    torch.testing.assert_close(fast(torch.tensor([0, 4]), table), then(table[[0, 4]]))
    for bad in (-1, 5):
        with pytest.raises(IndexError, match="index out of range"):
            fast(torch.tensor([0, bad]), table)


@pytest.mark.parametrize(
    ("where", "calls_before", "error"),
    [
        ("fxinject.capture._Inference.call_function", 9, KeyboardInterrupt),
        ("fxinject.capture._Inference.call_function", 9, MemoryError),
        ("fxinject.passes.neighbours.fold_norms", 1, torch.OutOfMemoryError),
        ("fxinject.compiler.directly", 1, KeyboardInterrupt),
        ("fxinject.decoding.recording.Recording.advance", 3, torch.OutOfMemoryError),
    ],
)
def test_the_call_after_a_failure_runs_on_the_loop(where, calls_before, error, monkeypatch):
    stock, calls = pkgutil.resolve_name(where), itertools.count()

    def failing(*args, **kwargs):
        if next(calls) == calls_before:
            raise error("here")
        return stock(*args, **kwargs)

    monkeypatch.setattr(where, failing)
    model = build("gpt2", n_layer=1)
    fast = compiled(model, options={"inductor": False})
    with pytest.raises(error):
        generate(fast, **padded_batch())
    assert gc.isenabled() and torch.is_grad_enabled()
    with operators_run() as operators:
        assert torch.equal(generate(fast, **padded_batch()), generate(model, **padded_batch()))
    assert operators["fxinject::attention"] and operators["fxinject::decode_step"] == 11


PROGRAM = """
import torch
from tests.models import build, compiled, generate, padded_batch

fast, batch = compiled(build("gpt2", n_layer=1, n_positions=12), options={{"inductor": True}}), padded_batch()
print({call}.sum().item())
"""


@needs_gpu
@pytest.mark.parametrize("call", ["fast(batch['input_ids'] - 50).logits", "generate(fast, **batch)"])
def test_an_index_out_of_range_fails_an_assertion_on_the_gpu(call, pytestconfig):
    command = [sys.executable, "-c", PROGRAM.format(call=call)]
    result = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert result.returncode and "index out of bounds" in result.stdout + result.stderr, result.stderr
    assert "illegal memory" not in result.stderr and "cannot run here" not in result.stderr


@needs_gpu
@pytest.mark.parametrize(
    ("lengths", "tokens"), [((2000,) * 64, 2), ((4,) * 256, 2000)], ids=["in the prompt", "in mid-call"]
)
def test_the_call_after_running_out_of_memory_works(lengths, tokens):
    model = build("llama", intermediate_size=96)  # An odd depth goes to cuBLAS, which keeps a workspace.
    fast = compiled(model, dynamic=True, options={"inductor": False})
    generate(fast, **padded_batch())
    torch.cuda.empty_cache()
    before, total = torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**27) / total)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            generate(fast, **padded_batch(lengths), max_new_tokens=tokens, min_new_tokens=tokens)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    gc.collect()
    assert torch.cuda.memory_allocated() - before < 2**23
    assert_generates_as_eager(fast, model, **padded_batch())


IN_THREADS = """
import threading, torch
import fxinject

def compile_one(width):
    torch.compile(torch.nn.LayerNorm(width), backend="fxinject")(torch.ones(2, width))

for width in (2, 3, 4):
    thread = threading.Thread(target=compile_one, args=[width])
    thread.start()
    thread.join()
compile_one(5)
"""


def test_a_process_outlives_the_thread_that_compiled_first(pytestconfig):
    subprocess.run([sys.executable, "-c", IN_THREADS], cwd=pytestconfig.rootpath, check=True)
