"""Run mutmut, and fail unless the tests kill 90% of the mutants. A timeout is not a kill."""

import argparse
import re
import shutil
import subprocess
import sys
from collections import Counter, defaultdict

MUTANTS = "build/mutants"
LEAST_KILLED = 0.9
MUTMUT = (sys.executable, "-m", "mutmut")


def verdicts():
    command = [*MUTMUT, "results", "--all", "true"]
    report = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return dict(re.findall(r"^ *harness_replay\.(\S+): (.+)$", report, re.MULTILINE))


def row(name, counts):
    cells = (counts.total(), counts["killed"], counts["timeout"])
    return f"| {name} | {' | '.join(f'{n:,}' for n in cells)} | {cells[1] / cells[0]:.1%} |"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.mutation", description=__doc__)
    parser.add_argument("--jobs", type=int, default=1, help="how many mutants to try at once")
    parser.add_argument(
        "--survivors", action="store_true", help="keep the last run's kills, and try the rest"
    )
    options, names = parser.parse_args(), []
    if options.survivors:
        names = [f"harness_replay.{n}" for n, verdict in verdicts().items() if verdict != "killed"]
    else:
        shutil.rmtree(MUTANTS, ignore_errors=True)
    subprocess.run([*MUTMUT, "run", f"--max-children={options.jobs}", *names], check=True)
    modules = defaultdict(Counter)
    for name, verdict in verdicts().items():
        modules[name.rpartition(".")[0]][verdict] += 1
        if verdict != "killed":
            print(f"{verdict}: harness_replay.{name}")
    total = sum(modules.values(), Counter())
    print("\n| Module | Mutants | Killed | Timed out | Share killed |\n|---|---:|---:|---:|---:|")
    print(*(row(f"`{name}`", counts) for name, counts in sorted(modules.items())), sep="\n")
    print(row("all", total))
    if total["killed"] < LEAST_KILLED * total.total():
        return f"Fewer than {LEAST_KILLED:.0%} were killed. `mutmut show NAME` prints a mutant."
    return 0


if __name__ == "__main__":
    sys.exit(main())
