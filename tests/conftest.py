import importlib
import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Read when Triton is first imported.
    # Inductor's C++ for a vectorised bounds check does not compile in PyTorch 2.11.
    importlib.import_module("torch._inductor.config").assert_indirect_indexing = False
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile(
    "quick", max_examples=15, derandomize=True, phases=[Phase.explicit, Phase.generate], **_COMMON
)
settings.register_profile("thorough", max_examples=300, derandomize=False, **_COMMON)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def nothing_stored(monkeypatch):
    """A graph from an earlier test or run would keep the passes from running."""
    monkeypatch.setattr("fxinject.store.cache_folder", lambda: None)


@pytest.fixture(autouse=True, scope="session")
def interpreter_loops_over_run_time_bounds():
    """Triton 3.6's interpreter calls `int` on a one-element array, which NumPy 2.4 refuses."""
    if torch.cuda.is_available():
        return
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    patch = interpreter._patch_lang_tensor

    def patched(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patched


@pytest.fixture(autouse=True, scope="session")
def interpreter_masks_are_booleans():
    """Its comparisons keep their operands' dtype, which Triton 3.9's own stores then refuse in a mask."""
    if torch.cuda.is_available():
        return
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    stock = interpreter.InterpreterBuilder.binary_op

    def binary_op(*arguments):
        result = stock(*arguments)
        is_mask = result.data.dtype == bool
        return interpreter.TensorHandle(result.data, interpreter.tl.int1) if is_mask else result

    interpreter.InterpreterBuilder.binary_op = binary_op
