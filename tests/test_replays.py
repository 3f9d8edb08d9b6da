"""Plain calls from CUDA graphs. Without a GPU a stand-in repeats the recorded work on the same buffers."""

import gc
import logging
import threading
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from fxinject import cuda_graphs, recorded_calls, replays
from fxinject.frames import with_own_frame
from tests.models import build, compiled, padded_batch
from tests.support import DEVICE, needs_gpu, operators_run


@pytest.fixture(autouse=True)
def counts(monkeypatch):
    counts, record = SimpleNamespace(recorded=0, replayed=0), cuda_graphs.record

    def counting(work, device):
        repeat = record(work, device).replay if DEVICE == "cuda" else work
        counts.recorded += 1
        return SimpleNamespace(replay=lambda: (repeat(), setattr(counts, "replayed", counts.replayed + 1)))

    monkeypatch.setattr(cuda_graphs, "record", counting)
    if DEVICE != "cuda":
        for name, answer in (
            ("can_record", True),
            ("current_lane", 0),
            ("ever_allocated", (1, 0)),
            ("bytes_reserved", 0),
        ):
            monkeypatch.setattr(cuda_graphs, name, lambda _, answer=answer: answer)
    with torch.no_grad():
        yield counts


class Block(torch.nn.Module):
    def __init__(self, finish=lambda x, y: y):
        super().__init__()
        self.norm, self.linear, self.finish = torch.nn.LayerNorm(32), torch.nn.Linear(32, 32), finish
        self.to(DEVICE)

    def forward(self, x):
        return self.finish(x, F.gelu(self.linear(self.norm(x))))


def rows(count=5):
    return torch.randn(count, 32, device=DEVICE)


def assert_agrees(fast, model, *inputs, times=3):
    for x in inputs or [rows() for _ in range(times)]:
        torch.testing.assert_close(fast(x), model(x), check_stride=True)


@pytest.mark.parametrize("name", ["bert", "mistral"])
def test_the_third_call_is_replayed_and_its_results_are_the_callers(name, counts):
    model = build(name)
    fast, batches = compiled(model), [padded_batch((9, length, 5)) for length in (2, 4, 6, 9)]
    results = [fast(**batch) for batch in batches]
    assert (counts.recorded, counts.replayed) == (1, 2)
    for result, batch in zip(results, batches, strict=True):
        expected = model(**batch)
        torch.testing.assert_close(result.logits, expected.logits, rtol=1e-4, atol=1e-4)
        if name == "mistral":
            for ours, theirs in zip(
                result.past_key_values.layers, expected.past_key_values.layers, strict=True
            ):
                torch.testing.assert_close(ours.keys, theirs.keys, rtol=1e-4, atol=1e-4, check_stride=True)
    with operators_run() as operators:
        fast(**batches[0])
    assert operators["fxinject::attention"] == 2 and counts.replayed == 2


def test_lengths_share_one_graph_and_its_buffers(counts):
    model = Block(lambda x, y: (y, y.shape[0] * 2))
    fast = compiled(model, dynamic=True)
    lengths = [2, 40, 3, 100, 17] * 4
    assert_agrees(fast, model, *map(rows, lengths))
    assert (counts.recorded, counts.replayed) == (5, 10)


def test_changed_weights_take_effect(counts):
    fast = compiled(model := Block())
    assert_agrees(fast, model)
    model.linear.weight.mul_(2)
    assert_agrees(fast, model, times=1)
    assert (counts.recorded, counts.replayed) == (1, 2)
    for parameter in (model.linear.bias, model.norm.weight):
        parameter.data = parameter.data + 1
        assert_agrees(fast, model)
    assert counts.recorded == 3


def test_results_that_share_memory_go_on_sharing_it(counts):
    fast = compiled(model := Block(lambda x, y: (y, y[1:, 0], y.sum())))
    assert_agrees(fast, model)
    whole, part, _ = fast(rows())
    whole.zero_()
    assert counts.replayed == 2 and not part.any()


@pytest.mark.parametrize(
    ("layout", "recorded"),
    [
        (lambda: rows(20)[3::2], 1),
        (lambda: rows(32).T, 1),
        (lambda: rows(1).expand(4, -1), 0),
        (lambda: rows(0), 0),
    ],
    ids=["stepped", "transposed", "expanded", "empty"],
)
def test_inputs_may_lie_in_any_way(layout, recorded, counts):
    assert_agrees(compiled(model := Block()), model, layout(), layout(), layout())
    assert counts.recorded == recorded


@pytest.mark.parametrize(
    ("finish", "reason"),
    [
        (lambda x, y: x.add_(y), "in place"),
        (lambda x, y: y + torch.rand_like(y), "random"),
        (lambda x, y: (x[1:], y), "view of an input"),
    ],
    ids=["write", "random", "view"],
)
@pytest.mark.filterwarnings("ignore:fxinject fused nothing")
def test_what_a_replay_would_get_wrong_is_not_replayed(finish, reason, counts, caplog):
    fast = compiled(Block(finish), options={"inductor": False})
    with caplog.at_level(logging.INFO, "fxinject.compiler"):
        for _ in range(3):
            fast(rows())
    assert not counts.recorded and reason in caplog.text


@pytest.mark.parametrize("settings", [{"options": {"replay": False}}, {"mode": "max-autotune-no-cudagraphs"}])
def test_it_can_be_turned_off(settings, counts):
    assert_agrees(compiled(model := Block(), **settings), model)
    assert not counts.recorded


def test_modes_of_autograd(counts):
    fast, x = compiled(model := Block()), rows().requires_grad_()
    for mode in (torch.inference_mode, torch.no_grad, torch.inference_mode, torch.enable_grad):
        with mode():
            assert_agrees(fast, model)
            assert fast(rows()).is_inference() == (mode is torch.inference_mode)
    with torch.enable_grad():
        before, ours = counts.replayed, [fast(x) for _ in range(3)][-1]
        torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (ours, model(x))))
    assert counts.replayed > before


def test_threads_get_their_own_results(counts, monkeypatch):
    # One thread's head start may be overtaken by another's, so only the results have a fixed number.
    handed_out, stock = [], recorded_calls.RecordedCall.results
    monkeypatch.setattr(
        recorded_calls.RecordedCall, "results", lambda each: handed_out.append(1) or stock(each)
    )
    fast, inputs, results = compiled(model := Block()), [rows() for _ in range(4)], {}
    assert_agrees(fast, model)

    @torch.no_grad()
    def call(number):
        results[number] = [fast(inputs[number]) for _ in range(25)]

    threads = [threading.Thread(target=call, args=(number,)) for number in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    torch.testing.assert_close(results, {number: [model(x)] * 25 for number, x in enumerate(inputs)})
    assert (counts.recorded, len(handed_out)) == (1, 101)
    assert 101 <= counts.replayed <= 110


def test_endless_new_sizes_are_recorded_at_a_bounded_pace(counts, monkeypatch):
    monkeypatch.setattr(replays, "_MOST_RECORDINGS", 4)
    fast = compiled(model := Block(), dynamic=True)
    assert_agrees(fast, model, *(rows(2 + number // 2) for number in range(300)))
    assert counts.recorded == 4 + 300 // replays._CALLS_PER_RECORDING
    assert max(len(each.recordings) for each in replays._TABLES if each.credit < 64) == 4


@pytest.mark.parametrize("limit", ["_MOST_COPIED_BYTES", "_MOST_BYTES_A_TENSOR"])
def test_only_small_calls_are_recorded(limit, counts, monkeypatch):
    fast, written = compiled(model := Block(), dynamic=True), [0]
    monkeypatch.setattr(recorded_calls if "COPIED" in limit else replays, limit, 5000)
    monkeypatch.setattr(
        cuda_graphs,
        "ever_allocated",
        lambda _: written.append(written[-1] + size * 128) or (len(written), written[-1]),
    )
    for size, recorded in ((50, 0), (3, 1)):
        assert_agrees(fast, model, rows(size), rows(size), rows(size))
        assert counts.recorded == recorded


def test_all_graphs_share_buffers_and_one_budget(counts, monkeypatch):
    replays._drop_all_recordings()
    gc.collect()
    monkeypatch.setattr(cuda_graphs, "bytes_reserved", lambda _: 0)
    monkeypatch.setattr(replays, "_MOST_ADDED_BYTES", 10_000)
    models = [Block() for _ in range(3)]
    for size, model in zip((32, 20, 64), models, strict=True):
        assert_agrees(fast := compiled(model), model, rows(size), rows(size), rows(size))
    assert sum(each.added_bytes for each in replays._TABLES) == 2 * (32 + 64) * 128
    assert_agrees(fast, model)
    assert counts.recorded == 3


def test_a_shortage_of_memory_drops_the_recordings_first(counts, monkeypatch):
    assert_agrees(fast := compiled(model := Block()), model)

    def short(recording):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(recorded_calls.RecordedCall, "results", short)
    assert_agrees(fast, model, times=1)
    gc.collect()  # The stand-in refers to its recording.
    assert not any(each.recordings for each in replays._TABLES) and not recorded_calls._BUFFERS


@pytest.mark.filterwarnings("ignore:Torchinductor does not support")
def test_results_that_read_one_memory_in_two_dtypes(counts):
    model = Block(lambda x, y: (torch.view_as_complex(y.view(-1, 16, 2)), y))
    assert_agrees(compiled(model), model)
    assert not counts.recorded


@pytest.mark.parametrize(("error", "attempts"), [(torch.OutOfMemoryError, 1), (RuntimeError, 3)])
def test_a_failed_recording_costs_no_call(error, attempts, monkeypatch):
    tries = []

    def failing(work, device):
        tries.append(device)
        raise error("no capture")

    monkeypatch.setattr(cuda_graphs, "record", failing)
    assert_agrees(compiled(model := Block()), model, times=6)
    assert len(tries) == attempts


def test_recordings_go_with_the_weights(monkeypatch):
    def tables():
        gc.collect()
        return len(replays._TABLES)

    monkeypatch.setattr(cuda_graphs, "record", lambda *_: "a graph, which knows only addresses")
    before, fast = tables(), compiled(model := Block())
    assert_agrees(fast, model, times=2)
    assert tables() == before + 1
    del fast, model
    assert tables() == before


@pytest.mark.filterwarnings("ignore:fxinject fused nothing")
def test_a_model_without_a_transformer_is_replayed_too(counts):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.ReLU()).to(DEVICE)
    fast = compiled(model)
    for x in torch.randn(3, 1, 3, 8, 8, device=DEVICE):
        torch.testing.assert_close(fast(x), model(x), rtol=1e-2, atol=1e-2)
    assert counts.replayed == 1


@needs_gpu
def test_a_call_within_the_callers_capture_or_on_another_stream(counts):
    model, x, graph = Block(), rows(), torch.cuda.CUDAGraph()
    fast = compiled(with_own_frame(model))
    assert_agrees(fast, model)
    with torch.cuda.graph(graph):
        result = fast(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(result, model(x))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_agrees(fast, model)
    assert (counts.recorded, counts.replayed) == (2, 2)


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_chained_replays_give_the_bits_of_plain_launches(dtype, counts):
    model = build(
        "llama",
        dtype=dtype,
        hidden_size=1024,
        intermediate_size=2816,
        num_attention_heads=8,
        num_hidden_layers=4,
    )
    fast, plain = compiled(model, dynamic=True), compiled(model, dynamic=True, options={"replay": False})
    for width in (3, 24, 130, 517):
        for padding in range(1, 12):
            batch = padded_batch((width, 1 + width // padding // 2))
            assert torch.equal(fast(**batch).logits, plain(**batch).logits)
    assert counts.recorded == 4
