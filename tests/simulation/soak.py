"""The soak: `python -m tests.simulation --seeds 10000 --kills 1000`."""

import argparse
import gc
import logging
import multiprocessing
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from rich.console import Console
from rich.progress import track

from tests.processes.kills import kill_at_random
from tests.simulation.world import simulate

_TRACEBACKS_SHOWN = 3
_RUNS = {"seeds": lambda seed: simulate(seed).dice.tally, "kills": kill_at_random}


def _prepare_worker():
    logging.getLogger("harness_replay").addHandler(logging.NullHandler())
    gc.freeze()
    gc.set_threshold(50_000)  # A run's tasks and frames are garbage all at once, at its end.


def _run(job):
    kind, seed = job
    try:
        return _RUNS[kind](seed), None
    except Exception:
        return Counter(), traceback.format_exc()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--seeds", type=int, default=200, help="simulated runs")
    parser.add_argument("--kills", type=int, default=0, help="real processes to SIGKILL")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, help="processes to use (default: one a core)")
    options = parser.parse_args()
    console, failed = Console(stderr=True), 0
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(options.jobs, context, _prepare_worker) as pool:
        for kind in _RUNS:
            jobs = [(kind, options.first + n) for n in range(getattr(options, kind))]
            if not jobs:
                continue
            started, tally, failures = time.monotonic(), Counter(), {}
            results = zip(jobs, pool.map(_run, jobs, chunksize=5), strict=True)
            for (_, seed), (counts, failure) in track(
                results, kind, len(jobs), console=console, transient=True
            ):
                tally += counts
                if failure:
                    failures[seed] = failure
            seconds = time.monotonic() - started
            print(f"{len(jobs):,} {kind} in {seconds:.0f} s, {len(failures)} failed")
            for what, count in sorted(tally.items()):
                print(f"{count:>12,}  {what}")
            if failures:
                print(*list(failures.values())[:_TRACEBACKS_SHOWN], sep="\n")
                print(f"failed {kind}:", *failures)
            failed += len(failures)
    return bool(failed)
