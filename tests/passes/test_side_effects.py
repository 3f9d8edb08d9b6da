"""Writes, aliases and strides come out as in eager, however much is fused around them."""

import pytest
import torch
import torch.nn.functional as F

from tests.passes.harness import check, randn, run_compiled


def input_written_between_reads(x, weight):
    normed = F.layer_norm(x, (8,))
    x.mul_(2)
    return F.linear(normed, weight) + x


def weight_written_between_siblings(x, weight):
    first = F.linear(x, weight)
    weight[0] += 1
    return first, F.linear(x, weight)


def residual_written_through_a_view(x, weight):
    residual = x + 1
    product = F.linear(x, weight) + residual
    residual[:2].zero_()
    return F.relu(product) + residual


def write_seen_through_an_earlier_view(x, weight):
    product = F.linear(x, weight)
    view = product.view(-1)
    product.relu_()
    return view + 0


def equal_values_written_apart(x, weight):
    first, second = torch.zeros_like(x), torch.zeros_like(x)
    first[0] = F.linear(x, weight)[0]
    return first, second


def copy_taken_before_a_write(x, weight):
    copy = x.clone()
    x.add_(1)
    return F.linear(copy * 1.0, weight)


def strides_read_after_attention(x, weight):
    heads = x.view(1, 2, 4, 8)
    mixed = (heads @ heads.mT).softmax(-1) @ heads
    return mixed.as_strided((8, 8), (1, 8)) + weight


@pytest.mark.parametrize(
    "function",
    [
        input_written_between_reads,
        weight_written_between_siblings,
        residual_written_through_a_view,
        write_seen_through_an_earlier_view,
        equal_values_written_apart,
        copy_taken_before_a_write,
        strides_read_after_attention,
    ],
)
def test_writes_keep_their_meaning(function):
    def with_a_norm(x, weight):
        return function(x, weight), F.layer_norm(weight.exp(), (8,))

    x, weight = randn(2, 8, 8)
    fused = {"norm": 1, "attention": 1} if function is strides_read_after_attention else {"norm": 1}
    check(with_a_norm, x.clone(), weight.clone(), fused=fused)


def test_results_have_eager_strides_and_share_no_more_memory():
    def function(x, weight):
        heads = x.view(1, 2, 4, 8)
        mixed = (heads @ heads.mT).softmax(-1) @ heads
        siblings = F.linear(x, weight), F.linear(x, weight[:3]), F.linear(x, weight)
        return mixed, *siblings, x * 1, x.t().contiguous(), x.t().clone(), x + 1, x + 1, x[1:]

    x, weight = randn(8, 8), randn(8, 8)
    results, report, _ = run_compiled(function, x, weight)
    assert report.fused == {"attention": 1}
    torch.testing.assert_close(results, function(x, weight), check_stride=True)
    *fresh, view = (each.untyped_storage().data_ptr() for each in results)
    assert view == x.untyped_storage().data_ptr()
    assert len({view, *fresh}) == len(results)


def test_random_draws_are_neither_merged_nor_dropped():
    def function(x):
        torch.rand_like(x)
        return F.dropout(F.layer_norm(x, (8,)), 0.5) + torch.rand_like(x) - torch.rand_like(x)

    x = randn(8, 8)
    compiled = torch.compile(function, backend="fxinject", options={"inductor": False})
    compiled(x)
    results = []
    for call in (compiled, function):
        torch.manual_seed(0)
        results.append(call(x))
    torch.testing.assert_close(*results)
