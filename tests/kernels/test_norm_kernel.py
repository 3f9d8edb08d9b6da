import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fxinject.triton_kernels import norm, norm_kernel
from tests.kernels.strategies import assert_kernel_matches_reference, broadcasts, sizes, tensors
from tests.support import DEVICE, DTYPES

LAYER_NORM = "(x0 - x1) * rsqrt(x2 + 1e-05) * x3 + x4"
RMS_NORM = "x0 * rsqrt(x2 + 1e-06) * (x3 + 1.0) + x4"


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@given(data=st.data(), height=sizes(3, 1, 0, 67), width=sizes(64, 7, 96, 1031, 4099), centred=st.booleans())
def test_norm_matches_reference(dtype, data, height, width, centred):
    shape = (height if width < 1000 else min(height, 3), width)
    x = data.draw(tensors(shape, dtype, offset=2.0))
    residual = data.draw(st.none() | tensors(shape, dtype))
    gain = data.draw(tensors((width,), data.draw(st.sampled_from([dtype, torch.float32]))))
    operands = [gain, data.draw(broadcasts(shape, dtype))]
    formula = LAYER_NORM if centred else RMS_NORM
    assert_kernel_matches_reference(norm_kernel, norm, x, residual, operands, formula, centred, dtype)


def test_a_large_mean_does_not_cancel_the_variance():
    x = torch.randn(2, 256, device=DEVICE) + 3000
    (result,) = norm_kernel.launch(x, None, [], "(x0 - x1) * rsqrt(x2)", True, x.dtype)
    torch.testing.assert_close(result.var(1, correction=0), torch.ones(2, device=DEVICE), atol=1e-3, rtol=0)


def test_an_operand_of_the_wrong_shape_is_refused():
    x = torch.randn(2, 8, device=DEVICE)
    with pytest.raises(ValueError, match="broadcasts to"):
        norm_kernel.launch(x, None, [x[0, :5]], "x0 * x3", False, x.dtype)
