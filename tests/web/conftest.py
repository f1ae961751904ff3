import asyncio
import contextlib
import socket
import subprocess
from pathlib import Path

import pytest
import uvicorn
from playwright.async_api import async_playwright, expect

from harness_replay.web import WebLimits, create_app
from tests.support import programs
from tests.support.folders import built_once
from tests.support.postgres import free_port
from tests.web.agents import Agent
from tests.web.browser import running_chromium
from tests.web.pages import PROTOCOLS, Pages, npm_install
from tests.web.server import anyone
from tests.web.support import PATIENCE_SECONDS, Process, client_for, eventually


class _QuietServer(uvicorn.Server):
    capture_signals = staticmethod(contextlib.nullcontext)


@pytest.fixture
def agent(tmp_path):
    return Agent(tmp_path / "agent")


@pytest.fixture
async def host(connect):
    """`await host(app)` runs uvicorn in this process, and gives a client for it."""
    async with contextlib.AsyncExitStack() as stack:

        async def run(app, port=0):
            listener = socket.create_server(("127.0.0.1", port))
            config = uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=1)
            server = _QuietServer(config)
            serving = asyncio.create_task(server.serve([listener]))

            async def stop():
                server.should_exit = True
                await serving

            stack.push_async_callback(stop)
            await eventually(lambda: server.started)
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            return await stack.enter_async_context(client_for(url))

        yield run


@pytest.fixture
def serve(host, agent):
    """`await serve(harness, option=value, limit=value)` gives a client for `create_app`."""

    async def run(harness, **options):
        limits = {
            name: options.pop(name) for name in WebLimits.__struct_fields__ if name in options
        }
        options = {"authorize": anyone, "agent": agent, "limits": WebLimits(**limits), **options}
        port = free_port()
        options.setdefault("origins", [f"http://127.0.0.1:{port}"])
        return await host(create_app(harness, **options), port)

    return run


@pytest.fixture
async def memory(connect):
    return await connect("memory:")


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    source = Path(__file__).parent / "ai_client"
    return built_once(tmp_path_factory, "ai", lambda folder: npm_install(source, folder))


@pytest.fixture(params=PROTOCOLS)
async def pages(request, installed):
    process = await asyncio.create_subprocess_exec(
        *(programs.require("node"), installed / "pages.mjs"),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        limit=2**24,
    )
    yield Pages(process, request.param)
    process.kill()
    await process.wait()


@pytest.fixture
async def launch(tmp_path):
    """`await launch(arguments_for_port)` starts a Python process, with `.client` for it."""
    async with contextlib.AsyncExitStack() as stack:

        async def run(arguments, prefix="", env=None):
            port = free_port()
            process = Process(arguments(port), port, tmp_path / f"{port}.log", prefix, env)
            stack.callback(process.kill)
            process.client = await stack.enter_async_context(client_for(process.url))
            return await process.start()

        yield run


@pytest.fixture
def worker(shared_target, launch, agent):
    """`await worker()` starts one more uvicorn process on the test's store."""

    async def run(send_seconds=30, resume_seconds=0.2):
        module = ["-m", "tests.web.server", shared_target, agent.folder]
        return await launch(lambda port: [*module, port, send_seconds, resume_seconds], "/api")

    return run


@pytest.fixture
def viewer(launch, tmp_path):
    """`await viewer(store, *flags)` runs `harness-replay serve`. `.link` is what it printed."""

    async def run(store, *flags):
        home = {"HOME": str(tmp_path), "XDG_CONFIG_HOME": str(tmp_path / "config")}
        command = ["-m", "harness_replay", "serve", store, *flags, "--port"]
        process = await launch(lambda port: [*command, port], env=home)
        process.link = (await eventually(lambda: process.log.read_text().split()))[0]
        process.token = process.link.partition("token=")[2]
        return process

    return run


@pytest.fixture(scope="session")
def chromium(tmp_path_factory):
    expect.set_options(timeout=PATIENCE_SECONDS * 1000)
    with running_chromium(tmp_path_factory.mktemp("chromium")) as address:
        yield address


@pytest.fixture
async def page(chromium):
    """Fails its test on a script error, or on a request for anything but loopback."""
    own = ("http://127.0.0.1:", "blob:http://127.0.0.1:")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.connect_over_cdp(chromium)
        context = await browser.new_context(permissions=["clipboard-read", "clipboard-write"])
        page, faults = await context.new_page(), []
        page.on("pageerror", faults.append)
        page.on("request", lambda r: r.url.startswith(own) or faults.append(r.url))
        page.on("console", lambda m: "Content Security" in m.text and faults.append(m.text))
        yield page
        await context.close()
    assert faults == []


@pytest.fixture
def open_page(serve, page):
    """`await open_page(harness, fragment, ...)` is `serve` with the viewer, and opens it."""

    async def run(harness, fragment="session=chat", **options):
        client = await serve(harness, viewer=True, **options)
        await page.goto(f"{client.base_url}#{fragment}")
        return client

    return run
