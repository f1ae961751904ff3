"""Fuzz the parsers with atheris: `python -m tests.fuzz --seconds 60 [target ...]`."""

import argparse
import asyncio
import os
import random
import re
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.fuzz import catalog

NAMES = tuple(catalog.TARGETS)
MEMORY_MIB = 1024
SECONDS_PER_INPUT = 20
MAX_INPUT_BYTES = 64 * 1024


class InlineLoop(asyncio.SelectorEventLoop):
    """Runs blocking work at once, which is quicker and makes coverage repeatable."""

    def run_in_executor(self, executor, function, *args):
        future = self.create_future()
        try:
            future.set_result(function(*args))
        except Exception as error:
            future.set_exception(error)
        return future


def fuzz(name, directory, flags, only_input):
    """libFuzzer ends the process, so each target has one of its own."""
    import atheris

    with atheris.instrument_imports(include=["harness_replay"]):
        from tests.fuzz.mutations import mutate

        loop, target = InlineLoop(), catalog.load(name)(directory)
        # A target may import its integration only when it first needs it.
        inputs = loop.run_until_complete(target.setup())
        for data in inputs:
            loop.run_until_complete(target.feed(data))

    def mutator(data, max_size, seed):
        rng = random.Random(seed)
        changed = atheris.Mutate(data, max_size) if rng.random() < 0.4 else mutate(data, rng)
        return changed[:max_size]

    # libFuzzer looks at the resident size once a second; this refuses one huge allocation too.
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_MIB << 20, MEMORY_MIB << 20))
    (corpus := directory / "corpus").mkdir()
    for number, data in enumerate(inputs):
        (corpus / str(number)).write_bytes(data)
    atheris.Setup(
        [sys.argv[0], *flags, str(only_input or corpus)],
        lambda data: loop.run_until_complete(target.feed(data)),
        custom_mutator=mutator,
    )
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"any of {', '.join(NAMES)} (default: all)")
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    parser.add_argument("--input", type=Path, help="run one saved input instead")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not set(options.targets) <= set(NAMES) or options.seconds < 1:
        parser.error(f"name any of {', '.join(NAMES)}, and give at least one second")
    if options.inside:
        [name] = options.targets
        flags = [
            f"-max_total_time={options.seconds}",
            f"-rss_limit_mb={MEMORY_MIB}",
            f"-timeout={SECONDS_PER_INPUT}",
            f"-max_len={MAX_INPUT_BYTES}",
            f"-artifact_prefix={tempfile.gettempdir()}/harness-replay-fuzz-{name}-",
            "-print_final_stats=1",
        ]
        return fuzz(name, options.inside, flags, options.input)
    passed = [_run_apart(name, options) for name in options.targets or NAMES]
    return not all(passed)


def _run_apart(name, options):
    in_memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(dir=in_memory) as directory:
        command = [sys.executable, "-m", "tests.fuzz", name, f"--seconds={options.seconds}"]
        command += [f"--inside={directory}"]
        command += [f"--input={options.input}"] if options.input else []
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    log = done.stdout.decode(errors="replace")
    if done.returncode:
        print(*[line[:300] for line in log.splitlines()[-70:]], sep="\n")
        print(f"{name}: FAILED; repeat it with: python -m tests.fuzz {name} --input FILE")
        return False
    stats = dict(re.findall(r"stat::(\w+): +(\d+)", log))
    inputs = int(stats.get("number_of_executed_units", 1))
    print(f"{name}: {inputs:,} inputs, no fault, peak {stats.get('peak_rss_mb')} MiB", flush=True)
    return True


if __name__ == "__main__":
    sys.exit(main())
