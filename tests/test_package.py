import os
import shutil
import subprocess
import sys
import zipfile

PROGRAM = """
import sys

sys.modules["triton"] = None  # As on a laptop, where Triton does not exist.
import torch

model = torch.compile(torch.nn.LayerNorm(4), backend="fxinject")
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
    model(torch.randn(2, 4))
assert any(event.name == "fxinject::norm" for event in profile.events())
print(sys.modules["fxinject.passes.pipeline"].__file__)
"""


def test_a_wheel_runs_outside_the_checkout_with_no_import_and_no_triton(tmp_path, pytestconfig):
    source, site = tmp_path / "source", tmp_path / "site"
    leave = shutil.ignore_patterns(".*", "*.egg-info", "build", "__pycache__")
    shutil.copytree(pytestconfig.rootpath, source, symlinks=True, ignore=leave)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation"], cwd=source, check=True)
    (wheel,) = source.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)

    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"fxinject"}
    environment = {**os.environ, "PYTHONPATH": str(site), "CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.check_output(
        [sys.executable, "-c", PROGRAM], cwd=tmp_path, env=environment, text=True
    )
    assert output.strip() == str(site / "fxinject" / "passes" / "pipeline.py")
