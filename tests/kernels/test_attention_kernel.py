import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from fxinject.triton_kernels import attention, attention_cudnn, attention_kernel, rotary, rotary_kernel
from fxinject.triton_kernels.card import card_of
from fxinject.triton_kernels.plan import Plan
from tests.kernels.strategies import (
    SCORES,
    assert_kernel_matches_reference,
    broadcasts,
    rotations,
    sizes,
    tables,
    tensors,
)
from tests.support import DEVICE, DTYPES, assert_as_accurate, in_float64, needs_gpu


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@given(data=st.data(), shape=st.tuples(sizes(2, 1, 0), sizes(3, 1), sizes(1, 19), sizes(16, 7, 80)))
def test_rotary_matches_reference(dtype, data, shape):
    width, interleaved, entries = data.draw(rotations(shape[3]))
    x, (cos, sin) = data.draw(tensors(shape, dtype)), data.draw(tables(shape, entries, torch.float32))
    assert_kernel_matches_reference(rotary_kernel, rotary, x, cos, sin, width, interleaved)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("lengths", "pasts"),
    [((1, 3), (5, 0, 130)), ((1, 2), (600, 257)), ((37, 70), (0, 19))],
    ids=["decode", "split keys", "prefill"],
)
@given(
    data=st.data(), size=sizes(16, 8, 80, 96, 256), score=sizes(*SCORES), cache=sizes("grow", "copy", "none")
)
def test_attention_matches_reference(dtype, lengths, pasts, data, size, score, cache):
    batch, key_heads, group = data.draw(sizes((2, 1, 3), (1, 2, 1), (1, 2, 2), (1, 1, 1), (0, 1, 1)))
    queries, past_length, value_size = data.draw(st.tuples(sizes(*lengths), sizes(*pasts), sizes(size, 24)))
    length, heads = queries + past_length, key_heads * group
    new_length = length if cache == "none" else queries
    q = data.draw(tensors((batch, heads, queries, size), dtype))
    k, v = (data.draw(tensors((batch, key_heads, new_length, each), dtype)) for each in (size, value_size))
    past = []
    if length > new_length:
        past = [
            data.draw(tensors((batch, key_heads, past_length, each), dtype)) for each in (size, value_size)
        ]
    operands = [
        data.draw(broadcasts((batch, heads, queries, length), each or dtype)) for each in SCORES[score]
    ]
    width, interleaved, entries = data.draw(rotations(size))
    rotated = [data.draw(st.just([]) | tables(each.shape, entries, dtype)) for each in (q, k)]
    causal, zero_empty_rows = data.draw(st.booleans()), data.draw(st.booleans())
    arguments = (q, k, v, operands, score, causal, zero_empty_rows, *rotated, width, interleaved, past, cache)
    sinks = data.draw(st.lists(broadcasts((batch, heads, queries, 1), dtype, scale=3.0), max_size=1))
    assert_kernel_matches_reference(attention_kernel, attention, *arguments, sinks)


def attend(launch, q, k, v, operands=(), score="x0 * 0.25", causal=False, zero=True, past=(), cache="none"):
    return launch(q, k, v, list(operands), score, causal, zero, [], [], 0, False, list(past), cache)


LAUNCHES = pytest.mark.parametrize(
    "launch", [attention_kernel.launch, attention.reference], ids=["kernel", "reference"]
)


@LAUNCHES
@pytest.mark.parametrize("queries", [1, 20])
def test_masks_mean_what_they_mean_to_sdpa(launch, queries):
    q, k, v = (torch.randn(4, 2, length, 16, device=DEVICE) for length in (queries, 300, 300))
    mask = torch.ones(4, 1, 1, 300, dtype=torch.bool, device=DEVICE)
    mask[0, ..., :280] = mask[1, ..., 7:] = mask[2, ..., 3:290] = mask[3] = False
    expected = F.scaled_dot_product_attention(q.cpu(), k.cpu(), v.cpu(), mask.cpu())
    (result,) = attend(launch, q, k, v, [mask], "where(x1, x0 * 0.25, -inf)")
    torch.testing.assert_close(result.cpu(), expected)
    assert not result[3].any()
    assert attend(launch, q, k, v, [mask], "where(x1, x0, -inf)", zero=False)[0][3].isnan().all()
    (result,) = attend(launch, q, k, v, [mask], "x0 + where(x1, 0.0, -3.4028234663852886e+38)")
    torch.testing.assert_close(result[3], v[3].mean(1, keepdim=True).expand(-1, queries, -1))


@LAUNCHES
def test_causal_is_aligned_as_in_sdpa(launch):
    q, k, v = (torch.randn(1, 2, length, 16, device=DEVICE) for length in (3, 40, 40))
    expected = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    torch.testing.assert_close(attend(launch, q, k, v, causal=True)[0], expected)


@LAUNCHES
def test_a_growing_cache_is_extended_in_place_but_behaves_like_cat(launch):
    def step(past, length=1):
        q, k, v = torch.randn(3, 2, 2, length, 256, device=DEVICE)
        result, *caches = attend(launch, q, k, v, score="x0 * 0.0625", past=past, cache="grow")
        expected = [torch.cat(pair, 2) for pair in zip(past, (k, v), strict=True)] if past else [k, v]
        assert all(map(torch.equal, caches, expected))
        torch.testing.assert_close(result, F.scaled_dot_product_attention(q, *expected), atol=1e-4, rtol=1e-4)
        return caches

    first = step([], 3)
    second = step(first)
    assert second[0].data_ptr() == first[0].data_ptr()
    kept = [each.clone() for each in second]
    step(first)  # A second continuation of one past,
    step([each[:, :, :2] for each in second])  # and one of a cropped cache.
    assert all(map(torch.equal, second, kept))

    capacity = second[0].untyped_storage().nbytes()
    longer = step(second, 40)
    assert longer[0].untyped_storage().nbytes() > capacity
    assert all(map(torch.equal, second, kept))
    window = step([each[:, :, -4:] for each in longer], 40)
    assert window[0].untyped_storage().nbytes() <= longer[0].untyped_storage().nbytes()


@needs_gpu
@pytest.mark.parametrize(
    ("batch", "heads", "queries", "length", "size"),
    [
        (1, 32, 1, 20_011, 128),
        (70_001, 2, 1, 3, 16),
        (2, 8, 2053, 2053, 128),
        (1, 4, 515, 515, 256),
        (2, 4, 300, 300, 512),
    ],
)
def test_large_shapes(batch, heads, queries, length, size):
    q = torch.randn(batch, heads, queries, size, device=DEVICE, dtype=torch.bfloat16)
    k, v = torch.randn(2, batch, heads // 2, length, size, device=DEVICE, dtype=torch.bfloat16)
    arguments = (q, k, v, [], "x0 * 0.125", queries > 1)
    exact, expected = (attend(attention.reference, *each)[0] for each in (in_float64(arguments), arguments))
    assert_as_accurate(attend(attention_kernel.launch, *arguments)[0], expected, exact)


@pytest.mark.parametrize(
    ("length", "size", "cache"), [(300, 64, "none"), (270, 80, "grow"), (1030, 128, "copy")]
)
def test_keys_by_descriptor_and_programs_in_bands(length, size, cache, monkeypatch):
    monkeypatch.setattr(Plan, "affords_descriptors", lambda plan, _: plan.card.is_hopper)
    monkeypatch.setattr(attention_kernel, "_BAND_BYTES", 10 * length * size)
    heads = 3 if length < 1000 else 1
    q, k, v = torch.randn(3, 1, length, heads, size, device=DEVICE, dtype=torch.float16).transpose(2, 3)
    arguments = (q, k, v, [], "x0 * 0.11", True, True, (), cache)
    exact, expected = (attend(attention.reference, *each)[0] for each in (in_float64(arguments), arguments))
    assert_as_accurate(attend(attention_kernel.launch, *arguments)[0], expected, exact)


@pytest.mark.parametrize(
    ("change", "by_cudnn"),
    [
        ({}, True),
        ({"cache": "grow", "rotary_width": 64}, True),
        ({"rotary_width": 128}, True),
        ({"causal": True}, False),
        ({"score": "tanh(x0 * 0.11)"}, False),
        ({"group": 2}, False),
    ],
    ids=["plain", "cached", "rotated", "causal", "capped", "grouped"],
)
def test_large_heads_without_a_mask_go_to_cudnn(change, by_cudnn, monkeypatch):
    if not card_of(0 if DEVICE == "cuda" else -1).is_hopper:
        pytest.skip("only Hopper has this route")
    calls, stock, length = [], attention_cudnn._attend_into, 2900 if DEVICE == "cuda" else 70
    monkeypatch.setattr(attention_cudnn, "_attend_into", lambda *given: calls.append(stock(*given)))
    if DEVICE != "cuda":
        monkeypatch.setattr(attention_cudnn, "_LEAST_OPERATIONS", 0)
        monkeypatch.setattr(attention_cudnn, "_LEAST_LENGTH", 0)
    count, group = 32 if DEVICE == "cuda" else 2, change.get("group", 1)
    heads = (count, count // group, count // group)
    whole = torch.randn(1, length, sum(heads), 128, device=DEVICE, dtype=torch.float16)
    given = {"score": "x0 * 0.11", "causal": False, "rotary_width": 0, "cache": "none"} | change
    angles = torch.randn(1, 1, length, given["rotary_width"] // 2, device=DEVICE)
    rotation = [angles.cos(), angles.sin()] if given["rotary_width"] else []
    arguments = (*whole.transpose(1, 2).split(heads, 1), [], given["score"], given["causal"], True)
    arguments += (rotation, rotation, given["rotary_width"], False, [], given["cache"])
    assert_kernel_matches_reference(attention_kernel, attention, *arguments)
    assert bool(calls) == by_cudnn
