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


def write_through_a_dropout_that_is_off(x, weight):
    product = F.linear(x, weight)
    F.dropout(product, 0.1, training=False).relu_()
    return product + 1


def raw_memory_read(x, weight):
    sibling = F.linear(x, weight[:3])
    return (
        sibling,
        F.linear(x, weight)[:, :4].as_strided((4, 4), (8, 1), 0),
        x[1:].clone().as_strided((2,), (8,), 0),
    )


def unused_batch_norm(x, weight):
    F.batch_norm(weight, x[0], x[1], training=True)
    return x + 1


def numbers_rounded_as_they_are_stored(x, weight):
    whole = torch.slice_scatter(x.float(), weight.half(), 0) * 3
    return F.pad(x[0].long(), (0, 2), value=2.7)[8:].float() * 2, whole


def odd_offset_as_complex(x, weight):
    return torch.view_as_complex(x.flatten()[1:-1].clone().view(-1, 2)).abs()


@pytest.mark.parametrize(
    "function",
    [
        input_written_between_reads,
        weight_written_between_siblings,
        residual_written_through_a_view,
        write_seen_through_an_earlier_view,
        equal_values_written_apart,
        copy_taken_before_a_write,
        write_through_a_dropout_that_is_off,
        raw_memory_read,
        unused_batch_norm,
        odd_offset_as_complex,
        numbers_rounded_as_they_are_stored,
    ],
)
def test_writes_keep_their_meaning(function):
    def with_a_norm(x, weight):
        return function(x, weight), F.layer_norm(weight.exp(), (8,))

    x, weight = randn(2, 8, 8)
    check(with_a_norm, x.clone(), weight.clone(), fused={"norm": 1})


def heads_filled_in_two_parts(q, k, v):
    joined = q.new_empty(q.shape)
    joined[..., :3], joined[..., 3:] = q[..., 5:], q[..., :5]
    return F.scaled_dot_product_attention(joined, k, v)


def scores_written_through_views(q, k, v):
    scores = q @ k.mT
    earlier = scores.view(2, 2, 8, 8)
    scores.view(4, 8, 8).mT.mul_(0.3).add_(k[0, 0, 0])
    return earlier.softmax(-1) @ v


def mask_scattered_and_filled(q, k, v):
    mask = torch.full_like(q, -9.0)
    mask.scatter_(-1, q[..., :1].gt(0).long(), 1.0)
    mask[1, :, 2:4] = 0
    mask.permute(2, 0, 1, 3)[5].copy_(k[0, 0, 0])
    mask[:, :, :, ::3].zero_()
    return F.scaled_dot_product_attention(q, k, v, mask.triu_(-2))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "function", [heads_filled_in_two_parts, scores_written_through_views, mask_scattered_and_filled]
)
def test_rules_look_through_writes_to_the_graphs_own_memory(function, dynamic):
    operators = check(
        function, *map(torch.clone, randn(3, 2, 2, 8, 8)), fused={"attention": 1}, dynamic=dynamic
    )
    assert not operators["aten::scaled_dot_product_attention"]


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


def test_a_removed_write_keeps_eager_strides_beside_one_that_stays():
    def function(x, mask):
        result = x.t() + 1
        result.masked_fill_(mask, 0)
        mask.logical_not_()
        return result

    x, mask = randn(4, 5), randn(5, 4) > 0
    result, _, _ = run_compiled(function, x, mask.clone())
    torch.testing.assert_close(result, function(x, mask), check_stride=True)


def test_random_draws_are_neither_merged_nor_dropped():
    def function(x):
        torch.rand_like(x)
        return (
            F.dropout(F.layer_norm(x, (8,)), 0.5) + torch.rand_like(x) - torch.rand_like(x.t().contiguous())
        )

    x = randn(8, 8)
    compiled = torch.compile(function, backend="fxinject", options={"inductor": False})
    compiled(x)
    results = []
    for call in (compiled, function):
        torch.manual_seed(0)
        results.append(call(x))
    torch.testing.assert_close(*results)


def test_results_that_are_views_of_each_other_stay_so_and_copies_stay_copies():
    def function(x, weight):
        first, second = F.linear(weight, weight), F.linear(weight, weight[:3])
        x.add_(1)
        return first, first[:, :2], second, x.clone()

    x = randn(8, 8)
    (first, part, _, copy), _, operators = run_compiled(function, x, randn(8, 8))
    assert operators["fxinject::linear"] == 1
    assert part.data_ptr() == first.data_ptr() and first.is_contiguous()
    assert copy.data_ptr() != x.data_ptr()


@torch.library.custom_op("fxinject_tests::flat_sum", mutates_args=())
def sum_that_needs_dense_input(x: torch.Tensor) -> torch.Tensor:
    return x.view(-1).abs().sum()


sum_that_needs_dense_input.register_fake(lambda x: x.new_empty(()))


def test_other_libraries_operators_get_the_strides_that_they_got_in_eager():
    def function(x, weight):
        given = x.t().contiguous(), F.linear(x, weight), F.linear(x, weight[:3])
        return [sum_that_needs_dense_input(each) for each in given]

    assert check(function, randn(4, 8), randn(8, 8), fused={})["fxinject::linear"] == 1


def test_inputs_that_share_memory_only_in_a_later_call():
    def function(written, read, weight):
        product = F.layer_norm(F.linear(read, weight), (8,))
        written.add_(1)
        return product.relu()

    compiled = torch.compile(function, backend="fxinject", options={"inductor": False})
    x, weight = randn(8, 8), randn(8, 8)
    compiled(x.clone(), x.clone(), weight)
    results = [call(shared := x.clone(), shared[:], weight) for call in (compiled, function)]
    torch.testing.assert_close(*results)
