import pytest
import torch

from fxinject.triton_kernels import attention_step_kernel, linear_kernel, norm_kernel, rotary_kernel
from fxinject.triton_kernels.chaining import chained_launches
from tests.support import needs_gpu

HALF, NORM = torch.bfloat16, "x0 * rsqrt(x2 + 1e-05) * x3"
WIDTH, HEADS, SIZE = 1024, 16, 64


def random(*shape, scale=1.0):
    return torch.randn(shape, device="cuda", dtype=HALF) * scale


def linear(x, weights, operands=(), epilogue="", gain=None):
    norm = ([], "") if gain is None else ([gain], NORM)
    return linear_kernel.launch(x, weights, [], list(operands), epilogue, HALF, *norm, False, False)[0]


@needs_gpu
@pytest.mark.parametrize(("batch", "most_keys"), [(1, 256), (1, 4096), (5, 256), (40, 2048)])
def test_a_chained_graph_computes_what_plain_launches_do(batch, most_keys):
    """Intermediates are freed and their memory reused, so a read or write before the wait shows."""
    weights = [list(layer) for layer in random(6, 6, WIDTH, WIDTH, scale=WIDTH**-0.5)]
    caches = random(6, 2, most_keys, batch, HEADS, SIZE)
    places = torch.tensor([[k.data_ptr(), v.data_ptr(), most_keys] for k, v in caches], device="cuda")
    seen, start, gain = torch.tensor(most_keys - 40, device="cuda"), random(batch, WIDTH), random(WIDTH)
    tables = list(random(2, batch, 1, 1, SIZE, scale=0.5))

    def step():
        x = start
        for layer, place in zip(weights, places, strict=True):
            q, *new = linear(x, layer[:3], gain=gain).view(batch, -1, 1, SIZE).chunk(3, 1)
            q = rotary_kernel.launch(q, *tables, SIZE, False)
            state = (place, seen, None, 0, most_keys, HEADS, SIZE)
            (mixed,) = attention_step_kernel.launch(
                q, new, [], "x0 * 0.125", False, [], tables, SIZE, False, *state
            )
            x = linear(mixed.view(batch, WIDTH), layer[3:4], [x], "x0 + x1")
            x = norm_kernel.launch(
                linear(x, layer[4:], [], "x0 * sigmoid(x0) * x1", gain), x, [gain], NORM, False, HALF
            )[0]
        return x

    graph = torch.cuda.CUDAGraph()
    with chained_launches():
        step()
        with torch.cuda.graph(graph):
            result = step()
    for _ in range(30):
        start.normal_()
        seen += 1
        graph.replay()
        assert torch.equal(result, step())
