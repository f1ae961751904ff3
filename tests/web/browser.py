"""The system's Chromium, kept off the network."""

import contextlib
import os
import signal
import subprocess

from tests.support import programs

_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
]


async def launch_chromium(playwright):
    return await playwright.chromium.launch(
        executable_path=programs.require("chromium"), args=_FLAGS
    )


@contextlib.contextmanager
def running_chromium(profile):
    """Gives its address. Each test has an event loop of its own, and so connects anew."""
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage"]
    place = ["--no-first-run", "--remote-debugging-port=0", f"--user-data-dir={profile}"]
    command = [programs.require("chromium"), *_FLAGS, *flags, *place, "about:blank"]
    log = profile / "log"
    with open(log, "wb") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True)
    try:
        port_file = profile / "DevToolsActivePort"
        while not (port_file.exists() and "\n" in port_file.read_text()):
            with contextlib.suppress(subprocess.TimeoutExpired):
                raise RuntimeError(f"Chromium ended with {process.wait(0.05)}: {log.read_text()}")
        yield f"http://127.0.0.1:{port_file.read_text().split()[0]}"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
