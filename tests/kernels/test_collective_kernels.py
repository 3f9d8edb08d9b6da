"""The one-shot kernels, with all ranks' mailboxes in one process. `tests/parallel` runs real ranks."""

import pytest
import torch

from fxinject.triton_kernels.all_gather_kernel import plan_all_gather
from fxinject.triton_kernels.all_reduce_kernel import plan_all_reduce
from fxinject.triton_kernels.mailboxes import BLOCK, BLOCKS, BUFFER_BYTES, Mailboxes
from fxinject.triton_kernels.runner import run
from tests.support import DEVICE, DTYPES


def mailboxes_of(ranks):
    buffers = [torch.zeros(BUFFER_BYTES, dtype=torch.uint8, device=DEVICE) for _ in range(ranks)]
    addresses = [each.data_ptr() for each in buffers]
    return [Mailboxes(each, addresses, rank, patience_s=0.01) for rank, each in enumerate(buffers)]


def result_on(last, mailboxes, call):
    """Ranks run one after another here, so all but the last post their blocks and give up waiting."""
    for rank in [*(each for each in range(len(mailboxes)) if each != last), last]:
        (result,) = call(rank, mailboxes[rank].post)
    return result


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("ranks", "last"), [(2, 0), (3, 1)])
def test_all_reduce_sums_in_float32_in_the_order_of_the_ranks(ranks, last, dtype):
    mailboxes = mailboxes_of(ranks)
    for rows, width in [(1, 64), (2, BLOCK + 7), (3, 5), (1, 64)]:
        parts = torch.randn(ranks, width, rows, device=DEVICE).to(dtype).mT
        addends = [torch.randn(shape, device=DEVICE).to(dtype) for shape in [(width,), (rows, width)]]

        def call(rank, post, parts=parts, addends=addends):
            return run(plan_all_reduce, ((parts[rank], *addends), ()), post)

        expected = sum(each.float() for each in (*parts, *addends))
        # The interpreter rounds to bfloat16 in a way of its own.
        rtol = 2**-7 if (DEVICE, dtype) == ("cpu", torch.bfloat16) else 0
        torch.testing.assert_close(result_on(last, mailboxes, call), expected.to(dtype), rtol=rtol, atol=0)
    assert [each.has_given_up() for each in mailboxes] == [rank != last for rank in range(ranks)]


@pytest.mark.parametrize("last", [0, 2])
def test_all_gather_joins_unequal_widths(last):
    whole, edges = torch.randn(2, 2100, device=DEVICE).half(), (0, 1030, 1100, 2100)

    def call(rank, post):
        return run(plan_all_gather, ((whole[:, edges[rank] : edges[rank + 1]],), ()), post, edges, 1030)

    assert torch.equal(result_on(last, mailboxes_of(3), call), whole)


def test_a_message_without_room_is_not_accepted():
    mailboxes, rows = mailboxes_of(8), BLOCKS // 8
    assert not mailboxes[0].can_send(rows + 1, 1, torch.float32) and mailboxes[0].can_send(
        rows, 1, torch.float32
    )
    assert not mailboxes[0].can_send(rows, BLOCK + 1, torch.float32)
    assert not mailboxes[0].can_send(1, 1, torch.float64)
