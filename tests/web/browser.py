"""The system's Chromium, kept off the network."""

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
