"""What a model computes on the CPU from sizes alone does not stand in the way of a replay.

Without a GPU the meta device plays its part, so that only counts and the tables themselves can be checked.
"""

import gc
import weakref

import pytest
import torch
import transformers as hf

import fxinject
from fxinject import host_tables
from tests.models import compiled, padded_batch
from tests.support import DEVICE, needs_gpu
from tests.test_head_start import starts  # noqa: F401
from tests.test_replays import Block, counts  # noqa: F401

CARD = "cuda" if DEVICE == "cuda" else "meta"


def buckets(count):
    return ((torch.arange(count) + 1.0).log() / 0.6931471805599453).long()


SPELLINGS = {
    "to": lambda x, y: y * buckets(len(x)).to(x.device)[:, None],
    "to a dtype": lambda x, y: y * buckets(len(x)).to(x.device, x.dtype)[:, None],
    "to a tensor": lambda x, y: y * buckets(len(x)).to(x)[:, None],
    "like a tensor": lambda x, y: y * buckets(len(x)).type_as(x)[:, None],
    "index": lambda x, y: y[buckets(len(x)), torch.arange(len(x)) % 32],
    "literal": lambda x, y: y[:, :3] * (torch.tensor([1.0, 2.0, 4.0]) + len(x)).to(x.device),
}


@pytest.fixture
def computed(monkeypatch):
    """The results of each run of a host part."""
    computed, stock = [], host_tables.HostTables.__init__

    def noting(tables, *arguments):
        stock(tables, *arguments)
        compute = tables._compute
        tables._compute = lambda *sizes: computed.append(compute(*sizes)) or computed[-1]

    monkeypatch.setattr(host_tables.HostTables, "__init__", noting)
    return computed


def assert_agrees(fast, model, *counts_of_rows):
    for count in counts_of_rows:
        x = torch.randn(count, 32, device=CARD)
        torch.testing.assert_close(fast(x), model(x))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_table_is_computed_once_a_size_and_the_call_is_replayed(spelling, dynamic, computed, starts):  # noqa: F811
    model = Block(SPELLINGS[spelling]).to(CARD)
    sizes = [9, 17] if dynamic else [9]
    assert_agrees(compiled(model, dynamic=dynamic), model, *sizes * 4)
    assert len(computed) == len(sizes)
    assert starts == [False] + [True] * (2 * len(sizes) - 1)


def test_a_stored_graph_keeps_its_host_part(computed, monkeypatch, tmp_path):
    monkeypatch.setattr("fxinject.store.cache_folder", lambda: tmp_path)
    model = Block(lambda x, y: SPELLINGS["literal"](x, SPELLINGS["to"](x, y))).to(CARD)
    assert_agrees(compiled(model, dynamic=True), model, 9)
    torch.compiler.reset()
    monkeypatch.setattr("fxinject.compiler.rewrite", None)
    with fxinject.record() as reports:
        assert_agrees(compiled(model, dynamic=True), model, 9, 17)
    assert reports[0].fused["norm"] == 1 and [len(each) for each in computed] == [2] * 3


@pytest.mark.parametrize(
    ("finish", "replayed"),
    [
        (lambda x, y: (y, buckets(len(x)).to(x.device)[1:]), 0),
        (lambda x, y: y * torch.rand(32).gt(2).to(x.device), 0),
        (lambda x, y: (y * (table := buckets(32).to(x.device)), table.add_(1)), 1),
    ],
    ids=["returned", "random", "written"],
)
def test_no_call_changes_the_table_of_a_later_one(finish, replayed, counts):  # noqa: F811
    model = Block(finish).to(CARD)
    fast = compiled(model, options={"inductor": False})
    for _ in range(3):
        ours, theirs = (each(torch.ones(5, 32, device=CARD)) for each in (fast, model))
        torch.testing.assert_close(ours, theirs)
        ours[-1].add_(7)
    assert counts.replayed == replayed


def test_the_tables_take_bounded_memory_and_go_with_the_model(computed, monkeypatch):
    monkeypatch.setattr(host_tables, "_MOST_KEPT_BYTES", 30 * 8)
    monkeypatch.setattr("fxinject.replays._MOST_ADDED_BYTES", 0)  # A stand-in would hold the weights.
    model = Block(SPELLINGS["to"]).to(CARD)
    fast = compiled(model, dynamic=True)
    assert_agrees(fast, model, 9, 17, 9, 17, 10, 9, 31, 31, 10)
    assert [len(table) for (table,) in computed] == [9, 17, 10, 9, 31, 31]
    tables = [weakref.ref(table) for (table,) in computed]
    del fast, model, computed[:]
    gc.collect()
    assert not any(each() is not None for each in tables)


def test_sizes_that_never_return_do_not_pile_up(computed, monkeypatch):
    monkeypatch.setattr(host_tables, "_MOST_KEPT_SIZES", 3)
    model = Block(SPELLINGS["to"]).to(CARD)
    assert_agrees(compiled(model, dynamic=True), model, 5, 6, 7, 5, 8, 5)
    assert [len(table) for (table,) in computed] == [5, 6, 7, 8, 5]


@needs_gpu
def test_position_buckets_stay_eagers(starts):  # noqa: F811
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 128, "num_hidden_layers": 2}
    model = hf.MPNetModel(hf.MPNetConfig(initializer_range=0.2, **sizes)).to(DEVICE).eval()
    fast = compiled(model, dynamic=True)
    for length in (140, 33) * 4:
        batch = padded_batch((length, 5), side="right")
        torch.testing.assert_close(fast(**batch)[0], model(**batch)[0], rtol=1e-4, atol=1e-4)
    assert starts == [False, True, True, True]
