"""Times `generate()` under eager, Inductor and fxinject, side by side."""

import argparse
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from .cases import BEAM_PEERS, CASES, LARGE, OURS, PEERS, SMALL, Trial, Workload, trials_of
from .processes import start_fork_server
from .shapes import SHAPES
from .startup import Startup


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="cases:\n" + "\n".join(f"  {name:10}{meaning}" for name, meaning in CASES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--cases", nargs="+", choices=CASES, default=["generate"], metavar="CASE")
    add("--models", nargs="+", type=str.lower, choices=SHAPES, help="run only these")
    add("--against", nargs="*", choices=PEERS, default=PEERS[1:], help="with none named, fxinject runs alone")
    add("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    add("--batch", type=int, default=1)
    add("--prompt", type=int, help="128 unless --tiny")
    add("--tokens", type=int, help="128 unless --tiny")
    add("--repeats", type=int, default=3)
    add("--together", type=int, default=1, help="how many models compile at once, and share the GPU")
    add("--patience", type=float, default=1800, help="seconds allowed for compiling")
    add("--profile", choices=["all", OURS, "none"], default="all", help="whose GPU time to measure")
    add("--kernels", action="store_true", help="print fxinject's longest kernels and idle gaps")
    add("--overlap", action="store_true", help="in the startup case, let the peer compile at the same time")
    add("--tiny", action="store_true", help="shrink everything, to try the program out; needs no GPU")
    options = parser.parse_args()
    options.prompt, options.tokens = (
        n or (8 if options.tiny else 128) for n in (options.prompt, options.tokens)
    )
    return options


def _read_ceiling() -> float:
    """Bytes a second that the card reads when summing 4 GB."""
    import torch
    from triton.testing import do_bench

    data = torch.randn(2**30, device="cuda")
    return data.nbytes / do_bench(data.sum, return_mode="median") * 1e3


def _run(options: argparse.Namespace, startup: Startup | None, lock: Path) -> bool:
    """Returns whether everything ran and agreed with eager."""
    import torch

    from .bench import be_quiet
    from .models import DEVICE, build
    from .ranks import one_rank, shares
    from .report import report
    from .schedule import Result, Round, note, start_method

    if DEVICE != "cuda" and not options.tiny and options.cases != ["shares"]:
        sys.exit("The benchmarks need a CUDA GPU, or --tiny.")
    be_quiet()
    card, ceiling = (torch.cuda.get_device_name(), _read_ceiling()) if DEVICE == "cuda" else ("CPU", 1e11)
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "triton", "transformers"))
    print(f"{card}, read ceiling {ceiling / 1e12:.3f} TB/s; {versions}; {options.dtype}", flush=True)

    base, dtype = Workload(options.batch, options.prompt, options.tokens), getattr(torch, options.dtype)
    cases = {
        case: trials_of(case, base, options.against, options.models, options.tiny) for case in options.cases
    }
    trials = list(dict.fromkeys(trial for each in cases.values() for trial in each))
    names = list(dict.fromkeys([trial.model for trial in trials] + [SMALL] * ("churn" in cases)))
    method = start_method(torch.zeros(1, device=DEVICE)) if names else ""
    results: dict[Trial, Result] = {}
    is_good = True
    for first in range(0, len(names), options.together):
        torch.cuda.empty_cache()
        models = {name: build(name, dtype, options.tiny) for name in names[first : first + options.together]}
        torch.cuda.empty_cache()
        note("built", *models)
        done = Round(models, [trial for trial in trials if trial.model in models], options)
        done.run(method, str(lock), churns="churn" in cases and SMALL in models)
        results |= done.results
        is_good &= done.churned
        del models, done
    for case, own in cases.items():
        if own:
            print(*report(case, own, results, ceiling), sep="\n", flush=True)
    if "shares" in cases:
        print(*shares(dtype, options.tiny), sep="\n", flush=True)
    for case in sorted(cases.keys() & {"shard", "scaling"}):
        print(*one_rank(case, base, dtype, ceiling, options), sep="\n", flush=True)
    if startup:
        is_good &= startup.measure(build(LARGE, dtype, options.tiny), base, options.overlap, options.patience)
    # Not every way of compiling beam search works, which is no fault of the run.
    needed = [trial for trial in trials if trial.contender not in BEAM_PEERS[1:]]
    return (
        is_good
        and all(trial in results for trial in needed)
        and all(each.agrees for each in results.values())
    )


def main() -> int:
    options = _options()
    start_fork_server()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        (lock := Path(folder, "gpu.lock")).touch()
        startup = Startup(Path(folder), bool(options.against)) if "startup" in options.cases else None
        try:
            return 0 if _run(options, startup, lock) else 1
        finally:
            for worker in startup.workers.values() if startup else ():
                worker.stop()


if __name__ == "__main__":
    sys.exit(main())
