"""Times `generate()` under eager, Inductor and fxinject, side by side: `python -m benchmarks`."""

import argparse
import itertools
import os
import sys
import time
from importlib.metadata import version
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.multiprocessing
import transformers as hf

from .measure import CONTENDERS, Result, Workload, serve
from .models import SHAPES, build, bytes_read_per_token

_COLUMNS = (
    "Model | Runs on | ms/token | vs eager | GPU ms/token | Of read ceiling | Launches/token | Launches/layer"
    " | Peak GB | vs eager | First call, s | Logit error"
)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--models", nargs="+", type=str.lower, choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--against", nargs="*", choices=CONTENDERS[1:-1], default=CONTENDERS[1:-1])
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    for name, default in {"batch": 1, "prompt": 128, "tokens": 128, "repeats": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument(
        "--together", type=int, default=1, help="how many models compile at once, and share the GPU"
    )
    parser.add_argument("--patience", type=float, default=1800, help="seconds allowed for compiling")
    return parser.parse_args()


def _read_ceiling() -> float:
    """Bytes a second that the card reads when summing 4 GB."""
    from triton.testing import do_bench

    data = torch.randn(2**30, device="cuda")
    return data.nbytes / do_bench(data.sum, return_mode="median") * 1e3


def _reply(pipe: Connection, deadline: float) -> Any:
    """A worker's next message; None if it has died or is late."""
    try:
        return pipe.recv() if pipe.poll(max(0, deadline - time.monotonic())) else None
    except EOFError:
        return None


def _measure(
    models: dict[str, Any], contenders: list[str], workload: Workload, patience: float
) -> dict[tuple[str, str], Result]:
    """Compiles everything at once, then times one thing at a time. Leaves out whatever fails."""
    context = torch.multiprocessing.get_context("spawn")
    gpu, workers, results = context.RLock(), {}, {}
    deadline = time.monotonic() + patience
    for name, contender in itertools.product(models, contenders):
        ours, theirs = context.Pipe()
        process = context.Process(target=serve, args=(contender, workload, gpu, theirs))
        process.start()
        theirs.close()  # So that a worker that dies ends the wait for it.
        workers[name, contender] = process, ours
    try:
        for (name, _), (_, pipe) in workers.items():
            pipe.send(models[name])  # The weights are shared, not copied.
        warm = {}
        for key, (process, ours) in workers.items():
            if _reply(ours, deadline):
                warm[key] = ours
            else:
                process.kill()
            print("warm:" if key in warm else "failed:", *key, file=sys.stderr, flush=True)
        for key, pipe in warm.items():
            pipe.send(True)
            if result := _reply(pipe, time.monotonic() + patience):
                results[key] = result
            print("timed:", *key, result, file=sys.stderr, flush=True)
        return results
    finally:
        for process, _ in workers.values():
            process.kill()


def _agrees(result: Result, eager: Result) -> bool:
    """Eager's own figure, cached against uncached, shows how much is rounding."""
    return result.logit_error <= 2 * eager.logit_error + 0.01


def _row(name: str, contender: str, result: Result, eager: Result, floor_ms: float) -> str:
    cells = (
        *(
            name,
            contender,
            f"{result.wall_ms:.2f}",
            f"{eager.wall_ms / result.wall_ms:.2f}x",
            f"{result.gpu_ms:.2f}",
        ),
        *(f"{floor_ms / result.wall_ms:.0%}", f"{result.launches:.0f}", f"{result.layer_launches or ''}"),
        *(f"{result.peak_bytes / 1e9:.2f}", f"{result.peak_bytes / eager.peak_bytes - 1:+.1%}"),
        *(
            f"{result.first_call_s:.0f}",
            f"{result.logit_error:.3f}" + " DISAGREES" * (not _agrees(result, eager)),
        ),
    )
    return f"| {' | '.join(cells)} |"


def main() -> int:
    arguments = _arguments()
    if not torch.cuda.is_available():
        sys.exit("The benchmarks need a CUDA GPU.")
    hf.logging.set_verbosity_error()
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # The processes are the parallelism.
    workload = Workload(arguments.batch, arguments.prompt, arguments.tokens, arguments.repeats)
    contenders, ceiling = ["eager", *arguments.against, "fxinject"], _read_ceiling()
    rows, agreed = [], True
    for start in range(0, len(arguments.models), arguments.together):
        names = arguments.models[start : start + arguments.together]
        models = {name: build(name, getattr(torch, arguments.dtype), "cuda") for name in names}
        torch.cuda.empty_cache()
        results = _measure(models, contenders, workload, arguments.patience)
        for name in names:
            floor_ms, eager = 1e3 * bytes_read_per_token(models[name]) / ceiling, results.get((name, "eager"))
            for contender in contenders:
                result = results.get((name, contender))
                failed = f"| {name} | {contender} | failed |"
                rows.append(_row(name, contender, result, eager, floor_ms) if result and eager else failed)
                agreed &= bool(result and eager and _agrees(result, eager))
        del models

    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "triton", "transformers"))
    print(f"{torch.cuda.get_device_name()}, read ceiling {ceiling / 1e12:.2f} TB/s; {versions}")
    print(
        f"{arguments.dtype}, {workload}\n\n| {_COLUMNS} |\n|{'---|' * (_COLUMNS.count('|') + 1)}",
        *rows,
        sep="\n",
    )
    return 0 if agreed else 1


if __name__ == "__main__":
    sys.exit(main())
