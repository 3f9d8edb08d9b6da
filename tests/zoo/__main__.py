"""Runs every model type of the installed transformers beside eager, on the CPU, and writes docs/models.md.

Each check has processes of its own. Results are kept as they come, so a sweep that was stopped resumes.
"""

import argparse
import fnmatch
import json
import multiprocessing.connection
import os
import sys
import tempfile
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo", TORCHINDUCTOR_FORCE_DISABLE_CACHES="1")

import signal

import torch
import torch.distributed as dist
import transformers as hf
from tqdm import tqdm

from fxinject.store import SOURCE_HASH
from tests.zoo.checks import CHECKS, NotInEager, checks_for
from tests.zoo.models import NAMES
from tests.zoo.table import write_table

_PATIENCE_S = 600
_FORK = multiprocessing.get_context("fork")


def _outcome(name, check):
    try:
        return CHECKS[check](name)
    except NotInEager as reason:
        return {"skipped": str(reason)}
    except Exception:
        return {"failed": traceback.format_exc()}


def _on_two_ranks(name):
    def rank(number):
        signal.alarm(_PATIENCE_S)
        dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=_PATIENCE_S), 2, number)
        return _outcome(name, "ranks")

    with tempfile.TemporaryDirectory() as folder:
        other = _FORK.Process(target=lambda: sys.exit("failed" in rank(1)))
        other.start()
        outcome = rank(0)
        other.kill() if "failed" in outcome else other.join()
    return {"failed": "on the second rank"} if other.exitcode and "failed" not in outcome else outcome


def _work(name, check, path):
    signal.alarm(_PATIENCE_S)
    path.write_text(json.dumps(_on_two_ranks(name) if check == "ranks" else _outcome(name, check)))


def _sweep(pending, jobs):
    running = {}
    with tqdm(total=len(pending), unit="check") as progress:
        while pending or running:
            while pending and len(running) < jobs:
                (process := _FORK.Process(target=_work, args=pending[0])).start()
                running[process.sentinel] = process, *pending.pop(0)
            for sentinel in multiprocessing.connection.wait(running):
                process, name, check, path = running.pop(sentinel)
                process.join()
                if process.exitcode:
                    path.write_text(json.dumps({"failed": f"its process ended with {process.exitcode}"}))
                if failure := json.loads(path.read_text()).get("failed"):
                    progress.write(f"{name} {check} FAILED: {failure.strip().splitlines()[-1]}")
                progress.set_postfix_str(name)
                progress.update()


def main():
    parser = argparse.ArgumentParser("./run zoo", description=__doc__)
    parser.add_argument("types", nargs="*", default=["*"], help="such as llama or 'qwen*'; by default all")
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=CHECKS)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--results", type=Path, default=Path(".zoo", f"{hf.__version__}-{SOURCE_HASH[:12]}"))
    parser.add_argument("--again", action="store_true", help="also repeat the checks that have results")
    given = parser.parse_args()
    names = [
        name
        for name in NAMES
        if any(fnmatch.fnmatch(name.split("/")[0], each.lower()) for each in given.types)
    ]
    if not names:
        parser.error(f"transformers {hf.__version__} has no such model type: {' '.join(given.types)}")
    given.results.mkdir(parents=True, exist_ok=True)
    paths = {
        (name, check): given.results / f"{name.replace('/', '.')}.{check}.json"
        for name in NAMES
        for check in checks_for(name)
    }
    chosen = [
        (name, check, path)
        for (name, check), path in paths.items()
        if name in names and check in given.checks
    ]

    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity_error()
    tqdm.monitor_interval = 0  # A thread's locks would not survive a fork.
    CHECKS["decoding"]("llama/causal")  # Loads all that a first compile does, once for all processes.
    torch.compiler.reset()
    _sweep([each for each in chosen if given.again or not each[2].exists()], given.jobs)

    results = {key: json.loads(path.read_text()) for key, path in paths.items() if path.exists()}
    if len(results) == len(paths):
        write_table(results, Path("docs/models.md"))
    failures = [path for name, check, path in chosen if "failed" in results[name, check]]
    print(f"{len(failures)} of {len(chosen)} checks failed", *failures, sep="\n")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
