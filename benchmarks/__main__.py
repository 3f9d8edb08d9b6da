"""Times `generate()`, plain calls and single kernels under eager, Inductor and fxinject, side by side."""

import argparse
import math
import sys
import tempfile
from pathlib import Path

from .cases import CASES, OURS, PEERS
from .forward import cases as forward
from .kernels import cases as kernels
from .narrow import cases as narrow
from .processes import start_fork_server
from .shapes import SHAPES
from .startup import Startup


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _options() -> argparse.Namespace:
    cases = CASES | forward.CASES | kernels.CASES | narrow.CASES
    peers, formats = (*PEERS, *forward.MODES, *narrow.PEERS), (narrow.WHOLE, *narrow.BITS)
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="cases:\n" + "\n".join(f"  {name:12}{meaning}" for name, meaning in cases.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--cases", nargs="+", choices=cases, default=["generate"], metavar="CASE")
    add(
        "--models",
        nargs="+",
        type=str.lower,
        choices=SHAPES,
        metavar="MODEL",
        help=f"run only these, of {', '.join(SHAPES)}",
    )
    add("--against", nargs="*", choices=peers, default=peers[1:], help="each case takes those that it knows")
    add("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    add("--formats", nargs="+", choices=formats, default=formats, help="of the weights")
    add("--workloads", nargs="+", choices=narrow.PARTS, default=narrow.PARTS, help="of the narrow case")
    add("--memory", type=float, default=math.inf, help="GB that the narrow case may add to the model's")
    add("--trained", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="whose perplexity is measured")
    add("--text", metavar="FILE", help="for perplexity; by default Python's pydoc topics")
    add("--windows", type=_positive, help="of the text, each of --prompt or 512 tokens; 16 unless --tiny")
    add("--batch", type=_positive, help="1 for generate(); for plain calls, the most")
    add("--prompt", type=_positive, help="128 for generate() unless --tiny; for plain calls, the most")
    add("--tokens", type=_positive, help="128 unless --tiny")
    add("--layers", type=_positive, help="cut each model to so many, at its full width")
    add("--batches", type=_positive, help="in the stream; 500 unless --tiny")
    add("--repeats", type=_positive, default=3, help="timed calls of generate(), or turns at plain calls")
    add("--turn", type=float, default=0.2, help="seconds for which a turn repeats a plain call")
    add("--together", type=int, default=1, help="how many models compile at once, and share the GPU")
    add("--patience", type=float, default=1800, help="seconds allowed for compiling")
    add("--profile", choices=["all", OURS, "none"], default="all", help="whose GPU time to measure")
    add("--kernels", action="store_true", help="print fxinject's longest kernels and idle gaps")
    add("--overlap", action="store_true", help="in the startup case, let the peer compile at the same time")
    add("--tiny", action="store_true", help="shrink everything, to try the program out; needs no GPU")
    options = parser.parse_args()
    options.tokens = options.tokens or (8 if options.tiny else 128)
    options.batches = options.batches or (12 if options.tiny else 500)
    options.windows = options.windows or (2 if options.tiny else 16)
    return options


def main() -> int:
    options = _options()
    start_fork_server()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        (lock := Path(folder, "gpu.lock")).touch()
        startup = Startup(Path(folder), bool(options.against)) if "startup" in options.cases else None
        try:
            from .runs import run  # Imports PyTorch, as the workers do meanwhile.

            return 0 if run(options, startup, lock) else 1
        finally:
            for worker in startup.workers.values() if startup else ():
                worker.stop()


if __name__ == "__main__":
    sys.exit(main())
