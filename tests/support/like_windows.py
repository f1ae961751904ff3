"""Runs the command line without what Windows lacks. A simulation: nothing here ran on Windows."""

import asyncio
import contextlib
import importlib
import os
import pkgutil
import select
import signal
import sys

# These choose their own way by `sys.platform`, so they are imported before anything is hidden.
for name in ("aiofiles.os", "anyio", "asyncpg", "click", "rich.console", "uvicorn", "pytest"):
    importlib.import_module(name)

for name in ("fcntl", "pwd", "grp", "resource", "termios", "uvloop"):
    sys.modules[name] = None
for module, names in {
    os: "pread pwrite fdatasync geteuid getuid fchown fork register_at_fork O_DIRECTORY O_NOFOLLOW",
    signal: "SIGCONT SIGPIPE SIGALRM SIGHUP SIGKILL SIGWINCH alarm",
    select: "poll",
}.items():
    for name in names.split():
        with contextlib.suppress(AttributeError):
            delattr(module, name)
del asyncio.SelectorEventLoop.add_signal_handler

if sys.argv[1] == "import-all":
    import harness_replay

    packages = [harness_replay]
    for package in packages:
        for found in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            if found.name != "harness_replay.__main__":
                module = importlib.import_module(found.name)
                if found.ispkg and found.name != "harness_replay.integrations":
                    packages.append(module)
else:
    from harness_replay.cli import main

    main()
