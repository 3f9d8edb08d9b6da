import math

import pytest
import torch

from fxinject.triton_kernels import norm_kernel
from fxinject.triton_kernels.formula import VOCABULARY, evaluate
from tests.support import DEVICE

SPECIAL = {
    "where": "where((x0 > 0.5) | (x0 <= -1.0) & (x0 != -30.0), x0, 2.0)",
    "maximum": "maximum(x0, 0.0)",
    "minimum": "minimum(1.0, x0)",
    "gelu": "gelu(minimum(abs(x0), 300.0))",  # PyTorch's own lose their digits where x is far below zero.
    "gelu_by_tanh": "gelu_by_tanh(minimum(abs(x0), 300.0))",
    "integer": "real(integer(x0 > 0.5) * 65536 * -65536)",
    "inf": "where(x0 > 0.0, -inf, inf)",
    # Exact in bfloat16, since Triton's interpreter truncates where a GPU rounds.
    "round_to_bfloat16": "round_to_bfloat16(floor(x0) * 1.001953125)",
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", VOCABULARY)
def test_kernels_and_references_agree_on_each_function(name):
    magnitudes = torch.tensor([0, 1e-9, 1e-4, 0.1, 0.24, 0.26, 0.6, 1.5, 7, 30, 200, math.inf, math.nan])
    x, formula = torch.stack([magnitudes, -magnitudes]).to(DEVICE), SPECIAL.get(name, f"{name}(x0)")
    (result,) = norm_kernel.launch(x, None, [], formula, False, x.dtype)
    torch.testing.assert_close(result, evaluate(formula, x), equal_nan=True, rtol=5e-6, atol=1e-30)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["gelu", "gelu_by_tanh"])
def test_gelu_is_as_exact_as_float32_allows(name):
    far = torch.logspace(1, 38, 48)
    x = torch.cat([torch.linspace(-10, 10, 4000), far, -far])[None].to(DEVICE)
    (result,) = norm_kernel.launch(x, None, [], f"{name}(x0)", False, x.dtype)
    torch.testing.assert_close(result.double(), evaluate(f"{name}(x0)", x.double()), rtol=3e-7, atol=2e-7)


@pytest.mark.parametrize(
    "text", ["__import__('os')", "x0.__class__", "open(x0)", "t0 = x0", "'text'", "[x0]", ""]
)
def test_anything_but_arithmetic_is_refused(text):
    with pytest.raises(ValueError, match="not a formula"):
        evaluate(text, torch.ones(1))
