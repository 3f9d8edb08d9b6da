"""Narrow weights, read back through the reference of `fxinject::widen`."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fxinject import quantising
from fxinject.quantising import empty_narrow, narrowed
from fxinject.triton_kernels.widen import FORMATS, RUN, group_size, widened
from tests.support import DEVICE, DTYPES, needs_gpu

LOSSY = ("int8", "fp8", "int4")
SHAPES = [(1, 1), (3, 5), (13, 131), (16, 192), (9, 96), (24, 256), (3, 11, 160)]
each_lossy = pytest.mark.parametrize("kind", LOSSY)
each_format = pytest.mark.parametrize("kind", FORMATS)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def weights(*shape, dtype=torch.bfloat16, size=0.02):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(0)) * size).to(DEVICE, dtype)


def round_trip(weight, kind, dtype=None):
    return widened(*narrowed(weight, kind), weight.shape[-1], dtype or weight.dtype)


def from_bits(bits):
    return torch.as_tensor(bits, device=DEVICE).to(torch.int16).view(torch.bfloat16)


def assert_same_bytes(results, expected):
    for result, each in zip(results, expected, strict=True):
        assert torch.equal(*(one.contiguous().cpu().view(torch.uint8) for one in (result, each)))


def assert_near(weight, kind):
    """A step for int8, half a unit of three bits for fp8, and for int4 the most that it cuts from a range."""
    exact, limits = weight.double(), torch.finfo(weight.dtype)
    largest = exact.abs().amax(-1, keepdim=True)
    bound = {"int8": largest / 125, "fp8": exact.abs() / 16 + largest / 240 / 1024, "int4": largest * 4 / 15}
    rounding = limits.eps * (largest + limits.tiny) + 2 * torch.finfo(torch.float32).tiny
    assert ((round_trip(weight, kind) - exact).abs() <= bound[kind] + rounding).all()


@each_format
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_layout_is_that_of_empty_narrow(kind, shape):
    parts = narrowed(torch.nn.Parameter(weights(*shape)), kind)
    for part, empty in zip(parts, empty_narrow(weights(*shape).to("meta"), kind), strict=True):
        assert (part.shape, part.stride(), part.dtype) == (empty.shape, empty.stride(), empty.dtype)
        assert not part.requires_grad


@each_lossy
@each_dtype
def test_each_weight_is_near(kind, dtype):
    for shape in SHAPES:
        assert_near(weights(*shape, dtype=dtype), kind)


@each_lossy
@each_dtype
def test_tiny_and_huge_weights_are_near(kind, dtype):
    limits, uniform = torch.finfo(dtype), weights(512, 128, dtype=torch.float64, size=100).sin()
    uniform[:256, :2] = uniform.new_tensor([1, -1])
    for size in (*(limits.tiny * limits.eps * units for units in (1, 3, 11, 100)), limits.tiny, limits.max):
        for signs in (uniform, uniform.abs(), -uniform.abs(), uniform.sign()):
            assert_near((signs * size).to(dtype), kind)


@each_lossy
@each_dtype
def test_constant_rows_keep_their_value(kind, dtype):
    weight = torch.tensor([0, 1, -0.3, 1e-3, 5000], dtype=dtype, device=DEVICE)[:, None].expand(5, 200)
    torch.testing.assert_close(round_trip(weight, kind), weight, rtol=2**-22, atol=0)


@each_lossy
@each_dtype
@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
def test_what_is_not_finite_stays_so_and_spares_other_rows(kind, dtype, value):
    weight = weights(4, 256, dtype=dtype)
    clean = round_trip(weight, kind)
    weight[1, 7] = weight[2] = value
    result = round_trip(weight, kind)
    assert not result[~weight.isfinite()].isfinite().any()
    assert torch.equal(result[::3], clean[::3])
    # The kernels read fp8's NaN as a number, so the scale has to say it.
    assert not narrowed(weight, kind)[1].select(-2, 1).isfinite().all()


@pytest.mark.parametrize(("depth", "group"), [(256, 128), (576, 64), (96, 32), (131, 32)])
def test_int4_groups_divide_the_depth_and_padding_is_finite(depth, group):
    codes, scales = narrowed(weights(5, depth), "int4")
    assert group_size(codes, scales) == group
    assert widened(codes, scales, depth + -depth % RUN, torch.float32).isfinite().all()


def test_padding_does_not_stretch_the_last_group_of_int4():
    weight = weights(8, 37, dtype=torch.float32) + 10
    assert (round_trip(weight, "int4") - weight).abs().max() < 0.01


@each_format
@pytest.mark.parametrize("rows", [1, 16, 40])
def test_chunks_and_strides_change_nothing(kind, rows, monkeypatch):
    stack = weights(5, 19, 160)
    expected = [torch.stack(each) for each in zip(*(narrowed(one, kind) for one in stack), strict=True)]
    for name in ("_CHUNK", "_CPU_CHUNK"):
        monkeypatch.setattr(quantising, name, rows * 160)
    for layout in (stack, stack.mT.contiguous().mT, stack.repeat_interleave(2, 2)[..., ::2]):
        assert_same_bytes(narrowed(layout, kind), expected)


@each_format
def test_the_weight_is_left_alone_and_autocast_changes_nothing(kind):
    weight = weights(8, 128, dtype=torch.bfloat16 if kind == "lossless" else torch.float32)
    before, expected = weight.clone(), narrowed(weight, kind)
    with torch.autocast(DEVICE):
        assert_same_bytes(narrowed(weight, kind), expected)
    assert torch.equal(weight, before)


@each_format
def test_no_temporary_is_larger_than_a_chunk(kind, monkeypatch):
    sizes = {}

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            for each in tree_leaves(result):
                if isinstance(each, torch.Tensor):
                    sizes[each.untyped_storage().data_ptr()] = each.untyped_storage().nbytes()
            return result

    for name in ("_CHUNK", "_CPU_CHUNK"):
        monkeypatch.setattr(quantising, name, 8192)
    weight = weights(512, 128).T
    with Sizes():
        parts = narrowed(weight, kind)
    for each in (weight, *parts):
        del sizes[each.untyped_storage().data_ptr()]
    assert max(sizes.values()) <= 4 * 8192


@needs_gpu
@each_format
def test_a_weight_on_the_cpu_passes_through_little_gpu_memory(kind):
    weight = weights(8192, 4096).cpu()
    torch.cuda.reset_peak_memory_stats()
    parts = narrowed(weight, kind, torch.device("cuda"))
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 300e6
    assert_same_bytes(parts, narrowed(weight.cuda(), kind))


@pytest.mark.parametrize("shape", [*SHAPES, (64, 4096)], ids=str)
def test_lossless_keeps_every_bit(shape):
    assert_same_bytes([round_trip(weights(*shape), "lossless")], [weights(*shape)])


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_lossless_holds_every_bfloat16(is_shuffled):
    """In order they are codes. Shuffled, most are escapes."""
    order = torch.randperm(1 << 16, generator=torch.Generator().manual_seed(0))
    weight = from_bits(order if is_shuffled else torch.arange(1 << 16)).view(-1, 4)
    # Only the last cast, from float32, may change a NaN's payload.
    assert torch.equal(
        round_trip(weight, "lossless", torch.float32).view(torch.int32) >> 16, weight.view(torch.int16)
    )
    scale = narrowed(weight, "lossless")[1][:, 0].view(torch.float32)
    assert (scale.isfinite() & (scale >= torch.finfo(torch.float32).tiny)).all()


def escapes_of(weight):
    assert_same_bytes([round_trip(weight, "lossless")], [weight])
    return narrowed(weight, "lossless")[1][:, 1:].count_nonzero(1).tolist()


def test_lossless_lets_the_fewer_weights_escape():
    weight = torch.full((4, 256), 1.0078125, dtype=torch.bfloat16, device=DEVICE)
    weight[0, :2], weight[1, :3], weight[2, :1], weight[2, 1:4] = 1e30, 1e-30, -torch.inf, -1e-9
    weight[3, :100], weight[3, 100:200] = -0.0, 2.0**-21  # The smallest subnormal code.
    assert escapes_of(weight) == [2, 3, 4, 0]


def test_lossless_refuses_what_it_cannot_hold():
    weight = torch.ones(2, 3, 256, dtype=torch.bfloat16, device=DEVICE)
    slots = empty_narrow(weight, "lossless")[1].shape[-1]
    weight[1, 2, : slots - 1] = 1e-30
    assert escapes_of(weight[1]) == [0, 0, slots - 1]
    weight[1, 2, -1] = 1e30
    assert narrowed(weight, "lossless") is None
    assert narrowed(weights(2, 8, dtype=torch.float16), "lossless") is None


def test_an_escape_has_16_bits_for_its_place():
    weight = torch.ones(1, 65537, dtype=torch.bfloat16, device=DEVICE)
    weight[0, -1] = -1e-30
    assert escapes_of(weight[:, 1:]) == [1]
    assert narrowed(weight, "lossless") is None


def by_torchao(weight, kind):
    ao = pytest.importorskip("torchao.quantization")
    linear = torch.nn.Linear(1, 1)
    linear.weight = torch.nn.Parameter(weight)
    config = ao.Int8WeightOnlyConfig if kind == "int8" else ao.Float8WeightOnlyConfig
    ao.quantize_(linear, config(set_inductor_config=False))
    return linear.weight


@each_dtype
@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_torchaos_tensors_widen_as_torchao_widens_them(kind, dtype):
    theirs = by_torchao(weights(48, 160, dtype=dtype), kind)
    assert torch.equal(widened(theirs.qdata, theirs.scale, 160, dtype), theirs.dequantize())


@each_lossy
@pytest.mark.parametrize("tails", ["normal", "heavy", "none"])
@pytest.mark.parametrize("depth", [576, 4096])
def test_the_error_is_not_above_torchaos(kind, tails, depth):
    pytest.importorskip("torchao")
    from benchmarks.narrow.weights import rounded_by_torchao

    normal = weights(256, depth, dtype=torch.float32, size=1)
    weight = (
        0.02 * {"normal": normal, "heavy": normal.sinh(), "none": (normal / 2**0.5).erf()}[tails]
    ).bfloat16()
    ours, theirs = round_trip(weight, kind), rounded_by_torchao(weight, kind)[0]
    assert (ours.double() - weight).norm() <= (theirs.double() - weight).norm()
