"""The programs that tests run: finding them, and installing them where the machine lets us.

`python -m tests.support.programs [NAME ...]` installs the missing ones; with no name, all of them.
"""

import fcntl
import glob
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple


class Program(NamedTuple):
    commands: tuple[str, ...]
    apt: str
    brew: str
    # Folders off PATH, as glob patterns.
    places: tuple[str, ...] = ()


_BROWSERS = ("chromium", "chromium-browser", "google-chrome", "Chromium", "Google Chrome")
_SYSTEM_PLACES = ("/usr/sbin", "/usr/local/sbin", "/opt/homebrew/bin", "/opt/homebrew/sbin")

PROGRAMS = {
    "postgres": Program(
        ("postgres",),
        "postgresql",
        "postgresql@17",
        (
            "/usr/lib/postgresql/*/bin",
            "/usr/pgsql-*/bin",
            "/opt/homebrew/opt/postgresql*/bin",
            "/usr/local/opt/postgresql*/bin",
        ),
    ),
    "pgbouncer": Program(("pgbouncer",), "pgbouncer", "pgbouncer"),
    # The headless shell is Chromium without its windows, which cost more than our pages do.
    "chromium": Program(
        ("chromium-headless-shell", *_BROWSERS),
        "chromium-headless-shell",
        "chromium",
        ("/Applications/*Chrom*.app/Contents/MacOS",),
    ),
    "node": Program(("node",), "nodejs", "node"),
    "npm": Program(("npm",), "npm", "node"),
    "redis-server": Program(("redis-server",), "redis-server", "redis"),
}


def _version(folder):
    return [int(digits) for digits in re.findall(r"\d+", folder)]


def find(name):
    """The program's path, or None. PATH comes first, then the newest in its usual places."""
    program = PROGRAMS[name]
    folders = os.get_exec_path()
    for pattern in (*program.places, *_SYSTEM_PLACES):
        folders += sorted(glob.glob(pattern), key=_version, reverse=True)
    for command in program.commands:
        if found := shutil.which(command, path=os.pathsep.join(folders)):
            return Path(found)
    return None


def advice(*names):
    """One line that says what to install."""
    if sys.platform == "darwin":
        command = ["brew install", *dict.fromkeys(PROGRAMS[name].brew for name in names)]
    else:
        command = ["sudo apt-get install", *(PROGRAMS[name].apt for name in names)]
    return f"{', '.join(names)} not found; install with: {' '.join(command)}"


def _in_ci():
    return os.environ.get("CI", "").lower() not in ("", "0", "false")


def require(name):
    """The program's path. Without it a test is skipped or, in CI, fails."""
    import pytest  # The installer runs before pytest is there.

    path = find(name)
    if path is None:
        if _in_ci():
            pytest.fail(advice(name), pytrace=False)
        pytest.skip(advice(name), allow_module_level=True)
    return path


def _apt_get():
    """The command that runs apt-get without asking anything, or None."""
    if not shutil.which("apt-get"):
        return None
    command = ["env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
    if os.geteuid() == 0:
        return command
    if shutil.which("sudo"):
        probe = subprocess.run(["sudo", "-n", "true"], capture_output=True)
        if probe.returncode == 0:
            return ["sudo", "-n", *command]
    return None


def install(names):
    """Install what is missing, if we may. Gives the names that are still missing."""
    missing = [name for name in names if find(name) is None]
    if missing and (apt_get := _apt_get()):
        packages = [PROGRAMS[name].apt for name in missing]
        print("installing", *packages, flush=True)
        subprocess.run([*apt_get, "update"])
        for package in packages:  # One by one, so that an unknown package spares the others.
            subprocess.run(
                [*apt_get, "install", "-y", "--no-install-recommends", package],
                stdout=subprocess.DEVNULL,
            )
    return [name for name in missing if find(name) is None]


def main(names):
    if unknown := [name for name in names if name not in PROGRAMS]:
        sys.exit(f"unknown program {unknown[0]!r}; choose from {', '.join(PROGRAMS)}")
    with open(__file__) as lock:  # Checks run side by side, and apt-get cannot.
        fcntl.flock(lock, fcntl.LOCK_EX)
        missing = install(names or PROGRAMS)
    if missing:
        print(advice(*missing), file=sys.stderr)
        sys.exit(1 if _in_ci() else 0)


if __name__ == "__main__":
    main(sys.argv[1:])
