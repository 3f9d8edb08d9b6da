import gc
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from fxinject.triton_kernels import builder
from fxinject.triton_kernels.card import KNOWN_CARDS

NAMES = (
    "norm",
    "linear",
    "linear_epilogue",
    "rotary_append",
    "spans",
    "attention",
    "attention_step",
    "attention_merge",
)
EXPERTS = ("routing", *(f"experts_{name}" for name in ("up", "down", "sort", "product", "mix")))
KERNELS = {f"fxinject_{name}" for name in (*NAMES, *EXPERTS, "all_reduce", "all_gather")}


def run_program(config, name, *arguments):
    command = [sys.executable, "-m", f"tests.kernels.{name}", *arguments]
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    output = subprocess.check_output(command, env=environment, cwd=config.rootpath, text=True)
    return [json.loads(line) for line in output.splitlines()]


@pytest.mark.parametrize(
    ("card", "dtype"),
    [("T4", "float16"), ("T4", "bfloat16"), ("A100", "bfloat16"), ("L4", "float16"), ("H100", "bfloat16")],
)
def test_every_kernel_builds_and_fits_in_shared_memory(card, dtype, pytestconfig):
    built = run_program(pytestconfig, "build_for_card", card, dtype)

    persistent = {"fxinject_linear_persistent"} if KNOWN_CARDS[card].is_hopper else set()
    assert {each["kernel"] for each in built} == KERNELS | persistent
    assert max(each["shared"] for each in built) <= KNOWN_CARDS[card].shared_memory
    on_tensor_cores = {each["kernel"] for each in built if each["mma"]}
    assert (
        on_tensor_cores >= {"fxinject_linear", "fxinject_attention", "fxinject_experts_product"}
        or not KNOWN_CARDS[card].has_tensor_cores
    )
    waiting = {each["kernel"] for each in built if each["waits"]}
    assert waiting == (KERNELS | persistent if KNOWN_CARDS[card].capability >= 90 else set())


def test_tall_products_use_hoppers_instructions(pytestconfig):
    built = run_program(pytestconfig, "build_products_for_card")

    assert sum(each["kernel"] == "fxinject_linear_persistent" for each in built) == 11
    # The last has two float32 operands, and spills a little.
    assert not any(each["STL"] for each in built[:-1])
    for each in built:
        assert each["shared"] <= KNOWN_CARDS["H100"].shared_memory
        assert (each["scratch"], each["first"]) == (0, "griddepcontrol.wait")
        # Where ptxas cannot let products overlap, it waits after each.
        assert each["HGMMA"] > each["WARPGROUP.DEPBAR"] or each["kernel"] == "fxinject_linear_epilogue"
        assert bool(each["UTMALDG"] and each["UTMASTG"]) == (each["kernel"] == "fxinject_linear_persistent")


@pytest.mark.parametrize("case", ["T4 float16 int4", "A100 bfloat16 fp8", "H100 bfloat16 int8 int4"])
def test_kernels_of_narrow_weights_build(case, pytestconfig):
    built, card = (
        run_program(pytestconfig, "build_narrow_for_card", *case.split()),
        KNOWN_CARDS[case.split()[0]],
    )

    names = ("linear", "widen", "experts_up", "experts_product")
    assert {each["kernel"] for each in built} >= {f"fxinject_{name}" for name in names}
    assert max(each["shared"] for each in built) <= card.shared_memory
    # A product that is still running reads the registers into which the next weights are widened.
    waits = {each["left_running"] for each in built if each["from_registers"]}
    assert waits == ({0} if card.is_hopper else set())
    # Weights are loaded by the threads that multiply them.
    assert not card.is_hopper or max(each["shuffles"] for each in built) < 100


def test_odd_sizes_are_loaded_as_vectors(pytestconfig):
    assert run_program(pytestconfig, "build_odd_sizes") == [0] * 4


def test_new_sizes_soon_stop_building_kernels(pytestconfig):
    counts = run_program(pytestconfig, "count_builds")
    assert counts[0] <= 14
    assert counts[2] == counts[-1] <= 51


def test_no_garbage_is_collected_until_the_last_build_ends(monkeypatch):
    both, first_ended = threading.Barrier(2, timeout=60), threading.Event()

    def build(is_first):
        def warmup(**_):
            both.wait()
            assert is_first or first_ended.wait(60)
            return SimpleNamespace(src=None, metadata=gc.isenabled())

        built = builder._build(SimpleNamespace(kernel=SimpleNamespace(warmup=warmup), options={}), (), -1)
        first_ended.set()
        return built.metadata

    monkeypatch.setattr(
        builder, "driver", SimpleNamespace(active=SimpleNamespace(launcher_cls=lambda *_: None))
    )
    with ThreadPoolExecutor(2) as pool:
        assert [*pool.map(build, (True, False))] == [False, False]
    assert gc.isenabled()
