"""The soak: `python -m tests.simulation --seeds 50000 --kills 2000`."""

import argparse
import contextlib
import gc
import logging
import math
import multiprocessing
import os
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tests.processes.kills import KILLS_PER_RUN, kill_at_random
from tests.simulation.world import simulate
from tests.support.postgres import PostgresServer

_TRACEBACKS_SHOWN = 10
_SECONDS_BETWEEN_TOTALS = 60


def _prepare_worker():
    logging.getLogger("harness_replay").addHandler(logging.NullHandler())
    gc.freeze()
    gc.set_threshold(50_000)  # A run's tasks and frames are garbage all at once, at its end.


def _tally_of(seed):
    return simulate(seed).dice.tally


def _outcome(run, seed):
    try:
        return run(seed), None
    except Exception:
        return Counter(), traceback.format_exc()


def _soak(pool, unit, run, seeds, units_per_run=1):
    """Prints running totals, so that a soak which is stopped has still told what it did."""
    started = shown = time.monotonic()
    tally, failed = Counter(), []
    outcomes = zip(seeds, pool.map(partial(_outcome, run), seeds, chunksize=4), strict=True)
    for done, (seed, (counts, failure)) in enumerate(outcomes, 1):
        tally += counts
        if failure:
            failed.append(seed)
            shows_all = len(failed) <= _TRACEBACKS_SHOWN
            print(f"seed {seed} failed:", failure if shows_all else failure[-400:], flush=True)
        if done == len(seeds) or time.monotonic() - shown > _SECONDS_BETWEEN_TOTALS:
            shown = time.monotonic()
            total = f"{done * units_per_run:,} {unit} in {shown - started:.0f} s"
            rows = (f"{count:>12,}  {what}" for what, count in sorted(tally.items()))
            print(f"{total}, {len(failed)} failed {failed or ''}", *rows, sep="\n", flush=True)
    return failed


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--seeds", type=int, default=200, help="simulated runs")
    parser.add_argument(
        "--kills", type=int, default=0, help=f"real processes to SIGKILL, {KILLS_PER_RUN} a run"
    )
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, help="processes to use (default: one a core)")
    options, failed = parser.parse_args(), []
    os.environ["PYTHONHASHSEED"] = "0"  # The order of a set can decide the order of two reads.
    context = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(ProcessPoolExecutor(options.jobs, context, _prepare_worker))
        stack.callback(pool.shutdown, cancel_futures=True)
        if runs := math.ceil(options.kills / KILLS_PER_RUN):
            with PostgresServer(fsync="off", full_page_writes="off") as server:
                run = partial(kill_at_random, server.url())
                seeds = range(options.first, options.first + runs)
                failed += _soak(pool, "kills", run, seeds, KILLS_PER_RUN)
        seeds = range(options.first, options.first + options.seeds)
        failed += _soak(pool, "seeds", _tally_of, seeds)
    return bool(failed)
