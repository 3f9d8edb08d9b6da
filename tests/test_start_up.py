"""What is kept between processes, and what a long compile shows."""

import io
import sys
import time

import pytest
import torch

import fxinject
from fxinject import compiler, progress, store
from fxinject.frames import with_own_frame
from tests.models import assert_generates_as_eager, build, compiled, padded_batch
from tests.support import DEVICE


@pytest.fixture
def rewrites(monkeypatch, tmp_path):
    """Grows by one each time the passes run."""
    runs, rewrite = [], compiler.rewrite
    monkeypatch.setattr(store, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(compiler, "rewrite", lambda *args: runs.append(rewrite(*args)))
    return runs


@pytest.mark.parametrize(("name", "inductor"), [("t5", False), ("gpt2", True)])
def test_a_stored_graph_serves_another_model_of_the_same_form(rewrites, name, inductor):
    reports = []
    for scale in (1.0, -0.5):
        model = build(name)
        model.lm_head.weight.data.mul_(scale)
        with fxinject.record() as recorded:
            assert_generates_as_eager(
                compiled(model, options={"inductor": inductor}), model, **padded_batch()
            )
        reports.append(recorded)
    assert len(rewrites) == len(reports[0]) and reports[0] == reports[1]


def norm_call(eps=1e-5, dtype=torch.float32, autocast=False, **options):
    norm = torch.nn.Sequential(torch.nn.LayerNorm(8, eps), torch.nn.Linear(8, 8)).to(DEVICE, dtype)
    x = torch.randn(3, 8, device=DEVICE, dtype=dtype)
    with torch.no_grad(), torch.autocast(DEVICE, torch.bfloat16, autocast):
        fast = compiled(norm, options={"inductor": False, **options})
        torch.testing.assert_close(fast(x), norm(x), atol=0.03, rtol=0.03)


def test_the_key_covers_constants_dtypes_modes_options_and_our_own_source(rewrites, monkeypatch):
    changes = [{}, {"eps": 5.0}, {"dtype": torch.bfloat16}, {"autocast": True}, {"disable": "rotary"}]
    for change in changes * 2:
        norm_call(**change)
    assert len(rewrites) == len(changes)
    monkeypatch.setattr(store, "SOURCE_HASH", "another release")
    norm_call()
    assert len(rewrites) == len(changes) + 1


def test_a_damaged_entry_is_replaced(rewrites, tmp_path):
    norm_call()
    (entry,) = (tmp_path / "fxinject").iterdir()
    entry.write_bytes(entry.read_bytes()[:40])
    norm_call()
    norm_call()
    assert len(rewrites) == 2


def test_a_graph_that_calls_other_code_is_not_stored(rewrites):
    for factor in (2.0, 3.0):
        scaled = torch.compiler.allow_in_graph(lambda x, factor=factor: x * factor)

        def function(x, scaled=scaled):
            return torch.nn.functional.layer_norm(x, [8]) + scaled(x)

        x = torch.randn(3, 8, device=DEVICE)
        torch.testing.assert_close(compiled(with_own_frame(function))(x), function(x))


@pytest.mark.parametrize("watched", [True, False])
def test_a_long_compile_names_its_stage_only_where_someone_watches(monkeypatch, watched):
    screen, rewrite = io.StringIO(), compiler.rewrite
    screen.isatty = lambda: watched
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)

    def slow_rewrite(*args):
        for _ in range(200 if watched else 10):
            time.sleep(0 if "fusing" in screen.getvalue() else 0.05)
        rewrite(*args)

    monkeypatch.setattr(compiler, "rewrite", slow_rewrite)
    norm_call()
    assert ("fxinject: fusing [" in screen.getvalue()) == watched
    assert "\n" not in screen.getvalue()
