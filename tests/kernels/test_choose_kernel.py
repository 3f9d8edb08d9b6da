"""The kernels of `score` and `choose`. On a GPU, tests/search also replays them from CUDA graphs."""

import math
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fxinject.triton_kernels import choose, choose_kernel, score, score_kernel
from fxinject.triton_kernels.search_state import BOARD_STEPS, FAILED, FIELDS, State, unpack
from tests.support import DEVICE, DTYPES, needs_gpu

CALL = 5 << 32


def buffers(logits, history=None, **fields):
    rows, vocabulary = logits.shape
    history = torch.randint(vocabulary, (rows, 3)) if history is None else history
    state = State(**{"newest": history.shape[1] - 1, "end": CALL, "max_length": 9999, "pad": 1, **fields})
    board = torch.zeros(1 + BOARD_STEPS * rows, dtype=torch.int64, pin_memory=DEVICE == "cuda")
    marks = (torch.rand(7, vocabulary) < 0.03) << torch.arange(7)[:, None]
    return {
        "tokens": torch.nn.functional.pad(history, (0, 4)).to(DEVICE),
        "state": torch.tensor(state.pack(torch.randint(3, (rows,)).tolist()), device=DEVICE),
        "marks": marks.sum(0).to(DEVICE, torch.uint8),
        "scores": torch.zeros(logits.shape, device=DEVICE),
        "board": board,
    }


def run_both(logits, ours, samples=False):
    """Returns the buffers after the reference, which runs on the CPU. The kernels change `ours`."""
    expected, now = {name: each.cpu().clone() for name, each in ours.items()}, unpack(ours["state"])
    noise = torch.empty(logits.shape).exponential_() if samples else None
    sieve = "top_k" if now.top_k else "top_p" if now.top_p < 1 else ""
    with mock.patch.object(torch.Tensor, "sort", lambda self: torch.sort(self, stable=True)):  # As on CUDA.
        choose.reference(logits.cpu(), *expected.values(), noise, sieve, True)
    choose_kernel.launch(
        logits.to(DEVICE), *ours.values(), noise.to(DEVICE) if samples else None, sieve, True
    )
    return expected


def assert_same_step(logits, ours, samples=False):
    expected = run_both(logits, ours, samples)
    torch.testing.assert_close({name: each.cpu() for name, each in ours.items()}, expected, equal_nan=True)


@given(
    shape=st.sampled_from([(2, 37), (1, 2048), (2, 4099)]),
    length=st.sampled_from([6, 1, 2, 2100, 0]),
    dtype=st.sampled_from(DTYPES),
    penalty=st.sampled_from([1.3, 1.0]),
    ngram=st.sampled_from([2, 0, 1, 4]),
    offsets=st.tuples(*[st.sampled_from([1, 0, -1])] * 5),
)
def test_score_matches_reference(shape, length, dtype, penalty, ngram, offsets):
    rows, vocabulary = shape
    logits = torch.randn(rows, 2 * vocabulary + 1).to(DEVICE, dtype)[:, 1::2]
    history = torch.tensor([0, 5, vocabulary - 1, vocabulary, 2047, 2048])[torch.randint(6, (rows, length))]
    names = ("min_length", "min_new_length", "force_first_at", "force_last_at", "suppress_at")
    lengths = {name: length + offset for name, offset in zip(names, offsets, strict=True)}
    *inputs, ours, _ = buffers(
        logits, history, penalty=penalty, ngram=ngram, temperature=0.7, **lengths
    ).values()
    expected = torch.empty_like(ours)
    score.reference(logits, *inputs, expected)
    score_kernel.launch(logits, *inputs, ours)
    torch.testing.assert_close(ours, expected)


def test_greedy_takes_the_first_best_and_nan_before_all():
    logits = torch.randn(5, 4099).round().clamp(max=1)
    logits[1, :3000] = logits[2] = -math.inf
    logits[3, [9, 3001, 4098]] = torch.tensor([math.inf, -math.nan, math.nan])
    logits[4] = -logits[4].abs()
    logits[4, 2500] = 0.0
    assert_same_step(logits, buffers(logits))


@pytest.mark.parametrize("max_length", [5, 99])
def test_finished_rows_are_padded_and_steps_after_the_end_change_nothing(max_length):
    logits = torch.randn(19, 37)
    ours = buffers(logits, max_length=max_length)
    ours["marks"].copy_(torch.arange(37) == 7)
    for stopping in (slice(0, 17), slice(17, 18), slice(18, 19)):
        step = logits.clone()
        step[:, 7] = -9
        step[stopping, 7] = 9
        expected = run_both(step, ours)
        for name in ("tokens", "state", "board"):
            assert torch.equal(ours[name].cpu(), expected[name])
    assert ours["board"][0] == CALL + min(max_length, 6)


FILTERS = [
    {},
    {"min_p": 0.05},
    {"top_k": 50, "top_p": 0.9, "temperature": 0.5},
    {"top_k": 1},
    {"top_k": 300, "top_p": 0.613, "min_p": 0.01},
    {"top_k": 10**6},
    {"top_p": 0.913},
    {"top_p": 0.0},
    {"top_p": 0.31, "temperature": 4.0},
]
SPREADS = {
    "smooth": lambda noise: noise,
    "peaked": lambda noise: 6 * noise - 100,
    "tied": lambda noise: noise.round(),
    "sparse": lambda noise: noise.masked_fill(noise < 2.5, -math.inf),
}


def logits_of_every_spread(vocabulary):
    return torch.stack([spread(torch.randn(vocabulary)) for spread in SPREADS.values()])


@pytest.mark.parametrize("filters", FILTERS, ids=str)
def test_sampling_matches_reference(filters):
    logits = logits_of_every_spread(4099)
    assert_same_step(logits, buffers(logits, **filters), samples=True)


@needs_gpu
@pytest.mark.parametrize("filters", FILTERS, ids=str)
def test_sampling_from_a_large_vocabulary(filters):
    logits = logits_of_every_spread(128256).bfloat16()
    ours = buffers(logits, **filters)
    expected = run_both(logits, ours, samples=True)
    assert torch.equal(ours["tokens"].cpu(), expected["tokens"])
    # The reference's float32 sums are off by the weight of a token or two.
    assert (ours["scores"].cpu().isinf() != expected["scores"].isinf()).sum(1).max() <= 3


@pytest.mark.parametrize("filters", [FILTERS[0], FILTERS[4], FILTERS[6]], ids=str)
@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_a_row_without_a_distribution_ends_the_search(filters, poison):
    logits = torch.randn(2, 2048)
    logits[1, slice(None) if poison < 0 else slice(7, 12)] = poison
    ours = buffers(logits, **filters)
    expected = run_both(logits, ours, samples=True)
    assert torch.equal(ours["state"][:FIELDS].cpu(), expected["state"][:FIELDS])
    assert ours["board"][0] == CALL + FAILED + 4
    assert 0 <= ours["tokens"].min() <= ours["tokens"].max() < 2048


def test_logits_of_the_wrong_width_are_refused():
    logits = torch.randn(2, 37, device=DEVICE)
    with pytest.raises(ValueError, match="expected logits of shape"):
        choose_kernel.launch(logits[:, 1:], *buffers(logits).values(), None, "", False)


@pytest.mark.parametrize("card", ["T4", "H100"])
def test_the_kernels_build_with_no_variants_by_batch_or_capacity(card, pytestconfig):
    command = [sys.executable, "-m", "tests.kernels.build_search_for_card", card]
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    output = subprocess.check_output(command, env=environment, cwd=pytestconfig.rootpath, text=True)
    names = ["append", "cut", "cut", "race", "race", "score", "shortlist", "shortlist", "weigh"]
    assert output.split() == [f"fxinject_{name}" for name in names]
