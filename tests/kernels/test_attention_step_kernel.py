import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_map_only

from fxinject.triton_kernels import attention_step, attention_step_kernel
from tests.kernels.strategies import SCORES, broadcasts, rotations, sizes, tables, tensors
from tests.support import DEVICE, DTYPES, assert_as_accurate, in_float64, needs_gpu


def step(function, device, arguments, caches, seen, origins, window, most_keys, sinks=()):
    """The result, and the copies of `caches` that the step wrote to."""
    arguments, origins, sinks = tree_map_only(
        torch.Tensor, lambda x: x.to(device), (arguments, origins, sinks)
    )
    keys, values = (cache.to(device, copy=True) for cache in caches)
    place = torch.tensor([keys.data_ptr(), values.data_ptr(), len(keys)], device=device)
    state = (place, torch.tensor(seen, device=device), origins, window, most_keys)
    return [each.cpu() for each in (*function(*arguments, *state, *values.shape[2:], sinks), keys, values)]


def assert_step_matches_reference(arguments, caches, *state):
    expected = step(attention_step.reference, "cpu", arguments, caches, *state)
    exact = step(attention_step.reference, "cpu", in_float64(arguments), in_float64(caches), *state)
    results = step(attention_step_kernel.launch, DEVICE, arguments, caches, *state)
    for result, eager, truth in zip(results, expected, exact, strict=True):
        assert_as_accurate(result, eager, truth)


def cache_of(live, slots, shape, dtype):
    cache = torch.full((slots, *shape), torch.nan, dtype=dtype)
    cache[torch.tensor(live, dtype=torch.int64) % slots] = torch.randn(len(live), *shape).to(dtype)
    return cache


@pytest.mark.parametrize(
    "lengths",
    [
        [(5, 0, 256), (0, 0, 256), (255, 0, 256), (300, 0, 512)],
        [(300, 0, 2048), (1, 0, 2048)],
        [(21, 8, 256), (3, 8, 256), (700, 300, 1024), (1500, 530, 2048)],
    ],
    ids=["short", "split keys", "window"],
)
@settings(max_examples=settings.default.max_examples * 2 // 3)
@given(data=st.data(), size=sizes(16, 8, 80, 96, 256), score=sizes(*SCORES), appends=sizes(True, True, False))
def test_step_matches_reference(lengths, data, size, score, appends):
    dtype = data.draw(sizes(*reversed(DTYPES)))
    seen, window, most_keys = data.draw(sizes(*lengths))
    shapes = [(1, 1, 2), (2, 1, 1)]
    if most_keys < 1000:
        shapes = [
            (2, 1, 3),
            (1, 2, 1),
            (2, 2, 1),
            (2, 1, 2) if dtype == torch.float32 or size > 128 else (1, 1, 19),
        ]
    batch, key_heads, group = data.draw(sizes(*shapes))
    heads, head_sizes, appends = key_heads * group, (size, data.draw(sizes(size, 24))), appends or not seen
    live = range(max(0, seen - window) if window else 0, seen)
    slots = len(live) + data.draw(sizes(1, 6))
    caches = [cache_of(live, slots, (batch, key_heads, each), dtype) for each in head_sizes]
    q = data.draw(tensors((batch, heads, 1, size), dtype))
    new = [data.draw(tensors((batch, key_heads, 1, each), dtype)) for each in head_sizes if appends]
    operands = [data.draw(broadcasts((batch, heads, 1, most_keys), each or dtype)) for each in SCORES[score]]
    for operand in operands:
        if operand.is_floating_point() and 0 not in operand.stride() and operand.shape[3] > 1:
            operand[..., : live.start] = operand[..., seen + appends :] = torch.nan
    width, interleaved, entries = data.draw(rotations(size))
    rotated = [data.draw(st.just([]) | tables((batch, n, 1), entries, dtype)) for n in (heads, key_heads)]
    origins = torch.randint(batch, (batch, seen + 3)) if data.draw(st.booleans()) else None
    arguments = (q, new, operands, score, data.draw(st.booleans()), *rotated, width, interleaved)
    sinks = data.draw(st.lists(broadcasts((batch, heads, 1, 1), dtype, scale=3.0), max_size=1))
    assert_step_matches_reference(arguments, caches, seen, origins, window, most_keys, sinks)


@needs_gpu
@pytest.mark.parametrize(
    ("batch", "key_heads", "group", "seen", "size"),
    [
        (1, 8, 4, 20_011, 128),
        (64, 8, 4, 200, 64),
        (1, 16, 1, 1023, 256),
        (5, 1, 71, 3000, 64),
        (1, 2, 4, 200, 512),
        (3, 2, 8, 900, 512),
    ],
)
def test_large_shapes(batch, key_heads, group, seen, size):
    dtype = torch.bfloat16
    q, k, v = (torch.randn(batch, key_heads * n, 1, size, dtype=dtype) for n in (group, 1, 1))
    caches = [cache_of(range(seen), seen + 9, (batch, key_heads, size), dtype) for _ in range(2)]
    arguments = (q, [k, v], [], "x0 * 0.125", False, [], [], 0, False)
    assert_step_matches_reference(arguments, caches, seen, None, 0, 1 << seen.bit_length())
