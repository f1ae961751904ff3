"""Measure harness_replay beside its peers. A missed target is reported, and is no error."""

import argparse
import asyncio
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import report
from benchmarks.groups import TITLES, run_group
from benchmarks.measure import ROOT, Bench, IncompleteError, in_process

DEFAULT_ROUNDS = 11


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(TITLES))
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it runs")
    parser.add_argument("--rounds", type=int, metavar="N", help=f"default: {DEFAULT_ROUNDS}")
    parser.add_argument("--write", action="store_true", help="update the published tables")
    options = parser.parse_args()
    if unknown := [name for name in options.groups if name not in TITLES]:
        parser.error(f"unknown group {unknown[0]!r}; choose from {', '.join(TITLES)}")
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.quick and options.write:
        parser.error("figures from --quick mean nothing, so they cannot be written")
    return options


async def run(options: argparse.Namespace, directory: Path) -> None:
    rounds = options.rounds or (1 if options.quick else DEFAULT_ROUNDS)
    bench = Bench(directory, rounds, options.quick)
    hardware = report.hardware(directory)
    print(hardware)
    verdicts = []
    for name in options.groups or TITLES:
        print(f"\n{TITLES[name]}", flush=True)
        started = time.monotonic()
        # A process each, so that no group inherits the heap or the threads of another.
        rows = await in_process(run_group, name, bench)
        print(f"  ({time.monotonic() - started:.0f} s)")
        verdicts += [row.met for row in rows]
        if options.write:
            page = ROOT / "docs" / "performance.md"
            report.write(page, list(TITLES.values()), TITLES[name], rows, hardware)
            report.write_headlines(ROOT / "README.md", page)
    print(f"\n{verdicts.count(True)} targets met, {verdicts.count(False)} missed")


def main() -> None:
    options = parse_arguments()
    with tempfile.TemporaryDirectory(prefix="harness-replay-bench-") as directory:
        try:
            asyncio.run(run(options, Path(directory)))
        except (IncompleteError, ChildProcessError) as error:
            sys.exit(f"the benchmark failed: {error}")


if __name__ == "__main__":
    main()
