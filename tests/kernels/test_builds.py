import json
import os
import subprocess
import sys

import pytest

from fxinject.triton_kernels.card import KNOWN_CARDS

NAMES = ("norm", "linear", "rotary_append", "attention", "attention_step", "attention_merge")
KERNELS = {f"fxinject_{name}" for name in NAMES}


@pytest.mark.parametrize(
    ("card", "dtype"),
    [("T4", "float16"), ("T4", "bfloat16"), ("A100", "bfloat16"), ("L4", "float16"), ("H100", "bfloat16")],
)
def test_every_kernel_builds_and_fits_in_shared_memory(card, dtype, pytestconfig):
    command = [sys.executable, "-m", "tests.kernels.build_for_card", card, dtype]
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    output = subprocess.check_output(command, env=environment, cwd=pytestconfig.rootpath, text=True)
    built = [json.loads(line) for line in output.splitlines()]

    assert {each["kernel"] for each in built} == KERNELS
    assert max(each["shared"] for each in built) <= KNOWN_CARDS[card].shared_memory
    on_tensor_cores = {each["kernel"] for each in built if each["mma"]}
    assert (
        on_tensor_cores >= {"fxinject_linear", "fxinject_attention"} or not KNOWN_CARDS[card].has_tensor_cores
    )
